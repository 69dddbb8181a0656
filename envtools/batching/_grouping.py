"""Which episodes go into which batch. This looks only at lengths, so `compare` runs it too."""

from __future__ import annotations

import bisect
import itertools
import math
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from envtools._data import checks

Item = TypeVar("Item")
Sized = tuple[int, Item]  # an episode's length, and the episode

_CANDIDATES = 1024  # of more distinct lengths than this, only evenly spaced ones can be boundaries
_PACK_AHEAD = 4  # `pack` chooses among this many batches' worth of episodes


def too_long(size: int, limit: str) -> ValueError:
    return ValueError(
        f"an episode of {size} steps is longer than {limit}, and is never clipped; raise that to "
        f"at least {size}, or use chunk_and_shuffle"
    )


def best_boundaries(lengths: Sequence[int], count: int) -> list[int]:
    """Return at most `count` upper lengths that leave the least padding, by dynamic programming.

    With `cells[j]` the fewest cells that hold all episodes up to `tops[j]`, one more bucket gives
    `cells[j] = min over i of cells[i] + added[i, j]`.
    """
    ordered = np.sort(lengths)
    tops = np.unique(ordered)
    if len(tops) > _CANDIDATES:
        tops = tops[np.linspace(0, len(tops) - 1, _CANDIDATES).astype(int)]
    below = np.searchsorted(ordered, tops, side="right").astype(float)
    # added[i, j]: the cells of a bucket that ends at tops[j], and begins after tops[i].
    added = np.where(below > below[:, None], (below - below[:, None]) * tops, np.inf)
    cells = below * tops
    choices = []
    for _ in range(min(count, len(tops)) - 1):
        totals = cells[:, None] + added
        choices.append(totals.argmin(axis=0))
        cells = totals.min(axis=0)
    chosen = [len(tops) - 1]
    for previous in reversed(choices):
        chosen.append(previous[chosen[-1]])
    return tops[chosen[::-1]].tolist()


def fixed_buckets(
    items: Iterable[Sized[Item]], batch_size: int, boundaries: Sequence[int], *, grow: int = 0
) -> Iterator[tuple[int, list[Sized[Item]]]]:
    """Yield each batch's number of rows, and its episodes.

    Without `grow`, an episode beyond the last boundary is refused. With it, such episodes wait in
    a bucket of their own, which gets a boundary when it fills; past `grow` boundaries, that warns.
    """
    tops = list(boundaries)
    waiting: list[list[Sized[Item]]] = [[] for _ in range(len(tops) + 1)]

    def add_boundary(rows: int) -> None:
        tops.append(rows)
        waiting.append([])
        if len(tops) > grow:
            need = f"longer episodes need another shape, of {rows} rows, beyond max_buckets={grow}"
            advice = "pass boundaries that reach your longest episode"
            warnings.warn(f"{need}; {advice}", RuntimeWarning, stacklevel=4)

    for sized in items:
        index = bisect.bisect_left(tops, sized[0])
        if index == len(tops) and not grow:
            raise too_long(sized[0], f"the last of boundaries, {tops[-1]}")
        batch = waiting[index]
        batch.append(sized)
        if len(batch) == batch_size:
            if index == len(tops):  # leave room for those that are longer still
                add_boundary(2 * max(size for size, _ in batch))
            waiting[index] = []
            yield tops[index], batch

    if waiting[-1]:
        add_boundary(max(size for size, _ in waiting[-1]))
    # A last batch's empty lanes cost as much as full ones, so shorter leftovers ride along in them.
    rest = sorted(itertools.chain(*waiting), key=lambda sized: -sized[0])
    for start in range(0, len(rest), batch_size):
        batch = rest[start : start + batch_size]
        yield tops[bisect.bisect_left(tops, batch[0][0])], batch


def chosen_buckets(
    items: Iterator[Sized[Item]], batch_size: int, max_buckets: int, look_ahead: int
) -> Iterator[tuple[int, list[Sized[Item]]]]:
    """Do `fixed_buckets`, with the boundaries that suit the first `look_ahead` episodes."""
    seen = deque(itertools.islice(items, look_ahead + 1))
    if seen:
        spare = len(seen) > look_ahead  # more may come, so one shape is kept for longer episodes
        sizes = [size for size, _ in seen]
        count = max_buckets - spare
        tops = best_boundaries(sizes, count) if count else [2 * max(sizes)]
        # Popping them lets go of each one as soon as it is in a batch.
        again = itertools.chain((seen.popleft() for _ in sizes), items)
        yield from fixed_buckets(again, batch_size, tops, grow=max_buckets)


