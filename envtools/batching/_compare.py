"""What each strategy would make of a user's own episode lengths."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from envtools._data import checks
from envtools.batching import _grouping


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
    if not isinstance(lengths, Iterable):
        raise TypeError(f"lengths must be a list of episode lengths, got {checks.brief(lengths)}")
    sizes = [checks.integer("each of lengths", size) for size in lengths]
    if not sizes:
        raise ValueError("lengths is empty; give the length of at least one episode")
    lanes = checks.integer("batch_size", batch_size)
    rows = checks.integer("chunk_length", chunk_length)
    max_buckets = checks.integer("max_buckets", max_buckets)
    top = max(sizes)
    if max_length is not None:
        top = checks.integer("max_length", max_length, low=top)

    steps = sum(sizes)
    items = [(size, None) for size in sizes]
    batches = [sizes[start : start + lanes] for start in range(0, len(sizes), lanes)]
    buckets = _grouping.chosen_buckets(iter(items), lanes, max_buckets, len(items))
    shapes = {
        f"pad to {top}": [(top, len(batch)) for batch in batches],
        "pad each batch": [(max(batch), len(batch)) for batch in batches],
        "bucket": [(size, lanes) for size, _ in buckets],
        "pack": [(top, lanes) for _ in _grouping.packed(items, top, lanes)],
        "chunk_and_shuffle": [(rows, lanes)] * math.ceil(steps / (rows * lanes)),
    }
    table = []
    for name, made in shapes.items():
        useful = steps / sum(map(math.prod, made))
        table.append(Strategy(name, useful, len(set(made)), name != "chunk_and_shuffle"))
    return Comparison(table)
