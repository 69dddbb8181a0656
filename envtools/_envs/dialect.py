"""Dialects: the conventions by which one kind of vector env reports its steps.

A dialect only says where things are and what to beware of. What they mean in each autoreset mode
is worked out once, in `Decoder`.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import gymnasium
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
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from numpy.typing import ArrayLike

from envtools._data import arrays, nest
from envtools._data.nest import Nest
from envtools._data.spec import Spec, beside
from envtools._envs import conversion, modes
from envtools._envs.info import Info, add_lane_info
from envtools._envs.modes import MaskOptions

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

StepResult: TypeAlias = tuple[Any, ...]  # whatever an env's `step` returns
Infos: TypeAlias = Sequence[Mapping[str, Any]]  # those of a `VecEnv`, one for each lane

# Gymnasium's name, its name before 1.0, and SB3's.
FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")
_SB3_MODULE = "stable_baselines3.common.vec_env"  # looked up and never imported, as it loads torch
_COPY_ADVICE = "use envtools.make_vec, or return a copy from the env"
STAND_IN_ADVICE = (
    "If the env cannot give one, envtools.as_vector_env(envs, missing_final_obs='previous') lets "
    "the observation before it stand in, which biases the bootstrap at a time limit"
)


@dataclasses.dataclass(slots=True)
class VectorStep:
    """One step of all lanes. A mask is `[N]` bool, or None where it would have no lane in it.

    Attributes:
        obs: The observations as the env returned them, not yet checked.
        reward: `[N]`. On filler it means nothing.
        terminated: `[N]` bool, False on filler.
        truncated: `[N]` bool, False on filler.
        info: As the env returned it; see `Decoder.lane_infos`.
        filler: A mask of the lanes that spent this step on their reset.
        restarted: A mask of the lanes whose `obs` is the first of an episode.
        ended: A mask of the lanes whose episode ended.
        ended_lanes: `[K]`, the same lanes as an index.
        final_obs: `[K, ...]`, a copy of their final observations, or None if `obs` holds those.
        waiting: A mask of the lanes that ended, and have not been reset.
    """

    obs: object
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: Info
    filler: np.ndarray | None
    restarted: np.ndarray | None
    ended: np.ndarray | None
    ended_lanes: np.ndarray
    final_obs: Nest | None = None
    waiting: np.ndarray | None = None


class Dialect:
    """What `Decoder` asks about an env. The defaults suit one that has no quirks.

    Attributes:
        env: The vector env, with its wrappers.
        base: The env inside them.
        boundary_keys: The info keys that carry final observations and the like.
        wrapper_keys: The info keys that vector wrappers add, or None if they may add any. These
            describe an episode's last step even where the rest of the info describes the reset.
        miscounted_keys: The info keys whose episode statistics are wrong in same-step mode.
        may_overwrite_final_obs: The env resets before it copies a final observation.
        may_omit_terminal_obs: A termination with no final observation gets a blank one.
        turns_none_into_nan: The env gives NaN where a single env's reward was None.
        is_trusted: The env is known to keep its declared mode, and to honour `reset_mask`.
        rewards_show_mode: The mode is in doubt, and filler would have a reward of 0.
        knows_true_scores: `scored` gives whole games' own scores, whatever wraps the env.
        no_final_obs_advice: What to tell the user when a final observation is missing.
    """

    env: Any
    base: Any
    boundary_keys: tuple[str, ...] = ("final_obs", "final_info")
    wrapper_keys: Collection[str] | None = ()
    miscounted_keys: Collection[str] = ()
    may_overwrite_final_obs = False
    may_omit_terminal_obs = False
    turns_none_into_nan = False
    is_trusted = False
    rewards_show_mode = False
    knows_true_scores = False
    no_final_obs_advice = STAND_IN_ADVICE

    def report_overwrite(self) -> None:
        """Deal with a final observation that looks as if the reset had overwritten it.

        An episode may truly end where the next begins. So this raises only if it can make sure.
        """
        overwrites = None
        if isinstance(self.base, AsyncVectorEnv):
            # The trial's env may not start beside the others, or may refuse a random action.
            with contextlib.suppress(Exception):
                overwrites = modes.reset_overwrites_obs(self.base.env_fns[-1]())
        if overwrites:
            raise ValueError(
                "the env reuses its observation array, so in a same-step AsyncVectorEnv the reset "
                f"overwrites each final observation; {_COPY_ADVICE}"
            )
        if overwrites is None:
            warnings.warn(
                "a final observation equals the first one of the next episode. If the env reuses "
                f"its observation array, {type(self.base).__name__} has lost the true one: "
                f"{_COPY_ADVICE}",
                RuntimeWarning,
                stacklevel=6,
            )

    def unpack(self, result: StepResult) -> tuple[Any, Any, Any, Any, Any]:
        """Return a step as `obs, reward, terminated, truncated, info`."""
        if len(result) != 5:
            raise conversion.step_error(result, None)
        return result

    def final_obs(self, obs: Any, info: Any, lanes: np.ndarray) -> Any:
        """Find the final observations of the `lanes` that a same-step env has just reset.

        Returns:
            A batch of all lanes, a list or object array with one item for each lane, or None if
            the env gave none. Only the items of `lanes` are read.
        """
        if not isinstance(info, (dict, Mapping)):
            return [self.final_obs(obs, item, lanes) for item in info]
        for key in FINAL_OBS_KEYS:
            if key in info:
                return info[key]
        return None

    def final_info(self, info: Info) -> Info | None:
        """Return the ended lanes' last infos, if for those lanes `info` describes the reset."""
        return None

    def seed(self, seed: int) -> int:
        """Return a seed that the env accepts."""
        return seed

    def keeps_pending_autoreset(self) -> bool:
        """Tell whether a next-step env still resets a finished lane after `reset()` has."""
        has_pipes = isinstance(self.base, AsyncVectorEnv) and not self.base.shared_memory
        return has_pipes and modes.pipes_keep_pending_autoreset(self.base.context)

    def scored(self, step: VectorStep) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the rewards that count towards scores, and a mask of the scores now final."""
        return step.reward, step.ended

    def check_setup(self, mode: AutoresetMode, info_keys: Collection[str]) -> None:
        """Raise for a set-up that would give wrong data, unless it can be put right."""

    def check_actions(self, actions: object) -> None:
        """Raise for actions that must not reach the env."""

    def check_info(self, info: Info, restarted: np.ndarray | None) -> None:
        """See the info of each reset and step, and raise if it shows that rows would be wrong.

        `restarted` is the step's mask of that name. For a reset it is None.
        """


class GymnasiumDialect(Dialect):
    """Gymnasium's conventions: five results, and `final_obs` and `final_info` in the info."""

    no_final_obs_advice = (
        "Do not guess the mode: envtools.testing.check_vector_env(envs, strict=False) observes "
        "it. Only if it observes NEXT_STEP, pass autoreset_mode=AutoresetMode.NEXT_STEP, and "
        f"likewise for DISABLED. Otherwise the final observation is lost. {STAND_IN_ADVICE}"
    )

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        *wrappers, self.base = modes.layers(env)
        self.may_overwrite_final_obs = isinstance(self.base, AsyncVectorEnv)
        self.turns_none_into_nan = isinstance(self.base, (SyncVectorEnv, AsyncVectorEnv))
        if type(self.base) in (SyncVectorEnv, AsyncVectorEnv):
            self.is_trusted = True
        if not self.is_trusted:
            self.boundary_keys = (*FINAL_OBS_KEYS, "final_info")

        # Of Gymnasium's own wrappers, only RecordEpisodeStatistics adds a key. Before 1.4 it takes
        # the first step of each later episode for filler, whatever the mode.
        is_stock = modes.has_only_stock_wrappers(env)
        statistics = [w._stats_key for w in wrappers if isinstance(w, RecordEpisodeStatistics)]
        self.wrapper_keys = statistics if is_stock else None
        if tuple(map(int, gymnasium.__version__.split(".")[:2])) < (1, 4):
            self.miscounted_keys = statistics

        # Gymnasium's natively vectorised envs, such as CartPole, are all next-step.
        is_native = type(self.base).__module__.startswith("gymnasium.envs.")
        shifts_rewards = any(isinstance(wrapper, VectorRewardWrapper) for wrapper in wrappers)
        self.rewards_show_mode = not (self.is_trusted or is_native or shifts_rewards)

    def mode(self, given: AutoresetMode | str | None = None) -> AutoresetMode:
        """Return the autoreset mode that the user gave, or else the one that the env declares."""
        if given is not None and not (self.is_trusted and modes.has_only_stock_wrappers(self.env)):
            return modes.parse_mode(given)  # the user may know better
        declared = modes.find_mode(self.env)
        if declared is None:
            raise ValueError(
                f"cannot tell the autoreset mode of {self.env}: it has no autoreset_mode "
                "attribute, and no metadata dict of its own that names one. Wrap it in "
                "envtools.as_vector_env, or pass the autoreset_mode that "
                "envtools.testing.check_vector_env observes. Do not guess: a wrong mode gives "
                "wrong data"
            )
        if given is not None and (mode := modes.parse_mode(given)) is not declared:
            raise ValueError(f"autoreset_mode is {mode}, but {self.env} runs in {declared}")
        return declared

    def final_info(self, info: Info) -> Info | None:
        if not isinstance(info, Mapping):
            return [item.get("final_info", item) for item in info]
        final = info.get("final_info")
        # Before Gymnasium 1.0 it was an array with a dict for each lane.
        return list(final) if isinstance(final, np.ndarray) else final

    def check_setup(self, mode: AutoresetMode, info_keys: Collection[str]) -> None:
        modes.refuse_wrong_data(self.env, mode)
        # Keep the env from rounding its infos, and from overwriting its final observations.
        is_stock = isinstance(self.base, (SyncVectorEnv, AsyncVectorEnv))
        if is_stock and type(self.base)._add_info is VectorEnv._add_info:
            self.base._add_info = functools.partial(add_lane_info, self.base.num_envs)
        wrong = set(self.miscounted_keys).intersection(info_keys)
        if wrong and mode is AutoresetMode.SAME_STEP:
            raise ValueError(
                f"info_keys has {sorted(wrong)}, but before Gymnasium 1.4 the vector "
                "RecordEpisodeStatistics leaves out the first step of a same-step env's episodes; "
                "use pop_episodes(), or wrap each single env"
            )


