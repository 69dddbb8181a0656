"""The one rule by which what an env returns is brought to its space.

Whatever fits without loss is accepted: axes of 1 come and go, lists and tensors become arrays,
whole floats become integers, and keys outside a Dict space are left out. The rest is refused.
A value that is already right is recognised first, and costs nothing more.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sized
from copy import deepcopy
from types import NoneType
from typing import Any, SupportsFloat

import numpy as np
from gymnasium import spaces

from envtools._data import checks, nest
from envtools._data.arrays import as_numpy
from envtools._data.nest import Nest
from envtools._data.spec import ArraySpec, Shape, Spec, spec_of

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
        return spec_of("the env's observation", self.space, lead, _ArrayObservation)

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
        array = _fitted(value, self.shape)
        try:
            return super()._coerce(value if array is None else array)
        except (TypeError, ValueError) as error:
            lane = 0 if self.shape == self.item else None
            if lane is None and array is not None:  # a number of the batch does not fit the dtype
                with np.errstate(invalid="ignore"):
                    lane = int((array.astype(self.dtype) != array).nonzero()[0][0])
            raise ConversionError(
                f"{error} for the space {self.space}; return a value from that space, or declare "
                "the space that the env really has",
                lane,
            ) from None


def flags(name: str, value: object, shape: Shape) -> np.ndarray:
    """Return the `terminated` or `truncated` of all lanes as bools of `shape`, which is `(N,)`."""
    if type(value) is np.ndarray and value.shape == shape and value.dtype is _BOOL:
        return value
    array = _fitted(value, shape)
    return checks.flags(name, value if array is None else array, shape)


def _reward(value: object, lane: int | None) -> float:
    """Return the reward of one lane as a number."""
    if (array := _fitted(value, ())) is not None:
        return float(array)
    if isinstance(value, SupportsFloat) and not hasattr(value, "dtype"):  # such as a Decimal
        return float(value)
    cure = "return 0.0 from a step that earns nothing"
    if isinstance(value, Sized) and not isinstance(value, str):
        cure = (
            "for a vector reward, scalarise it in a wrapper that also puts it in the info, record "
            "that with info_keys, and pass it to envtools.returns as reward="
        )
    got = checks.brief(value)
    raise ConversionError(f"the env's reward must be a real number, got {got}; {cure}", lane)


def rewards(value: Any, shape: Shape) -> np.ndarray:
    """Return the rewards of all lanes as an array of `shape`, which is `(N,)`."""
    if type(value) is np.ndarray and value.shape == shape and value.dtype.kind in "fiub":
        return value
    if (array := _fitted(value, shape)) is not None:
        return array
    items = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(items, (list, tuple)) and len(items) == shape[0]:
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
        is_list = lane is None and isinstance(result[1], (list, tuple))  # of a vector env's lanes
        if is_list or isinstance(result[1], (dict, Mapping, NoneType)):
            return result
    raise ConversionError(
        f"the env's reset() must return two values, (obs, info), got {checks.brief(result)}; "
        "end it with `return obs, {}`",
        lane,
    )


def _fitted(value: object, shape: Shape) -> np.ndarray | None:
    """Return `value` as real numbers of `shape`, or None if that takes more than axes of 1."""
    try:
        array = as_numpy(value)
        if array.dtype.hasobject:  # the objects may all be numbers
            array = np.array(array.tolist())
    except ValueError:  # it is ragged
        return None
    fits = [size for size in array.shape if size != 1] == [size for size in shape if size != 1]
    return array.reshape(shape) if fits and array.dtype.kind in "fiub" else None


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
