"""Gymnasium vector envs that stand in front of vector envs with other conventions.

An adapter decodes each step of its source, and reports it again in Gymnasium's form. Here are the
adapters, and then `as_vector_env`, which tells the kinds of env apart.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from envtools._data import arrays, checks, nest
from envtools._data.nest import Nest
from envtools._envs import modes
from envtools._envs.decoder import Decoder, dialect_of
from envtools._envs.dialect import (
    Dialect,
    EnvInputs,
    GymnasiumDialect,
    StepResult,
    VecEnvDialect,
    VectorStep,
    delivered_space,
    is_plain_dummy,
    is_vec_env,
    refuse_filler,
    step_with_copies,
    without_tensors,
)
from envtools._envs.info import Info
from envtools._envs.spaces import comes_from, refuse_pettingzoo
from envtools.vector._base import BaseVectorEnv, Seeds

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv


Options = dict[str, Any] | None
Space = spaces.Space[Any]
Reset = tuple[Any, Any]  # observations and an info

_ENOUGH_UNPAID = 3  # episodes, before a pattern of rewards counts as evidence


class _AdaptedDialect(GymnasiumDialect):
    """Not trusted: an adapter keeps Gymnasium's forms, but its source may ignore a mask."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.rewards_show_mode = False  # the adapter's own decoder has looked


