"""`pad`, `bucket`, `pack` and `chunk_and_shuffle`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from envtools._data import checks
from envtools._data.chunk import Chunk
from envtools.batching import _layout, _plans


def pad(episodes: Iterable[Chunk], *, length: int | None = None) -> Chunk:
    """Put each episode in a lane of its own, padded to the longest of them or to `length`.

    Examples:
        >>> short = Chunk.from_episode([0, 1], [0], [1.0], terminated=True)
        >>> long = Chunk.from_episode([5, 6, 7], [0, 0], [2.0, 3.0], terminated=False)
        >>> pad([short, long]).valid
        array([[ True,  True],
               [False,  True]])
    """
    length = None if length is None else checks.integer("length", length)
    columns = list(map(_layout.one_lane, _layout.each_chunk("episodes", episodes)))
    if not columns:
        raise ValueError("episodes is empty; pad needs at least one to know the shapes")
    longest = max(len(column.reward) for column in columns)
    if length is not None and longest > length:
        raise _plans.too_long(longest, f"length={length}")
    return _padded(columns, (length or longest, len(columns)))


def bucket(
    episodes: Iterable[Chunk],
    *,
    batch_size: int,
    boundaries: Sequence[int] | None = None,
    max_buckets: int = 8,
    buffer_size: int = 1024,
) -> Iterator[Chunk]:
    """Batch episodes of like length, one to a lane, as `[boundary, batch_size]` chunks.

    Args:
        episodes: `[L, 1]` chunks.
        batch_size: The lanes in every batch.
        boundaries: Each bucket's longest length, in rising order. A longer episode is refused.
        max_buckets: Without `boundaries`, how many shapes to use. Those that waste least are
            chosen from all of a list, or from the start of a stream. For a stream, one shape is
            kept back for longer episodes; if they outgrow that too, it adds one and warns.
        buffer_size: How many episodes of a stream to look at before choosing.
    """
    batch_size = checks.integer("batch_size", batch_size)
    max_buckets = checks.integer("max_buckets", max_buckets)
    look_ahead = checks.integer("buffer_size", buffer_size)
    items = _sized(episodes)
    if boundaries is not None:
        plan = _plans.fixed_buckets(items, batch_size, _checked_boundaries(boundaries))
    else:
        look_ahead = len(episodes) if isinstance(episodes, Sequence) else look_ahead
        plan = _plans.chosen_buckets(items, batch_size, max_buckets, look_ahead)
    return (_padded(columns, (rows, batch_size)) for rows, columns in plan)


def pack(episodes: Iterable[Chunk], *, length: int, batch_size: int) -> Iterator[Chunk]:
    """Lay whole episodes end to end in the lanes of `[length, batch_size]` chunks.

    It reorders episodes within a few batches, to fill the lanes. `reset` marks where each begins.
    """
    shape = checks.integer("length", length), checks.integer("batch_size", batch_size)
    return (_packed(lanes, shape) for lanes in _plans.packed(_sized(episodes), *shape))


def chunk_and_shuffle(
    episodes: Iterable[Chunk],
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
    """
    shape = checks.integer("length", length), checks.integer("batch_size", batch_size)
    lanes = max(checks.integer("buffer_size", buffer_size), shape[1])
    return _shuffled(_sized(episodes), shape, lanes, np.random.default_rng(checks.seed(seed)))


def _sized(episodes: Any) -> Iterator[tuple[int, Chunk]]:
    columns = map(_layout.one_lane, _layout.each_chunk("episodes", episodes))
    return ((len(column.reward), column) for column in columns)


def _checked_boundaries(boundaries: Any) -> list[int]:
    tops = [checks.integer("each of boundaries", top) for top in np.ravel(boundaries).tolist()]
    if not tops or any(low >= high for low, high in itertools.pairwise(tops)):
        raise ValueError(
            f"boundaries must be rising lengths, such as [20, 300], got {boundaries!r}"
        )
    return tops


def _sizes(columns: Iterable[Chunk]) -> np.ndarray:
    return np.array([len(column.reward) for column in columns])


def _padded(columns: list[Chunk], shape: tuple[int, int]) -> Chunk:
    sizes = _sizes(columns)
    return _layout.pick(_layout.join(columns), sizes.cumsum() - sizes, sizes, shape)


def _end_to_end(columns: list[Chunk], ahead: Sequence[Chunk] = ()) -> Chunk:
    """Join episodes, after any rows `ahead` of them that have been through this before."""
    column = _layout.join([*ahead, *columns])
    if columns:
        sizes = _sizes(columns)
        ends = column.shape[0] - sizes.sum() + sizes.cumsum()
        _layout.separate(column, ends - sizes, ends - 1)
    return column


def _packed(lanes: list[list[Chunk]], shape: tuple[int, int]) -> Chunk:
    sizes = np.array([_sizes(lane).sum() for lane in lanes])
    column = _end_to_end(list(itertools.chain(*lanes)))
    return _layout.pick(column, sizes.cumsum() - sizes, sizes, shape)


def _shuffled(
    items: Iterator[tuple[int, Chunk]], shape: tuple[int, int], lanes: int, rng: np.random.Generator
) -> Iterator[Chunk]:
    """Whenever the buffer is full, give out a random half of it, and keep the rest to mix on."""
    length, width = shape
    columns: list[Chunk] = []
    held: list[Chunk] = []
    steps = 0
    for size, episode in items:
        columns.append(episode)
        steps += size
        if steps >= lanes * length:
            column, whole = _end_to_end(columns, held), steps // length
            starts = rng.permutation(whole) * length
            out = max(width, (whole - lanes // 2) // width * width)
            yield from _batches(column, starts[:out], shape)
            kept = np.append(starts[out:], whole * length)
            sizes = np.minimum(steps - kept, length)
            columns, steps = [], int(sizes.sum())
            held = [_layout.pick(column, kept, sizes)] if steps else []
    if steps:
        starts = rng.permutation(-(-steps // length)) * length
        yield from _batches(_end_to_end(columns, held), starts, shape)


def _batches(column: Chunk, starts: np.ndarray, shape: tuple[int, int]) -> Iterator[Chunk]:
    sizes = np.minimum(column.shape[0] - starts, shape[0])
    for i in range(0, len(starts), shape[1]):
        yield _layout.pick(column, starts[i : i + shape[1]], sizes[i : i + shape[1]], shape)
