"""`MappedTable`: a table that lies in several mapped files, and reads as one.

Its rows are numbered `part << PART_BITS | row in that part`. So a link, which is a distance, works
as it does in memory, and one plan and one copy serve a batch from any number of parts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from envtools._data import nest
from envtools._data.nest import Nest
from envtools._lazy import LazyModule
from envtools._table.table import NOWHERE, Rows

if TYPE_CHECKING:
    from envtools._table import mapped_kernels
else:
    mapped_kernels = LazyModule("envtools._table.mapped_kernels")

PART_BITS = 40
IN_PART = (1 << PART_BITS) - 1
CAPACITY = 1 << 62  # more than any row's number, so that none wraps round
DAMAGED = "the dataset is damaged: a row number is out of range. Its verify() names the file"


def beside(rows: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Turn the `[B, ...]` row numbers that `rows` hold, which count within a part, into rows."""
    starts = rows & ~IN_PART
    return starts.reshape(starts.shape + (1,) * (numbers.ndim - rows.ndim)) + numbers


class Parts:
    """One column of all parts. Nothing in the files is trusted, so each row number is checked.

    Attributes:
        directory: `[P, 2]`: each part's address and number of rows, for the kernels.
    """

    location = NOWHERE

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays = arrays  # this keeps the addresses valid
        self._item = arrays[0].shape[1:]
        self._dtype = arrays[0].dtype
        self._row_bytes = math.prod(self._item) * self._dtype.itemsize
        self.directory = np.array([(array.ctypes.data, len(array)) for array in arrays], np.int64)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Copy out some rows."""
        result = np.empty((rows.size, self._row_bytes), np.uint8)
        mapped_kernels.copy_rows(self.directory, rows.ravel(), result)
        return np.ndarray(rows.shape + self._item, self._dtype, result)

    def span(self, row: int, count: int) -> np.ndarray:
        """View `count` rows of one part, from `row` on."""
        part = row >> PART_BITS
        start = row & IN_PART
        if not (0 <= part < len(self._arrays) and 0 <= count <= len(self._arrays[part]) - start):
            raise ValueError(DAMAGED)
        return self._arrays[part][start : start + count]


class Columns:
    """A nest whose leaves are `Parts`, or anything else that can `take` rows."""

    location = NOWHERE

    def __init__(self, leaves: object) -> None:
        self._leaves = leaves

    def take(self, rows: np.ndarray) -> Nest:
        return nest.apply(lambda leaf: leaf.take(rows), self._leaves)


class MappedTable:
    """A `Table` of steps in parts. Indices count through all parts, from 0 and without gaps."""

    capacity = CAPACITY
    location = NOWHERE

    def __init__(
        self, steps: Parts, obs: Rows, action: Rows, extras: Rows, states: Rows | None
    ) -> None:
        self._steps = steps
        self.steps = steps.directory
        self.obs = obs
        self._action = action
        self._extras = extras
        self.states = states
        self._ends = steps.directory[:, 1].cumsum()
        self.bounds = np.array([0, self._ends[-1]])

    def __len__(self) -> int:
        return self.bounds.item(1)

    def rows_of(self, index: np.ndarray) -> np.ndarray:
        if len(self._ends) == 1:
            return index
        rows = np.empty_like(index)
        mapped_kernels.find_rows(self._ends, index, rows)
        return rows

    def field(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self._steps.take(rows)[name]

    def take_actions(self, rows: np.ndarray) -> tuple[Nest, Nest]:
        return self._action.take(rows), self._extras.take(rows)

    def take_states(self, rows: np.ndarray) -> Nest | None:
        if self.states is None:
            return None
        return self.states.take(beside(rows, self.field("state", rows)))
