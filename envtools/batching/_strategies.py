"""`pad`, `bucket`, `pack` and `chunk_and_shuffle`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from envtools._data import assembly, checks
from envtools._data.chunk import Chunk
from envtools._table import gather, plans
from envtools._table.table import StepTable, Table
from envtools.batching import _episodes, _grouping
from envtools.batching import _episodes as _join
from envtools.batching._grouping import Sized


def pad(episodes: Iterable[Chunk[Any]], *, length: int | None = None) -> Chunk:
    """Put each episode in a lane of its own.

    Args:
        episodes: `N` chunks, each `[L, 1]`.
        length: The rows to pad to; by default, as many as the longest episode has.

    Returns:
        A `[length, N]` chunk, whose `valid` marks the real steps.

    Examples:
        >>> short = Chunk.from_episode([0, 1], [0], [1.0], terminated=True)
        >>> long = Chunk.from_episode([5, 6, 7], [0, 0], [2.0, 3.0], terminated=False)
        >>> pad([short, long]).valid
        array([[ True,  True],
               [False,  True]])
    """
    if length is not None:
        length = checks.integer("length", length)
    lengths, items = _unzipped(_with_lengths(episodes))
    if not items:
        raise ValueError("episodes is empty; pad needs at least one to know the shapes")
    longest = int(lengths.max())
    if length is not None and longest > length:
        raise _grouping.too_long(longest, f"length={length}")
    return _padded(lengths, items, (length or longest, len(items)))


def bucket(
    episodes: Iterable[Chunk[Any]],
    *,
    batch_size: int,
    boundaries: Sequence[int] | None = None,
    max_buckets: int = 8,
    buffer_size: int = 1024,
) -> Iterator[Chunk]:
    """Batch episodes of like length, one to a lane.

    Args:
        episodes: `[L, 1]` chunks.
        batch_size: The lanes in every batch.
        boundaries: Each bucket's longest length, in rising order. A longer episode is refused.
        max_buckets: Without `boundaries`, how many shapes to use. Those that waste least are
            chosen from all of a list, or from the start of a stream. For a stream, one shape is
            kept back for longer episodes; if they outgrow that too, it adds one and warns.
        buffer_size: How many episodes of a stream to look at before choosing.

    Returns:
        An iterator of `[boundary, batch_size]` chunks.
    """
    batch_size = checks.integer("batch_size", batch_size)
    max_buckets = checks.integer("max_buckets", max_buckets)
    look_ahead = checks.integer("buffer_size", buffer_size)
    if isinstance(episodes, Sequence):
        look_ahead = len(episodes)
    items = _with_lengths(episodes)
    if boundaries is not None:
        batches = _grouping.fixed_buckets(items, batch_size, _checked_boundaries(boundaries))
    else:
        batches = _grouping.chosen_buckets(items, batch_size, max_buckets, look_ahead)
    return (_padded(*_unzipped(batch), (rows, batch_size)) for rows, batch in batches)


def pack(episodes: Iterable[Chunk[Any]], *, length: int, batch_size: int) -> Iterator[Chunk]:
    """Lay whole episodes end to end in lanes. `reset` marks where each begins.

    It reorders episodes within a few batches, to fill the lanes.

    Args:
        episodes: `[L, 1]` chunks. One with more than `length` steps is refused.
        length: The rows in every batch.
        batch_size: The lanes in every batch.

    Returns:
        An iterator of `[length, batch_size]` chunks.
    """
    shape = checks.integer("length", length), checks.integer("batch_size", batch_size)
    return (_packed(lanes, shape) for lanes in _grouping.packed(_with_lengths(episodes), *shape))


def chunk_and_shuffle(
    episodes: Iterable[Chunk[Any]],
    *,
    length: int,
    batch_size: int,
    buffer_size: int = 1024,
    seed: int | None = None,
) -> Iterator[Chunk]:
    """Lay all episodes end to end, cut that into lanes of `length`, and shuffle the lanes.

    Only the last lane and the last batch have padding, but episodes do not stay whole: a lane may
    begin and end in mid-episode.

    Args:
        episodes: `[L, 1]` chunks, of any length.
        length: The rows in every batch.
        batch_size: The lanes in every batch.
        buffer_size: How many lanes to shuffle among; at least `batch_size` are.
        seed: The same seed and input give the same order.

    Returns:
        An iterator of `[length, batch_size]` chunks.
    """
    shape = checks.integer("length", length), checks.integer("batch_size", batch_size)
    lanes = max(checks.integer("buffer_size", buffer_size), shape[1])
    rng = np.random.default_rng(checks.seed(seed))
    return _shuffled(_with_lengths(episodes), shape, lanes, rng)


def _with_lengths(episodes: object) -> Iterator[Sized[Chunk]]:
    return map(_join.with_length, _join.each_chunk("episodes", episodes))


def _checked_boundaries(boundaries: ArrayLike) -> list[int]:
    tops = [checks.integer("each of boundaries", top) for top in np.ravel(boundaries).tolist()]
    if not tops or any(low >= high for low, high in itertools.pairwise(tops)):
        raise ValueError(
            f"boundaries must be rising lengths, such as [20, 300], got {boundaries!r}"
        )
    return tops


def _unzipped(items: Iterable[Sized[Chunk]]) -> tuple[np.ndarray, list[Chunk]]:
    pairs = list(items)
    lengths = np.array([length for length, _ in pairs], np.int64)
    return lengths, [episode for _, episode in pairs]


def _batch(table: Table, first: np.ndarray, lengths: np.ndarray, shape: tuple[int, int]) -> Chunk:
    """Copy out the `lengths[i]` steps from `first[i]` on as lane `i` of a padded chunk."""
    return gather.chunk(table, plans.side_by_side(table, first, lengths, shape))


def _padded(lengths: np.ndarray, episodes: list[Chunk], shape: tuple[int, int]) -> Chunk:
    table, first = _join.as_ranges(episodes, lengths)
    return _batch(table, first, lengths, shape)


def _packed(lanes: list[list[Sized[Chunk]]], shape: tuple[int, int]) -> Chunk:
    lengths, episodes = _unzipped(itertools.chain(*lanes))
    table = _join.join(episodes)
    _join.separate(table, lengths)
    filled = np.array([sum(length for length, _ in lane) for lane in lanes])
    return _batch(table, filled.cumsum() - filled, filled, shape)


def _shuffled(
    items: Iterator[Sized[Chunk]],
    shape: tuple[int, int],
    buffer_lanes: int,
    rng: np.random.Generator,
) -> Iterator[Chunk]:
    """Whenever the buffer is full, give out a random half of it, and keep the rest to mix on."""
    length, width = shape
    held: list[Chunk] = []  # what was kept back, if anything, as one chunk
    episodes: list[Chunk] = []
    sizes: list[int] = []
    steps = 0
    for size, episode in items:
        episodes.append(episode)
        sizes.append(size)
        steps += size
        if steps < buffer_lanes * length:
            continue
        table = _end_to_end(held + episodes, sizes)
        full_lanes = steps // length
        starts = rng.permutation(full_lanes) * length
        given_out = max(width, (full_lanes - buffer_lanes // 2) // width * width)
        yield from _batches(table, starts[:given_out], shape)

        kept = starts[given_out:]
        if steps % length:
            kept = np.append(kept, full_lanes * length)
        lengths = np.minimum(steps - kept, length)
        steps = int(lengths.sum())
        held = [_join.read_ranges(table, kept, lengths)] if steps else []
        episodes = []
        sizes = []
    if steps:
        starts = rng.permutation(math.ceil(steps / length)) * length
        yield from _batches(_end_to_end(held + episodes, sizes), starts, shape)


def _end_to_end(chunks: list[Chunk], sizes: list[int]) -> StepTable:
    """Join chunks, of which the last are episodes of the given sizes."""
    table = _join.join(chunks)
    _join.separate(table, np.array(sizes, np.int64))
    return table


def _batches(table: StepTable, starts: np.ndarray, shape: tuple[int, int]) -> Iterator[Chunk]:
    length, width = shape
    lengths = np.minimum(table.capacity - starts, length)
    for i in range(0, len(starts), width):
        yield _batch(table, starts[i : i + width], lengths[i : i + width], shape)


# `windows`: stretches of a fixed length, from every few steps of each episode.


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
        yield from _window_batches(waiting, slice(given_out, given_out + count - left), settings)
        waiting = [episode]
        given_out = own - left
        count = left
    if count:
        yield from _window_batches(waiting, slice(given_out, None), settings)


def _window_batches(episodes: list[Chunk], wanted: slice, settings: _Settings) -> Iterator[Chunk]:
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
