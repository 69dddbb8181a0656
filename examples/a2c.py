"""A2C on envtools chunks, for discrete and continuous actions.

There is no episode logic in this file: the chunk's masks carry all of it.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal

from envtools import Collector, returns
from envtools.torch import masked_mean, to_torch

NUM_ENVS, LENGTH, GAMMA, LAM, LEARNING_RATE = 16, 32, 0.98, 1.0, 1e-3


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self, obs_space, action_space):
        super().__init__()
        self.discrete = isinstance(action_space, gym.spaces.Discrete)
        outputs = action_space.n if self.discrete else action_space.shape[0]
        self.actor, self.critic = mlp(obs_space.shape[0], outputs), mlp(obs_space.shape[0], 1)
        self.log_std = None if self.discrete else nn.Parameter(torch.zeros(outputs))

    def value(self, obs):
        return 10 * self.critic(obs.float()).squeeze(-1)  # scaled, to reach large returns sooner

    def policy(self, obs):
        out = self.actor(obs.float())
        if self.discrete:
            return Categorical(logits=out, validate_args=False)
        return Independent(Normal(out, self.log_std.exp(), validate_args=False), 1)

    @torch.inference_mode()
    def act(self, obs):
        out = self.actor(torch.as_tensor(obs).float())
        if self.discrete:  # the Gumbel-max trick samples without building a distribution
            return (out - torch.empty_like(out).exponential_().log_()).argmax(-1)
        return out + self.log_std.exp() * torch.randn_like(out)

    @torch.inference_mode()
    def best_action(self, obs):
        return self.policy(torch.as_tensor(obs)).mode


def train(envs, steps, seed, progress=True):
    torch.manual_seed(seed)
    agent = Agent(envs.single_observation_space, envs.single_action_space)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, fused=True)
    with Collector(
        envs, agent.act, length=LENGTH, seed=seed, total_steps=steps, progress=progress
    ) as collector:
        for chunk in map(to_torch, collector):
            policy, value = agent.policy(chunk.obs), agent.value(chunk.obs)
            next_value = chunk.next_value(value, agent.value)
            advantage, target = returns.gae(
                chunk, value=value, next_value=next_value, gamma=GAMMA, lam=LAM
            )
            loss = -policy.log_prob(chunk.action) * advantage + 0.5 * (value - target) ** 2
            optimizer.zero_grad()
            masked_mean(loss, chunk.valid).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * max(0, 1 - collector.steps / steps)
    return agent


def evaluate(env_id, agent, seed, episodes=20):
    scores = []
    with Collector(env_id, agent.best_action, length=100, seed=seed) as collector:
        while len(scores) < episodes:
            collector.collect()
            scores += [episode.score for episode in collector.pop_episodes()]
    return np.array(scores[:episodes])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", default="a2c.pt", help="where to write the model")
    args = parser.parse_args()
    torch.set_num_threads(1)  # more threads only slow down a network this small

    agent = train(gym.make_vec(args.env, NUM_ENVS, "sync"), args.steps, args.seed)
    torch.save(agent.state_dict(), args.save)
    scores = evaluate(args.env, agent, args.seed + 1000)
    print(f"Saved {args.save}. Mean score of {len(scores)} episodes: {scores.mean():.1f}")


if __name__ == "__main__":
    main()
