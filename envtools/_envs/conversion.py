"""The one rule by which what an env returns is brought to its space.

Whatever fits without loss is accepted: axes of 1 come and go, lists and tensors become arrays,
whole floats become integers, and keys outside a Dict space are left out. The rest is refused.
A value that is already right is recognised first, and costs nothing more.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, SupportsFloat

import numpy as np
from gymnasium import spaces

from envtools._data import checks, nest
from envtools._data.arrays import as_numpy
from envtools._data.nest import Nest
from envtools._data.spec import ArraySpec, DictSpec, Shape, Spec, spec_of

_PLAIN_REWARDS = frozenset({float, int, bool, np.float64, np.float32, np.int64})
IMMUTABLE = _PLAIN_REWARDS | {str, type(None), np.bool_}  # types that an info needs no copy of
_BOOL = np.dtype(bool)


class ConversionError(ValueError, TypeError):
    """An env returned something that does not fit. The arguments are the problem and its lane."""

    def __str__(self) -> str:
        problem, lane = self.args
        return problem if lane is None else f"in lane {lane}, {problem}"


class Converter:
    """Brings the observations of an env, or of many alike, to their space.

    Attributes:
        space: The observation space of one env.
        has_stand_ins: A blank observation has taken the place of an episode's last.
    """

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space = space
        self.has_stand_ins = False
        self._one = self.spec(())

    def spec(self, lead: Shape) -> Spec:
        """Return the spec of observations that arrive in batches of shape `lead`."""
        return spec_of(
            "the env's observation", self.space, lead, _ArrayObservation, _DictObservation
        )

    def step(
        self, result: Any, lane: int | None, *, any_reward: bool = False
    ) -> tuple[Any, Any, bool, bool, Any]:
        """Check what one env's `step` returned. Every reader of a single env comes through here.

        Args:
            result: What the env returned.
            lane: The env's lane, for errors.
            any_reward: Leave the reward alone, as an outer wrapper may yet scalarise it.

        Returns:
            `obs, reward, terminated, truncated, info`, with a number for the reward and two bools.
            A terminal `obs` that is None or not finite has become a blank one. Any other is not
            yet checked, since `write` does that as it copies.
        """
        try:
            obs, value, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise step_error(result, lane) from None
        if type(value) not in _PLAIN_REWARDS and not any_reward:
            value = _reward(value, lane)
        if not (terminated or truncated):
            return obs, value, False, False, info
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            # Python takes any container with items for true, even `[False]`.
            items = flag.values() if isinstance(flag, dict) else flag
            if isinstance(flag, (list, tuple, dict)) and not all(items):
                raise ConversionError(
                    f"the env's {name} must be one bool, got {checks.brief(flag)}, which counts as "
                    "True; return True or False, as from any(...) or all(...)",
                    lane,
                )
        if terminated and obs is not None:
            arrays = self._arrays(obs, lane)
            if nest.finite_finals(arrays, True) is not arrays:  # the simulator has blown up
                obs = None
        if obs is None:
            obs = self.blank(terminated, lane)
        return obs, value, bool(terminated), bool(truncated), info

    def write(self, out: object, row: int, obs: object, lane: int) -> None:
        """Copy the observation of `lane` to `out[row]`."""
        try:
            self._one.write(out, row, obs)
        except ValueError as error:
            raise ConversionError(error.args[0], lane) from None

    def convert(self, obs: object, lane: int) -> Any:
        """Return the observation of `lane` as a right env would. What was right stays as it is."""
        arrays = self._arrays(obs, lane)
        if arrays is obs or _was_right(obs, arrays):
            return obs
        return nest.apply(lambda array: array if array.ndim else array[()], arrays)

    def blank(self, terminated: object, lane: int | None) -> Any:
        """Return what takes the place of None as the last observation of an episode."""
        if not terminated:
            raise ConversionError(
                "the env's observation is None on a step that is truncated, and a learner "
                f"bootstraps from it; return the last observation, from {self.space}",
                lane,
            )
        self.has_stand_ins = True
        return _blank(self.space)

    def _arrays(self, obs: object, lane: int | None) -> Nest:
        try:
            return self._one.convert(obs)
        except ValueError as error:
            raise ConversionError(error.args[0], lane) from None


class _ArrayObservation(ArraySpec):
    """An array of an observation. Unlike its base, it adds and drops axes of 1."""

    def _coerce(self, value: object) -> np.ndarray:
        is_batch = self.shape != self.item
        array = _numbers(value)
        if array is None or not _same_but_for_ones(array.shape, self.shape):
            rule = "hold real numbers, got"
            if array is not None:
                rule = f"have shape {self.shape}, got {array.shape}:"
            raise ConversionError(
                f"{self.name} must {rule} {checks.brief(value)} for the space {self.space}; "
                "return a value from that space, or declare the space that the env really has",
                None if is_batch else 0,
            )
        array = array.reshape(self.shape)
        try:
            return checks.cast(self.name, array, self.dtype)
        except ValueError as error:
            with np.errstate(invalid="ignore"):
                changed = array.astype(self.dtype) != array
            raise ConversionError(
                f"{error} for the space {self.space}; declare a space whose dtype holds it, such "
                "as a Box of float32, or round it in the env",
                int(changed.nonzero()[0][0]) if is_batch else 0,
            ) from None


class _DictObservation(DictSpec):
    """A dict in an observation. Unlike its base, it ignores keys that the space does not have."""

    def _checked(self, value: object) -> Mapping[Any, object]:
        if isinstance(value, (dict, Mapping)) and value.keys() >= self.items.keys():
            return value
        got = f"keys {list(value)}" if isinstance(value, Mapping) else checks.brief(value)
        raise ValueError(
            f"{self.name} must have the keys {list(self.items)} of its Dict space on every step, "
            f"got {got}; return them all, or take those that are missing out of the space"
        )


def flags(name: str, value: object, shape: Shape) -> np.ndarray:
    """Return the `terminated` or `truncated` of all lanes as bools of `shape`, which is `(N,)`."""
    if type(value) is np.ndarray and value.shape == shape and value.dtype is _BOOL:
        return value
    array = checks.numeric(name, value)
    if _same_but_for_ones(array.shape, shape):
        array = array.reshape(shape)
    return checks.flags(name, array, shape)


def _reward(value: object, lane: int | None) -> float:
    """Return the reward of one lane as a number."""
    array = _numbers(value)
    if array is not None and array.size == 1:
        return float(array.item())
    if array is not None and array.size > 1:
        raise ConversionError(
            f"the env's reward must have shape (), got {array.shape}: {checks.brief(array)}. For a "
            "vector reward, scalarise it in a wrapper that also puts the vector in the info, "
            "record that with info_keys, and pass it to envtools.returns as reward=",
            lane,
        )
    if isinstance(value, SupportsFloat) and not hasattr(value, "dtype"):  # such as a Decimal
        return float(value)
    raise ConversionError(
        f"the env's reward must be a real number, got {checks.brief(value)}; return 0.0 from a "
        "step that earns nothing",
        lane,
    )


def rewards(value: Any, shape: Shape) -> np.ndarray:
    """Return the rewards of all lanes as an array of `shape`, which is `(N,)`."""
    if type(value) is np.ndarray and value.shape == shape and value.dtype.kind in "fiub":
        return value
    array = _numbers(value)
    if array is not None and _same_but_for_ones(array.shape, shape):
        return array.reshape(shape)
    items = value if array is None else array.tolist()
    if isinstance(items, (list, tuple, np.ndarray)) and len(items) == shape[0]:
        return np.array([_reward(item, lane) for lane, item in enumerate(items)])
    raise ConversionError(
        f"the env's reward must have shape {shape}, one number for each lane, "
        f"got {checks.brief(value)}",
        None,
    )


def refuse_nan_rewards(values: np.ndarray, filler: np.ndarray | None) -> None:
    """Raise for NaN among the `[N]` rewards of real steps, as it may have been None."""
    if not math.isnan(sum(values.tolist())):  # quicker than any NumPy call, for few lanes
        return
    for lane in np.flatnonzero(np.isnan(values)).tolist():
        if filler is None or not filler[lane]:
            raise ConversionError(
                "the env's reward must be a real number, got NaN, which is also what a vector env "
                "makes of None; return 0.0 from a step that earns nothing",
                lane,
            )


def step_error(result: object, lane: int | None) -> ConversionError:
    """Return the error for a result of `step` that is not five values."""
    got = f"{len(result)} values" if isinstance(result, (tuple, list)) else checks.brief(result)
    return ConversionError(
        "the env's step() must return five values, (obs, reward, terminated, truncated, info), "
        f"got {got}; in place of the old `done`, return `terminated` for an ending of the task "
        "and `truncated` for a time limit",
        lane,
    )


def reset_result(result: Any, lane: int | None) -> Any:
    """Return what `reset` returned, if that is an observation and an info."""
    if isinstance(result, (tuple, list)) and len(result) == 2:
        info = result[1]
        if info is None or isinstance(info, (dict, Mapping)):
            return result
        if lane is None and isinstance(info, (list, tuple)):  # a vector env's, one for each lane
            return result
    raise ConversionError(
        f"the env's reset() must return two values, (obs, info), got {checks.brief(result)}; "
        "end it with `return obs, {}`",
        lane,
    )


def _numbers(value: object) -> np.ndarray | None:
    """Return `value` as an array of real numbers, or None if it is no such thing."""
    try:
        array = as_numpy(value)
        if array.dtype.hasobject:  # the objects may all be numbers
            array = np.array(array.tolist())
    except ValueError:  # it is ragged
        return None
    return array if array.dtype.kind in "fiub" else None


def _same_but_for_ones(a: Shape, b: Shape) -> bool:
    """Tell whether two shapes differ only by axes of 1, so that a reshape moves no number."""
    return [size for size in a if size != 1] == [size for size in b if size != 1]


def _was_right(obs: Any, arrays: Any) -> bool:
    """Tell whether `obs` differs from its converted `arrays` by no more than a number's width."""
    if isinstance(arrays, dict):
        return len(obs) == len(arrays) and all(_was_right(obs[k], arrays[k]) for k in arrays)
    if isinstance(arrays, tuple):
        return isinstance(obs, tuple) and all(map(_was_right, obs, arrays))
    if arrays.dtype.hasobject:
        return True
    if not isinstance(obs, (np.ndarray, np.generic, int, float)):
        return False
    given = np.asarray(obs)
    return bool(given.shape == arrays.shape and given.dtype.kind == arrays.dtype.kind)


def _blank(space: spaces.Space[Any]) -> Any:
    """Return a fixed member of `space`: for numbers, the one nearest to zero."""
    if isinstance(space, spaces.Dict):
        return {key: _blank(inner) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_blank, space.spaces))
    if isinstance(space, spaces.Box):
        return np.zeros(space.shape, space.dtype).clip(space.low, space.high)
    if isinstance(space, spaces.Discrete):
        return np.clip(0, space.start, space.start + space.n - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return np.zeros_like(space.start).clip(space.start, space.start + space.nvec - 1)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, space.dtype)
    space = deepcopy(space)  # the env may draw from its own
    space.seed(0)
    return space.sample()
