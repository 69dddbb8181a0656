"""Decoding the steps of a `VecEnv` for SB3's algorithms."""

from __future__ import annotations

from collections.abc import MutableMapping
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from envtools._data import checks
from envtools._envs import conversion
from envtools._envs.conversion import Converter
from envtools._envs.decoder import Decoder
from envtools._envs.dialect import (
    Infos,
    SB3Dialect,
    delivered_space,
    flags,
    keeps_filler,
    refuse_filler,
)

# The spaces that SB3 can work with, and those that its envs really deliver.


def zero_based(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """Return `space` with every discrete part counting from 0, as SB3 assumes that they do."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, zero_based(inner)) for key, inner in space.items()])
    if isinstance(space, spaces.Discrete) and space.start:
        return spaces.Discrete(space.n)
    if isinstance(space, spaces.MultiDiscrete) and space.start.any():
        return spaces.MultiDiscrete(space.nvec, np.dtype(space.dtype).type)
    return space


def shifted(space: spaces.Space[Any], value: Any, sign: int) -> Any:
    """Move a value from `space` to `zero_based(space)` with a `sign` of -1, and back with 1."""
    if isinstance(space, spaces.Dict):
        return {key: shifted(inner, value[key], sign) for key, inner in space.items()}
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return value + space.start if sign > 0 else value - space.start
    return value


def chosen_space(venv: VecEnv) -> spaces.Space[Any]:
    """Return the action space, allowing for SB3 choosing fractions even in a Box of integers."""
    space = venv.action_space
    if not isinstance(space, spaces.Box) or np.issubdtype(space.dtype, np.floating):
        return space
    dtype = np.result_type(space.low, np.float32).type
    return spaces.Box(space.low.astype(dtype), space.high.astype(dtype), dtype=dtype)


__all__ = ["Infos", "flags", "keeps_filler", "require_vec_env", "vec_env_decoder"]


def require_vec_env(venv: object) -> None:
    """Refuse anything but a `VecEnv` on which every step is a real one."""
    if not isinstance(venv, VecEnv):
        raise TypeError(f"venv must be an SB3 VecEnv, got {checks.brief(venv)}")
    refuse_filler(venv)


def vec_env_decoder(venv: VecEnv) -> Decoder:
    """Return a decoder that takes up a `VecEnv` where it now stands."""
    mode = AutoresetMode.NEXT_STEP if keeps_filler(venv) else AutoresetMode.SAME_STEP
    decoder = Decoder(SB3Dialect(venv), mode, delivered_space(venv), venv.num_envs)
    if mode is AutoresetMode.NEXT_STEP:
        decoder.waiting = venv.unwrapped.pending  # type: ignore[attr-defined]
    return decoder


# Applying the conversion rule inside a `DummyVecEnv`, which would cast in silence.


_IMMUTABLE = conversion.PLAIN_REWARDS | {str, type(None), np.bool_}


def convert_inside(venv: VecEnv, *, allow_loss: bool) -> None:
    """Have the `DummyVecEnv` under `venv`, if there is one, convert what its envs return.

    Loss is allowed only while everything that uses the envs allows it.
    """
    base = venv.unwrapped
    if isinstance(base, ConvertingVecEnv):
        base.converter.allows_loss &= allow_loss
    elif type(base) is DummyVecEnv:
        converter = Converter(base.observation_space)
        converter.allows_loss = allow_loss
        vars(base).update(converter=converter)
        base.__class__ = ConvertingVecEnv


class ConvertingVecEnv(DummyVecEnv):
    """A `DummyVecEnv` whose envs are wrapped for the length of a call.

    Scripts reach into `envs[0]` and `envs[0].env`, so no wrapper may stay there.

    Attributes:
        has_stand_ins: An env has ended on None, and a blank observation has taken its place.
    """

    converter: Converter
    has_stand_ins = False

    def reset(self) -> VecEnvObs:
        envs = self.envs
        lanes: list[Any] = [_Lane(env, lane, self) for lane, env in enumerate(envs)]
        try:
            self.envs = lanes
            return super().reset()
        finally:
            self.envs = envs

    def step_wait(self) -> VecEnvStepReturn:
        """Give SB3's results, without the `deepcopy` calls that take as long as a small env."""
        for lane, env in enumerate(self.envs):
            obs, reward, terminated, truncated, info = _step(env, self.actions[lane], lane, self)
            ended = terminated or truncated
            self.buf_rews[lane] = reward
            self.buf_dones[lane] = ended
            self.buf_infos[lane] = info
            info["TimeLimit.truncated"] = truncated and not terminated
            if ended:
                info["terminal_observation"] = obs
                obs, self.reset_infos[lane] = _Lane(env, lane, self).reset()
            self._save_obs(lane, obs)
        infos = [_independent(info) for info in self.buf_infos]
        return self._obs_from_buf(), self.buf_rews.copy(), self.buf_dones.copy(), infos

    def _obs_from_buf(self) -> VecEnvObs:
        if self.keys != [None]:  # None is the key of a space that has no parts
            return super()._obs_from_buf()
        (batch,) = self.buf_obs.values()
        if batch.dtype.hasobject:
            return super()._obs_from_buf()
        return batch.copy()


class _Lane:
    """The `reset` and `step` of one env, converted."""

    __slots__ = ("env", "lane", "venv")

    def __init__(self, env: Any, lane: int, venv: ConvertingVecEnv) -> None:
        self.env = env
        self.lane = lane
        self.venv = venv

    def reset(self, **kwargs: object) -> tuple[Any, Any]:
        obs, info = conversion.reset_result(self.env.reset(**kwargs), self.lane)
        return self.venv.converter.convert(obs, self.lane), _writable(info)

    def step(self, action: np.ndarray) -> tuple[object, ...]:
        return _step(self.env, action, self.lane, self.venv)


def _step(env: Any, action: np.ndarray, lane: int, venv: ConvertingVecEnv) -> tuple[Any, ...]:
    """Step one env, and convert what it returns."""
    if type(env) is Monitor:  # it reads the result, so convert below it
        inner = env.env
        try:
            env.env = _Lane(inner, lane, venv)  # type: ignore[assignment]
            return env.step(action)
        finally:
            env.env = inner
    obs, reward, terminated, truncated, info = venv.converter.step(env.step(action), lane)
    venv.has_stand_ins = venv.converter.has_stand_ins
    return venv.converter.convert(obs, lane), reward, terminated, truncated, _writable(info)


def _independent(info: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of an info that the env cannot change later."""
    if type(info) is dict and _IMMUTABLE.issuperset(map(type, info.values())):
        return info.copy()
    return deepcopy(info)


def _writable(info: Any) -> object:
    """Return an info in which `Monitor` and `DummyVecEnv` can set their keys."""
    if isinstance(info, (dict, MutableMapping)):
        return info
    return {} if info is None else dict(info)
