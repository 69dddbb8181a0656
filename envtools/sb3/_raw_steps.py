"""What an off-policy model stores of a step: the env's own values, from below any `VecNormalize`.

SB3 gets a final observation back by undoing the normalisation, which cannot undo its clipping, or
give integers back exactly. So the raw one is put aside in the info, before `VecNormalize` sees it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from envtools._data import nest
from envtools.sb3._steps import temporarily

_RAW_FINAL = "envtools.raw_terminal_observation"


def refuse_reshaping(venv: VecEnv) -> None:
    """Refuse a wrapper that reshapes normalised observations, as samples would not pass it."""
    normalizer = unwrap_vec_normalize(venv)
    if normalizer is None:
        return
    seen = get_obs_shape(venv.observation_space)
    if raw_obs(normalizer, get_obs_shape(normalizer.observation_space), seen) != seen:
        raise ValueError(
            "an off-policy model stores observations from below VecNormalize, and a wrapper around "
            f"that changes their shape to {seen}. Put VecNormalize outermost, as in "
            "VecNormalize(VecFrameStack(venv, 4))"
        )


def raw_obs(normalizer: VecNormalize, below: Any, seen: Any) -> Any:
    """Take the parts that are normalised from `below`, and the rest as the model has `seen` them.

    The rest may have passed further wrappers, such as the `VecTransposeImage` that SB3 adds.
    """
    if not normalizer.norm_obs:
        return seen
    if not (isinstance(below, dict) and isinstance(seen, dict)):
        return below
    return seen | {key: below[key] for key in normalizer.norm_obs_keys or ()}


def keeping_raw_finals(normalizer: VecNormalize | None) -> contextlib.AbstractContextManager[None]:
    """Have the steps that reach `normalizer` carry their raw final observations, for a while."""
    if normalizer is None:
        return contextlib.nullcontext()
    inner = normalizer.venv  # a further wrapper here would upset `sync_envs_normalization`
    return temporarily(inner, step_wait=functools.partial(_put_finals_aside, inner.step_wait))


def _put_finals_aside(step_wait: Callable[[], VecEnvStepReturn]) -> VecEnvStepReturn:
    obs, rewards, dones, infos = step_wait()
    for info in infos:
        if "terminal_observation" in info:
            info[_RAW_FINAL] = info["terminal_observation"]
    return obs, rewards, dones, infos


def with_raw_final(
    info: dict[str, Any], batch: Any, normalizer: VecNormalize | None, bootstraps: bool
) -> dict[str, Any]:
    """Return the info of an episode's last step, with the final observation that is to be stored.

    Args:
        info: As the model got it.
        batch: Raw observations of all envs, for their shapes.
        normalizer: The model's.
        bootstraps: The buffer tells a time limit from a termination.
    """
    final = info.get("terminal_observation")
    below = info.pop(_RAW_FINAL, None)
    is_needed = bootstraps and info.get("TimeLimit.truncated", False)
    if final is None and is_needed:
        raise ValueError(
            "the VecEnv met a time limit with no info['terminal_observation'], from which the "
            "model must bootstrap; have it put the episode's last observation there"
        )
    if final is not None and normalizer is not None:
        if below is None:  # the step came from a loop of the user's own
            below = normalizer.unnormalize_obs(final)
        final = raw_obs(normalizer, below, final)
    if final is None:
        final = nest.apply(lambda array: np.zeros_like(array[0]), batch)
    elif not is_needed:
        is_dict = isinstance(batch, dict)  # then `final` may have keys outside the space
        final = {key: np.asarray(final[key]) for key in batch} if is_dict else np.asarray(final)
        final = nest.finite_finals(final, True)
    return {**info, "terminal_observation": final}
