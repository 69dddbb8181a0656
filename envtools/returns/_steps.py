"""`Steps`: rewards and flags without a chunk."""

from __future__ import annotations

import numpy as np

from envtools._data import checks
from envtools._data.checks import Numbers


class Steps:
    """Rewards and flags from your own arrays or lists, all shaped `[T]` or all `[T, N]`.

    It stands in for a `Chunk` as the first argument of the functions in `envtools.returns`. Each
    argument becomes an attribute, as a NumPy array.

    Args:
        reward: What each step paid. Give a vector reward to the estimator, as `reward=`.
        terminated: The episode ended at this step for good, so nothing is bootstrapped.
        truncated: The episode was cut at this step, so its final value is bootstrapped.
        valid: False on padding. By default every row is valid.
        reset: True where a row begins an episode. It is needed only where no flag precedes it, so
            by default it is all False, unlike a chunk's.

    Examples:
        >>> Steps([1, 2, 4], terminated=[0, 0, 1], truncated=[0, 0, 0])
        Steps(shape=(3,), valid=3, terminated=1, truncated=0)
    """

    def __init__(
        self,
        reward: Numbers,
        *,
        terminated: Numbers,
        truncated: Numbers,
        valid: Numbers | None = None,
        reset: Numbers | None = None,
    ) -> None:
        self.reward = checks.numeric("reward", reward)
        shape = self.reward.shape
        if len(shape) not in (1, 2):
            raise ValueError(f"reward must have shape [T] or [T, N], got {shape}")
        self.terminated = checks.flags("terminated", terminated, shape)
        self.truncated = checks.flags("truncated", truncated, shape)
        self.valid = np.ones(shape, bool) if valid is None else checks.flags("valid", valid, shape)
        self.reset = np.zeros(shape, bool) if reset is None else checks.flags("reset", reset, shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(T,)` or `(T, N)`."""
        return self.reward.shape

    def __repr__(self) -> str:
        return (
            f"Steps(shape={self.shape}, valid={self.valid.sum()}, "
            f"terminated={self.terminated.sum()}, truncated={self.truncated.sum()})"
        )
