"""What the estimators take: `Steps`, and the checks between a user's arrays and the kernels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from envtools._data import arrays, checks
from envtools._data.checks import Numbers
from envtools._data.chunk import Chunk
from envtools._data.saving import StablePickle
from envtools._data.spec import Shape

_BOOL = np.dtype(bool)
_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Steps(StablePickle):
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


_KINDS = (Chunk, Steps)


class Call:
    """One call's arguments, as the C-ordered `[T, N]` arrays that kernels trust them to be.

    Trailing axes become more lanes, so the kernels need not know of them: with `[T, N, Q]` values,
    each mask is repeated `Q` times, and a kernel sees `[T, N * Q]`. The steps' own fields are
    checked too, as they may have been replaced since they were made.

    Args:
        steps: The estimator's first argument.
        reward: What the user gave in place of its rewards, or None.
        gamma: A number or an array.
        values: The value estimates, by the names of their arguments. `next_value` is one.

    Attributes:
        arrays: The reward and the masks, in the order of the kernels' `StepArrays`.
        terms: `(gamma, None, *values)`, or `(0.0, gammas, *values)` for an array of discounts.
        grid: The `(T, N)` that a kernel sees, and so the shape of its outputs.
        dtype: That of the results.
    """

    def __init__(
        self, steps: Chunk[Any] | Steps, reward: object, gamma: object, values: dict[str, Any]
    ) -> None:
        checks.instance("steps", steps, _KINDS, "a Chunk or Steps(reward, terminated=, truncated=)")
        # The results follow the values: their dtype, and the device of the first tensor.
        self._tensor = None
        dtype: np.dtype = _FLOAT32
        for name, value in values.items():
            if type(value) is not np.ndarray:
                if self._tensor is None and arrays.is_tensor(value):
                    self._tensor = value
                value = values[name] = checks.numeric(name, value)
            if value.dtype == _FLOAT64:
                dtype = _FLOAT64
        self.dtype = dtype

        # `lead` is the shape of the steps, and `shape` that of the values and the results.
        lead = shape = self._lead = steps.shape
        if reward is None and values["next_value"].shape == lead:
            reward = steps.reward
        else:
            name = next(iter(values))
            shape = values[name].shape
            reward = checks.numeric("reward", steps.reward if reward is None else reward)
            if not shape == reward.shape == (*lead, 1):  # such a reward shows that the 1 is meant
                checks.trailing_axes(name, shape, lead)
            reward = _matched("reward", reward, lead, shape)
        self._shape = shape
        self.grid = shape if len(shape) == 2 else (*shape[:1], math.prod(shape[1:]))

        for name, value in values.items():
            values[name] = self._as_grid(name, value, shape, dtype)
        terminated = self._as_grid("terminated", steps.terminated, lead, _BOOL)
        truncated = self._as_grid("truncated", steps.truncated, lead, _BOOL)
        reset = self._as_grid("reset", steps.reset, lead, _BOOL)
        valid = self._as_grid("valid", steps.valid, lead, _BOOL)
        reward = self._as_grid("reward", reward, shape, dtype)
        self.arrays = (reward, terminated, truncated, reset, valid)

        if type(gamma) is float or gamma is None or checks.numeric("gamma", gamma).ndim == 0:
            self.terms: tuple[object, ...] = (checks.real("gamma", gamma), None, *values.values())
        else:
            gammas = _matched("gamma", checks.numeric("gamma", gamma), lead, shape)
            gammas = self._as_grid("gamma", gammas, shape, _FLOAT64)
            wrong = gammas[valid & ~terminated & ~((gammas >= 0) & (gammas <= 1))]
            if wrong.size:
                raise ValueError(f"gamma must hold numbers from 0 to 1, got {wrong[0]}")
            self.terms = (0.0, gammas, *values.values())

    def _as_grid(self, name: str, value: object, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """Check that `value` has `shape`, and give it the layout for which kernels are compiled."""
        if (
            type(value) is np.ndarray
            and value.dtype is dtype
            and value.shape == shape == self._shape
            and value.flags.carray
        ):
            return value if value.ndim == 2 else value.reshape(self.grid)
        array = checks.cast(name, checks.numeric(name, value, shape), dtype)
        if shape != self._shape:
            array = _repeated(array, self._shape)
        return (array if array.flags.carray else array.copy()).reshape(self.grid)

    def rho(self, log_rho: object, clip: float) -> np.ndarray:
        """Return `exp(log_rho)`. NumPy does that with vector code, which a kernel cannot.

        Ratios up to `clip` do not overflow, as a huge one may be cancelled by a tiny one.
        """
        if self._tensor is None and arrays.is_tensor(log_rho):
            self._tensor = log_rho
        log_rho = self._as_grid("log_rho", log_rho, self._lead, self.dtype)
        with np.errstate(all="ignore"):  # a cell that is not used may hold anything
            return np.exp(log_rho, dtype=self.dtype if clip < _LARGEST_FLOAT32 else _FLOAT64)

    def empty_pair(self) -> tuple[np.ndarray, np.ndarray]:
        """Allocate two outputs in one block, which the allocator reuses without page faults."""
        block = np.empty((2, *self.grid), self.dtype)
        return block[0], block[1]

    def result(self, array: np.ndarray) -> Any:
        """Return an output in the shape, library and device of the inputs."""
        if len(self._shape) != 2:
            array = array.reshape(self._shape)
        return array if self._tensor is None else arrays.like(array, self._tensor)


def _repeated(array: np.ndarray, shape: Shape) -> np.ndarray:
    """View `array` as `shape`. Unlike NumPy's broadcasting, this adds the missing axes last."""
    return np.broadcast_to(array.reshape(array.shape + (1,) * (len(shape) - array.ndim)), shape)


def _matched(name: str, array: np.ndarray, lead: Shape, shape: Shape) -> np.ndarray:
    """Repeat rewards or discounts over values of `shape`, if that can mean only one thing.

    `[T, N, K]` rewards fit `[T, N, K, Q]` values. With `[T, N, K, K]` values they could belong to
    either axis, so they are refused.
    """
    if array.shape == shape:
        return array
    if array.shape[: len(lead)] != lead or shape == lead:
        checks.trailing_axes(name, array.shape, lead)
    own = array.shape[len(lead) :]
    theirs = shape[len(lead) :]
    places = [  # the axes of the values at which the array's own could begin
        start
        for start in range(len(theirs) - len(own) + 1)
        if all(size in (1, theirs[start + i]) for i, size in enumerate(own))
    ]
    if 0 not in places:
        raise ValueError(
            f"{name} must have shape {lead}, or go on with the axes of the values, {shape}, got "
            f"{array.shape}; the values must have each of its axes, so give it size 1 on any that "
            "it is the same along"
        )
    if len(places) > 1 and any(size > 1 for size in own):
        first = array.shape + (1,) * (len(theirs) - len(own))
        last = lead + (1,) * places[-1] + own + (1,) * (len(theirs) - len(own) - places[-1])
        raise ValueError(
            f"{name} of shape {array.shape} fits values of shape {shape} in more than one way; "
            f"reshape it to say which, such as {first} or {last}"
        )
    return _repeated(array, shape)
