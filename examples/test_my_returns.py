"""Tests for your own return code. Put your functions in place of these, and run pytest on it."""

import random
from collections import deque

import numpy as np

from envtools import make_vec
from envtools.testing import (
    check_gae,
    check_nstep,
    check_nstep_buffer,
    check_replay,
    check_returns,
    check_vector_env,
)


def discounted_returns(reward, next_value, terminated, truncated, gamma):
    returns, later = np.zeros_like(reward), next_value[-1]
    for t in reversed(range(len(reward))):
        if terminated[t]:
            later = 0.0
        elif truncated[t]:
            later = next_value[t]
        returns[t] = later = reward[t] + gamma * later
    return returns


def nstep_targets(reward, next_value, terminated, truncated, gamma, n):
    targets = []
    for first in range(len(reward)):
        total, discount = 0.0, 1.0
        for t in range(first, min(first + n, len(reward))):
            total += discount * reward[t]
            discount *= gamma
            if terminated[t] or truncated[t]:
                break
        targets.append(total if terminated[t] else total + discount * next_value[t])
    return targets


def gae(reward, value, next_value, terminated, truncated, gamma, lam):
    """For `[T]` or `[T, N]` arrays."""
    delta = reward + gamma * next_value * ~terminated - value
    advantage, carry = np.zeros_like(delta), 0.0
    for t in reversed(range(len(delta))):
        advantage[t] = carry = delta[t] + gamma * lam * carry * ~(terminated[t] | truncated[t])
    return advantage


def episode_gae(rewards, values, last_value, gamma, lam):
    """For one episode. `last_value` is 0 if it terminated."""
    delta = rewards + gamma * np.append(values[1:], last_value) - values
    weight = (gamma * lam) ** np.arange(len(delta))
    return [delta[t:] @ weight[: len(delta) - t] for t in range(len(delta))]


class Buffer:
    def __init__(self, n, gamma):
        self.n, self.gamma, self.steps = n, gamma, deque()

    def add_step(self, obs, action, reward, next_obs, terminated, truncated):
        self.steps.append((obs, action, reward))
        done = []
        while len(self.steps) >= (1 if terminated or truncated else self.n):
            total = sum(self.gamma**i * step[2] for i, step in enumerate(self.steps))
            discount = 0.0 if terminated else self.gamma ** len(self.steps)
            first_obs, first_action, _ = self.steps.popleft()
            done.append((first_obs, first_action, total, discount, next_obs))
        return done


class Replay:
    def __init__(self, capacity):
        self.rows = deque(maxlen=capacity)

    def add(self, obs, action, reward, next_obs, terminated, truncated):
        self.rows.append((obs, action, reward, next_obs, terminated))

    def sample(self, batch_size):
        return random.choices(self.rows, k=batch_size)


def test_returns():
    check_returns(discounted_returns)


def test_nstep_targets():
    check_nstep(nstep_targets)


def test_gae():
    check_gae(gae)
    check_gae(gae, batched=True)


def test_episode_gae():
    check_gae(episode_gae, convention="last_value", one_episode=True)


def test_buffer():
    check_nstep_buffer(Buffer)


def test_replay():
    check_replay(Replay)


def test_vector_env():
    with make_vec("CartPole-v1", 4) as envs:
        check_vector_env(envs)
