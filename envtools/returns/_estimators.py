"""The estimators, each followed by its compiled code. The package's docstring has the notation.

Each estimator but `nstep` is a recursion from a lane's last row to its first. So it is written as a
*rule* for one cell, which gets the next row's result and returns its own, and `walk_back` applies
it. Where the next row is not of the same run, a rule takes `lam` to be 0. That stops the recursion,
and leaves `V'[t]` in full.

Cells are numbered `t * N + lane`, so that one index serves every array. `after` is the cell in the
next row, or in the last row the cell itself. The discount is the number `gamma` or, unless that is
None, the array `gammas`. Compiled code checks nothing: `Call` has done that.

`transitions` comes last. It sums only the window that begins at row 0, and adds no value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy import ndarray

from envtools._data import arrays, boundary, checks, nest
from envtools._data.arrays import Array
from envtools._data.assembly import next_obs_at
from envtools._data.checks import Numbers
from envtools._data.chunk import Chunk
from envtools._data.transitions import Transitions
from envtools._jit import helper, kernel
from envtools.returns._steps import Call, Steps

# An estimator gives what its values' `detach` does, and NumPy arrays if they have none.
if TYPE_CHECKING:
    import typing_extensions

    Result = typing_extensions.TypeVar("Result", covariant=True, default=np.ndarray)
else:
    Result = TypeVar("Result", covariant=True)


class _Tensor(Protocol[Result]):
    """How a type checker knows a tensor, whether or not torch is installed."""

    def detach(self) -> Result: ...


class _JaxArray(Protocol):
    """The same for JAX. `Numbers` cannot serve, since a tensor would fit that too."""

    def block_until_ready(self) -> object: ...


Values: TypeAlias = _Tensor[Result] | _JaxArray | np.ndarray | Sequence[Any]
Gamma: TypeAlias = float | Numbers
AnySteps: TypeAlias = "Chunk[Any] | Steps"
Rule: TypeAlias = Callable[..., float]
Packed: TypeAlias = tuple[Any, ...]  # several arguments of a kernel

NARROW = 8  # with fewer lanes than this, starting each row costs more than vector code saves

continues = helper(boundary.continues)


class StepArrays(NamedTuple):
    """The `[T, N]` reward and masks. Kernels get a plain tuple, which Numba takes in faster."""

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
    """`min(limit, rho)`, except that a NaN is passed on."""
    return limit if rho > limit else rho


@helper
def linked(steps: StepArrays, cell: int, after: int) -> bool:
    """Tell whether `after` is the next step of `cell`'s episode."""
    return (after > cell) & continues(
        steps.valid.flat[cell], steps.terminated.flat[cell], steps.truncated.flat[cell],
        steps.valid.flat[after], steps.reset.flat[after],
    )  # fmt: skip


@helper
def discount_at(steps: StepArrays, gamma: float, gammas: ndarray | None, cell: int) -> float:
    """The `g[t]` of the equations."""
    if gammas is not None:
        gamma = gammas.flat[cell]
    return 0.0 if steps.terminated.flat[cell] else gamma


@helper
def walk_back(rule: Rule, steps: StepArrays, terms: Packed, carry: ndarray) -> None:
    """Call `rule(steps, cell, after, result_of_after, *terms)` from the last row to the first.

    `carry` is `[N]` zeros, in the dtype of the results that are carried from row to row. Every row
    waits for that result, so a quick rule brings it in last, and by one product.

    Both orders below do the same arithmetic. Lane by lane, the result stays in a register. Row by
    row, the inner loop becomes vector code.
    """
    length, lanes = steps.valid.shape
    if lanes < NARROW:
        for lane in range(lanes):
            carried = carry[lane]
            cell = after = (length - 1) * lanes + lane
            while cell >= 0:
                carried = rule(steps, cell, after, carried, *terms)
                after = cell
                cell -= lanes
    else:
        for t in range(length - 1, -1, -1):
            walk_row(rule, steps, terms, carry, t * lanes, min(t + 1, length - 1) * lanes)


@helper
def walk_row(
    rule: Rule, steps: StepArrays, terms: Packed, carry: ndarray, cell: int, after: int
) -> None:
    """Walk the row that begins at `cell`. Written inside `walk_back`, this is not vectorised."""
    for lane in range(len(carry)):
        carry[lane] = rule(steps, cell + lane, after + lane, carry[lane], *terms)