def packed(
    items: Iterable[Sized[Item]], length: int, batch_size: int
) -> Iterator[list[list[Sized[Item]]]]:
    """Yield each batch as the episodes of each of its lanes."""
    # For each length, the waiting episodes, each with the number of its arrival.
    waiting: dict[int, deque[tuple[int, Item]]] = {}
    sizes: list[int] = []  # the keys of `waiting`, in rising order
    steps = 0

    def fill_lane() -> list[Sized[Item]]:
        """Take the oldest episode, so that none waits for ever, then the longest that still fit."""
        nonlocal steps
        lane = []
        room = length
        size = min(waiting, key=lambda size: waiting[size][0][0])
        while True:
            lane.append((size, waiting[size].popleft()[1]))
            if not waiting[size]:
                del waiting[size]
                sizes.remove(size)
            steps -= size
            room -= size
            fitting = bisect.bisect_right(sizes, room)
            if not fitting:
                return lane
            # Unless one fits exactly, prefer one that leaves no gap too small to use.
            roomy = bisect.bisect_right(sizes, room - sizes[0])
            size = room if room in waiting else sizes[(roomy or fitting) - 1]

    for arrival, (size, item) in enumerate(items):
        if size > length:
            raise too_long(size, f"length={length}")
        if size not in waiting:
            waiting[size] = deque()
            bisect.insort(sizes, size)
        waiting[size].append((arrival, item))
        steps += size
        if steps >= _PACK_AHEAD * length * batch_size:
            yield [fill_lane() for _ in range(batch_size)]
    while steps:
        yield [fill_lane() for _ in range(batch_size) if steps]


class Strategy(NamedTuple):
    """One row of a comparison. `useful` is the share of cells that hold a real step."""

    name: str
    useful: float
    shapes: int
    whole_episodes: bool


class Comparison(tuple[Strategy, ...]):
    """A tuple of `(name, useful, shapes, whole_episodes)` rows, which prints as a table."""

    def __repr__(self) -> str:
        width = max(len(row.name) for row in self)
        lines = [f"{'strategy':<{width}}  useful  shapes  whole episodes"]
        for name, useful, shapes, whole in self:
            lines.append(f"{name:<{width}}  {useful:6.1%}  {shapes:6}  {'yes' if whole else 'no'}")
        return "\n".join(lines)


def compare(
    lengths: Iterable[int],
    *,
    batch_size: int = 32,
    max_length: int | None = None,
    chunk_length: int = 32,
    max_buckets: int = 8,
) -> Comparison:
    """Work out each strategy's useful share and number of shapes, for episodes in this order.

    Args:
        lengths: The episodes' lengths.
        batch_size: The lanes in a batch.
        max_length: The `length` for `pad` and `pack`. By default, that of the longest episode.
        chunk_length: The `length` for `chunk_and_shuffle`.
        max_buckets: The most shapes for `bucket`.

    Returns:
        A tuple of `(name, useful, shapes, whole_episodes)` rows, which prints as a table.

    Examples:
        >>> compare([2, 2, 9, 9], batch_size=2, chunk_length=4)
        strategy           useful  shapes  whole episodes
        pad to 9            61.1%       1  yes
        pad each batch     100.0%       2  yes
        bucket             100.0%       2  yes
        pack                61.1%       1  yes
        chunk_and_shuffle   91.7%       1  no
    """
    checks.instance("lengths", lengths, Iterable, "a list of episode lengths")
    sizes = [checks.integer("each of lengths", size) for size in lengths]
    if not sizes:
        raise ValueError("lengths is empty; give the length of at least one episode")
    lanes = checks.integer("batch_size", batch_size)
    rows = checks.integer("chunk_length", chunk_length)
    max_buckets = checks.integer("max_buckets", max_buckets)
    top = max(sizes) if max_length is None else checks.integer("max_length", max_length, max(sizes))

    steps = sum(sizes)
    items = [(size, None) for size in sizes]
    batches = [sizes[start : start + lanes] for start in range(0, len(sizes), lanes)]
    buckets = chosen_buckets(iter(items), lanes, max_buckets, len(items))
    shapes = {
        f"pad to {top}": [(top, len(batch)) for batch in batches],
        "pad each batch": [(max(batch), len(batch)) for batch in batches],
        "bucket": [(size, lanes) for size, _ in buckets],
        "pack": [(top, lanes) for _ in packed(items, top, lanes)],
        "chunk_and_shuffle": [(rows, lanes)] * math.ceil(steps / (rows * lanes)),
    }
    table = []
    for name, made in shapes.items():
        useful = steps / sum(map(math.prod, made))
        table.append(Strategy(name, useful, len(set(made)), name != "chunk_and_shuffle"))
    return Comparison(table)
