"""The ways to batch episodes. Each gets its episodes into a table, and gathers lanes from that.

Episodes aa, bbbbb and c, with a lane on each line and "." for padding:

    pad, bucket    pack     chunk_and_shuffle    windows (period 2)
    aa...          aac..    bbb                  aa.
    bbbbb          bbbbb    aab                  bbb
    c....                   bc.                  bbb  and so on

The public functions check their arguments at the call, and then return a lazy iterator.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from envtools._data import assembly, checks
from envtools._data.chunk import Chunk
from envtools._table import gather, plans
from envtools._table.table import StepTable, Table
from envtools.batching import _episodes, _grouping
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
    items = list(_with_lengths(episodes))
    if not items:
        raise ValueError("episodes is empty; pad needs at least one to know the shapes")
    longest = max(size for size, _ in items)
    if length is not None and longest > length:
        raise _grouping.too_long(longest, f"length={length}")
    return _padded(items, (length or longest, len(items)))


def bucket(
    episodes: Iterable[Chunk[Any]],
    *,
    batch_size: int,
    boundaries: Sequence[int] | None = None,
    max_buckets: int = 8,
    buffer_size: int = 1024,
) -> Iterator[Chunk]:
    """Batch episodes of like length, one to a lane.

    At the end of the input, leftover episodes fill up the last batches of longer buckets.

    Args:
        episodes: `[L, 1]` chunks.
        batch_size: The lanes in every batch.
        boundaries: Each bucket's longest length, in rising order. A longer episode is refused.
        max_buckets: Without `boundaries`, how many shapes to use. Those that waste least are
            chosen from all of a list, or from the start of a stream. For a stream, one shape is
            kept back for longer episodes, and is set to twice their length. If they outgrow that
            too, it adds one and warns.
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
        tops = [checks.integer("each of boundaries", top) for top in np.ravel(boundaries).tolist()]
        rising = bool(tops) and tops == sorted(set(tops))
        checks.holds("boundaries", boundaries, rising, "rising lengths, such as [20, 300]")
        batches = _grouping.fixed_buckets(items, batch_size, tops)
    else:
        batches = _grouping.chosen_buckets(items, batch_size, max_buckets, look_ahead)
    return (_padded(batch, (rows, batch_size)) for rows, batch in batches)


