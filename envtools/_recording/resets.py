"""Resetting single lanes of a vector env, and the faults of Gymnasium's that this meets."""

from __future__ import annotations

import copy
import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, VectorEnv


def reset_needed(ended: np.ndarray) -> ResetNeeded:
    """The error for a step while autoreset is disabled and the lanes of `ended` wait."""
    return ResetNeeded(
        f"lanes {ended.nonzero()[0].tolist()} have ended and autoreset is disabled; "
        "call reset(options={'reset_mask': terminated | truncated}) before step()"
    )


def keeps_pending_autoreset(base: Any) -> bool:
    """Tell whether a next-step env still resets a finished lane after `reset()` has done so."""
    return (
        isinstance(base, AsyncVectorEnv)
        and not base.shared_memory
        and _pipes_keep_pending_autoreset(base.context)
    )


def probe_pending_autoreset(env: VectorEnv) -> np.ndarray | None:
    """Find the lanes that such an env will reset again, when its last step's result was lost.

    The env cannot be asked. But a step uses up every pending reset, and its flags show the new
    ones. Reset the env afterwards.
    """
    base = env.unwrapped
    base.reset()
    _, _, terminated, truncated, _ = base.step(copy.deepcopy(base.action_space).sample())
    ended = terminated | truncated
    return ended if ended.any() else None


class _OneStepEnv(gymnasium.Env[Any, Any]):
    observation_space = action_space = spaces.Discrete(1)

    def reset(self, **_: Any) -> tuple[int, dict[str, Any]]:
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        return 0, 0.0, True, False, {}


@functools.cache
def _pipes_keep_pending_autoreset(context: str | None) -> bool:
    # Gymnasium 1.4 does. Trying it, once, stays right when a later version stops doing so.
    probe = AsyncVectorEnv([_OneStepEnv], shared_memory=False, context=context)
    try:
        for _ in range(2):
            probe.reset()
            terminated = probe.step(np.zeros(1, np.int64))[2]
        return not terminated[0]
    finally:
        probe.close()


class MaskOptions(dict[str, Any]):
    """`reset` options whose `reset_mask` can be popped again and again.

    Gymnasium's vector envs pop the mask, and its `RecordEpisodeStatistics` looks for it only
    afterwards. Given a plain dict, that wrapper clears the statistics of every lane.

    It takes keywords as a dict does, since Gymnasium's array conversions rebuild it that way.
    """

    def __init__(self, reset_mask: np.ndarray, **options: object) -> None:
        super().__init__(options, reset_mask=reset_mask)
        self._mask = reset_mask

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def __missing__(self, key: str) -> np.ndarray:
        if key != "reset_mask":
            raise KeyError(key)
        return self._mask

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, *((self._mask,) if key == "reset_mask" else default))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # sub-environments in other processes get a plain dict
