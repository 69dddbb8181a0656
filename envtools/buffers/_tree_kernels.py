"""A sum tree with eight children to a node, which is one cache line of them. Compiled.

The levels lie end to end, leaves first, and level `k` begins at `starts[k]`. `sums` holds them
all; `mins` holds the smallest positive leaf below each node above the leaves, or 0 for none.
A node is always summed anew from its children, never adjusted, so rounding cannot build up.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from envtools._jit import helper, kernel, prefetch_row

Array = Any


@helper
def refresh(sums: Array, mins: Array, starts: Array, level: int, node: int) -> None:
    first, leaves = starts[level - 1] + 8 * node, starts[1]
    total, least = 0.0, np.inf
    for child in range(first, first + 8):
        total += sums[child]
        below = sums[child] if level == 1 else mins[child - leaves]
        least = min(least, below if below > 0.0 else np.inf)
    sums[starts[level] + node] = total
    mins[starts[level] + node - leaves] = least if total > 0.0 else 0.0


@kernel
def assign(sums: Array, mins: Array, starts: Array, slots: Array, values: Array) -> None:
    """Set some leaves. Of two values for one slot, the later wins."""
    for i in range(len(slots)):
        sums[slots[i]] = values[i]
    for level in range(1, len(starts) - 1):
        width = starts[level + 1] - starts[level]
        if 2 * width <= len(slots):  # near the root, most nodes would be done many times over
            for node in range(min(width, (starts[level] - starts[level - 1]) // 8)):
                refresh(sums, mins, starts, level, node)
            continue
        done = -1
        for i in range(len(slots)):
            node = slots[i] >> (3 * level)
            if node != done:
                refresh(sums, mins, starts, level, node)
                done = node


@kernel
def find(sums: Array, starts: Array, mass: Array, slots: Array) -> None:
    """Find the leaf at each cumulative `mass`, which is used up. It is never an empty leaf."""
    for i in range(len(slots)):
        slots[i] = 0
    for level in range(len(starts) - 3, -1, -1):
        for i in range(len(slots)):
            first = starts[level] + 8 * slots[i]
            chosen, skipped, total = 0, 0.0, 0.0
            for child in range(8):
                value = sums[first + child]
                hit = (value > 0.0) & (total <= mass[i])
                chosen, skipped = (child if hit else chosen), (total if hit else skipped)
                total += value
            slots[i] = 8 * slots[i] + chosen
            mass[i] -= skipped
            if level:
                below = np.intp(sums.ctypes.data) + 8 * starts[level - 1]
                prefetch_row(below, 64, slots[i])
