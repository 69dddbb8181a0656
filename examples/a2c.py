"""A2C on envtools chunks, for discrete and continuous actions, and for Atari from pixels.

There is no episode logic in this file: the chunk's masks carry all of it.
"""

import argparse
from collections import namedtuple
from contextlib import closing

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal

import envtools
from envtools import Collector, make_atari, make_vec, returns
from envtools.torch import masked_mean, to_torch

NUM_ENVS = 16
Settings = namedtuple("Settings", "length gamma learning_rate entropy")
VECTORS, PIXELS = Settings(32, 0.98, 1e-3, 0.0), Settings(5, 0.99, 7e-4, 0.01)


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self, obs_space, action_space):
        super().__init__()
        self.pixels = len(obs_space.shape) == 3
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        outputs = action_space.n if self.discrete else action_space.shape[0]
        self.log_std = None if self.discrete else nn.Parameter(torch.zeros(outputs))
        if self.pixels:
            layers = nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
            self.cnn = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 9 * 9, 256), nn.ReLU())
            for layer in self.cnn[0], self.cnn[2], self.cnn[5]:
                nn.init.orthogonal_(layer.weight, 2**0.5)
                nn.init.zeros_(layer.bias)
            self.actor, self.critic = nn.Linear(256, outputs), nn.Linear(256, 1)
        else:
            self.actor, self.critic = mlp(obs_space.shape[0], outputs), mlp(obs_space.shape[0], 1)

    def features(self, obs):
        obs = torch.as_tensor(obs)
        if not self.pixels:
            return obs.float()
        images = obs.flatten(0, -4).contiguous(memory_format=torch.channels_last)
        return self.cnn(images.float().div_(255)).unflatten(0, obs.shape[:-3])

    def value(self, features):
        # Unclipped rewards add up to large returns, which a scaled output reaches sooner.
        return self.critic(features).squeeze(-1) * (1 if self.pixels else 10)

    def policy(self, features):
        out = self.actor(features)
        if self.discrete:
            return Categorical(logits=out, validate_args=False)
        return Independent(Normal(out, self.log_std.exp(), validate_args=False), 1)

    @torch.inference_mode()
    def act(self, obs):
        out = self.actor(self.features(obs))
        if self.discrete:  # the Gumbel-max trick samples without building a distribution
            return (out - torch.empty_like(out).exponential_().log_()).argmax(-1)
        return out + self.log_std.exp() * torch.randn_like(out)

    @torch.inference_mode()
    def best_action(self, obs):
        return self.policy(self.features(obs)).mode


def make(env_id, num_envs):
    if env_id.startswith("ALE/"):
        return make_atari(env_id, num_envs, life_loss=True)
    return make_vec(env_id, num_envs)


def train(env_id, steps, seed, progress=True):
    """Return the agent, and the step and score of each episode that it finished."""
    torch.manual_seed(seed)
    envs, curve = make(env_id, NUM_ENVS), []
    agent = Agent(envs.single_observation_space, envs.single_action_space)
    length, gamma, learning_rate, entropy = PIXELS if agent.pixels else VECTORS
    optimizer = torch.optim.Adam(agent.parameters(), learning_rate, eps=1e-5, fused=True)
    with Collector(
        envs, agent.act, length=length, seed=seed, total_steps=steps, progress=progress
    ) as collector:
        for chunk in map(to_torch, collector):
            features = agent.features(chunk.obs)
            policy, value = agent.policy(features), agent.value(features)
            next_value = chunk.next_value(value, lambda obs: agent.value(agent.features(obs)))
            advantage, target = returns.gae(
                chunk, value=value, next_value=next_value, gamma=gamma, lam=1.0
            )
            loss = -policy.log_prob(chunk.action) * advantage + 0.5 * (value - target) ** 2
            optimizer.zero_grad()
            masked_mean(loss - entropy * policy.entropy(), chunk.valid).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
            optimizer.param_groups[0]["lr"] = learning_rate * max(0, 1 - collector.steps / steps)
            curve += [(collector.steps, episode.score) for episode in collector.pop_episodes()]
    return agent, curve


def evaluate(env_id, agent, seed, episodes=20):
    # On Atari, the likeliest action can leave a game waiting for ever, so actions are sampled.
    policy = agent.act if agent.pixels else agent.best_action
    with closing(make(env_id, 1)) as envs:
        played = envtools.evaluate(envs, policy, episodes=episodes, seed=seed)
    return np.array([episode.score for episode in played])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", default="a2c.pt", help="where to write the model")
    parser.add_argument("--curve", help="where to write each episode's step and score, as CSV")
    args = parser.parse_args()
    torch.set_num_threads(1)  # more threads only slow down networks this small

    agent, curve = train(args.env, args.steps, args.seed)
    torch.save(agent.state_dict(), args.save)
    if args.curve:
        np.savetxt(
            args.curve, np.reshape(curve, (-1, 2)), "%d,%g", header="step,score", comments=""
        )
    scores = evaluate(args.env, agent, args.seed + 1000)
    print(f"Saved {args.save}. Mean score of {len(scores)} episodes: {scores.mean():.1f}")


if __name__ == "__main__":
    main()
