"""The two moves of which every strategy is made: joining columns, and picking runs of rows."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from envtools._data import checks, nest
from envtools._data.boundary import Origin
from envtools._data.chunk import Chunk, numpy_chunk
from envtools._data.nest import Nest
from envtools._data.sparse import Sparse
from envtools._lazy import LazyModule

_MASKED = ("reward", "terminated", "truncated", "reset", "valid")
_DATA = ("obs", "action", "extras")
_masked = operator.attrgetter(*_MASKED)
_compiled = LazyModule("envtools.batching._kernels")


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
        fields: dict[str, Any] = {
            name: _joined(list(map(operator.attrgetter(name), columns))) for name in _DATA
        }
        slots, kept = zip(*[column._successors for column in columns], strict=True)
        values, slot = _joined(kept), _stacked(slots, (-1, 1))
        for name, parts in zip(_MASKED, zip(*map(_masked, columns), strict=True), strict=True):
            fields[name] = _stacked(parts, slot.shape)
    except (ValueError, TypeError, LookupError) as error:
        raise _mismatch(columns) from error
    counts = np.array([len(x if type(x) is np.ndarray else nest.leaves(x)[0]) for x in kept])
    offsets = (counts.cumsum() - counts).repeat(list(map(len, slots)))
    np.add(slot, offsets[:, None], out=slot, where=slot >= 0, casting="unsafe")
    return Chunk(
        **fields,
        state=None,
        _successors=Sparse(slot, values),
        _next_states=None,
        _origin=Origin.alone(1),
    )


def _stacked(parts: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Join `[L, 1]` arrays of one dtype. For so few bytes, `np.concatenate` is mostly overhead."""
    joined = bytearray().join(map(np.ndarray.tobytes, parts))
    return np.frombuffer(joined, parts[0].dtype).reshape(shape)


def _joined(parts: Sequence[Nest]) -> Nest:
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


def pick(
    source: Chunk, starts: np.ndarray, sizes: np.ndarray, shape: tuple[int, int] | None = None
) -> Chunk:
    """Copy runs of rows out of `source`: `sizes[i]` of them, from cell `starts[i]` down its lane.

    With a `shape`, each run gets a lane, and padding repeats real data, which any model can take.
    Without one, they lie end to end in one lane.
    """
    total = int(sizes.sum())
    grid = shape or (total, 1)
    cells, successors = np.empty(grid, np.int64), np.empty(total, np.int64)
    reward, flags = np.zeros(grid, np.float32), np.zeros((4, *grid), bool)
    slot = np.empty(grid, np.int32)
    flat = [x.ravel() for x in (*_masked(source), source._successors.slot)]
    count = _compiled.lay_out(
        starts, sizes, source.shape[1], shape is None, *flat, cells, reward, flags, slot, successors
    )
    fields = nest.take_cells({name: getattr(source, name) for name in _DATA}, cells)
    fields.update(zip(_MASKED, (reward, *flags), strict=True))
    return Chunk(
        **fields,
        state=None,
        _successors=Sparse(slot, source._next_obs_at(successors[:count])),
        _next_states=None,
        _origin=Origin.alone(grid[1]),
    )