def nstep(
    steps: AnySteps,
    *,
    next_value: Values[Result],
    gamma: Gamma,
    n: int,
    reward: Numbers | None = None,
) -> Result:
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
    target = np.empty(call.grid, call.dtype)
    tails = np.empty((min(n, len(target) + 1), 2))
    nstep_kernel(call.arrays, call.terms, target, tails)
    return call.result(target)


@kernel
def nstep_kernel(arrays: Packed, terms: Packed, target: ndarray, tails: ndarray) -> None:
    """Write the n-step targets. `tails` is `[n, 2]` float64 of scratch space.

    Each run is cut into blocks of `n` rows, so that a window is the tail of one block and the head
    of the next. With `n = 4`:

        rows          0 1 2 3 | 4 5 6 7
        window of 2       t t | h h

        target = tail + tail_discount * (head + head_discount * V'[last])

    One pass backwards gives every tail, and one forwards every head. So the time does not depend on
    `n`. A sliding sum would be as quick, but it subtracts, and one huge reward would spoil it.
    """
    steps = StepArrays(*arrays)
    gamma, gammas, next_value = terms
    reward = steps.reward
    lanes = reward.shape[1]
    for lane in range(lanes):
        start = lane
        while start < reward.size:
            if not steps.valid.flat[start]:
                target.flat[start] = 0.0
                start += lanes
                continue
            left = 1  # the run's rows from `start` on
            stop = start + lanes
            while stop < reward.size and linked(steps, stop - lanes, stop):
                left += 1
                stop += lanes
            while left:
                size = min(left, len(tails))
                left -= size
                tail = 0.0
                tail_discount = 1.0
                for i in range(size - 1, -1, -1):
                    g = discount_at(steps, gamma, gammas, start + i * lanes)
                    tail = reward.flat[start + i * lanes] + scaled(g, tail)
                    tail_discount *= g
                    tails[i, 0] = tail
                    tails[i, 1] = tail_discount
                head = 0.0
                head_discount = 1.0
                last = start + (size - 1) * lanes
                for i in range(size):
                    tail, tail_discount = tails[i, 0], tails[i, 1]
                    bootstrap = scaled(tail_discount * head_discount, next_value.flat[last])
                    target.flat[start + i * lanes] = tail + scaled(tail_discount, head) + bootstrap
                    if i < left:  # the next row's window reaches one row further
                        last += lanes
                        head += scaled(head_discount, reward.flat[last])
                        head_discount *= discount_at(steps, gamma, gammas, last)
                start += size * lanes


def td_lambda(
    steps: AnySteps,
    *,
    next_value: Values[Result],
    gamma: Gamma,
    lam: float,
    reward: Numbers | None = None,
) -> Result:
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
    target = np.empty(call.grid, call.dtype)
    td_lambda_kernel(call.arrays, (*call.terms, lam, target), np.zeros(call.grid[1]))
    return call.result(target)


@helper
def td_lambda_rule(
    steps: StepArrays, cell: int, after: int, next_target: float, gamma: float,
    gammas: ndarray | None, next_value: ndarray, lam: float, targets: ndarray,
) -> float:  # fmt: skip
    """target = r + g * (1 - lam) * V' + g * lam * next_target"""
    r = steps.reward.flat[cell]
    g = discount_at(steps, gamma, gammas, cell)
    lam = lam if linked(steps, cell, after) else 0.0

    target = r + scaled(g * (1.0 - lam), next_value.flat[cell]) + scaled(g * lam, next_target)

    targets.flat[cell] = target if steps.valid.flat[cell] else 0.0
    return target


@kernel
def td_lambda_kernel(arrays: Packed, terms: Packed, carry: ndarray) -> None:
    walk_back(td_lambda_rule, StepArrays(*arrays), terms, carry)


def gae(
    steps: AnySteps,
    *,
    value: Values[Result],
    next_value: Numbers,
    gamma: Gamma,
    lam: float,
    reward: Numbers | None = None,
) -> tuple[Result, Result]:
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
    advantage, target = call.empty_pair()
    carry = np.zeros(call.grid[1], call.dtype)
    gae_kernel(call.arrays, (*call.terms, lam, advantage, target), carry)
    return call.result(advantage), call.result(target)


