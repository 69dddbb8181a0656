"""`concatenate`: one batch from several sources."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from envtools._data import assembly, checks, nest
from envtools._data.chunk import ROW_FIELDS, Chunk
from envtools._data.nest import Nest
from envtools._data.transitions import Transitions

Batch = TypeVar("Batch", bound=Chunk[Any] | Transitions[Any])

_WINDOW_FIELDS = ("obs", "action", "reward", "discount", "next_obs", "num_steps", "extras")


def concatenate(parts: Iterable[Batch]) -> Batch:
    """Join `Transitions` along the batch, or chunks along their lanes.

    Args:
        parts: All `Transitions`, or all chunks of one length, of NumPy arrays. Their data must
            have the same structure and item shapes. Floats are cast to the first part's dtype, and
            so are integers that fit it.

    Returns:
        A copy, with the extras that all parts have. A part without `weight` gets ones, unless
        it was read from a prioritized buffer, which is refused. There is no `index`, as each
        part's belongs to its own store. A chunk is a stream of its own.

    Examples:
        >>> chunk = Chunk.from_episode([0, 1, 2], [0, 0], [1, 4], terminated=True)
        >>> concatenate([chunk, chunk.map_obs(np.negative)]).next_obs
        array([[ 1, -1],
               [ 2, -2]])
    """
    checks.instance("parts", parts, Iterable, "a list of Transitions or of chunks")
    parts = list(parts)
    checks.holds("parts", parts, parts, "a list of at least one batch")
    kind = Chunk if isinstance(parts[0], Chunk) else Transitions
    for i, part in enumerate(parts):
        checks.instance(f"parts[{i}]", part, kind, f"{kind.__name__}, as all parts have one type")
        checks.instance(f"parts[{i}].reward", part.reward, np.ndarray, "NumPy's, before to_torch")
        if part.index is not None and part.weight is None:
            raise ValueError(
                f"parts[{i}] was read from a prioritized buffer, so ones would be wrong weights; "
                "fold it, and give it dataclasses.replace(batch, weight=sample.weight)"
            )
        if kind is Chunk and len(part.reward) != len(parts[0].reward):
            rows = len(parts[0].reward)
            raise ValueError(f"parts[{i}] must have {rows} rows, got {len(part.reward)}")

    names, axis = (ROW_FIELDS, 1) if kind is Chunk else (_WINDOW_FIELDS, 0)
    columns = {name: [getattr(part, name) for part in parts] for name in names}
    shared = [key for key in parts[0].extras if all(key in part.extras for part in parts)]
    columns["extras"] = [{key: part.extras[key] for key in shared} for part in parts]
    fields: dict[str, Any] = {name: _join(name, columns[name], axis) for name in names}
    weights = [np.ones(p.reward.shape[axis]) if p.weight is None else p.weight for p in parts]
    fields["weight"] = np.concatenate(weights, dtype=np.float32)
    if kind is Chunk:
        return cast(Batch, assembly.side_by_side(cast("list[Chunk]", parts), fields, _join))
    return cast(Batch, Transitions(**fields))


def _join(name: str, nests: Sequence[Nest], axis: int = 0) -> Nest:
    """Join one field of all the parts, in the dtypes of the first."""

    def form(leaf: np.ndarray) -> list[object]:
        # Pixels as integers beside pixels as floats are on different scales, so kinds must agree.
        return [leaf.dtype.kind.replace("u", "i"), leaf.shape[axis + 1 :]]

    def join(*leaves: np.ndarray) -> np.ndarray:
        cast = functools.partial(checks.cast, f"each part's {name}", dtype=leaves[0].dtype)
        return np.concatenate([cast(leaf) for leaf in leaves], axis)

    for i, other in enumerate(nests[1:], 1):
        if nest.apply(form, other) != nest.apply(form, nests[0]):
            raise ValueError(
                f"parts[{i}].{name} must look like the first part's, "
                f"{nest.describe(nests[0], axis + 1)}, got {nest.describe(other, axis + 1)}"
            )
    return nest.apply(join, *nests)
