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
    own: Array, kept: int, places: Array, sums: Array, open_from: Array,
) -> tuple[int, int]:  # fmt: skip
    """List the windows that are done from the front of the outputs, and open ones from the back.

    `total`, `discount` and `size` describe the window at each cell of the chunk, as far as the
    chunk goes. Held window `i` began in an earlier chunk and carries on in lane `column[i]`.
    `own` is the chunk's successor slots, of which `kept` are in use.

    The rows of `places` are each window's source, successor, size and lane, and those of `sums`
    its reward and discount. Sources and successors are cells of the chunk or, if negative, count
    from the end of the held windows and of the kept successors. Returns the two counts.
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
            num_open += 1
            k = places.shape[1] - num_open
        else:
            k = num_done
            num_done += 1
        places[0, k], places[2, k], places[3, k] = source, steps, lane
        places[1, k] = own[last, lane] - kept if own[last, lane] >= 0 else (last + 1) * lanes + lane
        sums[0, k], sums[1, k] = value, weight
    return num_done, num_open
