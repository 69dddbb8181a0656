"""`as_vector_env`: telling which kind of vector env this is, and choosing its adapter."""

from __future__ import annotations

import warnings
from typing import Any, Literal

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from envtools._data import checks
from envtools._recording import legacy, modes, vec_env
from envtools._recording.decoder import dialect_of
from envtools._recording.dialect import GymnasiumDialect
from envtools.vector._adapters import (
    Adapter,
    EnvPoolAdapter,
    FiveResultAdapter,
    SuperSuitAdapter,
    VecEnvAdapter,
)


def as_vector_env(
    envs: object,
    *,
    autoreset_mode: AutoresetMode | str | None = None,
    missing_final_obs: Literal["raise", "previous"] = "raise",
) -> VectorEnv:
    """Present a vector env from another library as a true `gymnasium.vector.VectorEnv`.

    The result declares its mode, has batched and single spaces, and returns NumPy arrays and a
    dict of infos, with `final_obs` and `final_info` in same-step mode.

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
    if missing_final_obs not in ("raise", "previous"):
        raise ValueError(
            f"missing_final_obs must be 'raise' or 'previous', got {missing_final_obs!r}"
        )
    stand_in = missing_final_obs == "previous"
    given = None if autoreset_mode is None else modes.parse_mode(autoreset_mode)
    source: Any = envs
    if isinstance(envs, Adapter) and stand_in:  # it would raise before an outer one could help
        source = envs.source
        given = given or envs.autoreset_mode
    if vec_env.is_vec_env(source):
        if not legacy.comes_from(source, "supersuit"):
            return _from_vec_env(source, given, stand_in)
        source = source.venv  # SuperSuit's SB3 wrapper turns time limits into terminations
    if not _is_batched(source):
        legacy.refuse_pettingzoo(source)
        raise TypeError(
            f"envs must be a vector env, with num_envs, reset and step, got {checks.brief(envs)}; "
            "for a single env, use envtools.make_vec"
        )
    dialect = dialect_of(source)
    if legacy.comes_from(dialect.base, "supersuit"):
        dialect.no_final_obs_advice = (
            "SuperSuit gives one only when all agents end together, so set the game up in such a "
            "way that none leaves early"
        )
        return SuperSuitAdapter(dialect, _known(AutoresetMode.SAME_STEP, given, source), stand_in)
    if legacy.comes_from(dialect.base, "envpool"):
        return EnvPoolAdapter(dialect, _known(AutoresetMode.NEXT_STEP, given, source), stand_in)
    if _needs_nothing(dialect):
        _agree(dialect, given)
        return source
    if given is None and modes.find_mode(source) is None:
        dialect.no_final_obs_advice = (
            f"envtools cannot tell the autoreset mode. {dialect.no_final_obs_advice}"
        )
        return FiveResultAdapter(dialect, AutoresetMode.SAME_STEP, stand_in)
    return FiveResultAdapter(dialect, dialect.mode(given), stand_in)


def is_foreign(envs: object) -> bool:
    """Tell whether `envs` is a vector env that cannot be used without `as_vector_env`."""
    if not isinstance(envs, VectorEnv):
        return vec_env.is_vec_env(envs) or _is_batched(envs)
    if legacy.comes_from(modes.layers(envs)[-1], "envpool"):
        return True
    return not hasattr(envs, "single_observation_space")


def needs_adapter(envs: object, autoreset_mode: AutoresetMode | str | None = None) -> bool:
    """Tell whether `envs` is foreign, or has an autoreset mode that nobody has named."""
    if is_foreign(envs):
        return True
    return isinstance(envs, VectorEnv) and autoreset_mode is None and modes.find_mode(envs) is None


def _is_batched(envs: object) -> bool:
    if modes.attribute(envs, "num_envs") is None or not hasattr(envs, "step"):
        return False
    if isinstance(envs, gymnasium.Env) and not isinstance(envs, VectorEnv):
        # Some simulators subclass Env for a whole batch, but a single env may have num_envs too.
        marks = ("is_vector_env", "single_action_space")
        return any(modes.attribute(envs, name) not in (None, False) for name in marks)
    return True


def _needs_nothing(dialect: GymnasiumDialect) -> bool:
    *wrappers, base = modes.layers(dialect.env)
    if isinstance(base, Adapter):
        return not wrappers
    if not dialect.is_trusted or not modes.has_only_stock_wrappers(dialect.env):
        return False
    return not any(
        modes.converts_arrays(wrapper) or type(wrapper).__name__ == "DictInfoToList"
        for wrapper in wrappers
    )


def _agree(dialect: GymnasiumDialect, given: AutoresetMode | None) -> None:
    declared = dialect.mode()
    if given not in (None, declared):
        raise ValueError(f"autoreset_mode is {given}, but {dialect.env} runs in {declared}")


def _from_vec_env(venv: Any, given: AutoresetMode | None, stand_in: bool) -> VectorEnv:
    vec_env.refuse_filler(venv)
    if legacy.comes_from(venv.unwrapped, "supersuit"):
        raise ValueError(
            "SuperSuit's SB3 wrapper reports time limits as terminations; pass the SuperSuit env "
            "without VecEnv wrappers around it"
        )
    _known(AutoresetMode.SAME_STEP, given, venv)
    return VecEnvAdapter(venv, vec_env.VecEnvDialect(venv), stand_in)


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
