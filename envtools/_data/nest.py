"""Nests: dicts and tuples of arrays, to any depth. Everything else, lists included, is a leaf.

Leaves keep their dict's own order, on which saved files rely; tree libraries sort the keys. Most
observations are one plain array, so the functions that run on every step try that case first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, TypeAlias, TypeVar, Union

import numpy as np

from envtools._data import arrays

Nest: TypeAlias = Union[np.ndarray, Mapping[Any, "Nest"], tuple["Nest", ...]]  # noqa: UP007
Index: TypeAlias = int | slice | np.ndarray | EllipsisType | tuple[int | EllipsisType, ...]
SomeNest = TypeVar("SomeNest")  # for functions that keep a nest's structure


def apply(fn: Callable[..., object], nest: object, *others: Any) -> Any:
    """Call `fn` on each leaf of `nest`, with the matching leaves of `others`."""
    if type(nest) is np.ndarray:
        return fn(nest, *others)
    if isinstance(nest, dict):
        return {key: apply(fn, item, *[o[key] for o in others]) for key, item in nest.items()}
    if isinstance(nest, tuple):
        return retuple(type(nest), [apply(fn, *items) for items in zip(nest, *others, strict=True)])
    return fn(nest, *others)


def plain_key(key: Any) -> Any:
    """Turn a key that is NumPy's or an enum's integer or text into Python's, for saved data."""
    if isinstance(key, (int, np.integer)) and not isinstance(key, bool):
        return int(key)
    return str.__str__(key) if isinstance(key, str) else key  # `str` would give an enum's name


def retuple(kind: type, items: Sequence[SomeNest]) -> tuple[SomeNest, ...]:
    """Build a tuple that keeps the field names of `kind`, if that is a named tuple."""
    return kind(*items) if hasattr(kind, "_fields") else tuple(items)


