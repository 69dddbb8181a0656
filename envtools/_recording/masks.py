"""Action masks: one flat array of flags, with a run of them for each choice in an action.

    Discrete(n)            n flags; flag i allows the action `start + i`
    MultiDiscrete(nvec)    sum(nvec) flags, one component after another
    MultiBinary(n)         2 * n flags: for each bit, "may be 0" and then "may be 1"

This is the layout of sb3-contrib's `action_masks()`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from envtools._data import arrays, checks, nest

MASK_KEY = "action_mask"
MASKABLE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class MaskLayout:
    """Where the flags of each choice lie in the masks of one of `MASKABLE_SPACES`.

    Attributes:
        size: The number of flags in a mask.
    """

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space = space
        if isinstance(space, spaces.Discrete):
            counts = np.array([space.n])
        elif isinstance(space, spaces.MultiDiscrete):
            counts = space.nvec
        else:
            counts = np.full(space.shape or (), 2)
        self._edges = np.cumsum(counts)
        self._first_actions = np.ravel(getattr(space, "start", 0))
        self.size = int(self._edges[-1])

    def flags(self, name: str, mask: object) -> np.ndarray:
        """Return one env's mask as `[size]` int8. It may also be what `Space.sample` takes."""
        flat = _flattened(mask)
        is_ternary = isinstance(self._space, spaces.MultiBinary) and 2 * len(flat) == self.size
        if is_ternary and np.isin(flat, (0, 1, 2)).all():  # 0 and 1 fix a bit, and 2 leaves it free
            flat = np.stack([flat != 1, flat != 0], axis=1).ravel()
        if len(flat) != self.size or not ((flat == 0) | (flat == 1)).all():
            raise ValueError(
                f"{name} must be {self.size} flags for {self._space}, with 1 for what is allowed "
                f"and 0 for what is not, got {checks.brief(mask)}"
            )
        return flat.astype(np.int8)

    def sample(self, masks: object, rng: np.random.Generator) -> np.ndarray | None:
        """Draw `[N, ...]` actions evenly from those allowed, or return None for another layout.

        A choice with nothing allowed, as in a final state, takes its first action.
        """
        parts = [np.reshape(leaf, (len(leaf), -1)) for leaf in nest.leaves(masks)]
        allowed = np.concatenate(parts, axis=1) > 0
        if allowed.shape[1] != self.size:
            return None
        draws = np.where(allowed, rng.random(allowed.shape), -1.0)
        choices = [run.argmax(axis=1) for run in np.split(draws, self._edges[:-1], axis=1)]
        actions = np.stack(choices, axis=1) + self._first_actions
        return actions.reshape(-1, *self._space.shape or ()).astype(self._space.dtype)


def _flattened(mask: object) -> np.ndarray:
    """Join a mask's parts, which may differ in length."""
    if isinstance(mask, (list, tuple)) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flattened(part) for part in mask])
    return arrays.as_numpy(mask).ravel()
