"""How the other layers put chunks together and take them apart.

A chunk's private fields are for this package alone, so that the way in which it stores `next_obs`
is known in one place. `chunk.py` has the picture. Cells are numbered `t * N + n`.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from envtools._data import arrays, checks, nest
from envtools._data.boundary import Origin, Sparse
from envtools._data.chunk import MASKS, Chunk
from envtools._data.nest import Nest
from envtools._data.spec import Shape, check_leading_axes

_KERNEL_DTYPES = {"reward": np.dtype(np.float32), **dict.fromkeys(MASKS, np.dtype(bool))}


def assemble(
    *,
    successors: Sparse,
    origin: Origin,
    state: Nest | None = None,
    next_states: Sparse | None = None,
    **fields: Nest | None,
) -> Chunk:
    """Make a chunk of arrays that it now owns. Nothing is checked or copied.

    Args:
        successors: `next_obs` for the last row, and wherever it is not the next row's `obs`.
        origin: The chunk's place in its stream.
        state: The recurrent state on entering row 0.
        next_states: The recurrent state that followed each cell that needs a bootstrap.
        fields: Each of `ROW_FIELDS`, and for a sample `index` and `weight`.
    """
    chunk = object.__new__(Chunk)
    own = vars(chunk)  # a frozen dataclass's `__init__` takes three times as long
    obs = fields["obs"]
    own.update(fields, state=state, _paired_obs=obs, _checksum=nest.checksum(obs))
    own.update(_successors=successors, _next_states=next_states, _origin=origin)
    return chunk


def unread_chunk(source: Any) -> Chunk:
    """Make a chunk of steps that are stored elsewhere, and read when a field is first used.

    `source` has a `length`, and a `read()` that gives a `[length, 1]` chunk.
    """
    chunk = object.__new__(Chunk)
    object.__setattr__(chunk, "_unread", source)  # `vars` would make a dict for each episode
    return chunk


# What `unread_chunk` was given for a chunk, or None if the chunk has arrays of its own.
unread_source: Callable[[Chunk[Any]], Any] = operator.attrgetter("_unread")


def origin_of(chunk: Chunk[Any]) -> Origin:
    """Return a chunk's stream, and its place there."""
    return chunk._origin


def next_obs_at(chunk: Chunk[Any], cells: np.ndarray) -> Nest:
    """Copy out `next_obs` for some cells."""
    return chunk._next_obs_at(cells)


def cells_with_own_next_obs(chunk: Chunk) -> np.ndarray:
    """List the cells above the last row whose `next_obs` need not be the next row's `obs`."""
    return (chunk._successors.slot[:-1].ravel() >= 0).nonzero()[0]


def cells_unlike_next_row(chunk: Chunk) -> np.ndarray:
    """List those of `cells_with_own_next_obs` in which the two do differ.

    They may not: in Atari a lost life ends an episode, but the game goes on from the same screen.
    """
    apart = cells_with_own_next_obs(chunk)
    if not len(apart):
        return apart
    following = nest.take_cells(chunk.obs, apart + chunk.shape[1])
    return apart[nest.differs(next_obs_at(chunk, apart), following)]


class NumberedObservations(NamedTuple):
    """All the observations of some steps, each once. The `obs` of cell `i` has the number `i`."""

    obs: Nest  # [cells, ...]
    others: Nest  # [K, ...], numbered on from `cells`
    next_obs: np.ndarray  # [cells]: the number of each valid cell's successor


def numbered_observations(chunk: Chunk) -> NumberedObservations:
    """List a chunk's observations without copying them."""
    slot, others = chunk._successors
    next_obs = _next_cells(slot.size, slot.shape[1])
    apart = (slot.ravel() >= 0).nonzero()[0]
    next_obs[apart] = slot.take(apart) + slot.size
    return NumberedObservations(nest.apply(arrays.cells, chunk.obs), others, next_obs)


def count_observations(chunk: Chunk) -> int:
    """Return how many observations `numbered_observations` lists."""
    return chunk.valid.size + len(nest.leaves(chunk._successors.values)[0])


def joined_observations(columns: Sequence[Chunk]) -> tuple[Nest, np.ndarray]:
    """Do `numbered_observations` for `[L, 1]` chunks laid end to end, into one new nest.

    Returns that nest, and the number of each cell's successor.
    """
    for column in columns:
        column._check_unedited()
    slots = [column._successors.slot for column in columns]
    others = [column._successors.values for column in columns]
    with_lane_axis = nest.apply(lambda leaf: leaf[:, None], nest.concatenate_alike(others))
    joined = nest.concatenate_alike([column.obs for column in columns] + [with_lane_axis])
    if type(others[0]) is not np.ndarray:
        others = [nest.leaves(other)[0] for other in others]
    slot = arrays.join_small(slots, np.int32)
    # A column's slots count from the first of its own others, which lie after all the cells.
    first_numbers = itertools.accumulate(map(len, others[:-1]), initial=len(slot))
    own = slot + np.array(list(first_numbers), np.int32).repeat(list(map(len, slots)))
    return nest.apply(arrays.cells, joined), np.where(slot < 0, _next_cells(len(slot), 1), own)


