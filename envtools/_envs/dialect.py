"""Dialects: the conventions by which one kind of vector env reports its steps.

A dialect only says where things are and what to beware of. What they mean in each autoreset mode
is worked out once, in `Decoder`.
"""

from __future__ import annotations

import operator
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorRewardWrapper,
)
from numpy.typing import ArrayLike

from envtools._data import arrays, nest
from envtools._data.spec import Spec
from envtools._envs import conversion, modes
from envtools._envs.info import Info
from envtools._envs.modes import MaskOptions

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

    from envtools._envs.decoder import VectorStep


StepResult: TypeAlias = tuple[Any, ...]  # whatever an env's `step` returns

# Gymnasium's name, its name before 1.0, and SB3's.
FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")
_FINAL_OBS_KEY_SET = frozenset(FINAL_OBS_KEYS)
STAND_IN_ADVICE = (
    "If the env cannot give one, envtools.as_vector_env(envs, missing_final_obs='previous') lets "
    "the observation before it stand in, which biases the bootstrap at a time limit"
)


class Dialect(ABC):
    """What `Decoder` asks about an env. The defaults suit an env with no quirks.

    Attributes:
        boundary_keys: The info keys that carry final observations and the like.
        may_overwrite_final_obs: The env resets before it copies a final observation.
        turns_none_into_nan: The env gives NaN where a single env's reward was None.
        is_trusted: The env is known to keep its declared mode, and to honour `reset_mask`.
        rewards_show_mode: The mode is in doubt, and filler would have a reward of 0.
        knows_true_scores: `scored` gives whole games' own scores, whatever wraps the env.
        no_final_obs_advice: What to tell the user when a final observation is missing.
    """

    base: Any
    boundary_keys: tuple[str, ...] = ()
    may_overwrite_final_obs = False
    turns_none_into_nan = False
    is_trusted = False
    rewards_show_mode = False
    knows_true_scores = False
    no_final_obs_advice = (
        "Do not guess the mode: envtools.testing.check_vector_env(envs, strict=False) observes "
        "it. Only if it observes NEXT_STEP, pass autoreset_mode=AutoresetMode.NEXT_STEP, and "
        f"likewise for DISABLED. Otherwise the final observation is lost. {STAND_IN_ADVICE}"
    )

    @abstractmethod
    def unpack(self, result: StepResult) -> tuple[object, object, object, object, Info]:
        """Return a step as `obs, reward, terminated, truncated, info`."""

    @abstractmethod
    def final_obs(self, obs: object, info: Info, lanes: np.ndarray) -> object:
        """Find the final observations of the `lanes` that a same-step env has just reset.

        Returns:
            A batch of all lanes, a list or object array with one item for each lane, or None if
            the env gave none. Only the items of `lanes` are read.
        """

    def final_info(self, info: Info) -> Info | None:
        """Return the ended lanes' last infos, if for those lanes `info` describes the reset."""
        return None

    def keys_from_wrappers(self, keys: list[str]) -> list[str]:
        """Return those of `keys` that describe the last step even beside a `final_info`."""
        return []

    def miscounted_keys(self) -> list[str]:
        """Return the info keys whose episode statistics are wrong in same-step mode."""
        return []

    def is_sure_of(self, mode: AutoresetMode) -> bool:
        """Tell whether steps need not be searched for evidence against `mode`."""
        return self.is_trusted

    def seed(self, seed: int) -> int:
        """Return a seed that the env accepts."""
        return seed

    def keeps_pending_autoreset(self) -> bool:
        """Tell whether a next-step env still resets a finished lane after `reset()` has."""
        return False

    def scored(self, step: VectorStep) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the rewards that count towards scores, and a mask of the scores now final."""
        return step.reward, step.ended

    def check_setup(self, mode: AutoresetMode, info_keys: Collection[str]) -> None:  # noqa: B027
        """Raise for a set-up that would give wrong data."""

    def check_actions(self, actions: object) -> None:  # noqa: B027
        """Raise for actions that must not reach the env."""

    def after_reset(self, info: Info) -> None:  # noqa: B027
        """Take note of a reset."""

    def after_step(self, step: VectorStep) -> None:  # noqa: B027
        """Take note of a step, and raise if it shows that the env cannot be recorded."""


class GymnasiumDialect(Dialect):
    """Gymnasium's conventions: five results, and `final_obs` and `final_info` in the info.

    Attributes:
        env: The vector env, with its wrappers.
        base: The env inside them.
    """

    boundary_keys: tuple[str, ...] = ("final_obs", "final_info")

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self.base = modes.layers(env)[-1]
        self.may_overwrite_final_obs = isinstance(self.base, (SyncVectorEnv, AsyncVectorEnv))
        self.turns_none_into_nan = isinstance(self.base, (SyncVectorEnv, AsyncVectorEnv))
        if type(self.base) in (SyncVectorEnv, AsyncVectorEnv):
            self.is_trusted = True
        if not self.is_trusted:
            self.boundary_keys = (*FINAL_OBS_KEYS, "final_info")
        shifts_rewards = any(isinstance(layer, VectorRewardWrapper) for layer in modes.layers(env))
        self.rewards_show_mode = not (self.is_trusted or shifts_rewards)

    def mode(self, given: AutoresetMode | str | None = None) -> AutoresetMode:
        """Return the autoreset mode that the user gave, or else the one that the env declares."""
        if given is None:
            return modes.declared_mode(self.env)
        mode = modes.parse_mode(given)
        if self.is_trusted and modes.has_only_stock_wrappers(self.env):
            declared = modes.declared_mode(self.env)
            if mode is not declared:
                raise ValueError(f"autoreset_mode is {mode}, but {self.env} runs in {declared}")
        return mode

    def unpack(self, result: StepResult) -> tuple[object, object, object, object, Info]:
        if len(result) != 5:
            raise conversion.step_error(result, None)
        return result

    def final_obs(self, obs: object, info: Info, lanes: np.ndarray) -> object:
        if isinstance(info, (dict, Mapping)):
            return _final_obs_in(info)
        return [_final_obs_in(item) for item in info]

    def final_info(self, info: Info) -> Info | None:
        if not isinstance(info, Mapping):
            return [item.get("final_info", item) for item in info]
        final = info.get("final_info")
        if isinstance(final, np.ndarray):  # one dict for each lane
            return list(final)
        return final

    def keys_from_wrappers(self, keys: list[str]) -> list[str]:
        return modes.keys_from_wrappers(self.env, keys)

    def miscounted_keys(self) -> list[str]:
        return modes.miscounted_keys(self.env)

    def is_sure_of(self, mode: AutoresetMode) -> bool:
        # Gymnasium's natively vectorised envs, such as CartPole, are all next-step.
        is_native = type(self.base).__module__.startswith("gymnasium.envs.")
        if is_native and mode is AutoresetMode.NEXT_STEP:
            return modes.has_only_stock_wrappers(self.env)
        return self.is_trusted

    def keeps_pending_autoreset(self) -> bool:
        return modes.keeps_pending_autoreset(self.base)

    def check_setup(self, mode: AutoresetMode, info_keys: Collection[str]) -> None:
        modes.refuse_wrong_data(self.env, mode)
        wrong = set(self.miscounted_keys()).intersection(info_keys)
        if wrong and mode is AutoresetMode.SAME_STEP:
            warnings.warn(
                f"info_keys has {sorted(wrong)}, but before Gymnasium 1.4 the vector "
                "RecordEpisodeStatistics leaves out the first step of a same-step env's episodes; "
                "use pop_episodes(), or wrap each single env",
                RuntimeWarning,
                stacklevel=4,
            )

    def after_step(self, step: VectorStep) -> None:
        if step.waiting is not None and "final_obs" in _keys(step.info, step.ended_lanes[0]):
            raise ValueError(
                f"{self.env} reports info['final_obs'], as same-step envs do, but is taken to have "
                "another mode; pass autoreset_mode=AutoresetMode.SAME_STEP"
            )


class TrustedDialect(GymnasiumDialect):
    """For an env that keeps every one of Gymnasium's conventions."""

    is_trusted = True


