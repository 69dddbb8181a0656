"""The math of `envtools.returns` as plain loops, to read and to test against.

Each function has its namesake's signature and returns float64 arrays. It writes out the sum that
defines the estimator, row by row, and shares no logic with the compiled recursions. It is slow,
and checks little.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from envtools._data.arrays import as_numpy
from envtools._data.checks import Numbers
from envtools._data.chunk import Chunk
from envtools.returns._steps import Steps

__all__ = ["gae", "nstep", "retrace", "td_lambda", "vtrace"]

_Lane = SimpleNamespace  # one lane's inputs as lists; `g` is gamma, or 0 where terminated


def nstep(
    steps: Chunk[Any] | Steps, *, next_value: Numbers, gamma: float | Numbers, n: int
) -> np.ndarray:
    """Sum up to `n` rewards, then bootstrap.

    Args:
        steps: A `Chunk` or `Steps`, of shape `[T, N]`.
        next_value: `[T, N]`, the value of each `next_obs`.
        gamma: The discount: a number, or `[T, N]`.
        n: The most rewards to sum.

    Returns:
        The `[T, N]` targets.
    """
    return _each_row(steps, gamma, lambda x, rows: _return(x, rows[:n]), next_value=next_value)


def td_lambda(
    steps: Chunk[Any] | Steps, *, next_value: Numbers, gamma: float | Numbers, lam: float
) -> np.ndarray:
    """Average the k-step returns with weights `(1 - lam) * lam**(k-1)`; the last takes the rest.

    Args:
        steps: A `Chunk` or `Steps`, of shape `[T, N]`.
        next_value: `[T, N]`, the value of each `next_obs`.
        gamma: The discount: a number, or `[T, N]`.
        lam: The decay of the trace.

    Returns:
        The `[T, N]` targets.
    """

    def target(x: _Lane, rows: list[int]) -> float:
        weights = [(1 - lam) * lam**k for k in range(len(rows) - 1)] + [lam ** (len(rows) - 1)]
        return sum(w * _return(x, rows[: k + 1]) for k, w in enumerate(weights) if w)

    return _each_row(steps, gamma, target, next_value=next_value)


def gae(
    steps: Chunk[Any] | Steps,
    *,
    value: Numbers,
    next_value: Numbers,
    gamma: float | Numbers,
    lam: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Sum the TD errors ahead, each weighted by the product of `gamma * lam` before it.

    Args:
        steps: A `Chunk` or `Steps`, of shape `[T, N]`.
        value: `[T, N]`, the value of each `obs`.
        next_value: `[T, N]`, the value of each `next_obs`.
        gamma: The discount: a number, or `[T, N]`.
        lam: The decay of the trace.

    Returns:
        `(advantage, target)`, each `[T, N]`.
    """

    def advantage(x: _Lane, rows: list[int]) -> float:
        return _trace(rows, lambda t: _return(x, [t]) - x.value[t], lambda t: x.g[t] * lam)

    advantages = _each_row(steps, gamma, advantage, value=value, next_value=next_value)
    return advantages, advantages + np.where(as_numpy(steps.valid), as_numpy(value), 0)