def named_leaves(nest: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each leaf with the expression that reaches it, such as `obs['arm'][0]`."""
    if isinstance(nest, dict):
        for key, item in nest.items():
            yield from named_leaves(item, f"{name}[{key!r}]")
    elif isinstance(nest, tuple):
        for i, item in enumerate(nest):
            yield from named_leaves(item, f"{name}[{i}]")
    else:
        yield name, nest


def leaves(nest: Any) -> list[np.ndarray]:
    """List the leaves in the order in which `apply` visits them."""
    if not isinstance(nest, (dict, tuple)):
        return [nest]
    items = nest.values() if isinstance(nest, dict) else nest
    return [leaf for item in items for leaf in leaves(item)]


def view(nest: SomeNest, index: Index | None) -> SomeNest:
    """Do `leaf[index]` for every leaf. None adds a first axis."""
    if type(nest) is np.ndarray:
        return nest[index]  # type: ignore[index]
    return apply(lambda leaf: leaf[index], nest)


def take(nest: SomeNest, index: int | np.ndarray, axis: int = 0) -> SomeNest:
    """Copy the entries at `index` out of every leaf."""
    if type(nest) is np.ndarray:
        return nest.take(index, axis)  # type: ignore[attr-defined]
    return apply(lambda leaf: arrays.take(leaf, index, axis), nest)


def take_cells(nest: SomeNest, index: np.ndarray) -> SomeNest:
    """Copy cells out of `[T, N, ...]` leaves. Cell `t * N + n` is row `t` of lane `n`."""
    return apply(lambda leaf: arrays.take(arrays.cells(leaf), index), nest)


def put(nest: object, index: Index, values: object) -> None:
    """Do `leaf[index] = value` for every leaf."""
    if type(nest) is np.ndarray:
        nest[index] = values
    else:
        apply(lambda leaf, value: arrays.put(leaf, index, value), nest, values)


def concatenate(nests: Sequence[SomeNest]) -> SomeNest:
    """Join nests of one structure along their first axis."""
    return apply(arrays.concatenate, *nests)


def concatenate_alike(nests: Sequence[Any]) -> Nest:
    """Join many nests of arrays, and raise unless they have one structure and the same dtypes."""
    first = nests[0]
    if not isinstance(first, (dict, tuple)):
        return np.concatenate(nests, casting="equiv")  # the result has the native byte order
    if len(set(map(len, nests))) > 1:
        raise ValueError("the nests differ in size")
    if isinstance(first, dict):
        return {key: concatenate_alike([nest[key] for nest in nests]) for key in first}
    return retuple(type(first), [concatenate_alike(items) for items in zip(*nests, strict=True)])


def allocate(model: SomeNest, rows: int) -> SomeNest:
    """Allocate rows like those of `model`. They take up memory only once they are written."""
    return apply(lambda leaf: np.zeros((rows, *leaf.shape[1:]), leaf.dtype), model)


def row_bytes(nest: Nest) -> int:
    """Return the size of one row of every leaf together."""
    return sum(leaf.itemsize * int(np.prod(leaf.shape[1:])) for leaf in leaves(nest))


def differs(a: Nest, b: Nest, lead: int = 1) -> np.ndarray:
    """Mark the items that differ in any leaf, where the first `lead` axes count items."""
    return np.logical_or.reduce(leaves(apply(lambda x, y: arrays.differs(x, y, lead), a, b)))


def identical(a: Nest, b: Any) -> bool:
    """Do `not differs` for one observation, several times quicker."""
    if type(a) is not np.ndarray:
        return all(leaves(apply(identical, apply(np.asarray, a), b)))
    return not differs(a, b, 0) if a.dtype.hasobject else a.tobytes() == b.tobytes()


def jumps(next_obs: Nest, obs: Nest, lead: int = 1) -> np.ndarray:
    """Mark the gaps: where `obs` is not the `next_obs` before it, beyond rounding to float32."""
    return np.logical_or.reduce(leaves(apply(lambda x, y: arrays.jumps(x, y, lead), next_obs, obs)))


def finite_finals(next_obs: SomeNest, terminated: np.ndarray | np.bool_ | bool) -> SomeNest:
    """Put zeros in place of each terminal observation that holds a NaN or an infinity.

    A simulator that blows up ends on one. Its value counts for nothing, but 0 times NaN is NaN.

    Args:
        next_obs: Arrays of `[..., *item]`. They are never written to.
        terminated: `[...]` flags, or a single flag for a single observation.

    Returns:
        `next_obs` itself if all is finite. Otherwise a copy, in which all the numbers of such an
        observation are 0, in every part.
    """
    # This runs at every ending, so the usual case gets two calls in place of ten.
    given: Any = next_obs
    is_floats = type(given) is np.ndarray and given.dtype.kind == "f"
    if is_floats and b"\0" not in np.isfinite(given).tobytes():  # no flag is False
        return next_obs
    lead = np.shape(terminated)
    broken = np.zeros(lead, bool)
    for leaf in leaves(next_obs):
        if leaf.dtype.kind == "f" and not (finite := np.isfinite(leaf)).all():
            broken |= terminated & ~finite.reshape(*lead, -1).all(axis=-1)
    if not broken.any():
        return next_obs
    result = apply(np.array, next_obs)
    for leaf in leaves(result):
        if not leaf.dtype.hasobject:
            leaf[broken] = 0
    return result


def checksum(nest: Any) -> int:
    """Sum up a sample of the numbers, so as to notice an edit of a whole array at little cost.

    Arrays and tensors of the same values give the same result. Pickles of chunks hold it.
    """
    if type(nest) is np.ndarray:
        return arrays.checksum(nest)
    return sum(arrays.checksum(leaf) * place for place, leaf in enumerate(leaves(nest), 1))


def describe(nest: Any, lead: int) -> str:
    """Spell out the structure, dtypes and item shapes, leaving out the first `lead` axes."""
    if isinstance(nest, dict):
        return "{" + ", ".join(f"{k}: {describe(v, lead)}" for k, v in nest.items()) + "}"
    if isinstance(nest, tuple):
        return "(" + ", ".join(describe(item, lead) for item in nest) + ")"
    return f"{nest.dtype}{list(nest.shape[lead:]) or ''}"


def layout(nest: object, lead: int) -> object:
    """Return a value that is equal for nests of the same structure, dtypes and item shapes."""
    return apply(lambda leaf: [leaf.dtype, leaf.shape[lead:]], nest)
