"""Plans: which rows of a table answer a request. They read the steps, and none of the data.

A plan starts from steps `first`, given as int64 indices or as their rows.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from envtools._jit import helper, kernel, prefetch_row
from envtools._table.link import goes_on
from envtools._table.table import (
    CAPACITY,
    IN_PART,
    PART_BITS,
    STEP_BYTES,
    StepTable,
    Table,
    mapped_step,
)
from envtools.returns._estimators import scaled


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
    """Plan the window of up to `n` steps that begins at each of the steps `first`.

    A window stops at its episode's end, or at its lane's newest step. If it has `m` steps,

        reward   = r_0 + gamma * r_1 + ... + gamma**(m - 1) * r_(m - 1)
        discount = 0 if its last step terminated, and otherwise gamma**m
    """
    count = len(first)
    plan = WindowPlan(
        np.empty(count, np.int64),
        np.empty(2 * count, np.int64),
        np.empty(count, np.int64),
        np.empty(count, np.float32),
        np.empty(count, np.float32),
    )
    fields = tuple(plan)  # Numba is slow to recognise named tuples
    windows_kernel(table.steps, table.obs.location, table.location, first, n, gamma, fields)
    return plan


def with_other_rewards(
    table: StepTable, plan: WindowPlan, gamma: float, transform: Callable[[np.ndarray], np.ndarray]
) -> WindowPlan:
    """Sum a plan's windows again, after passing their single rewards through `transform`."""
    steps = table.steps[end_to_end(table, plan.row, plan.num_steps)]
    steps["reward"] = transform(steps["reward"])
    ends = plan.num_steps.cumsum()
    steps["next"] = 1  # in this copy, the windows lie one after another
    steps["next"][ends - 1] = 0
    apart = dataclasses.replace(table, steps=steps)
    return plan._replace(reward=windows(apart, ends - plan.num_steps, len(steps), gamma).reward)


