"""A Gymnasium vector env as an SB3 `VecEnv`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeAlias, TypeVar, cast

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from envtools._data import checks, nest
from envtools._data.nest import Nest
from envtools._envs import conversion, modes
from envtools._envs.decoder import Decoder, VectorStep
from envtools._envs.dialect import probe_reset_mask
from envtools._envs.info import split_infos
from envtools._recording.scores import ScoreTracker, lanes_with_reporter
from envtools.sb3._steps import refuse_offset_actions, shifted, temporarily, zero_based
from envtools.vector._adapters import as_vector_env, is_foreign, needs_adapter
from envtools.vector._block import LaneOptions
from envtools.vector._env import BlockVectorEnv

Env: TypeAlias = gymnasium.Env[Any, Any]
AnyEnv: TypeAlias = Env | VectorEnv | VecEnv  # what the algorithms take
Result = TypeVar("Result")
_OPEN_KINDS = (SyncVectorEnv, BlockVectorEnv)  # whose single envs `_apply` can reach


def _apply(base: Any, lanes: list[int], function: Callable[[Env], Result]) -> list[Result]:
    """Run `function` on the envs in `lanes`, wherever they live.

    Pass a lambda or an inner function. Those are pickled by value, so a worker need not import
    this package, and torch with it.
    """
    if isinstance(base, SyncVectorEnv):
        return [function(base.envs[lane]) for lane in lanes]
    return base._apply(lanes, function)


def _reset_with(reset: Callable[..., Any], own: dict[str, Any], **given: Any) -> Any:
    """Reset a single env with its `own` options, in place of those that its vector env gives."""
    return reset(**given | {"options": own or None})


def to_vec_env(envs: object, *, autoreset_mode: AutoresetMode | str | None = None) -> VecEnv:
    """Present any Gymnasium vector env as an SB3 `VecEnv`, with episode statistics.

    SB3 needs a real step from every env on every step, so unless the env is same-step, finished
    envs are reset with `reset_mask`. Where that does not work, this raises. To find out, it tries a
    step and a masked reset on an env of an unknown kind. That reset must also cancel a pending
    autoreset.

    It adds `info["episode"]` unless the envs report it themselves. On `make_atari` that holds the
    score of the whole game.

    Discrete spaces are shown as counting from 0, which SB3 assumes. For `Discrete(3, start=25)` the
    env gets 25 to 27 while `predict` gives 0 to 2, so this warns. Evaluate through `to_vec_env`
    too, or add the start yourself.

    `set_options` takes a dict for each env on `make_vec`, `SyncVectorEnv`, and `AsyncVectorEnv`
    with shared memory. Other vector envs take one dict for all. `AsyncVectorEnv` cannot call a
    method of only some envs, which HER needs.

    Args:
        envs: A `gymnasium.vector.VectorEnv`, or any vector env that `as_vector_env` takes.
        autoreset_mode: How it resets, if it does not declare that itself.

    Returns:
        The `VecEnv`. Closing it closes `envs`.
    """
    return _bridge(envs, autoreset_mode, allows_filler=False)


def _bridge(envs: Any, autoreset_mode: AutoresetMode | str | None, allows_filler: bool) -> VecEnv:
    """Do `to_vec_env`. If filler is allowed, a next-step env keeps it unless masks surely work."""
    if needs_adapter(envs, autoreset_mode):
        envs = as_vector_env(envs, autoreset_mode=autoreset_mode)
        autoreset_mode = None
    checks.instance("envs", envs, VectorEnv, "a gymnasium.vector.VectorEnv")
    decoder = Decoder.for_env(envs, autoreset_mode)
    dialect: Any = decoder.dialect  # a Gymnasium one, as `envs` is

    fault = None  # why finished envs cannot be reset with a mask
    if decoder.mode is AutoresetMode.NEXT_STEP:
        for wrapper in modes.layers(envs):
            if isinstance(wrapper, (NormalizeObservation, NormalizeReward)) and envs.num_envs > 1:
                fault = f"has {type(wrapper).__name__}, which cannot reset only some of the envs"
        if decoder.keeps_pending:
            fault = "resets a finished env again after a reset_mask, as shared_memory is off"
        if allows_filler and (fault or not dialect.is_trusted):
            return GymnasiumVecEnv(envs, decoder, keeps_filler=True)

    venv = GymnasiumVecEnv(envs, decoder, keeps_filler=False)
    if decoder.mode is not AutoresetMode.SAME_STEP and not fault and not dialect.is_trusted:
        action = deepcopy(envs.action_space).sample()  # from a copy, to leave its generator alone
        outcome = probe_reset_mask(dialect, decoder.converter.spec((envs.num_envs,)), [action])
        if outcome in ("refused", "resets every lane"):
            fault = "refuses or ignores reset_mask"
    if fault:
        raise ValueError(
            f"{envs} is in {decoder.mode} and {fault}, so it cannot give SB3 a real step from "
            "every env. Pass a next-step env straight to envtools.sb3.PPO, A2C or "
            "RecurrentPPO, which leave the filler steps out, or build it with envtools.make_vec"
        )
    return venv


def wrap_for_model(env: Any, verbose: int, monitor_wrapper: bool, *, allows_filler: bool) -> VecEnv:
    """Do as an algorithm's `_wrap_env`, also for a vector env of a kind that SB3 does not take."""
    refuse_offset_actions(env)
    if not isinstance(env, VecEnv) and (isinstance(env, VectorEnv) or is_foreign(env)):
        env = _bridge(env, None, allows_filler)
    return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)


