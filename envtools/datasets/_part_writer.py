"""`PartWriter`: appends chunks to one part of a dataset, which it has to itself."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from envtools._data import assembly, nest
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools.buffers._frame_codec import Stack
from envtools.buffers._observations import share_rows
from envtools.datasets import _journal
from envtools.datasets._folder import FREE, Extent, Record, as_bytes, column_path, step_sum
from envtools.datasets._journal import JOURNAL
from envtools.datasets._lanes import LATEST, Edits, OpenLanes
from envtools.datasets._layout import EPISODES, STEPS, Encoding, FileLayout, Neighbours

# A reader maps a part's steps as a private copy, which Linux grants only if it would fit in memory.
MAX_STEPS = 2**27
_MAX_FRAMES = 2**30  # they are numbered in 32 bits

Extents = dict[str, Extent]  # by column


class _Stream(NamedTuple):
    """What the next chunk of a stream may be joined to."""

    lanes: OpenLanes
    next_obs: Nest  # [W, ...]: that of each lane's latest step
    stacks: dict[str, dict[int, Stack]]  # by column and lane

    def copy(self, width: int) -> _Stream:
        """Return a copy with at least `width` lanes, and observations that an add may change."""
        lanes = self.lanes.widened(width)
        next_obs = nest.allocate(self.next_obs, len(lanes.tails))
        nest.put(next_obs, slice(len(self.lanes.tails)), self.next_obs)
        return _Stream(lanes, next_obs, dict(self.stacks))


class _Progress(NamedTuple):
    """All that has been added. It is replaced whole, so an error or Ctrl-C changes nothing."""

    extents: Extents
    streams: dict[int, _Stream]


class PartWriter:
    """An add writes rows and then a line of the journal. A flush syncs, and replaces the record.

    Rows are appended with a copy of the extents, and count only once that copy is kept.

    Attributes:
        closed: It takes no more chunks.
    """

    def __init__(self, part: Path, layout: FileLayout) -> None:
        self._part = part
        self.layout = layout
        record = Record.read(part)
        self._progress = _Progress(record.extents, {})
        # The journal's bytes and last checksum. It is None while the journal may not match the
        # progress, as after Ctrl-C. Only a flush ends that.
        self._journal: Extent | None = Extent(0, record.checksum())
        self._row_bytes = {column: nest.row_bytes(rows) for column, rows in layout.columns.items()}
        self._row_bytes[JOURNAL] = 1
        with contextlib.ExitStack() as stack:
            self._files = {  # without buffers, which a kill would lose
                column: stack.enter_context(open(column_path(part, column), "r+b", buffering=0))
                for column in layout.columns
            }
            self._files[JOURNAL] = stack.enter_context(open(part / JOURNAL, "wb", buffering=0))
            self._close_files = stack.pop_all().close
        self.closed = False

    @property
    def is_full(self) -> bool:
        extents = self._progress.extents
        frames = [extents[column].rows for column in extents if column.endswith(".frames")]
        return extents[STEPS].rows >= MAX_STEPS or max(frames, default=0) >= _MAX_FRAMES

    def add(self, chunk: Chunk) -> None:
        """Append a chunk that fits the layout."""
        self._check_in_place()
        if self._journal is None:
            self.flush()
        before, journal = self._progress, self._journal
        assert journal is not None
        try:
            progress, line, checksum = self._written(chunk, journal.checksum)
            self._journal = None
            self._progress = progress  # before a reader can see the rows, so none is overwritten
            self._write(JOURNAL, journal.rows, line)
            self._journal = Extent(journal.rows + len(line), checksum)
        except OSError:
            self._progress, self._journal = before, journal
            # Give back the room of the rows that do not count: on a full disk, a flush needs it.
            for column, extent in (before.extents | {JOURNAL: journal}).items():
                with contextlib.suppress(OSError):
                    self._files[column].truncate(extent.rows * self._row_bytes[column])
            raise

    def flush(self) -> None:
        """Make all that has been added safe from a power cut."""
        if self._journal is not None and not self._journal.rows:
            return
        self._check_in_place()
        try:
            for file in self._files.values():
                os.fsync(file.fileno())
        except OSError as error:
            self.abandon()  # the system may have dropped the data, and not say so a second time
            message = f"{error.strerror}. The steps since the last flush may be lost"
            raise OSError(error.errno, message, file.name) from None
        extents, streams = self._progress
        tails = [tail for stream in streams.values() for tail in stream.lanes.open_tails()]
        record = Record.of_tails(self.layout.to_json(), extents, tails)
        self._journal = None
        record.write(self._part, self.layout)
        self._files[JOURNAL].truncate(0)
        self._journal = Extent(0, record.checksum())

    def close(self) -> None:
        """End all streams, flush, and leave the part to a later writer."""
        if self.closed:
            return
        if not self._is_in_place():
            self.flush()  # it raises if any step was not flushed
            self.abandon()
            return
        try:
            extents = dict(self._progress.extents)
            for stream in self._progress.streams.values():
                self._settle(extents, *stream.lanes.closed())
            if self._progress.streams:
                self._journal = None
                self._progress = _Progress(extents, {})
        finally:
            self.flush()
        self.abandon()
        if not self.is_full:
            (self._part / FREE).touch()  # so that many short runs do not make many files

    def abandon(self) -> None:
        """Leave the part as a kill would. No writer will go on in it."""
        self.closed = True
        self._close_files()

    def _check_in_place(self) -> None:
        if not self._is_in_place():
            self.abandon()
            raise FileNotFoundError(f"{self._part} was removed or moved while in use")

    def _is_in_place(self) -> bool:
        """Tell whether the files are still at their paths. Another dataset may be there by now."""
        file = self._files[STEPS]
        try:
            return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
        except FileNotFoundError:
            return False

    def _written(self, chunk: Chunk, checksum: int) -> tuple[_Progress, bytes, int]:
        """Write a chunk's rows. Return the progress and `_journal.line` that make them count."""
        origin = assembly.origin_of(chunk)
        cells = np.flatnonzero(chunk.valid)
        extents = dict(self._progress.extents)
        stream = self._progress.streams.get(origin.stream)
        stream = stream or _Stream(OpenLanes(), self.layout.schema.obs, {})
        stream = stream.copy(int(origin.lanes.max()) + 1)
        obs_rows, next_obs_rows = self._append_observations(extents, chunk, cells, stream)
        self._append_field(extents, "action", nest.take_cells(chunk.action, cells))
        self._append_field(extents, "extras", nest.take_cells(chunk.extras, cells))
        state_rows = None
        if chunk.state is not None and nest.leaves(chunk.state):
            lanes = np.flatnonzero(chunk.valid[0])
            state_rows = np.full(chunk.shape[1], -1, np.int64)
            state_rows[lanes] = extents["state.0"].rows + np.arange(len(lanes), dtype=np.int64)
            self._append_field(extents, "state", nest.take(chunk.state, lanes))

        linked = stream.lanes.link(chunk, extents[STEPS].rows, obs_rows, next_obs_rows, state_rows)
        self._append(extents, STEPS, linked.steps)
        self._settle(extents, linked.edits, linked.episodes)
        streams = self._progress.streams | {origin.stream: stream._replace(lanes=linked.lanes)}
        if not linked.lanes.is_open.any():
            del streams[origin.stream]
        settled = stream.lanes.where[LATEST, stream.lanes.is_open].tolist()
        tails = linked.lanes.open_tails()
        return _Progress(extents, streams), *_journal.line(checksum, extents, settled, tails)

    def _append_observations(
        self, extents: Extents, chunk: Chunk, cells: np.ndarray, stream: _Stream
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows at which each cell's `obs` and `next_obs` have been appended."""
        first_row = extents["obs.0"].rows
        lanes = assembly.origin_of(chunk).lanes
        changed = nest.differs(nest.take(stream.next_obs, lanes), nest.view(chunk.obs, 0))
        stored = stream.lanes.steps["next_obs"][LATEST, lanes]
        carried = np.where(stream.lanes.is_open[lanes] & ~changed, stored, -1)
        apart = assembly.cells_unlike_next_row(chunk)
        claimed = first_row + np.arange(len(cells), dtype=np.int64)
        obs_rows, next_obs_rows, unshared = share_rows(chunk, cells, claimed, carried, apart)
        obs_rows[unshared] = first_row + len(cells) + np.arange(len(unshared), dtype=np.int64)

        values = nest.allocate(self.layout.schema.obs, len(cells) + len(unshared))
        nest.put(values, slice(len(cells)), assembly.next_obs_at(chunk, cells))
        nest.put(values, slice(len(cells), None), nest.take_cells(chunk.obs, unshared))
        cell = np.concatenate([cells, unshared])  # of each of the values
        order = np.concatenate([cells + 0.5, unshared]).argsort()  # `next_obs` comes after `obs`
        near = Neighbours(order, lanes[cell % len(lanes)], stream.stacks)
        self._append_field(extents, "obs", values, near)

        latest = np.where(chunk.valid, next_obs_rows.reshape(chunk.shape), -1).max(axis=0)
        stepped = latest >= 0
        nest.put(stream.next_obs, lanes[stepped], nest.take(values, latest[stepped] - first_row))
        return obs_rows, next_obs_rows

    def _append_field(
        self, extents: Extents, field: str, values: Nest, near: Neighbours | None = None
    ) -> None:
        def append(encoding: Encoding, leaf: np.ndarray) -> None:
            new_rows = encoding.encode(leaf, lambda column: extents[column].rows, near)
            for column, rows in new_rows.items():
                self._append(extents, column, rows)

        nest.apply(append, self.layout.encodings[field], values)

    def _append(self, extents: Extents, column: str, values: np.ndarray) -> None:
        if len(values):
            values = np.ascontiguousarray(values, self.layout.columns[column].dtype)
            self._write(column, extents[column].rows, as_bytes(values))
            extents[column] = extents[column].extended(column, values)

    def _settle(self, extents: Extents, edits: Edits, episodes: np.ndarray) -> None:
        """List finished episodes, and rewrite open steps, for which no reader trusts the file."""
        self._append(extents, EPISODES, episodes)
        where, old, new = edits
        if not len(where):
            return
        order = where.argsort()
        for adjacent in np.split(order, np.flatnonzero(np.diff(where[order]) != 1) + 1):
            self._write(STEPS, where.item(adjacent[0]), as_bytes(new.take(adjacent)))
        rows, checksum = extents[STEPS]
        checksum += step_sum(where, new) - step_sum(where, old)
        extents[STEPS] = Extent(rows, checksum % 2**64)

    def _write(self, column: str, row: int, data: bytes | memoryview) -> None:
        """Write the bytes of rows from `row` on."""
        file = self._files[column]
        try:
            file.seek(row * self._row_bytes[column])
            while data:  # a write may stop short
                data = data[file.write(data) :]
        except OSError as error:
            error.filename = file.name
            raise
