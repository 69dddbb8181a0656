"""The estimators: each checks its arguments and calls a kernel. The package has the notation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, overload

import numpy as np
from numpy import ndarray

from envtools._data import boundary, checks
from envtools._data.checks import Numbers, SupportsArray
from envtools._data.chunk import Chunk
from envtools._jit import helper, kernel
from envtools.returns._steps import Call, Steps

# A tensor is `Numbers` too, so each pair of overloads overlaps. The first, for tensors, wins.
# mypy: disable-error-code="overload-overlap"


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
    nstep_kernel(*call.rows, call.gamma, call.gammas, call.values["next_value"], target, tails)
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
    td_lambda_kernel(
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
    gae_kernel(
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
    vtrace_kernel(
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
    retrace_kernel(
        *call.rows, call.gamma, call.gammas, lam, call.values["q"], call.values["next_value"],
        call.rho(), target, call.carry(),
    )  # fmt: skip
    return call.result(target)


# The return recursions, compiled. They trust their arguments: C-ordered `[T, N]` arrays.
#
# The discount is the number `gamma` or, unless that is None, the array `gammas`.
#
# Cells are numbered `t * N + lane`, so that one index serves all arrays. `after` is the cell in the
# next row, or in the last row the cell itself.
#
# Each estimator but `nstep` is a rule for one cell, which `walk_back` applies. A rule gets the sum
# that the next row has carried back, and returns its own. As every row waits for that sum, a rule
# brings it in last, and by one product. Sums are float64, except in `gae`.


continues = helper(boundary.continues)

Rule: TypeAlias = Callable[..., float]

NARROW = 8  # with fewer lanes than this, starting each row costs more than vector code saves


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
    return weight if weight == 0.0 else weight * x


@helper
def clipped(rho: float, limit: float) -> float:
    return limit if rho > limit else rho  # unlike min(), this passes a NaN on


@helper
def linked(rows: Rows, cell: int, after: int) -> bool:
    """Tell whether `after` is the next step of `cell`'s episode."""
    return (after > cell) & continues(
        rows.valid.flat[cell], rows.terminated.flat[cell], rows.truncated.flat[cell],
        rows.valid.flat[after], rows.reset.flat[after],
    )  # fmt: skip


@helper
def discount_at(rows: Rows, gamma: float, gammas: ndarray | None, cell: int) -> float:
    """The `g[t]` of the equations."""
    if gammas is not None:
        gamma = gammas.flat[cell]
    return 0.0 if rows.terminated.flat[cell] else gamma


@helper
def walk_back(rule: Rule, rows: Rows, arguments: tuple[object, ...], carry: ndarray) -> None:
    """Apply `rule` to each lane's cells, from the last row to the first. `carry` is `[N]` zeros.

    Both orders do the same arithmetic. Lane by lane, the sum stays in a register. Row by row, the
    inner loop becomes vector code.
    """
    length, lanes = rows.valid.shape
    if lanes < NARROW:
        for lane in range(lanes):
            carried = carry[lane]
            cell = after = (length - 1) * lanes + lane
            while cell >= 0:
                carried = rule(rows, cell, after, carried, *arguments)
                after = cell
                cell -= lanes
    else:
        for t in range(length - 1, -1, -1):
            walk_row(rule, rows, arguments, carry, t * lanes, min(t + 1, length - 1) * lanes)


@helper
def walk_row(
    rule: Rule, rows: Rows, arguments: tuple[object, ...], carry: ndarray, cell: int, after: int
) -> None:
    """Walk the row that begins at `cell`. As a loop of `walk_back`, this is not vectorised."""
    for lane in range(len(carry)):
        carry[lane] = rule(rows, cell + lane, after + lane, carry[lane], *arguments)


@kernel
def nstep_kernel(
    reward: ndarray, terminated: ndarray, truncated: ndarray, reset: ndarray, valid: ndarray,
    gamma: float, gammas: ndarray | None, next_value: ndarray, target: ndarray, tails: ndarray,
) -> None:  # fmt: skip
    """Write the n-step targets. `tails` is `[n, 2]` float64 of scratch space.

    The time does not depend on `n`, and nothing is ever subtracted. Each run of linked rows is
    cut into blocks of `n`, so that a window is the tail of one block and the head of the next.
    """
    rows = Rows(reward, terminated, truncated, reset, valid)
    lanes = reward.shape[1]
    for lane in range(lanes):
        start = lane
        while start < reward.size:
            if not valid.flat[start]:
                target.flat[start] = 0.0
                start += lanes
                continue
            left = 1  # the run's rows from `start` on
            stop = start + lanes
            while stop < reward.size and linked(rows, stop - lanes, stop):
                left += 1
                stop += lanes
            while left:
                size = min(left, len(tails))
                left -= size
                # Backwards: the sum and the discount from each row to the end of its block.
                tail = 0.0
                weight = 1.0
                for i in range(size - 1, -1, -1):
                    g = discount_at(rows, gamma, gammas, start + i * lanes)
                    tail = reward.flat[start + i * lanes] + scaled(g, tail)
                    weight *= g
                    tails[i, 0] = tail
                    tails[i, 1] = weight
                # Forwards: each row's window reaches one row further into the next block.
                head = 0.0
                weight = 1.0
                last = start + (size - 1) * lanes
                for i in range(size):
                    total = tails[i, 0] + scaled(tails[i, 1], head)
                    bootstrap = scaled(tails[i, 1] * weight, next_value.flat[last])
                    target.flat[start + i * lanes] = total + bootstrap
                    if i < left:
                        last += lanes
                        head += scaled(weight, reward.flat[last])
                        weight *= discount_at(rows, gamma, gammas, last)
                start += size * lanes


