"""What a table's steps look like, and the checks on those that want to join them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from envtools._data import checks, nest
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.spec import ArraySpec, DictSpec, ObjectSpec, Spec, TupleSpec, owned, spec_of

Flag = bool | int | np.bool_

_FLAGS = (bool, np.bool_)
_REWARDS = (float, np.float64, np.float32, int)


class Step(NamedTuple):
    """One checked step of one env. Its arrays have no batch axis, and may be the caller's own."""

    obs: Nest
    action: Nest
    next_obs: Nest
    extras: Nest
    outcome: Outcome


class Outcome(NamedTuple):
    """The scalars of a step."""

    reward: float
    terminated: bool
    truncated: bool
    reset: bool


class Schema:
    """The structure, shapes and dtypes of a table's first step, which all others must have.

    `obs`, `action` and `extras` are nests with no rows.
    """

    def __init__(self, obs: Nest, action: Nest, extras: Nest) -> None:
        self.obs = obs
        self.action = action
        self.extras = extras
        self.has_objects = any(leaf.dtype.hasobject for leaf in nest.leaves((obs, action, extras)))
        self.step_bytes = nest.row_bytes((obs, action, extras))
        self._layout = nest.layout((obs, action, extras), 1)
        self._obs_spec = _step_spec("obs", obs)
        self._next_obs_spec = _step_spec("next_obs", obs)
        self._action_spec = _step_spec("action", action)
        self._extras_spec = _step_spec("extras", extras)

    @classmethod
    def of_chunk(cls, chunk: Chunk) -> Schema:
        return cls(*nest.take_cells((chunk.obs, chunk.action, chunk.extras), np.arange(0)))

    @classmethod
    def of_step(cls, obs: object, action: object, extras: Mapping[str, object] | None) -> Schema:
        if extras is not None and not hasattr(extras, "keys"):
            raise TypeError(f"extras must be a dict, got {checks.brief(extras)}")
        return cls(
            obs=spec_of("obs", obs, ()).zeros(0),
            action=spec_of("action", action, ()).zeros(0),
            extras=spec_of("extras", extras or {}, ()).zeros(0),
        )

    def fits(self, chunk: Chunk) -> bool:
        return nest.layout((chunk.obs, chunk.action, chunk.extras), 2) == self._layout

    def check(self, chunk: Chunk, earlier: str = "the buffer's earlier data") -> None:
        """Refuse a chunk that does not fit, and name the field."""
        if self.fits(chunk):
            return
        for name in ("obs", "action", "extras"):
            expected = getattr(self, name)
            found = getattr(chunk, name)
            if nest.layout(found, 2) != nest.layout(expected, 1):
                raise ValueError(
                    f"the chunk's {name} must be like {earlier}, "
                    f"{nest.describe(expected, 1)}, got {nest.describe(found, 2)}"
                )

    def checked_step(
        self, obs: object, action: object, next_obs: object, extras: object, outcome: Outcome
    ) -> Step:
        """Convert the arguments of `add_step`, or say which of them does not fit."""
        checked_extras: Nest = {}
        if extras is not None or self.extras:
            checked_extras = self._extras_spec.convert({} if extras is None else extras)
        data = (
            self._obs_spec.convert(obs),
            self._action_spec.convert(action),
            self._next_obs_spec.convert(next_obs),
            checked_extras,
        )
        if self.has_objects:  # writing to a table copies only the references
            data = nest.apply(owned, data)
        return Step(*data, outcome)


def _step_spec(name: str, empty: Nest) -> Spec:
    if isinstance(empty, Mapping):
        return DictSpec(name, {k: _step_spec(f"{name}[{k!r}]", v) for k, v in empty.items()})
    if isinstance(empty, tuple):
        items = [_step_spec(f"{name}[{i}]", item) for i, item in enumerate(empty)]
        return TupleSpec(name, items, type(empty))
    if empty.dtype.hasobject:
        return ObjectSpec(name, ())
    return ArraySpec(name, (), empty.shape[1:], empty.dtype)


def checked_outcome(
    reward: object, terminated: object, truncated: object, reset: object
) -> Outcome:
    """Check the scalars that `add_step` takes, and refuse a vector env's batch."""
    if type(reward) not in _REWARDS:
        reward = _scalar("reward", reward)
    return Outcome(
        float(reward),  # type: ignore[arg-type]
        _flag("terminated", terminated),
        _flag("truncated", truncated),
        _flag("reset", reset),
    )


def _flag(name: str, value: object) -> bool:
    if type(value) not in _FLAGS:
        value = checks.flags(name, _scalar(name, value), ())
    return bool(value)


def _scalar(name: str, value: object) -> np.ndarray:
    array = checks.numeric(name, value)
    if array.ndim:
        raise ValueError(
            f"add_step takes one environment's step, but {name} has shape {array.shape}. "
            "A batch could hold autoreset filler, so record a vector env with "
            "VectorRecordChunks(envs, 1, on_chunk=buffer.add)"
        )
    return array
