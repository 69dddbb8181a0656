"""Storage for things that the ring's steps refer to, and of which there is no fixed number."""

from __future__ import annotations

import numpy as np

from envtools._data import nest
from envtools._data.nest import Nest
from envtools._table.table import Column, locate


class RowStore(Column):
    """Rows of a nest, handed out and taken back. Freed rows are used again before new ones.

    Attributes:
        used: How many rows have ever been handed out. They are the first ones.
        stack: Its first `spare` entries are the free rows. It has room for all rows.
    """

    def __init__(self, empty: Nest, rows: int) -> None:
        super().__init__(nest.allocate(empty, rows))
        self.location = locate(self.data)
        self.used = 0
        self.stack = np.empty(rows, np.int32)
        self.spare = 0

    @property
    def free(self) -> np.ndarray:
        """The rows that have been taken back."""
        return self.stack[: self.spare]

    def claim(self, count: int) -> np.ndarray:
        if not self.spare:
            first = self.extend(count)
            return np.arange(first, first + count)
        keep = max(0, self.spare - count)
        reused = self.stack[keep : self.spare].astype(np.int64)
        first = self.extend(count - len(reused))
        self.spare = keep
        if len(reused) == count:
            return reused
        return np.concatenate([reused, np.arange(first, self.used)])

    def claim_one(self) -> int:
        if not self.spare:
            return self.extend(1)
        self.spare -= 1
        return self.stack.item(self.spare)

    def release(self, rows: list[int] | np.ndarray) -> None:
        self.stack[self.spare : self.spare + len(rows)] = rows
        self.spare += len(rows)

    def extend(self, count: int) -> int:
        """Hand out `count` rows that were never used, and return the first."""
        first = self.used
        if first + count > len(self.stack):
            rows = max(first + count, len(self.stack) * 5 // 4)
            data = nest.allocate(self.data, rows)
            nest.put(data, slice(first), nest.view(self.data, slice(first)))
            free = np.empty(rows, np.int32)
            free[: self.spare] = self.free
            self.data = data
            self.location = locate(data)
            self.stack = free
        self.used += count
        return first
