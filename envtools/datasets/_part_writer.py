"""`PartWriter`: appends chunks to one part of a dataset, which it has to itself."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from envtools._data import assembly, nest
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools.buffers._frame_codec import Stack
from envtools.datasets import _folder
from envtools.datasets._folder import RECORD, Extent, Record, as_bytes, column_path, step_sum
from envtools.datasets._lanes import Edits, Lanes
from envtools.datasets._layout import EPISODES, STEPS, Layout, Neighbours

# Writing to a part's columns, in such a way that a failed add leaves no trace.


class Files:
    """A part's open files. They have no buffers, which a forked child could write a second time."""

    def __init__(self, part: Path, layout: Layout) -> None:
        self.empty = layout.columns
        self._row_bytes = {column: nest.row_bytes(rows) for column, rows in self.empty.items()}
        with contextlib.ExitStack() as stack:
            self._files = {
                column: stack.enter_context(open(column_path(part, column), "r+b", buffering=0))
                for column in layout.columns
            }
            self.close = stack.pop_all().close

    @property
    def in_place(self) -> bool:
        """The files are still at their paths, where another dataset might have been made since."""
        file = self._files[STEPS]
        try:
            return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
        except FileNotFoundError:
            return False

    def write(self, column: str, row: int, values: np.ndarray) -> None:
        """Write contiguous rows from `row` on."""
        file = self._files[column]
        data = as_bytes(values)
        with _naming(file.name):
            file.seek(row * self._row_bytes[column])
            while data:  # a write may stop short
                data = data[file.write(data) :]

    def trim(self, extents: dict[str, Extent]) -> None:
        """Give back the room of all rows that do not count, if that is possible."""
        for column, file in self._files.items():
            with contextlib.suppress(OSError):
                file.truncate(extents[column].rows * self._row_bytes[column])

    def sync(self) -> None:
        """Return once all that was written is on the disk."""
        for file in self._files.values():
            with _naming(file.name):
                os.fsync(file.fileno())


class Draft:
    """Rows that are written past the end of the columns, and count only once `extents` is kept."""

    def __init__(self, files: Files, extents: dict[str, Extent]) -> None:
        self._files = files
        self.extents = dict(extents)

    def rows(self, column: str) -> int:
        return self.extents[column].rows

    def append(self, column: str, values: np.ndarray) -> None:
        if len(values):
            values = np.ascontiguousarray(values, self._files.empty[column].dtype)
            self._files.write(column, self.rows(column), values)
            self.extents[column] = self.extents[column].extended(column, values)

    def edit(self, edits: Edits) -> None:
        """Rewrite open steps. A reader does not trust the file for those, so this does no harm."""
        where, old, new = edits
        if not len(where):
            return
        order = where.argsort()
        for group in np.split(order, np.flatnonzero(np.diff(where[order]) != 1) + 1):
            self._files.write(STEPS, where.item(group[0]), new.take(group))
        rows, checksum = self.extents[STEPS]
        checksum += step_sum(where, new) - step_sum(where, old)
        self.extents[STEPS] = Extent(rows, checksum % 2**64)


