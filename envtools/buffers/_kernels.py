"""The compiled parts of the ring and of its frames."""

from __future__ import annotations

import numpy as np

from envtools._jit import kernel


@kernel
def evict(
    steps: np.ndarray, bounds: np.ndarray, count: int, obs_rows: np.ndarray, state_rows: np.ndarray
) -> tuple[int, int]:
    """Drop the oldest `count` steps. List the rows that only they used, and say how many."""
    num_obs = 0
    num_states = 0
    for index in range(bounds[0], bounds[0] + count):
        step = steps[index % len(steps)]
        obs_rows[num_obs] = step.obs
        num_obs += 1
        if step.owns_next_obs:
            obs_rows[num_obs] = step.next_obs
            num_obs += 1
        if step.state >= 0:
            state_rows[num_states] = step.state
            num_states += 1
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
