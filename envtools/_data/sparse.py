"""Values that only a few of a chunk's cells have: final observations and bootstrap states."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from envtools._data import nest
from envtools._data.nest import Nest


class Sparse(NamedTuple):
    """Cell `[t, n]` has the value `values[slot[t, n]]`, or none where its slot is -1."""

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
        self.slot = np.empty((rows, num_lanes), np.int32)
        self.slot.view(np.int8).fill(-1)  # filling bytes is several times quicker
        self._parts: dict[int, Nest] = {}  # by the slot of their first value
        self._count = 0

    def keep(self, row: int, lanes: np.ndarray, values: Nest) -> None:
        """Give `values`, which the builder now owns, to the cells `[row, lanes]`."""
        start = self._count
        end = start + len(lanes)
        self._parts[start] = values
        self._count = end
        if len(lanes) == 1:
            self.slot[row, lanes[0]] = start
        else:
            self.slot[row, lanes] = np.arange(start, end)

    def keep_missing(self, row: int, batch: Nest) -> None:
        """Copy from `batch` for the lanes that have no value in `row` yet."""
        lanes = (self.slot[row] < 0).nonzero()[0]
        self.keep(row, lanes, nest.take(batch, lanes))

    def build(self) -> Sparse:
        """Return all that was kept. `keep` must have been called, if only with no lanes."""
        parts = list(self._parts.values())
        return Sparse(self.slot, parts[0] if len(parts) == 1 else nest.concatenate(parts))
