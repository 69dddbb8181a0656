"""The math of `envtools.returns` as plain loops, to read and to test against.

Each function has its namesake's signature and returns float64 arrays. It writes out the sum that
defines the estimator, row by row, and shares no logic with the compiled recursions. It is slow,
and checks little.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np

from envtools._data.arrays import as_numpy
from envtools._data.checks import Numbers
from envtools._data.chunk import Chunk
from envtools.returns._steps import Steps

__all__ = ["gae", "nstep", "retrace", "td_lambda", "vtrace"]

_Row = SimpleNamespace  # one step's inputs as numbers; `g` is gamma, or 0 where terminated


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
    target = np.zeros(steps.shape)
    for cell, rows in _windows(steps, gamma, next_value=next_value):
        target[cell] = _return(rows[:n])
    return target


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
    target = np.zeros(steps.shape)
    for cell, rows in _windows(steps, gamma, next_value=next_value):
        weights = [(1 - lam) * lam**k for k in range(len(rows) - 1)] + [lam ** (len(rows) - 1)]
        target[cell] = sum(w * _return(rows[: k + 1]) for k, w in enumerate(weights) if w)
    return target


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
    advantage = np.zeros(steps.shape)
    for cell, rows in _windows(steps, gamma, value=value, next_value=next_value):
        errors = [_return([x]) - x.value for x in rows]
        advantage[cell] = _trace(errors, [x.g * lam for x in rows[:-1]])
    return advantage, advantage + np.where(as_numpy(steps.valid), as_numpy(value), 0)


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
    advantage, target = np.zeros((2, *steps.shape))
    for cell, rows in _windows(steps, gamma, value=value, next_value=next_value, log_rho=log_rho):
        now = rows[0]
        errors = [min(math.exp(x.log_rho), clip_rho) * (_return([x]) - x.value) for x in rows]
        decays = [x.g * lam * min(math.exp(x.log_rho), clip_c) for x in rows[:-1]]
        target[cell] = now.value + _trace(errors, decays)
        estimate = _return([now])
        if len(rows) > 1:
            next_target = rows[1].value + _trace(errors[1:], decays[1:])
            estimate += now.g * lam * (next_target - now.next_value)
        advantage[cell] = min(math.exp(now.log_rho), clip_pg_rho) * (estimate - now.value)
    return advantage, target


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
    target = np.zeros(steps.shape)
    for cell, rows in _windows(steps, gamma, q=q, next_value=next_value, log_rho=log_rho):
        errors = [_return([x]) - x.q for x in rows]
        decays = [x.g * lam * min(math.exp(after.log_rho), 1.0) for x, after in pairwise(rows)]
        target[cell] = rows[0].q + _trace(errors, decays)
    return target


def _return(rows: list[_Row]) -> float:
    """The discounted rewards of `rows`, and then the value of what follows the last of them."""
    total = 0.0
    weight = 1.0
    for x in rows:
        total += weight * x.reward
        weight *= x.g
    return total + weight * rows[-1].next_value if weight else total


def _trace(errors: list[float], decays: list[float]) -> float:
    """errors[0] + decays[0] * errors[1] + decays[0] * decays[1] * errors[2] + ..."""
    weights = accumulate(decays, operator.mul, initial=1.0)
    return sum(weight * error for weight, error in zip(weights, errors, strict=True))


def _windows(
    steps: Chunk[Any] | Steps, gamma: float | Numbers, **inputs: Numbers
) -> Iterator[tuple[tuple[int, ...], list[_Row]]]:
    """Yield each valid cell's index, and the rows from there to its episode's or the data's end."""
    for name in ("reward", "terminated", "truncated", "reset", "valid"):
        inputs[name] = getattr(steps, name)
    inputs["g"] = np.where(as_numpy(steps.terminated), 0.0, as_numpy(gamma))
    for lane in np.ndindex(steps.shape[1:]):
        columns = {name: as_numpy(a)[(..., *lane)].tolist() for name, a in inputs.items()}
        later: list[_Row] = []  # the window of row t + 1
        for t in reversed(range(steps.shape[0])):
            x = _Row(**{name: column[t] for name, column in columns.items()})
            if x.terminated or x.truncated:
                later = []
            if x.valid:
                yield (t, *lane), [x, *later]
            later = [x, *later] if x.valid and not x.reset else []
