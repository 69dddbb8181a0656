"""The return recursions, compiled. They trust their arguments: C-ordered `[T, N]` arrays.

The discount is the number `gamma` or, unless that is None, the array `gammas`. Each lane's sum is
carried from row to row in `carry`, which is `[N]` float64 except in `gae`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from envtools._data import boundary
from envtools._jit import helper, kernel

continues = helper(boundary.continues)


class Rows(NamedTuple):
    """Every kernel's first five arguments. Passed as one, they would slow a small call by 10%."""

    reward: ndarray
    terminated: ndarray
    truncated: ndarray
    reset: ndarray
    valid: ndarray


@helper
def scaled(weight: float, x: float) -> float:
    """`weight * x`, except that a weight of 0 shuts out an `x` that is NaN or infinite."""
    return 0.0 if weight == 0.0 else weight * x


@helper
def clipped_ratio(log_rho: float, limit: float) -> float:
    rho = np.exp(np.float64(log_rho))
    return limit if rho > limit else rho  # unlike min(), this passes a NaN on


@helper
def linked(rows: Rows, t: int, lane: int) -> bool:
    """Tell whether row `t + 1` is the next step of row `t`'s episode."""
    after = min(t + 1, len(rows.valid) - 1)
    return (after > t) & continues(
        rows.valid[t, lane], rows.terminated[t, lane], rows.truncated[t, lane],
        rows.valid[after, lane], rows.reset[after, lane],
    )  # fmt: skip


@helper
def discount_at(rows: Rows, gamma: float, gammas: ndarray | None, t: int, lane: int) -> float:
    """The `g[t]` of the equations."""
    if gammas is not None:
        gamma = gammas[t, lane]
    return 0.0 if rows.terminated[t, lane] else gamma


@kernel
def windows(
    reward: ndarray, terminated: ndarray, truncated: ndarray, reset: ndarray, valid: ndarray,
    gamma: float, gammas: ndarray | None, n: int, total: ndarray, discount: ndarray, size: ndarray,
) -> None:  # fmt: skip
    """Fill in the discounted reward, bootstrap discount and length of each cell's window.

    The time does not depend on `n`, and nothing is ever subtracted. Each run of linked rows is
    cut into blocks of `n`, so that a window is the tail of one block and the head of the next.
    """
    rows = Rows(reward, terminated, truncated, reset, valid)
    length, lanes = reward.shape
    for lane in range(lanes):
        start = 0
        while start < length:
            if not valid[start, lane]:
                total[start, lane] = discount[start, lane] = size[start, lane] = 0
                start += 1
                continue
            stop = start + 1
            while linked(rows, stop - 1, lane):
                stop += 1
            for block in range(start, stop, n):
                split = min(block + n, stop)
                # Backwards: sum from each row to the end of its block.
                tail = 0.0
                weight = 1.0
                for t in range(split - 1, block - 1, -1):
                    g = discount_at(rows, gamma, gammas, t, lane)
                    tail = reward[t, lane] + scaled(g, tail)
                    weight *= g
                    total[t, lane] = tail
                    discount[t, lane] = weight
                # Forwards: each row's window reaches one row further into the next block.
                head = 0.0
                weight = 1.0
                end = split
                for t in range(block, split):
                    total[t, lane] += scaled(discount[t, lane], head)
                    discount[t, lane] *= weight
                    size[t, lane] = end - t
                    if end < stop:
                        head += scaled(weight, reward[end, lane])
                        weight *= discount_at(rows, gamma, gammas, end, lane)
                        end += 1
            start = stop


@kernel
def bootstrap(
    total: ndarray, discount: ndarray, size: ndarray, next_value: ndarray, target: ndarray
) -> None:
    """Turn the result of `windows` into targets."""
    length, lanes = total.shape
    for t in range(length):
        for lane in range(lanes):
            last = t + max(size[t, lane], 1) - 1
            target[t, lane] = total[t, lane] + scaled(discount[t, lane], next_value[last, lane])


@kernel
def td_lambda(
    reward: ndarray, terminated: ndarray, truncated: ndarray, reset: ndarray, valid: ndarray,
    gamma: float, gammas: ndarray | None, lam: float, next_value: ndarray,
    target: ndarray, carry: ndarray,
) -> None:  # fmt: skip
    rows = Rows(reward, terminated, truncated, reset, valid)
    length, lanes = reward.shape
    for t in range(length - 1, -1, -1):
        for lane in range(lanes):
            live = valid[t, lane]
            mix = lam if linked(rows, t, lane) else 0.0
            g = discount_at(rows, gamma, gammas, t, lane)
            ahead = scaled(1.0 - mix, next_value[t, lane]) + scaled(mix, carry[lane])
            result = reward[t, lane] + scaled(g, ahead)
            carry[lane] = result
            target[t, lane] = result if live else 0.0


