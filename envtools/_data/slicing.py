"""`chunk[rows, lanes]`: a part of a chunk that keeps its successors and its place in the stream."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from envtools._data import arrays, checks, nest
from envtools._data.arrays import as_numpy
from envtools._data.boundary import Origin
from envtools._data.sparse import Sparse

if TYPE_CHECKING:
    from envtools._data.chunk import Chunk


def fields_at(chunk: Chunk[Any], key: object) -> dict[str, Any]:
    """Return the fields of `chunk[key]`."""
    start, stop, lanes = _selection(key, *chunk.shape)
    rows = nest.view(chunk._rows(), slice(start, stop))
    state = chunk.state if start == 0 else None
    if lanes is None:
        lanes = np.arange(chunk.shape[1])
    else:
        rows = nest.take(rows, lanes, axis=1)
        if state is not None:
            state = nest.take(state, lanes)

    cells = np.arange(start, stop)[:, None] * chunk.shape[1] + lanes
    apart = chunk._successors.slot.take(cells) >= 0
    apart[-1] = True
    next_states = None
    if chunk._next_states is not None:
        kept = chunk._next_states.slot.take(cells) >= 0
        next_states = Sparse.at(kept, chunk._next_states_at(cells[kept]))
    elif chunk._recurrent:  # no state is known, but `next_value` must not go on without one
        next_states = Sparse.at(np.zeros(cells.shape, bool), ())
    return dict(
        **rows,
        **nest.take(chunk._sampled(), lanes),
        state=state,
        _successors=Sparse.at(apart, chunk._next_obs_at(cells[apart])),
        _next_states=next_states,
        _origin=_origin_of_slice(chunk, start, stop, lanes),
    )


def _origin_of_slice(chunk: Chunk[Any], start: int, stop: int, lanes: np.ndarray) -> Origin:
    origin = chunk._origin
    if len(set(lanes.tolist())) < len(lanes):  # a lane that comes twice follows nothing
        return Origin.alone(len(lanes))._replace(overlapping=origin.overlapping)
    position = origin.position[lanes]
    after_hole = None
    if start > 0:
        position += chunk._valid_so_far[start - 1, lanes]
        after_hole = ~as_numpy(chunk.valid[start - 1])[lanes]
    elif origin.after_hole is not None:
        after_hole = origin.after_hole[lanes]
    last = origin.last and stop == chunk.shape[0]
    return Origin(
        origin.stream, origin.lanes[lanes], position, last, after_hole, origin.overlapping
    )


class _Selection(NamedTuple):
    """Rows `start` to `stop`, of some lanes or, with None, of all."""

    start: int
    stop: int
    lanes: np.ndarray | None


def _selection(key: object, rows: int, num_lanes: int) -> _Selection:
    """Read the index in `chunk[key]`."""
    if not isinstance(key, tuple):
        key = (key, slice(None))
    if len(key) != 2:
        raise IndexError(f"a chunk has two axes, rows and lanes, got the index {key!r}")
    time, lane = key
    if isinstance(time, (int, np.integer)):
        time = slice(time, time + 1 or None)  # row -1 ends at None, and not at 0
    if not isinstance(time, slice) or time.step not in (None, 1):
        raise IndexError(
            f"rows must be consecutive, as in chunk[2:6], got {checks.brief(time)}; "
            "for scattered rows, index the arrays of chunk.flatten()"
        )
    start, stop, _ = time.indices(rows)
    if arrays.is_tensor(lane):
        lane = arrays.as_numpy(lane)
    lanes = None
    if not (isinstance(lane, slice) and lane == slice(None)):
        lanes = np.atleast_1d(np.arange(num_lanes)[lane])
    if stop <= start or (lanes is not None and (lanes.size == 0 or lanes.ndim != 1)):
        raise IndexError(
            f"an index must select at least one row and one lane of {(rows, num_lanes)}, "
            f"got {checks.brief(key)}"
        )
    return _Selection(start, stop, lanes)
