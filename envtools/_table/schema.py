"""What a table's steps look like, and the checks on those that want to join them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from envtools._data import checks, nest
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.spec import owned, spec_of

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
    reset: bool | None  # if it is None, an unexpected `obs` marks a gap
    extras: Nest = ()


class EnvSteps(NamedTuple):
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
        fields: list[Any] = [nest.view(field, env) for field in self]
        return Step(*fields)


class Schema:
    """The structure, shapes and dtypes of a table's first step, which all others must have.

    Attributes:
        obs, action, extras: Nests with no rows.
        state: Likewise, or None if the first chunk had no recurrent state.
        structure: All those that are not None, by name, as files hold them.
    """

    def __init__(self, obs: Nest, action: Nest, extras: Nest, state: Nest | None = None) -> None:
        self.obs = obs
        self.action = action
        self.extras = extras
        self.state = state
        self.structure = {"obs": obs, "action": action, "extras": extras}
        if state is not None:
            self.structure["state"] = state
        data = (obs, action, extras)
        self.has_objects = any(leaf.dtype.hasobject for leaf in nest.leaves(data))
        self.step_bytes = nest.row_bytes(data)
        self._layout = nest.layout(data, 1)
        one_obs, one_action, one_extras = nest.view(nest.allocate(data, 1), (0, ...))
        self._obs_spec = spec_of("obs", one_obs, ())
        self._next_obs_spec = spec_of("next_obs", one_obs, ())
        self._action_spec = spec_of("action", one_action, ())
        self._extras_spec = spec_of("extras", one_extras, ())

    @classmethod
    def of_chunk(cls, chunk: Chunk) -> Schema:
        none = np.arange(0)
        state = None if chunk.state is None else nest.take(chunk.state, none)
        return cls(*nest.take_cells((chunk.obs, chunk.action, chunk.extras), none), state)

    @classmethod
    def of_step(cls, obs: object, action: object, extras: Mapping[str, object] | None) -> Schema:
        checks.instance("extras", extras, Mapping | None, "a dict")
        given = {"obs": obs, "action": action, "extras": extras or {}}
        return cls(*(spec_of(name, value, ()).zeros(0) for name, value in given.items()))

    def fits(self, chunk: Chunk) -> bool:
        """Tell whether a chunk's steps could join the table. Its state is not looked at."""
        return nest.layout((chunk.obs, chunk.action, chunk.extras), 2) == self._layout

    def check(
        self, chunk: Chunk, earlier: str = "the buffer's earlier data", *, with_state: bool = False
    ) -> None:
        """Refuse a chunk that does not fit, and name the field.

        `with_state` refuses a state unlike the first, too. A chunk may always have none, and no
        sequence then starts in it.
        """
        batch_axes = {} if self.fits(chunk) else {"obs": 2, "action": 2, "extras": 2}
        if with_state and chunk.state is not None:
            batch_axes["state"] = 1
        for name, lead in batch_axes.items():
            found, expected = getattr(chunk, name), getattr(self, name)
            if expected is None or nest.layout(found, lead) != nest.layout(expected, 1):
                wanted = "None" if expected is None else nest.describe(expected, 1)
                got = nest.describe(found, lead)
                raise ValueError(f"the chunk's {name} must be like {earlier}, {wanted}, got {got}")

    def check_steps(self, steps: EnvSteps) -> None:
        """Refuse steps that do not fit. They are rows of the same arrays, so one stands for all."""
        if (nest.layout(steps.obs, 1), nest.layout(steps.action, 1), {}) != self._layout:
            first = steps.of_env(0)
            self.checked_step(first.obs, first.action, 0, first.next_obs, False, False, False, None)

    def checked_step(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        reset: Any,
        extras: Any,
    ) -> Step:
        """Convert the arguments of `add_step`, or say which of them does not fit."""
        if type(reward) not in _REWARDS:
            reward = float(_scalar("reward", reward))
        if not (type(terminated) in _FLAGS and type(truncated) in _FLAGS):
            terminated = bool(checks.flags("terminated", _scalar("terminated", terminated), ()))
            truncated = bool(checks.flags("truncated", _scalar("truncated", truncated), ()))
        if reset is not None and type(reset) not in _FLAGS:
            reset = bool(checks.flags("reset", _scalar("reset", reset), ()))
        obs = self._obs_spec.convert(obs)
        if not terminated:
            next_obs = self._next_obs_spec.convert(next_obs)
        elif next_obs is None:
            next_obs = self._next_obs_spec.zeros()
        else:
            next_obs = nest.finite_finals(self._next_obs_spec.convert(next_obs), True)
        action = self._action_spec.convert(action)
        if extras is not None or self.extras:
            extras = self._extras_spec.convert({} if extras is None else extras)
        if self.has_objects:  # writing to a table copies only the references
            obs, action, next_obs, extras = nest.apply(owned, (obs, action, next_obs, extras or {}))
        return Step(obs, action, reward, next_obs, terminated, truncated, reset, extras or {})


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
