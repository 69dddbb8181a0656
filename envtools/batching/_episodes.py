"""Cutting a stream of chunks into episodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from envtools._data import boundary, checks
from envtools._data.chunk import Chunk, numpy_chunk
from envtools.batching import _layout


class _Open(NamedTuple):
    """An episode that the next chunk may carry on."""

    parts: list[Chunk]
    position: int


def episodes(chunks: Chunk | Iterable[Chunk], *, drop_unfinished: bool = False) -> Iterator[Chunk]:
    """Yield the episodes in a stream of chunks, each as an unpadded `[L, 1]` chunk, as they end.

    Chunks of several streams may be interleaved. An episode that a gap or the end of the input
    cuts short comes out too, marked as truncated.

    Args:
        chunks: Any iterable of chunks, such as a `Collector`.
        drop_unfinished: Leave out the episodes that are still running when their stream ends.
    """
    return _episodes(
        _layout.each_chunk("chunks", chunks), checks.flag("drop_unfinished", drop_unfinished)
    )


def _episodes(chunks: Iterator[Chunk], drop_unfinished: bool) -> Iterator[Chunk]:
    streams: dict[int, dict[int, _Open]] = {}
    for item in chunks:
        chunk = numpy_chunk("each of chunks", item)
        stream = chunk._origin.stream
        lanes = streams.setdefault(stream, {})
        yield from _advance(lanes, chunk)
        if chunk._origin.last:
            ended = [lanes.pop(lane) for lane in chunk._origin.lanes.tolist() if lane in lanes]
            yield from () if drop_unfinished else (_whole(parts) for parts, _ in ended)
        if not lanes:
            del streams[stream]
    if not drop_unfinished:
        yield from (_whole(parts) for lanes in streams.values() for parts, _ in lanes.values())


def _advance(lanes: dict[int, _Open], chunk: Chunk) -> Iterator[Chunk]:
    """Add a chunk to its stream's open episodes, and yield those that end."""
    origin, valid, width = chunk._origin, chunk.valid, chunk.shape[1]
    names = origin.lanes.tolist()
    expected = np.array([lanes[name].position if name in lanes else -1 for name in names])
    broken = ~origin.follows(expected, valid, chunk.reset) & valid.any(axis=0)
    for j in broken.nonzero()[0].tolist():
        if names[j] in lanes:
            yield _whole(lanes.pop(names[j]).parts)

    linked = boundary.links(valid, chunk.terminated, chunk.truncated, chunk.reset)
    column, first = boundary.starts(valid, linked).T.nonzero()
    last = (valid & ~linked).T.nonzero()[1]
    newest = len(valid) - 1 - valid[::-1].argmax(axis=0)
    flagged = (chunk.terminated | chunk.truncated)[last, column]
    still_open = (last == newest[column]) & ~flagged
    position = (origin.position + valid.sum(axis=0)).tolist()
    starts, sizes = first * width + column, last - first + 1
    for i in np.argsort(last, kind="stable").tolist():
        j = int(column[i])
        part = _layout.pick(chunk, starts[i : i + 1], sizes[i : i + 1])
        parts = lanes.pop(names[j]).parts if names[j] in lanes else []
        parts.append(part)
        if still_open[i]:
            lanes[names[j]] = _Open(parts, position[j])
        else:
            yield _whole(parts)


def _whole(parts: list[Chunk]) -> Chunk:
    episode = parts[0] if len(parts) == 1 else _layout.join(parts)
    episode.truncated[-1] |= ~episode.terminated[-1]
    return episode
