"""Finding out how a vector env really resets, and refusing those that cannot be recorded."""

from __future__ import annotations

import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)

from envtools._recording.ale import is_ale
from envtools._recording.spaces import leaf_spaces


def layers(env: VectorEnv) -> list[Any]:
    """List the wrappers from the outside in, and then the env that they wrap."""
    return [env, *layers(env.env)] if isinstance(env, VectorWrapper) else [env]


def parse_mode(value: Any) -> AutoresetMode:
    """Return an `AutoresetMode`, given one or its string value."""
    try:
        return AutoresetMode(value)
    except ValueError:
        raise ValueError(
            "autoreset_mode must be a gymnasium.vector.AutoresetMode, or one of "
            f"{[mode.value for mode in AutoresetMode]}, got {value!r}"
        ) from None


def find_mode(env: VectorEnv, given: Any = None) -> AutoresetMode:
    """Return the mode that the user gave, or else the outermost trustworthy declaration."""
    if given is not None:
        mode = parse_mode(given)
        *wrappers, base = layers(env)
        known = is_stock(base) and all(map(_is_stock_wrapper, wrappers))
        if known and mode is not find_mode(env):
            raise ValueError(f"autoreset_mode is {mode}, but {env} runs in {find_mode(env)}")
        return mode
    for layer in layers(env):
        if getattr(layer, "autoreset_mode", None) is not None:
            return parse_mode(layer.autoreset_mode)
        # All envs without a dict of their own share VectorEnv's, and ale-py writes into that one.
        inherited = layer.env.metadata if isinstance(layer, VectorWrapper) else VectorEnv.metadata
        if layer.metadata is not inherited and "autoreset_mode" in layer.metadata:
            return parse_mode(layer.metadata["autoreset_mode"])
    raise ValueError(
        f"cannot tell the autoreset mode of {env}: it has no autoreset_mode attribute, and no "
        "metadata dict of its own that names one. Pass autoreset_mode=AutoresetMode.NEXT_STEP, "
        "SAME_STEP or DISABLED"
    )


def is_stock(env: Any) -> bool:
    """Tell whether `env` is known to keep its `autoreset_mode` and to honour `reset_mask`."""
    ours = type(env).__module__.startswith("envtools.vector.")
    return ours or type(env) in (SyncVectorEnv, AsyncVectorEnv) or is_ale(env)


def _is_stock_wrapper(wrapper: VectorWrapper) -> bool:
    return type(wrapper).__module__.startswith("gymnasium.wrappers.")


def keys_from_wrappers(env: VectorEnv, keys: list[str]) -> list[str]:
    """Return those of `keys` that a vector wrapper may put at the top level of the info."""
    wrappers = layers(env)[:-1]
    if not all(map(_is_stock_wrapper, wrappers)):
        return keys
    # Of Gymnasium's own wrappers, only RecordEpisodeStatistics adds one.
    added = {getattr(wrapper, "_stats_key", None) for wrapper in wrappers}
    return [key for key in keys if key in added]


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
                    "same-step env; build the env with autoreset_mode=AutoresetMode.NEXT_STEP"
                )


def reset_needed(ended: np.ndarray) -> ResetNeeded:
    """The error for a step while autoreset is disabled and the lanes of `ended` wait."""
    return ResetNeeded(
        f"lanes {ended.nonzero()[0].tolist()} have ended and autoreset is disabled; "
        "call reset(options={'reset_mask': terminated | truncated}) before step()"
    )


def keeps_pending_autoreset(base: Any) -> bool:
    """Tell whether a next-step env still resets a finished lane after `reset()` has done so."""
    return (
        isinstance(base, AsyncVectorEnv)
        and not base.shared_memory
        and _pipes_keep_pending_autoreset(base.context)
    )


class _OneStepEnv(gymnasium.Env[Any, Any]):
    observation_space = action_space = spaces.Discrete(1)

    def reset(self, **_: Any) -> tuple[int, dict[str, Any]]:
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        return 0, 0.0, True, False, {}


@functools.cache
def _pipes_keep_pending_autoreset(context: str | None) -> bool:
    # Gymnasium 1.4 does. Trying it, once, stays right when a later version stops doing so.
    probe = AsyncVectorEnv([_OneStepEnv], shared_memory=False, context=context)
    try:
        for _ in range(2):
            probe.reset()
            terminated = probe.step(np.zeros(1, np.int64))[2]
        return not terminated[0]
    finally:
        probe.close()


class MaskOptions(dict[str, Any]):
    """`reset` options whose `reset_mask` can be popped again and again.

    Gymnasium's vector envs pop the mask, and its `RecordEpisodeStatistics` looks for it only
    afterwards. Given a plain dict, that wrapper clears the statistics of every lane.
    """

    def __init__(self, mask: np.ndarray) -> None:
        super().__init__(reset_mask=mask)
        self._mask = mask

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def __missing__(self, key: str) -> np.ndarray:
        if key != "reset_mask":
            raise KeyError(key)
        return self._mask

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, *((self._mask,) if key == "reset_mask" else default))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # sub-environments in other processes get a plain dict
