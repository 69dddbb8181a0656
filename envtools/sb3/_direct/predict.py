"""An algorithm's `predict` around a learner's `act`: shapes, exploration and bounds."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import maybe_transpose

from envtools.sb3._direct.build import Learner
from envtools.sb3._direct.q import QLearner


def predict(
    model: Any, learner: Learner, observation: Any, deterministic: bool, mask: Any = None
) -> np.ndarray | None:
    """Return the action for one observation, or the actions for a batch.

    For an observation that does not fit the space, return None, and leave the error to SB3.
    """
    policy = model.policy
    try:
        obs, count = _as_batch(observation, policy.observation_space)
    except (ValueError, TypeError, KeyError):
        return None
    space = policy.action_space
    may_explore = type(learner) is QLearner and not deterministic
    if may_explore and np.random.rand() < model.exploration_rate:  # one draw for the whole batch
        actions = np.array([model.action_space.sample() for _ in range(count or 1)])
    else:
        actions = learner.act(obs, deterministic, mask).reshape(-1, *space.shape)
    actions = within_bounds(space, policy, actions)
    return actions if count else actions.squeeze(0)


def within_bounds(space: spaces.Space[Any], policy: Any, actions: np.ndarray) -> np.ndarray:
    """Return a policy's actions as the env gets them, which for a Box is within its bounds."""
    if not isinstance(space, spaces.Box):
        return actions
    if policy.squash_output:
        return policy.unscale_action(actions)
    return np.minimum(np.maximum(actions, space.low), space.high)


def _as_batch(observation: Any, space: Any) -> tuple[Any, int | None]:
    """Return a copy with a batch axis, and the batch's size, or None for a single observation."""
    if isinstance(observation, dict):
        parts = {key: _as_batch(observation[key], space[key]) for key in {*observation, *space}}
        (count,) = {count for _, count in parts.values()}
        return {key: parts[key][0] for key in observation}, count
    array = np.array(observation)
    if array.dtype.kind not in "biuf" or not array.size:
        raise TypeError("not numbers")
    if array.shape == space.shape:
        return array[None], None
    if array.shape[1:] == space.shape:
        return array, len(array)
    if array.ndim < 3 or (turned := maybe_transpose(array, space)) is array:
        raise ValueError("another shape")
    return _as_batch(turned, space)  # an image with its channels last
