"""Copies of the replay buffer's contents. A write would not reach the buffer, so it raises."""

from __future__ import annotations

from typing import Any

import numpy as np

from envtools._data import nest
from envtools._data.nest import Nest

_REFUSAL = (
    "this array is a read-only copy of the envtools replay buffer's steps. For SB3's own buffer, "
    "whose arrays can be written, give the model replay_buffer_class=ReplayBuffer, or "
    "DictReplayBuffer, from stable_baselines3.common.buffers"
)


class _Copy(np.ndarray):
    """A plain array in all but its error. What is computed or unpickled from it is a plain one.

    Attributes:
        marked_row: With `optimize_memory_usage`, a stock model sets the newest row of `dones` to
            True before it resets its envs. `add` sees that reset, so this one write is let pass.
    """

    marked_row: int | None = None

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.flags.writeable:  # a copy of this one
            super().__setitem__(key, value)
        elif not (value is True and type(key) is int and key == self.marked_row):
            raise ValueError(_REFUSAL)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Compute on plain arrays. All arithmetic comes here, and `+=` and the like give `out`."""
        if any(type(out) is _Copy and not out.flags.writeable for out in options.get("out", ())):
            raise ValueError(_REFUSAL)
        plain = nest.apply(lambda x: np.asarray(x) if type(x) is _Copy else x, (inputs, options))
        return getattr(ufunc, method)(*plain[0], **plain[1])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def read_only(copy: Nest) -> Any:
    """Return the arrays of `copy` in a form that refuses writes."""
    for array in nest.leaves(copy):
        array.flags.writeable = False
    return nest.apply(lambda array: array.view(_Copy), copy)