@contextlib.contextmanager
def _naming(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


# A reader maps a part's steps as a private copy, which Linux grants only if it would fit in memory.
MAX_STEPS = 2**27
_MAX_FRAMES = 2**30  # they are numbered in 32 bits
_LOST = "The steps since the last flush are lost"


class _Stream(NamedTuple):
    """What the next chunk of a stream may be joined to."""

    lanes: Lanes
    next_obs: Nest  # [W, ...]: that of each lane's latest step
    stacks: dict[str, dict[int, Stack]]  # by column and lane


class _Progress(NamedTuple):
    """All that has been added. It is replaced whole, so an error or Ctrl-C changes nothing."""

    extents: dict[str, Extent]
    streams: dict[int, _Stream]


class PartWriter:
    """An add writes where nothing counts yet. A flush syncs, and then replaces the part's record.

    Attributes:
        closed: It takes no more chunks.
    """

    def __init__(self, part: Path, layout: Layout) -> None:
        self._part = part
        self.layout = layout
        self._progress = _Progress(Record.read(part).extents, {})
        self._flushed = self._progress
        self._files = Files(part, layout)
        self.closed = False

    @property
    def is_full(self) -> bool:
        extents = self._progress.extents
        frames = [extents[column].rows for column in extents if column.endswith(".frames")]
        return extents[STEPS].rows >= MAX_STEPS or max(frames, default=0) >= _MAX_FRAMES

    def add(self, chunk: Chunk) -> None:
        """Append a chunk that fits the layout."""
        try:
            self._progress = self._written(chunk)
        except OSError:
            self._files.trim(self._progress.extents)  # on a full disk, a flush needs that room
            raise

    def flush(self) -> None:
        progress = self._progress
        if progress is self._flushed:
            return
        if not self._files.in_place:
            self.abandon()
            raise FileNotFoundError(f"{self._part} was removed or moved while in use. {_LOST}")
        try:
            self._files.sync()
        except OSError as error:
            self.abandon()  # the system may have dropped the data, and not say so a second time
            raise OSError(error.errno, f"{error.strerror}. {_LOST}", error.filename) from None
        lanes = [stream.lanes for stream in progress.streams.values()]
        record = Record(
            layout=self.layout.to_json(),
            extents=progress.extents,
            open_steps=[index for each in lanes for index in each.open_steps()],
            running=[run for each in lanes for run in each.running()],
        )
        _folder.write_whole(self._part / RECORD, record.to_text(self.layout))
        self._flushed = progress

    def close(self) -> None:
        """End all streams, flush, and leave the part to a later writer."""
        if self.closed:
            return
        if not self._files.in_place:
            self.flush()  # it raises if any step is lost
            self.abandon()
            return
        try:
            self._end_streams()
        finally:
            self.flush()
        self.abandon()
        if not self.is_full:
            _folder.free_part(self._part)

    def abandon(self) -> None:
        """Leave the part as its last flush did. No writer will go on in it."""
        self.closed = True
        self._files.close()

    def _written(self, chunk: Chunk) -> _Progress:
        origin = assembly.origin_of(chunk)
        cells = np.flatnonzero(chunk.valid)
        draft = Draft(self._files, self._progress.extents)
        stream = self._copy_of_stream(origin.stream, int(origin.lanes.max()) + 1)
        obs_rows, next_obs_rows = self._write_observations(draft, chunk, cells, stream)
        state_rows = self._write_states(draft, chunk)
        self._write(draft, "action", nest.take_cells(chunk.action, cells))
        self._write(draft, "extras", nest.take_cells(chunk.extras, cells))

        linked = stream.lanes.link(chunk, draft.rows(STEPS), obs_rows, next_obs_rows, state_rows)
        draft.append(STEPS, linked.steps)
        draft.append(EPISODES, linked.episodes)
        draft.edit(linked.edits)
        streams = self._progress.streams | {origin.stream: stream._replace(lanes=linked.lanes)}
        if not linked.lanes.is_open.any():
            del streams[origin.stream]
        return _Progress(draft.extents, streams)

    def _end_streams(self) -> None:
        if not self._progress.streams:
            return
        draft = Draft(self._files, self._progress.extents)
        for stream in self._progress.streams.values():
            edits, episodes = stream.lanes.closed()
            draft.edit(edits)
            draft.append(EPISODES, episodes)
        self._progress = _Progress(draft.extents, {})

    def _copy_of_stream(self, key: int, width: int) -> _Stream:
        """Return a stream with at least `width` lanes, whose observations an add may change."""
        stream = self._progress.streams.get(key)
        if stream is None:
            return _Stream(Lanes.empty(width), nest.allocate(self.layout.schema.obs, width), {})
        lanes = stream.lanes.widened(width)
        next_obs = nest.allocate(stream.next_obs, len(lanes.tails))
        nest.put(next_obs, slice(len(stream.lanes.tails)), stream.next_obs)
        return _Stream(lanes, next_obs, dict(stream.stacks))

    def _write(
        self, draft: Draft, field: str, values: Nest, neighbours: Neighbours | None = None
    ) -> None:
        encodings = self.layout.encodings[field]
        nest.apply(lambda each, leaf: each.write(draft, leaf, neighbours), encodings, values)

    def _write_states(self, draft: Draft, chunk: Chunk) -> np.ndarray | None:
        if chunk.state is None or not nest.leaves(chunk.state):
            return None
        lanes = np.flatnonzero(chunk.valid[0])
        rows = np.full(chunk.shape[1], -1, np.int64)
        rows[lanes] = draft.rows("state.0") + np.arange(len(lanes))
        self._write(draft, "state", nest.take(chunk.state, lanes))
        return rows

    def _write_observations(
        self, draft: Draft, chunk: Chunk, cells: np.ndarray, stream: _Stream
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of each cell's `obs` and `next_obs`.

        Step by step, it writes `next_obs`, and before that `obs` unless the lane has just had it.
        """
        width = chunk.shape[1]
        numbers = assembly.origin_of(chunk).lanes
        carried_on = stream.lanes.is_open[numbers] & ~nest.differs(
            nest.take(stream.next_obs, numbers), nest.view(chunk.obs, 0)
        )
        is_new = np.concatenate([~carried_on, ~chunk.valid[:-1].ravel()])
        is_new[assembly.cells_unlike_next_row(chunk) + width] = True
        is_new = is_new[cells]
        counts = 1 + is_new
        place = counts.cumsum() - 1  # of each step's `next_obs` among the new rows

        values = nest.allocate(self.layout.schema.obs, int(counts.sum()))
        nest.put(values, place, assembly.next_obs_at(chunk, cells))
        nest.put(values, place[is_new] - 1, nest.take_cells(chunk.obs, cells[is_new]))
        lanes = numbers[cells % width]
        first_row = draft.rows("obs.0")
        self._write(draft, "obs", values, Neighbours(lanes.repeat(counts), stream.stacks))

        next_obs_rows = np.full(chunk.valid.size, -1, np.int32)
        next_obs_rows[cells] = first_row + place
        obs_rows = np.concatenate([stream.lanes.next_obs[numbers], next_obs_rows])
        obs_rows[cells[is_new]] = first_row + place[is_new] - 1
        latest = next_obs_rows.reshape(chunk.shape).max(axis=0)
        stepped = latest >= 0
        nest.put(stream.next_obs, numbers[stepped], nest.take(values, latest[stepped] - first_row))
        return obs_rows, next_obs_rows
