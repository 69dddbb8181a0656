"""Specs: the structure, shapes and dtypes that every step of a field must have.

NumPy assignment broadcasts and casts in silence, so each value passes through a spec on its way
into storage. `lead` is the batch shape in which values arrive: `(N,)`, or `()` from a single env.

Data that arrives whole, as in `Chunk.from_arrays`, has no earlier step to be like. It goes through
the functions at the end, which check only its leading axes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from envtools._data import arrays, checks, nest
from envtools._data.arrays import as_numpy
from envtools._data.nest import Nest

Shape = tuple[int, ...]

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Spec(ABC):
    """What one field looks like. `spec_of` builds one: a tree of dicts and tuples, like the data.

    `write` and `convert` run on every step, so each first tries a value that is right already.
    """

    @abstractmethod
    def zeros(self, *lead: int) -> Nest:
        """Allocate storage shaped `[*lead, ...]`."""

    @abstractmethod
    def convert(self, value: object) -> Nest:
        """Check `value` and return it as arrays, which may share its memory."""

    @abstractmethod
    def write(self, out: Any, row: int, value: object) -> None:
        """Check `value` and copy it to `out[row]`, where `out` is from `zeros`."""

    def copy(self, value: object) -> Nest:
        """Check `value` and return it as arrays of their own."""
        return nest.apply(owned, self.convert(value))


class ArraySpec(Spec):
    """Numbers of a fixed shape. `space` is where that came from, if from a space at all."""

    def __init__(
        self, name: str, lead: Shape, item: Shape, dtype: DTypeLike, space: object = None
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
        # Many lanes of a few numbers each, which `write` may copy column by column.
        self._narrow = len(self.shape) == 2 and self.shape[0] >= 64 * self.shape[1]

    def zeros(self, *lead: int) -> np.ndarray:
        return np.zeros(lead + self.item, self.dtype)

    def convert(self, value: object) -> np.ndarray:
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
        return self.convert(value).copy()

    def write(self, out: np.ndarray, row: int, value: Any) -> None:
        kind = type(value)
        if kind in self._scalars:
            out[row] = value
            return
        if not (kind is np.ndarray and value.dtype is self.dtype and value.shape == self.shape):
            value = self.convert(value)
        if self._narrow and value.strides[0] < value.strides[1]:
            # Native envs often return a transpose, which NumPy would copy a few items at a time.
            target = out[row]
            for column in range(self.shape[1]):
                target[:, column] = value[:, column]
        else:
            out[row] = value


class ObjectSpec(Spec):
    """Values of no fixed shape, such as text or graphs, one to a cell of an object array."""

    def __init__(self, name: str, lead: Shape) -> None:
        self.name = name
        self.lead = lead

    def zeros(self, *lead: int) -> np.ndarray:
        return np.zeros(lead, object)

    def convert(self, value: object) -> np.ndarray:
        array = np.empty(self.lead, object)
        if not self.lead:
            array[()] = value
            return array
        if not isinstance(value, (tuple, list, np.ndarray)) or len(value) != len(array):
            raise ValueError(
                f"{self.name} must hold one value for each of {len(array)} lanes, "
                f"got {checks.brief(value)}"
            )
        for lane, item in enumerate(value):
            array[lane] = item
        return array

    def write(self, out: np.ndarray, row: int, value: object) -> None:
        out[row, ...] = self.copy(value)


class DictSpec(Spec):
    """A dict with fixed keys. `parts` is one like it, with the spec of each value."""

    def __init__(self, name: str, parts: Any) -> None:
        self.name = name
        self.parts = parts
        self.items: dict[Any, Spec] = parts if isinstance(parts, dict) else dict(enumerate(parts))

    def zeros(self, *lead: int) -> Nest:
        return nest.apply(lambda spec: spec.zeros(*lead), self.parts)

    def convert(self, value: object) -> Nest:
        given = self._checked(value)
        return {key: spec.convert(given[key]) for key, spec in self.items.items()}

    def write(self, out: Any, row: int, value: object) -> None:
        given = self._checked(value)
        for key, spec in self.items.items():
            spec.write(out[key], row, given[key])

    def _checked(self, value: Any) -> Any:
        is_dict = isinstance(value, (dict, Mapping))  # a test for `dict` is far quicker
        if not is_dict or value.keys() != self.items.keys():
            got = f"keys {list(value)}" if is_dict else checks.brief(value)
            raise ValueError(
                f"{self.name} must have the keys {list(self.items)} on every step, got {got}"
            )
        return value


class TupleSpec(DictSpec):
    """A tuple of fixed length, whose keys are its positions. `parts` is a tuple too."""

    def convert(self, value: object) -> Nest:
        given = self._checked(value)
        parts = [spec.convert(given[i]) for i, spec in self.items.items()]
        return nest.retuple(type(self.parts), parts)

    def _checked(self, value: Any) -> Any:
        # Gymnasium's Tuple space takes lists and arrays as well.
        sized = isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim)
        if not sized or len(value) != len(self.items):
            raise ValueError(
                f"{self.name} must be a tuple of {len(self.items)}, got {checks.brief(value)}"
            )
        return value


def spec_of(
    name: str,
    model: object,
    lead: Shape,
    numbers: type[ArraySpec] = ArraySpec,
    mapping: type[DictSpec] = DictSpec,
) -> Spec:
    """Build the spec of a field.

    Args:
        name: What errors call the field. Its parts become `name['key']` and `name[0]`.
        model: The field's Gymnasium space, or its first value, which is `[*lead, ...]`.
        lead: The batch shape in which values arrive.
        numbers: The class of the spec of each space of numbers.
        mapping: The class of the spec of each dict.
    """
    if isinstance(model, Mapping):  # as a Dict space is
        items = {k: spec_of(f"{name}[{k!r}]", v, lead, numbers, mapping) for k, v in model.items()}
        return mapping(name, items)
    if isinstance(model, (tuple, spaces.Tuple)):
        parts = [spec_of(f"{name}[{i}]", v, lead, numbers, mapping) for i, v in enumerate(model)]
        return TupleSpec(name, nest.retuple(type(model), parts))
    if isinstance(model, ARRAY_SPACES):
        return numbers(name, lead, tuple(model.shape or ()), np.dtype(model.dtype), model)
    if isinstance(model, spaces.Space) or (array := _as_leaf(name, model, lead)).dtype == object:
        return ObjectSpec(name, lead)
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
    result = np.empty(array.shape, object)
    flat = result.reshape(-1)
    for i, item in enumerate(array.flat):
        flat[i] = deepcopy(item)
    return result


def owned_nest(name: str, value: object, lead: Shape) -> Nest:
    """Copy a user's nest of `[*lead, ...]` arrays. A list of dicts or tuples is stacked."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping | tuple) and lead:
        rows = [owned_nest(f"{name}[{i}]", row, lead[1:]) for i, row in enumerate(value)]
        for i, row in enumerate(rows):
            if nest.shapes(row) != nest.shapes(rows[0]):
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
    if nest.shapes(obs) != nest.shapes(next_obs):
        raise ValueError(
            f"next_obs must look like obs, {nest.describe(obs, lead)}, "
            f"got {nest.describe(next_obs, lead)}"
        )

    def convert(model: np.ndarray, leaf: np.ndarray) -> np.ndarray:
        if not model.dtype.hasobject:
            leaf = checks.numeric("next_obs", leaf)
        return checks.cast("next_obs", leaf, model.dtype)

    return nest.apply(convert, obs, next_obs)


def check_leading_axes(name: str, value: object, lead: Shape) -> None:
    """Refuse a nest unless all its leaves are arrays or tensors shaped `[*lead, ...]`."""
    for path, leaf in nest.named_leaves(value, name):
        if tuple(getattr(leaf, "shape", ())[: len(lead)]) != lead:
            raise ValueError(
                f"{path} must be an array whose shape begins with {lead}, "
                f"got {getattr(leaf, 'shape', type(leaf))}"
            )


def beside(leaf: object, model: object) -> object:
    """Leave a tensor as it is, and make an array one on the device of `model`."""
    if arrays.is_tensor(leaf):
        return leaf
    return arrays.like(arrays.as_numpy(leaf).copy(), model)
