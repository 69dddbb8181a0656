"""sb3-contrib's `RecurrentPPO`, on unpadded minibatches and the fused LSTM kernel."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import numpy as np
import sb3_contrib
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from envtools._data import nest
from envtools._data.arrays import as_numpy
from envtools._envs.dialect import keeps_filler
from envtools._recording.recorder import VectorRecorder
from envtools.sb3._direct.mixin import DirectMixin
from envtools.sb3._direct.watch import runs_own_code
from envtools.sb3._on_policy import ChunkMixin, RolloutStep
from envtools.sb3._rollout_buffers import (
    KEEPS_FILLER_IN,
    DictSequenceBuffer,
    PieceStates,
    SequenceBuffer,
    Unpadded,
    rebuilt,
)

# Layers whose statistics or random draws change with the rows that they get.
_DEPEND_ON_ROWS = (_BatchNorm, _DropoutNd, torch.nn.RReLU)
_stock_process_sequence = RecurrentActorCriticPolicy._process_sequence


def _process_sequence(features: torch.Tensor, states: Any, starts: torch.Tensor, lstm: Any) -> Any:
    """Stand in for the policy's method of this name, which loops over time at any reset.

    Args:
        features: `[B, features]`: one step of each env, or a minibatch of sequences.
        states: The hidden and cell states at their starts, each `[layers, sequences, units]`.
        starts: `[B]`, 1 where an episode begins.
        lstm: The module to run.
    """
    if isinstance(states, PieceStates):
        return states.pieces.run(lstm, features, states), None  # training has no use for the state
    is_plain = type(lstm) is torch.nn.LSTM and not runs_own_code(lstm)
    if not is_plain or lstm.proj_size or (lstm.dropout and lstm.training):
        return _stock_process_sequence(features, states, starts, lstm)

    sequences = states[0].shape[1]
    if len(features) != sequences:
        # Padded sequences. If episodes start only where they do, clear those states here, and
        # sb3-contrib then needs just one call of the LSTM.
        flags = starts.reshape(sequences, -1)
        if not flags[:, 1:].any():
            states = tuple(part * (1.0 - flags[:, :1]) for part in states)
            starts = torch.zeros_like(starts)
        return _stock_process_sequence(features, states, starts, lstm)

    # One step of each env. The cell function spares the fused kernel's set-up.
    keep = (1.0 - starts).reshape(-1, 1)  # `predict` may be given a single flag
    hidden = []
    cell = []
    for layer, weights in enumerate(lstm.all_weights):
        state = (states[0][layer] * keep, states[1][layer] * keep)
        features, memory = torch.lstm_cell(features, state, *weights)
        hidden.append(features)
        cell.append(memory)
    return features, (torch.stack(hidden), torch.stack(cell))


@dataclasses.dataclass
class RecurrentStep(RolloutStep):
    """Also what went into the LSTMs and came out, under sb3-contrib's names."""

    episode_starts: torch.Tensor  # [N]
    lstm_states: Any  # the actor's and the critic's, after the step


