"""Train an actor-critic in plain NumPy on CartPole, and then check its return math.

It needs no extra. There is no episode logic in this file: the chunk's masks carry all of it.
"""

import argparse

import gymnasium as gym
import numpy as np

from envtools import Collector, evaluate, make_vec, returns
from envtools.testing import check_agent, reference

N = 20  # the rewards that a target sums before it trusts the critic


class Agent:
    """A linear policy for two actions, and a critic that is quadratic in the observation."""

    def __init__(self, obs_size):
        self.rng = np.random.default_rng(0)
        self.actor = np.zeros(obs_size)
        self.critic = np.zeros((obs_size + 1) ** 2)

    def chance(self, obs):
        """Return the probability of action 1."""
        return (1 + np.tanh(obs @ self.actor / 2)) / 2

    def act(self, obs):
        return (self.rng.random(len(obs)) < self.chance(obs)).astype(int)

    def features(self, obs):
        terms = np.insert(obs, 0, 1, axis=-1)
        products = terms[..., :, None] * terms[..., None, :]
        return products.reshape(*obs.shape[:-1], -1)

    def value(self, obs):
        return self.features(obs) @ self.critic

    def learn(self, obs, action, target):
        """Improve both parts by least squares, which for the actor gives a natural gradient."""
        self.critic = fit(self.features(obs), target)
        advantage = target - self.value(obs)
        gradient = (action - self.chance(obs))[:, None] * obs  # of each action's log-probability
        self.actor += fit(gradient, advantage / (advantage.std() + 1e-8))


def fit(inputs, outputs):
    return np.linalg.lstsq(inputs, outputs, rcond=1e-6)[0]


def train(make_env, gamma, steps, show=False):
    """Return the trained agent, and the last chunk that it played."""
    envs = make_vec(make_env, 16)
    agent = Agent(envs.single_observation_space.shape[0])
    with Collector(envs, agent.act, length=256, seed=0, total_steps=steps) as collector:
        for chunk in collector:
            next_value = agent.value(chunk.next_obs)
            target = returns.nstep(chunk, next_value=next_value, gamma=gamma, n=N)
            agent.learn(chunk.obs[chunk.valid], chunk.action[chunk.valid], target[chunk.valid])
            scores = [episode.score for episode in collector.pop_episodes()]
            if show and scores:
                mean = np.mean(scores)
                print(f"{collector.steps:7,} steps  score {mean:3.0f}  {'#' * int(mean / 10)}")
    return agent, chunk


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("Training on CartPole-v1, where random play scores about 22 and the most is 500.")
    agent, chunk = train(lambda: gym.make("CartPole-v1"), gamma=0.99, steps=16 * 4096, show=True)
    scores = [episode.score for episode in evaluate("CartPole-v1", agent.act, seed=100)]
    print(f"Mean score of {len(scores)} episodes: {np.mean(scores):.1f}")

    arguments = {"next_value": agent.value(chunk.next_obs), "gamma": 0.99, "n": N}
    expected = reference.nstep(chunk, **arguments)
    np.testing.assert_allclose(returns.nstep(chunk, **arguments), expected, atol=1e-3)
    print(f"The last chunk's {expected.size:,} targets equal those of a plain Python loop.")

    check_agent(lambda make_env, gamma: train(make_env, gamma, steps=5 * 4096)[0].value)
    print("On tiny envs with time limits and terminations, this loop learns the true values.")


if __name__ == "__main__":
    main()