def reports_final_obs(info: Info, lane: int) -> bool:
    """Tell whether an info has a key for the final observation of `lane`."""
    return not _FINAL_OBS_KEY_SET.isdisjoint(_keys(info, lane))


def _keys(info: Info, lane: int) -> Collection[str]:
    return info if isinstance(info, (dict, Mapping)) else info[lane]


def _final_obs_in(info: Mapping[str, Any]) -> object:
    for key in FINAL_OBS_KEYS:
        if key in info:
            return info[key]
    return None


# How a Stable-Baselines3 `VecEnv` reports its steps. This imports neither SB3 nor torch.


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


# Envs that give tensors, and so take them.


class EnvInputs:
    """Turns arrays into what an env takes: tensors on its device, if it gives tensors."""

    def __init__(self, dialect: GymnasiumDialect) -> None:
        wrappers = modes.layers(dialect.env)[:-1]
        self._model: object = None
        # A trusted env takes NumPy, so what it gets depends on what the wrappers convert back.
        only_obs = all(isinstance(wrapper, VectorObservationWrapper) for wrapper in wrappers)
        self._numpy_actions = dialect.is_trusted and only_obs
        self._numpy_masks = dialect.is_trusted and not any(map(modes.converts_arrays, wrappers))

    def follow(self, obs: object) -> None:
        """Learn the library and the device from the observations of a reset."""
        if not self._numpy_actions:
            self._model = next(filter(arrays.is_tensor, nest.leaves(obs)), None)

    def actions(self, actions: Any) -> Any:
        """Return a batch of actions as the env takes it."""
        if self._model is None:
            return actions
        return nest.apply(self._tensor, actions)

    def masked(self, mask: np.ndarray, options: Mapping[str, Any] | None = None) -> MaskOptions:
        """Return `reset` options that hold `mask` as the env takes it."""
        masked = MaskOptions(mask.copy() if self._numpy_masks else self._tensor(mask))
        masked.update(options or {})
        return masked

    def _tensor(self, value: object) -> Any:
        return arrays.like(arrays.as_numpy(value).copy(), self._model)