@helper
def gae_rule(
    steps: StepArrays, cell: int, after: int, next_advantage: float, gamma: float,
    gammas: ndarray | None, value: ndarray, next_value: ndarray, lam: float, advantages: ndarray,
    targets: ndarray,
) -> float:  # fmt: skip
    """advantage = delta + g * lam * next_advantage, where delta = r + g * V' - V

    The other rules sum in float64. This one keeps to the values' dtype, since vector code is twice
    as quick in float32. The target is `advantage + V`, but is summed without ever subtracting `V`,
    whose rounding could swamp a small return.
    """
    real = value.dtype.type
    valid = steps.valid.flat[cell]
    g = real(discount_at(steps, gamma, gammas, cell))
    g_lam = g * (real(lam) if linked(steps, cell, after) else real(0))

    one_step = steps.reward.flat[cell] + scaled(g, next_value.flat[cell])
    delta = one_step - value.flat[cell]
    advantage = delta + scaled(g_lam, next_advantage)
    target = one_step + scaled(g_lam, next_advantage)

    advantages.flat[cell] = advantage if valid else real(0)
    targets.flat[cell] = target if valid else real(0)
    return advantage


@kernel
def gae_kernel(arrays: Packed, terms: Packed, carry: ndarray) -> None:
    walk_back(gae_rule, StepArrays(*arrays), terms, carry)


def vtrace(
    steps: AnySteps,
    *,
    value: Values[Result],
    next_value: Numbers,
    log_rho: Numbers,
    gamma: Gamma,
    lam: float = 1.0,
    clip_rho: float = 1.0,
    clip_c: float = 1.0,
    clip_pg_rho: float = 1.0,
    reward: Numbers | None = None,
) -> tuple[Result, Result]:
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
    call = Call(steps, reward, gamma, {"value": value, "next_value": next_value})
    rho = call.rho(log_rho, max(clip_rho, clip_c, clip_pg_rho))
    advantage, target = call.empty_pair()
    terms = (*call.terms, rho, lam, clip_rho, clip_c, clip_pg_rho, advantage, target)
    vtrace_kernel(call.arrays, terms, np.zeros(call.grid[1]))
    return call.result(advantage), call.result(target)


@helper
def vtrace_rule(
    steps: StepArrays, cell: int, after: int, next_correction: float, gamma: float,
    gammas: ndarray | None, value: ndarray, next_value: ndarray, rhos: ndarray, lam: float,
    clip_rho: float, clip_c: float, clip_pg_rho: float, advantages: ndarray, targets: ndarray,
) -> float:  # fmt: skip
    """correction = min(clip_rho, rho) * delta + g * lam * min(clip_c, rho) * next_correction

    The correction is `target - V`, and delta is `r + g * V' - V`.
    """
    valid = steps.valid.flat[cell]
    r = steps.reward.flat[cell]
    v = value.flat[cell]
    next_v = next_value.flat[cell]
    rho = rhos.flat[cell]
    g = discount_at(steps, gamma, gammas, cell)
    lam = lam if linked(steps, cell, after) else 0.0

    next_target = value.flat[after] + next_correction
    q = r + scaled(g, scaled(1.0 - lam, next_v) + scaled(lam, next_target))
    advantage = scaled(clipped(rho, clip_pg_rho), q - v)

    delta = r + scaled(g, next_v) - v
    g_c = scaled(g * lam, clipped(rho, clip_c))
    correction = scaled(clipped(rho, clip_rho), delta) + scaled(g_c, next_correction)

    advantages.flat[cell] = advantage if valid else 0.0
    targets.flat[cell] = v + correction if valid else 0.0
    return correction


@kernel
def vtrace_kernel(arrays: Packed, terms: Packed, carry: ndarray) -> None:
    walk_back(vtrace_rule, StepArrays(*arrays), terms, carry)


def retrace(
    steps: AnySteps,
    *,
    q: Values[Result],
    next_value: Numbers,
    log_rho: Numbers,
    gamma: Gamma,
    lam: float = 1.0,
    reward: Numbers | None = None,
) -> Result:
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
    call = Call(steps, reward, gamma, {"q": q, "next_value": next_value})
    rho = call.rho(log_rho, 1.0)
    target = np.empty(call.grid, call.dtype)
    retrace_kernel(call.arrays, (*call.terms, rho, lam, target), np.zeros(call.grid[1]))
    return call.result(target)


@helper
def retrace_rule(
    steps: StepArrays, cell: int, after: int, next_target: float, gamma: float,
    gammas: ndarray | None, q: ndarray, next_value: ndarray, rhos: ndarray, lam: float,
    targets: ndarray,
) -> float:  # fmt: skip
    """target = r + g * V' + g * c * (next_target - next_q), where c = lam * min(1, next_rho)"""
    r = steps.reward.flat[cell]
    g = discount_at(steps, gamma, gammas, cell)
    lam = lam if linked(steps, cell, after) else 0.0

    g_c = scaled(g * lam, clipped(rhos.flat[after], 1.0))
    target = r + scaled(g, next_value.flat[cell]) + scaled(g_c, next_target - q.flat[after])

    targets.flat[cell] = target if steps.valid.flat[cell] else 0.0
    return target


