"""SB3's rollout buffers, filled from a chunk and rid of its invalid rows."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from envtools._data import nest
from envtools._data.chunk import Chunk
from envtools.returns import gae

TRAINED_ON = ("observations", "actions", "values", "log_probs", "advantages", "returns")


def with_time_out_bonus(chunk: Chunk, next_value: np.ndarray, gamma: float) -> np.ndarray:
    """Return the rewards as SB3's buffers hold them: a truncation's bootstrap is added in."""
    return chunk.reward + np.float32(gamma) * np.where(chunk.truncated, next_value, 0)


class FromChunk(RolloutBuffer):
    """Takes a whole rollout at once. It then looks to callbacks as SB3's own would."""

    valid: np.ndarray

    def fill(self, chunk: Chunk, next_value: np.ndarray) -> None:
        rows = chunk.shape
        if isinstance(chunk.obs, dict):
            shapes: Any = self.obs_shape
            obs: Any = {key: x.reshape(rows + shapes[key]) for key, x in chunk.obs.items()}
        else:
            obs = chunk.obs.reshape(rows + self.obs_shape)
        # Copies, since callbacks may rewrite a buffer and a chunk is never written again.
        self.observations = nest.apply(np.copy, obs)
        # The dtype that SB3 stores and trains on depends on its version.
        self.actions = chunk.action.reshape(*rows, self.action_dim).astype(self.actions.dtype)
        self.values = chunk.extras["value"].copy()
        self.log_probs = chunk.extras["log_prob"].copy()
        self.rewards = with_time_out_bonus(chunk, next_value, self.gamma)
        self.episode_starts = chunk.reset.astype(np.float32)
        self.advantages, self.returns = gae(
            chunk, value=self.values, next_value=next_value, gamma=self.gamma, lam=self.gae_lambda
        )
        self.valid = chunk.valid
        self.pos = self.buffer_size
        self.full = True


class ChunkBuffer(FromChunk):
    """Gives minibatches of the valid rows."""

    def get(self, batch_size: int | None = None) -> Generator[Any, None, None]:
        if self.valid.all():
            yield from super().get(batch_size)
            return
        if not self.generator_ready:
            kept = np.flatnonzero(self.valid.T)
            for name in TRAINED_ON:
                flat = nest.apply(self.swap_and_flatten, getattr(self, name))
                setattr(self, name, nest.take(flat, kept))
            self.generator_ready = True
        order = np.random.permutation(len(self.values))
        if len(order) == 1:
            order = order.repeat(2)  # the deviation of one advantage is NaN, and that of twins is 0
        size = batch_size or len(order)
        # Equal shares, so that the filler does not leave a last minibatch of a row or two.
        for part in np.array_split(order, max(1, round(len(order) / size))):
            yield self._get_samples(part)


class DictChunkBuffer(ChunkBuffer, DictRolloutBuffer):
    """The same for Dict observations."""
