"""Plans: which rows of a table answer a request. They read the steps, and none of the data.

A plan starts from steps `first`, given as int64 indices or as their rows.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from envtools._lazy import LazyModule
from envtools._table.table import StepTable, Table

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


def windows(table: Table, first: np.ndarray, n: int, gamma: float) -> WindowPlan:
    """Plan the window of up to `n` steps that begins at each of the steps `first`."""
    count = len(first)
    plan = WindowPlan(
        np.empty(count, np.int64),
        np.empty(2 * count, np.int64),
        np.empty(count, np.int64),
        np.empty(count, np.float32),
        np.empty(count, np.float32),
    )
    fields = tuple(plan)  # Numba is slow to recognise named tuples
    plan_kernels.windows(table.steps, table.obs.location, table.location, first, n, gamma, fields)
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


def split_windows(
    table: StepTable, held: np.ndarray, unseen: int, n: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sort the windows at the rising steps `held`, and at all steps from `unseen` on.

    Returns the rows of those that no later step can lengthen, and the indices of the others.
    """
    end = table.end
    rows = np.empty(len(held) + end - unseen, np.int64)
    waiting = np.empty_like(rows)
    scratch = np.empty(table.capacity, np.int64)
    first_row, first_waiting = plan_kernels.split_windows(
        table.steps, held, unseen, end, n, scratch, rows, waiting
    )
    return rows[first_row:], waiting[first_waiting:]


def reach(table: Table, first: np.ndarray, limit: int, *, one_episode: bool) -> np.ndarray:
    """Count the steps that are linked from each of `first` on, up to `limit`."""
    lengths = np.empty(len(first), np.int64)
    plan_kernels.reach(table.steps, first, limit, one_episode, lengths)
    return lengths


def add_earlier_returns(table: StepTable, gamma: float, returns: np.ndarray) -> None:
    """Turn each step's reward in `returns` into the discounted sum of its run's rewards so far.

    The table must begin at row 0, and not have wrapped.
    """
    plan_kernels.add_earlier_returns(table.steps, gamma, returns)


def end_to_end(table: Table, first: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """List the rows of the `lengths[i]` steps from each `first[i]` on, one run after another."""
    rows = np.empty(lengths.sum(), np.int64)
    plan_kernels.end_to_end(table.steps, first.astype(np.int64), lengths.astype(np.int64), rows)
    return rows


def side_by_side(
    table: Table,
    first: np.ndarray,
    lengths: np.ndarray | int,
    shape: tuple[int, int],
    *,
    pad_with_next_obs: bool = False,
) -> ChunkPlan:
    """Plan a chunk whose lane `i` has up to `lengths[i]` linked steps, from `first[i]` on.

    As padding, a lane repeats its last `obs`, or with `pad_with_next_obs` its last `next_obs`.
    """
    rows = np.empty(shape, np.int64)
    rows.fill(-1)
    rows[0, : len(first)] = first % table.capacity
    all_lengths = np.zeros(shape[1], np.int64)
    all_lengths[: len(first)] = lengths
    return _chunk(table, rows, all_lengths, pad_with_next_obs)


def one_lane(table: Table, first: np.ndarray, lengths: np.ndarray) -> ChunkPlan:
    """Plan a chunk with the runs of `end_to_end` in its only lane."""
    rows = end_to_end(table, first, lengths)
    return _chunk(table, rows[:, None], np.zeros(1, np.int64), False)


def _chunk(
    table: Table, rows: np.ndarray, lengths: np.ndarray, pad_with_next_obs: bool
) -> ChunkPlan:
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
    used = plan_kernels.chunk(
        table.steps, table.obs.location, table.location, lengths, pad_with_next_obs, plan
    )
    return ChunkPlan(rows, plan.obs_rows[:used], *plan[2:])
