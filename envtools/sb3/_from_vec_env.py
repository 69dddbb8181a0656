"""An SB3 `VecEnv` as a Gymnasium vector env."""

from __future__ import annotations

import operator
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv

from envtools._data import checks, nest
from envtools._recording.dialect import GymnasiumDialect
from envtools.sb3._dialect import require_vec_env, vec_env_decoder
from envtools.vector._base import BaseVectorEnv


def from_vec_env(venv: VecEnv) -> VectorEnv:
    """Present an SB3 `VecEnv` as a same-step `gymnasium.vector.VectorEnv`.

    Args:
        venv: The `VecEnv`, with any wrappers.

    Returns:
        The vector env. It cannot reset only some of its envs, and closing it closes `venv`.
    """
    require_vec_env(venv)
    return SB3VectorEnv(venv)


class SB3VectorEnv(BaseVectorEnv):
    """The result of `from_vec_env`. The `VecEnv` is its `venv`."""

    _step_dialect = GymnasiumDialect  # nothing is known about the envs inside

    def __init__(self, venv: VecEnv) -> None:
        self._decoder = vec_env_decoder(venv)
        space = self._decoder.observation_space
        super().__init__(venv.num_envs, space, venv.action_space, venv.metadata, self._decoder.mode)
        self.venv = venv
        self.render_mode = venv.render_mode

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Reset all envs; a `VecEnv` cannot reset only some. Env `i` gets `seed + i`."""
        lanes, options = self._reset_arguments(checks.seed(seed), options)
        if len(lanes) < self.num_envs:
            raise ValueError(f"reset_mask must be all True for a VecEnv, got lanes {list(lanes)}")
        if seed is not None:
            self.venv.seed(lanes[0])
        if options:
            self.venv.set_options(options)
        obs = self.venv.reset()
        infos: dict[str, Any] = {}
        for lane, info in enumerate(self.venv.unwrapped.reset_infos):
            self._add_info(infos, info, lane)
        self._ready = True
        return deepcopy(obs), infos  # VecFrameStack writes to the array that it last returned

    def step(self, actions: Any) -> Any:
        """Step every env."""
        self._check_ready()
        step = self._decoder.decode(self.venv.step(np.asarray(actions)))
        lane_infos = self._decoder.lane_infos(step)
        finals = []
        for i, lane in enumerate(step.ended_lanes.tolist()):
            final_obs = nest.apply(operator.itemgetter(i), step.final_obs)
            finals.append((lane, final_obs, lane_infos[lane]))
            lane_infos[lane] = self.venv.unwrapped.reset_infos[lane]
        infos: dict[str, Any] = {}
        for lane, info in enumerate(lane_infos):
            self._add_info(infos, info, lane)
        if finals:
            self._add_finals(infos, finals)
        reward = step.reward.astype(np.float64)
        return deepcopy(step.obs), reward, step.terminated, step.truncated, infos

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
