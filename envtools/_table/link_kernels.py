"""The compiled half of the linker. `table.STEP` and `link.TAIL` have the fields."""

from __future__ import annotations

import numpy as np

from envtools._jit import helper, kernel
from envtools._table.link import Cells, Lanes
from envtools.returns._kernels import continues


@helper
def goes_on(step: np.record, adjacent: bool, next_reset: bool) -> bool:
    """Tell whether a step's episode goes on in a later step, which may be `adjacent` to it."""
    linked = continues(
        np.True_, step.terminated, step.truncated, np.bool_(adjacent), np.bool_(next_reset)
    )
    return bool(linked)


@helper
def end_run(steps: np.ndarray, oldest: int, tail: np.record) -> None:
    if tail.first >= oldest:
        first = steps[tail.first % len(steps)]
        first.whole = first.reset
    tail.length = 0


@helper
def join(
    steps: np.ndarray, oldest: int, index: int, tail: np.record, follows: bool, adjacent: bool
) -> bool:
    """Link step `index` to its lane's latest step. Tell whether the two are of one run.

    `follows` says that no step was missed between them, and `adjacent` that no invalid row lay
    there either.
    """
    if tail.last < oldest:
        return False
    step = steps[index % len(steps)]
    before = steps[tail.last % len(steps)]
    joined = goes_on(before, adjacent, step.reset)
    if joined or (follows and step.reset):  # sequences run across episodes
        before.next = index - tail.last
    if before.next_obs == step.obs:
        before.owns_next_obs = False
    if not (joined or before.terminated or before.truncated):  # a gap, or an abandoned episode
        before.truncated = True
        end_run(steps, oldest, tail)
    return joined


@helper
def append(
    steps: np.ndarray, bounds: np.ndarray, tail: np.record, follows: bool, adjacent: bool
) -> None:
    """Link and count the next step, whose own data has been written."""
    oldest = bounds[0]
    index = bounds[1]
    step = steps[index % len(steps)]
    step.next = 0
    step.whole = False
    step.owns_next_obs = True
    if not join(steps, oldest, index, tail, follows, adjacent):
        tail.first = index
        tail.length = 0
    tail.last = index
    tail.length += 1
    if step.terminated or step.truncated:
        end_run(steps, oldest, tail)
    bounds[1] = index + 1


@kernel
def link_step(
    steps: np.ndarray, bounds: np.ndarray, tails: np.ndarray, env: int, follows: bool,
    obs: int, next_obs: int, reward: float, terminated: bool, truncated: bool, reset: bool,
) -> None:  # fmt: skip
    tail = tails[env]
    step = steps[bounds[1] % len(steps)]
    step.obs = obs
    step.next_obs = next_obs
    step.state = -1
    step.reward = reward
    step.terminated = terminated
    step.truncated = truncated
    step.reset = reset or tail.length == 0
    append(steps, bounds, tail, follows, follows)


@helper
def report(run: np.record, first: int, last: int, length: int) -> None:
    run.first = first
    run.last = last
    run.length = length


@kernel
def link_chunk(
    steps: np.ndarray, bounds: np.ndarray, tails: np.ndarray, cells: Cells, lanes: Lanes,
    first_cell: int, ended: np.ndarray,
) -> int:  # fmt: skip
    """Append the valid cells in time order. List the runs that end, and return how many."""
    width = len(lanes.number)
    count = 0
    for t in range(len(cells.valid) // width):
        for j in range(width):
            cell = t * width + j
            if not cells.valid[cell]:
                continue
            position = lanes.position[j]
            lanes.position[j] += 1
            if cell < first_cell:
                continue
            index = bounds[1]
            step = steps[index % len(steps)]
            step.obs = cells.obs[cell]
            step.next_obs = cells.next_obs[cell]
            step.state = lanes.state[j] if t == 0 else -1
            step.reward = cells.reward[cell]
            step.terminated = cells.terminated[cell]
            step.truncated = cells.truncated[cell]
            step.reset = cells.reset[cell]

            tail = tails[lanes.number[j]]
            follows = tail.position == position
            after_hole = lanes.after_hole[j] if t == 0 else not cells.valid[cell - width]
            first = tail.first
            last = tail.last
            length = tail.length
            append(steps, bounds, tail, follows, follows and not after_hole)
            tail.position = position + 1

            if tail.first == index and length > 0:  # this step cut an open run short
                report(ended[count], first, last, length)
                count += 1
            if tail.length == 0:
                report(ended[count], tail.first, index, 1 if tail.first == index else length + 1)
                count += 1
    return count
