"""Reading a `MappedTable` by address. Unlike other kernels, these check every row number."""

from __future__ import annotations

import numpy as np

from envtools._jit import copy_bytes, helper, kernel, prefetch_row, record_at
from envtools._table.mapped import DAMAGED, IN_PART, PART_BITS
from envtools._table.table import STEP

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
