"""`transitions`: one n-step window from each lane of a chunk."""

from __future__ import annotations

import numpy as np

from envtools._data import arrays, checks, nest
from envtools._data.arrays import Array
from envtools._data.assembly import next_obs_at
from envtools._data.checks import Numbers
from envtools._data.chunk import Chunk
from envtools._data.transitions import Transitions
from envtools._jit import kernel
from envtools.returns._estimators import Packed, StepArrays, discount_at, linked, scaled
from envtools.returns._steps import Call


def transitions(
    chunk: Chunk[Array], *, gamma: float | Numbers, reward: Numbers | None = None
) -> Transitions[Array]:
    """Fold the window that begins at row 0 of each lane, as a replay buffer's `sample` does.

    With `m` steps in the window:

        reward   = r[0] + g[0] * r[1] + ... + g[0] * ... * g[m-2] * r[m-1]
        discount = g[0] * ... * g[m-1]

    Args:
        chunk: `[T, N]`, as from `replay.read(index, T)`. A lane whose row 0 is invalid has no
            window, and is refused: `Transitions` have no mask that could keep it out of a loss.
        gamma: The discount, from 0 to 1: a number, or `[T, N]`.
        reward: `[T, N]` or `[T, N, ...]`, to use in place of the chunk's rewards.

    Returns:
        `N` transitions, with row 0's extras and the chunk's `index` and `weight`. Their `reward`
        keeps any trailing axes, and `discount` is always `[N]`. A chunk of tensors gives tensors.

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
