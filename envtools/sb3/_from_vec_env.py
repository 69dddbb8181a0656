"""An SB3 `VecEnv` as a Gymnasium vector env."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.vec_env import VecEnv

from envtools._data import checks
from envtools.sb3._recording import flags, require_vec_env
from envtools.sb3._spaces import delivered_space
from envtools.vector._base import BaseVectorEnv

_SB3_KEYS = ("terminal_observation", "TimeLimit.truncated")


def from_vec_env(venv: VecEnv) -> VectorEnv:
    """Present an SB3 `VecEnv` as a same-step `gymnasium.vector.VectorEnv`."""
    require_vec_env(venv)
    return SB3VectorEnv(venv)


class SB3VectorEnv(BaseVectorEnv):
    """The result of `from_vec_env`. The `VecEnv` is its `venv`."""

    def __init__(self, venv: VecEnv) -> None:
        spaces = delivered_space(venv), venv.action_space
        super().__init__(venv.num_envs, *spaces, venv.metadata, AutoresetMode.SAME_STEP)
        self.venv, self.render_mode = venv, venv.render_mode

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Reset all envs; a `VecEnv` cannot reset only some. Env `i` gets `seed + i`."""
        lanes, options = self._reset_arguments(checks.seed(seed), options)
        if len(lanes) < self.num_envs:
            raise ValueError(f"reset_mask must be all True for a VecEnv, got lanes {list(lanes)}")
        if seed is not None:
            self.venv.seed(lanes[0])
        if options:
            self.venv.set_options(options)
        obs, infos = self.venv.reset(), {}  # type: Any, dict[str, Any]
        for lane, info in enumerate(self.venv.unwrapped.reset_infos):
            self._add_info(infos, info, lane)
        self._ready = True
        return deepcopy(obs), infos  # VecFrameStack writes to the array that it last returned

    def step(self, actions: Any) -> Any:
        """Step every env."""
        self._check_ready()
        obs, rewards, dones, lane_infos = self.venv.step(np.asarray(actions))
        infos: dict[str, Any] = {}
        finals = []
        for lane, given in enumerate(lane_infos):
            info = {key: value for key, value in given.items() if key not in _SB3_KEYS}
            if dones[lane]:
                finals.append((lane, given.get("terminal_observation"), info))
                info = self.venv.unwrapped.reset_infos[lane]
            self._add_info(infos, info, lane)
        if finals:
            self._add_finals(infos, finals)
        return deepcopy(obs), np.array(rewards, np.float64), *flags(dones, lane_infos), infos

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env."""
        return tuple(self.venv.env_method(name, *args, **kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Read an attribute of every env."""
        return tuple(self.venv.get_attr(name))

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env, to one value or to a list of one for each."""
        for lane, value in enumerate(self._one_each(values)):
            self.venv.env_method("set_wrapper_attr", name, value, indices=lane)

    def render(self) -> tuple[Any, ...]:
        """Return every env's frame."""
        return tuple(self.venv.get_images())

    def close_extras(self, **kwargs: Any) -> None:
        """Close the `VecEnv`."""
        self.venv.close()
