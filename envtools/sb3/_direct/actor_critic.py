"""SB3's `ActorCriticPolicy`, on views of its weights."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor

from envtools._data.nest import Nest
from envtools.sb3._direct.eligibility import Snapshot
from envtools.sb3._direct.mlp import Mlp, features_of
from envtools.sb3._direct.old_distributions import Categorical, Gaussian
from envtools.sb3._direct.old_optimizer import Stepper


class Judgement(NamedTuple):
    values: np.ndarray  # [B, 1]
    log_probs: np.ndarray  # [B]
    entropy: float  # the batch's mean


class ActorCritic:
    """Acts, values and learns for a policy that has passed the gate, while `is_current`."""

    def __init__(self, policy: ActorCriticPolicy, num_envs: int) -> None:
        self._policy = policy
        self._num_envs = num_envs
        vars(policy.action_dist).setdefault("distribution", None)  # acting is no change
        self._snapshot = Snapshot(policy, policy.action_dist)
        self._space = policy.observation_space
        self._action_dist = policy.action_dist
        self._actor = Mlp([*policy.mlp_extractor.policy_net, policy.action_net])
        self._critic = Mlp([*policy.mlp_extractor.value_net, policy.value_net])
        self._action_shape = (num_envs, *(policy.action_space.shape or ()))
        self._distribution: Categorical | Gaussian
        if isinstance(policy.action_dist, DiagGaussianDistribution):
            self._distribution = Gaussian(policy, num_envs)
        else:
            self._distribution = Categorical(policy, num_envs)
        self._stepper = Stepper(policy.optimizer)
        self._has_descended = False  # in this update

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copy would view nothing, so a copied model makes its own

    def is_current(self, policy: ActorCriticPolicy, num_envs: int) -> bool:
        """Tell whether acting is still as `policy` would. New values of weights do no harm."""
        is_same = policy is self._policy and policy.action_dist is self._action_dist
        return is_same and num_envs == self._num_envs and self._snapshot.holds()

    def set_training_mode(self, mode: bool) -> None:
        for attributes in self._snapshot.attributes:  # a module's `__setattr__` is slow
            attributes["training"] = mode

    @np.errstate(all="ignore")  # torch does not warn of an overflow either
    def act(self, obs: Nest) -> tuple[torch.Tensor, ...] | None:
        """Return what the policy's `forward` does, or None if it has to deal with a NaN."""
        features = features_of(obs, self._space)
        if len(features) != self._num_envs:
            return None
        sample = self._distribution.sample(self._actor(features))
        if sample is None:
            return None
        return (
            torch.from_numpy(sample.actions.reshape(self._action_shape)),
            torch.from_numpy(self._critic(features)),
            torch.from_numpy(sample.log_probs),
        )

    @np.errstate(all="ignore")
    def values(self, obs: Nest) -> torch.Tensor:
        """Return what the policy's `predict_values` does."""
        return torch.from_numpy(self._critic(features_of(obs, self._space)))

    def begin_update(self) -> None:
        """Enter training mode, and catch up with an optimizer whose state has been replaced."""
        self.set_training_mode(True)
        if not self._stepper.is_current(self._policy.optimizer):
            self._stepper = Stepper(self._policy.optimizer)
        self._has_descended = False

    def evaluate(self, obs: Nest, actions: np.ndarray) -> Judgement:
        """Do as the policy's `evaluate_actions` does, and keep what `descend` needs."""
        features = features_of(obs, self._space)
        log_probs, entropy = self._distribution.evaluate(self._actor(features), actions)
        if not math.isfinite(log_probs.sum()):  # let torch raise, where it would
            tensors = obs_as_tensor(obs, self._policy.device)  # type: ignore[arg-type]
            chosen = torch.from_numpy(actions)
            if isinstance(self._policy.action_space, spaces.Discrete):
                chosen = chosen.flatten()
            self._policy.evaluate_actions(tensors, chosen)
        return Judgement(self._critic(features), log_probs, entropy)

    def descend(
        self, by_value: np.ndarray, by_log_prob: np.ndarray, by_entropy: float, max_norm: float
    ) -> None:
        """Step the optimizer, given the loss's gradient by each row of the last `evaluate`."""
        if not self._has_descended:  # a callback may have kept the last update's gradients
            self._stepper.renew_gradients()
            self._actor.forget_gradients()
            self._critic.forget_gradients()
            self._has_descended = True
        self._actor.backward(self._distribution.backward(by_log_prob, by_entropy))
        self._critic.backward(by_value)
        self._stepper.step(max_norm)
