"""A sum tree with eight children to a node, which is one cache line of them. Compiled.

The levels lie end to end, leaves first, and level `k` begins at `starts[k]`. `sums` holds them
all; `mins` holds the smallest positive leaf below each node above the leaves, or 0 for none.
A node is always summed anew from its children, never adjusted, so rounding cannot build up.
"""

from __future__ import annotations

import numpy as np

from envtools._jit import helper, kernel, prefetch_row


@helper
def refresh(sums: np.ndarray, mins: np.ndarray, starts: np.ndarray, level: int, node: int) -> None:
    first = starts[level - 1] + 8 * node
    leaves = starts[1]
    total = 0.0
    least = np.inf
    for child in range(first, first + 8):
        total += sums[child]
        below = sums[child] if level == 1 else mins[child - leaves]
        least = min(least, below if below > 0.0 else np.inf)
    sums[starts[level] + node] = total
    mins[starts[level] + node - leaves] = least if total > 0.0 else 0.0


@kernel
def assign(
    sums: np.ndarray, mins: np.ndarray, starts: np.ndarray, rows: np.ndarray, values: np.ndarray
) -> None:
    """Set some leaves. Of two values for one row, the later wins."""
    for i in range(len(rows)):
        sums[rows[i]] = values[i]
    for level in range(1, len(starts) - 1):
        width = starts[level + 1] - starts[level]
        if 2 * width <= len(rows):  # near the root, most nodes would be done many times over
            for node in range(min(width, (starts[level] - starts[level - 1]) // 8)):
                refresh(sums, mins, starts, level, node)
            continue
        done = -1
        for i in range(len(rows)):
            node = rows[i] >> (3 * level)
            if node != done:
                refresh(sums, mins, starts, level, node)
                done = node


@kernel
def find(sums: np.ndarray, starts: np.ndarray, mass: np.ndarray, rows: np.ndarray) -> None:
    """Find the leaf at each cumulative `mass`, which is used up. It is never an empty leaf."""
    for i in range(len(rows)):
        rows[i] = 0
    for level in range(len(starts) - 3, -1, -1):
        for i in range(len(rows)):
            first = starts[level] + 8 * rows[i]
            chosen = 0
            skipped = 0.0
            total = 0.0
            for child in range(8):
                value = sums[first + child]
                if (value > 0.0) & (total <= mass[i]):
                    chosen = child
                    skipped = total
                total += value
            rows[i] = 8 * rows[i] + chosen
            mass[i] -= skipped
            if level:
                below = np.intp(sums.ctypes.data) + 8 * starts[level - 1]
                prefetch_row(below, 64, rows[i])
