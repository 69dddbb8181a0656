"""A Gymnasium vector env as an SB3 `VecEnv`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from envtools._data import checks, nest
from envtools._data.arrays import as_numpy
from envtools._recording import ale, modes, resets
from envtools._recording.finals import FinalObservations
from envtools._recording.scores import Scores
from envtools._recording.spaces import space_spec
from envtools.sb3 import _lanes
from envtools.sb3._spaces import shifted, zero_based
from envtools.vector._atari import scored


def to_vec_env(envs: VectorEnv, *, autoreset_mode: AutoresetMode | str | None = None) -> VecEnv:
    """Present any Gymnasium vector env as an SB3 `VecEnv`, with episode statistics.

    SB3 needs a real step from every env on every step, so unless the env is same-step, finished
    envs are reset with `reset_mask`. Where that does not work, this raises.

    Args:
        envs: A `gymnasium.vector.VectorEnv`.
        autoreset_mode: How it resets, if it does not declare that itself.
    """
    if not isinstance(envs, VectorEnv):
        raise TypeError(f"envs must be a gymnasium.vector.VectorEnv, got {checks.brief(envs)}")
    mode = modes.find_mode(envs, autoreset_mode)
    bridge = GymnasiumVecEnv(envs, mode, keeps_filler=False)
    if mode is not AutoresetMode.SAME_STEP:
        fault = _known_mask_fault(envs, mode) or _probed_mask_fault(envs)
        if fault:
            raise ValueError(
                f"{envs} is in {mode} and {fault}, so it cannot give SB3 a real step from every "
                "env. Pass a next-step env straight to envtools.sb3.PPO, A2C or RecurrentPPO, "
                "which leave the filler steps out, or build it with envtools.make_vec"
            )
    return bridge


def to_vec_env_with_filler(envs: VectorEnv) -> VecEnv:
    """Do `to_vec_env`, but let a next-step env keep its filler unless masks are known to work."""
    mode = modes.find_mode(envs)
    known_to_work = modes.is_stock(modes.layers(envs)[-1]) and not _known_mask_fault(envs, mode)
    if mode is AutoresetMode.NEXT_STEP and not known_to_work:
        return GymnasiumVecEnv(envs, mode, keeps_filler=True)
    return to_vec_env(envs)


def _known_mask_fault(envs: VectorEnv, mode: AutoresetMode) -> str | None:
    *wrappers, base = modes.layers(envs)
    if mode is not AutoresetMode.NEXT_STEP:
        return None
    if resets.keeps_pending_autoreset(base):
        return "resets a finished env again after a reset_mask, as shared_memory is off"
    for wrapper in wrappers:
        if isinstance(wrapper, (NormalizeObservation, NormalizeReward)) and envs.num_envs > 1:
            return f"has {type(wrapper).__name__}, which cannot reset only some of the envs"
    return None


def _probed_mask_fault(envs: VectorEnv) -> str | None:
    """Try a mask on an env of an unknown kind: take one step, and reset only its first lane."""
    if envs.num_envs == 1 or modes.is_stock(modes.layers(envs)[-1]):
        return None
    spec = space_spec("the env's observation", envs.single_observation_space, (envs.num_envs,))
    envs.reset()
    before = spec.copy(envs.step(deepcopy(envs.action_space).sample())[0])
    try:
        after, _ = envs.reset(options=resets.MaskOptions(np.arange(envs.num_envs) == 0))
    except Exception as error:
        return f"does not take a reset_mask ({error!r})"
    return "ignores reset_mask" if nest.differs(before, spec.convert(after))[1:].any() else None


class GymnasiumVecEnv(VecEnv):
    """The result of `to_vec_env`.

    Attributes:
        vector_env: The Gymnasium env.
        keeps_filler: A finished env spends the next step on its reset, which the learner must
            leave out. Only the on-policy algorithms of envtools ask for that.
        pending: With `keeps_filler`, a mask of the envs whose next step is filler, or None.
        copies_finals: A final observation is known to be copied before its env is reset.
    """

    def __init__(self, envs: VectorEnv, mode: AutoresetMode, *, keeps_filler: bool) -> None:
        self.vector_env, self.keeps_filler = envs, keeps_filler
        self.pending: np.ndarray | None = None
        self._base, self._mode = modes.layers(envs)[-1], mode
        modes.refuse_wrong_data(envs, mode)
        self.copies_finals = mode is not AutoresetMode.SAME_STEP or (
            modes.is_stock(self._base) and type(self._base) not in (SyncVectorEnv, AsyncVectorEnv)
        )
        self._ale = ale.AleGuard(self._base, mode, []) if ale.is_ale(self._base) else None
        count, self._space = envs.num_envs, envs.single_observation_space
        super().__init__(count, zero_based(self._space), zero_based(envs.single_action_space))
        self._shift_obs = self.observation_space != self._space
        self._shift_actions = self.action_space != envs.single_action_space
        self._obs_spec = space_spec("the env's observation", self._space, (count,))
        self._finals = FinalObservations(self._space, count)
        self._scores, self._started = Scores(count), time.time()
        # An env that reports its own episodes may end some learning episodes without one.
        self._reports_episodes = self._ask_all("has_wrapper_attr", "get_episode_rewards")
        if all(self._ask_all("has_wrapper_attr", "_stats_key")):  # RecordEpisodeStatistics
            keys = self._ask_all("get_wrapper_attr", "_stats_key")
            pairs = zip(self._reports_episodes, keys, strict=True)
            self._reports_episodes = [monitored or key == "episode" for monitored, key in pairs]

    def reset(self) -> Any:
        seed, options = self._seeds[0], self._options[0]
        if any(repr(other) != repr(options) for other in self._options):
            raise ValueError(
                f"a Gymnasium vector env takes one options dict for all envs, got {self._options}"
            )
        if seed is not None and self._ale is not None:
            seed = ale.ale_seed(seed, self.num_envs)
        obs, info = self.vector_env.reset(seed=checks.seed(seed), options=options or None)
        self._reset_seeds()
        self._reset_options()
        if self._ale is not None:
            self._ale.after_reset(info)
        self.reset_infos = _lanes.split_infos(info, self.num_envs)
        self._scores.restart(np.arange(self.num_envs))
        if self.pending is not None and not resets.keeps_pending_autoreset(self._base):
            self.pending = None
        return self._presented(self._obs_spec.copy(obs))

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions)
        if self._shift_actions:
            self._actions = shifted(self.vector_env.single_action_space, self._actions, 1)
        if self._ale is not None and self.vector_env.action_space is self._base.action_space:
            ale.check_actions(self._base, self._actions)

    def step_wait(self) -> VecEnvStepReturn:
        obs, reward, terminated, truncated, info = self.vector_env.step(self._actions)
        obs, reward = self._obs_spec.copy(obs), as_numpy(reward)
        terminated, truncated = as_numpy(terminated).astype(bool), as_numpy(truncated).astype(bool)
        dones, filler = terminated | truncated, self.pending
        if filler is not None:
            dones, reward = dones & ~filler, np.where(filler, 0, reward)
        lanes = dones.nonzero()[0]
        ended = dones.copy() if len(lanes) else None
        if self._ale is not None:
            self._ale.after_step(info, ended, filler)
        infos = _lanes.split_infos(info, self.num_envs)
        same_step = self._mode is AutoresetMode.SAME_STEP
        if ended is not None:
            final = self._finals.read(info, lanes) if same_step else nest.take(obs, lanes)
            final = self._presented(final)
            if same_step:
                self._unpack_final_infos(infos, lanes)
            elif not self.keeps_filler:
                obs = self._reset_some(ended)
            for i, lane in enumerate(lanes.tolist()):
                infos[lane]["terminal_observation"] = nest.apply(lambda x: x[i], final)  # noqa: B023
        for item, limit in zip(infos, (truncated & dones & ~terminated).tolist(), strict=True):
            item["TimeLimit.truncated"] = limit
        self._add_statistics(infos, reward, ended, filler)
        self.pending = ended if self.keeps_filler else None
        # SB3 adds its time-out bonus to the rewards in place, so they must be floats, and a copy.
        return self._presented(obs), reward.astype(np.float32), dones, infos

    def _unpack_final_infos(self, infos: list[dict[str, Any]], lanes: np.ndarray) -> None:
        """Give ended envs their last step's info, and move their reset info to `reset_infos`."""
        for info in infos:
            info.pop("final_obs", None)
        for lane in lanes.tolist():
            final = infos[lane].pop("final_info", None)
            self.reset_infos[lane] = dict(infos[lane])
            if final is not None:
                added = modes.keys_from_wrappers(self.vector_env, list(infos[lane]))
                infos[lane] = {**{key: infos[lane][key] for key in added}, **final}

    def _reset_some(self, mask: np.ndarray) -> Any:
        options = None if mask.all() else resets.MaskOptions(mask.copy())
        obs, info = self.vector_env.reset(options=options)
        infos = _lanes.split_infos(info, self.num_envs)
        for lane in mask.nonzero()[0].tolist():
            self.reset_infos[lane] = infos[lane]
        return self._obs_spec.copy(obs)

    def _add_statistics(
        self,
        infos: list[dict[str, Any]],
        reward: np.ndarray,
        ended: np.ndarray | None,
        filler: np.ndarray | None,
    ) -> None:
        reward, ended = scored(self._base, reward, ended)
        self._scores.step(reward, ended)
        if filler is not None:
            self._scores.restart(filler)
        for lane, score, length in () if ended is None else self._scores.pop():
            if not self._reports_episodes[lane]:
                elapsed = round(time.time() - self._started, 6)
                infos[lane].setdefault("episode", {"r": score, "l": length, "t": elapsed})

    def _presented(self, obs: Any) -> Any:
        return shifted(self._space, obs, -1) if self._shift_obs else obs

    def close(self) -> None:
        self.vector_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self.vector_env.render() or ())  # type: ignore[arg-type]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode" or not hasattr(self._base, "call"):
            values = [getattr(self._base, attr_name)] * self.num_envs
        elif all(self._ask_all("has_wrapper_attr", attr_name)):  # an error ends Async's workers
            values = list(self._ask_all("get_wrapper_attr", attr_name))
        else:
            raise AttributeError(f"the envs in {self.vector_env} have no attribute {attr_name!r}")
        return [values[lane] for lane in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if indices is None and not hasattr(self._base, "call"):
            setattr(self._base, attr_name, value)
        else:
            self.env_method("set_wrapper_attr", attr_name, value, indices=indices)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        lanes = [range(self.num_envs)[lane] for lane in self._get_indices(indices)]
        return _lanes.call(self._base, lanes, method_name, *method_args, **method_kwargs)

    def env_is_wrapped(
        self,
        wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]],
        indices: VecEnvIndices = None,
    ) -> list[bool]:
        # SB3 asks about Monitor to learn whether info["episode"] can be trusted, and here it can.
        name = f"<{wrapper_class.__name__}<"
        found = [wrapper_class is Monitor or name in str(env) for env in self._ask_all("__str__")]
        return [found[lane] for lane in self._get_indices(indices)]

    def _ask_all(self, method: str, *args: Any) -> Sequence[Any]:
        """Call a method of every env. A native vector env has none, and gives None for each."""
        if not hasattr(self._base, "call"):
            return [None] * self.num_envs
        return self._base.call(method, *args)
