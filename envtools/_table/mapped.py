"""`MappedTable`: a table that lies in several mapped files, and reads as one.

Its rows are numbered `part << PART_BITS | row in that part`. So a link, which is a distance, works
as it does in memory, and one plan and one copy serve a batch from any number of parts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from envtools._data import nest
from envtools._data.nest import Nest
from envtools._jit import copy_bytes, helper, kernel, prefetch_row, record_at
from envtools._table.table import NOWHERE, STEP, Rows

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
        copy_rows(self.directory, rows.ravel(), result)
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
        find_rows(self._ends, index, rows)
        return rows

    def field(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self._steps.take(rows)[name]

    def take_actions(self, rows: np.ndarray) -> tuple[Nest, Nest]:
        return self._action.take(rows), self._extras.take(rows)

    def take_states(self, rows: np.ndarray) -> Nest | None:
        if self.states is None:
            return None
        return self.states.take(beside(rows, self.field("state", rows)))


# Reading a `MappedTable` by address. Unlike other kernels, these check every row number.


_STEP_BYTES = STEP.itemsize


@helper
def address_of(directory: np.ndarray, row: int, row_bytes: int) -> int:
    part = row >> PART_BITS
    if part < 0 or part >= len(directory) or (row & IN_PART) >= directory[part, 1]:
        raise ValueError(DAMAGED)
    return directory[part, 0] + (row & IN_PART) * row_bytes


@helper
def mapped_step(directory: np.ndarray, row: int) -> np.record:
    """Return a step whose link stays within its part."""
    step = record_at(address_of(directory, row, _STEP_BYTES), STEP)
    steps_left = directory[row >> PART_BITS, 1] - (row & IN_PART)
    if step.next < 0 or step.next >= steps_left or step.state < -1 or step.blank:
        raise ValueError(DAMAGED)
    return step


@helper
def prefetch_mapped_step(directory: np.ndarray, row: int) -> None:
    """Start loading a step. The row may lie past the end of its part."""
    part = min(row >> PART_BITS, len(directory) - 1)
    prefetch_row(directory[part, 0], _STEP_BYTES, row & IN_PART)


@kernel
def copy_rows(directory: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`, which is `[len(rows), bytes in a row]`."""
    row_bytes = out.shape[1]
    for row in rows:
        prefetch_row(address_of(directory, row, row_bytes), row_bytes, 0)
    for i in range(len(rows)):
        target = np.intp(out.ctypes.data) + i * row_bytes
        copy_bytes(target, address_of(directory, rows[i], row_bytes), row_bytes)


@kernel
def find_rows(ends: np.ndarray, index: np.ndarray, rows: np.ndarray) -> None:
    """Turn indices into rows, given the index at which each part ends."""
    for i in range(len(index)):
        part = 0
        count = len(ends)
        while count > 1:  # a bisection without branches, which random indices would mispredict
            half = count // 2
            part += half * (ends[part + half - 1] <= index[i])
            count -= half
        start = ends[part - 1] if part else 0
        rows[i] = (part << PART_BITS) + index[i] - start
