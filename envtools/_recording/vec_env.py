"""How a Stable-Baselines3 `VecEnv` reports its steps. This imports neither SB3 nor torch."""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from envtools._data import nest
from envtools._recording.dialect import STAND_IN_ADVICE, Dialect, StepResult
from envtools._recording.info import Info

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

Infos: TypeAlias = Sequence[Mapping[str, Any]]

_MODULE = "stable_baselines3.common.vec_env"


def is_vec_env(env: object) -> bool:
    """Tell whether `env` is a `VecEnv`. If SB3 was never imported, it cannot be one."""
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(env, module.VecEnv)


def for_each_lane(infos: Infos, num_lanes: int) -> Infos:
    """Return an info for each lane. A hand-written `VecEnv` may give none at all on most steps."""
    if len(infos):
        return infos
    return [{} for _ in range(num_lanes)]


def flags(dones: ArrayLike, infos: Infos) -> tuple[np.ndarray, np.ndarray]:
    """Split SB3's `dones` into `terminated` and `truncated`."""
    terminated = np.array(dones, bool)
    truncated = np.zeros(len(infos), bool)
    for lane in terminated.nonzero()[0].tolist():
        if infos[lane].get("TimeLimit.truncated", False):
            terminated[lane] = False
            truncated[lane] = True
    return terminated, truncated


def keeps_filler(venv: VecEnv) -> bool:
    """Tell whether a finished env spends the next step on its reset, unlike any of SB3's own."""
    return getattr(venv.unwrapped, "keeps_filler", False)


def refuse_filler(venv: VecEnv) -> None:
    """Raise unless every step of the `VecEnv` is a real one."""
    if keeps_filler(venv):
        raise ValueError(
            "venv has next-step filler, which only its own model can leave out; use the Gymnasium "
            "env itself, or one from envtools.make_vec"
        )


def delivered_space(venv: VecEnv) -> spaces.Space[Any]:
    """Return the observation space, allowing for `VecNormalize` turning integers into floats."""
    space = venv.observation_space
    normalizer = sys.modules[_MODULE].unwrap_vec_normalize(venv)
    if normalizer is None or not normalizer.norm_obs:
        return space
    if isinstance(space, spaces.Dict):
        keys = normalizer.norm_obs_keys or ()
        return spaces.Dict([(k, _floats(s) if k in keys else s) for k, s in space.items()])
    return _floats(space)


def _floats(space: spaces.Space[Any]) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, space.shape, np.float32)


class VecEnvDialect(Dialect):
    """`dones` in place of two flags, and the rest in one info for each lane."""

    boundary_keys = ("terminal_observation", "TimeLimit.truncated")
    no_final_obs_advice = STAND_IN_ADVICE

    def __init__(self, venv: VecEnv) -> None:
        self._base = venv.unwrapped
        self.may_overwrite_final_obs = not getattr(self._base, "copies_finals", False)

    def unpack(self, result: StepResult) -> tuple[object, object, object, object, Info]:
        obs, reward, dones, infos = result
        infos = for_each_lane(infos, len(dones))
        return obs, reward, *flags(dones, infos), infos

    def final_obs(self, obs: Any, info: Any, lanes: np.ndarray) -> list[object]:
        if getattr(self._base, "has_stand_ins", False):
            self.may_overwrite_final_obs = False  # or a stand-in would look overwritten
        return [item.get("terminal_observation") for item in info]


class SB3Dialect(VecEnvDialect):
    """Does as SB3's algorithms do: an ending with no final observation is a termination."""

    def unpack(self, result: StepResult) -> tuple[object, object, object, object, Info]:
        obs, reward, dones, infos = result
        infos = for_each_lane(infos, len(dones))
        terminated, truncated = flags(dones, infos)
        for lane in truncated.nonzero()[0].tolist():
            if infos[lane].get("terminal_observation") is None:  # nothing to bootstrap from
                terminated[lane] = True
                truncated[lane] = False
        return obs, reward, terminated, truncated, infos

    def final_obs(self, obs: Any, info: Any, lanes: np.ndarray) -> list[object]:
        finals = super().final_obs(obs, info, lanes)
        for lane in lanes.tolist():
            if finals[lane] is None:
                warnings.warn(
                    "the VecEnv ended an episode without info['terminal_observation'], so it is "
                    "taken as terminated, with the next episode's first observation as next_obs",
                    RuntimeWarning,
                    stacklevel=5,
                )
                finals[lane] = nest.apply(operator.itemgetter(lane), obs)
                self.may_overwrite_final_obs = False  # or the stand-in would look overwritten
        return finals
