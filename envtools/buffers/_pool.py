"""Storage for things that the ring's steps refer to, and of which there is no fixed number."""

from __future__ import annotations

import numpy as np

from envtools._data import nest
from envtools._data.nest import Nest
from envtools.buffers._archive import Visitor


def allocate(empty: Nest, rows: int) -> Nest:
    """Allocate zeros like `empty`. The system backs them with memory only as they are written."""
    return nest.apply(lambda leaf: np.zeros((rows, *leaf.shape[1:]), leaf.dtype), empty)


def row_bytes(data: Nest) -> int:
    """The size of one row of `data`."""
    return sum(leaf.itemsize * int(np.prod(leaf.shape[1:])) for leaf in nest.leaves(data))


class Pool:
    """Rows of a nest, handed out and taken back. Freed rows are used again before new ones."""

    def __init__(self, empty: Nest, rows: int) -> None:
        self.data = allocate(empty, rows)
        self._rows = rows
        self._used = 0
        self._free: list[int] = []

    def claim(self, count: int) -> np.ndarray:
        keep = max(0, len(self._free) - count)
        reused = self._free[keep:]
        first = self._extend(count - len(reused))
        del self._free[keep:]
        return np.array([*reused, *range(first, self._used)], np.int32)

    def claim_one(self) -> int:
        return self._free.pop() if self._free else self._extend(1)

    def release(self, rows: list[int]) -> None:
        self._free += rows

    def _extend(self, count: int) -> int:
        first = self._used
        if first + count > self._rows:
            rows = max(first + count, self._rows + self._rows // 4)
            data = allocate(self.data, rows)
            nest.put(data, slice(first), nest.apply(lambda leaf: leaf[:first], self.data))
            self.data, self._rows = data, rows
        self._used += count
        return first

    def visit(self, name: str, archive: Visitor) -> None:
        """Save or restore the pool."""
        self._extend(archive.value(f"{name}/used", self._used) - self._used)
        self._free = archive.array(f"{name}/free", np.array(self._free, np.int32)).tolist()
        archive.rows(f"{name}/data", self.data, self._used)
