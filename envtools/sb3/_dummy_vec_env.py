"""Applying the conversion rule inside a `DummyVecEnv`, which would cast in silence."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from envtools._recording import conversion
from envtools._recording.conversion import Converter

Result = TypeVar("Result")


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
        return self._converting(super().reset)

    def step_wait(self) -> VecEnvStepReturn:
        return self._converting(super().step_wait)

    def _converting(self, method: Callable[[], Result]) -> Result:
        envs = self.envs
        lanes: list[Any] = [_Lane(env, lane, self) for lane, env in enumerate(envs)]
        try:
            self.envs = lanes
            return method()
        finally:
            self.envs = envs


class _Lane:
    """The `reset` and `step` of one env, converted."""

    __slots__ = ("env", "lane", "venv")

    def __init__(self, env: Any, lane: int, venv: ConvertingVecEnv) -> None:
        self.env = env
        self.lane = lane
        self.venv = venv

    def reset(self, **kwargs: object) -> tuple[object, object]:
        obs, info = conversion.reset_result(self.env.reset(**kwargs), self.lane)
        return self.venv.converter.convert(obs, self.lane), _writable(info)

    def step(self, action: np.ndarray) -> tuple[object, ...]:
        env = self.env
        if type(env) is Monitor:  # it reads the result, so convert below it
            inner = env.env
            try:
                env.env = _Lane(inner, self.lane, self.venv)  # type: ignore[assignment]
                return env.step(action)
            finally:
                env.env = inner
        result = env.step(action)
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise conversion.step_error(result, self.lane) from None
        if type(reward) not in conversion.PLAIN_REWARDS:
            reward = conversion.reward(reward, self.lane)
        if obs is None and (terminated or truncated):
            obs = self.venv.converter.stand_in(terminated, self.lane)
            self.venv.has_stand_ins = True
        obs = self.venv.converter.convert(obs, self.lane)
        return obs, reward, bool(terminated), bool(truncated), _writable(info)


def _writable(info: Any) -> object:
    """Return an info in which `Monitor` and `DummyVecEnv` can set their keys."""
    if isinstance(info, (dict, MutableMapping)):
        return info
    return {} if info is None else dict(info)