class Adapter(BaseVectorEnv):
    """Decodes the steps of another env, and reports them in Gymnasium's form, as NumPy copies.

    As it stands, it serves an env whose `reset` and `step` have Gymnasium's signatures, in arrays
    or tensors. The subclasses are for sources that are reset or stepped in another way.

    Args:
        dialect: That of the source, which is its `env`.
        mode: The source's autoreset mode.
        stand_in: Let the observation before it stand in for a final one that is missing.
        space: One lane's observation space, if it is not the one that the source declares.

    Attributes:
        source: The other env.
    """

    _step_dialect = _AdaptedDialect
    _takes_masks = True  # the source can reset some of its lanes

    def __init__(
        self, dialect: Dialect, mode: AutoresetMode, stand_in: bool, space: Space | None = None
    ) -> None:
        source = dialect.env
        lanes = checks.integer("num_envs", modes.attribute(source, "num_envs"))
        if space is None:
            space = _lane_space(source, "observation_space")
        dialect.check_setup(mode, ())
        metadata = getattr(source, "metadata", None) or {}
        super().__init__(lanes, space, _lane_space(source, "action_space"), metadata, mode)
        self.source = source
        self.render_mode = getattr(source, "render_mode", None)
        if stand_in:  # it could look like one that was overwritten
            dialect.may_overwrite_final_obs = False
        self._decoder = Decoder(dialect, mode, space, lanes)
        self._inputs = EnvInputs(dialect)
        self._obs_spec = self._decoder.converter.spec((lanes,))
        self._obs: Nest = ()  # the latest, once there has been a reset
        self._stand_in = stand_in
        # For `_watch_rewards`.
        self._doubts_mode = stand_in
        self._just_ended: np.ndarray | None = None
        self._unpaid = 0

    def __repr__(self) -> str:
        return f"as_vector_env({type(self.source).__name__}, num_envs={self.num_envs})"

    def reset(self, *, seed: Seeds = None, options: Options = None) -> tuple[Any, dict[str, Any]]:
        """Reset all lanes, or those of `options["reset_mask"]` where the source can."""
        lanes, options = self._reset_arguments(seed, options)
        if not lanes:
            return self._obs_spec.copy(self._obs), {}
        mask = None
        if len(lanes) < self.num_envs:
            mask = np.isin(np.arange(self.num_envs), list(lanes))
            checks.holds("reset_mask", mask, self._takes_masks, f"all True for {self}")
        else:
            self._decoder.find_pending_autoresets()
        obs, info = self._reset_source(seed, mask, options or None)
        obs = self._obs_spec.copy(obs)
        if mask is not None:  # the source may have ignored it
            mask |= nest.differs(obs, self._obs)
        self._decoder.after_reset(info, mask)
        self._obs = obs
        self._ready = True
        return self._obs_spec.copy(obs), self._as_dict(without_tensors(info))

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Step every lane. The actions may be arrays or tensors."""
        self._check_ready()
        self._decoder.before_step(actions)
        if self._stand_in:
            self._decoder.stand_in = self._obs
        self._decoder.previous = self._obs
        self._ready = False
        step = self._decoder.decode(self._step_source(actions))
        step.info = without_tensors(step.info)
        if self._doubts_mode:
            self._watch_rewards(step)
        self._obs = self._obs_spec.copy(step.obs)
        info = self._as_dict(self._info_after(step))
        if step.final_obs is not None:
            lane_infos = self._decoder.lane_infos(step)
            finals = [
                (lane, nest.apply(operator.itemgetter(i), step.final_obs), lane_infos[lane])
                for i, lane in enumerate(step.ended_lanes.tolist())
            ]
            self._add_finals(info, finals)
        self._ready = True
        obs = self._obs_spec.copy(self._obs)
        reward = step.reward.astype(np.float64)
        return obs, reward, step.terminated.copy(), step.truncated.copy(), info

    def render(self) -> Any:
        """Return what the source renders."""
        return self.source.render()

    def close_extras(self, **kwargs: Any) -> None:
        """Close the source."""
        if hasattr(self.source, "close"):
            self.source.close()

    def _reset_source(self, seed: Seeds, mask: np.ndarray | None, options: Options) -> Reset:
        """Reset the lanes of `mask`, or all, and return the observations of all with the info."""
        if mask is not None:
            options = self._inputs.masked(mask, options)
        if np.ndim(seed) == 0:  # type: ignore[arg-type]
            seed = checks.seed(seed)
        # Many simulators take only some of the keywords.
        given = {"seed": seed, "options": options}
        obs, info = self.source.reset(**{k: v for k, v in given.items() if v is not None})
        self._inputs.follow(obs)
        return obs, info

    def _step_source(self, actions: Any) -> StepResult:
        return self.source.step(self._inputs.actions(without_tensors(actions)))

    def _info_after(self, step: VectorStep) -> Info:
        """Return the info that goes with `step.obs`, which for an ended lane is its reset's."""
        return step.info

    def _as_dict(self, info: Info) -> dict[str, Any]:
        """Return an info as one dict of batches, without the source's own boundary keys."""
        if isinstance(info, Mapping):
            own = self._decoder.dialect.boundary_keys
            return {key: info[key] for key in info if str(key).removeprefix("_") not in own}
        return self._merged(list(enumerate(self._decoder.split(info))))

    def _watch_rewards(self, step: VectorStep) -> None:
        """Warn if the step after an ending never pays, though every other step does.

        A final observation proves that an env is same-step. Without one, only rewards can tell.
        """
        after_ending = self._just_ended if self._just_ended is not None else False
        self._just_ended = step.ended if step.final_obs is not None else None
        self._unpaid += int(np.count_nonzero(after_ending))
        if ((step.reward == 0) != after_ending).any():
            self._doubts_mode = False
        elif self._unpaid >= _ENOUGH_UNPAID:
            self._doubts_mode = False
            warnings.warn(
                f"{type(self.source).__name__} is taken to be same-step, but its reward is 0 on "
                "just the steps that follow an ending, as if it spent them on its reset; "
                "envtools.testing.check_vector_env shows its autoreset mode",
                RuntimeWarning,
                stacklevel=3,
            )


