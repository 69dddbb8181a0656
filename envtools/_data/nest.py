"""Nests: dicts and tuples of arrays, to any depth. Everything else, lists included, is a leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from envtools._data import arrays

Nest: TypeAlias = Any


def apply(fn: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Call `fn` on each leaf of `nest`, with the matching leaves of `others`."""
    if type(nest) is np.ndarray:
        return fn(nest, *others)
    if isinstance(nest, dict):
        return {key: apply(fn, item, *[o[key] for o in others]) for key, item in nest.items()}
    if isinstance(nest, tuple):
        return retuple(type(nest), [apply(fn, *items) for items in zip(nest, *others, strict=True)])
    return fn(nest, *others)


def retuple(kind: type, items: Sequence[Any]) -> tuple[Any, ...]:
    """Build a tuple that keeps the field names of `kind`, if that is a named tuple."""
    return kind(*items) if hasattr(kind, "_fields") else tuple(items)


def named_leaves(nest: Nest, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with the expression that reaches it, such as `obs['arm'][0]`."""
    if isinstance(nest, (dict, tuple)):
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from named_leaves(item, f"{name}[{key!r}]")
    else:
        yield name, nest


def leaves(nest: Nest) -> list[Any]:
    """List the leaves in the order in which `apply` visits them."""
    if isinstance(nest, (dict, tuple)):
        items = nest.values() if isinstance(nest, dict) else nest
        return [leaf for item in items for leaf in leaves(item)]
    return [nest]


def take(nest: Nest, index: Any, axis: int = 0) -> Nest:
    """Copy the entries at `index` out of every leaf."""
    if type(nest) is np.ndarray:
        return nest.take(index, axis)
    return apply(lambda leaf: arrays.take(leaf, index, axis), nest)


def take_cells(nest: Nest, index: np.ndarray) -> Nest:
    """Copy cells out of `[T, N, ...]` leaves. Cell `t * N + n` is row `t` of lane `n`."""
    return apply(lambda leaf: arrays.take(arrays.cells(leaf), index), nest)


def put(nest: Nest, index: Any, values: Nest) -> None:
    """Do `leaf[index] = value` for every leaf."""
    if type(nest) is np.ndarray:
        nest[index] = values
    else:
        apply(lambda leaf, value: arrays.put(leaf, index, value), nest, values)


def concatenate(nests: Sequence[Nest]) -> Nest:
    """Join nests of one structure along their first axis."""
    return apply(lambda *parts: np.concatenate(parts), *nests)


def differs(a: Nest, b: Nest, lead: int = 1) -> Any:
    """Mark the items that differ in any leaf, where the first `lead` axes count items."""
    return np.logical_or.reduce(leaves(apply(lambda x, y: arrays.differs(x, y, lead), a, b)))


def describe(nest: Nest, lead: int) -> str:
    """Spell out the structure, dtypes and item shapes, leaving out the first `lead` axes."""
    if isinstance(nest, dict):
        return "{" + ", ".join(f"{k}: {describe(v, lead)}" for k, v in nest.items()) + "}"
    if isinstance(nest, tuple):
        return "(" + ", ".join(describe(item, lead) for item in nest) + ")"
    return f"{nest.dtype}{list(nest.shape[lead:]) or ''}"


def layout(nest: Nest, lead: int) -> Any:
    """Return a value that is equal for nests of the same structure, dtypes and item shapes."""
    return apply(lambda leaf: [leaf.dtype, leaf.shape[lead:]], nest)


def shapes(nest: Nest) -> Any:
    """Return a value that is equal for nests of the same structure and shapes."""
    return apply(lambda leaf: list(leaf.shape), nest)
