"""Envs that give tensors, and so take them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorObservationWrapper

from envtools._data import arrays, nest
from envtools._recording import modes
from envtools._recording.dialect import GymnasiumDialect
from envtools._recording.resets import MaskOptions


class EnvInputs:
    """Turns arrays into what an env takes: tensors on its device, if it gives tensors."""

    def __init__(self, dialect: GymnasiumDialect) -> None:
        wrappers = modes.layers(dialect.env)[:-1]
        self._model: object = None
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
        if self._model is None:
            return actions
        return nest.apply(self._tensor, actions)

    def masked(self, mask: np.ndarray, options: Mapping[str, Any] | None = None) -> MaskOptions:
        """Return `reset` options that hold `mask` as the env takes it."""
        masked = MaskOptions(mask.copy() if self._numpy_masks else self._tensor(mask))
        masked.update(options or {})
        return masked

    def _tensor(self, value: object) -> Any:
        return arrays.like(arrays.as_numpy(value).copy(), self._model)


def without_tensors(value: Any) -> Any:
    """Return an info, or any part of one, with a NumPy copy in place of each tensor."""
    if arrays.is_tensor(value):
        return arrays.as_numpy(value).copy()
    if isinstance(value, Mapping):
        return {key: without_tensors(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_tensors, value))
    return value
