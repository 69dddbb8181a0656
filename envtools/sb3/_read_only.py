"""Copies of the replay buffer's contents. A write would not reach the buffer, so it raises."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from envtools._data import nest
from envtools._data.nest import Nest


def _explained(write: Callable[..., Any]) -> Any:
    """Give one of an array's writing methods an error that names the cure."""

    def method(array: np.ndarray, *args: Any) -> Any:
        if not array.flags.writeable:
            raise ValueError(
                "this array is a read-only copy of the envtools replay buffer's steps. For SB3's "
                "own buffer, whose arrays can be written, give the model replay_buffer_class="
                "ReplayBuffer, or DictReplayBuffer, from stable_baselines3.common.buffers"
            )
        return write(array, *args)

    return method


class _Copy(np.ndarray):
    """A plain array in all but its error. What is computed or unpickled from it is a plain one.

    Attributes:
        marked_row: With `optimize_memory_usage`, a stock model sets the newest row of `dones` to
            True before it resets its envs. `add` sees that reset, so this one write is let pass.
    """

    marked_row: int | None = None
    __iadd__ = _explained(np.ndarray.__iadd__)
    __isub__ = _explained(np.ndarray.__isub__)
    __imul__ = _explained(np.ndarray.__imul__)
    __itruediv__ = _explained(np.ndarray.__itruediv__)
    fill = _explained(np.ndarray.fill)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not (value is True and type(key) is int and key == self.marked_row):
            _explained(np.ndarray.__setitem__)(self, key, value)

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        return array if array.ndim else array[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def read_only(copy: Nest) -> Any:
    """Return the arrays of `copy` in a form that refuses writes."""
    for array in nest.leaves(copy):
        array.flags.writeable = False
    return nest.apply(lambda array: array.view(_Copy), copy)
