"""A3C: several processes train one shared model, and draw on one budget of steps.

The model is saved however the run ends: on success, on a worker's failure and on Ctrl-C.
"""

import argparse
import copy
import time
from collections import namedtuple
from pathlib import Path

import torch
from torch import nn

from envtools import Collector, make_atari, make_vec, returns
from envtools.parallel import run_workers
from envtools.torch import SharedAdam, masked_mean, move_gradients, to_torch

Settings = namedtuple("Settings", "length gamma learning_rate entropy")
VECTORS, PIXELS = Settings(64, 0.98, 1e-3, 0.0), Settings(16, 0.99, 3e-4, 0.01)


def make(env_id, envs=1):
    if env_id.startswith("ALE/"):  # small frames keep the network cheap on a CPU
        return make_atari(env_id, envs, life_loss=True, img_height=42, img_width=42, num_threads=1)
    return make_vec(env_id, envs)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 128), nn.Tanh(), nn.Linear(128, outputs))


class Agent(nn.Module):
    def __init__(self, env_id):
        super().__init__()
        with make(env_id) as env:
            shape, actions = env.single_observation_space.shape, env.single_action_space.n
        self.pixels = len(shape) == 3
        if self.pixels:
            layers = nn.Conv2d(4, 16, 4, 2), nn.ELU(), nn.Conv2d(16, 32, 4, 2), nn.ELU()
            layers += nn.Conv2d(32, 32, 3, 2), nn.ELU(), nn.Flatten()
            self.cnn = nn.Sequential(*layers, nn.Linear(512, 256), nn.ELU())
            for layer in self.cnn[0], self.cnn[2], self.cnn[4], self.cnn[7]:
                nn.init.orthogonal_(layer.weight, 2**0.5)
                nn.init.zeros_(layer.bias)
            self.actor, self.critic = nn.Linear(256, actions), nn.Linear(256, 1)
        else:
            self.actor, self.critic = mlp(shape[0], actions), mlp(shape[0], 1)

    def features(self, obs):
        obs = torch.as_tensor(obs).float()
        if not self.pixels:
            return obs
        frames = obs.flatten(0, -4)  # what moves stands out in the differences between frames
        newest = frames[:, 3:] - frames[:, 3:].mean((2, 3), keepdim=True)
        images = torch.cat([frames.diff(dim=1) / 16, newest / 64], 1)
        return self.cnn(images).unflatten(0, obs.shape[:-3])

    def value(self, features):
        # Unclipped rewards add up to large returns, which a scaled output reaches sooner.
        return self.critic(features).squeeze(-1) * (1 if self.pixels else 10)

    @torch.inference_mode()
    def act(self, obs):
        logits = self.actor(self.features(obs))
        return (logits - torch.empty_like(logits).exponential_().log_()).argmax(-1)


def work(ctx, env_id, envs, shared, optimizer, total_steps, curve):
    """Train until the budget is spent. Return the steps taken, and the times of start and end."""
    agent = copy.deepcopy(shared)
    length, gamma, learning_rate, entropy = PIXELS if agent.pixels else VECTORS
    learning_rate *= envs**0.5
    with Collector(make(env_id, envs), agent.act, length=length, seed=ctx.seed) as collector:
        began = time.time()
        while steps := ctx.claim(length * envs):
            agent.load_state_dict(shared.state_dict())
            chunk = to_torch(collector.collect(steps // envs))
            features = agent.features(chunk.obs)
            policy = torch.distributions.Categorical(logits=agent.actor(features))
            value = agent.value(features)
            next_value = chunk.next_value(value, lambda obs: agent.value(agent.features(obs)))
            advantage, target = returns.gae(
                chunk, value=value, next_value=next_value, gamma=gamma, lam=0.95
            )
            loss = -policy.log_prob(chunk.action) * advantage + 0.25 * (value - target) ** 2
            masked_mean(loss - entropy * policy.entropy(), chunk.valid).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 1.0)
            move_gradients(agent, shared)
            optimizer.param_groups[0]["lr"] = learning_rate * (1 - ctx.steps / total_steps)
            optimizer.step()
            for episode in collector.pop_episodes():
                if curve:
                    with open(curve, "a") as file:
                        file.write(f"{ctx.steps},{episode.score:g}\n")
    return collector.steps, began, time.time()


def train(agent, env_id, workers, steps, seed, envs=1, curve=None, progress=True):
    optimizer = SharedAdam(agent.parameters(), eps=1e-5, fused=True)
    if curve:
        Path(curve).write_text("step,score\n")
    args = env_id, envs, agent, optimizer, steps, curve
    options = {"seed": seed, "timeout": 120, "progress": progress}
    return run_workers(work, workers=workers, total_steps=steps, args=args, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1", help="an id with discrete actions")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--envs", type=int, default=1, help="for each worker")
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", default="a3c.pt", help="where to write the model")
    parser.add_argument("--curve", help="where to write each episode's step and score, as CSV")
    args = parser.parse_args()
    if min(args.workers, args.envs, args.steps) < 1 or args.steps % args.envs:
        parser.error("--workers, --envs and --steps must be positive; --envs must divide --steps")
    if not Path(args.save).parent.is_dir():
        parser.error(f"--save must be in a folder that exists, got {args.save}")

    torch.manual_seed(args.seed)
    agent = Agent(args.env)
    try:
        results = train(agent, args.env, args.workers, args.steps, args.seed, args.envs, args.curve)
    finally:
        torch.save(agent.state_dict(), args.save)
        print(f"Saved {args.save}.")
    steps, _, ends = zip(*results, strict=True)
    print(f"Took {sum(steps)} steps. The workers ended within {max(ends) - min(ends):.2f} s.")


if __name__ == "__main__":
    main()
