"""Cutting a stream of chunks into episodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from envtools._data import checks
from envtools._data.assembly import checked_chunk, origin_of, unread_chunk
from envtools._data.chunk import Chunk
from envtools._table import plans
from envtools._table.backlog import Backlog, Size
from envtools._table.schema import Schema
from envtools.batching._join import AnyChunks, Range, each_chunk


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
    # Episodes are ranges of a backlog's table, so no step is ever released: a full one is left to
    # its episodes. Streams whose data looks different have a backlog each.
    backlogs: list[Backlog] = []
    for item in chunks:
        chunk = checked_chunk("each of chunks", item)
        backlog = _backlog_for(chunk, backlogs)
        ended = backlog.add_chunk(chunk)
        yield from _as_chunks(backlog, ended[ended["last"].argsort()])
        if origin_of(chunk).last:
            unfinished = backlog.linker.end_lanes(origin_of(chunk))
            if not drop_unfinished:
                backlog.linker.truncate(unfinished)
                yield from _as_chunks(backlog, unfinished)
    if not drop_unfinished:
        for backlog in backlogs:
            unfinished = backlog.linker.open_runs()
            backlog.linker.truncate(unfinished)
            yield from _as_chunks(backlog, unfinished)


def _backlog_for(chunk: Chunk, backlogs: list[Backlog]) -> Backlog:
    """Find or make the backlog that a chunk fits, with room for it."""
    place = next((i for i, known in enumerate(backlogs) if known.schema.fits(chunk)), None)
    for i, other in enumerate(backlogs):
        tails = other.linker.streams.get(origin_of(chunk).stream)
        if i != place and tails is not None and tails["length"].any():
            other.schema.check(chunk, "that of the episodes which its stream left open")
    if place is None:
        backlogs[:] = [known for known in backlogs if len(known.linker.open_runs())]
        place = len(backlogs)
        backlogs.append(Backlog(Schema.of_chunk(chunk)))

    backlog = backlogs[place]
    size = Size.of(chunk)
    if not backlog.has_room(size):
        runs = backlog.linker.open_runs()
        kept = np.sort(plans.end_to_end(backlog.table, runs["first"], runs["length"]))
        backlogs[place] = backlog.keeping(kept, size)
    return backlogs[place]


def _as_chunks(backlog: Backlog, runs: np.ndarray) -> Iterator[Chunk]:
    for first, length in zip(runs["first"].tolist(), runs["length"].tolist(), strict=True):
        yield unread_chunk(Range(backlog.table, first, length))
