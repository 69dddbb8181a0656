"""Cheaper sampling for an on-policy model that acts through its torch policy.

For a few envs, torch's distributions take longer to check their arguments and to sample than a
small network takes to run. The stand-ins here draw the same random numbers with fewer calls, and
leave anything that is not a number to SB3's own class, which raises.
"""

from __future__ import annotations

import math

import torch
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from torch.distributions import Categorical, Normal


class _QuickCategorical(CategoricalDistribution):
    def proba_distribution(self, action_logits: torch.Tensor) -> _QuickCategorical:
        log_probs = action_logits.log_softmax(-1)
        if math.isnan(log_probs.sum()):
            super().proba_distribution(action_logits)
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


def act(policy: ActorCriticPolicy, obs: object, **options: object) -> tuple[torch.Tensor, ...]:
    """Call a policy, with a quicker class for its action distribution if that is known to be safe.

    The class changes for this call alone, so callbacks and saved files never see it.
    """
    distribution = getattr(policy, "action_dist", None)
    stock = type(distribution)
    if stock not in _STAND_INS or not _samples_as_stock(policy):
        return policy(obs, **options)
    distribution.__class__ = _STAND_INS[stock]
    try:
        return policy(obs, **options)
    finally:
        distribution.__class__ = stock


def _samples_as_stock(policy: ActorCriticPolicy) -> bool:
    """Tell whether SB3's own code is all that uses the distribution, and on the CPU."""
    forward = getattr(policy.forward, "__func__", None)
    build = getattr(policy._get_action_dist_from_latent, "__func__", None)
    return (
        forward is ActorCriticPolicy.forward
        and build is ActorCriticPolicy._get_action_dist_from_latent
        and not policy._forward_hooks
        and not any(map(callable, vars(policy.action_dist).values()))  # a replaced method
        and policy.value_net.weight.is_cpu
    )
