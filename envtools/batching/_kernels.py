"""The compiled part of laying runs of rows out as a batch."""

from __future__ import annotations

from typing import Any

from envtools._jit import kernel

Array = Any


@kernel
def lay_out(
    starts: Array, sizes: Array, stride: int, end_to_end: bool,
    reward: Array, terminated: Array, truncated: Array, reset: Array, valid: Array, slot: Array,
    cells: Array, new_reward: Array, flags: Array, new_slot: Array, successors: Array,
) -> int:  # fmt: skip
    """Copy runs of the source's flat cells, `stride` apart, into a lane each or all into one.

    `new_reward` and the four grids of `flags` arrive as zeros. `cells` gets the source cell behind
    each new one: padding repeats its run's last. `successors` gets the source cells whose
    `next_obs` is not in the next row, in the order of their new slots. Returns their count.
    """
    rows, lanes = cells.shape
    count = t = 0
    for i in range(len(starts) if end_to_end else lanes):
        lane, t = (0, t) if end_to_end else (i, 0)
        cell, size = (starts[i], sizes[i]) if i < len(starts) else (0, 0)
        for k in range(size):
            cell = starts[i] + k * stride
            cells[t, lane], new_reward[t, lane], new_slot[t, lane] = cell, reward[cell], -1
            flags[0, t, lane], flags[1, t, lane] = terminated[cell], truncated[cell]
            flags[2, t, lane], flags[3, t, lane] = reset[cell], valid[cell]
            if valid[cell] and (slot[cell] >= 0 or k == size - 1):
                new_slot[t, lane], successors[count] = count, cell
                count += 1
            t += 1
        for u in range(t, t if end_to_end else rows):
            cells[u, lane], new_slot[u, lane] = cell, -1
    return count
