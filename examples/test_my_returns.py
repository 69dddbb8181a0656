"""Tests for your own return code. Put your functions in place of these, and run pytest on it."""

from collections import deque

import numpy as np

from envtools import make_vec
from envtools.testing import check_gae, check_nstep, check_nstep_buffer, check_vector_env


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


def test_nstep_targets():
    check_nstep(nstep_targets)


def test_gae():
    check_gae(gae)
    check_gae(gae, batched=True)


def test_buffer():
    check_nstep_buffer(Buffer)


def test_vector_env():
    with make_vec("CartPole-v1", 4) as envs:
        check_vector_env(envs)
