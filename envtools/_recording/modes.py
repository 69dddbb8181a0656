"""Finding out how a vector env really resets, and refusing those that cannot be recorded."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)

from envtools._recording.spaces import leaf_spaces


def layers(env: VectorEnv) -> list[Any]:
    """List the wrappers from the outside in, and then the env that they wrap."""
    return [env, *layers(env.env)] if isinstance(env, VectorWrapper) else [env]


def parse_mode(value: object) -> AutoresetMode:
    """Return an `AutoresetMode`, given one or its string value."""
    try:
        return AutoresetMode(value)
    except ValueError:
        raise ValueError(
            "autoreset_mode must be a gymnasium.vector.AutoresetMode, or one of "
            f"{[mode.value for mode in AutoresetMode]}, got {value!r}"
        ) from None


def declared_mode(env: VectorEnv) -> AutoresetMode:
    """Return the outermost trustworthy declaration of the autoreset mode."""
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


def has_only_stock_wrappers(env: VectorEnv) -> bool:
    """Tell whether every vector wrapper is one of Gymnasium's own."""
    return all(
        type(layer).__module__.startswith("gymnasium.wrappers.") for layer in layers(env)[:-1]
    )


def keys_from_wrappers(env: VectorEnv, keys: list[str]) -> list[str]:
    """Return those of `keys` that a vector wrapper may put at the top level of the info."""
    if not keys or not has_only_stock_wrappers(env):
        return keys
    # Of Gymnasium's own wrappers, only RecordEpisodeStatistics adds one.
    added = {getattr(wrapper, "_stats_key", None) for wrapper in layers(env)[:-1]}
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
