"""Savings inside SB3's own acting and training. Each lasts for one call, and leaves no trace."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import recursive_getattr
from torch.distributions import Categorical, Normal

from envtools.sb3._direct.methods import changed_method

_OPTION = {torch.optim.Adam: "fused", torch.optim.AdamW: "fused", torch.optim.RMSprop: "foreach"}


@contextlib.contextmanager
def batched_optimizers(model: BaseAlgorithm) -> Iterator[None]:
    """Have each optimizer update all its parameters in one call, unless it was told how to work.

    On the CPU torch loops over them in Python, which for SB3's small networks is a good part of a
    gradient step. The results differ by rounding alone, since a group of parameters for which that
    would not hold is left as it is.
    """
    changed = []
    names = model._get_torch_save_params()[0] if model.device.type == "cpu" else []
    for name in names:  # of the policy and the optimizers
        optimizer = recursive_getattr(model, name)
        if option := _OPTION.get(type(optimizer)):
            for group in optimizer.param_groups:
                was_told = group["foreach"] is not None or group.get("fused") is not None
                if was_told or group["differentiable"]:
                    continue
                if all(_is_plain(optimizer, parameter) for parameter in group["params"]):
                    group[option] = True
                    changed.append((group, option))
    try:
        yield
    finally:
        for group, option in changed:
            group[option] = None


def _is_plain(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> bool:
    """Tell whether the fused kernel can update a parameter.

    It takes only real numbers, and walks the memory of a parameter, its gradient and its moments
    side by side, so they must all be in one order. After a change to `channels_last` they are not.
    """
    if parameter.dtype not in (torch.float32, torch.float64) or not parameter.is_contiguous():
        return False
    companions = (parameter.grad, *optimizer.state.get(parameter, {}).values())
    return all(x.is_contiguous() for x in companions if isinstance(x, torch.Tensor))


@contextlib.contextmanager
def temporarily(target: object, **values: object) -> Iterator[None]:
    """Give an object other instance attributes for a while."""
    attributes = vars(target)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


# Cheaper distributions for an on-policy model that acts and trains through its torch policy.
#
# For a few envs, torch's distributions take longer to check their arguments and to sample than a
# small network takes to run. The stand-ins here draw the same random numbers with fewer calls, and
# leave anything that is not a number to SB3's own class, which raises.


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
