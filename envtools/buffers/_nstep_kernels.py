"""The compiled bookkeeping of `NStepBuffer`."""

from __future__ import annotations

from typing import Any

from envtools._jit import kernel

Array = Any


@kernel
def advance(
    reward: Array, terminated: Array, truncated: Array, valid: Array, ends_stream: bool,
    gamma: float, n: int, total: Array, discount: Array, size: Array,
    column: Array, held_total: Array, held_discount: Array, held_size: Array,
    done: Array, still_open: Array, open_from: Array,
) -> tuple[int, int]:  # fmt: skip
    """Sort all windows into `done` and `still_open`, and return how many went to each.

    `total`, `discount` and `size` describe the window at each cell of the chunk, as far as the
    chunk goes. Held window `i` began in an earlier chunk and carries on in lane `column[i]`.
    Both outputs are tuples of arrays: source, last cell, reward, discount and size. A source is
    a cell, or `i - len(column)` for a held window.
    """
    rows, lanes = reward.shape
    for j in range(lanes):
        # A short window is still open if it stops at the lane's last step and nothing ended there.
        t = rows - 1
        while t >= 0 and not valid[t, j]:
            t -= 1
        ended = ends_stream or t < 0 or terminated[t, j] or truncated[t, j]
        open_from[j] = -1 if ended else t

    held = len(column)
    num_done = num_open = 0
    t, j = 0, -1
    for source in range(-held, rows * lanes):
        if source < 0:
            i = source + held
            lane = column[i]
            value, weight, steps = held_total[i], held_discount[i], held_size[i]
            last = min(size[0, lane], n - steps) - 1
            for u in range(last + 1):
                value += weight * reward[u, lane] if weight != 0.0 else 0.0
                weight = 0.0 if terminated[u, lane] else weight * gamma
            steps += last + 1
        else:
            j += 1
            if j == lanes:
                t, j = t + 1, 0
            lane = j
            value, weight, steps = total[t, j], discount[t, j], size[t, j]
            last = t + steps - 1
            if steps == 0:
                continue
        if steps < n and last == open_from[lane]:
            k = num_open
            still_open[0][k], still_open[1][k] = source, last * lanes + lane
            still_open[2][k], still_open[3][k], still_open[4][k] = value, weight, steps
            num_open += 1
        else:
            k = num_done
            done[0][k], done[1][k] = source, last * lanes + lane
            done[2][k], done[3][k], done[4][k] = value, weight, steps
            num_done += 1
    return num_done, num_open
