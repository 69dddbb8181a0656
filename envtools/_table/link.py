"""The linker: which step follows which, across chunks, streams, gaps and holes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from envtools._data.assembly import origin_of
from envtools._data.boundary import Origin
from envtools._data.chunk import Chunk
from envtools._jit import helper, kernel
from envtools._table.schema import Step, Steps
from envtools._table.table import STEP, StepTable
from envtools.returns._estimators import continues

# A run is as much of an episode as arrived with no step missing.
_RUN_FIELDS = [("first", np.int64), ("last", np.int64), ("length", np.int64)]
RUN = np.dtype((np.record, _RUN_FIELDS))
# Where a lane stands: its latest run, whose length is 0 once it has ended, and its position.
# If steps came again, `repeated_to` is the position that the lane had reached before. They may be
# an edited copy, and a chunk that begins there does not say which version it carries on.
TAIL = np.dtype((np.record, [*_RUN_FIELDS, ("position", np.int64), ("repeated_to", np.int64)]))
_NO_TAIL = np.array((-1, -1, 0, -1, -1), TAIL)


class Cells(NamedTuple):
    """A chunk's steps as the kernel takes them, each `[T * N]`."""

    obs: np.ndarray  # the rows at which the observations have been stored
    next_obs: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    reset: np.ndarray
    valid: np.ndarray


class Lanes(NamedTuple):
    """What the kernel needs to know of a chunk's lanes, each `[N]`."""

    number: np.ndarray  # in the stream
    position: np.ndarray  # the kernel moves this and the next on, row by row
    after_hole: np.ndarray
    state: np.ndarray  # the row at which the state on entering row 0 has been stored, or -1


