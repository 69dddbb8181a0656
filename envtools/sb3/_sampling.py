"""Cheaper distributions for an on-policy model that acts and trains through its torch policy.

For a few envs, torch's distributions take longer to check their arguments and to sample than a
small network takes to run. The stand-ins here draw the same random numbers with fewer calls, and
leave anything that is not a number to SB3's own class, which raises.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from torch.distributions import Categorical, Normal

from envtools.sb3._direct.methods import changed_method


class _QuickCategorical(CategoricalDistribution):
    def proba_distribution(self, action_logits: torch.Tensor) -> _QuickCategorical:
        log_probs = action_logits.log_softmax(-1)
        if math.isnan(log_probs.sum().item()):
            # SB3's class raises here, or in `sample` if torch's checks are off.
            self.__class__ = CategoricalDistribution  # type: ignore[assignment]
            return self.proba_distribution(action_logits)
        self.distribution = Categorical(probs=log_probs.exp(), validate_args=False)
        self.distribution.logits = log_probs  # torch would derive them from clamped probabilities
        return self

    def sample(self) -> torch.Tensor:
        probs = self.distribution.probs
        return (probs / torch.empty_like(probs).exponential_()).argmax(-1)  # as `multinomial` draws

    def log_prob(self, actions: torch.Tensor) -> torch.Tensor:
        return self.distribution.logits.gather(-1, actions.unsqueeze(-1)).squeeze(-1)


class _QuickGaussian(DiagGaussianDistribution):
    def proba_distribution(
        self, mean_actions: torch.Tensor, log_std: torch.Tensor
    ) -> _QuickGaussian:
        std = log_std.exp()
        if math.isfinite(mean_actions.sum()) and std.min().item() > 0:
            self.distribution = Normal(mean_actions, std, validate_args=False)
        else:
            super().proba_distribution(mean_actions, log_std)
        return self


_STAND_INS: dict[type, type] = {
    CategoricalDistribution: _QuickCategorical,
    DiagGaussianDistribution: _QuickGaussian,
}


def act(model: OnPolicyAlgorithm, obs: object, **options: object) -> tuple[torch.Tensor, ...]:
    """Call a model's policy, with a quicker class for its distribution where that is safe.

    The class changes for this call alone, so callbacks and saved files never see it.
    """
    policy = model.policy
    distribution = getattr(policy, "action_dist", None)
    stock = type(distribution)
    is_known = stock in _STAND_INS and model.device.type == "cpu"
    if not is_known or policy._forward_hooks or changed_method([policy, distribution], Categorical):
        return policy(obs, **options)
    distribution.__class__ = _STAND_INS[stock]
    try:
        return policy(obs, **options)
    finally:
        distribution.__class__ = stock


@contextlib.contextmanager
def quick_log_probs(model: OnPolicyAlgorithm) -> Iterator[None]:
    """Have a discrete policy use the quicker class while SB3's own `train` runs.

    A Gaussian keeps SB3's class, which also checks the stored actions.
    """
    policy = model.policy
    distribution = getattr(policy, "action_dist", None)
    is_known = type(distribution) is CategoricalDistribution and model.device.type == "cpu"
    involved = [model, policy, distribution, model.rollout_buffer]
    if not is_known or changed_method(involved, Categorical):
        yield
        return
    distribution.__class__ = _QuickCategorical
    try:
        yield
    finally:
        distribution.__class__ = CategoricalDistribution
