"""The checks that stand between a user's arrays and the kernels."""

from __future__ import annotations

from typing import Any

import numpy as np

from envtools._data import arrays, checks
from envtools._data.chunk import Chunk
from envtools.returns._steps import Steps

_BOOL, _FLOAT32, _FLOAT64 = np.dtype(bool), np.dtype(np.float32), np.dtype(np.float64)


class Call:
    """One call's arguments, checked and laid out for a kernel.

    Attributes:
        head: The reward, the masks and the discount, as every kernel takes them.
        values: The other `[T, N]` inputs, in the order given.
    """

    __slots__ = ("_dtype", "_grid", "_model", "_shape", "head", "values")

    def __init__(self, steps: Chunk | Steps, gamma: Any, values: dict[str, Any]) -> None:
        if not isinstance(steps, (Chunk, Steps)):
            raise TypeError(
                "steps must be a Chunk or Steps(reward, terminated=..., truncated=...), "
                f"got {checks.brief(steps)}"
            )
        shape = self._shape = steps.shape
        self._grid = shape if len(shape) == 2 else (shape[0], 1)
        self._model = None
        dtype: np.dtype = _FLOAT32
        for name, value in values.items():
            if type(value) is not np.ndarray:
                if self._model is None and arrays.is_tensor(value):
                    self._model = value
                value = values[name] = checks.numeric(name, value, shape)
            if value.dtype == _FLOAT64 and name != "log_rho":
                dtype = _FLOAT64
        self._dtype = dtype

        ready = self._ready
        self.values = [ready(name, value, dtype) for name, value in values.items()]
        terminated = ready("terminated", steps.terminated, _BOOL)
        valid = ready("valid", steps.valid, _BOOL)
        gammas = None
        if type(gamma) is float or gamma is None or checks.numeric("gamma", gamma).ndim == 0:
            gamma = checks.real("gamma", gamma)
        else:
            gamma, gammas = 0.0, ready("gamma", gamma, _FLOAT64)
            wrong = valid & ~terminated & ~((gammas >= 0) & (gammas <= 1))
            if wrong.any():
                raise ValueError(f"gamma must hold numbers from 0 to 1, got {gammas[wrong][0]}")
        self.head = (
            ready("reward", steps.reward, dtype),
            terminated,
            ready("truncated", steps.truncated, _BOOL),
            ready("reset", steps.reset, _BOOL),
            valid,
            gamma,
            gammas,
        )

    def _ready(self, name: str, value: Any, dtype: np.dtype) -> np.ndarray:
        """Give every array one memory layout, so that a kernel is compiled once per dtype."""
        if (
            type(value) is np.ndarray
            and value.dtype is dtype
            and value.shape == self._shape
            and value.flags.carray
        ):
            return value if value.ndim == 2 else value.reshape(self._grid)
        array = checks.cast(name, checks.numeric(name, value, self._shape), dtype)
        return (array if array.flags.carray else array.copy()).reshape(self._grid)

    def empty(self, dtype: Any = None) -> np.ndarray:
        """Allocate a `[T, N]` output."""
        return np.empty(self._grid, dtype or self._dtype)

    def empty_pair(self) -> np.ndarray:
        """Allocate two outputs in one block, which the allocator reuses without page faults."""
        return np.empty((2, *self._grid), self._dtype)

    def carry(self, dtype: Any = np.float64) -> np.ndarray:
        """Allocate the sum that each lane carries from row to row."""
        return np.zeros(self._grid[1], dtype)

    def result(self, array: np.ndarray) -> Any:
        """Return an output in the shape, library and device of the inputs."""
        if len(self._shape) == 1:
            array = array.reshape(self._shape)
        return array if self._model is None else arrays.like(array, self._model)
