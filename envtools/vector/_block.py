"""The one stepping routine: a block of envs, in this process or in a worker."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from envtools._data import checks
from envtools._data.arrays import is_tensor
from envtools._data.spec import ARRAY_SPACES
from envtools._envs import conversion
from envtools._envs.conversion import IMMUTABLE, Converter
from envtools._envs.spaces import as_gymnasium, leaf_spaces
from envtools.vector._base import Final

Infos = list[tuple[int, dict[str, Any]]]  # the lanes that have an info, and that info
Actions = Sequence[object] | np.ndarray  # one for each env
LaneFunctions = Mapping[int, Callable[[Any], object]]  # for some lanes, what to call with the env
# One step of a block's envs: Gymnasium's five results, with the infos not yet merged, and finals.
BlockStep = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Infos, list[Final]]

NO_LANE = -1


class Description(NamedTuple):
    """What a vector env needs to know about one of its envs."""

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None


class LaneOptions(dict[int, dict[str, Any]]):
    """In place of the `options` of a reset: those of each lane. Empty ones are not passed on."""


def is_numeric(space: spaces.Space[Any]) -> bool:
    """Tell whether a batch from `space` is nothing but arrays of fixed shapes."""
    return all(isinstance(leaf, ARRAY_SPACES) for leaf in leaf_spaces(space))


class Stacker:
    """Batches observations as Gymnasium does, into memory that no env holds."""

    def __init__(self, space: spaces.Space[Any], first_lane: int = 0) -> None:
        self._space = space
        self._first_lane = first_lane
        self._converter = Converter(space)
        self._spec = self._converter.spec(())
        self._numeric = is_numeric(space)
        self._is_array = isinstance(space, ARRAY_SPACES)

    def __call__(self, items: list[Any]) -> Any:
        """Return a batch of one observation for each lane."""
        spec: Any = self._spec
        if self._is_array:
            # One call is several times quicker than one for each lane. What is ragged, of another
            # kind, or a tensor that NumPy refuses, is converted below.
            try:
                batch = np.array(items)
                same_kind = batch.dtype == spec.dtype or batch.dtype.kind == "f" == spec.dtype.kind
                if same_kind and batch.shape[1:] == spec.shape:
                    return batch.astype(spec.dtype, copy=False)
            except (ValueError, TypeError, RuntimeError):
                pass
        if self._numeric:
            batch = spec.zeros(len(items))
            for i, item in enumerate(items):
                self._converter.write(batch, i, item, self._first_lane + i)
            return batch
        lanes = enumerate(items, self._first_lane)
        items = [self._converter.convert(item, lane) for lane, item in lanes]
        out: Any = create_empty_array(self._space, len(items))
        return deepcopy(concatenate(self._space, items, out))


class Block:
    """Consecutive envs of a vector env, stepped one after another.

    Args:
        factories: A function that makes each env.
        mode: The autoreset mode.
        first_lane: The lane of the first env.
        running_lane: One integer, kept at the lane whose env is running, or at `NO_LANE`. In shared
            memory, it traces even a crash to its env.

    Attributes:
        descriptions: The spaces and so on of each env.
        stack: Turns the envs' observations into what `reset` and `step` return.
    """

    def __init__(
        self,
        factories: Sequence[Callable[[], object]],
        mode: AutoresetMode,
        first_lane: int = 0,
        running_lane: memoryview | None = None,
    ) -> None:
        self._first_lane = first_lane
        self._running_lane = running_lane or [NO_LANE]
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._envs: list[gymnasium.Env[Any, Any]] = []
        seen = set()
        try:
            for lane, factory in enumerate(factories, first_lane):
                self._running_lane[0] = lane
                env = as_gymnasium(factory(), "an env id, or a function that returns an Env")
                if id(env.unwrapped) in seen:
                    raise ValueError(f"env must make a new Env on each call, got {env} twice")
                seen.add(id(env.unwrapped))
                self._envs.append(env)
        except BaseException:
            with contextlib.suppress(Exception):
                self.close()
            raise
        self._running_lane[0] = NO_LANE
        self.descriptions = [
            Description(e.observation_space, e.action_space, dict(e.metadata), e.render_mode)
            for e in self._envs
        ]
        space = self._envs[0].observation_space
        self._converter = Converter(space)
        self.stack: Callable[[list[Any]], Any] = Stacker(space, first_lane)
        self._obs: list[Any] = [None] * len(self._envs)
        self._needs_reset = [False] * len(self._envs)

    def reset(
        self, seeds: dict[int, int | None], options: dict[str, Any] | None
    ) -> tuple[Any, Infos]:
        """Reset those lanes of `seeds` that are in this block."""
        infos = []
        for i, env in enumerate(self._envs):
            lane = self._first_lane + i
            if lane in seeds:
                self._running_lane[0] = lane
                if isinstance(options, LaneOptions):
                    keywords = {"options": options[lane]} if options[lane] else {}
                else:
                    keywords = {"options": copy(options)}  # an env may pop what it reads
                result = env.reset(seed=seeds[lane], **keywords)
                self._obs[i], info = conversion.reset_result(result, lane)
                self._needs_reset[i] = False
                if info:
                    infos.append((lane, _snapshot(info)))
        self._running_lane[0] = NO_LANE
        return self.stack(self._obs), infos

    def step(self, actions: Actions) -> BlockStep:
        """Step each env with its action, or reset it if next-step mode has that due."""
        count = len(self._envs)
        rewards = np.zeros(count)
        terminations = np.zeros(count, bool)
        truncations = np.zeros(count, bool)
        infos = []
        finals = []
        # Locals, as this loop runs for every step of every env.
        running_lane, needs_reset, observations = self._running_lane, self._needs_reset, self._obs
        for i, env in enumerate(self._envs):
            lane = running_lane[0] = self._first_lane + i
            if needs_reset[i]:  # filler: the action is ignored
                needs_reset[i] = False
                obs, info = conversion.reset_result(env.reset(), lane)
            else:
                result = env.step(actions[i])
                try:
                    obs, reward, terminated, truncated, info = result
                except (TypeError, ValueError):
                    raise conversion.step_error(result, lane) from None
                if terminated or truncated or type(reward) is not float:  # others need no check
                    obs, reward, terminated, truncated, info = self._converter.step(result, lane)
                rewards[i] = reward
                if terminated or truncated:
                    terminations[i] = terminated
                    truncations[i] = truncated
                    if self._same_step:
                        # Copy first, since the reset may write into the very same arrays.
                        obs = self._converter.convert(obs, lane)
                        obs = obs.copy() if type(obs) is np.ndarray else deepcopy(obs)
                        finals.append((lane, obs, _snapshot(info) if info else {}))
                        obs, info = conversion.reset_result(env.reset(), lane)
                    else:
                        needs_reset[i] = True
            observations[i] = obs
            if info:
                infos.append((lane, _snapshot(info)))
        self._running_lane[0] = NO_LANE
        return self.stack(self._obs), rewards, terminations, truncations, infos, finals

    def apply(self, functions: LaneFunctions) -> dict[int, Any]:
        """Run the function of each lane that is in this block, and return the results by lane."""
        results = {}
        for lane, env in enumerate(self._envs, self._first_lane):
            if lane in functions:
                self._running_lane[0] = lane
                results[lane] = functions[lane](env)
        self._running_lane[0] = NO_LANE
        return results

    def close(self) -> None:
        """Close every env, even if one of them raises."""
        envs = self._envs
        self._envs = []
        with contextlib.ExitStack() as stack:
            for env in reversed(envs):
                stack.callback(env.close)


def _snapshot(info: Any) -> dict[str, Any]:
    """Return an info as a dict that the env cannot change later."""
    if not isinstance(info, (dict, Mapping)):
        problem = f"the env's info must be a dict, got {checks.brief(info)}; return {{}} for none"
        raise conversion.ConversionError(problem, None)
    result = dict(info)
    for key, value in result.items():  # `_copied` alone would slow light envs by a sixth
        if type(value) not in IMMUTABLE:
            result[key] = _copied(value, (id(info),))
    return result


def _copied(value: Any, outer_ids: tuple[int, ...]) -> object:
    """Copy the containers, arrays and tensors in a value, which an env may be about to reuse.

    Other objects are left alone, unlike in `deepcopy`: they may be huge, or refuse to be copied.
    `outer_ids` are those of the containers around the value. One inside itself becomes `...`.
    """
    if type(value) in IMMUTABLE:
        return value
    if isinstance(value, (np.ndarray, set, deque, bytearray)):
        return value.copy()
    if id(value) in outer_ids:
        return ...
    outer_ids = (*outer_ids, id(value))
    if isinstance(value, dict):
        result = copy(value)  # a subclass keeps its type
        dict.update(result, {key: _copied(item, outer_ids) for key, item in value.items()})
        return result
    if type(value) in (list, tuple):
        return type(value)([_copied(item, outer_ids) for item in value])
    return value.detach().clone() if is_tensor(value) else value
