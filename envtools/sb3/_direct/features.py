"""What SB3's `FlattenExtractor` and `CombinedExtractor` make of observations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs

from envtools._data.nest import Nest


def features_of(obs: Nest, space: spaces.Space[Any]) -> np.ndarray:
    """Turn a batch of observations that are not images into `[B, features]` float32."""
    if type(space) is spaces.Box:
        return np.asarray(obs, np.float32).reshape(len(obs), -1)
    if isinstance(space, spaces.Dict):
        assert isinstance(obs, Mapping)
        return np.hstack([features_of(obs[key], part) for key, part in space.items()])
    encoded = preprocess_obs(torch.as_tensor(obs), space)  # which refuses a choice out of range
    assert isinstance(encoded, torch.Tensor)
    return encoded.numpy().reshape(len(obs), -1)