class TrustedDialect(GymnasiumDialect):
    """For an env that keeps every one of Gymnasium's conventions."""

    is_trusted = True


def reports_final_obs(info: Info, lane: int, keys: Collection[str] = FINAL_OBS_KEYS) -> bool:
    """Tell whether an info has one of the `keys` for the final observation of `lane`."""
    given = info if isinstance(info, (dict, Mapping)) else info[lane]
    return any(map(given.__contains__, keys))


# How a Stable-Baselines3 `VecEnv` reports its steps.


def is_vec_env(env: object) -> bool:
    """Tell whether `env` is a `VecEnv`. If SB3 was never imported, it cannot be one."""
    module = sys.modules.get(_SB3_MODULE)
    return module is not None and isinstance(env, module.VecEnv)


def is_plain_dummy(venv: VecEnv) -> bool:
    """Tell whether this is SB3's own `DummyVecEnv`, and no subclass."""
    return type(venv) is sys.modules[_SB3_MODULE].DummyVecEnv


def step_with_copies(step: Callable[[Any], StepResult], action: object) -> StepResult:
    """Step one env, and copy an episode's last observation and info before a reset reuses them."""
    obs, reward, terminated, truncated, info = step(action)
    if terminated or truncated:
        obs = copy.deepcopy(obs)
        info = copy.deepcopy(info)
    return obs, reward, terminated, truncated, info