class RecurrentPPO(ChunkMixin, DirectMixin, sb3_contrib.RecurrentPPO):
    """sb3-contrib's `RecurrentPPO`, quicker, with Gymnasium vector envs and `last_chunk`.

    It trains on the same minibatches, but without their padding, and one of a single row gives no
    NaN. With `squash_output` it rescales actions in training, as `predict` does.

    Some code could tell that the padding is gone: a subclass's own `train`, dropout, batch norm,
    and any class, method or forward hook of yours in the policy. A model that has one when `learn`
    begins keeps the padding, unless the env has filler steps. A policy that overrides
    `evaluate_actions` or `_process_sequence` always keeps it, and refuses filler.

    Besides the usual arguments, it takes this keyword.

    Keyword Args:
        direct (bool): It has no effect, since this algorithm has no direct path.
    """

    policy: RecurrentActorCriticPolicy
    _last_lstm_states: Any
    _stands_in_for = sb3_contrib.RecurrentPPO
    _plain_policy: ClassVar[type[RecurrentActorCriticPolicy]] = RecurrentActorCriticPolicy

    def _setup_model(self) -> None:
        super()._setup_model()
        is_dict = isinstance(self.observation_space, spaces.Dict)
        kind = DictSequenceBuffer if is_dict else SequenceBuffer
        self.rollout_buffer = rebuilt(self.rollout_buffer, kind)
        # The policy keeps its class, which may be the user's, and which a saved model names.
        if self._is_fused():
            self.policy._process_sequence = _process_sequence  # type: ignore[assignment]

    def _is_fused(self) -> bool:
        """Tell whether the policy leaves it to us how the LSTM is run."""
        if vars(self.policy).get("_process_sequence") not in (None, _process_sequence):
            return False
        return all(
            getattr(type(self.policy), name) is getattr(self._plain_policy, name)
            for name in ("_process_sequence", "evaluate_actions")
        )

    def _prepare_buffer(self, env: VecEnv) -> None:
        if keeps_filler(env) and not self._is_fused():
            name = type(self.policy).__name__
            raise ValueError(f"{name}, which overrides how the LSTM is run, {KEEPS_FILLER_IN}")
        super()._prepare_buffer(env)
        if isinstance(self.rollout_buffer, Unpadded):
            self.rollout_buffer.padded = not keeps_filler(env) and self._could_notice_padding()

    def _could_notice_padding(self) -> bool:
        """Tell whether training might go otherwise than on stock if minibatches lost padding."""
        inherited = super(DirectMixin, type(self)).train
        own_train = type(self).train is not RecurrentPPO.train
        if own_train or inherited is not sb3_contrib.RecurrentPPO.train or not self._is_fused():
            return True
        for module in self.policy.modules():
            has_dropout = isinstance(module, torch.nn.LSTM) and module.dropout > 0
            if has_dropout or isinstance(module, _DEPEND_ON_ROWS) or runs_own_code(module):
                return True
        return False

    def train(self) -> None:
        """Do as sb3-contrib does."""
        super().train()
        buffer = self.rollout_buffer
        if isinstance(buffer, Unpadded) and buffer.expects_filler:
            real = buffer.real_rows()  # sb3-contrib has logged this over all rows
            explained = explained_variance(buffer.values[real, 0], buffer.returns[real, 0])
            self.logger.record("train/explained_variance", explained)

    def _act(self, obs: Any, recorder: VectorRecorder, **masks: np.ndarray) -> RecurrentStep:
        before = self._last_lstm_states
        starts = torch.tensor(self._last_episode_starts, dtype=torch.float32, device=self.device)
        with torch.no_grad():
            actions, values, log_probs, after = self.policy(obs, before, starts, **masks)

        def lanes_first(state: torch.Tensor) -> np.ndarray:
            return as_numpy(state).swapaxes(0, 1)

        state = nest.apply(lanes_first, before)
        reset = recorder.episode_starts
        if reset.any():  # a chunk holds the state that the policy really started from
            state = nest.apply(lambda x: np.where(reset[:, None, None], 0, x), state)
        recorder.annotate(None, state, nest.apply(lanes_first, after))
        also_stored = {"lstm_states": before, **masks}
        return RecurrentStep(as_numpy(actions), values, log_probs, also_stored, starts, after)

    def _values(self, obs: Any, step: Any, lane: int | None = None) -> torch.Tensor:
        state = step.lstm_states.vf
        starts = self._last_episode_starts
        if lane is not None:  # a final observation belongs to the episode that the state is from
            state = tuple(x[:, lane : lane + 1].contiguous() for x in state)
            step.terminal_lstm_state = state  # for callbacks
            starts = np.zeros(1)
        flags = torch.tensor(starts, dtype=torch.float32, device=self.device)
        with torch.no_grad():
            return self.policy.predict_values(obs, state, flags)

    def _advance(self, step: Any, obs: Any, starts: np.ndarray) -> None:
        super()._advance(step, obs, starts)
        self._last_lstm_states = step.lstm_states