class _CopyingEnv:
    """Stands in for an env during one step of a vector env that resets it and copies nothing.

    Its `step` goes through `with_copies(env.step, action)`.
    """

    def __init__(self, env: Any, with_copies: Callable[..., StepResult]) -> None:
        self._env = env
        self.step = functools.partial(with_copies, env.step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


def _step_game_with_copies(step: Callable[[Any], StepResult], action: object) -> StepResult:
    """Do what `step_with_copies` does, for a PettingZoo game.

    SuperSuit writes each agent's final observation into its info, which may be one dict for all.
    It then merges the reset's info over it, so the last step's is kept apart as `final_info`.
    """
    obs, reward, terminated, truncated, infos = step(action)
    if all(terminated[agent] or truncated[agent] for agent in terminated):
        obs = copy.deepcopy(obs)
        infos = {agent: {**info, "final_info": dict(info)} for agent, info in infos.items()}
    return obs, reward, terminated, truncated, infos


class VecEnvAdapter(Adapter):
    """For an SB3 `VecEnv`, which is also its `venv`."""

    _takes_masks = False

    def __init__(self, venv: VecEnv, dialect: VecEnvDialect, stand_in: bool) -> None:
        super().__init__(dialect, AutoresetMode.SAME_STEP, stand_in, delivered_space(venv))
        self.venv = venv
        if is_plain_dummy(venv.unwrapped):  # `_step_source` has its envs give copies
            dialect.may_overwrite_final_obs = False

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env."""
        return tuple(self.venv.env_method(name, *args, **kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Read an attribute of every env."""
        return tuple(self.venv.get_attr(name))

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute of every env, to one value or to a list of one for each."""
        for lane, value in enumerate(self._one_each(values)):
            self.venv.env_method("set_wrapper_attr", name, value, indices=lane)

    def render(self) -> tuple[Any, ...]:
        """Return every env's frame."""
        return tuple(self.venv.get_images())

    def _reset_source(self, seed: Seeds, mask: np.ndarray | None, options: Options) -> Reset:
        if seed is not None:
            self.venv.seed(checks.seed(seed))
        if options:
            self.venv.set_options(options)
        return self.venv.reset(), self.venv.unwrapped.reset_infos

    def _step_source(self, actions: Any) -> StepResult:
        base: Any = self.venv.unwrapped
        if not is_plain_dummy(base):
            return self.venv.step(arrays.as_numpy(actions))
        envs = base.envs
        try:
            base.envs = [_CopyingEnv(env, step_with_copies) for env in envs]
            return self.venv.step(arrays.as_numpy(actions))
        finally:
            base.envs = envs

    def _info_after(self, step: VectorStep) -> Info:
        infos = self._decoder.split(step.info)
        for lane in step.ended_lanes.tolist():
            infos[lane] = self.venv.unwrapped.reset_infos[lane]
        return infos


class SuperSuitAdapter(Adapter):
    """For SuperSuit's vector envs, in which each lane is one agent of a PettingZoo game."""

    _takes_masks = False

    def _reset_source(self, seed: Seeds, mask: np.ndarray | None, options: Options) -> Reset:
        obs, infos = self.source.reset(seed=checks.seed(seed), options=options)
        if not all(isinstance(info, Mapping) for info in infos):
            return obs, {}  # with num_cpus, they come in SuperSuit's own wire format
        return obs, infos

    def _step_source(self, actions: Any) -> StepResult:
        base = self._decoder.dialect.base
        holders = [env for env in getattr(base, "vec_envs", [base]) if hasattr(env, "par_env")]
        self._decoder.dialect.may_overwrite_final_obs = not holders
        with contextlib.ExitStack() as stack:
            for holder in holders:
                stack.callback(setattr, holder, "par_env", holder.par_env)
                holder.par_env = _CopyingEnv(holder.par_env, _step_game_with_copies)
            result = super()._step_source(actions)
        if not holders:  # the games are in other processes
            self._refuse_shared_infos(result[0], result[4])
        return result

    def _refuse_shared_infos(self, obs: Nest, infos: Any) -> None:
        """Raise if agents that see different things have one and the same final observation."""
        finals = [info.get("terminal_observation") for info in infos]
        for lane, (final, other) in enumerate(itertools.pairwise(finals)):
            is_shared = final is other and isinstance(final, (np.ndarray, dict, tuple))
            if is_shared and nest.differs(nest.take(obs, lane), nest.take(obs, lane + 1), 0):
                raise ValueError(
                    "the game gives its agents one info dict, so SuperSuit has kept only one of "
                    "their final observations; return a dict for each agent, or pass num_cpus=0"
                )


class EnvPoolAdapter(Adapter):
    """For EnvPool, which after a masked reset returns only the lanes that it reset."""

    def __init__(self, dialect: GymnasiumDialect, mode: AutoresetMode, stand_in: bool) -> None:
        config = dialect.base.config
        if config["batch_size"] not in (0, config["num_envs"]):
            raise ValueError(
                f"batch_size={config['batch_size']} with num_envs={config['num_envs']} makes "
                "EnvPool return other envs on every step, so a lane is not one env; leave it out, "
                "or record the pool with envtools.Recorder"
            )
        players = config.get("max_num_players", 1)
        checks.holds("EnvPool's max_num_players", players, players == 1, "1")
        dialect.rewards_show_mode = False  # its dm_control tasks repeat the last reward on filler
        super().__init__(dialect, mode, stand_in)

    def _reset_source(self, seed: Seeds, mask: np.ndarray | None, options: Options) -> Reset:
        some_obs, some_info = super()._reset_source(seed, mask, options)
        if mask is None:
            return some_obs, some_info
        lanes = some_info["env_id"]
        obs = copy.deepcopy(self._obs)
        nest.put(obs, lanes, some_obs)
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for row, lane in enumerate(lanes.tolist()):
            infos[lane] = nest.apply(operator.itemgetter(row), some_info)
        return obs, infos

    def _step_source(self, actions: Any) -> StepResult:
        return self.source.step(nest.apply(arrays.as_numpy, actions))


def _lane_space(source: object, name: str) -> Space:
    """Return one lane's space. An env with no `single_` spaces gives it under the plain name."""
    space = modes.attribute(source, f"single_{name}")
    if space is None:
        space = modes.attribute(source, name)
    checks.instance(f"the env's single_{name}", space, spaces.Space, "a Gymnasium space")
    return space


def as_vector_env(
    envs: object,
    *,
    autoreset_mode: AutoresetMode | str | None = None,
    missing_final_obs: Literal["raise", "previous"] = "raise",
) -> VectorEnv:
    """Present a vector env from another library as a true `gymnasium.vector.VectorEnv`.

    The result declares its mode, has batched and single spaces, and returns NumPy arrays and a
    dict of infos, with `final_obs` and `final_info` in same-step mode. SB3's and SuperSuit's
    envs are same-step and take no `reset_mask`. EnvPool's are next-step.

    A step raises if it contradicts next-step mode, as a reward does on a step that should only
    reset. An env with sparse rewards may never show that. So do not guess a mode:
    `envtools.testing.check_vector_env(envs, strict=False)` observes it.

    SuperSuit's `concat_vec_envs_v1` joins several games. Leave its `num_cpus` at 0 if you can. In
    other processes, the reset's info replaces keys of an episode's last one, and a game whose
    agents share one info dict is refused.

    Args:
        envs: An SB3 `VecEnv`, a vector env of SuperSuit or EnvPool, or any env with `num_envs`
            and Gymnasium's `reset` and `step`. Its infos may be a list, and may name the final
            observation `final_observation` or `terminal_observation`. If it gives tensors, it
            gets its actions as tensors on the same device.
        autoreset_mode: How it resets, if it does not declare that itself. With neither, it must
            prove to be same-step by giving a final observation when an episode ends.
        missing_final_obs: What to do when a same-step env ends an episode and gives no final
            observation: `"raise"`, or let the `"previous"` observation stand in. That biases the
            bootstrap at a time limit.

    Returns:
        The vector env, which is `envs` itself if that is known to need nothing. Closing it
        closes `envs`.

    Examples:
        >>> from stable_baselines3.common.env_util import make_vec_env
        >>> envs = as_vector_env(make_vec_env("CartPole-v1", 2))
        >>> obs, info = envs.reset(seed=0)
        >>> obs.shape, envs.metadata["autoreset_mode"].name
        ((2, 4), 'SAME_STEP')
    """
    checks.choice("missing_final_obs", missing_final_obs, ("raise", "previous"))
    stand_in = missing_final_obs == "previous"
    given = None if autoreset_mode is None else modes.parse_mode(autoreset_mode)
    source: Any = envs
    if isinstance(envs, Adapter) and stand_in:  # it would raise before an outer one could help
        source = envs.source
        given = given or envs.autoreset_mode
    if is_vec_env(source) and comes_from(source, "supersuit"):
        source = source.venv  # SuperSuit's SB3 wrapper turns time limits into terminations
    elif is_vec_env(source):
        refuse_filler(source)
        if comes_from(source.unwrapped, "supersuit"):
            raise ValueError(
                "SuperSuit's SB3 wrapper reports time limits as terminations; pass the SuperSuit "
                "env without VecEnv wrappers around it"
            )
        _known(AutoresetMode.SAME_STEP, given, source)
        return VecEnvAdapter(source, VecEnvDialect(source), stand_in)
    if not _is_batched(source):
        refuse_pettingzoo(source)
        raise TypeError(
            f"envs must be a vector env, with num_envs, reset and step, got {checks.brief(envs)}; "
            "for a single env, use envtools.make_vec"
        )
    dialect = dialect_of(source)
    if comes_from(dialect.base, "supersuit"):
        dialect.no_final_obs_advice = (
            "SuperSuit gives one only when all agents end together, so set the game up in such a "
            "way that none leaves early"
        )
        return SuperSuitAdapter(dialect, _known(AutoresetMode.SAME_STEP, given, source), stand_in)
    if comes_from(dialect.base, "envpool"):
        return EnvPoolAdapter(dialect, _known(AutoresetMode.NEXT_STEP, given, source), stand_in)
    if _needs_nothing(dialect):
        if given not in (None, dialect.mode()):
            raise ValueError(f"autoreset_mode is {given}, but {source} runs in {dialect.mode()}")
        return source
    dialect.may_overwrite_final_obs |= not dialect.is_trusted
    if given is None and modes.find_mode(source) is None:
        advice = dialect.no_final_obs_advice
        dialect.no_final_obs_advice = f"envtools cannot tell the autoreset mode. {advice}"
        return Adapter(dialect, AutoresetMode.SAME_STEP, stand_in)
    return Adapter(dialect, dialect.mode(given), stand_in)


def is_foreign(envs: object) -> bool:
    """Tell whether `envs` is a vector env that cannot be used without `as_vector_env`."""
    if not isinstance(envs, VectorEnv):
        return is_vec_env(envs) or _is_batched(envs)
    is_envpool = comes_from(modes.layers(envs)[-1], "envpool")
    return is_envpool or not hasattr(envs, "single_observation_space")


def needs_adapter(envs: object, autoreset_mode: AutoresetMode | str | None = None) -> bool:
    """Tell whether `envs` is foreign, or has an autoreset mode that nobody has named."""
    if is_foreign(envs):
        return True
    return isinstance(envs, VectorEnv) and autoreset_mode is None and modes.find_mode(envs) is None


def _is_batched(envs: object) -> bool:
    """Tell whether an env of any class steps several lanes at once."""
    if modes.attribute(envs, "num_envs") is None or not hasattr(envs, "step"):
        return False
    if isinstance(envs, gymnasium.Env) and not isinstance(envs, VectorEnv):
        # Some simulators subclass Env for a whole batch, but a single env may have num_envs too.
        marks = ("is_vector_env", "single_action_space")
        return any(modes.attribute(envs, name) not in (None, False) for name in marks)
    return True


def _needs_nothing(dialect: GymnasiumDialect) -> bool:
    """Tell whether an env is known to give just what an adapter would."""
    *wrappers, base = modes.layers(dialect.env)
    if isinstance(base, Adapter):
        return not wrappers
    if not dialect.is_trusted or not modes.has_only_stock_wrappers(dialect.env):
        return False
    lists_infos = any(type(wrapper).__name__ == "DictInfoToList" for wrapper in wrappers)
    return not lists_infos and not any(map(modes.converts_arrays, wrappers))


def _known(mode: AutoresetMode, given: AutoresetMode | None, source: object) -> AutoresetMode:
    """Return the mode that this kind of env always has, whatever was given."""
    if given not in (None, mode):
        warnings.warn(
            f"autoreset_mode is {given}, but {type(source).__name__} always runs in {mode}, "
            "which is used instead; leave autoreset_mode out",
            RuntimeWarning,
            stacklevel=3,
        )
    return mode