def _copy_finals(env: Any) -> bool:
    """Send the steps of one env through `step_with_copies` for good. This returns True."""
    if getattr(env.step, "func", None) is not step_with_copies:
        env.step = functools.partial(step_with_copies, env.step)
    return True


def _copy_finals_in_worker() -> bool:
    """Do `_copy_finals` for the env of the worker that calls this, and tell whether it has one.

    `env_method` does not pass the env, so this looks among the variables of its caller.
    """
    frame: Any = inspect.currentframe()
    env = frame.f_back.f_locals.get("env")
    return isinstance(env, gymnasium.Env) and _copy_finals(env)


def for_each_lane(infos: Infos, num_lanes: int) -> Infos:
    """Return an info for each lane. A hand-written `VecEnv` may give none at all on most steps."""
    return infos if len(infos) else [{} for _ in range(num_lanes)]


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
    normalizer = sys.modules[_SB3_MODULE].unwrap_vec_normalize(venv)
    if normalizer is None or not normalizer.norm_obs:
        return space
    if not isinstance(space, spaces.Dict):
        return spaces.Box(-np.inf, np.inf, space.shape, np.float32)
    parts = dict(space.spaces)
    for key in normalizer.norm_obs_keys or ():
        parts[key] = spaces.Box(-np.inf, np.inf, parts[key].shape, np.float32)
    return spaces.Dict(list(parts.items()))  # a list keeps its order


