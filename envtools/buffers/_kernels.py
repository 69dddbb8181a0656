"""The compiled parts of the ring, its uniform sampler and its frames."""

from __future__ import annotations

import numpy as np

from envtools._jit import copy_bytes, helper, kernel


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
def share_rows(
    cells: np.ndarray, claimed: np.ndarray, carried: np.ndarray, apart: np.ndarray,
    obs_rows: np.ndarray, next_obs_rows: np.ndarray, unshared: np.ndarray,
) -> int:  # fmt: skip
    """Give each of `cells` a `claimed` row for its `next_obs`, which the cell below it shares.

    Row 0 shares the `carried` rows, and the cells `apart` share nothing with those below. Lists
    the cells whose `obs` still needs a row, and returns how many there are.
    """
    lanes = len(carried)
    obs_rows[:] = -1
    for lane in range(lanes):
        obs_rows[lane] = carried[lane]
    for i in range(len(cells)):
        next_obs_rows[cells[i]] = claimed[i]
        obs_rows[cells[i] + lanes] = claimed[i]
    for cell in apart:
        obs_rows[cell + lanes] = -1
    count = 0
    for cell in cells:
        if obs_rows[cell] < 0:
            unshared[count] = cell
            count += 1
    return count


@kernel
def copy_numbered(
    target: np.ndarray, rows: np.ndarray, first: np.ndarray, rest: np.ndarray,
    numbers: np.ndarray, size: int,
) -> None:  # fmt: skip
    """Do `target[rows] = concatenate([first, rest])[numbers]` on bytes, in rows of `size`."""
    for i in range(len(rows)):
        start = numbers[i] * size
        if start + size > len(first) + len(rest):
            raise ValueError("the chunk is damaged: it lacks a final observation")
        source = np.intp(first.ctypes.data) + start
        if start >= len(first):
            source = np.intp(rest.ctypes.data) + start - len(first)
        copy_bytes(np.intp(target.ctypes.data) + rows[i] * size, source, size)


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
