"""The vector env that `make_vec` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from envtools._data import arrays, checks, nest
from envtools._recording.resets import reset_needed
from envtools._recording.spaces import ARRAY_SPACES
from envtools.vector._base import BaseVectorEnv
from envtools.vector._block import Block, Description, Infos
from envtools.vector._workers import Workers


class BlockVectorEnv(BaseVectorEnv):
    """Envs stepped in blocks, here or in worker processes. It is also a context manager."""

    def __init__(self, lanes: Block | Workers, mode: AutoresetMode) -> None:
        self._lanes = lanes
        try:
            found = lanes.describe()
            _check_alike(found)
            observation_space, action_space, metadata, self.render_mode = found[0]
            super().__init__(len(found), observation_space, action_space, metadata, mode)
        except BaseException:
            lanes.close()
            raise
        self._array_actions = isinstance(action_space, ARRAY_SPACES)
        self._manual = mode is AutoresetMode.DISABLED
        self._ended = np.zeros(self.num_envs, bool)  # kept only if autoreset is disabled

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Reset all envs, or those of `options["reset_mask"]`. Env `i` gets `seed + i`."""
        seeds, options = self._reset_arguments(seed, options)
        self._ready = False
        obs, infos = self._lanes.reset(seeds, options)
        self._ended[list(seeds)] = False
        self._ready = True
        return obs, self._merged(infos)

    def step(self, actions: Any) -> Any:
        """Step every env. All that is returned is the caller's to keep."""
        if not self._ready:
            if isinstance(self._lanes, Workers) and not self.closed:
                self._lanes.check_usable()
            self._check_ready()
        if self._manual and self._ended.any():
            raise reset_needed(self._ended)
        if not (self._array_actions and type(actions) is np.ndarray and actions.ndim):
            actions = nest.apply(
                lambda x: arrays.as_numpy(x) if arrays.is_tensor(x) else x, actions
            )
            try:
                actions = list(iterate(self.action_space, actions))
            except (TypeError, KeyError, ValueError) as error:
                raise self._wrong_actions(actions) from error
        if len(actions) != self.num_envs:
            raise self._wrong_actions(actions)

        self._ready = False
        obs, reward, terminated, truncated, lane_infos, finals = self._lanes.step(actions)
        infos = self._merged(lane_infos) if lane_infos else {}
        if finals:
            self._add_finals(infos, finals)
        if self._manual:
            self._ended = terminated | truncated
        self._ready = True
        return obs, reward, terminated, truncated, infos

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute that is not one."""
        return tuple(self._call_some(range(self.num_envs), name, args, kwargs))

    def _call_some(
        self, lanes: Sequence[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Any]:
        self._check_open()
        results = dict(self._lanes.call(set(lanes), name, args, kwargs))
        return [results[lane] for lane in lanes]

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Read an attribute of every env."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env, to one value or to a list of one for each."""
        self._check_open()
        self._lanes.set_attr(name, self._one_each(values))

    def render(self) -> tuple[Any, ...]:
        """Return every env's frame."""
        return self.call("render")

    @property
    def np_random_seed(self) -> Any:
        """Every env's seed."""
        return self.call("np_random_seed")

    @property
    def np_random(self) -> Any:
        """Every env's random generator; a copy of it, if the env is in a worker."""
        return self.call("np_random")

    @np_random.setter
    def np_random(self, value: Any) -> None:
        self.set_attr("np_random", value)

    def close_extras(self, **kwargs: Any) -> None:
        """Close the envs, and end any workers."""
        self._ready, self.closed = False, True
        self._lanes.close()

    def _merged(self, lane_infos: Infos) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        for lane, info in lane_infos:
            self._add_info(infos, info, lane)
        return infos

    def _wrong_actions(self, actions: Any) -> ValueError:
        return ValueError(
            f"actions must be a batch from {self.action_space}, with one action for each of "
            f"{self.num_envs} envs, got {checks.brief(actions)}"
        )


def _check_alike(found: list[Description]) -> None:
    for lane, other in enumerate(found):
        for name in ("observation_space", "action_space"):
            if lane and getattr(other, name) != getattr(found[0], name):
                raise ValueError(
                    f"all envs must have one {name}, but env 0 has {getattr(found[0], name)} and "
                    f"env {lane} has {getattr(other, name)}"
                )
