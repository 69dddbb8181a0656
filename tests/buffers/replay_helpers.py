"""Environments, chunks and comparisons that the replay buffer's tests share."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from envtools import Chunk, Collector, PolicyOutput, ReplayBuffer
from tests.strategies import assert_same

STACKINGS = ["zeros", "repeat", "uncleared", "apart"]


class StackEnv(gym.Env):
    """Shows a stack of four frames, each a fixed noisy background with a few pixels changed.

    At a reset the stack is padded with `zeros`, or with a `repeat` of the first frame, or is left
    `uncleared`. With `apart`, no two stacks have a frame in common.
    """

    def __init__(self, lengths, stacking="zeros", *, nested=False, side=8, seed=0):
        self._lengths, self._stacking, self._nested = lengths, stacking, nested
        self._rng = np.random.default_rng(seed)
        self._background = self._rng.integers(0, 256, (side, side), np.uint8)
        self._stack = np.zeros((4, side, side), np.uint8)
        self._episode = self._step = -1
        self.action_space = spaces.Discrete(1000)
        self.observation_space = image = spaces.Box(0, 255, self._stack.shape, np.uint8)
        if nested:
            parts = spaces.Tuple([spaces.Discrete(1000), spaces.Box(0, 1e6, (3,), np.float32)])
            self.observation_space = spaces.Dict(image=image, parts=parts)

    def reset(self, *, seed=None, options=None):
        self._episode, self._step = self._episode + 1, 0
        if self._stacking == "zeros":
            self._stack[:] = 0
        self._advance()
        if self._stacking == "repeat":
            self._stack[:] = self._stack[-1]
        return self._observe(), {}

    def step(self, action):
        self._step += 1
        self._advance()
        ended = self._step == self._lengths[self._episode % len(self._lengths)]
        flags = ended and self._episode % 3 != 0, ended and self._episode % 3 != 1
        return self._observe(), float(self._rng.integers(1, 100)), *flags, {}

    def _advance(self):
        for _ in range(4 if self._stacking == "apart" else 1):
            frame = self._background.copy()
            frame[0, :3] = self._rng.integers(0, 256, 3)
            self._stack = np.concatenate([self._stack[1:], frame[None]])

    def _observe(self):
        image = self._stack.copy()
        parts = np.int64(self._step), np.float32([self._episode, self._step, 0.5])
        return {"image": image, "parts": parts} if self._nested else image


def stack_chunks(lengths, stacking="zeros", *, length, count, recurrent=False, **kwargs):
    """Record `count` chunks of one lane of a `StackEnv`."""

    def policy(obs, state):
        return PolicyOutput(np.int64(state[:, 0]), extras={"value": state[:, 0]}, state=state + 1)

    options = {"policy": policy, "initial_state": np.float32([5])} if recurrent else {}
    env = StackEnv(lengths, stacking, **kwargs)
    with Collector(env, length=length, seed=0, **options) as collector:
        return [collector.collect() for _ in range(count)]


def counting(start, stop, *, ends=(), width=None):
    """One lane in which step `i` observes `i`, pays `i`, and terminates if it is in `ends`."""
    i = np.arange(start, stop, dtype=np.int64)
    obs = i if width is None else np.repeat(i[:, None], width, axis=1)
    return Chunk.from_arrays(
        obs=obs,
        action=-i,
        reward=i,
        next_obs=obs + 1,
        terminated=np.isin(i, ends),
        truncated=np.zeros(len(i), bool),
    )


def filled(capacity, *chunks, gamma=0.5, seed=0, **options):
    replay = ReplayBuffer(capacity, gamma=gamma, seed=seed, **options)
    for chunk in chunks:
        replay.add(chunk)
    return replay


def assert_same_samples(a, b):
    """Draw transitions and sequences from two buffers, and compare every field."""
    assert repr(a) == repr(b)
    assert_same(a.sample(64).as_dict(), b.sample(64).as_dict())
    assert_same(a.sample_sequences(8, 20).as_dict(), b.sample_sequences(8, 20).as_dict())
