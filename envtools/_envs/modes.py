"""Finding out how a vector env really resets, and refusing those that cannot be recorded."""

from __future__ import annotations

import contextlib
import functools
import pickle
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)

from envtools._data import checks
from envtools._envs.spaces import leaf_spaces

_TRIAL_STEPS = 50  # enough for an observation to leave its start


def layers(env: VectorEnv) -> list[Any]:
    """List the wrappers from the outside in, and then the env that they wrap."""
    return [env, *layers(env.env)] if isinstance(env, VectorWrapper) else [env]


def parse_mode(value: object) -> AutoresetMode:
    """Return an `AutoresetMode`, given one or its string value."""
    names = [mode.value for mode in AutoresetMode]
    is_mode = isinstance(value, AutoresetMode) or (isinstance(value, str) and value in names)
    wanted = f"a gymnasium.vector.AutoresetMode, or one of {names}"
    checks.holds("autoreset_mode", value, is_mode, wanted)
    return AutoresetMode(value)


def attribute(env: object, name: str) -> Any:
    """Read an attribute of an env, through any `gymnasium.Wrapper`. None if there is none."""
    while isinstance(env, gymnasium.Wrapper) and not hasattr(env, name):
        env = env.env
    return getattr(env, name, None)


def find_mode(env: VectorEnv) -> AutoresetMode | None:
    """Return the outermost trustworthy declaration of the autoreset mode, if there is one."""
    for layer in layers(env):
        if getattr(layer, "autoreset_mode", None) is not None:
            return parse_mode(layer.autoreset_mode)
        # All envs without a dict of their own share VectorEnv's, and ale-py writes into that one.
        inherited = layer.env.metadata if isinstance(layer, VectorWrapper) else VectorEnv.metadata
        metadata = getattr(layer, "metadata", None) or {}
        # Gymnasium 1.1's own vector envs write into the dict that all single envs share.
        shared = metadata is inherited or metadata is gymnasium.Env.metadata
        if not shared and "autoreset_mode" in metadata:
            return parse_mode(metadata["autoreset_mode"])
    return None


def converts_arrays(wrapper: object) -> bool:
    """Tell whether this is one of Gymnasium's wrappers between array libraries."""
    # By name, as importing them needs torch or JAX.
    names = {kind.__name__ for kind in type(wrapper).__mro__}
    return not names.isdisjoint({"ArrayConversion", "NumpyToTorch", "JaxToTorch", "JaxToNumpy"})


def has_only_stock_wrappers(env: VectorEnv) -> bool:
    """Tell whether every vector wrapper is one of Gymnasium's own, or says that it is as safe."""
    return all(
        type(layer).__module__.startswith("gymnasium.wrappers.")
        or vars(type(layer)).get("_keeps_conventions", False)
        for layer in layers(env)[:-1]
    )


def refuse_wrong_data(env: VectorEnv, mode: AutoresetMode) -> None:
    """Raise for the set-ups in which Gymnasium returns wrong observations without a word."""
    *wrappers, base = layers(env)
    if isinstance(base, AsyncVectorEnv) and base.shared_memory:
        for space in leaf_spaces(base.single_observation_space):
            if isinstance(space, (spaces.Text, spaces.OneOf)):
                raise ValueError(
                    f"AsyncVectorEnv returns stale {type(space).__name__} observations from "
                    "shared memory; build it with shared_memory=False"
                )
    if mode is AutoresetMode.SAME_STEP:
        for wrapper in wrappers:
            if type(wrapper).step is VectorObservationWrapper.step:
                raise ValueError(
                    f"{type(wrapper).__name__} does not transform the final observations of a "
                    "same-step env; wrap each single env instead, or build the vector env itself "
                    "anew with autoreset_mode=AutoresetMode.NEXT_STEP"
                )


def reset_overwrites_obs(env: gymnasium.Env[Any, Any]) -> bool:
    """Try whether a reset changes the observation that a step returned. This closes `env`."""
    with contextlib.closing(env):
        env.reset(seed=0)
        env.action_space.seed(0)
        for _ in range(_TRIAL_STEPS):
            obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                break
        kept = pickle.dumps(obs)
        env.reset(seed=1)
        return pickle.dumps(obs) != kept


# Resetting single lanes of a vector env, and the faults of Gymnasium's that this meets.


def reset_needed(ended: np.ndarray) -> ResetNeeded:
    """The error for a step while autoreset is disabled and the lanes of `ended` wait."""
    return ResetNeeded(
        f"lanes {ended.nonzero()[0].tolist()} have ended and autoreset is disabled; "
        "call reset(options={'reset_mask': terminated | truncated}) before step()"
    )


class _OneStepEnv(gymnasium.Env[Any, Any]):
    """Terminates on every real step, so that a step which does not terminate is filler.

    A stock env would not do, as Gymnasium before 1.4 writes the mode into its class's metadata.
    """

    observation_space = action_space = spaces.Discrete(1)
    metadata = {"render_modes": []}  # noqa: RUF012

    def reset(self, **_: Any) -> tuple[int, dict[str, Any]]:
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        return 0, 0.0, True, False, {}


@functools.cache
def pipes_keep_pending_autoreset(context: str | None) -> bool:
    """Try, once, whether this Gymnasium has that fault. A wrong guess gives wrong rows."""
    probe = AsyncVectorEnv([_OneStepEnv], shared_memory=False, context=context)
    with contextlib.closing(probe):
        for _ in range(2):
            probe.reset()
            terminated = probe.step(np.zeros(1, np.int64))[2]
    return not terminated[0]


def has_been_reset(env: AsyncVectorEnv) -> bool:
    """Ask a worker without shared memory whether it has an observation yet. No env is touched."""
    env.get_attr("render_mode")  # raises Gymnasium's own error if the env is closed or busy
    # What a masked reset sends to the lanes that it leaves out. No public call sends only that.
    env.parent_pipes[0].send(("reset-noop", None))
    (obs, _), _ = env.parent_pipes[0].recv()
    return obs is not None


class MaskOptions(dict[str, Any]):
    """`reset` options whose `reset_mask` can be popped again and again.

    Gymnasium's vector envs pop the mask, and its `RecordEpisodeStatistics` looks for it only
    afterwards. Given a plain dict, that wrapper clears the statistics of every lane.

    It takes keywords as a dict does, since Gymnasium's array conversions rebuild it that way.
    """

    def __init__(self, reset_mask: np.ndarray, **options: object) -> None:
        super().__init__(options, reset_mask=reset_mask)
        self._mask = reset_mask

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def __missing__(self, key: str) -> np.ndarray:
        return {"reset_mask": self._mask}[key]

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, *((self._mask,) if key == "reset_mask" else default))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # sub-environments in other processes get a plain dict
