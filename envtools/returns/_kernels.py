"""The return recursions, compiled. They trust their arguments: C-ordered `[T, N]` arrays.

Each takes the same head: the reward, the four masks, and the discount as a number `gamma` or,
unless it is None, the array `gammas`. Sums are carried in float64, except in `gae`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from envtools._data import boundary
from envtools._jit import helper, kernel

Array = Any

continues = helper(boundary.continues)


@helper
def scaled(weight: float, x: float) -> float:
    """`weight * x`, except that a weight of 0 shuts out an `x` that is NaN or infinite."""
    return 0.0 if weight == 0.0 else weight * x


@helper
def clipped_ratio(log_rho: float, limit: float) -> float:
    rho = np.exp(log_rho)
    return limit if rho > limit else rho  # unlike min(), this passes a NaN on


@kernel
def windows(
    reward: Array, terminated: Array, truncated: Array, reset: Array, valid: Array,
    gamma: float, gammas: Array, n: int, total: Array, discount: Array, size: Array,
) -> None:  # fmt: skip
    """Fill in the discounted reward, bootstrap discount and length of each cell's window.

    The time does not depend on `n`, and nothing is ever subtracted. Each run of linked rows is
    cut into blocks of `n`, so that a window is the tail of one block and the head of the next.
    """
    rows, lanes = reward.shape
    for j in range(lanes):
        start = 0
        while start < rows:
            if not valid[start, j]:
                total[start, j], discount[start, j], size[start, j] = 0.0, 0.0, 0
                start += 1
                continue
            stop = start + 1
            while stop < rows and continues(
                valid[stop - 1, j], terminated[stop - 1, j], truncated[stop - 1, j],
                valid[stop, j], reset[stop, j],
            ):  # fmt: skip
                stop += 1
            for block in range(start, stop, n):
                split = min(block + n, stop)
                tail, weight = 0.0, 1.0
                for t in range(split - 1, block - 1, -1):
                    g = gamma if gammas is None else gammas[t, j]
                    g = 0.0 if terminated[t, j] else g
                    tail, weight = reward[t, j] + scaled(g, tail), g * weight
                    total[t, j], discount[t, j] = tail, weight
                head, weight, end = 0.0, 1.0, split
                for t in range(block, split):
                    total[t, j] += scaled(discount[t, j], head)
                    discount[t, j] *= weight
                    size[t, j] = end - t
                    if end < stop:
                        g = gamma if gammas is None else gammas[end, j]
                        head += scaled(weight, reward[end, j])
                        weight = 0.0 if terminated[end, j] else weight * g
                        end += 1
            start = stop


@kernel
def bootstrap(total: Array, discount: Array, size: Array, next_value: Array, target: Array) -> None:
    """Turn the result of `windows` into targets."""
    rows, lanes = total.shape
    for t in range(rows):
        for j in range(lanes):
            last = t + max(size[t, j], 1) - 1
            target[t, j] = total[t, j] + scaled(discount[t, j], next_value[last, j])


@kernel
def td_lambda(
    reward: Array, terminated: Array, truncated: Array, reset: Array, valid: Array,
    gamma: float, gammas: Array, lam: float, next_value: Array, target: Array, carry: Array,
) -> None:  # fmt: skip
    rows, lanes = reward.shape
    for t in range(rows - 1, -1, -1):
        u, inner = min(t + 1, rows - 1), t + 1 < rows
        for j in range(lanes):
            live, ended = valid[t, j], terminated[t, j]
            linked = inner & continues(live, ended, truncated[t, j], valid[u, j], reset[u, j])
            g = gamma if gammas is None else gammas[t, j]
            mix = lam if linked else 0.0
            ahead = scaled(1.0 - mix, next_value[t, j]) + scaled(mix, carry[j])
            result = reward[t, j] + scaled(0.0 if ended else g, ahead)
            carry[j] = result
            target[t, j] = result if live else 0.0


@helper
def gae_row(
    reward: Array, terminated: Array, truncated: Array, valid: Array,
    next_valid: Array, next_reset: Array, gamma: float, gammas: Array, lam: float,
    value: Array, next_value: Array, advantage: Array, target: Array, carry: Array,
) -> None:  # fmt: skip
    """One row of GAE. As a function of its own, in one dtype, it compiles to vector code."""
    zero = reward.dtype.type(0)
    for j in range(len(reward)):
        live, ended, here = valid[j], terminated[j], value[j]
        linked = continues(live, ended, truncated[j], next_valid[j], next_reset[j])
        g = gamma if gammas is None else reward.dtype.type(gammas[j])
        trace = lam * carry[j]
        ahead = g * (next_value[j] + (trace if linked & (lam != zero) else zero))
        result = reward[j] + (zero if ended | (g == zero) else ahead)
        carry[j] = result - here
        advantage[j] = result - here if live else zero
        target[j] = result if live else zero


@kernel
def gae(
    reward: Array, terminated: Array, truncated: Array, reset: Array, valid: Array,
    gamma: float, gammas: Array, lam: float, value: Array, next_value: Array, out: Array,
    carry: Array,
) -> None:  # fmt: skip
    """Write the advantage to `out[0]` and the target to `out[1]`."""
    rows = len(reward)
    real = reward.dtype.type
    for t in range(rows - 1, -1, -1):
        u = min(t + 1, rows - 1)
        gae_row(
            reward[t], terminated[t], truncated[t], valid[t], valid[u], reset[u],
            real(gamma), None if gammas is None else gammas[t], real(lam if u > t else 0.0),
            value[t], next_value[t], out[0, t], out[1, t], carry,
        )  # fmt: skip


@kernel
def vtrace(
    reward: Array, terminated: Array, truncated: Array, reset: Array, valid: Array,
    gamma: float, gammas: Array, lam: float, clip_rho: float, clip_c: float, clip_pg_rho: float,
    value: Array, next_value: Array, log_rho: Array, advantage: Array, target: Array, carry: Array,
) -> None:  # fmt: skip
    rows, lanes = reward.shape
    for t in range(rows - 1, -1, -1):
        u, inner = min(t + 1, rows - 1), t + 1 < rows
        for j in range(lanes):
            live, ended, here = valid[t, j], terminated[t, j], value[t, j]
            linked = inner & continues(live, ended, truncated[t, j], valid[u, j], reset[u, j])
            g = gamma if gammas is None else gammas[t, j]
            g = 0.0 if ended else g
            mix = lam if linked else 0.0
            ratio = np.float64(log_rho[t, j])
            delta = reward[t, j] + scaled(g, next_value[t, j]) - here
            ahead = scaled(1.0 - mix, next_value[t, j]) + scaled(mix, value[u, j] + carry[j])
            gain = scaled(clipped_ratio(ratio, clip_pg_rho), reward[t, j] + scaled(g, ahead) - here)
            trace = scaled(g * mix, scaled(clipped_ratio(ratio, clip_c), carry[j]))
            carry[j] = scaled(clipped_ratio(ratio, clip_rho), delta) + trace
            advantage[t, j] = gain if live else 0.0
            target[t, j] = here + carry[j] if live else 0.0


@kernel
def retrace(
    reward: Array, terminated: Array, truncated: Array, reset: Array, valid: Array,
    gamma: float, gammas: Array, lam: float, q: Array, next_value: Array, log_rho: Array,
    target: Array, carry: Array,
) -> None:  # fmt: skip
    rows, lanes = reward.shape
    for t in range(rows - 1, -1, -1):
        u, inner = min(t + 1, rows - 1), t + 1 < rows
        for j in range(lanes):
            live, ended = valid[t, j], terminated[t, j]
            linked = inner & continues(live, ended, truncated[t, j], valid[u, j], reset[u, j])
            g = gamma if gammas is None else gammas[t, j]
            c = scaled(lam if linked else 0.0, clipped_ratio(np.float64(log_rho[u, j]), 1.0))
            ahead = next_value[t, j] + scaled(c, carry[j] - q[u, j])
            carry[j] = reward[t, j] + scaled(0.0 if ended else g, ahead)
            target[t, j] = carry[j] if live else 0.0
