"""The linker: which step follows which, across chunks, streams, gaps and holes.

Steps are stored in order of arrival, and each holds the distance to the next one of its lane:

    chunk    lane 0  lane 1        index   0     1     2     3     4
    t = 0      a       x           step    a     x     b     y     c
    t = 1      b       y           next    2     2     2     0     0
    t = 2      c       -                   └────────►──┴────────►──┘

When a step arrives, the linker looks at the one before it in its lane, which may be of an earlier
chunk. `─►` is a link, which sequences follow; windows also stop at a flag.

    the episode goes on                a ─► b
    it ended, and the next begins      a (terminated or truncated) ─► b (reset)
    a reset cut it short               a (made truncated) ─► b (reset)
    a gap: steps were missed           a (made truncated)    b
    a hole: an invalid row between     a (made truncated)    b, linked only if b is a reset

So a reader needs no rule of its own: an episode goes on after a step with a link and no flag.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from envtools._data.assembly import origin_of
from envtools._data.boundary import Origin
from envtools._data.chunk import Chunk
from envtools._jit import helper, kernel
from envtools._table.schema import EnvSteps, Step
from envtools._table.table import StepTable
from envtools.returns._estimators import continues

# A run is as much of an episode as arrived with no step missing.
_RUN_FIELDS = [("first", np.int64), ("last", np.int64), ("length", np.int64)]
RUN = np.dtype((np.record, _RUN_FIELDS))
# Where a lane stands: its latest run, whose length is 0 once it has ended, and its position.
# If steps came again, `repeated_to` is the position that the lane had reached before. They may be
# an edited copy, and a chunk that begins there does not say which version it carries on.
TAIL = np.dtype((np.record, [*_RUN_FIELDS, ("position", np.int64), ("repeated_to", np.int64)]))
_NO_TAIL = np.array((-1, -1, 0, -1, -1), TAIL)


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
        self._tidy_at = 16  # with so many streams, forget those that have no step left

    def link_chunk(
        self,
        chunk: Chunk,
        obs_rows: np.ndarray,
        next_obs_rows: np.ndarray,
        state_rows: np.ndarray | None = None,
        first_cell: int = 0,
    ) -> np.ndarray:
        """Append a checked chunk's valid rows from `first_cell` on, for which there must be room.

        `obs_rows` and `next_obs_rows` say where each cell's observations have been stored, and
        `state_rows` where each lane's state on entering row 0 has.

        Returns the runs that have now ended. The end of the stream ends none: see `end_lanes`.
        """
        origin = origin_of(chunk)
        count = chunk.shape[1]
        cells = (
            obs_rows, next_obs_rows, chunk.reward.ravel(), chunk.terminated.ravel(),
            chunk.truncated.ravel(), chunk.reset.ravel(), chunk.valid.ravel(),
        )  # fmt: skip
        # The kernel moves these two on, row by row, so they are copies.
        position = origin.position.astype(np.int64)
        after_hole = np.zeros(count, bool)
        if origin.after_hole is not None:
            after_hole[:] = origin.after_hole
        if state_rows is None:
            state_rows = np.full(count, -1, np.int64)
        lanes = (origin.lanes.astype(np.int64), position, after_hole, state_rows)
        ended = np.empty(chunk.valid.size + count, RUN)
        table = self.table
        tails = self.tails_of(origin)
        found = link_chunk(table.steps, table.bounds, tails, cells, lanes, first_cell, ended)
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
        self, follows: bool, obs_rows: np.ndarray, next_obs_rows: np.ndarray, steps: EnvSteps
    ) -> None:
        """Do `link_step` for each env in turn."""
        if len(obs_rows) > len(self._envs):
            self._envs = _widened(self._envs, len(obs_rows))
        table = self.table
        link_steps(
            table.steps, table.bounds, self._envs, follows, obs_rows, next_obs_rows,
            steps.reward, steps.terminated, steps.truncated, steps.reset,
        )  # fmt: skip

    def open_runs(self) -> np.ndarray:
        """Return the tails of the runs that a later chunk may carry on."""
        tails = np.concatenate([new_tails(0), *self.streams.values()])
        return tails[tails["length"] > 0]

    def end_lanes(self, origin: Origin) -> np.ndarray:
        """Forget the lanes of a stream's last chunk. Return the tails of their open runs."""
        tails = self.tails_of(origin)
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

    def live_streams(self) -> dict[int, np.ndarray]:
        """Return the streams of which the table still holds a step."""
        return {key: tails for key, tails in self.streams.items() if self._has_steps(tails)}

    def moved(self, table: StepTable, kept: np.ndarray) -> Linker:
        """Return the linker of `table`, which holds only the steps `kept` of the present one."""
        linker = Linker(table)
        linker._envs = self._envs.copy()
        linker.streams = {key: tails.copy() for key, tails in self.streams.items()}
        for tails in (linker._envs, *linker.streams.values()):
            tails["first"] = places(kept, tails["first"])
            tails["last"] = places(kept, tails["last"])
        linker.streams = linker.live_streams()
        return linker

    def _has_steps(self, tails: np.ndarray) -> bool:
        return max(tails["last"].tolist(), default=-1) >= self.table.oldest

    def tails_of(self, origin: Origin) -> np.ndarray:
        """Return the tails of a chunk's stream, which has at least that chunk's lanes."""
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


