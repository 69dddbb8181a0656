"""What is needed of Gymnasium's spaces, and of envs that were written for other packages."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from envtools._data import arrays, checks, nest

MASK_KEY = "action_mask"
_MASKABLE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def leaf_spaces(space: spaces.Space[Any]) -> Iterator[spaces.Space[Any]]:
    """Yield the spaces inside any nesting of Dict and Tuple."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for inner in space.values() if isinstance(space, spaces.Dict) else space:
            yield from leaf_spaces(inner)
    else:
        yield space


def widened(space: Any, other: Any) -> spaces.Space[Any]:
    """Return `space`, with each Box grown to hold the Box of the same kind in `other`."""
    if space == other or type(space) is not type(other):
        return space
    if isinstance(space, spaces.Dict) and space.keys() == other.keys():
        return spaces.Dict([(key, widened(inner, other[key])) for key, inner in space.items()])
    if isinstance(space, spaces.Tuple) and len(space) == len(other):
        return spaces.Tuple(map(widened, space, other))
    if isinstance(space, spaces.Box) and (space.shape, space.dtype) == (other.shape, other.dtype):
        low, high = np.minimum(space.low, other.low), np.maximum(space.high, other.high)
        return spaces.Box(np.asarray(low), np.asarray(high), dtype=other.dtype)
    return space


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


def is_maskable(space: spaces.Space[Any]) -> bool:
    """Tell whether an action mask can restrict any part of `space`."""
    return any(isinstance(leaf, _MASKABLE_SPACES) for leaf in leaf_spaces(space))


class MaskLayout:
    """An action mask is one flat array of flags, with a run of them for each choice in an action.

        Discrete(n)            n flags; flag i allows the action `start + i`
        MultiDiscrete(nvec)    sum(nvec) flags, one component after another
        MultiBinary(n)         2 * n flags: for each bit, "may be 0" and then "may be 1"
        Dict, Tuple            the flags of its parts, in the space's order; a Box has none

    This is the layout of sb3-contrib's `action_masks()`. Every reader of masks comes through here.

    Attributes:
        size: The number of flags in a mask.
    """

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space = space
        self._parts: dict[Any, MaskLayout] = {}  # by key or position
        if isinstance(space, spaces.Discrete):
            counts = np.array([space.n])
        elif isinstance(space, spaces.MultiDiscrete):
            counts = space.nvec
        elif isinstance(space, spaces.MultiBinary):
            counts = np.full(space.shape, 2)
        elif is_maskable(space):
            self._parts = {k: MaskLayout(s) for k, s in _parts(space).items() if is_maskable(s)}
            counts = np.array([part.size for part in self._parts.values()])
        else:
            raise ValueError(
                "action masks need a Discrete, MultiDiscrete or MultiBinary action space, "
                f"got {space}"
            )
        self._edges = np.cumsum(counts)
        self._first_actions = np.ravel(getattr(space, "start", 0))
        self.size: int = int(self._edges[-1])

    def flags(self, name: str, mask: object) -> np.ndarray:
        """Return one env's mask as `[size]` int8. It may also be what `Space.sample` takes."""
        if mask is None and name != MASK_KEY:  # a part that is free
            return np.ones(self.size, np.int8)
        if self._parts and (given := _parts(mask)).keys() and not np.isscalar(given.get(0)):
            known = _parts(self._space).keys()
            fits = self._parts.keys() <= given.keys() <= known
            checks.holds(name, mask, fits, f"a mask or None for each of the parts {list(known)}")
            runs = [part.flags(f"{name}[{k!r}]", given[k]) for k, part in self._parts.items()]
            return np.concatenate(runs)
        flat = _flattened(mask)
        if isinstance(self._space, spaces.MultiBinary) and 2 * len(flat) == self.size:
            if flat.dtype == bool:  # whether each bit may be set
                flat = np.stack([np.ones_like(flat), flat], axis=1).ravel()
            elif np.isin(flat, (0, 1, 2)).all():  # 0 and 1 fix a bit, and 2 leaves it free
                flat = np.stack([flat != 1, flat != 0], axis=1).ravel()
        if len(flat) != self.size or not ((flat == 0) | (flat == 1)).all():
            raise ValueError(
                f"{name} must be {self.size} flags for {self._space}, with 1 for what is allowed "
                f"and 0 for what is not, got {checks.brief(mask)}"
            )
        return flat.astype(np.int8)

    def allowed(self, masks: Any) -> np.ndarray:
        """Return `[N, size]` bools, from a batch of masks or a list of one for each env."""
        if isinstance(masks, (dict, tuple)):
            lanes = range(len(nest.leaves(masks)[0]))
            masks = [nest.view(masks, lane) for lane in lanes]
        elif not isinstance(masks, list) or all(type(mask) is np.ndarray for mask in masks):
            masks = arrays.as_numpy(masks)
            if masks.size == len(masks) * self.size and not masks.dtype.hasobject:
                return masks.reshape(-1, self.size) > 0
        return np.stack([self.flags(MASK_KEY, mask) for mask in masks]) > 0

    def sample(self, allowed: np.ndarray, batch_space: Any) -> Any:
        """Draw `[N, ...]` actions evenly from those `allowed`, with `batch_space`'s generators.

        A choice with nothing allowed, as in a final state, takes its first action.
        """
        if self._parts:
            actions = _parts(batch_space.sample())
            runs = np.split(allowed, self._edges[:-1], axis=1)
            for (key, part), run in zip(self._parts.items(), runs, strict=True):
                actions[key] = part.sample(run, batch_space[key])
            return actions if isinstance(self._space, spaces.Dict) else tuple(actions.values())
        draws = np.where(allowed, batch_space.np_random.random(allowed.shape), -1.0)
        choices = [run.argmax(axis=1) for run in np.split(draws, self._edges[:-1], axis=1)]
        flat = np.stack(choices, axis=1) + self._first_actions
        return flat.reshape(-1, *self._space.shape or ()).astype(self._space.dtype)


