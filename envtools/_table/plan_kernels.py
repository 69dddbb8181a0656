"""The compiled half of the plans. `table.STEP` has a step's fields.

Sampling from a large table mostly waits for memory. So a kernel prefetches the steps that it will
visit, and the rows that the gather will copy, which doubles the speed.
"""

from __future__ import annotations

import numpy as np

from envtools._jit import helper, kernel, prefetch_row
from envtools._table.link_kernels import goes_on
from envtools._table.plans import ChunkPlan, WindowPlan
from envtools.returns._kernels import scaled

_PREFETCHED_STEPS = 8  # of each window


@helper
def ahead(steps: np.ndarray, row: int, distance: int) -> int:
    """Return the row of the step that is `distance` indices after the one in `row`."""
    row += distance
    if row >= len(steps):
        row -= len(steps)
    return row


@helper
def has_next_in_episode(step: np.record) -> bool:
    # The linker has put a flag on every step that a reset follows.
    return goes_on(step, step.next > 0, False)


@helper
def prefetch_step(steps: np.ndarray, row: int) -> None:
    prefetch_row(np.intp(steps.ctypes.data), steps.itemsize, row)


@helper
def prefetch_leaves(location: np.ndarray, row: int) -> None:
    for leaf in range(len(location)):
        prefetch_row(location[leaf, 0], location[leaf, 1], row)


@kernel
def windows(
    steps: np.ndarray, obs_location: np.ndarray, location: np.ndarray, first: np.ndarray,
    n: int, gamma: float, plan: WindowPlan,
) -> None:  # fmt: skip
    count = len(first)
    for i in range(count):
        plan.row[i] = first[i] % len(steps)
        prefetch_step(steps, plan.row[i])
    if len(obs_location):
        for row in plan.row:
            step = steps[row]
            prefetch_leaves(obs_location, step.obs)
            prefetch_leaves(location, row)
            for k in range(1, min(n, _PREFETCHED_STEPS)):  # a lane's steps tend to be evenly spaced
                prefetch_step(steps, row + k * np.int64(step.next))

    for i in range(count):
        row = plan.row[i]
        step = steps[row]
        plan.obs_rows[i] = step.obs
        total = np.float64(step.reward)
        weight = gamma
        size = 1
        while size < n and has_next_in_episode(step):
            row = ahead(steps, row, step.next)
            step = steps[row]
            total += scaled(weight, np.float64(step.reward))
            weight *= gamma
            size += 1
        plan.obs_rows[count + i] = step.next_obs
        plan.num_steps[i] = size
        plan.reward[i] = total
        plan.discount[i] = 0.0 if step.terminated else weight
        prefetch_leaves(obs_location, step.next_obs)


@kernel
def complete(
    steps: np.ndarray, first: np.ndarray, n: int, missing: np.ndarray, result: np.ndarray
) -> None:
    """`missing` is scratch space: how many steps the window at each row still waits for."""
    for i in range(len(first) - 1, -1, -1):
        row = first[i] % len(steps)
        step = steps[row]
        if has_next_in_episode(step):
            missing[row] = missing[ahead(steps, row, step.next)] - 1
        elif goes_on(step, True, False):
            missing[row] = n - 1
        else:
            missing[row] = 0
        result[i] = missing[row] <= 0


@kernel
def reach(
    steps: np.ndarray, first: np.ndarray, limit: int, one_episode: bool, lengths: np.ndarray
) -> None:
    for i in range(len(first)):
        row = first[i] % len(steps)
        length = 1
        while length < limit and steps[row].next > 0:
            if one_episode and not has_next_in_episode(steps[row]):
                break
            row = ahead(steps, row, steps[row].next)
            length += 1
        lengths[i] = length


@kernel
def walk(
    steps: np.ndarray, obs_location: np.ndarray, location: np.ndarray,
    here: np.ndarray, left: np.ndarray, cell: np.ndarray, stride: int, rows: np.ndarray,
) -> None:  # fmt: skip
    """Write the rows of up to `left[i]` steps from `here[i]` on to `rows[cell[i]::stride]`.

    All runs advance together, so that their waits for memory overlap. Those that go on are moved
    to the front of `here`, `left` and `cell`.
    """
    for i in range(len(rows)):
        rows[i] = -1
    running = len(here)
    for i in range(running):
        here[i] %= len(steps)
    while running:
        going_on = 0
        for i in range(running):
            row = here[i]
            rows[cell[i]] = row
            prefetch_leaves(obs_location, steps[row].obs)
            prefetch_leaves(location, row)
            if left[i] > 1 and steps[row].next > 0 and cell[i] + stride < len(rows):
                here[going_on] = ahead(steps, row, steps[row].next)
                left[going_on] = left[i] - 1
                cell[going_on] = cell[i] + stride
                prefetch_step(steps, here[going_on])
                going_on += 1
        running = going_on


@kernel
def chunk(steps: np.ndarray, pad_with_next_obs: bool, plan: ChunkPlan) -> int:
    """Fill in a plan from its rows. Return how many of `obs_rows` are in use."""
    length, lanes = plan.row.shape
    cells = length * lanes
    apart = 0
    for t in range(length):
        for j in range(lanes):
            row = plan.row[t, j]
            if row >= 0 and not steps[row].blank:
                step = steps[row]
                obs = step.obs
                plan.reward[t, j] = step.reward
                plan.terminated[t, j] = step.terminated
                plan.truncated[t, j] = step.truncated
                plan.reset[t, j] = step.reset
                plan.valid[t, j] = True
            else:
                row = plan.row[t - 1, j] if t else max(plan.row[0, 0], 0)
                plan.row[t, j] = row
                obs = steps[row].next_obs if pad_with_next_obs else steps[row].obs
            plan.obs_rows[t * lanes + j] = obs
            plan.slot[t, j] = -1
            if t and plan.valid[t - 1, j] and steps[plan.row[t - 1, j]].next_obs != obs:
                apart = keep_apart(steps, plan, t - 1, j, apart)
    for j in range(lanes):
        apart = keep_apart(steps, plan, length - 1, j, apart)
    return cells + apart


@helper
def keep_apart(steps: np.ndarray, plan: ChunkPlan, t: int, j: int, slot: int) -> int:
    """Give a cell's `next_obs` a slot of its own, and return the next slot."""
    plan.slot[t, j] = slot
    plan.obs_rows[plan.row.size + slot] = steps[plan.row[t, j]].next_obs
    return slot + 1
