"""How an SB3 `VecEnv` reports its steps."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import VecEnv

from envtools._data import checks, nest
from envtools._recording.decoder import Decoder
from envtools._recording.dialect import Dialect, StepResult
from envtools._recording.info import Info
from envtools.sb3._spaces import delivered_space

Infos: TypeAlias = Sequence[Mapping[str, Any]]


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


def require_vec_env(venv: object) -> None:
    """Refuse anything but a `VecEnv` on which every step is a real one."""
    if not isinstance(venv, VecEnv):
        raise TypeError(f"venv must be an SB3 VecEnv, got {checks.brief(venv)}")
    if keeps_filler(venv):
        raise ValueError(
            "venv has next-step filler, which only its own model can leave out; use the Gymnasium "
            "env itself, or one from envtools.make_vec"
        )


def vec_env_decoder(venv: VecEnv) -> Decoder:
    """Return a decoder that takes up a `VecEnv` where it now stands."""
    mode = AutoresetMode.NEXT_STEP if keeps_filler(venv) else AutoresetMode.SAME_STEP
    decoder = Decoder(SB3Dialect(venv), mode, delivered_space(venv), venv.num_envs)
    if mode is AutoresetMode.NEXT_STEP:
        decoder.waiting = venv.unwrapped.pending  # type: ignore[attr-defined]
    return decoder


class SB3Dialect(Dialect):
    """`dones` in place of two flags, and the rest in one info for each lane."""

    boundary_keys = ("terminal_observation", "TimeLimit.truncated")

    def __init__(self, venv: VecEnv) -> None:
        self.may_overwrite_final_obs = not getattr(venv.unwrapped, "copies_finals", False)

    def unpack(self, result: StepResult) -> tuple[object, object, object, object, Info]:
        obs, reward, dones, infos = result
        terminated, truncated = flags(dones, infos)
        for lane in truncated.nonzero()[0].tolist():
            if infos[lane].get("terminal_observation") is None:  # nothing to bootstrap from
                terminated[lane] = True
                truncated[lane] = False
        return obs, reward, terminated, truncated, infos

    def final_obs(self, obs: Any, info: Any, lanes: np.ndarray) -> object:
        finals = [item.get("terminal_observation") for item in info]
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
