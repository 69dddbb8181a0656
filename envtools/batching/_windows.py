"""`windows`: stretches of a fixed length, from every few steps of each episode."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from envtools._data import assembly, checks
from envtools._data.chunk import Chunk
from envtools._table import gather, plans
from envtools.batching import _episodes, _join


class _Settings(NamedTuple):
    length: int
    batch_size: int
    period: int


def windows(
    episodes: Iterable[Chunk[Any]], *, length: int, batch_size: int, period: int = 1
) -> Iterator[Chunk]:
    """Batch the stretches of `length` rows that begin at every `period`-th step of an episode.

    They come in order, one to a lane, and are padded where their episode ends. If `period` is
    less than `length` they repeat steps, so buffers and `Normalizer.update` refuse them.

    Args:
        episodes: `[L, 1]` chunks, of any length.
        length: The rows in every batch.
        batch_size: The lanes in every batch. Those that the last batch has left over are padding.
        period: The steps from one window's start to the next one's.

    Returns:
        An iterator of `[length, batch_size]` chunks.

    Examples:
        >>> episode = Chunk.from_episode(range(4), [0] * 3, [1, 2, 3], terminated=True)
        >>> next(windows([episode], length=2, batch_size=3)).reward.T
        array([[1., 2.],
               [2., 3.],
               [3., 0.]], dtype=float32)
    """
    settings = _Settings(
        length=checks.integer("length", length),
        batch_size=checks.integer("batch_size", batch_size),
        period=checks.integer("period", period),
    )
    return _windows(_runs(_join.each_chunk("episodes", episodes)), settings)


def _runs(items: Iterable[object]) -> Iterator[Chunk]:
    """Pass episodes on, and cut up an item that has padding or several episodes in it."""
    for item in items:
        _, episode = _join.with_length(item)
        if _join.is_range(episode) or _is_one_run(episode):
            yield episode
        else:
            yield from _episodes.episodes(episode)


def _is_one_run(episode: Chunk) -> bool:
    return bool(episode.valid[0, 0] and episode.continues[:-1].all())


def _windows(episodes: Iterable[Chunk], settings: _Settings) -> Iterator[Chunk]:
    waiting: list[Chunk] = []
    given_out = 0  # of the first waiting episode's windows
    count = 0  # of the windows that have not been given out
    for episode in episodes:
        waiting.append(episode)
        own = math.ceil(episode.shape[0] / settings.period)
        count += own
        if count < settings.batch_size:
            continue
        left = count % settings.batch_size  # these are all the newest episode's
        yield from _batches(waiting, slice(given_out, given_out + count - left), settings)
        waiting = [episode]
        given_out = own - left
        count = left
    if count:
        yield from _batches(waiting, slice(given_out, None), settings)


def _batches(episodes: list[Chunk], wanted: slice, settings: _Settings) -> Iterator[Chunk]:
    """Copy out some of the windows of these episodes."""
    length, width, period = settings
    sizes = np.array([episode.shape[0] for episode in episodes])
    table, first = _join.as_ranges(episodes, sizes)
    offsets = np.concatenate([np.arange(0, size, period) for size in sizes])[wanted]
    owners = np.arange(len(sizes)).repeat(-(-sizes // period))[wanted]
    rows = plans.end_to_end(table, first, sizes)
    starts = rows[(sizes.cumsum() - sizes)[owners] + offsets]
    lengths = sizes[owners] - offsets
    for i in range(0, len(starts), width):
        lanes = slice(i, i + width)
        plan = plans.side_by_side(table, starts[lanes], lengths[lanes], (length, width))
        batch = gather.chunk(table, plan)
        yield assembly.as_overlapping(batch) if period < length else batch
