"""`Steps`: rewards and flags without a chunk."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from envtools._data import arrays, checks
from envtools._data import arrays as trailing
from envtools._data.checks import Numbers
from envtools._data.chunk import MASKS, Chunk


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


# The checks that stand between a user's arrays and the kernels, which check nothing.


_BOOL = np.dtype(bool)
_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class _Fields(NamedTuple):
    """The fields of the steps, with the reward to use, in the shape of the values."""

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    reset: np.ndarray
    valid: np.ndarray


class Call:
    """One call's arguments, as C-ordered `[T, N]` arrays of one shape.

    Trailing axes become more lanes, so the kernels need not know of them.

    The steps' own fields are checked too, as they may have been replaced since they were made.

    Attributes:
        rows: The reward and the masks, in the order of the kernels' `Rows`.
        gamma: The discount, if it is one number.
        gammas: The discounts if they are an array, or else None.
        values: The other inputs, by name.
    """

    __slots__ = ("_dtype", "_grid", "_shape", "_tensor", "gamma", "gammas", "rows", "values")

    def __init__(
        self, steps: Chunk[Any] | Steps, reward: object, gamma: object, values: dict[str, Any]
    ) -> None:
        if not isinstance(steps, (Chunk, Steps)):
            raise TypeError(
                "steps must be a Chunk or Steps(reward, terminated=..., truncated=...), "
                f"got {checks.brief(steps)}"
            )
        shape = self._shape = steps.shape
        if len(shape) not in (1, 2):
            raise ValueError(f"reward must have shape [T] or [T, N], got {shape}")
        self._grid = shape if len(shape) == 2 else (shape[0], 1)

        # The results follow the values: their dtype, and the device of the first tensor.
        self._tensor = None
        dtype: np.dtype = _FLOAT32
        for name, value in values.items():
            if type(value) is not np.ndarray:
                if self._tensor is None and arrays.is_tensor(value):
                    self._tensor = value
                value = values[name] = checks.numeric(name, value)
            if value.dtype == _FLOAT64 and name != "log_rho":
                dtype = _FLOAT64
        self._dtype = dtype

        fields: Chunk[Any] | Steps | _Fields = steps
        if reward is not None or values["next_value"].shape != shape:
            fields = self._spread(steps, reward, values)

        for name, value in values.items():
            values[name] = self._as_grid(name, value, dtype)
        self.values: dict[str, np.ndarray] = values
        terminated = self._as_grid("terminated", fields.terminated, _BOOL)
        valid = self._as_grid("valid", fields.valid, _BOOL)
        self.rows = (
            self._as_grid("reward", fields.reward, dtype),
            terminated,
            self._as_grid("truncated", fields.truncated, _BOOL),
            self._as_grid("reset", fields.reset, _BOOL),
            valid,
        )
        if type(gamma) is float or gamma is None or checks.numeric("gamma", gamma).ndim == 0:
            self.gamma = checks.real("gamma", gamma)
            self.gammas = None
        else:
            self.gamma = 0.0
            gammas = trailing.matched("gamma", checks.numeric("gamma", gamma), shape, self._shape)
            self.gammas = self._checked_gammas(gammas, valid & ~terminated)

    def _spread(
        self, steps: Chunk[Any] | Steps, reward: object, values: dict[str, np.ndarray]
    ) -> _Fields:
        """Take on the values' shape, and repeat whatever is given once a step to match it."""
        lead = steps.shape
        name, first = next(iter(values.items()))
        shape = first.shape
        rewards = checks.numeric("reward", steps.reward if reward is None else reward)
        # A reward of the same shape shows that a last axis of size 1 is meant.
        if not shape == rewards.shape == (*lead, 1):
            trailing.check(name, shape, lead)
        self._shape = shape
        self._grid = (shape[0], math.prod(shape[1:]))

        def per_step(name: str, value: object) -> np.ndarray:
            array = checks.numeric(name, value, lead)
            return array if shape == lead else trailing.spread(array, shape)

        if "log_rho" in values:
            values["log_rho"] = per_step("log_rho", values["log_rho"])
        masks = {name: per_step(name, getattr(steps, name)) for name in MASKS}
        return _Fields(trailing.matched("reward", rewards, lead, shape), **masks)

    def _checked_gammas(self, gamma: object, used: np.ndarray) -> np.ndarray:
        gammas = self._as_grid("gamma", gamma, _FLOAT64)
        wrong = gammas[used & ~((gammas >= 0) & (gammas <= 1))]
        if wrong.size:
            raise ValueError(f"gamma must hold numbers from 0 to 1, got {wrong[0]}")
        return gammas

    def _as_grid(self, name: str, value: object, dtype: np.dtype) -> np.ndarray:
        """Give every array one memory layout, so that a kernel is compiled once per dtype."""
        if (
            type(value) is np.ndarray
            and value.dtype is dtype
            and value.shape == self._shape
            and value.flags.carray
        ):
            return value if value.ndim == 2 else value.reshape(self._grid)
        array = checks.cast(name, checks.numeric(name, value, self._shape), dtype)
        if not array.flags.carray:
            array = array.copy()
        return array.reshape(self._grid)

    def rho(self, clip: float = 1.0) -> np.ndarray:
        """Return `exp(log_rho)`. NumPy does that with vector code, which a kernel cannot.

        Ratios up to `clip` do not overflow, as a huge one may be cancelled by a tiny one.
        """
        dtype = self._dtype if clip < _LARGEST_FLOAT32 else _FLOAT64
        with np.errstate(all="ignore"):  # a cell that is not used may hold anything
            return np.exp(self.values["log_rho"], dtype=dtype)

    def empty(self) -> np.ndarray:
        """Allocate a `[T, N]` output."""
        return np.empty(self._grid, self._dtype)

    def empty_pair(self) -> np.ndarray:
        """Allocate two outputs in one block, which the allocator reuses without page faults."""
        return np.empty((2, *self._grid), self._dtype)

    def carry(self, dtype: DTypeLike = np.float64) -> np.ndarray:
        """Allocate the sum that each lane carries from row to row."""
        return np.zeros(self._grid[1], dtype)

    def result(self, array: np.ndarray) -> Numbers:
        """Return an output in the shape, library and device of the inputs."""
        if len(self._shape) != 2:
            array = array.reshape(self._shape)
        return array if self._tensor is None else arrays.like(array, self._tensor)