# The compiled half of the linker. `STEP` and `TAIL` have the fields.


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
def earlier(steps: np.ndarray, place: Place, index: int) -> np.record:
    """Return a stored step. A negative row counts from the end, as the table does."""
    return steps[place.row - (place.end - index)]


@helper
def end_run(steps: np.ndarray, place: Place, tail: np.record) -> None:
    """Close a lane's run. It is a whole episode if it began with a reset that is still stored."""
    if tail.first >= place.oldest:
        first = earlier(steps, place, tail.first)
        first.whole = first.reset
    tail.length = 0


@helper
def append(
    steps: np.ndarray, place: Place, step: np.record, tail: np.record, follows: bool, adjacent: bool
) -> None:
    """Link a step, whose own data has been written, to its lane's latest. Move the tail on.

    `follows` says that no step was missed between the two, and `adjacent` that no invalid row lay
    there either.
    """
    step.next = 0
    step.whole = False
    step.owns_next_obs = True
    joined = False  # the two are of one run
    if tail.last >= place.oldest:
        before = earlier(steps, place, tail.last)
        before.owns_next_obs = before.next_obs != step.obs
        joined = goes_on(before, adjacent, step.reset)
        if joined or (follows and step.reset):  # sequences run across episodes
            before.next = place.end - tail.last
        if not (joined or before.terminated or before.truncated):  # a gap, or a reset cut it short
            before.truncated = True
            end_run(steps, place, tail)
    if not joined:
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
    place = Place(bounds[0], bounds[1], bounds[1] % len(steps))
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
    steps: np.ndarray, bounds: np.ndarray, tails: np.ndarray, cells: tuple[np.ndarray, ...],
    lanes: tuple[np.ndarray, ...], first_cell: int, ended: np.ndarray,
) -> int:  # fmt: skip
    """Append the valid cells in time order. List the runs that end, and return how many."""
    obs, next_obs, reward, terminated, truncated, reset, valid = cells  # each [T * N]
    numbers, positions, after_holes, states = lanes  # each [N]
    width = len(numbers)
    place = Place(bounds[0], bounds[1], bounds[1] % len(steps))
    count = 0
    for t in range(len(valid) // width):
        for j in range(width):
            cell = np.uintp(t * width + j)  # an unsigned index needs no test for a negative one
            after_hole = after_holes[j]
            after_holes[j] = not valid[cell]
            if not valid[cell]:
                continue
            position = positions[j]
            positions[j] = position + 1
            if t * width + j < first_cell:
                continue
            step = steps[np.uintp(place.row)]
            step.obs = obs[cell]
            step.next_obs = next_obs[cell]
            step.state = -1 if t else states[j]
            step.reward = reward[cell]
            step.terminated = terminated[cell]
            step.truncated = truncated[cell]
            step.reset = reset[cell]

            tail = tails[np.uintp(numbers[j])]
            follows = tail.position == position
            if position < tail.position:  # these steps have come before: see TAIL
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
            if tail.length == 0:  # this step ended its own run
                length = 1 if tail.first == place.end else length + 1
                report(ended[count], tail.first, place.end, length)
                count += 1
            row = place.row + 1 if place.row + 1 < len(steps) else 0
            place = Place(place.oldest, place.end + 1, row)
    bounds[1] = place.end
    return count
