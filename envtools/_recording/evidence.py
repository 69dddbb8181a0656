"""Noticing an env that is taken to be same-step, but shows next-step filler."""

from __future__ import annotations

import warnings

import numpy as np

from envtools._recording.decoder import VectorStep

_ENOUGH = 3  # episodes


class ZeroRewardWatch:
    """Warns if the step after an ending never pays, though every other step does.

    A final observation proves that an env is same-step. Without one, only the rewards can tell.
    """

    def __init__(self, env: object) -> None:
        self._name = type(env).__name__
        self._ended: np.ndarray | None = None
        self._unpaid = 0
        self._watching = True

    def step(self, step: VectorStep) -> None:
        """Take note of a step."""
        if not self._watching:
            return
        after_ending = np.zeros(len(step.reward), bool) if self._ended is None else self._ended
        self._ended = step.ended if step.final_obs is not None else None
        if ((step.reward == 0) != after_ending).any():
            self._watching = False
            return
        self._unpaid += int(after_ending.sum())
        if self._unpaid >= _ENOUGH:
            self._watching = False
            warnings.warn(
                f"{self._name} is taken to be same-step, but its reward is 0 on just the steps "
                "that follow an ending, as if it spent them on its reset; "
                "envtools.testing.check_vector_env shows its autoreset mode",
                RuntimeWarning,
                stacklevel=3,
            )
