"""PPO for discrete, masked and continuous actions, with normalisation and resuming.

There is no episode logic in this file: the chunk's masks carry all of it.
"""

import argparse
import os

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from envtools import Collector, Normalizer, ObserveInfo, evaluate, make_vec, returns
from envtools.batching import minibatches
from envtools.torch import to_torch

NUM_ENVS = 8
LENGTH = 256
BATCH_SIZE = 256
EPOCHS = 10
LEARNING_RATE = 3e-4
GAMMA = 0.99
LAM = 0.95
CLIP = 0.2


def make_env(env_id):
    env = gym.make(env_id)
    if not isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.Box):
        raise ValueError(f"{env_id} must have Discrete or Box actions, got {env.action_space}")
    if len(env.observation_space.shape or ()) != 1:
        env = gym.wrappers.FlattenObservation(env)  # Discrete parts become one-hot
    _, info = env.reset()
    masked = "action_mask" in info or env.has_wrapper_attr("action_masks")
    return ObserveInfo(env) if masked else env


def mlp(inputs, outputs, last_gain):
    layers = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    """`act` and `best_action` take raw observations, and the other methods normalised ones."""

    def __init__(self, obs_space, action_space):
        super().__init__()
        self.masked = isinstance(obs_space, gym.spaces.Dict)
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        inputs = (obs_space["observation"] if self.masked else obs_space).shape[0]
        outputs = gym.spaces.flatdim(action_space)
        self.actor = mlp(inputs, outputs, last_gain=0.01)
        self.critic = mlp(inputs, 1, last_gain=1.0)
        self.log_std = None if self.discrete else nn.Parameter(torch.zeros(outputs))
        self.normalizer = Normalizer(gamma=GAMMA)

    def features(self, obs):
        return (obs["observation"] if self.masked else obs).float()

    def value(self, obs):
        return self.critic(self.features(obs)).squeeze(-1)

    def forward(self, obs):
        """Return the logits of discrete actions, or the means of continuous ones."""
        out = self.actor(self.features(obs))
        return out.masked_fill(obs["action_mask"] == 0, -torch.inf) if self.masked else out

    def policy(self, obs):
        out = self(obs)
        if self.discrete:
            return Categorical(logits=out, validate_args=False)
        normal = Normal(out, self.log_std.exp(), validate_args=False)
        return Independent(normal, 1, validate_args=False)

    @torch.inference_mode()
    def act(self, obs):
        out = self(to_torch(self.normalizer.obs(obs)))  # building a distribution would be slower
        if self.discrete:
            return torch.multinomial(out.softmax(-1), 1).squeeze(-1)
        return out + self.log_std.exp() * torch.randn_like(out)

    @torch.inference_mode()
    def best_action(self, obs):
        return self.policy(to_torch(self.normalizer.obs(obs))).mode


def learn(agent, optimizer, chunk, rng):
    """Train on a normalised chunk of tensors, from the agent as it is now."""
    with torch.no_grad():
        log_prob = agent.policy(chunk.obs).log_prob(chunk.action)
        value = agent.value(chunk.obs)
        next_value = chunk.next_value(value, agent.value)
    advantage, target = returns.gae(chunk, value=value, next_value=next_value, gamma=GAMMA, lam=LAM)
    arrays = {"log_prob": log_prob, "advantage": advantage, "target": target}
    for _ in range(EPOCHS):
        for batch in minibatches(chunk, BATCH_SIZE, seed=rng, **arrays):
            ratio = (agent.policy(batch["obs"]).log_prob(batch["action"]) - batch["log_prob"]).exp()
            std, mean = torch.std_mean(batch["advantage"])
            advantage = (batch["advantage"] - mean) / (std + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            value_loss = nn.functional.mse_loss(agent.value(batch["obs"]), batch["target"])
            optimizer.zero_grad()
            (0.5 * value_loss - gain.mean()).backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5, foreach=True)
            optimizer.step()


def train(env_id, steps, seed, progress=True, save=None, resume=False):
    """Return the agent after `steps` steps in all. `save` is the path of its checkpoint."""
    torch.manual_seed(seed)
    envs = make_vec(lambda: make_env(env_id), NUM_ENVS)
    agent = Agent(envs.single_observation_space, envs.single_action_space)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, eps=1e-5, fused=True)
    normalizer = agent.normalizer
    with Collector(
        envs, agent.act, length=LENGTH, seed=seed, total_steps=steps, progress=progress
    ) as collector:
        run = {"agent": agent, "adam": optimizer, "normalizer": normalizer, "collector": collector}
        if resume:
            for name, state in torch.load(save).items():
                run[name].load_state_dict(state)
            torch.manual_seed(seed + collector.steps)  # do not replay the first run's noise
        rng = np.random.default_rng([seed, collector.steps])
        for chunk in collector:
            learn(agent, optimizer, to_torch(normalizer(chunk)), rng)
            normalizer.update(chunk)  # only now, so that training sees what acting saw
            collector.pop_episodes()  # or each checkpoint would hold every score so far
            if save:
                torch.save({name: part.state_dict() for name, part in run.items()}, f"{save}.tmp")
                os.replace(f"{save}.tmp", save)  # atomic: a kill leaves a whole checkpoint
    return agent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=300_000, help="in all, earlier runs included")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", default="ppo.pt", help="where to write the checkpoint")
    parser.add_argument("--resume", action="store_true", help="carry on from that checkpoint")
    args = parser.parse_args()
    torch.set_num_threads(1)  # more threads only slow down networks this small

    agent = train(args.env, args.steps, args.seed, save=args.save, resume=args.resume)
    with make_vec(lambda: make_env(args.env), NUM_ENVS) as envs:
        scores = [e.score for e in evaluate(envs, agent.best_action, seed=args.seed + 1000)]
    print(f"Saved {args.save}. Mean score of {len(scores)} episodes: {np.mean(scores):.1f}")


if __name__ == "__main__":
    main()