def side_by_side(
    parts: Sequence[Chunk], fields: dict[str, Any], join: Callable[[str, list[Nest]], Nest]
) -> Chunk:
    """Make one chunk of the lanes of several, which have one length.

    Args:
        parts: The chunks.
        fields: Their `ROW_FIELDS` and `weight`, joined already.
        join: Takes a field's name and the parts' nests, and joins those along their first axis.
    """

    def join_sparse(name: str, sparses: list[Sparse]) -> Sparse:
        slots, values, count = [], [], 0
        for slot, own in sparses:
            slots.append(np.where(slot < 0, slot, slot + count))
            if used := int(slot.max()) + 1:
                values.append(nest.view(own, slice(used)))
                count += used
        return Sparse(np.hstack(slots), join(name, values) if values else sparses[0].values)

    for i, part in enumerate(parts):
        part._check_unedited()
        if (part.state is None) != (parts[0].state is None):
            raise ValueError(f"of parts[0] and parts[{i}], both or neither must have a state")
    state = None if parts[0].state is None else join("state", [part.state for part in parts])
    next_states = None
    if any(part._next_states for part in parts):
        known = [p._next_states or Sparse.at(np.zeros(p.shape, bool), ()) for p in parts]
        next_states = join_sparse("state", known)
    successors = join_sparse("next_obs", [part._successors for part in parts])
    overlapping = any(part._origin.overlapping for part in parts)
    origin = Origin.alone(successors.slot.shape[1])._replace(overlapping=overlapping)
    chunk = assemble(**fields, successors=successors, origin=origin, state=state)
    return chunk._with(_next_states=next_states, _pieces=any(map(holds_pieces, parts)))


def _next_cells(size: int, lanes: int) -> np.ndarray:
    """Give each cell the number of the one in the next row."""
    numbers = np.arange(lanes, size + lanes, dtype=np.int32)
    numbers[-lanes:] -= lanes  # padding in the last row may have no successor
    return numbers


def map_arrays(chunk: Chunk[Any], fn: Callable[[Any], object]) -> Chunk[Any]:
    """Return the chunk with `fn` applied to every array of its data, as to move it to torch.

    `fn` must keep the values, or the result counts as edited in place.
    """
    changes = nest.apply(fn, {**chunk._rows(), **chunk._sampled()})
    if chunk.state is not None:
        changes["state"] = nest.apply(fn, chunk.state)
    for name in ("_successors", "_next_states"):
        sparse = getattr(chunk, name)
        if sparse is not None:
            changes[name] = Sparse(sparse.slot, nest.apply(fn, sparse.values))
    return chunk._with(**changes)


def numpy_chunk(name: str, value: object) -> Chunk:
    """Check that an argument is a chunk, and return it with arrays in place of any tensors."""
    if not isinstance(value, Chunk):
        raise TypeError(f"{name} must be a Chunk, got {checks.brief(value)}")
    return value if type(value.reward) is np.ndarray else map_arrays(value, arrays.as_numpy)


def checked_chunk(name: str, value: object) -> Chunk:
    """Return an argument as a chunk that kernels can trust, or say which field is wrong.

    A chunk may have been through `dataclasses.replace`, or have had its extras edited. The result
    has NumPy arrays of the chunk's shape, and a contiguous reward and masks in their own dtypes.
    """
    chunk = numpy_chunk(name, value)
    shape = chunk.shape
    changes = {}
    for field, dtype in _KERNEL_DTYPES.items():
        array = getattr(chunk, field)
        is_array = type(array) is np.ndarray
        if not (is_array and array.shape == shape and array.dtype is dtype and array.flags.carray):
            label = f"the chunk's {field}"
            array = checks.cast(label, checks.numeric(label, array, shape), dtype)
            changes[field] = np.array(array, order="C")
    nests: dict[str, Shape] = {"obs": shape, "action": shape, "extras": shape}
    if chunk.state is not None:
        nests["state"] = shape[1:]
    for field, lead in nests.items():
        data = getattr(chunk, field)
        for leaf in nest.leaves(data):
            if type(leaf) is not np.ndarray or leaf.shape[: len(lead)] != lead:
                changes[field] = nest.apply(arrays.as_numpy, data)
                check_leading_axes(f"the chunk's {field}", changes[field], lead)
                break
    return chunk._with(**changes) if changes else chunk


def countable_chunk(name: str, value: object) -> Chunk:
    """Do `checked_chunk` for whatever stores or counts steps, and so must see each of them once."""
    chunk = checked_chunk(name, value)
    check_no_overlap(name, chunk)
    chunk._check_unedited()
    return chunk


def check_no_overlap(name: str, chunk: Chunk[Any]) -> None:
    """Refuse windows that repeat each other's steps."""
    if chunk._origin.overlapping:
        raise ValueError(
            f"{name} holds overlapping windows, whose steps would be counted more than once; "
            "pass the chunks or episodes from which batching.windows made them"
        )


def as_overlapping(chunk: Chunk) -> Chunk:
    """Mark a chunk whose lanes repeat each other's steps."""
    return chunk._with(_origin=chunk._origin._replace(overlapping=True))


def as_unfinished(chunk: Chunk) -> Chunk:
    """Mark an episode that was still running when its stream ended."""
    return chunk._with(_unfinished=True)


def is_unfinished(chunk: Chunk[Any]) -> bool:
    """Tell whether a chunk has been through `as_unfinished`. An unread one is not read for it."""
    return chunk._unfinished


def as_pieces(chunk: Chunk) -> Chunk:
    """Mark a chunk, which nobody else holds yet, whose lanes were cut out of episodes."""
    vars(chunk)["_pieces"] = True
    return chunk


def holds_pieces(chunk: Chunk) -> bool:
    """Tell whether a chunk is a sample of sequences, or has been through `as_pieces`."""
    return chunk._pieces or chunk.index is not None


def with_extras(chunk: Chunk[Any], extras: dict[str, Nest]) -> Chunk[Any]:
    """Return the chunk with other extras, which have been checked. They are not copied."""
    return chunk._with(extras=extras)
