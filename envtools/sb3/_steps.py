"""Reading a `VecEnv` for SB3's algorithms: its spaces, its decoder, and its conversion."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, MutableMapping
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from envtools._data import checks
from envtools._envs import conversion
from envtools._envs.conversion import IMMUTABLE, Converter
from envtools._envs.decoder import Decoder
from envtools._envs.dialect import SB3Dialect, delivered_space, keeps_filler, refuse_filler


@contextlib.contextmanager
def temporarily(target: object, **values: object) -> Iterator[None]:
    """Give an object other instance attributes while SB3's code runs, and leave no trace."""
    attributes = vars(target)
    before = {name: attributes[name] for name in values if name in attributes}
    try:
        attributes.update(values)
        yield
    finally:
        attributes.update(before)  # first, so that Ctrl-C cannot leave an attribute missing
        for name in values.keys() - before.keys():
            attributes.pop(name, None)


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


def refuse_offset_actions(env: object) -> None:
    """Refuse an env of any kind whose discrete actions do not count from 0, as a policy's do."""
    space = getattr(env, "single_action_space", getattr(env, "action_space", None))
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) and np.any(space.start):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec.tolist()
        cure = f"gym.spaces.{type(space).__name__}({sizes})"
        raise ValueError(
            f"SB3's policies choose actions that count from 0, and the action space is {space}. "
            "Wrap each single env, also for predict(): gym.wrappers.TransformAction(env, lambda "
            f"a: a + env.action_space.start, {cure}). Or pass a Gymnasium vector env "
            "through envtools.sb3.to_vec_env, which shifts the actions"
        )


def chosen_space(venv: VecEnv) -> spaces.Space[Any]:
    """Return the action space, allowing for SB3 choosing fractions even in a Box of integers."""
    space = venv.action_space
    if not isinstance(space, spaces.Box) or np.issubdtype(space.dtype, np.floating):
        return space
    dtype = np.result_type(space.low, np.float32).type
    return spaces.Box(space.low.astype(dtype), space.high.astype(dtype), dtype=dtype)


def require_vec_env(venv: Any) -> None:
    """Refuse anything but a `VecEnv` on which every step is a real one."""
    checks.instance("venv", venv, VecEnv, "an SB3 VecEnv")
    refuse_filler(venv)


def vec_env_decoder(venv: VecEnv) -> Decoder:
    """Return a decoder that takes up a `VecEnv` where it now stands."""
    mode = AutoresetMode.NEXT_STEP if keeps_filler(venv) else AutoresetMode.SAME_STEP
    decoder = Decoder(SB3Dialect(venv), mode, delivered_space(venv), venv.num_envs)
    if mode is AutoresetMode.NEXT_STEP:
        decoder.waiting = venv.unwrapped.pending  # type: ignore[attr-defined]
    return decoder


def convert_inside(venv: VecEnv) -> None:
    """Have the `DummyVecEnv` under `venv`, if there is one, convert what its envs return.

    On its own it would cast that in silence, and lose a final observation whose array the reset
    reuses. The class changes in place, since the user and any wrappers hold the object.
    """
    base = venv.unwrapped
    if type(base) is DummyVecEnv:
        vars(base).update(converter=Converter(base.observation_space))
        base.__class__ = ConvertingVecEnv


class ConvertingVecEnv(DummyVecEnv):
    """A `DummyVecEnv` whose envs are wrapped for the length of a call.

    Scripts reach into `envs[0]` and `envs[0].env`, so no wrapper may stay there.
    """

    converter: Converter
    copies_finals = True

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        """Set the attribute where `get_attr` finds it. SB3 sets it on the outermost wrapper."""
        self.env_method("set_wrapper_attr", attr_name, value, indices=indices)

    def reset(self) -> VecEnvObs:
        wrapped = [_Converted(env, lane, self.converter) for lane, env in enumerate(self.envs)]
        with temporarily(self, envs=wrapped):
            return super().reset()

    def step_wait(self) -> VecEnvStepReturn:
        """Give SB3's results, without the `deepcopy` calls that take as long as a small env."""
        for lane, own in enumerate(self.envs):
            env = _Converted(own, lane, self.converter)
            obs, self.buf_rews[lane], terminated, truncated, info = env.step(self.actions[lane])
            self.buf_dones[lane] = terminated or truncated
            # Copy first, since the reset may write into the very same info and arrays.
            is_flat = type(info) is dict and IMMUTABLE.issuperset(map(type, info.values()))
            info = self.buf_infos[lane] = info.copy() if is_flat else deepcopy(info)
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                info["terminal_observation"] = deepcopy(obs)
                obs, self.reset_infos[lane] = env.reset()
            self._save_obs(lane, obs)
        batch = self.buf_obs.get(None)  # type: ignore[call-overload]  # if the space has no parts
        obs = self._obs_from_buf() if batch is None or batch.dtype.hasobject else batch.copy()
        return obs, self.buf_rews.copy(), self.buf_dones.copy(), self.buf_infos.copy()


@dataclasses.dataclass(slots=True)
class _Converted:
    """The `reset` and `step` of one env, converted."""

    env: Any
    lane: int
    converter: Converter

    def reset(self, **kwargs: object) -> tuple[Any, Any]:
        obs, info = conversion.reset_result(self.env.reset(**kwargs), self.lane)
        return self.converter.convert(obs, self.lane), _writable(info)

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        if type(self.env) is Monitor:  # it reads the result, so convert below it
            monitor: Any = self.env
            inner = monitor.env
            try:
                monitor.env = _Converted(inner, self.lane, self.converter)
                return monitor.step(action)
            finally:
                monitor.env = inner
        result = self.env.step(action)
        obs, reward, terminated, truncated, info = self.converter.step(result, self.lane)
        obs = self.converter.convert(obs, self.lane)
        return obs, reward, terminated, truncated, _writable(info)


def _writable(info: Any) -> object:
    """Return an info in which `Monitor` and `DummyVecEnv` can set their keys."""
    if type(info) is dict:
        return info.copy()  # an env that reuses its dict would return those keys for ever after
    return info if isinstance(info, (dict, MutableMapping)) else dict(info or {})
