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


def locate(data: Nest) -> np.ndarray:
    """Each leaf's address and row size. Kernels only prefetch by it, so it cannot do harm."""
    found = [(leaf.ctypes.data, leaf.strides[0]) for leaf in nest.leaves(data)]
    return np.array(found, np.intp).reshape(-1, 2)


class Pool:
    """Rows of a nest, handed out and taken back. Freed rows are used again before new ones."""

    def __init__(self, empty: Nest, rows: int) -> None:
        self.data = allocate(empty, rows)
        self.location = locate(self.data)
        self._rows = rows
        self._used = 0
        self._free = np.empty(rows, np.int32)  # a stack, of which `_spare` entries are in use
        self._spare = 0

    def claim(self, count: int) -> np.ndarray:
        keep = max(0, self._spare - count)
        reused = self._free[keep : self._spare].copy()
        first = self._extend(count - len(reused))
        self._spare = keep
        if len(reused) == count:
            return reused
        return np.concatenate([reused, np.arange(first, self._used, dtype=np.int32)])

    def claim_one(self) -> int:
        if not self._spare:
            return self._extend(1)
        self._spare -= 1
        return self._free.item(self._spare)

    def release(self, rows: list[int] | np.ndarray) -> None:
        self._free[self._spare : self._spare + len(rows)] = rows
        self._spare += len(rows)

    def _extend(self, count: int) -> int:
        first = self._used
        if first + count > self._rows:
            rows = max(first + count, self._rows + self._rows // 4)
            data = allocate(self.data, rows)
            nest.put(data, slice(first), nest.apply(lambda leaf: leaf[:first], self.data))
            free = np.empty(rows, np.int32)
            free[: self._spare] = self._free[: self._spare]
            self.data, self._free, self._rows = data, free, rows
            self.location = locate(data)
        self._used += count
        return first

    def visit(self, name: str, archive: Visitor) -> None:
        """Save or restore the pool."""
        self._extend(archive.value(f"{name}/used", self._used) - self._used)
        free = archive.array(f"{name}/free", self._free[: self._spare])
        self._free[: len(free)], self._spare = free, len(free)
        archive.rows(f"{name}/data", self.data, self._used)