def split_windows(
    table: StepTable, held: np.ndarray, unseen: int, n: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sort the windows at the rising steps `held`, and at all steps from `unseen` on.

    Returns the rows of those that no later step can lengthen, and the indices of the others.
    """
    rows = np.empty(len(held) + table.end - unseen, np.int64)
    waiting = np.empty_like(rows)
    scratch = np.empty(table.capacity, np.int64)
    first_row, first_waiting = split_windows_kernel(
        table.steps, held, unseen, n, scratch, rows, waiting
    )
    return rows[first_row:], waiting[first_waiting:]


def reach(table: Table, first: np.ndarray, limit: int, *, one_episode: bool) -> np.ndarray:
    """Count the steps that are linked from each of `first` on, up to `limit`."""
    lengths = np.empty(len(first), np.int64)
    reach_kernel(table.steps, first, limit, one_episode, lengths)
    return lengths


def end_to_end(table: Table, first: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """List the rows of the `lengths[i]` steps from each `first[i]` on, one run after another."""
    rows = np.empty(lengths.sum(), np.int64)
    end_to_end_kernel(table.steps, first.astype(np.int64), lengths.astype(np.int64), rows)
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
    rows = np.full(shape, -1, np.int64)
    rows[0, : len(first)] = first % table.capacity
    all_lengths = np.zeros(shape[1], np.int64)
    all_lengths[: len(first)] = lengths
    return chunk_of_rows(table, rows, np.ones(shape, bool), all_lengths, pad_with_next_obs)


def chunk_of_rows(
    table: Table, rows: np.ndarray, valid: np.ndarray, lengths: np.ndarray, pad_with_next_obs: bool
) -> ChunkPlan:
    """Plan a chunk of the steps at `rows`, `[T, N]`. `chunk_kernel` explains the last two.

    `valid` becomes the plan's. Where it is False, a cell has a step's data but no reward or flag.
    """
    terminated, truncated, reset = np.zeros((3, *rows.shape), bool)
    obs_rows = np.empty(2 * rows.size, np.int64)  # the most: every `next_obs` lies apart
    slot = np.empty(rows.shape, np.int32)
    reward = np.zeros(rows.shape, np.float32)
    plan = ChunkPlan(rows, obs_rows, slot, reward, terminated, truncated, reset, valid)
    used = chunk_kernel(
        table.steps, table.obs.location, table.location, lengths, pad_with_next_obs, plan
    )
    return ChunkPlan(rows, obs_rows[:used], *plan[2:])


# The compiled half of the plans. `table.STEP` has a step's fields.
#
# Sampling from a large table mostly waits for memory. So a kernel prefetches the steps that it will
# visit, and the rows that the gather will copy, which doubles the speed.
#
# `steps` is an array of steps, or a `MappedTable`'s directory, which has two axes. A kernel is
# compiled for each, and only the first few helpers here tell them apart.


_PREFETCHED_STEPS = 8  # of each window


@helper
def at(steps: np.ndarray, row: int) -> np.record:
    """Return the step in a row."""
    if steps.ndim == 2:
        return mapped_step(steps, row)
    return steps[np.uintp(row)]  # an unsigned index needs no test for a negative one


@helper
def capacity(steps: np.ndarray) -> int:
    if steps.ndim == 2:
        return CAPACITY
    return len(steps)


@helper
def prefetch_step(steps: np.ndarray, row: int) -> None:
    """Start loading a step. The row is a guess, and may lie past the end."""
    if steps.ndim == 2:
        part = min(row >> PART_BITS, len(steps) - 1)
        prefetch_row(steps[part, 0], STEP_BYTES, row & IN_PART)
    else:
        prefetch_row(np.intp(steps.ctypes.data), steps.itemsize, row)


@helper
def obs_row(row: int, number: int) -> int:
    """Return the row of the observation that the step in `row` knows by `number`, as `beside`."""
    return (row & ~IN_PART) + number


@helper
def ahead(steps: np.ndarray, row: int, distance: int) -> int:
    """Return the row of the step that is `distance` indices after the one in `row`."""
    row += distance
    if row >= capacity(steps):
        row -= capacity(steps)
    return row


@helper
def has_next_in_episode(step: np.record) -> bool:
    # The linker has put a flag on every step that a reset follows.
    return goes_on(step, step.next > 0, False)


@helper
def prefetch_leaves(location: np.ndarray, row: int) -> None:
    for leaf in range(len(location)):
        prefetch_row(location[leaf, 0], location[leaf, 1], row)


@kernel
def windows_kernel(
    steps: np.ndarray, obs_location: np.ndarray, location: np.ndarray, first: np.ndarray,
    n: int, gamma: float, fields: tuple[np.ndarray, ...],
) -> None:  # fmt: skip
    plan = WindowPlan(*fields)
    for i in range(len(first)):  # a division is slow, and rows need none
        plan.row[i] = first[i] if first[i] < capacity(steps) else first[i] % capacity(steps)
    large = len(obs_location) > 0 or steps.ndim == 2
    if large:
        for row in plan.row:
            prefetch_step(steps, row)
        for row in plan.row:
            step = at(steps, row)
            prefetch_leaves(obs_location, step.obs)
            prefetch_leaves(location, row)
            for k in range(1, min(n, _PREFETCHED_STEPS)):  # a lane's steps tend to be evenly spaced
                prefetch_step(steps, row + k * np.int64(step.next))

    next_obs_rows = plan.obs_rows[len(first) :]
    for i in range(len(first)):
        row = plan.row[i]
        step = at(steps, row)
        plan.obs_rows[i] = obs_row(row, step.obs)
        total = np.float64(step.reward)
        weight = gamma
        size = 1
        while size < n and has_next_in_episode(step):
            row = ahead(steps, row, step.next)
            step = at(steps, row)
            total += scaled(weight, np.float64(step.reward))
            weight *= gamma
            size += 1
        next_obs_rows[i] = obs_row(row, step.next_obs)
        plan.num_steps[i] = size
        plan.reward[i] = total
        plan.discount[i] = 0.0 if step.terminated else weight
    if large:
        for row in next_obs_rows:
            prefetch_leaves(obs_location, row)


@kernel
def split_windows_kernel(
    steps: np.ndarray, held: np.ndarray, unseen: int, n: int, missing: np.ndarray,
    rows: np.ndarray, waiting: np.ndarray,
) -> tuple[int, int]:  # fmt: skip
    """Fill `rows` and `waiting` from the back, newest step first. Return where each then begins.

    `missing` is scratch space: how many steps the window at each row still waits for.
    """
    first_row = len(rows)
    first_waiting = len(waiting)
    for i in range(len(rows) - 1, -1, -1):
        index = held[i] if i < len(held) else unseen + i - len(held)
        row = index % len(steps)
        step = at(steps, row)
        lacks = 0
        if has_next_in_episode(step):
            lacks = missing[ahead(steps, row, step.next)] - 1
        elif goes_on(step, True, False):
            lacks = n - 1
        missing[row] = lacks
        if lacks > 0:
            first_waiting -= 1
            waiting[first_waiting] = index
        else:
            first_row -= 1
            rows[first_row] = row
    return first_row, first_waiting


@kernel
def reach_kernel(
    steps: np.ndarray, first: np.ndarray, limit: int, one_episode: bool, lengths: np.ndarray
) -> None:
    for i in range(len(first)):
        row = first[i] % capacity(steps)
        length = 1
        while length < limit and at(steps, row).next > 0:
            if one_episode and not has_next_in_episode(at(steps, row)):
                break
            row = ahead(steps, row, at(steps, row).next)
            length += 1
        lengths[i] = length


@kernel
def add_earlier_returns(steps: np.ndarray, gamma: float, returns: np.ndarray) -> None:
    """Turn each step's reward in `returns` into the discounted sum of its run's rewards so far.

    The steps must begin at row 0, and not have wrapped.
    """
    for row in range(len(returns)):
        if has_next_in_episode(steps[row]):
            returns[row + steps[row].next] += gamma * returns[row]


@kernel
def end_to_end_kernel(
    steps: np.ndarray, first: np.ndarray, lengths: np.ndarray, rows: np.ndarray
) -> None:
    cell = 0
    for i in range(len(first)):
        row = first[i] % capacity(steps)
        for k in range(1, lengths[i]):  # a lane's steps tend to be evenly spaced
            prefetch_step(steps, row + k * np.int64(at(steps, row).next))
        for _ in range(lengths[i]):
            rows[cell] = row
            row = ahead(steps, row, at(steps, row).next)
            cell += 1


@kernel
def chunk_kernel(
    steps: np.ndarray, obs_location: np.ndarray, location: np.ndarray, lengths: np.ndarray,
    pad_with_next_obs: bool, plan: ChunkPlan,
) -> int:  # fmt: skip
    """Fill in a plan from its rows. Return how many of `obs_rows` are in use.

    Lane `j` follows the links until it has `lengths[j]` rows. All lanes advance together, so that
    their waits for memory overlap. With `pad_with_next_obs`, an invalid cell has the `next_obs` of
    the step that it repeats, and padding has that as its `obs` too.
    """
    length, lanes = plan.row.shape
    apart = 0
    for t in range(length):
        for j in range(lanes):
            row = plan.row[t, j]
            if row >= 0 and t + 1 < min(lengths[j], length) and at(steps, row).next > 0:
                plan.row[t + 1, j] = ahead(steps, row, at(steps, row).next)
                prefetch_step(steps, plan.row[t + 1, j])
            if row >= 0 and not at(steps, row).blank:  # a real step
                step = at(steps, row)
                obs = step.obs
                if plan.valid[t, j]:
                    plan.reward[t, j] = step.reward
                    plan.terminated[t, j] = step.terminated
                    plan.truncated[t, j] = step.truncated
                    plan.reset[t, j] = step.reset
                prefetch_leaves(obs_location, obs)
                prefetch_leaves(location, row)
            else:  # padding
                row = plan.row[t - 1, j] if t else max(plan.row[0, 0], 0)
                plan.row[t, j] = row
                plan.valid[t, j] = False
                obs = at(steps, row).next_obs if pad_with_next_obs else at(steps, row).obs
            plan.obs_rows[t * lanes + j] = obs_row(row, obs)
            plan.slot[t, j] = -1
            # Is this `obs` the `next_obs` of the cell above?
            if t and (plan.valid[t - 1, j] or pad_with_next_obs):
                above = plan.row[t - 1, j]  # it may lie in another part, with numbers of its own
                if obs_row(above, at(steps, above).next_obs) != obs_row(row, obs):
                    apart = keep_apart(steps, plan, t - 1, j, apart)
    for j in range(lanes):
        apart = keep_apart(steps, plan, length - 1, j, apart)
    return length * lanes + apart


@helper
def keep_apart(steps: np.ndarray, plan: ChunkPlan, t: int, j: int, slot: int) -> int:
    """Give a cell's `next_obs` a slot of its own, and return the next slot."""
    plan.slot[t, j] = slot
    row = plan.row[t, j]
    plan.obs_rows[plan.row.size + slot] = obs_row(row, at(steps, row).next_obs)
    return slot + 1
