"""Specs: the structure, shapes and dtypes that every step of a field must have.

NumPy assignment broadcasts and casts in silence, so each value passes through a spec on its way
into storage. `lead` is the batch shape in which values arrive: `(N,)`, or `()` from a single env.

Data that arrives whole, as in `Chunk.from_arrays`, has no earlier step to be like. It goes through
the functions at the end, which check only its leading axes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from envtools._data import arrays, checks, nest
from envtools._data.arrays import as_numpy
from envtools._data.nest import Nest

Shape = tuple[int, ...]

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class ArraySpec:
    """Values of a fixed shape. `space` is where that came from, if from a space at all.

    `write` and `convert` run on every step, so each first tries a value that is right already.
    """

    def __init__(
        self, name: str, lead: Shape, item: Shape, dtype: DTypeLike | None, space: object = None
    ) -> None:
        self.name = name
        self.item = item
        self.shape = lead + item
        self.dtype = np.dtype(dtype)
        self.space = space
        # The kinds of scalar that `write` may store without a check.
        self._scalars: tuple[type, ...] = ()
        if not self.shape and self.dtype.kind == "f":
            self._scalars = (float, np.float64, np.float32, int)
        elif not self.shape:
            self._scalars = (int, np.int64) if self.dtype == np.int64 else (self.dtype.type,)

    def zeros(self, *lead: int) -> np.ndarray:
        """Allocate storage shaped `[*lead, ...]`."""
        return np.zeros(lead + self.item, self.dtype)

    def convert(self, value: object) -> np.ndarray:
        """Check `value` and return it as an array, which may share its memory."""
        if type(value) is np.ndarray and value.shape == self.shape:
            if value.dtype is self.dtype:
                return value
            if value.dtype.kind == "f" == self.dtype.kind:
                return value.astype(self.dtype)
        return self._coerce(value)

    def _coerce(self, value: object) -> np.ndarray:
        """Convert or refuse a value that is not right already."""
        return checks.cast(self.name, checks.numeric(self.name, value, self.shape), self.dtype)

    def copy(self, value: object) -> np.ndarray:
        """Check `value` and return it as an array of its own."""
        return owned(self.convert(value))

    def write(self, out: Any, row: int, value: Any) -> None:
        """Check `value` and copy it to `out[row]`, where `out` is from `zeros`."""
        kind = type(value)
        if kind is np.ndarray:
            is_right = value.dtype is self.dtype and value.shape == self.shape
        else:
            is_right = kind in self._scalars
        out[row] = value if is_right else self.convert(value)


class ObjectSpec(ArraySpec):
    """Values of no fixed shape, such as text or graphs, one to a cell of an object array."""

    def _coerce(self, value: object) -> np.ndarray:
        items = value if self.shape else [value]
        if not isinstance(items, (tuple, list, np.ndarray)) or len(items) != math.prod(self.shape):
            raise ValueError(
                f"{self.name} must hold one value for each of {self.shape[0]} lanes, "
                f"got {checks.brief(value)}"
            )
        return np.fromiter(items, object).reshape(self.shape)

    def write(self, out: Any, row: int, value: object) -> None:
        out[row, ...] = self.copy(value)


class DictSpec:
    """A dict with fixed keys. Its methods do as those of `ArraySpec` do, for each value.

    Args:
        name: What errors call the dict.
        parts: A dict like it, with the spec of each value.
        more_keys: Leave out any other keys, in place of refusing them.
    """

    def __init__(self, name: str, parts: Any, more_keys: bool = False) -> None:
        self.name = name
        self.parts = parts
        self.items: dict[Any, Spec] = parts if isinstance(parts, dict) else dict(enumerate(parts))
        self._more_keys = more_keys

    def zeros(self, *lead: int) -> Nest:
        return nest.apply(lambda spec: spec.zeros(*lead), self.parts)

    def convert(self, value: object) -> Nest:
        given = self._checked(value)
        items = {key: spec.convert(given[key]) for key, spec in self.items.items()}
        kind = type(self.parts)
        return items if kind is dict else nest.retuple(kind, list(items.values()))

    def copy(self, value: object) -> Nest:
        return nest.apply(owned, self.convert(value))

    def write(self, out: Any, row: int, value: object) -> None:
        given = self._checked(value)
        for key, spec in self.items.items():
            spec.write(out[key], row, given[key])

    def _checked(self, value: Any) -> Any:
        is_dict = isinstance(value, (dict, Mapping))  # a test for `dict` is far quicker
        keys = self.items.keys()
        if is_dict and (value.keys() >= keys if self._more_keys else value.keys() == keys):
            return value
        got = f"keys {list(value)}" if is_dict else checks.brief(value)
        if self._more_keys:  # as for an env's observation
            got += "; return them all, or take the missing ones out of the Dict space"
        raise ValueError(f"{self.name} must have the keys {list(keys)} on every step, got {got}")


class TupleSpec(DictSpec):
    """A tuple of fixed length, whose keys are its positions. `parts` is a tuple too."""

    def _checked(self, value: Any) -> Any:
        # Gymnasium's Tuple space takes lists and arrays as well.
        sized = isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim)
        if not sized or len(value) != len(self.items):
            raise ValueError(
                f"{self.name} must be a tuple of {len(self.items)}, got {checks.brief(value)}"
            )
        return value


# What one field looks like: a tree of dicts and tuples, like the data.
Spec: TypeAlias = ArraySpec | DictSpec


def spec_of(name: str, model: object, lead: Shape, lenient: type[ArraySpec] | None = None) -> Spec:
    """Build the spec of a field.

    Args:
        name: What errors call the field. Its parts become `name['key']` and `name[0]`.
        model: The field's Gymnasium space, or its first value, which is `[*lead, ...]`.
        lead: The batch shape in which values arrive.
        lenient: For an env's observations: the class of the spec of each space of numbers. With
            it, a dict may also have keys that its space lacks.
    """
    if isinstance(model, Mapping):  # as a Dict space is
        items = {k: spec_of(f"{name}[{k!r}]", v, lead, lenient) for k, v in model.items()}
        return DictSpec(name, items, more_keys=lenient is not None)
    if isinstance(model, (tuple, spaces.Tuple)):
        parts = [spec_of(f"{name}[{i}]", v, lead, lenient) for i, v in enumerate(model)]
        return TupleSpec(name, nest.retuple(type(model), parts))
    if isinstance(model, ARRAY_SPACES):
        return (lenient or ArraySpec)(name, lead, tuple(model.shape or ()), model.dtype, model)
    if isinstance(model, spaces.Space) or (array := _as_leaf(name, model, lead)).dtype == object:
        return ObjectSpec(name, lead, (), object)
    return ArraySpec(name, lead, array.shape[len(lead) :], array.dtype)


def _as_leaf(name: str, value: object, lead: Shape) -> np.ndarray:
    """Return `value` as an array that begins with the axes `lead`. Text becomes objects."""
    try:
        array = as_numpy(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, got {checks.brief(value)}") from error
    if array.shape[: len(lead)] != lead:
        raise ValueError(f"{name} must have a shape that begins with {lead}, got {array.shape}")
    return array if array.dtype.kind in "fiub" else array.astype(object)


def owned(array: np.ndarray) -> np.ndarray:
    """Return a contiguous copy that shares nothing with `array`, not even its objects."""
    if array.dtype.kind != "O":
        return array.copy()
    # Item by item, so that two cells which hold one object each get a copy of their own.
    return np.fromiter(map(deepcopy, array.flat), object).reshape(array.shape)


def owned_nest(name: str, value: object, lead: Shape) -> Nest:
    """Copy a user's nest of `[*lead, ...]` arrays. A list of dicts or tuples is stacked."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping | tuple) and lead:
        rows = [owned_nest(f"{name}[{i}]", row, lead[1:]) for i, row in enumerate(value)]
        for i, row in enumerate(rows):
            if nest.apply(np.shape, row) != nest.apply(np.shape, rows[0]):
                raise ValueError(
                    f"{name}[{i}] must look like {name}[0], {nest.describe(rows[0], 0)}, "
                    f"got {nest.describe(row, 0)}"
                )
        value = nest.apply(lambda *parts: np.stack(parts), *rows)
    if isinstance(value, Mapping):
        return {k: owned_nest(f"{name}[{k!r}]", v, lead) for k, v in value.items()}
    if isinstance(value, tuple):
        items = [owned_nest(f"{name}[{i}]", item, lead) for i, item in enumerate(value)]
        return nest.retuple(type(value), items)
    return owned(_as_leaf(name, value, lead))