def vtrace(
    steps: Chunk[Any] | Steps,
    *,
    value: Numbers,
    next_value: Numbers,
    log_rho: Numbers,
    gamma: float | Numbers,
    lam: float = 1.0,
    clip_rho: float = 1.0,
    clip_c: float = 1.0,
    clip_pg_rho: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Sum the TD errors ahead, weighted by clipped importance ratios.

    Args:
        steps: A `Chunk` or `Steps`, of shape `[T, N]`.
        value: `[T, N]`, the value of each `obs`.
        next_value: `[T, N]`, the value of each `next_obs`.
        log_rho: `[T, N]`, log(target policy / behaviour policy).
        gamma: The discount: a number, or `[T, N]`.
        lam: The decay of the trace.
        clip_rho: The limit on the ratio in the TD error.
        clip_c: The limit on the ratio in the trace.
        clip_pg_rho: The limit on the ratio in the advantage.

    Returns:
        `(advantage, target)`, each `[T, N]`.
    """

    def target(x: _Lane, rows: list[int]) -> float:
        return x.value[rows[0]] + _trace(
            rows,
            lambda t: min(math.exp(x.log_rho[t]), clip_rho) * (_return(x, [t]) - x.value[t]),
            lambda t: x.g[t] * lam * min(math.exp(x.log_rho[t]), clip_c),
        )

    def advantage(x: _Lane, rows: list[int]) -> float:
        t = rows[0]
        estimate = _return(x, [t])
        if len(rows) > 1:
            estimate += x.g[t] * lam * (target(x, rows[1:]) - x.next_value[t])
        return min(math.exp(x.log_rho[t]), clip_pg_rho) * (estimate - x.value[t])

    inputs = {"value": value, "next_value": next_value, "log_rho": log_rho}
    return _each_row(steps, gamma, advantage, **inputs), _each_row(steps, gamma, target, **inputs)


def retrace(
    steps: Chunk[Any] | Steps,
    *,
    q: Numbers,
    next_value: Numbers,
    log_rho: Numbers,
    gamma: float | Numbers,
    lam: float = 1.0,
) -> np.ndarray:
    """Sum the TD errors of Q ahead, cutting the trace where the next action was off-policy.

    Args:
        steps: A `Chunk` or `Steps`, of shape `[T, N]`.
        q: `[T, N]`, the value of each `action`.
        next_value: `[T, N]`, the value of each `next_obs`.
        log_rho: `[T, N]`, log(target policy / behaviour policy).
        gamma: The discount: a number, or `[T, N]`.
        lam: The decay of the trace.

    Returns:
        The `[T, N]` targets.
    """

    def target(x: _Lane, rows: list[int]) -> float:
        return x.q[rows[0]] + _trace(
            rows,
            lambda t: _return(x, [t]) - x.q[t],
            lambda t: x.g[t] * lam * min(math.exp(x.log_rho[t + 1]), 1.0),
        )

    return _each_row(steps, gamma, target, q=q, next_value=next_value, log_rho=log_rho)


def _return(x: _Lane, rows: list[int]) -> float:
    """The discounted rewards of `rows`, and then the value of what follows the last of them."""
    total = 0.0
    weight = 1.0
    for t in rows:
        total += weight * x.reward[t]
        weight *= x.g[t]
    return total + weight * x.next_value[rows[-1]] if weight else total


def _trace(rows: list[int], error: Callable[[int], float], decay: Callable[[int], float]) -> float:
    total = 0.0
    weight = 1.0
    for t in rows:
        total += weight * error(t)
        if t != rows[-1]:
            weight *= decay(t)
    return total


def _each_row(
    steps: Chunk[Any] | Steps,
    gamma: float | Numbers,
    fn: Callable[[_Lane, list[int]], float],
    **inputs: Numbers,
) -> np.ndarray:
    """Call `fn` for each valid row, with the rows from there to the end of its window."""
    for name in ("reward", "terminated", "truncated", "reset", "valid"):
        inputs[name] = getattr(steps, name)
    inputs["g"] = np.where(as_numpy(steps.terminated), 0.0, as_numpy(gamma))
    result = np.zeros(steps.shape)
    for lane in np.ndindex(steps.shape[1:]):
        x = _Lane(**{name: as_numpy(a)[(..., *lane)].tolist() for name, a in inputs.items()})
        for t in range(len(result)):
            if x.valid[t]:
                result[(t, *lane)] = fn(x, _window(x, t))
    return result


def _window(x: _Lane, t: int) -> list[int]:
    rows = [t]
    while not (x.terminated[t] or x.truncated[t]):
        t += 1
        if t == len(x.valid) or not x.valid[t] or x.reset[t]:
            break
        rows.append(t)
    return rows
