"""Adding a step to SB3's rollout buffer, without the extra copy that it makes of everything."""

from __future__ import annotations

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer

from envtools.sb3._direct.methods import fingerprint

_KNOWN = "20c47c7f"  # the `fingerprint` of the `RolloutBuffer.add` that `add_row` was held against


def has_known_add(buffer: RolloutBuffer) -> bool:
    """Tell whether `add_row` does what this buffer's `add` would."""
    code = getattr(type(buffer).add, "__code__", None)
    return code is not None and "add" not in vars(buffer) and fingerprint(code) == _KNOWN


def add_row(
    buffer: RolloutBuffer,
    obs: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    starts: np.ndarray,
    values: torch.Tensor,
    log_probs: torch.Tensor,
) -> None:
    """Write one step of every env into the buffer's next row."""
    row = buffer.pos
    if obs.ndim == 1:  # the buffer gives a lone number an axis
        obs = obs.reshape(buffer.observations.shape[1:])
    buffer.observations[row] = obs
    buffer.actions[row] = actions.reshape(buffer.actions.shape[1:])
    buffer.rewards[row] = rewards
    buffer.episode_starts[row] = starts
    buffer.values[row] = values.numpy().ravel()
    buffer.log_probs[row] = log_probs.numpy()
    buffer.pos = row + 1
    buffer.full = buffer.pos == buffer.buffer_size