@kernel
def retrace_kernel(arrays: Packed, terms: Packed, carry: ndarray) -> None:
    walk_back(retrace_rule, StepArrays(*arrays), terms, carry)


def transitions(
    chunk: Chunk[Array], *, gamma: Gamma, reward: Numbers | None = None
) -> Transitions[Array]:
    """Fold the window that begins at row 0 of each lane, as a replay buffer's `sample` does.

    So `transitions(replay.read(index, n), gamma=gamma)` is what `sample(n=n)` gives for those
    steps, and you can change the goals, rewards or discounts in between. A read from a prioritized
    buffer has no `weight`, so take that from the sample. With `m` steps in the window:

        reward   = r[0] + g[0] * r[1] + ... + g[0] * ... * g[m-2] * r[m-1]
        discount = g[0] * ... * g[m-1]

    Args:
        chunk: `[T, N]`, as from `replay.read(index, T)`. A lane whose row 0 is invalid has no
            window, and is refused: `Transitions` have no mask that could keep it out of a loss.
        gamma: The discount, from 0 to 1: a number, or `[T, N]`.
        reward: `[T, N]` or `[T, N, ...]`, to use in place of the chunk's rewards.

    Returns:
        `N` transitions, with row 0's extras and the chunk's `index` and `weight`. Their `reward`
        is float32 and keeps any trailing axes, and `discount` is always `[N]`. A chunk of tensors
        gives tensors.

    Examples:
        >>> chunk = Chunk.from_episode([0, 1, 2], [0, 0], [1, 4], terminated=False)
        >>> batch = transitions(chunk, gamma=0.5)
        >>> batch.reward, batch.discount, batch.next_obs
        (array([3.], dtype=float32), array([0.25], dtype=float32), array([2]))
    """
    checks.instance("chunk", chunk, Chunk, "a Chunk")
    lanes = chunk.shape[1]
    reward = checks.numeric("reward", chunk.reward if reward is None else reward)
    checks.trailing_axes("reward", reward.shape, chunk.shape)
    if type(gamma) is not float and checks.numeric("gamma", gamma).ndim:
        checks.numeric("gamma", gamma, chunk.shape)
    call = Call(chunk, reward, gamma, {"next_value": reward})  # the results take its shape
    total = np.empty(reward.shape[1:], np.float32)
    discount = np.empty(lanes, np.float32)
    num_steps = np.empty(lanes, np.int64)
    refused = fold_kernel(call.arrays, call.terms[:2], total, discount, num_steps)
    if refused >= 0:
        raise ValueError(
            f"row 0 of chunk must be valid, but in lane {refused} it is padding or a step that "
            "has been dropped; leave such lanes out with chunk[:, chunk.valid[0]]"
        )
    return Transitions(
        obs=nest.take(chunk.obs, 0),
        action=nest.take(chunk.action, 0),
        reward=arrays.like(total, chunk.reward),
        discount=arrays.like(discount, chunk.reward),
        next_obs=next_obs_at(chunk, (num_steps - 1) * lanes + np.arange(lanes)),
        num_steps=arrays.like(num_steps, chunk.reward),
        extras=nest.take(chunk.extras, 0),
        index=chunk.index,
        weight=chunk.weight,
    )


@kernel
def fold_kernel(
    arrays: Packed, terms: Packed, total: np.ndarray, discount: np.ndarray, num_steps: np.ndarray
) -> int:
    """Write each lane's window. Return the first lane that has none, or -1."""
    steps = StepArrays(*arrays)
    gamma, gammas = terms
    rows, columns = steps.reward.shape  # a lane has a column for each entry of its reward
    for column in range(columns):
        lane = column // (columns // len(discount))
        if not steps.valid[0, column]:
            return lane
        paid = 0.0
        weight = 1.0
        for t in range(rows):
            cell = t * columns + column
            paid += scaled(weight, steps.reward.flat[cell])
            weight *= discount_at(steps, gamma, gammas, cell)
            num_steps[lane] = t + 1
            if t + 1 == rows or not linked(steps, cell, cell + columns):
                break
        total.flat[column] = paid
        discount[lane] = weight
    return -1
