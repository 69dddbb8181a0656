"""Cutting a stream of chunks into episodes."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from envtools._data import checks
from envtools._data.assembly import countable_chunk, origin_of, unread_chunk
from envtools._data.chunk import Chunk
from envtools._table import plans
from envtools._table.backlog import Backlog, Size
from envtools._table.schema import Schema
from envtools._table.table import STEP, locate
from envtools.batching._join import AnyChunks, Range, each_chunk

_FEW = 0.1  # of a table's steps
_TABLE_BYTES = 8 << 20  # tables grow to about this, as a batch from one table is copied only once


def episodes(chunks: AnyChunks, *, drop_unfinished: bool = False) -> Iterator[Chunk]:
    """Cut a stream of chunks into episodes.

    Chunks of several streams may be interleaved. An episode that a gap or the end of the input
    cuts short comes out too, marked as truncated.

    Args:
        chunks: A `[T, N]` chunk, or any iterable of them, such as a `Collector`.
        drop_unfinished: Leave out the episodes that are still running when their stream ends.

    Returns:
        An iterator that gives each episode as it ends, as an unpadded `[L, 1]` chunk.

    Examples:
        >>> from envtools import Collector
        >>> from envtools.testing import ScriptedEnv
        >>> with Collector(ScriptedEnv([2, 5]), length=3, total_steps=7) as collector:
        ...     [episode.shape for episode in episodes(collector)]
        [(2, 1), (5, 1)]
    """
    drop_unfinished = checks.flag("drop_unfinished", drop_unfinished)
    return _episodes(each_chunk("chunks", chunks), drop_unfinished)


def _episodes(chunks: Iterable[object], drop_unfinished: bool) -> Iterator[Chunk]:
    cutters: list[_Cutter] = []  # streams whose data looks different have one each
    for item in chunks:
        chunk = countable_chunk("each of chunks", item)
        cutter = _cutter_for(chunk, cutters)
        yield from cutter.add(chunk)
        if origin_of(chunk).last:
            unfinished = cutter.backlog.linker.end_lanes(origin_of(chunk))
            if not drop_unfinished:
                yield from cutter.cut_short(unfinished)
    if not drop_unfinished:
        for cutter in cutters:
            yield from cutter.cut_short(cutter.backlog.linker.open_runs())


def _cutter_for(chunk: Chunk, cutters: list[_Cutter]) -> _Cutter:
    """Find or make the cutter that a chunk fits."""
    found = next((cutter for cutter in cutters if cutter.backlog.schema.fits(chunk)), None)
    for other in cutters:
        tails = other.backlog.linker.streams.get(origin_of(chunk).stream)
        if other is not found and tails is not None and tails["length"].any():
            other.backlog.schema.check(chunk, "that of the episodes which its stream left open")
    if found is None:
        found = _Cutter(Schema.of_chunk(chunk))
        cutters[:] = [cutter for cutter in cutters if len(cutter.backlog.linker.open_runs())]
        cutters.append(found)
    return found


class _Cutter:
    """Hands out episodes as ranges of a backlog's table, which are copied only when first used.

    So no step is ever released: a full table is left to its episodes.
    """

    def __init__(self, schema: Schema) -> None:
        self.backlog = Backlog(schema)
        self._handed_out: list[weakref.ref[Chunk]] = []  # from the present table

    def add(self, chunk: Chunk) -> Iterator[Chunk]:
        """Take in a chunk, and return the episodes that end in it."""
        size = Size.of(chunk)
        if not self.backlog.has_room(size):
            self._leave_table(self._room_for(size))
        ended = self.backlog.add_chunk(chunk)
        return self._hand_out(ended[ended["last"].argsort()])

    def cut_short(self, runs: np.ndarray) -> Iterator[Chunk]:
        self.backlog.linker.truncate(runs)
        return self._hand_out(runs)

    def _hand_out(self, runs: np.ndarray) -> Iterator[Chunk]:
        table = self.backlog.table
        for first, length in zip(runs["first"].tolist(), runs["length"].tolist(), strict=True):
            episode = unread_chunk(Range(table, first, length))
            self._handed_out.append(weakref.ref(episode))
            yield episode

    def _room_for(self, size: Size) -> Size:
        """Return the room to ask for. A backlog doubles it, so each table is twice the last."""
        most = _TABLE_BYTES // 2 // (self.backlog.schema.step_bytes + STEP.itemsize)
        chunks = max(1, min(self.backlog.table.capacity, most) // size.steps)
        return Size(chunks * size.steps, chunks * size.observations)

    def _leave_table(self, room: Size) -> None:
        table = self.backlog.table
        runs = self.backlog.linker.open_runs()
        open_steps = np.sort(plans.end_to_end(table, runs["first"], runs["length"]))
        self.backlog = self.backlog.keeping(open_steps, room)
        # By the time that a table's episodes are batched, it has often left the CPU's cache.
        new = self.backlog.table
        new.obs.location = locate(new.obs.data)
        new.location = locate((new.action, new.extras))
        # A user who picks out a few episodes must not pay for the whole table that they lie in.
        kept = [episode for ref in self._handed_out if (episode := ref()) is not None]
        self._handed_out = []
        if sum(episode.shape[0] for episode in kept) < len(table) * _FEW:
            for episode in kept:
                origin_of(episode)  # any use of a field reads it