def owned_extras(extras: object, lead: Shape) -> Nest:
    """Copy a dict of `[*lead, ...]` arrays. None is an empty one."""
    checks.instance("extras", extras, Mapping | None, "a dict of arrays")
    return owned_nest("extras", extras or {}, lead)


def like_obs(obs: Nest, next_obs: Nest, lead: int) -> Nest:
    """Give `next_obs` the dtypes of `obs`, after checking that they are otherwise alike."""
    if nest.apply(np.shape, obs) != nest.apply(np.shape, next_obs):
        raise ValueError(
            f"next_obs must look like obs, {nest.describe(obs, lead)}, "
            f"got {nest.describe(next_obs, lead)}"
        )
    return nest.apply(lambda x, y: checks.cast("next_obs", y, x.dtype), obs, next_obs)


def check_leading_axes(name: str, value: object, lead: Shape) -> None:
    """Refuse a nest unless all its leaves are arrays or tensors shaped `[*lead, ...]`."""
    for path, leaf in nest.named_leaves(value, name):
        if tuple(getattr(leaf, "shape", ())[: len(lead)]) != lead:
            raise ValueError(
                f"{path} must be an array whose shape begins with {lead}, "
                f"got {getattr(leaf, 'shape', type(leaf))}"
            )


def beside(leaf: object, model: object) -> Any:
    """Leave a tensor as it is. Copy an array, as a tensor on `model`'s device if that is one."""
    if arrays.is_tensor(leaf):
        return leaf
    return arrays.like(arrays.as_numpy(leaf).copy(), model)
