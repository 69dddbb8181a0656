"""The two moves of which every strategy is made: joining columns, and picking cells into a grid."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from envtools._data import checks, nest
from envtools._data.boundary import Origin
from envtools._data.chunk import Chunk, numpy_chunk
from envtools._data.nest import Nest
from envtools._data.sparse import Sparse

_MASKED = ("reward", "terminated", "truncated", "reset", "valid")
_DATA = ("obs", "action", "extras")


def each_chunk(name: str, chunks: Any) -> Iterator[Any]:
    """Check at once that an argument can be iterated. A lone chunk counts as a list of one."""
    if isinstance(chunks, Chunk):
        return iter([chunks])
    if not isinstance(chunks, Iterable) and not hasattr(chunks, "__getitem__"):
        raise TypeError(f"{name} must be an iterable of Chunk, got {checks.brief(chunks)}")
    return iter(chunks)


def one_lane(item: Any) -> Chunk:
    """Check that an item of `episodes` is an `[L, 1]` chunk."""
    if type(item) is not Chunk or type(item.reward) is not np.ndarray:
        item = numpy_chunk("each of episodes", item)
    if item.reward.shape[1] != 1:
        raise ValueError(
            f"each of episodes must have shape [L, 1], got {item.shape}; "
            "cut rollouts into episodes with batching.episodes(chunks)"
        )
    return item


def join(columns: Sequence[Chunk]) -> Chunk:
    """Lay `[L, 1]` chunks end to end, in new arrays. No flag is changed."""
    try:
        fields = {name: _joined([getattr(c, name) for c in columns]) for name in _DATA + _MASKED}
        kept = [column._successors.values for column in columns]
        values = _joined(kept)
    except (ValueError, TypeError, LookupError) as error:
        raise _mismatch(columns) from error
    counts = [len(x if type(x) is np.ndarray else nest.leaves(x)[0]) for x in kept]
    slots = [column._successors.slot for column in columns]
    slot = np.concatenate(slots)
    offsets = (np.cumsum(counts) - counts).repeat([len(part) for part in slots])
    np.add(slot, offsets[:, None], out=slot, where=slot >= 0, casting="unsafe")
    return Chunk(
        **fields,
        state=None,
        _successors=Sparse(slot, values),
        _next_states=None,
        _origin=Origin.alone(1),
    )


def _joined(parts: list[Nest]) -> Nest:
    first = parts[0]
    if not isinstance(first, (dict, tuple)):
        return np.concatenate(parts, casting="no")
    if len(set(map(len, parts))) > 1:
        raise ValueError("the nests differ in size")
    if isinstance(first, dict):
        return {key: _joined([part[key] for part in parts]) for key in first}
    return nest.retuple(type(first), [_joined(list(items)) for items in zip(*parts, strict=True)])


def _mismatch(columns: Sequence[Chunk]) -> ValueError:
    for column in columns:
        for name in _DATA:
            pair = getattr(columns[0], name), getattr(column, name)
            if nest.layout(pair[0], 2) != nest.layout(pair[1], 2):
                first, other = (nest.describe(field, 2) for field in pair)
                return ValueError(
                    f"all episodes must have one kind of {name}: got {first} and {other}"
                )
    return ValueError("all episodes must have the same structure, shapes and dtypes")


def separate(column: Chunk, first: np.ndarray, last: np.ndarray) -> None:
    """Make sure that nothing crosses between the episodes in these rows of a joined column.

    Whole episodes have these flags already. A fragment is made to look like one.
    """
    column.truncated[last] |= column.valid[last] & ~column.terminated[last]
    column.reset[first] = column.valid[first]


def pick(source: Chunk, cells: np.ndarray, real: np.ndarray | None = None) -> Chunk:
    """Copy the `[T, N]` grid of `cells` out of `source`. Where `real` is False, make it padding."""
    fields = nest.take_cells({name: getattr(source, name) for name in _DATA}, cells)
    for name in _MASKED:
        fields[name] = getattr(source, name).take(cells)
        if real is not None:
            fields[name] = (
                np.where(real, fields[name], 0) if name == "reward" else fields[name] & real
            )
    own = source._successors.slot.take(cells) >= 0
    own[:-1] |= cells[1:] != cells[:-1] + source.shape[1]
    own[-1] = True
    own &= fields["valid"]
    return Chunk(
        **fields,
        state=None,
        _successors=Sparse.at(own, source._next_obs_at(cells[own])),
        _next_states=None,
        _origin=Origin.alone(cells.shape[1]),
    )


def lanes_of(column: Chunk, starts: np.ndarray, sizes: np.ndarray, shape: tuple[int, int]) -> Chunk:
    """Give each lane a run of `column`'s rows. Padding repeats real data, safe for any model."""
    missing = np.zeros(shape[1] - len(sizes), np.int64)
    starts, sizes = np.concatenate([starts, missing]), np.concatenate([sizes, missing])
    rows = np.arange(shape[0])[:, None]
    cells = starts + np.minimum(rows, np.maximum(sizes - 1, 0))
    return pick(column, cells, None if sizes.min() == shape[0] else rows < sizes)
