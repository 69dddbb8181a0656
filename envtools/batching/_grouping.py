"""Which episodes go into which batch. This looks only at lengths, so `compare` runs it too."""

from __future__ import annotations

import bisect
import itertools
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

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
    """Return at most `count` upper lengths that leave the least padding, by dynamic programming."""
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
            warnings.warn(
                f"ever longer episodes need another shape, of {rows} rows, beyond max_buckets="
                f"{grow}; pass boundaries that reach your longest episode",
                RuntimeWarning,
                stacklevel=4,
            )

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
        replayed = (seen.popleft() for _ in range(len(seen)))
        yield from fixed_buckets(
            itertools.chain(replayed, items), batch_size, tops, grow=max_buckets
        )


def packed(
    items: Iterable[Sized[Item]], length: int, batch_size: int
) -> Iterator[list[list[Sized[Item]]]]:
    """Yield each batch as the episodes of each of its lanes."""
    waiting: _Waiting[Item] = _Waiting()
    for size, item in items:
        if size > length:
            raise too_long(size, f"length={length}")
        waiting.add(size, item)
        if waiting.steps >= _PACK_AHEAD * length * batch_size:
            yield [waiting.fill(length) for _ in range(batch_size)]
    while waiting.steps:
        yield [waiting.fill(length) for _ in range(batch_size) if waiting.steps]


class _Waiting(dict[int, deque[tuple[int, Item]]]):
    """Waiting episodes by length, each with the number of its arrival."""

    def __init__(self) -> None:
        self.steps = 0
        self._sizes: list[int] = []
        self._arrivals = itertools.count()

    def add(self, size: int, item: Item) -> None:
        if size not in self:
            self[size] = deque()
            bisect.insort(self._sizes, size)
        self[size].append((next(self._arrivals), item))
        self.steps += size

    def fill(self, room: int) -> list[Sized[Item]]:
        """Take the oldest episode, so that none waits for ever, then the longest that still fit."""
        lane = []
        size = min(self, key=lambda size: self[size][0][0])
        while size:
            lane.append((size, self[size].popleft()[1]))
            if not self[size]:
                del self[size]
                self._sizes.remove(size)
            self.steps -= size
            room -= size
            size = self._best_fit(room)
        return lane

    def _best_fit(self, room: int) -> int:
        """The longest size that fits, preferring one that leaves no gap too small to use; or 0."""
        fitting = bisect.bisect_right(self._sizes, room)
        if not fitting:
            return 0
        if self._sizes[fitting - 1] == room:
            return room
        roomy = bisect.bisect_right(self._sizes, room - self._sizes[0])
        return self._sizes[(roomy or fitting) - 1]
