"""Dialects: the conventions by which one kind of vector env reports its steps.

A dialect only says where things are and what to beware of. What they mean in each autoreset mode
is worked out once, in `Decoder`.
"""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorRewardWrapper,
)

from envtools._recording import conversion, modes, resets
from envtools._recording.info import Info

if TYPE_CHECKING:
    from envtools._recording.decoder import VectorStep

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
        return resets.keeps_pending_autoreset(self.base)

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
