"""Sends the acting and training of PPO and A2C down the direct path, whenever the gate allows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.buffers import RolloutBuffer

from envtools._data.nest import Nest
from envtools.sb3._direct.actor_critic import ActorCritic
from envtools.sb3._direct.eligibility import DirectSwitch
from envtools.sb3._direct.methods import fingerprint
from envtools.sb3._direct.on_policy_updates import update_a2c, update_ppo

# Adding a step to SB3's rollout buffer, without the extra copy that it makes of everything.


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


if TYPE_CHECKING:
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.type_aliases import PyTorchObs

    from envtools._recording.recorder import VectorRecorder
    from envtools.sb3._on_policy import ChunkMixin as _Base
    from envtools.sb3._on_policy import Locals
else:
    _Base = object


class DirectOnPolicy(DirectSwitch, _Base):
    """Goes before `ChunkMixin`, and takes over the parts of its loop that run the policy."""

    _network: ActorCritic | None = None  # None on the ordinary path

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_network"]

    def _setup_learn(self, *args: object, **kwargs: object) -> tuple[int, BaseCallback]:
        self._network = None  # so each `learn` begins by asking the gate
        return super()._setup_learn(*args, **kwargs)

    def _choose_path(self) -> ActorCritic | None:
        """Ask the gate, and return the network if the direct path is open."""
        if not self.update_path().direct:
            self._network = None
        elif self._network is None or not self._network.is_current(self.policy, self.n_envs):
            self._network = ActorCritic(self.policy, self.n_envs)
        return self._network

    def _acting_network(self) -> ActorCritic | None:
        """Return the network. The gate is too slow for every step, so ask only after a change."""
        network = self._network
        if network is None or (self.direct and network.is_current(self.policy, self.n_envs)):
            return network
        return self._choose_path()

    def _set_acting_mode(self) -> None:
        if network := self._acting_network() or self._choose_path():
            network.set_training_mode(False)
        else:
            super()._set_acting_mode()

    def _act_without_grad(
        self, obs: PyTorchObs, recorder: VectorRecorder, names: Locals
    ) -> tuple[torch.Tensor, ...]:
        network = self._acting_network()
        if network and (outputs := network.act(cast(Nest, self._last_obs))):
            return outputs
        return super()._act_without_grad(obs, recorder, names)

    def _final_value(self, obs: PyTorchObs, lane: int, names: Locals) -> torch.Tensor:
        if network := self._acting_network():
            return network.values(cast(Nest, obs))
        return super()._final_value(obs, lane, names)

    def _last_values(self, names: Locals) -> torch.Tensor:
        if network := self._acting_network():
            return network.values(names["new_obs"])
        return super()._last_values(names)

    def _add_method(self, buffer: RolloutBuffer) -> Callable[..., None]:
        if self._network and has_known_add(buffer):
            return partial(add_row, buffer)
        return buffer.add

    def train(self) -> None:
        """Do as SB3 does."""
        network = self._choose_path()
        if network is None:
            super().train()
        elif isinstance(self, PPO):
            update_ppo(self, network)
        else:
            assert isinstance(self, A2C)
            update_a2c(self, network)
