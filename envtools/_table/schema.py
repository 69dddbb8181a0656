"""What a table's steps look like, and the checks on those that want to join them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, SupportsFloat

import numpy as np

from envtools._data import checks, nest
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.spec import ArraySpec, DictSpec, ObjectSpec, Spec, TupleSpec, owned, spec_of

Flag = bool | int | np.bool_

_FLAGS = (bool, np.bool_)
_REWARDS = (float, np.float64, np.float32, int)


@dataclasses.dataclass(slots=True)
class Step:
    """One checked step of one env. Its arrays have no batch axis, and may be the caller's own."""

    obs: Nest
    action: Nest
    reward: float
    next_obs: Nest
    terminated: bool
    truncated: bool
    reset: bool
    extras: Nest


class Steps(NamedTuple):
    """One step of each of `N` envs, without extras. All is `[N, ...]`, `next_obs` like `obs`.

    Unless it is marked as `reset`, an env's `obs` is the `next_obs` that it had in the last call.
    """

    obs: Nest
    action: Nest
    reward: np.ndarray  # float32
    next_obs: Nest
    terminated: np.ndarray
    truncated: np.ndarray
    reset: np.ndarray

    def of_env(self, env: int) -> Step:
        return Step(
            nest.view(self.obs, env),
            nest.view(self.action, env),
            self.reward.item(env),
            nest.view(self.next_obs, env),
            self.terminated.item(env),
            self.truncated.item(env),
            self.reset.item(env),
            {},
        )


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

    def check_steps(self, steps: Steps) -> None:
        """Refuse steps that do not fit. They are rows of the same arrays, so one stands for all."""
        if self.extras or not (_alike(steps.obs, self.obs) and _alike(steps.action, self.action)):
            first = steps.of_env(0)
            self.checked_step(first.obs, first.action, 0, first.next_obs, False, False, False, None)

    def checked_step(
        self,
        obs: object,
        action: object,
        reward: SupportsFloat,
        next_obs: object,
        terminated: object,
        truncated: object,
        reset: object,
        extras: object,
    ) -> Step:
        """Convert the arguments of `add_step`, or say which of them does not fit."""
        if type(reward) not in _REWARDS:
            reward = _scalar("reward", reward)
        if not (type(terminated) in _FLAGS and type(truncated) in _FLAGS and type(reset) in _FLAGS):
            terminated = _flag("terminated", terminated)
            truncated = _flag("truncated", truncated)
            reset = _flag("reset", reset)
        step = Step(
            self._obs_spec.convert(obs),
            self._action_spec.convert(action),
            float(reward),
            self._next_obs_spec.convert(next_obs),
            bool(terminated),
            bool(truncated),
            bool(reset),
            {},
        )
        if extras is not None or self.extras:
            step.extras = self._extras_spec.convert({} if extras is None else extras)
        if self.has_objects:  # writing to a table copies only the references
            for name in ("obs", "action", "next_obs", "extras"):
                setattr(step, name, nest.apply(owned, getattr(step, name)))
        return step


def check_state(state: Nest | None, expected: Nest | None, earlier: str) -> None:
    """Refuse a state unlike the first. A chunk may have none: no sequence then starts in it."""
    if state is None:
        return
    if expected is None or nest.layout(state, 1) != nest.layout(expected, 1):
        described = "None" if expected is None else nest.describe(expected, 1)
        raise ValueError(
            f"the chunk's state must be like {earlier}, {described}, got {nest.describe(state, 1)}"
        )


def _alike(batch: Nest, empty: Nest) -> bool:
    if type(batch) is np.ndarray and type(empty) is np.ndarray:
        return batch.shape[1:] == empty.shape[1:] and batch.dtype == empty.dtype
    return False


def _step_spec(name: str, empty: Nest) -> Spec:
    if isinstance(empty, Mapping):
        return DictSpec(name, {k: _step_spec(f"{name}[{k!r}]", v) for k, v in empty.items()})
    if isinstance(empty, tuple):
        items = [_step_spec(f"{name}[{i}]", item) for i, item in enumerate(empty)]
        return TupleSpec(name, items, type(empty))
    if empty.dtype.hasobject:
        return ObjectSpec(name, ())
    return ArraySpec(name, (), empty.shape[1:], empty.dtype)


def _flag(name: str, value: object) -> np.ndarray:
    return checks.flags(name, _scalar(name, value), ())


def _scalar(name: str, value: object) -> np.ndarray:
    """Check one of the scalars that `add_step` takes, and refuse a vector env's batch."""
    array = checks.numeric(name, value)
    if array.ndim:
        raise ValueError(
            f"add_step takes one environment's step, but {name} has shape {array.shape}. "
            "A batch could hold autoreset filler, so record a vector env with "
            "VectorRecordChunks(envs, 1, on_chunk=buffer.add)"
        )
    return array
