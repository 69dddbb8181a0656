"""The settings that a saved off-policy model hides from stock SB3, so that it too can load it.

SB3 saves a model's attributes. Those that only the envtools buffer can honour are saved as
stand-ins, and one more attribute, `envtools_settings_v1`, holds a dict of their true values.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, TypedDict

from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

_KEY = "envtools_settings_v1"
_STAND_IN_SIZE = 10_000


class SettingsV1(TypedDict, total=False):
    """The saved format. A key is present only where the file has a stand-in for it."""

    replay_buffer_kwargs: dict[str, Any]
    n_steps: int
    buffer_size: int
    optimize_memory_usage: bool


def write_settings(model: OffPolicyAlgorithm) -> dict[str, object]:
    """Return the attributes to save in place of, and beside, the model's own."""
    settings = SettingsV1(replay_buffer_kwargs=model.replay_buffer_kwargs)
    stand_ins: dict[str, object] = {"replay_buffer_class": None, "replay_buffer_kwargs": {}}
    if isinstance(model.observation_space, spaces.Dict):  # stock SB3 has no n-step Dict buffer
        settings["n_steps"] = model.n_steps
        stand_ins["n_steps"] = 1
    if model.optimize_memory_usage:  # stock SB3 refuses it with most settings
        settings["optimize_memory_usage"] = True
        stand_ins["optimize_memory_usage"] = False
    if model.replay_buffer_kwargs.keys() & {"frame_stack", "compress"}:
        # Stock SB3 allocates the whole buffer on loading, even to predict.
        settings["buffer_size"] = model.buffer_size
        stand_ins["buffer_size"] = min(model.buffer_size, _STAND_IN_SIZE)
    return {**stand_ins, _KEY: settings}


def read_settings(model: OffPolicyAlgorithm, overridden: Collection[str]) -> None:
    """Give a model that was just loaded its true settings, except those passed to `load`."""
    settings = vars(model).pop(_KEY, {})
    for name in SettingsV1.__annotations__:
        if name in settings and name not in overridden:
            setattr(model, name, settings[name])