class Linker:
    """Appends steps to a table, and links each to the one before it in its lane.

    The caller first stores a step's data where nothing refers to it yet. Linking is then one
    compiled call, so Ctrl-C cannot leave it half done.

    Attributes:
        streams: For each stream of chunks, a `TAIL` for each lane.
    """

    def __init__(self, table: StepTable) -> None:
        self.table = table
        self.streams: dict[int, np.ndarray] = {}
        self._envs = new_tails(1)  # for the steps that come one by one
        self._tidy_at = 16

    def link_chunk(
        self,
        chunk: Chunk,
        obs_rows: np.ndarray,
        next_obs_rows: np.ndarray,
        state_rows: np.ndarray | None = None,
        first_cell: int = 0,
    ) -> np.ndarray:
        """Append a checked chunk's valid rows from `first_cell` on, for which there must be room.

        Returns the runs that have now ended. The end of the stream ends none: see `end_lanes`.
        """
        origin = origin_of(chunk)
        count = chunk.shape[1]
        cells = Cells(
            obs=obs_rows,
            next_obs=next_obs_rows,
            reward=chunk.reward.ravel(),
            terminated=chunk.terminated.ravel(),
            truncated=chunk.truncated.ravel(),
            reset=chunk.reset.ravel(),
            valid=chunk.valid.ravel(),
        )
        lanes = Lanes(
            number=origin.lanes.astype(np.int64),
            position=origin.position.astype(np.int64),
            after_hole=np.zeros(count, bool)
            if origin.after_hole is None
            else origin.after_hole.copy(),
            state=np.full(count, -1) if state_rows is None else state_rows,
        )
        ended = np.empty(len(cells.valid) + count, RUN)
        table = self.table
        tails = self._tails_of(origin)
        found = link_chunk(  # Numba is slow to recognise named tuples
            table.steps, table.bounds, tails, tuple(cells), tuple(lanes), first_cell, ended
        )
        return ended[:found]

    def link_step(
        self, env: int, follows: bool, obs_row: int, next_obs_row: int, step: Step
    ) -> None:
        """Append one step of env number `env`. It `follows` that env's last unless one was lost."""
        if env >= len(self._envs):
            self._envs = _widened(self._envs, env + 1)
        table = self.table
        link_step(
            table.steps, table.bounds, self._envs, env, follows, obs_row, next_obs_row,
            step.reward, step.terminated, step.truncated, step.reset,
        )  # fmt: skip

    def link_steps(
        self, follows: bool, obs_rows: np.ndarray, next_obs_rows: np.ndarray, steps: Steps
    ) -> None:
        """Do `link_step` for each env in turn."""
        if len(obs_rows) > len(self._envs):
            self._envs = _widened(self._envs, len(obs_rows))
        table = self.table
        link_steps(
            table.steps, table.bounds, self._envs, follows, obs_rows, next_obs_rows,
            steps.reward, steps.terminated, steps.truncated, steps.reset,
        )  # fmt: skip

    def last_steps(self, origin: Origin) -> np.ndarray:
        """Return the index of the latest step in each of a chunk's lanes, or -1."""
        return self._tails_of(origin)["last"][origin.lanes]

    def open_runs(self) -> np.ndarray:
        """Return the tails of the runs that a later chunk may carry on."""
        tails = np.concatenate([new_tails(0), *self.streams.values()])
        return tails[tails["length"] > 0]

    def end_lanes(self, origin: Origin) -> np.ndarray:
        """Forget the lanes of a stream's last chunk. Return the tails of their open runs."""
        tails = self._tails_of(origin)
        ending = tails[origin.lanes]
        tails[origin.lanes] = _NO_TAIL
        if not self._has_steps(tails):
            del self.streams[origin.stream]
        return ending[ending["length"] > 0]

    def resume_lane(self, stream: int, lane: int, position: int, last: int) -> None:
        """Let the step at `position` of a lane carry on the run that ends in stored step `last`."""
        tails = _widened(self.streams.get(stream, new_tails(0)), lane + 1)
        tails[lane] = (last, last, 1, position, -1)
        self.streams[stream] = tails

    def truncate(self, runs: np.ndarray) -> None:
        """End open runs, as a time limit would."""
        last = runs["last"]
        stored = last[last >= self.table.oldest]
        self.table.steps["truncated"][stored % self.table.capacity] = True

    def live_streams(self) -> dict[int, np.ndarray]:
        """Return the streams of which the table still holds a step."""
        return {key: tails for key, tails in self.streams.items() if self._has_steps(tails)}

    def moved(self, table: StepTable, kept: np.ndarray) -> Linker:
        """Return the linker of `table`, which holds only the steps `kept` of the present one."""

        def renumbered(tails: np.ndarray) -> np.ndarray:
            tails = tails.copy()
            tails["first"] = places(kept, tails["first"])
            tails["last"] = places(kept, tails["last"])
            return tails

        linker = Linker(table)
        linker._envs = renumbered(self._envs)
        linker.streams = {key: renumbered(tails) for key, tails in self.streams.items()}
        linker.streams = linker.live_streams()
        return linker

    def _has_steps(self, tails: np.ndarray) -> bool:
        return max(tails["last"].tolist(), default=-1) >= self.table.oldest

    def _tails_of(self, origin: Origin) -> np.ndarray:
        tails = self.streams.get(origin.stream)
        if tails is None:
            tails = new_tails(0)
            if len(self.streams) >= self._tidy_at:  # most streams never say that they have ended
                self.streams = self.live_streams()
                self._tidy_at = 2 * len(self.streams) + 16
        width = max(origin.lanes.tolist()) + 1
        if len(tails) < width:
            tails = _widened(tails, width)
            self.streams[origin.stream] = tails
        return tails


def chained_steps(next_obs: np.ndarray, reward: np.ndarray, *masks: np.ndarray) -> np.ndarray:
    """Make steps that are each linked to the next, whatever their flags, as for batching.

    Step `i` has row `i` of the observations. `masks` are the four of a chunk, in order.
    """
    steps = np.zeros(len(next_obs), STEP)
    chain(steps, next_obs, reward, *masks)
    return steps


def new_tails(count: int) -> np.ndarray:
    """Return the tails of lanes that have had no step."""
    return _NO_TAIL.repeat(count)


def _widened(tails: np.ndarray, width: int) -> np.ndarray:
    wider = new_tails(max(width, len(tails)))
    wider[: len(tails)] = tails
    return wider


def places(kept: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return where each of `index` is in the rising array `kept`, or -1."""
    place = kept.searchsorted(index)
    found = kept.searchsorted(index, side="right") > place
    return np.where(found, place, -1)


# The compiled half of the linker. `table.STEP` and `link.TAIL` have the fields.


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
