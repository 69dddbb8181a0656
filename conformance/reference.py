"""Plain loops that play recorded actions again, with no envtools code, and the comparison."""

from copy import deepcopy
from typing import NamedTuple

import gymnasium as gym
import numpy as np

SEED = 0


class Step(NamedTuple):
    obs: object
    action: object
    reward: float
    next_obs: object
    terminated: bool
    truncated: bool
    reset: bool


def pick(batch, index):
    """Return one item of a batch, which may be a dict of arrays."""
    if isinstance(batch, dict):
        return {key: pick(value, index) for key, value in batch.items()}
    return batch[index]


def recorded_steps(chunks):
    """Return the valid rows of consecutive chunks, as a list of steps for each lane."""
    lanes = [[] for _ in range(chunks[0].shape[1])]
    for chunk in chunks:
        fields = {name: getattr(chunk, name) for name in Step._fields}
        for row, lane in np.argwhere(chunk.valid):
            lanes[lane].append(Step(**pick(fields, (row, lane))))
    return lanes


def clipped(action, space):
    """Return what the env was given: a Box action is recorded as the policy chose it."""
    if isinstance(space, gym.spaces.Box):
        return np.clip(action, space.low, space.high)
    return action


def play(env, actions, seed):
    """Return the steps that a new env takes with these actions."""
    steps = []
    obs = deepcopy(env.reset(seed=seed)[0])
    reset = True
    for action in actions:
        next_obs, reward, terminated, truncated, _ = env.step(clipped(action, env.action_space))
        next_obs = deepcopy(next_obs)
        steps.append(Step(obs, action, reward, next_obs, terminated, truncated, reset))
        obs = next_obs
        reset = terminated or truncated
        if reset:
            obs = deepcopy(env.reset()[0])
    env.close()
    return steps


def assert_same_obs(got, expected, space, where):
    if isinstance(space, gym.spaces.Dict):
        assert set(got) == set(space), where
        for key in space:
            assert_same_obs(got[key], expected[key], space[key], f"{where}[{key!r}]")
    elif isinstance(expected, str):
        assert got == expected, where
    else:
        expected = np.asarray(expected, space.dtype)
        np.testing.assert_array_equal(got, expected, err_msg=where, strict=True)


def assert_same_steps(recorded, played, space):
    """Compare the lanes step by step. Each must hold an ending and what follows it."""
    for lane, (got_steps, expected_steps) in enumerate(zip(recorded, played, strict=True)):
        assert any(step.reset for step in expected_steps[1:]), f"no episode ends in lane {lane}"
        for time, (got, expected) in enumerate(zip(got_steps, expected_steps, strict=True)):
            where = f"lane {lane}, step {time}"
            assert_same_obs(got.obs, expected.obs, space, f"{where}: obs")
            assert_same_obs(got.next_obs, expected.next_obs, space, f"{where}: next_obs")
            assert got.reward == np.float32(expected.reward), where
            assert got.reset == expected.reset, where
            assert got.terminated == expected.terminated, where
            if not expected.terminated:  # SB3 keeps only one flag of a step that has both
                assert got.truncated == expected.truncated, where
