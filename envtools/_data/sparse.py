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
    """Gathers a `Sparse` row by row."""

    def __init__(self, rows: int, num_lanes: int, empty: Nest) -> None:
        self.slot = np.empty((rows, num_lanes), np.int32)
        self.slot.view(np.int8).fill(-1)  # filling bytes is several times quicker
        self._parts = [empty]
        self._count = 0

    def keep(self, row: int, lanes: np.ndarray, values: Nest) -> None:
        """Give `values`, which the builder now owns, to the cells `[row, lanes]`."""
        start, self._count = self._count, self._count + len(lanes)
        self._parts.append(values)
        if len(lanes) == 1:
            self.slot[row, lanes[0]] = start
        else:
            self.slot[row, lanes] = np.arange(start, self._count)

    def keep_missing(self, row: int, batch: Nest) -> None:
        """Copy from `batch` for the lanes that have no value in `row` yet."""
        lanes = (self.slot[row] < 0).nonzero()[0]
        self.keep(row, lanes, nest.take(batch, lanes))

    def build(self) -> Sparse:
        parts = self._parts
        return Sparse(self.slot, parts[1] if len(parts) == 2 else nest.concatenate(parts))
