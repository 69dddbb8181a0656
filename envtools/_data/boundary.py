"""The one definition of where a run of steps ends, and of a chunk's place in its stream.

A *row* of a lane is a *step* if it is valid. A *run* is a stretch of steps in which each is the
next of the same episode: no return, window or recurrent state may reach from one run into another.
Here is a lane with every way for a run to end:

    row          0   1   2   3   4   5   6   7   8   9
    valid        x   x   .   x   x   x   x   x   x   x
    terminated   .   x   .   .   .   .   .   .   .   .
    truncated    .   .   .   .   x   .   .   .   .   .
    reset        x   .   .   x   .   x   .   x   .   .
    continues    x   .   .   x   .   x   .   x   x   .
    runs         [---]       [---]   [---]   [-------]

Row 1 terminates, and row 2 is the filler of a next-step env, which is no step. Row 4 meets a time
limit. After row 6 the user called `reset()`, which only row 7 shows. Row 9 is the chunk's last, and
`Origin` tells whether another chunk carries it on. Each run's last step bootstraps from its own
`next_obs`, unless it is terminated.
"""

from __future__ import annotations

import os
from typing import NamedTuple, TypeVar

import numpy as np

from envtools._data import nest
from envtools._data.nest import Nest

Flags = TypeVar("Flags", np.ndarray, np.bool_)


def continues(
    valid: Flags, terminated: Flags, truncated: Flags, next_valid: Flags, next_reset: Flags
) -> Flags:
    """Tell whether the row after this one is the next step of the same episode.

    It takes NumPy bools or arrays of them, and the kernels compile it as it stands.
    """
    return valid & next_valid & ~(terminated | truncated | next_reset)


def links(
    valid: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, reset: np.ndarray
) -> np.ndarray:
    """Apply `continues` to whole `[T, ...]` masks. The last row has no row after it."""
    result = np.zeros(valid.shape, bool)
    result[:-1] = continues(valid[:-1], terminated[:-1], truncated[:-1], valid[1:], reset[1:])
    return result


def starts(valid: np.ndarray, linked: np.ndarray) -> np.ndarray:
    """Mark the valid rows that begin a run of steps, given the result of `links`."""
    result = valid.copy()
    result[1:] &= ~linked[:-1]
    return result


def new_stream() -> int:
    """Return an id that no other stream has, in any process, however things were seeded."""
    return int.from_bytes(os.urandom(16), "little")


class Origin(NamedTuple):
    """Where a chunk comes from. A *stream* is all the chunks of one recorder, in order.

    Positions count valid steps, so neither padding nor a dropped all-filler chunk opens a gap.
    An invalid row inside a chunk does end a run of steps. A slice that begins just after one
    says so in `after_hole`, since the slice before it only seems to end in padding.
    """

    stream: int
    lanes: np.ndarray  # [N]: which of the stream's lanes each column is
    position: np.ndarray  # [N]: the lane's valid steps before row 0
    last: bool  # the stream ends with this chunk
    after_hole: np.ndarray | None = None  # [N] bool, or None if that is so in no lane
    overlapping: bool = False  # the lanes are windows that repeat each other's steps

    @classmethod
    def alone(cls, num_lanes: int) -> Origin:
        """The origin of a chunk that is a whole stream by itself."""
        return cls(new_stream(), np.arange(num_lanes), np.zeros(num_lanes, np.int64), True)


class Sparse(NamedTuple):
    """What a chunk keeps only where runs end: final observations, or the states that followed.

    Cell `[t, n]` has the value `values[slot[t, n]]`, or none where its slot is -1.
    """

    slot: np.ndarray  # [T, N] int32
    values: Nest  # [K, ...]

    @classmethod
    def at(cls, mask: np.ndarray, values: Nest) -> Sparse:
        """Give `values` to the cells of `mask`, in the order of `x[mask]`."""
        slot = np.full(mask.shape, -1, np.int32)
        slot[mask] = np.arange(np.count_nonzero(mask))
        return cls(slot, values)


class SparseBuilder:
    """Gathers a `Sparse` row by row. An interrupted call leaves no cell with a wrong value."""

    def __init__(self, rows: int, num_lanes: int) -> None:
        self.slot = np.full((rows, num_lanes), -1, np.int32)
        self._parts: dict[int, Nest] = {}  # by the slot of their first value
        self._count = 0

    def keep(self, row: int, lanes: np.ndarray, values: Nest) -> None:
        """Give `values`, which the builder now owns, to the cells `[row, lanes]`."""
        start = self._count
        end = start + len(lanes)
        self._parts[start] = values
        self._count = end
        self.slot[row][lanes] = np.arange(start, end)

    def build(self, last_row: int, batch: Nest) -> Sparse:
        """Return all that was kept, with values from `batch` for the rest of `last_row`."""
        lanes = (self.slot[last_row] < 0).nonzero()[0]
        self.keep(last_row, lanes, nest.take(batch, lanes))
        parts = list(self._parts.values())
        return Sparse(self.slot, parts[0] if len(parts) == 1 else nest.concatenate(parts))
