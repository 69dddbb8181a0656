"""Sampled transitions, in the form that SB3's algorithms take."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from envtools._data import nest
from envtools._data.transitions import Transitions

Samples = ReplayBufferSamples | DictReplayBufferSamples


class _Prioritized:
    """Attributes beside a named tuple's fields, so that it still unpacks as SB3's does."""

    weights: torch.Tensor  # [B, 1]: what to multiply each row's loss by
    indices: np.ndarray  # [B]: for `update_priorities`

    def _replace(self, **fields: object) -> Any:
        changed = super()._replace(**fields)  # type: ignore[misc]
        vars(changed).update(vars(self))
        return changed


class PrioritizedSamples(_Prioritized, ReplayBufferSamples):
    """SB3's samples, with `weights` and `indices`."""


class PrioritizedDictSamples(_Prioritized, DictReplayBufferSamples):
    """SB3's samples of Dict observations, with `weights` and `indices`."""


def as_samples(
    batch: Transitions, gamma: float, device: torch.device, *, prioritized: bool
) -> Samples:
    """Turn a batch into tensors. SB3 keeps `dones` apart from `discounts`."""
    arrays = (
        batch.obs,
        batch.action,
        batch.next_obs,
        (batch.discount == 0).astype(np.float32)[:, None],
        batch.reward[:, None],
        (gamma**batch.num_steps).astype(np.float32)[:, None],
    )
    fields = nest.apply(lambda array: torch.from_numpy(array).to(device), arrays)
    is_dict = isinstance(batch.obs, dict)
    if not prioritized:
        return DictReplayBufferSamples(*fields) if is_dict else ReplayBufferSamples(*fields)
    samples = PrioritizedDictSamples(*fields) if is_dict else PrioritizedSamples(*fields)
    samples.weights = torch.as_tensor(batch.weight, device=device)[:, None]
    samples.indices = np.asarray(batch.index)
    return samples
