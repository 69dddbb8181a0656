"""The estimators: each checks its arguments and calls a kernel. The package has the notation."""

# A tensor is `Numbers` too, so each pair of overloads overlaps. The first, for tensors, wins.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, overload

import numpy as np

from envtools._data import checks
from envtools._data.checks import Numbers, SupportsArray
from envtools._data.chunk import Chunk
from envtools._lazy import LazyModule
from envtools.returns._steps import Call, Steps

if TYPE_CHECKING:
    from envtools.returns import _kernels as _compiled
else:
    _compiled = LazyModule("envtools.returns._kernels")


class _TensorLike(SupportsArray, Protocol):
    """How a type checker tells a tensor from an array, whether or not torch is installed."""

    def detach(self) -> object: ...


Tensor = TypeVar("Tensor", bound=_TensorLike)
Gamma: TypeAlias = float | Numbers
AnySteps: TypeAlias = "Chunk[Any] | Steps"


@overload
def nstep(
    steps: AnySteps, *, next_value: Tensor, gamma: Gamma, n: int, reward: Numbers | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def nstep(
    steps: AnySteps, *, next_value: Numbers, gamma: Gamma, n: int, reward: Numbers | None = ...,
) -> np.ndarray: ...  # fmt: skip
def nstep(
    steps: AnySteps, *, next_value: Numbers, gamma: Gamma, n: int, reward: Numbers | None = None
) -> Numbers:
    """Compute the n-step target (Sutton and Barto 2018, chapter 7).

    With `k <= n` steps left in the window:

        target[t] = r[t] + g[t] * (r[t+1] + ... + g[t+k-1] * V'[t+k-1])

    Args:
        steps: A `Chunk` or `Steps`, of shape `[T, N]`.
        next_value: `[T, N, ...]`, the value of each `next_obs`, as from `Chunk.next_value`.
        gamma: The discount, from 0 to 1: a number, or an array shaped as `reward` may be.
        n: The most rewards to sum. The time taken does not depend on it.
        reward: `[T, N]` or `[T, N, ...]`, to use in place of the rewards of `steps`.

    Returns:
        The `[T, N, ...]` targets.

    Examples:
        >>> steps = Steps([1, 2, 4], terminated=[0, 0, 1], truncated=[0, 0, 0])
        >>> nstep(steps, next_value=[8, 8, 8], gamma=0.5, n=2)
        array([4., 4., 4.], dtype=float32)
    """
    n = checks.integer("n", n)
    call = Call(steps, reward, gamma, {"next_value": next_value})
    target = call.empty()
    tails = np.empty((min(n, len(target) + 1), 2))
    _compiled.nstep(*call.rows, call.gamma, call.gammas, call.values["next_value"], target, tails)
    return call.result(target)


@overload
def td_lambda(
    steps: AnySteps, *, next_value: Tensor, gamma: Gamma, lam: float, reward: Numbers | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def td_lambda(
    steps: AnySteps, *, next_value: Numbers, gamma: Gamma, lam: float,
    reward: Numbers | None = ...,
) -> np.ndarray: ...  # fmt: skip
def td_lambda(
    steps: AnySteps, *, next_value: Numbers, gamma: Gamma, lam: float, reward: Numbers | None = None
) -> Numbers:
    """Compute the lambda-return (Sutton and Barto 2018, chapter 12).

        target[t] = r[t] + g[t] * ((1 - lam) * V'[t] + lam * target[t+1])

    With `lam=1` it is the discounted return, bootstrapped only where a window ends.

    Args:
        steps: A `Chunk` or `Steps`, of shape `[T, N]`.
        next_value: `[T, N, ...]`, the value of each `next_obs`, as from `Chunk.next_value`.
        gamma: The discount, from 0 to 1: a number, or an array shaped as `reward` may be.
        lam: How much of the next row's result is carried back, from 0 to 1.
        reward: `[T, N]` or `[T, N, ...]`, to use in place of the rewards of `steps`.

    Returns:
        The `[T, N, ...]` targets.

    Examples:
        >>> steps = Steps([1, 2, 4], terminated=[0, 0, 1], truncated=[0, 0, 0])
        >>> td_lambda(steps, next_value=[8, 8, 8], gamma=0.5, lam=1)
        array([3., 4., 4.], dtype=float32)
        >>> two = [[1, 0], [2, 0], [4, 8]]
        >>> td_lambda(steps, reward=two, next_value=np.zeros((3, 2)), gamma=0.5, lam=1)[0]
        array([3., 2.])
    """
    lam = checks.real("lam", lam)
    call = Call(steps, reward, gamma, {"next_value": next_value})
    target = call.empty()
    _compiled.td_lambda(
        *call.rows, call.gamma, call.gammas, lam, call.values["next_value"], target, call.carry()
    )
    return call.result(target)


@overload
def gae(
    steps: AnySteps, *, value: Tensor, next_value: Numbers, gamma: Gamma, lam: float,
    reward: Numbers | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def gae(
    steps: AnySteps, *, value: Numbers, next_value: Numbers, gamma: Gamma, lam: float,
    reward: Numbers | None = ...,
) -> tuple[np.ndarray, np.ndarray]: ...  # fmt: skip
def gae(
    steps: AnySteps,
    *,
    value: Numbers,
    next_value: Numbers,
    gamma: Gamma,
    lam: float,
    reward: Numbers | None = None,
) -> tuple[Numbers, Numbers]:
    """Do generalized advantage estimation (Schulman et al. 2016).

        advantage[t] = r[t] + g[t] * V'[t] - V[t] + g[t] * lam * advantage[t+1]
        target[t] = advantage[t] + V[t]

    Args:
        steps: A `Chunk` or `Steps`, of shape `[T, N]`.
        value: `[T, N, ...]`, the value of each `obs`.
        next_value: `[T, N, ...]`, the value of each `next_obs`, as from `Chunk.next_value`.
        gamma: The discount, from 0 to 1: a number, or an array shaped as `reward` may be.
        lam: How much of the next row's result is carried back, from 0 to 1.
        reward: `[T, N]` or `[T, N, ...]`, to use in place of the rewards of `steps`.

    Returns:
        `(advantage, target)`, each `[T, N, ...]`. The advantages are not normalised.

    Examples:
        >>> steps = Steps([1, 1], terminated=[0, 0], truncated=[0, 1])
        >>> gae(steps, value=[2, 2], next_value=[2, 10], gamma=0.5, lam=1)
        (array([2., 4.], dtype=float32), array([4., 6.], dtype=float32))
    """
    lam = checks.real("lam", lam)
    call = Call(steps, reward, gamma, {"value": value, "next_value": next_value})
    out = call.empty_pair()
    _compiled.gae(
        *call.rows, call.gamma, call.gammas, lam, call.values["value"], call.values["next_value"],
        out, call.carry(out.dtype),
    )  # fmt: skip
    return call.result(out[0]), call.result(out[1])


@overload
def vtrace(
    steps: AnySteps, *, value: Tensor, next_value: Numbers, log_rho: Numbers, gamma: Gamma,
    lam: float = ..., clip_rho: float = ..., clip_c: float = ..., clip_pg_rho: float = ...,
    reward: Numbers | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def vtrace(
    steps: AnySteps, *, value: Numbers, next_value: Numbers, log_rho: Numbers, gamma: Gamma,
    lam: float = ..., clip_rho: float = ..., clip_c: float = ..., clip_pg_rho: float = ...,
    reward: Numbers | None = ...,
) -> tuple[np.ndarray, np.ndarray]: ...  # fmt: skip
def vtrace(
    steps: AnySteps,
    *,
    value: Numbers,
    next_value: Numbers,
    log_rho: Numbers,
    gamma: Gamma,
    lam: float = 1.0,
    clip_rho: float = 1.0,
    clip_c: float = 1.0,
    clip_pg_rho: float = 1.0,
    reward: Numbers | None = None,
) -> tuple[Numbers, Numbers]:
    """Correct for a policy that lags, by V-trace (Espeholt et al. 2018).

    With `rho = exp(log_rho)`:

        target[t] = V[t] + min(clip_rho, rho[t]) * (r[t] + g[t] * V'[t] - V[t])
                    + g[t] * lam * min(clip_c, rho[t]) * (target[t+1] - V[t+1])
        advantage[t] = min(clip_pg_rho, rho[t])
                       * (r[t] + g[t] * (lam * target[t+1] + (1 - lam) * V'[t]) - V[t])

    Args:
        steps: A `Chunk` or `Steps`, of shape `[T, N]`.
        value: `[T, N, ...]`, the value of each `obs`.
        next_value: `[T, N, ...]`, the value of each `next_obs`, as from `Chunk.next_value`.
        log_rho: `[T, N]`, log(target policy / behaviour policy) for each `action`.
        gamma: The discount, from 0 to 1: a number, or an array shaped as `reward` may be.
        lam: How much of the next row's result is carried back, from 0 to 1.
        clip_rho: The limit on `rho` in the TD error. `math.inf` turns any of the limits off.
        clip_c: The limit on `rho` in the trace.
        clip_pg_rho: The limit on `rho` in the advantage.
        reward: `[T, N]` or `[T, N, ...]`, to use in place of the rewards of `steps`.

    Returns:
        `(advantage, target)`, each `[T, N, ...]`.

    Examples:
        >>> steps = Steps([1, 1], terminated=[0, 1], truncated=[0, 0])
        >>> log_rho = np.log([1.0, 0.5])
        >>> vtrace(steps, value=[0, 0], next_value=[0, 0], log_rho=log_rho, gamma=1)
        (array([1.5, 0.5], dtype=float32), array([1.5, 0.5], dtype=float32))
    """
    lam = checks.real("lam", lam)
    clip_rho = checks.real("clip_rho", clip_rho, high=math.inf)
    clip_c = checks.real("clip_c", clip_c, high=math.inf)
    clip_pg_rho = checks.real("clip_pg_rho", clip_pg_rho, high=math.inf)
    call = Call(
        steps, reward, gamma, {"value": value, "next_value": next_value, "log_rho": log_rho}
    )
    rho = call.rho(max(clip_rho, clip_c, clip_pg_rho))
    out = call.empty_pair()
    _compiled.vtrace(
        *call.rows, call.gamma, call.gammas, lam, clip_rho, clip_c, clip_pg_rho,
        call.values["value"], call.values["next_value"], rho, out, call.carry(),
    )  # fmt: skip
    return call.result(out[0]), call.result(out[1])


@overload
def retrace(
    steps: AnySteps, *, q: Tensor, next_value: Numbers, log_rho: Numbers, gamma: Gamma,
    lam: float = ..., reward: Numbers | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def retrace(
    steps: AnySteps, *, q: Numbers, next_value: Numbers, log_rho: Numbers, gamma: Gamma,
    lam: float = ..., reward: Numbers | None = ...,
) -> np.ndarray: ...  # fmt: skip
def retrace(
    steps: AnySteps,
    *,
    q: Numbers,
    next_value: Numbers,
    log_rho: Numbers,
    gamma: Gamma,
    lam: float = 1.0,
    reward: Numbers | None = None,
) -> Numbers:
    """Compute the Retrace target for action values (Munos et al. 2016).

    With `rho = exp(log_rho)`:

        target[t] = r[t] + g[t] * (V'[t] + lam * min(1, rho[t+1]) * (target[t+1] - q[t+1]))

    Args:
        steps: A `Chunk` or `Steps`, of shape `[T, N]`.
        q: `[T, N, ...]`, the value of each `action` at its `obs`.
        next_value: `[T, N, ...]`, the target policy's expected Q at each `next_obs`.
        log_rho: `[T, N]`, log(target policy / behaviour policy) for each `action`.
        gamma: The discount, from 0 to 1: a number, or an array shaped as `reward` may be.
        lam: How much of the next row's result is carried back, from 0 to 1.
        reward: `[T, N]` or `[T, N, ...]`, to use in place of the rewards of `steps`.

    Returns:
        The `[T, N, ...]` targets for `q`.

    Examples:
        >>> steps = Steps([1, 1], terminated=[0, 1], truncated=[0, 0])
        >>> retrace(steps, q=[0, 0], next_value=[0, 0], log_rho=np.log([1.0, 0.5]), gamma=1)
        array([1.5, 1. ], dtype=float32)
    """
    lam = checks.real("lam", lam)
    call = Call(steps, reward, gamma, {"q": q, "next_value": next_value, "log_rho": log_rho})
    target = call.empty()
    _compiled.retrace(
        *call.rows, call.gamma, call.gammas, lam, call.values["q"], call.values["next_value"],
        call.rho(), target, call.carry(),
    )  # fmt: skip
    return call.result(target)