@helper
def gae_row(
    rows: Rows, t: int, gamma: float, gammas: ndarray | None, lam: float, value: ndarray,
    next_value: ndarray, advantage: ndarray, target: ndarray, carry: ndarray,
) -> None:  # fmt: skip
    """One row of GAE. On `[N]` arrays, in one dtype and with no branch, it becomes vector code."""
    real = value.dtype.type
    zero = real(0)
    after = min(t + 1, len(rows.valid) - 1)
    reward = rows.reward[t]
    terminated = rows.terminated[t]
    truncated = rows.truncated[t]
    valid = rows.valid[t]
    next_valid = rows.valid[after]
    next_reset = rows.reset[after]
    for lane in range(len(reward)):
        live = valid[lane]
        ended = terminated[lane]
        here = value[lane]
        goes_on = continues(live, ended, truncated[lane], next_valid[lane], next_reset[lane])
        g = gamma if gammas is None else real(gammas[t, lane])
        trace = lam * carry[lane]
        ahead = g * (next_value[lane] + (trace if goes_on & (lam != zero) else zero))
        result = reward[lane] + (zero if ended | (g == zero) else ahead)
        carry[lane] = result - here
        advantage[lane] = result - here if live else zero
        target[lane] = result if live else zero


@kernel
def gae(
    reward: ndarray, terminated: ndarray, truncated: ndarray, reset: ndarray, valid: ndarray,
    gamma: float, gammas: ndarray | None, lam: float, value: ndarray,
    next_value: ndarray, out: ndarray, carry: ndarray,
) -> None:  # fmt: skip
    """Write the advantage to `out[0]` and the target to `out[1]`."""
    rows = Rows(reward, terminated, truncated, reset, valid)
    last = len(value) - 1
    real = value.dtype.type
    for t in range(last, -1, -1):
        gae_row(
            rows, t, real(gamma), gammas, real(lam if t < last else 0.0), value[t], next_value[t],
            out[0, t], out[1, t], carry,
        )  # fmt: skip


@kernel
def vtrace(
    reward: ndarray, terminated: ndarray, truncated: ndarray, reset: ndarray, valid: ndarray,
    gamma: float, gammas: ndarray | None, lam: float, clip_rho: float, clip_c: float,
    clip_pg_rho: float, value: ndarray, next_value: ndarray, log_rho: ndarray, out: ndarray,
    carry: ndarray,
) -> None:  # fmt: skip
    """Write the advantage to `out[0]` and the target to `out[1]`. `carry` is target - value."""
    rows = Rows(reward, terminated, truncated, reset, valid)
    length, lanes = reward.shape
    for t in range(length - 1, -1, -1):
        after = min(t + 1, length - 1)
        for lane in range(lanes):
            live = valid[t, lane]
            mix = lam if linked(rows, t, lane) else 0.0
            g = discount_at(rows, gamma, gammas, t, lane)
            here = value[t, lane]
            log_ratio = log_rho[t, lane]

            next_target = value[after, lane] + carry[lane]
            ahead = scaled(1.0 - mix, next_value[t, lane]) + scaled(mix, next_target)
            gain = reward[t, lane] + scaled(g, ahead) - here
            advantage = scaled(clipped_ratio(log_ratio, clip_pg_rho), gain)

            delta = reward[t, lane] + scaled(g, next_value[t, lane]) - here
            trace = scaled(g * mix, scaled(clipped_ratio(log_ratio, clip_c), carry[lane]))
            carry[lane] = scaled(clipped_ratio(log_ratio, clip_rho), delta) + trace

            out[0, t, lane] = advantage if live else 0.0
            out[1, t, lane] = here + carry[lane] if live else 0.0


@kernel
def retrace(
    reward: ndarray, terminated: ndarray, truncated: ndarray, reset: ndarray, valid: ndarray,
    gamma: float, gammas: ndarray | None, lam: float, q: ndarray, next_value: ndarray,
    log_rho: ndarray, target: ndarray, carry: ndarray,
) -> None:  # fmt: skip
    rows = Rows(reward, terminated, truncated, reset, valid)
    length, lanes = reward.shape
    for t in range(length - 1, -1, -1):
        after = min(t + 1, length - 1)
        for lane in range(lanes):
            live = valid[t, lane]
            mix = lam if linked(rows, t, lane) else 0.0
            g = discount_at(rows, gamma, gammas, t, lane)
            trace = scaled(mix, clipped_ratio(log_rho[after, lane], 1.0))
            ahead = next_value[t, lane] + scaled(trace, carry[lane] - q[after, lane])
            carry[lane] = reward[t, lane] + scaled(g, ahead)
            target[t, lane] = carry[lane] if live else 0.0