def probe_reset_mask(
    dialect: GymnasiumDialect, obs_spec: Spec, actions: Iterable[Any], seed: int | None = None
) -> str:
    """Ask an env to reset one lane, and see what it does. The env must be reset afterwards.

    Args:
        dialect: The env's.
        obs_spec: The spec of a batch of its observations.
        actions: Batches of actions to play first, so that a reset has something to undo.
        seed: For the reset before them.

    Returns:
        `"honoured"`, `"refused"` if it raised, `"resets every lane"`, `"resets nothing"`, or
        `"unknown"` if it has one lane or nothing moved.
    """
    env = dialect.env
    if env.num_envs == 1:
        return "unknown"
    inputs = EnvInputs(dialect)
    obs, _ = env.reset(seed=seed)
    inputs.follow(obs)
    first = before = obs_spec.copy(obs)
    for action in actions:
        before = obs_spec.copy(env.step(inputs.actions(action))[0])
    moved = nest.differs(first, before)
    mask = np.arange(env.num_envs) == moved.argmax()
    try:
        for _ in range(3):  # a reset may land, by chance, where the lane already was
            obs, _ = env.reset(options=dict(inputs.masked(mask)))
            changed = nest.differs(before, obs_spec.convert(obs))
            if changed.any():
                return "resets every lane" if changed[~mask].any() else "honoured"
    except Exception:
        return "refused"
    return "resets nothing" if moved.any() else "unknown"


def without_tensors(value: Any) -> Any:
    """Return an info, or any part of one, with a NumPy copy in place of each tensor."""
    if arrays.is_tensor(value):
        return arrays.as_numpy(value).copy()
    if isinstance(value, Mapping):
        return {key: without_tensors(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_tensors, value))
    return value
