"""The compiled parts of the ring and of its frames."""

from __future__ import annotations

import numpy as np

from envtools._jit import kernel


@kernel
def evict(steps: np.ndarray, bounds: np.ndarray, count: int, freed: np.ndarray) -> tuple[int, int]:
    """Drop the oldest `count` steps, and list the rows that only they used.

    Rows of observations go to the front of `freed`, and rows of states to its back. Returns how
    many there are of each.
    """
    num_obs = 0
    num_states = 0
    for index in range(bounds[0], bounds[0] + count):
        step = steps[index % len(steps)]
        freed[num_obs] = step.obs
        num_obs += 1
        if step.owns_next_obs:
            freed[num_obs] = step.next_obs
            num_obs += 1
        if step.state >= 0:
            num_states += 1
            freed[-num_states] = step.state
    bounds[0] += count
    return num_obs, num_states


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
