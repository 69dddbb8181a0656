"""sb3-contrib's `RecurrentPPO`, on unpadded minibatches and the fused LSTM kernel."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import explained_variance, obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from envtools._data import nest
from envtools._data.arrays import as_numpy
from envtools._recording.recorder import VectorRecorder
from envtools.sb3._constructors import StockRecurrentPPO
from envtools.sb3._direct.methods import NAMES
from envtools.sb3._on_policy import ChunkMixin, Locals
from envtools.sb3._rollout_buffers import DictSequenceBuffer, PieceStates, SequenceBuffer, Unpadded
from envtools.sb3._steps import keeps_filler

_LIBRARIES = ("envtools", "sb3_contrib", "stable_baselines3", "torch")
_stock_process_sequence = RecurrentActorCriticPolicy._process_sequence


def _process_sequence(features: torch.Tensor, states: Any, starts: torch.Tensor, lstm: Any) -> Any:
    """Stand in for the policy's method of this name, which loops over time at any reset."""
    if isinstance(states, PieceStates):
        return states.pieces.run(lstm, features, states), None  # training has no use for the state
    if not _is_plain_lstm(lstm):
        return _stock_process_sequence(features, states, starts, lstm)
    if len(features) != states[0].shape[1]:
        return _process_padded(features, states, starts, lstm)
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


def _process_padded(features: torch.Tensor, states: Any, starts: torch.Tensor, lstm: Any) -> Any:
    """Run equal sequences. If episodes start only where they do, one call of the LSTM is enough."""
    flags = starts.reshape(states[0].shape[1], -1)
    if not flags[:, 1:].any():
        states = tuple(part * (1.0 - flags[:, :1]) for part in states)
        starts = torch.zeros_like(starts)
    return _stock_process_sequence(features, states, starts, lstm)


def _is_plain_lstm(lstm: torch.nn.Module) -> bool:
    """Tell whether a module does just what torch's LSTM cells do."""
    if type(lstm) is not torch.nn.LSTM or _runs_own_code(lstm):
        return False
    return not lstm.proj_size and not (lstm.dropout and lstm.training)


def _runs_own_code(module: torch.nn.Module) -> bool:
    """Tell whether a module has a class, a method or a hook of the user's."""
    if type(module).__module__.partition(".")[0] not in _LIBRARIES:
        return True
    has_hooks = bool(module._forward_pre_hooks or module._forward_hooks)
    return has_hooks or not NAMES.isdisjoint(vars(module))


def _depends_on_padding(module: torch.nn.Module) -> bool:
    """Tell whether a layer's statistics or random draws may change with the rows that it gets."""
    if _runs_own_code(module):
        return True
    if isinstance(module, torch.nn.LSTM):
        return module.dropout > 0
    return isinstance(module, (_BatchNorm, _DropoutNd, torch.nn.RReLU))


class RecurrentPPO(ChunkMixin, StockRecurrentPPO):
    """sb3-contrib's `RecurrentPPO`, quicker, with Gymnasium vector envs and `last_chunk`."""

    policy: RecurrentActorCriticPolicy
    _last_lstm_states: Any
    _stands_in_for = StockRecurrentPPO
    _plain_policy: ClassVar[type[RecurrentActorCriticPolicy]] = RecurrentActorCriticPolicy

    def _setup_model(self) -> None:
        super()._setup_model()
        # Only the instances change, so a saved model names no class of envtools.
        self.rollout_buffer.__class__ = self._buffer_class()
        if self._is_fused():
            self.policy._process_sequence = _process_sequence  # type: ignore[assignment]

    def _buffer_class(self) -> type[Unpadded]:
        if isinstance(self.observation_space, spaces.Dict):
            return DictSequenceBuffer
        return SequenceBuffer

    def _is_fused(self) -> bool:
        """Tell whether the policy leaves it to us how the LSTM is run."""
        if vars(self.policy).get("_process_sequence") not in (None, _process_sequence):
            return False
        return all(
            getattr(type(self.policy), name) is getattr(self._plain_policy, name)
            for name in ("_process_sequence", "evaluate_actions")
        )

    def _obstacle_to_filler(self) -> str | None:
        if not self._is_fused():
            return f"{type(self.policy).__name__}, which overrides how the LSTM is run,"
        return super()._obstacle_to_filler()

    def _prepare_buffer(self, env: VecEnv) -> None:
        super()._prepare_buffer(env)
        if isinstance(self.rollout_buffer, Unpadded):
            self.rollout_buffer.padded = not keeps_filler(env) and self._could_notice_padding()

    def _could_notice_padding(self) -> bool:
        """Tell whether training might go otherwise than on stock if minibatches lost padding."""
        inherited = super(ChunkMixin, type(self)).train
        own_train = type(self).train is not RecurrentPPO.train
        if own_train or inherited is not StockRecurrentPPO.train or not self._is_fused():
            return True
        return any(map(_depends_on_padding, self.policy.modules()))

    def train(self) -> None:
        """Do as sb3-contrib does."""
        super().train()
        buffer = self.rollout_buffer
        if isinstance(buffer, Unpadded) and buffer.expects_filler:
            real = buffer.real_rows()  # sb3-contrib has logged this over all rows
            explained = explained_variance(buffer.values[real, 0], buffer.returns[real, 0])
            self.logger.record("train/explained_variance", explained)

    def _act(
        self, obs: PyTorchObs, recorder: VectorRecorder, names: Locals
    ) -> tuple[torch.Tensor, ...]:
        before = self._last_lstm_states
        starts = torch.tensor(self._last_episode_starts, dtype=torch.float32, device=self.device)
        *outputs, after = self.policy(obs, before, starts, **self._policy_options(names))
        names.update(episode_starts=starts, lstm_states=after)

        def lanes_first(state: torch.Tensor) -> np.ndarray:
            return as_numpy(state).swapaxes(0, 1)

        state = nest.apply(lanes_first, before)
        reset = recorder.episode_starts
        if reset.any():  # a chunk holds the state that the policy really started from
            state = nest.apply(lambda x: np.where(reset[:, None, None], 0, x), state)
        recorder.annotate(None, state, nest.apply(lanes_first, after))
        return tuple(outputs)

    def _bounded(self, actions: np.ndarray) -> np.ndarray:
        if isinstance(self.action_space, spaces.Box):  # sb3-contrib clips even squashed actions
            return actions.clip(self.action_space.low, self.action_space.high)
        return actions

    def _final_value(self, obs: PyTorchObs, lane: int, names: Locals) -> torch.Tensor:
        state = tuple(x[:, lane : lane + 1].contiguous() for x in names["lstm_states"].vf)
        names["terminal_lstm_state"] = state
        with torch.no_grad():
            running = torch.zeros(1, device=self.device)
            return self.policy.predict_values(obs, state, running)  # type: ignore[arg-type]

    def _last_values(self, names: Locals) -> torch.Tensor:
        obs: Any = obs_as_tensor(names["new_obs"], self.device)
        starts = torch.tensor(names["dones"], dtype=torch.float32, device=self.device)
        with torch.no_grad():
            return self.policy.predict_values(obs, names["lstm_states"].vf, starts)

    def _store(self, names: Locals, **more: object) -> None:
        super()._store(names, lstm_states=self._last_lstm_states, **more)

    def _advance(self, names: Locals) -> None:
        super()._advance(names)
        self._last_lstm_states = names["lstm_states"]
        names["done_"] = names.pop("done")  # as sb3-contrib spells it