def pack(episodes: Iterable[Chunk[Any]], *, length: int, batch_size: int) -> Iterator[Chunk]:
    """Lay whole episodes end to end in lanes. `reset` marks where each begins.

    It reorders episodes within about four batches, to fill the lanes. A fragment of an episode gets
    `reset` on its first row and `truncated` on its last, so nothing flows into its neighbours.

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
    begin and end in mid-episode. A fragment in the input gets its flags as in `pack`.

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
    return map(_episodes.with_length, _episodes.each_chunk("episodes", episodes))


def _padded(items: list[Sized[Chunk]], shape: tuple[int, int]) -> Chunk:
    """Give each episode a lane."""
    lengths = np.array([length for length, _ in items], np.int64)
    table, first = _episodes.as_ranges([episode for _, episode in items], lengths)
    return gather.chunk(table, plans.side_by_side(table, first, lengths, shape))


def _packed(lanes: list[list[Sized[Chunk]]], shape: tuple[int, int]) -> Chunk:
    """Give each list of episodes a lane."""
    lengths, episodes = zip(*itertools.chain(*lanes), strict=True)
    filled = np.array([sum(length for length, _ in lane) for lane in lanes])
    ends = np.cumsum(lengths)
    table = _end_to_end(episodes, ends - lengths, ends)
    return gather.chunk(table, plans.side_by_side(table, filled.cumsum() - filled, filled, shape))


def _end_to_end(chunks: Sequence[Chunk], starts: ArrayLike, ends: ArrayLike) -> StepTable:
    """Join chunks, so that nothing crosses into the rows `starts` or `ends` from the row above.

    Whole episodes have the flags for that already. A fragment is made to look like one.
    """
    table = _episodes.join(chunks)
    last = np.asarray(ends, np.int64) - 1
    table.steps["truncated"][last] |= ~table.steps["terminated"][last]
    table.steps["reset"][np.asarray(starts, np.int64)] = True
    return table


def _batches(
    table: Table, first: np.ndarray, lengths: np.ndarray, shape: tuple[int, int]
) -> Iterator[Chunk]:
    """Give out batches whose lanes hold the `lengths[i]` steps from `first[i]` on, or what fits."""
    width = shape[1]
    for i in range(0, len(first), width):
        plan = plans.side_by_side(table, first[i : i + width], lengths[i : i + width], shape)
        yield assembly.as_pieces(gather.chunk(table, plan))


def _shuffled(
    items: Iterator[Sized[Chunk]], shape: tuple[int, int], lanes: int, rng: np.random.Generator
) -> Iterator[Chunk]:
    """Whenever `lanes` lanes are waiting, give out a random half, and keep the rest to mix on."""
    length, width = shape
    waiting: list[Chunk] = []  # first what was kept, as one chunk, and then the new pieces
    starts: list[int] = []  # the rows in `waiting` at which new episodes begin
    ends: list[int] = []  # and those before which they end
    steps = 0
    most = math.ceil(lanes / 2) * length  # a longer episode comes in pieces, to bound the memory
    for size, episode in items:
        starts.append(steps)
        for piece in _episodes.pieces(episode, most, most) if size > most else [episode]:
            waiting.append(piece)
            taken = min(size, most)
            steps += taken
            size -= taken
            if not size:
                ends.append(steps)
            if steps < lanes * length:
                continue
            table = _end_to_end(waiting, starts, ends)
            full_lanes = steps // length
            first = rng.permutation(full_lanes) * length
            if steps % length:  # the unfinished lane stays last, so that the next piece fills it
                first = np.append(first, full_lanes * length)
            lengths = np.minimum(steps - first, length)
            out = max(width, (full_lanes - lanes // 2) // width * width)
            yield from _batches(table, first[:out], lengths[:out], shape)
            steps = int(lengths[out:].sum())
            waiting = [gather.one_lane(table, first[out:], lengths[out:])] if steps else []
            starts = []
            ends = []
            del table  # before the next one is built
    if steps:
        table = _end_to_end(waiting, starts, ends)
        first = rng.permutation(math.ceil(steps / length)) * length
        yield from _batches(table, first, np.minimum(steps - first, length), shape)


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
    shape = checks.integer("length", length), checks.integer("batch_size", batch_size)
    period = checks.integer("period", period)
    batches = _windows(_with_lengths(episodes), shape, period)
    return map(assembly.as_overlapping, batches) if period < shape[0] else batches


def _with_offsets(
    items: Iterable[Sized[Chunk]], shape: tuple[int, int], period: int
) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Pair each episode with the rows at which its windows begin.

    An item that has padding or several episodes in it is first cut into episodes. An episode may
    have to be copied into a table, so one that is longer than a batch comes in pieces. These
    overlap, so that each holds the whole of its own windows.
    """
    length, width = shape
    stride = math.ceil(length * width / period) * period
    span = stride - period + length
    for _, item in items:
        # A range is always one run, and looking at its flags would read it.
        one_run = assembly.unread_source(item) or (item.valid[0, 0] and item.continues[:-1].all())
        for episode in [item] if one_run else _episodes.episodes(item):
            is_long = episode.shape[0] > stride
            for piece in _episodes.pieces(episode, stride, span) if is_long else [episode]:
                yield piece, np.arange(0, min(piece.shape[0], stride), period)


def _windows(items: Iterable[Sized[Chunk]], shape: tuple[int, int], period: int) -> Iterator[Chunk]:
    """Give out whole batches as soon as there are any. An episode's windows may span several."""
    waiting: list[Chunk] = []
    offsets: list[np.ndarray] = []  # for each of those, where its remaining windows begin
    count = 0

    def first_windows(count: int) -> Iterator[Chunk]:
        sizes = np.array([episode.shape[0] for episode in waiting])
        table, first = _episodes.as_ranges(waiting, sizes)
        rows = plans.end_to_end(table, first, sizes)  # an episode's steps need not be neighbours
        owner = np.arange(len(sizes)).repeat(list(map(len, offsets)))[:count]
        offset = np.concatenate(offsets)[:count]
        starts = rows[(sizes.cumsum() - sizes)[owner] + offset]
        return _batches(table, starts, sizes[owner] - offset, shape)

    for episode, own_offsets in _with_offsets(items, shape, period):
        waiting.append(episode)
        offsets.append(own_offsets)
        count += len(offsets[-1])
        if count >= shape[1]:
            left = count % shape[1]  # these are all the newest episode's
            yield from first_windows(count - left)
            waiting = [episode]
            offsets = [offsets[-1][len(offsets[-1]) - left :]]
            count = left
    if count:
        yield from first_windows(count)