class GymnasiumVecEnv(VecEnv):
    """The result of `to_vec_env`.

    Attributes:
        vector_env: The Gymnasium env.
        keeps_filler: A finished env spends the next step on its reset, which the learner must
            leave out. Only the on-policy algorithms of envtools ask for that.
        copies_finals: Readers need not doubt its final observations, as its decoder has.
    """

    _acts_as_dummy = False  # as on `DummyVecEnv`, no space is shifted and no episode is reported

    def __init__(self, envs: VectorEnv, decoder: Decoder, *, keeps_filler: bool) -> None:
        decoder.dialect.check_setup(decoder.mode, ())
        self.vector_env = envs
        self.keeps_filler = keeps_filler
        self.copies_finals = True
        self._decoder = decoder
        self._base: Any = modes.layers(envs)[-1]
        self._space = envs.single_observation_space
        count = envs.num_envs
        if self._acts_as_dummy:
            super().__init__(count, self._space, envs.single_action_space)
        else:
            super().__init__(count, zero_based(self._space), zero_based(envs.single_action_space))
        self.metadata.update(envs.metadata)
        self.metadata.pop("autoreset_mode", None)  # that of `envs` does not hold for a VecEnv
        self._shift_obs = self.observation_space != self._space
        self._shift_actions = self.action_space != envs.single_action_space
        if self._shift_obs or self._shift_actions:
            warnings.warn(
                f"SB3 counts from 0, so the model sees the observation space {self._space} and the "
                f"action space {envs.single_action_space} without any start, and so does its "
                "predict(). Evaluate on an env from to_vec_env, which translates; on any other, "
                "subtract the space's start from observations and add it to actions",
                stacklevel=4,
            )
        self._obs_spec = decoder.converter.spec((count,))
        self._scores = ScoreTracker(envs, decoder, "reward")
        self._started = time.time()
        # An env that reports its own episodes may end some learning episodes without one.
        self._reports_episodes = lanes_with_reporter(envs)

    @property
    def pending(self) -> np.ndarray | None:
        """With `keeps_filler`, a mask of the envs whose next step is filler, or None."""
        return self._decoder.waiting

    def reset(self) -> Any:
        seed = checks.seed(self._seeds[0])
        if seed is not None:
            seed = self._decoder.dialect.seed(seed)
        is_one_each = len(self._options) == self.num_envs
        checks.holds("options", self._options, is_one_each, f"a dict, or a list of {self.num_envs}")
        self._decoder.find_pending_autoresets()
        obs, info = conversion.reset_result(self._reset_all(seed), None)
        self._reset_seeds()
        self._reset_options()
        self._decoder.after_reset(info)
        self.reset_infos = self._decoder.split(info)
        self._scores.restart(np.arange(self.num_envs))
        return self._presented(self._obs_spec.copy(obs))

    def _reset_all(self, seed: int | None) -> tuple[object, object]:
        """Reset every env once, each with its own options. Gymnasium has just one dict for all."""
        envs, base, options = self.vector_env, self._base, self._options
        is_shared = not any(options) or all(each is options[0] for each in options)
        if is_shared and not self._acts_as_dummy:  # which passes an env no `options` if it has none
            return envs.reset(seed=seed, options=options[0] or None)
        if isinstance(base, BlockVectorEnv):
            return envs.reset(seed=seed, options=cast(Any, LaneOptions(enumerate(options))))
        if isinstance(base, SyncVectorEnv):
            with contextlib.ExitStack() as stack:
                for env, own in zip(base.envs, options, strict=True):
                    reset = functools.partial(_reset_with, env.reset, own)
                    stack.enter_context(temporarily(env, reset=reset))
                return envs.reset(seed=seed)
        if all(data_equivalence(other, options[0], exact=True) for other in options):
            return envs.reset(seed=seed, options=options[0])
        # Without shared memory, it has no observations to return for envs that were never reset.
        if isinstance(base, AsyncVectorEnv) and base.shared_memory:
            infos = []
            for lane, mask in enumerate(np.eye(envs.num_envs, dtype=bool)):
                obs, info = envs.reset(seed=seed, options={**options[lane], "reset_mask": mask})
                infos.append(split_infos(info, envs.num_envs)[lane])
            return obs, infos
        raise ValueError(
            f"{base} takes one options dict for all envs, got {options}; use envtools.make_vec"
        )

    def step_async(self, actions: np.ndarray) -> None:
        self._actions: Any = np.array(actions)  # a copy, as vector wrappers may write into it
        if self._shift_actions:
            self._actions = shifted(self.vector_env.single_action_space, self._actions, 1)
        self._decoder.before_step(self._actions)

    def step_wait(self) -> VecEnvStepReturn:
        step = self._decoder.decode(self.vector_env.step(self._actions))
        obs = self._obs_spec.copy(step.obs)
        # SB3 adds its time-out bonus to the rewards in place, so they must be floats, and a copy.
        reward = step.reward.astype(np.float32)
        if step.filler is not None:
            reward[step.filler] = 0
        dones = step.terminated | step.truncated
        infos = self._decoder.lane_infos(step)
        for info, limit in zip(infos, (dones & ~step.terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = limit
        if not self._acts_as_dummy:
            self._add_statistics(infos, step)
        if step.ended is None:
            return self._presented(obs), reward, dones, infos

        # Unless the env is same-step, `obs` still shows the finished envs' final observations.
        final_obs = nest.take(obs, step.ended_lanes) if step.final_obs is None else step.final_obs
        final_obs = self._presented(final_obs)
        for i, lane in enumerate(step.ended_lanes.tolist()):
            infos[lane]["terminal_observation"] = nest.apply(operator.itemgetter(i), final_obs)
        reset_info = step.info
        if step.waiting is not None and not self.keeps_filler:
            options = None if step.ended.all() else modes.MaskOptions(step.ended.copy())
            first_obs, reset_info = self.vector_env.reset(options=options)
            self._decoder.after_reset(reset_info, step.ended)
            obs = self._obs_spec.copy(first_obs)
        if not self.keeps_filler:  # the finished envs have been reset, by the env or just now
            reset_infos = self._decoder.split(reset_info)
            for lane in step.ended_lanes.tolist():
                self.reset_infos[lane] = reset_infos[lane]
        return self._presented(obs), reward, dones, infos

    def _add_statistics(self, infos: list[dict[str, Any]], step: VectorStep) -> None:
        """Report each finished episode as `Monitor` would, unless its env does so itself."""
        for lane, score, length in self._scores.step(step):
            given = infos[lane].get("episode")  # anything but a score would break SB3's logger
            is_score = isinstance(given, Mapping) and "r" in given
            if not (is_score or self._reports_episodes[lane]):
                elapsed = round(time.time() - self._started, 6)
                infos[lane]["episode"] = {"r": score, "l": length, "t": elapsed}

    def _presented(self, obs: Nest) -> Any:
        return shifted(self._space, obs, -1) if self._shift_obs else obs

    def close(self) -> None:
        self.vector_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"The render mode is {self.render_mode}, and only 'rgb_array' gives images",
                stacklevel=2,
            )
            return [None] * self.num_envs
        return list(self.vector_env.render() or ())  # type: ignore[arg-type]

    def has_attr(self, attr_name: str) -> bool:
        if not hasattr(self._base, "call"):
            return hasattr(self._base, attr_name)
        return all(self._base.call("has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        lanes = self._lanes(indices)
        if isinstance(self._base, _OPEN_KINDS):
            # Pickling a method would ship a copy of its env, so that is called where it lives.
            def read(env: Env) -> list[object]:
                value = env.get_wrapper_attr(attr_name)
                is_method = inspect.ismethod(value) and isinstance(value.__self__, gymnasium.Env)
                return [] if is_method else [value]

            def method(lane: int, /, *args: Any, **kwargs: Any) -> object:
                return self.env_method(attr_name, *args, indices=lane, **kwargs)[0]

            pairs = zip(lanes, _apply(self._base, lanes, read), strict=True)
            return [found[0] if found else functools.partial(method, lane) for lane, found in pairs]
        if attr_name == "render_mode" or not hasattr(self._base, "call"):
            values = [getattr(self._base, attr_name)] * self.num_envs
        elif self.has_attr(attr_name):  # an error ends Async's workers
            values = list(self._base.call("get_wrapper_attr", attr_name))
        else:
            raise AttributeError(f"the envs in {self.vector_env} have no attribute {attr_name!r}")
        return [values[lane] for lane in lanes]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if indices is None and not hasattr(self._base, "call"):
            setattr(self._base, attr_name, value)
        else:
            self.env_method("set_wrapper_attr", attr_name, value, indices=indices)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        base = self._base
        lanes = self._lanes(indices)
        if isinstance(base, _OPEN_KINDS):
            return _apply(
                base, lanes, lambda env: env.get_wrapper_attr(method_name)(*args, **kwargs)
            )
        # AsyncVectorEnv can call only all of its envs, and a native vector env has no single ones.
        if not hasattr(base, "call") or sorted(lanes) != list(range(self.num_envs)):
            raise NotImplementedError(
                f"{base} cannot call {method_name!r} on the envs {lanes}; use envtools.make_vec"
            )
        results = base.call(method_name, *args, **kwargs)
        return [results[lane] for lane in lanes]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        # SB3 asks about Monitor to learn whether info["episode"] can be trusted, and here it can.
        lanes = self._lanes(indices)
        if wrapper_class is Monitor and not self._acts_as_dummy:
            return [True] * len(lanes)
        # The class goes by name, as a script's class would be defined anew in a worker.
        wanted = (wrapper_class.__module__, wrapper_class.__name__)

        def has_wrapper(env: Env) -> bool:
            while isinstance(env, gymnasium.Wrapper):
                if any((kind.__module__, kind.__name__) == wanted for kind in type(env).__mro__):
                    return True
                env = env.env
            return False

        if isinstance(self._base, _OPEN_KINDS):
            return _apply(self._base, lanes, has_wrapper)
        if not hasattr(self._base, "call"):  # a native vector env has no single envs
            return [False] * len(lanes)
        names = self._base.call("__str__")
        return [f"<{wrapper_class.__name__}<" in str(names[lane]) for lane in lanes]

    def _lanes(self, indices: VecEnvIndices) -> list[int]:
        """Return the lanes that `indices` name, counted from the start."""
        return [range(self.num_envs)[lane] for lane in self._get_indices(indices)]