class VecEnvDialect(Dialect):
    """`dones` in place of two flags, and the rest in one info for each lane."""

    boundary_keys = ("terminal_observation", "TimeLimit.truncated")

    def __init__(self, venv: VecEnv) -> None:
        self.env = venv
        self.base = base = venv.unwrapped
        # Have the envs copy their final observations, where that can be done.
        sb3 = sys.modules[_SB3_MODULE]
        copies = getattr(base, "copies_finals", False)
        if not copies and isinstance(base, sb3.SubprocVecEnv) and not base.waiting:
            base.set_attr("envtools_copy_finals", _copy_finals_in_worker)
            copies = all(base.env_method("envtools_copy_finals"))
        elif not copies and isinstance(base, sb3.DummyVecEnv) and not is_plain_dummy(base):
            copies = all(map(_copy_finals, base.envs))
        self.may_overwrite_final_obs = not copies

    def unpack(self, result: StepResult) -> tuple[Any, Any, Any, Any, Any]:
        obs, reward, dones, infos = result
        infos = for_each_lane(infos, len(dones))
        return obs, reward, *flags(dones, infos), infos

    def final_obs(self, obs: Any, info: Any, lanes: np.ndarray) -> list[object]:
        return [item.get("terminal_observation") for item in info]


class SB3Dialect(VecEnvDialect):
    """For SB3's algorithms, which need no final observation where an episode terminates."""

    may_omit_terminal_obs = True


class EnvInputs:
    """Turns arrays into what an env takes: tensors on its device, if it gives tensors."""

    def __init__(self, dialect: Dialect) -> None:
        wrappers = modes.layers(dialect.env)[:-1]
        self._model: object = None  # a tensor of the env's, if it gives any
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
        model = self._model
        return actions if model is None else nest.apply(lambda leaf: beside(leaf, model), actions)

    def masked(self, mask: np.ndarray, options: Mapping[str, Any] | None = None) -> MaskOptions:
        """Return `reset` options that hold `mask` as the env takes it."""
        masked = MaskOptions(beside(mask, None if self._numpy_masks else self._model))
        masked.update(options or {})
        return masked


def probe_reset_mask(
    dialect: Dialect, obs_spec: Spec, actions: Iterable[Any], seed: int | None = None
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
