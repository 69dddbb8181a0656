"""The estimators: each checks its arguments and calls a kernel. The package has the notation."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from envtools._data import checks
from envtools._data.chunk import Chunk
from envtools._lazy import LazyModule
from envtools.returns._call import Call
from envtools.returns._steps import Steps

_compiled = LazyModule("envtools.returns._kernels")


def nstep(steps: Chunk | Steps, *, next_value: Any, gamma: Any, n: int) -> Any:
    """Return the n-step target (Sutton and Barto 2018, chapter 7).

    With `k <= n` steps left in the window:
    `target[t] = r[t] + g[t] * (r[t+1] + ... + g[t+k-1] * V'[t+k-1])`.

    Examples:
        >>> steps = Steps([1, 2, 4], terminated=[0, 0, 1], truncated=[0, 0, 0])
        >>> nstep(steps, next_value=[8, 8, 8], gamma=0.5, n=2)
        array([4., 4., 4.], dtype=float32)
    """
    n = checks.integer("n", n)
    call = Call(steps, gamma, {"next_value": next_value})
    target = call.empty()
    window = call.empty(np.float64), call.empty(np.float64), call.empty(np.int64)
    _compiled.windows(*call.head, min(n, len(target) + 1), *window)
    _compiled.bootstrap(*window, *call.values, target)
    return call.result(target)


def td_lambda(steps: Chunk | Steps, *, next_value: Any, gamma: Any, lam: float) -> Any:
    """Return the lambda-return (Sutton and Barto 2018, chapter 12).

    `target[t] = r[t] + g[t] * ((1 - lam) * V'[t] + lam * target[t+1])`.
    With `lam=1` it is the discounted return, bootstrapped only where a window ends.
    """
    lam = checks.real("lam", lam)
    call = Call(steps, gamma, {"next_value": next_value})
    target = call.empty()
    _compiled.td_lambda(*call.head, lam, *call.values, target, call.carry())
    return call.result(target)


def gae(
    steps: Chunk | Steps, *, value: Any, next_value: Any, gamma: Any, lam: float
) -> tuple[Any, Any]:
    """Return `(advantage, target)` by generalized advantage estimation (Schulman et al. 2016).

    `advantage[t] = r[t] + g[t] * V'[t] - V[t] + g[t] * lam * advantage[t+1]`, and
    `target = advantage + V`.

    Examples:
        >>> steps = Steps([1, 1], terminated=[0, 0], truncated=[0, 1])
        >>> gae(steps, value=[2, 2], next_value=[2, 10], gamma=0.5, lam=1)[0]
        array([2., 4.], dtype=float32)
    """
    lam = checks.real("lam", lam)
    call = Call(steps, gamma, {"value": value, "next_value": next_value})
    out = call.empty_pair()
    _compiled.gae(*call.head, lam, *call.values, out, call.carry(out.dtype))
    return call.result(out[0]), call.result(out[1])


def vtrace(
    steps: Chunk | Steps,
    *,
    value: Any,
    next_value: Any,
    log_rho: Any,
    gamma: Any,
    lam: float = 1.0,
    clip_rho: float = 1.0,
    clip_c: float = 1.0,
    clip_pg_rho: float = 1.0,
) -> tuple[Any, Any]:
    """Return `(advantage, target)` by V-trace (Espeholt et al. 2018).

    `log_rho[t]` is log(target policy / behaviour policy) for `action[t]`, and `rho` its exp:

        target[t] = V[t] + min(clip_rho, rho[t]) * (r[t] + g[t] * V'[t] - V[t])
                    + g[t] * lam * min(clip_c, rho[t]) * (target[t+1] - V[t+1])
        advantage[t] = min(clip_pg_rho, rho[t])
                       * (r[t] + g[t] * (lam * target[t+1] + (1 - lam) * V'[t]) - V[t])

    A limit of `math.inf` turns that clipping off.
    """
    settings = (
        checks.real("lam", lam),
        checks.real("clip_rho", clip_rho, high=math.inf),
        checks.real("clip_c", clip_c, high=math.inf),
        checks.real("clip_pg_rho", clip_pg_rho, high=math.inf),
    )
    call = Call(steps, gamma, {"value": value, "next_value": next_value, "log_rho": log_rho})
    advantage, target = call.empty(), call.empty()
    _compiled.vtrace(*call.head, *settings, *call.values, advantage, target, call.carry())
    return call.result(advantage), call.result(target)


def retrace(
    steps: Chunk | Steps, *, q: Any, next_value: Any, log_rho: Any, gamma: Any, lam: float = 1.0
) -> Any:
    """Return the Retrace target for `q[t] = Q(obs[t], action[t])` (Munos et al. 2016).

    `next_value[t]` is the target policy's expected Q at `next_obs[t]`, and `log_rho[t]` is
    log(target policy / behaviour policy) for `action[t]`:

        target[t] = r[t] + g[t] * (V'[t] + lam * min(1, rho[t+1]) * (target[t+1] - q[t+1]))
    """
    lam = checks.real("lam", lam)
    call = Call(steps, gamma, {"q": q, "next_value": next_value, "log_rho": log_rho})
    target = call.empty()
    _compiled.retrace(*call.head, lam, *call.values, target, call.carry())
    return call.result(target)
