"""Environments written for other packages: old `gym` ones are accepted, PettingZoo's sent on."""

from __future__ import annotations

import inspect
from typing import Any

import gymnasium

from envtools._data import checks


def comes_from(env: object, package: str) -> bool:
    """Tell whether the class of `env`, or an ancestor, is from `package`, without importing it."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(env).__mro__)


def refuse_pettingzoo(env: object) -> None:
    """Raise for a PettingZoo game, and name the route for it."""
    if comes_from(env, "pettingzoo") or hasattr(env, "possible_agents"):
        raise TypeError(
            f"{type(env).__name__} is a PettingZoo game. Make each agent a lane with SuperSuit: "
            "envtools.as_vector_env(supersuit.pettingzoo_env_to_vec_env_v1(parallel_env))"
        )


def as_gymnasium(env: Any, accepted: str) -> gymnasium.Env[Any, Any]:
    """Return a Gymnasium env as it is, and convert a `gym.Env` through Shimmy."""
    if isinstance(env, gymnasium.Env):
        return env
    refuse_pettingzoo(env)
    ancestors = {f"{kind.__module__}.{kind.__name__}" for kind in type(env).__mro__}
    if "gym.core.Env" not in ancestors or getattr(env, "is_vector_env", False):
        raise TypeError(f"env must be {accepted}, got {checks.brief(env)}")
    shimmy = checks.require("shimmy.openai_gym_compatibility", "gym")
    version = tuple(int(part) for part in checks.require("gym", "gym").__version__.split(".")[:2])
    # An env class written for the four-value step() may well run under a newer gym.
    if version >= (0, 26) and inspect.signature(env.unwrapped.reset).parameters:
        converted = shimmy.GymV26CompatibilityV0(env=env)
    else:
        if not hasattr(env, "seed"):  # Shimmy calls it, and gym 0.26 dropped the inherited one
            env.unwrapped.seed = _ignore_seed
        converted = shimmy.GymV21CompatibilityV0(env=env)
    converted.spec = None  # gym's spec is not one that Gymnasium can copy or build from
    return converted


def _ignore_seed(seed: int | None = None) -> None:
    """Do what the `seed` of an old `gym.Env` did unless it was overridden."""
