"""The compiled parts of the ring, its uniform sampler and its frames."""

from __future__ import annotations

import numpy as np

from envtools._jit import helper, kernel


@kernel
def evict(
    steps: np.ndarray, bounds: np.ndarray, count: int,
    free_obs: np.ndarray, spare_obs: int, free_states: np.ndarray, spare_states: int,
) -> tuple[int, int]:  # fmt: skip
    """Drop the oldest `count` steps, and push the rows that only they used onto two stacks.

    `spare_obs` and `spare_states` are the stacks' heights. Returns their new heights.
    """
    row = bounds[0] % len(steps)
    for _ in range(count):
        step = steps[row]
        spare_obs = push(free_obs, spare_obs, step.obs)
        if step.owns_next_obs:
            spare_obs = push(free_obs, spare_obs, step.next_obs)
        if step.state >= 0:
            spare_states = push(free_states, spare_states, step.state)
        row = row + 1 if row + 1 < len(steps) else 0
    bounds[0] += count
    return spare_obs, spare_states


@helper
def push(stack: np.ndarray, height: int, row: int) -> int:
    if height == len(stack):
        raise ValueError("the replay buffer was loaded from a damaged file: steps share a row")
    stack[height] = row
    return height + 1


@kernel
def spread(fractions: np.ndarray, bounds: np.ndarray, index: np.ndarray) -> None:
    """Turn numbers from 0 to 1 into indices within a table's bounds."""
    for i in range(len(index)):
        index[i] = bounds[0] + int(fractions[i] * (bounds[1] - bounds[0]))


@kernel
def undo_xor(blocks: np.ndarray, where: np.ndarray, out: np.ndarray) -> None:
    """Build frame `i` from `blocks[where[i]]` and its key frame `blocks[where[len(out) + i]]`."""
    for i in range(len(out)):
        own = where[i]
        key = where[len(out) + i]
        frame = out[i]
        block = blocks[own]
        base = blocks[key]
        keep = 0 if own == key else 255
        for j in range(len(frame)):
            frame[j] = block[j] ^ (base[j] & keep)
