"""Turning what users pass to `Chunk`'s methods into checked arrays."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from envtools._data import arrays, checks, nest
from envtools._data.nest import Nest
from envtools._data.spec import owned, owned_nest


def owned_extras(extras: object, lead: tuple[int, ...]) -> Nest:
    """Copy a dict of `[*lead, ...]` arrays. None is an empty one."""
    if extras is not None and not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a dict of arrays, got {checks.brief(extras)}")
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


def check_leading_axes(name: str, value: object, lead: tuple[int, ...]) -> None:
    """Refuse a nest unless all its leaves are arrays or tensors shaped `[*lead, ...]`."""
    for path, leaf in nest.named_leaves(value, name):
        if tuple(getattr(leaf, "shape", ())[: len(lead)]) != lead:
            raise ValueError(
                f"{path} must be an array whose shape begins with {lead}, "
                f"got {getattr(leaf, 'shape', type(leaf))}"
            )


def same_values(a: object, b: object) -> bool:
    """Tell whether two nests hold the same numbers, in whatever dtypes."""
    a = nest.apply(arrays.as_numpy, a)
    b = nest.apply(arrays.as_numpy, b)
    if nest.shapes(a) != nest.shapes(b):
        return False

    def same(x: np.ndarray, y: np.ndarray) -> bool:
        common = np.result_type(x, y)
        return not arrays.differs(x.astype(common), y.astype(common), 1).any()

    return all(nest.leaves(nest.apply(same, a, b)))


def with_own_objects(leaf: np.ndarray) -> np.ndarray:
    """Copy the Python objects in an object array. Numbers stay where they are."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
        return owned(leaf)
    return leaf


def beside(leaf: object, model: object) -> object:
    """Leave a tensor as it is, and make an array one on the device of `model`."""
    if arrays.is_tensor(leaf):
        return leaf
    return arrays.like(arrays.as_numpy(leaf).copy(), model)
