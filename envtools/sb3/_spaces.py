"""The spaces that SB3 can work with, and those that its envs really deliver."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv


def zero_based(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """Return `space` with every discrete part counting from 0, as SB3 assumes that they do."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, zero_based(inner)) for key, inner in space.items()])
    if isinstance(space, spaces.Discrete) and space.start:
        return spaces.Discrete(space.n)
    if isinstance(space, spaces.MultiDiscrete) and space.start.any():
        return spaces.MultiDiscrete(space.nvec, np.dtype(space.dtype).type)
    return space


def shifted(space: spaces.Space[Any], value: Any, sign: int) -> Any:
    """Move a value from `space` to `zero_based(space)` with a `sign` of -1, and back with 1."""
    if isinstance(space, spaces.Dict):
        return {key: shifted(inner, value[key], sign) for key, inner in space.items()}
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return value + space.start if sign > 0 else value - space.start
    return value


def chosen_space(venv: VecEnv) -> spaces.Space[Any]:
    """Return the action space, allowing for SB3 choosing fractions even in a Box of integers."""
    space = venv.action_space
    if not isinstance(space, spaces.Box) or np.issubdtype(space.dtype, np.floating):
        return space
    dtype = np.result_type(space.low, np.float32).type
    return spaces.Box(space.low.astype(dtype), space.high.astype(dtype), dtype=dtype)
