"""What the recorder needs to know about Gymnasium spaces."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from envtools._data.spec import ArraySpec, DictSpec, ObjectSpec, Shape, Spec, TupleSpec

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def space_spec(name: str, space: spaces.Space[Any], lead: Shape) -> Spec:
    """Return the spec of values from `space` that arrive in batches of shape `lead`."""
    if isinstance(space, spaces.Dict):
        return DictSpec(name, {k: space_spec(f"{name}[{k!r}]", s, lead) for k, s in space.items()})
    if isinstance(space, spaces.Tuple):
        return TupleSpec(name, [space_spec(f"{name}[{i}]", s, lead) for i, s in enumerate(space)])
    if isinstance(space, ARRAY_SPACES):
        return ArraySpec(name, lead, tuple(space.shape or ()), space.dtype)
    return ObjectSpec(name, lead)


def leaf_spaces(space: spaces.Space[Any]) -> Iterator[spaces.Space[Any]]:
    """Yield the spaces inside any nesting of Dict and Tuple."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for inner in space.values() if isinstance(space, spaces.Dict) else space:
            yield from leaf_spaces(inner)
    else:
        yield space


def action_for_env(space: spaces.Space[Any], action: Any) -> Any:
    """Turn a checked batch of actions into what a vector env takes, with each Box clipped."""
    if type(action) is np.ndarray:
        if isinstance(space, spaces.Box):
            return np.minimum(np.maximum(action, space.low), space.high)
        return tuple(action) if action.dtype.hasobject else action
    if isinstance(space, spaces.Dict):
        return {key: action_for_env(inner, action[key]) for key, inner in space.items()}
    assert isinstance(space, spaces.Tuple)
    return tuple(map(action_for_env, space.spaces, action))
