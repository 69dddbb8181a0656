"""The compiled half of the linker. `table.STEP` and `link.TAIL` have the fields."""

from __future__ import annotations

from typing import NamedTuple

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


class Place(NamedTuple):
    """Where the next step goes. Kernels carry it along, to spare a division for each step."""

    oldest: int
    end: int  # its index
    row: int


@helper
def place_in(steps: np.ndarray, bounds: np.ndarray) -> Place:
    return Place(bounds[0], bounds[1], bounds[1] % len(steps))


@helper
def earlier(steps: np.ndarray, place: Place, index: int) -> np.record:
    """Return a stored step. A negative row counts from the end, as the table does."""
    return steps[place.row - (place.end - index)]


@helper
def end_run(steps: np.ndarray, place: Place, tail: np.record) -> None:
    if tail.first >= place.oldest:
        first = earlier(steps, place, tail.first)
        first.whole = first.reset
    tail.length = 0


@helper
def join(
    steps: np.ndarray, place: Place, step: np.record, tail: np.record, follows: bool, adjacent: bool
) -> bool:
    """Link a step to its lane's latest one. Tell whether the two are of one run.

    `follows` says that no step was missed between them, and `adjacent` that no invalid row lay
    there either.
    """
    if tail.last < place.oldest:
        return False
    before = earlier(steps, place, tail.last)
    before.owns_next_obs = before.next_obs != step.obs
    joined = goes_on(before, adjacent, step.reset)
    if joined or (follows and step.reset):  # sequences run across episodes
        before.next = place.end - tail.last
    if not (joined or before.terminated or before.truncated):  # a gap, or an abandoned episode
        before.truncated = True
        end_run(steps, place, tail)
    return joined


@helper
def append(
    steps: np.ndarray, place: Place, step: np.record, tail: np.record, follows: bool, adjacent: bool
) -> None:
    """Link a step whose own data has been written, and move its lane's tail on."""
    step.next = 0
    step.whole = False
    step.owns_next_obs = True
    if not join(steps, place, step, tail, follows, adjacent):
        tail.first = place.end
        tail.length = 0
    tail.last = place.end
    tail.length += 1
    if step.terminated | step.truncated:
        end_run(steps, place, tail)


@helper
def append_step(
    steps: np.ndarray, bounds: np.ndarray, tails: np.ndarray, env: int, follows: bool,
    obs: int, next_obs: int, reward: float, terminated: bool, truncated: bool, reset: bool,
) -> None:  # fmt: skip
    place = place_in(steps, bounds)
    tail = tails[env]
    step = steps[place.row]
    step.obs = obs
    step.next_obs = next_obs
    step.state = -1
    step.reward = reward
    step.terminated = terminated
    step.truncated = truncated
    step.reset = reset or tail.length == 0
    append(steps, place, step, tail, follows, follows)
    bounds[1] += 1


link_step = kernel(append_step)


@kernel
def link_steps(
    steps: np.ndarray, bounds: np.ndarray, tails: np.ndarray, follows: bool, obs: np.ndarray,
    next_obs: np.ndarray, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray,
    reset: np.ndarray,
) -> None:  # fmt: skip
    for env in range(len(obs)):
        append_step(
            steps, bounds, tails, env, follows, obs[env], next_obs[env],
            reward[env], terminated[env], truncated[env], reset[env],
        )  # fmt: skip


@helper
def report(run: np.record, first: int, last: int, length: int) -> None:
    run.first = first
    run.last = last
    run.length = length


@kernel
def link_chunk(
    steps: np.ndarray, bounds: np.ndarray, tails: np.ndarray, cell_fields: tuple[np.ndarray, ...],
    lane_fields: tuple[np.ndarray, ...], first_cell: int, ended: np.ndarray,
) -> int:  # fmt: skip
    """Append the valid cells in time order. List the runs that end, and return how many."""
    cells = Cells(*cell_fields)
    lanes = Lanes(*lane_fields)
    width = len(lanes.number)
    place = place_in(steps, bounds)
    count = 0
    for t in range(len(cells.valid) // width):
        for j in range(width):
            cell = np.uintp(t * width + j)  # an unsigned index needs no test for a negative one
            after_hole = lanes.after_hole[j]
            lanes.after_hole[j] = not cells.valid[cell]
            if not cells.valid[cell]:
                continue
            position = lanes.position[j]
            lanes.position[j] = position + 1
            if t * width + j < first_cell:
                continue
            step = steps[np.uintp(place.row)]
            step.obs = cells.obs[cell]
            step.next_obs = cells.next_obs[cell]
            step.state = -1 if t else lanes.state[j]
            step.reward = cells.reward[cell]
            step.terminated = cells.terminated[cell]
            step.truncated = cells.truncated[cell]
            step.reset = cells.reset[cell]

            tail = tails[np.uintp(lanes.number[j])]
            follows = tail.position == position
            if position < tail.position:
                tail.repeated_to = tail.position
            elif position == tail.repeated_to and tail.last < bounds[1]:  # in an earlier chunk
                follows = False
            adjacent = follows and not after_hole
            first = tail.first
            last = tail.last
            length = tail.length
            append(steps, place, step, tail, follows, adjacent)
            tail.position = position + 1

            if tail.first == place.end and length > 0:  # this step cut an open run short
                report(ended[count], first, last, length)
                count += 1
            if tail.length == 0:
                length = 1 if tail.first == place.end else length + 1
                report(ended[count], tail.first, place.end, length)
                count += 1
            row = place.row + 1 if place.row + 1 < len(steps) else 0
            place = Place(place.oldest, place.end + 1, row)
    bounds[1] = place.end
    return count


@kernel
def chain(
    steps: np.ndarray, next_obs: np.ndarray, reward: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, reset: np.ndarray, valid: np.ndarray,
) -> None:  # fmt: skip
    for i in range(len(steps)):
        step = steps[i]
        step.next = 1
        step.obs = i
        step.next_obs = next_obs[i]
        step.reward = reward[i]
        step.terminated = terminated[i]
        step.truncated = truncated[i]
        step.reset = reset[i]
        step.blank = not valid[i]
