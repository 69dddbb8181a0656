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

import numpy as np

from envtools._data.assembly import origin_of
from envtools._data.boundary import Origin
from envtools._data.chunk import Chunk
from envtools._jit import helper, kernel
from envtools._table.table import StepTable
from envtools.returns._estimators import continues

# Where a lane stands: its latest run, whose length is 0 once it has ended, and its position.
# If steps came again, `repeated_to` is the position that the lane had reached before. They may be
# an edited copy, and a chunk that begins there does not say which version it carries on.
_TAIL_FIELDS = ("first", "last", "length", "position", "repeated_to")
TAIL = np.dtype((np.record, [(name, np.int64) for name in _TAIL_FIELDS]))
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

        Returns the `first`, `last` and `length` of the runs that have now ended, as tails. The end
        of the stream ends none: see `end_lanes`.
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
        ended = np.empty(chunk.valid.size + count, TAIL)
        table = self.table
        tails = self.tails_of(origin)
        found = link_chunk(table.steps, table.bounds, tails, cells, lanes, first_cell, ended)
        return ended[:found]

    def link_steps(self, first_env: int, count: int, follows: bool) -> None:
        """Append the table's next `count` steps, which have been written, one for each env in turn.

        Each `follows` its env's last unless a step was lost.
        """
        if first_env + count > len(self._envs):
            self._envs = _widened(self._envs, first_env + count)
        link_steps(self.table.steps, self.table.bounds, self._envs, first_env, count, follows)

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


@helper
def end_run(steps: np.ndarray, oldest: int, tail: np.record) -> None:
    """Close a lane's run. It is a whole episode if it began with a reset that is still stored."""
    if tail.first >= oldest:
        first = steps[tail.first % len(steps)]
        first.whole = first.reset
    tail.length = 0


@helper
def append(
    steps: np.ndarray, bounds: np.ndarray, row: int, tail: np.record, follows: bool, adjacent: bool
) -> int:
    """Link the table's next step, written in `row`, to its lane's latest. Move the tail on.

    `follows` says that no step was missed between the two, and `adjacent` that no invalid row lay
    there either. Returns the length of the step's run so far.
    """
    oldest = bounds[0]
    index = bounds[1]
    step = steps[np.uintp(row)]
    step.next = 0
    step.whole = False
    step.owns_next_obs = True
    joined = False  # the two are of one run
    if tail.last >= oldest:
        before = steps[row - (index - tail.last)]  # a negative row wraps round with no division
        before.owns_next_obs = before.next_obs != step.obs
        joined = goes_on(before, adjacent, step.reset)
        if joined or (follows and step.reset):  # sequences run across episodes
            before.next = index - tail.last
        if not (joined or before.terminated or before.truncated):  # a gap, or a reset cut it short
            before.truncated = True
            end_run(steps, oldest, tail)
    if not joined:
        tail.first = index
    length = tail.length + 1 if joined else 1
    tail.last = index
    tail.length = length
    if step.terminated | step.truncated:
        end_run(steps, oldest, tail)
    bounds[1] = index + 1
    return length


@kernel
def link_steps(
    steps: np.ndarray, bounds: np.ndarray, tails: np.ndarray, first: int, count: int, follows: bool
) -> None:
    for env in range(first, first + count):
        row = bounds[1] % len(steps)
        steps[row].state = -1
        steps[row].reset |= tails[env].length == 0
        append(steps, bounds, row, tails[env], follows, follows)


@kernel
def link_chunk(
    steps: np.ndarray, bounds: np.ndarray, tails: np.ndarray, cells: tuple[np.ndarray, ...],
    lanes: tuple[np.ndarray, ...], first_cell: int, ended: np.ndarray,
) -> int:  # fmt: skip
    """Append the valid cells in time order. List the runs that end, and return how many."""
    obs, next_obs, reward, terminated, truncated, reset, valid = cells  # each [T * N]
    numbers, positions, after_holes, states = lanes  # each [N]
    width = len(numbers)
    first_index = bounds[1]
    row = first_index % len(steps)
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
            step = steps[np.uintp(row)]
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
            elif position == tail.repeated_to and tail.last < first_index:  # in an earlier chunk
                follows = False
            run = tail.first, tail.last, tail.length
            was_open = tail.length > 0
            length = append(steps, bounds, row, tail, follows, follows and not after_hole)
            tail.position = position + 1
            if was_open and length == 1:  # this step cut that run short
                ended[count].first, ended[count].last, ended[count].length = run
                count += 1
            if tail.length == 0:  # this step ended its own run
                ended[count] = tail
                ended[count].length = length
                count += 1
            row = row + 1 if row + 1 < len(steps) else 0
    return count