@helper
def td_lambda_rule(
    rows: Rows, cell: int, after: int, next_target: float, gamma: float, gammas: ndarray | None,
    lam: float, next_value: ndarray, target: ndarray,
) -> float:  # fmt: skip
    mix = lam if linked(rows, cell, after) else 0.0
    g = discount_at(rows, gamma, gammas, cell)
    own = rows.reward.flat[cell] + scaled(g * (1.0 - mix), next_value.flat[cell])
    result = own + scaled(g * mix, next_target)
    target.flat[cell] = result if rows.valid.flat[cell] else 0.0
    return result


@kernel
def td_lambda_kernel(
    reward: ndarray, terminated: ndarray, truncated: ndarray, reset: ndarray, valid: ndarray,
    gamma: float, gammas: ndarray | None, lam: float, next_value: ndarray,
    target: ndarray, carry: ndarray,
) -> None:  # fmt: skip
    rows = Rows(reward, terminated, truncated, reset, valid)
    walk_back(td_lambda_rule, rows, (gamma, gammas, lam, next_value, target), carry)


@helper
def gae_rule(
    rows: Rows, cell: int, after: int, next_advantage: float, gamma: float, gammas: ndarray | None,
    lam: float, value: ndarray, next_value: ndarray, advantage: ndarray, target: ndarray,
) -> float:  # fmt: skip
    """It keeps to the values' dtype, since vector code is twice as quick in float32."""
    real = value.dtype.type
    zero = real(0)
    live = rows.valid.flat[cell]
    mix = real(lam) if linked(rows, cell, after) else zero
    g = real(discount_at(rows, gamma, gammas, cell))
    one_step = rows.reward.flat[cell] + scaled(g, next_value.flat[cell])
    trace = scaled(g * mix, next_advantage)
    result = (one_step - value.flat[cell]) + trace
    advantage.flat[cell] = result if live else zero
    target.flat[cell] = one_step + trace if live else zero
    return result


@kernel
def gae_kernel(
    reward: ndarray, terminated: ndarray, truncated: ndarray, reset: ndarray, valid: ndarray,
    gamma: float, gammas: ndarray | None, lam: float, value: ndarray,
    next_value: ndarray, out: ndarray, carry: ndarray,
) -> None:  # fmt: skip
    """Write the advantage to `out[0]` and the target to `out[1]`."""
    rows = Rows(reward, terminated, truncated, reset, valid)
    walk_back(gae_rule, rows, (gamma, gammas, lam, value, next_value, out[0], out[1]), carry)


@helper
def vtrace_rule(
    rows: Rows, cell: int, after: int, next_correction: float, gamma: float,
    gammas: ndarray | None, lam: float, clip_rho: float, clip_c: float, clip_pg_rho: float,
    value: ndarray, next_value: ndarray, rho: ndarray, advantage: ndarray, target: ndarray,
) -> float:  # fmt: skip
    """The sum that is carried is the correction, target - value."""
    live = rows.valid.flat[cell]
    mix = lam if linked(rows, cell, after) else 0.0
    g = discount_at(rows, gamma, gammas, cell)
    reward = rows.reward.flat[cell]
    here = value.flat[cell]
    bootstrap = next_value.flat[cell]
    ratio = rho.flat[cell]

    ahead = scaled(1.0 - mix, bootstrap) + scaled(mix, value.flat[after] + next_correction)
    gain = scaled(clipped(ratio, clip_pg_rho), reward + scaled(g, ahead) - here)

    delta = reward + scaled(g, bootstrap) - here
    trace = scaled(g * mix, clipped(ratio, clip_c))
    correction = scaled(clipped(ratio, clip_rho), delta) + scaled(trace, next_correction)

    advantage.flat[cell] = gain if live else 0.0
    target.flat[cell] = here + correction if live else 0.0
    return correction


@kernel
def vtrace_kernel(
    reward: ndarray, terminated: ndarray, truncated: ndarray, reset: ndarray, valid: ndarray,
    gamma: float, gammas: ndarray | None, lam: float, clip_rho: float, clip_c: float,
    clip_pg_rho: float, value: ndarray, next_value: ndarray, rho: ndarray, out: ndarray,
    carry: ndarray,
) -> None:  # fmt: skip
    """Write the advantage to `out[0]` and the target to `out[1]`."""
    rows = Rows(reward, terminated, truncated, reset, valid)
    arguments = (
        gamma, gammas, lam, clip_rho, clip_c, clip_pg_rho, value, next_value, rho, out[0], out[1],
    )  # fmt: skip
    walk_back(vtrace_rule, rows, arguments, carry)


@helper
def retrace_rule(
    rows: Rows, cell: int, after: int, next_target: float, gamma: float, gammas: ndarray | None,
    lam: float, q: ndarray, next_value: ndarray, rho: ndarray, target: ndarray,
) -> float:  # fmt: skip
    mix = lam if linked(rows, cell, after) else 0.0
    g = discount_at(rows, gamma, gammas, cell)
    trace = scaled(g * mix, clipped(rho.flat[after], 1.0))
    one_step = rows.reward.flat[cell] + scaled(g, next_value.flat[cell])
    result = one_step + scaled(trace, next_target - q.flat[after])
    target.flat[cell] = result if rows.valid.flat[cell] else 0.0
    return result


@kernel
def retrace_kernel(
    reward: ndarray, terminated: ndarray, truncated: ndarray, reset: ndarray, valid: ndarray,
    gamma: float, gammas: ndarray | None, lam: float, q: ndarray, next_value: ndarray,
    rho: ndarray, target: ndarray, carry: ndarray,
) -> None:  # fmt: skip
    rows = Rows(reward, terminated, truncated, reset, valid)
    walk_back(retrace_rule, rows, (gamma, gammas, lam, q, next_value, rho, target), carry)
