"""The one stepping routine: a block of envs, in this process or in a worker."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from envtools._recording.legacy import as_gymnasium
from envtools._recording.spaces import ARRAY_SPACES, leaf_spaces
from envtools.vector._base import Final

Infos = list[tuple[int, dict[str, Any]]]  # the lanes that have an info, and that info
Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Infos, list[Final]]

_CONTAINERS = (dict, np.ndarray, list, tuple, set)


class Description(NamedTuple):
    """What a vector env needs to know about one of its envs."""

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None


def is_numeric(space: spaces.Space[Any]) -> bool:
    """Tell whether a batch from `space` is nothing but arrays of fixed shapes."""
    return all(isinstance(leaf, ARRAY_SPACES) for leaf in leaf_spaces(space))


class Stacker:
    """Batches observations as Gymnasium does, into memory that no env holds."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space, self._numeric = space, is_numeric(space)
        self._plain = isinstance(space, ARRAY_SPACES)
        self._dtype, self._shape = space.dtype, space.shape

    def __call__(self, items: list[Any]) -> Any:
        if self._plain:
            batch = np.array(items)
            if batch.dtype == self._dtype and batch.shape[1:] == self._shape:
                return batch
        out: Any = create_empty_array(self._space, len(items))
        out = concatenate(self._space, items, out)
        return out if self._numeric else deepcopy(out)


class Block:
    """Envs `first`, `first + 1`, ... of a vector env, stepped one after another.

    `cursor[0]` is kept at the env that is running, or -1, so that even a crash can be traced to it.
    `stack` turns the block's observations into what `reset` and `step` return.
    """

    def __init__(
        self, factories: Sequence[Callable[[], Any]], first: int, mode: AutoresetMode, cursor: Any
    ) -> None:
        self._first, self._cursor = first, cursor
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._envs: list[gymnasium.Env[Any, Any]] = []
        seen = set()
        try:
            for lane, factory in enumerate(factories, first):
                cursor[0] = lane
                env = as_gymnasium(factory(), "an env id, or a function that returns an Env")
                if id(env.unwrapped) in seen:
                    raise ValueError(f"env must make a new Env on each call, got {env} twice")
                seen.add(id(env.unwrapped))
                self._envs.append(env)
        except BaseException:
            with contextlib.suppress(Exception):
                self.close()
            raise
        cursor[0] = -1
        self.stack: Callable[[list[Any]], Any] = Stacker(self._envs[0].observation_space)
        self._obs: list[Any] = [None] * len(self._envs)
        self._due: set[int] = set()  # the envs that ended, and have not been reset yet

    def describe(self) -> list[Description]:
        return [
            Description(
                env.observation_space, env.action_space, dict(env.metadata), env.render_mode
            )
            for env in self._envs
        ]

    def reset(
        self, seeds: dict[int, int | None], options: dict[str, Any] | None
    ) -> tuple[Any, Infos]:
        """Reset those lanes of `seeds` that are in this block."""
        infos = []
        for i, env in enumerate(self._envs):
            if (lane := self._first + i) in seeds:
                self._cursor[0] = lane
                self._obs[i], info = env.reset(seed=seeds[lane], options=options)
                self._due.discard(i)
                if info:
                    infos.append((lane, _snapshot(info)))
        self._cursor[0] = -1
        return self.stack(self._obs), infos

    def step(self, actions: Sequence[Any] | np.ndarray) -> Step:
        """Step each env with its action, or reset it if next-step mode has that due."""
        first, cursor, due, observations = self._first, self._cursor, self._due, self._obs
        count = len(observations)
        rewards, terminations = np.zeros(count), np.zeros(count, bool)
        truncations = np.zeros(count, bool)
        infos, finals = [], []
        for i, (env, action) in enumerate(zip(self._envs, actions, strict=False)):
            cursor[0] = first + i
            if due and i in due:
                due.remove(i)
                obs, info = env.reset()
            else:
                obs, rewards[i], terminated, truncated, info = env.step(action)
                if terminated or truncated:
                    terminations[i], truncations[i] = terminated, truncated
                    if self._same_step:
                        # The env may write its next observation into the very same array.
                        final = obs.copy() if type(obs) is np.ndarray else deepcopy(obs)
                        finals.append((first + i, final, _snapshot(info) if info else {}))
                        obs, info = env.reset()
                    else:
                        due.add(i)
            observations[i] = obs
            if info:
                infos.append((first + i, _snapshot(info)))
        cursor[0] = -1
        return self.stack(observations), rewards, terminations, truncations, infos, finals

    def call(
        self, lanes: set[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[tuple[int, Any]]:
        results = []
        for lane, env in enumerate(self._envs, self._first):
            if lane in lanes:
                self._cursor[0] = lane
                found = env.get_wrapper_attr(name)
                results.append((lane, found(*args, **kwargs) if callable(found) else found))
        self._cursor[0] = -1
        return results

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        """Give each env its value from those of all lanes."""
        for lane, env in enumerate(self._envs, self._first):
            self._cursor[0] = lane
            env.set_wrapper_attr(name, values[lane])
        self._cursor[0] = -1

    def close(self) -> None:
        """Close every env, even if one of them raises."""
        envs, self._envs = self._envs, []
        with contextlib.ExitStack() as stack:
            for env in reversed(envs):
                stack.callback(env.close)


def _snapshot(info: dict[str, Any]) -> dict[str, Any]:
    """Copy the containers and arrays of an info, which the env may be about to reuse."""
    result = dict(info)
    for key, value in info.items():
        if isinstance(value, _CONTAINERS):
            result[key] = _copied(value)
    return result


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return _snapshot(value)
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.copy() if isinstance(value, (np.ndarray, set)) else value