def _parts(whole: object) -> dict[Any, Any]:
    """Return the parts of a space or a value, by key or position. A leaf has none."""
    if isinstance(whole, Mapping):
        return dict(whole.items())
    return dict(enumerate(whole)) if isinstance(whole, (spaces.Tuple, tuple, list)) else {}


def _flattened(mask: object) -> np.ndarray:
    """Join a mask's parts, which may differ in length."""
    if isinstance(mask, dict):  # of a MultiDiscrete's components, in their order
        mask = list(mask.values())
    if isinstance(mask, (list, tuple)) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flattened(part) for part in mask])
    return arrays.as_numpy(mask).ravel()


def comes_from(env: object, package: str) -> bool:
    """Tell whether the class of `env`, or an ancestor, is from `package`, without importing it."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(env).__mro__)


def refuse_pettingzoo(env: object) -> None:
    """Raise for a PettingZoo game, and name the route for it."""
    if comes_from(env, "pettingzoo") or hasattr(env, "possible_agents"):
        raise TypeError(
            f"{type(env).__name__} is a PettingZoo game. Record it with envtools.Recorder, as "
            "docs/recipes.md shows. If all its agents act and end together, SuperSuit can make "
            "each a lane: "
            "envtools.as_vector_env(supersuit.pettingzoo_env_to_vec_env_v1(parallel_env))"
        )


def as_gymnasium(env: Any, accepted: str) -> gymnasium.Env[Any, Any]:
    """Return a Gymnasium env as it is, and convert a `gym.Env` through Shimmy.

    Anything else is refused, with `accepted` for what the caller takes.
    """
    if isinstance(env, gymnasium.Env):
        return env
    refuse_pettingzoo(env)
    ancestors = {f"{kind.__module__}.{kind.__name__}" for kind in type(env).__mro__}
    if "gym.core.Env" not in ancestors or getattr(env, "is_vector_env", False):
        raise TypeError(f"env must be {accepted}, got {checks.brief(env)}")
    shimmy = checks.require("shimmy.openai_gym_compatibility", "gym")
    version = tuple(int(part) for part in checks.require("gym", "gym").__version__.split(".")[:2])
    # An env class written for the four-value step() may well run under a newer gym.
    if version >= (0, 26) and inspect.signature(env.unwrapped.reset).parameters:
        converted = shimmy.GymV26CompatibilityV0(env=env)
    else:
        if not hasattr(env, "seed"):  # Shimmy calls it, and gym 0.26 dropped the inherited one
            env.unwrapped.seed = _ignore_seed
        converted = shimmy.GymV21CompatibilityV0(env=env)
    converted.spec = None  # gym's spec is not one that Gymnasium can copy or build from
    return converted


def _ignore_seed(seed: int | None = None) -> None:
    """Do what the `seed` of an old `gym.Env` did unless it was overridden."""
