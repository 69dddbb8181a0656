"""Plans: which rows of a table answer a request. They read the steps, and none of the data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from envtools._lazy import LazyModule
from envtools._table.table import StepTable

if TYPE_CHECKING:
    from envtools._table import plan_kernels
else:
    plan_kernels = LazyModule("envtools._table.plan_kernels")


class WindowPlan(NamedTuple):
    """`B` n-step windows."""

    row: np.ndarray  # [B]: the first step's
    obs_rows: np.ndarray  # [2 * B]: those of `obs`, and then those of `next_obs`
    num_steps: np.ndarray  # [B]
    reward: np.ndarray  # [B]
    discount: np.ndarray  # [B]


class ChunkPlan(NamedTuple):
    """A `[T, N]` chunk. Padding repeats real data, which any model can take."""

    row: np.ndarray  # [T, N]
    obs_rows: np.ndarray  # those of the T * N cells, and then of the `next_obs` that lie apart
    slot: np.ndarray  # [T, N]: which of the latter a cell has, or -1
    reward: np.ndarray  # [T, N], like the masks
    terminated: np.ndarray
    truncated: np.ndarray
    reset: np.ndarray
    valid: np.ndarray


def windows(table: StepTable, first: np.ndarray, n: int, gamma: float) -> WindowPlan:
    """Plan the window of up to `n` steps that begins at each of the steps `first`."""
    count = len(first)
    plan = WindowPlan(
        np.empty(count, np.int64),
        np.empty(2 * count, np.int64),
        np.empty(count, np.int64),
        np.empty(count, np.float32),
        np.empty(count, np.float32),
    )
    plan_kernels.windows(table.steps, table.obs.location, table.location, first, n, gamma, plan)
    return plan


def with_other_rewards(
    table: StepTable, plan: WindowPlan, gamma: float, transform: Callable[[np.ndarray], np.ndarray]
) -> WindowPlan:
    """Sum a plan's windows again, after passing their single rewards through `transform`."""
    steps = table.steps[end_to_end(table, plan.row, plan.num_steps)]
    steps["reward"] = transform(steps["reward"])
    ends = plan.num_steps.cumsum()
    steps["next"] = 1
    steps["next"][ends - 1] = 0
    apart = dataclasses.replace(table, steps=steps)
    return plan._replace(reward=windows(apart, ends - plan.num_steps, len(steps), gamma).reward)


def complete(table: StepTable, first: np.ndarray, n: int) -> np.ndarray:
    """Mark the windows that no later step can lengthen.

    `first` is rising, and holds all the later steps of each run that it has a step of.
    """
    result = np.empty(len(first), bool)
    plan_kernels.complete(table.steps, first, n, np.empty(table.capacity, np.int64), result)
    return result


def reach(table: StepTable, first: np.ndarray, limit: int, *, one_episode: bool) -> np.ndarray:
    """Count the steps that are linked from each of `first` on, up to `limit`."""
    lengths = np.empty(len(first), np.int64)
    plan_kernels.reach(table.steps, first, limit, one_episode, lengths)
    return lengths


def end_to_end(table: StepTable, first: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """List the rows of the `lengths[i]` steps from each `first[i]` on, one run after another."""
    ends = lengths.cumsum()
    return _walk(table, first, lengths, ends - lengths, 1, int(lengths.sum()))


def side_by_side(
    table: StepTable, first: np.ndarray, lengths: np.ndarray | int, shape: tuple[int, int]
) -> np.ndarray:
    """Put the rows of up to `lengths[i]` steps from `first[i]` on in lane `i`, and -1 below."""
    rows, lanes = shape
    return _walk(table, first, lengths, np.arange(len(first)), lanes, rows * lanes).reshape(shape)


def _walk(
    table: StepTable,
    first: np.ndarray,
    lengths: np.ndarray | int,
    first_cells: np.ndarray,
    stride: int,
    size: int,
) -> np.ndarray:
    left = np.empty(len(first), np.int64)
    left[:] = lengths
    rows = np.empty(size, np.int64)
    here = first.astype(np.int64)
    plan_kernels.walk(
        table.steps, table.obs.location, table.location, here, left, first_cells, stride, rows
    )
    return rows


def chunk(table: StepTable, rows: np.ndarray, *, pad_with_next_obs: bool = False) -> ChunkPlan:
    """Plan a chunk from `[T, N]` rows, which it takes over. Padding is where a row is -1.

    There a lane repeats its last `obs`, or with `pad_with_next_obs` its last `next_obs`.
    """
    masks = np.zeros((4, *rows.shape), bool)
    plan = ChunkPlan(
        row=rows,
        obs_rows=np.empty(2 * rows.size, np.int64),
        slot=np.empty(rows.shape, np.int32),
        reward=np.zeros(rows.shape, np.float32),
        terminated=masks[0],
        truncated=masks[1],
        reset=masks[2],
        valid=masks[3],
    )
    used = plan_kernels.chunk(table.steps, pad_with_next_obs, plan)
    return ChunkPlan(rows, plan.obs_rows[:used], *plan[2:])
