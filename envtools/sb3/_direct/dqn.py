"""DQN's greedy action and its update, on NumPy views of the weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3 import DQN

from envtools._data.nest import Nest
from envtools._data.transitions import Transitions
from envtools.sb3._direct.eligibility import Snapshot
from envtools.sb3._direct.methods import NAMES
from envtools.sb3._direct.mlp import Mlp, features_of
from envtools.sb3._direct.old_optimizer import Stepper


class Errors(NamedTuple):
    """What an update found, before it changed the weights."""

    mean_loss: float  # without the rows' weights
    td_error: np.ndarray  # [B]


class DirectQLearning:
    """Views of the policy of a model that has passed the gate."""

    def __init__(self, model: DQN) -> None:
        policy = self._policy = model.policy
        self._space = policy.observation_space
        self._online = Mlp(policy.q_net.q_net)
        self._target = Mlp(policy.q_net_target.q_net)
        self._stepper = Stepper(policy.optimizer)
        self._snapshot = Snapshot(policy)
        self._attributes = [vars(module) for module in (policy, *policy.q_net.modules())]

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Become None in a copy of the model, whose weights these would not be views of."""
        return type(None), ()

    def can_act(self, model: DQN) -> bool:
        """Tell whether the networks are as the gate saw them. It is too slow to ask every step."""
        if model.policy is not self._policy or not NAMES.isdisjoint(vars(model)):
            return False
        return self._snapshot.holds() and not torch._C._is_any_autocast_enabled()

    def can_train(self, model: DQN) -> bool:
        """Tell whether these are still views of all the memory that an update writes to."""
        return self.can_act(model) and self._stepper.is_current(self._policy.optimizer)

    def begin_update(self) -> None:
        """Enter training mode, and leave the last update's gradients to whoever has kept them."""
        for attributes in self._attributes:  # a module's `__setattr__` is slow
            attributes["training"] = True
        self._stepper.renew_gradients()
        self._online.forget_gradients()

    @np.errstate(all="ignore")  # torch does not warn of an overflow either
    def greedy_actions(self, obs: Nest) -> np.ndarray:
        """Return the action of the highest value, `[N]`, for each of `N` observations."""
        return self._online(features_of(obs, self._space)).argmax(axis=1)

    @np.errstate(all="ignore")
    def update(
        self, batch: Transitions, weights: np.ndarray | float, max_grad_norm: float
    ) -> Errors:
        """Take one step down the weighted mean of the Huber loss of the TD errors."""
        best_next = self._target(features_of(batch.next_obs, self._space)).max(axis=1)
        target = batch.reward + batch.discount * best_next
        values = self._online(features_of(batch.obs, self._space))
        count = len(target)
        action = batch.action[:, 0].astype(np.int64, copy=False)
        taken = np.ravel_multi_index((np.arange(count), action), values.shape)
        error = values.take(taken) - target

        # The loss is error**2 / 2 up to an error of 1, and goes on from there in a straight line.
        slope = np.minimum(np.maximum(error, -1), 1)
        mean_loss = float(slope.dot(error - slope / 2)) / count
        gradient = np.zeros(values.shape, np.float32)
        gradient.put(taken, slope * weights / count)
        self._online.backward(gradient)
        self._stepper.step(max_grad_norm)
        return Errors(mean_loss, error)
