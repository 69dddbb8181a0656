"""sb3-contrib's `RecurrentPPO`, on unpadded minibatches and the fused LSTM kernel.

The minibatches hold the same rows as sb3-contrib's, and start from the same stored states.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RecurrentRolloutBufferSamples, RNNStates
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import explained_variance, obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from envtools._data import nest
from envtools._data.arrays import as_numpy
from envtools._recording.vector_recorder import VectorRecorder
from envtools.sb3._constructors import StockRecurrentPPO
from envtools.sb3._on_policy import ChunkMixin
from envtools.sb3._rollout_buffers import FromChunk
from envtools.torch._pieces import Pieces

_STATES = ("hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf")
_stock_process_sequence = RecurrentActorCriticPolicy._process_sequence


class _PieceStates(tuple[torch.Tensor, ...]):
    """The hidden and cell states at the start of each piece, with the pieces themselves.

    A policy hands its states on untouched, so the layout can travel with them.
    """

    pieces: Pieces


def _process_sequence(features: torch.Tensor, states: Any, starts: torch.Tensor, lstm: Any) -> Any:
    """Stand in for the policy's method of this name, which loops over time at any reset."""
    if isinstance(states, _PieceStates):
        return states.pieces.run(lstm, features, states), None  # training has no use for the state
    if len(features) != states[0].shape[1] or lstm.proj_size or (lstm.dropout and lstm.training):
        return _stock_process_sequence(features, states, starts, lstm)
    # One step of each env. The cell function spares the fused kernel's set-up.
    keep = (1.0 - starts)[:, None]
    hidden = []
    cell = []
    for layer, weights in enumerate(lstm.all_weights):
        state = (states[0][layer] * keep, states[1][layer] * keep)
        features, memory = torch.lstm_cell(features, state, *weights)
        hidden.append(features)
        cell.append(memory)
    return features, (torch.stack(hidden), torch.stack(cell))


class _Unpadded(FromChunk):
    """Gives each minibatch as its valid rows alone, cut into pieces at episode starts."""

    def get(self, batch_size: int | None = None) -> Generator[Any, None, None]:
        return (batch for batch in super().get(batch_size) if batch is not None)

    def _get_samples(self, rows: np.ndarray, new_env: Any = None, env: Any = None) -> Any:  # type: ignore[override]
        rows = rows[self.valid.T.ravel()[rows]]
        if not len(rows):
            return None
        if len(rows) == 1:
            rows = rows.repeat(2)  # the deviation of one advantage is NaN, and that of twins is 0
        resets = self.episode_starts[rows, 0]
        starts = (resets > 0) | (new_env[rows, 0] > 0) | (np.diff(rows, prepend=-2) != 1)
        pieces = Pieces(starts, self.device)

        def tensor(array: np.ndarray) -> torch.Tensor:
            return torch.as_tensor(array, device=self.device)

        first = [
            tensor(getattr(self, name)[rows[pieces.first]]).transpose(0, 1) for name in _STATES
        ]
        actor = _PieceStates(first[:2])
        critic = _PieceStates(first[2:])
        actor.pieces = critic.pieces = pieces
        return RecurrentRolloutBufferSamples(
            observations=nest.apply(tensor, nest.take(self.observations, rows)),
            actions=tensor(self.actions[rows].astype(np.float32)),
            old_values=tensor(self.values[rows, 0]),
            old_log_prob=tensor(self.log_probs[rows, 0]),
            advantages=tensor(self.advantages[rows, 0]),
            returns=tensor(self.returns[rows, 0]),
            lstm_states=RNNStates(actor, critic),
            episode_starts=tensor(resets),
            mask=torch.ones(len(rows), device=self.device),
        )


class _Buffer(_Unpadded, RecurrentRolloutBuffer):
    pass


class _DictBuffer(_Unpadded, RecurrentDictRolloutBuffer):  # type: ignore[misc]
    pass


class RecurrentPPO(ChunkMixin, StockRecurrentPPO):
    """sb3-contrib's `RecurrentPPO`, quicker, with Gymnasium vector envs and `last_chunk`."""

    _last_lstm_states: Any

    def _setup_model(self) -> None:
        super()._setup_model()
        if self._is_fused():
            self.policy._process_sequence = _process_sequence  # type: ignore[assignment]

    def _is_fused(self) -> bool:
        """A policy that overrides the LSTM's part keeps sb3-contrib's padded minibatches."""
        kind = type(self.policy)
        return all(
            getattr(kind, name) is getattr(RecurrentActorCriticPolicy, name)
            for name in ("_process_sequence", "evaluate_actions")
        )

    def _buffer_class(self, stock: type[RolloutBuffer]) -> type[RolloutBuffer]:
        if not self._is_fused():
            return stock
        return _DictBuffer if stock is RecurrentDictRolloutBuffer else _Buffer

    def _custom_part(self) -> str:
        return f"{type(self.policy).__name__}, which overrides how the LSTM is run,"

    def train(self) -> None:
        """Do as sb3-contrib does."""
        super().train()
        buffer = self.rollout_buffer
        if isinstance(buffer, FromChunk) and not buffer.valid.all():
            real = buffer.valid.T.ravel()  # sb3-contrib has logged this over all rows
            explained = explained_variance(buffer.values[real, 0], buffer.returns[real, 0])
            self.logger.record("train/explained_variance", explained)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
    ) -> bool:
        """Record one chunk, and fill the buffer from it.

        Args:
            env: The envs to step.
            callback: Told of every step, as by SB3.
            rollout_buffer: The buffer to fill.
            n_rollout_steps: The rows of the chunk.

        Returns:
            False if a callback stopped the run.
        """
        kind = ChunkMixin if self._is_fused() else StockRecurrentPPO
        return kind.collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps)

    def _act(self, obs: PyTorchObs, recorder: VectorRecorder) -> tuple[torch.Tensor, ...]:
        reset = recorder.episode_starts
        starts = torch.as_tensor(reset, dtype=torch.float32, device=self.device)
        before = nest.apply(
            lambda x: np.where(reset[:, None], 0, as_numpy(x)), self._last_lstm_states
        )
        for name, state in zip(_STATES, nest.leaves(before), strict=True):
            getattr(self.rollout_buffer, name)[recorder.row] = state
        *outputs, self._last_lstm_states = self.policy(obs, self._last_lstm_states, starts)
        state, next_state = nest.apply(  # chunks keep states with lanes first
            lambda x: as_numpy(x).swapaxes(0, 1), (before, self._last_lstm_states)
        )
        recorder.annotate(None, state, next_state)
        return tuple(outputs)

    def _value(self, obs: Any, state: Any = None) -> torch.Tensor:
        critic = nest.apply(
            lambda x: torch.as_tensor(x, device=self.device).transpose(0, 1), state.vf
        )
        running = torch.zeros(critic[0].shape[1], device=self.device)
        policy: Any = self.policy
        return policy.predict_values(obs_as_tensor(obs, self.device), critic, running).flatten()
