"""Changes to a model that last for one call, and leave no trace."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import cast

import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import recursive_getattr
from torch.distributions import Categorical, Normal
from torch.nn.modules import module as torch_modules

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
    if model.device.type == "cpu":
        state_dict_names, _ = model._get_torch_save_params()
        for name in state_dict_names:
            optimizer = recursive_getattr(model, name)
            if option := _OPTION.get(type(optimizer)):
                for group in filter(_is_undecided, optimizer.param_groups):
                    if all(_is_plain(optimizer, parameter) for parameter in group["params"]):
                        group[option] = True
                        changed.append((group, option))
    try:
        yield
    finally:
        for group, option in changed:
            group[option] = None


def _is_undecided(group: dict[str, object]) -> bool:
    return group["foreach"] is None and group.get("fused") is None and not group["differentiable"]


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


# Leaves out the gradients of the critic's weights in the actor's loss.
#
# SAC and its kin pass the actor's actions through the critic, so `backward` also works out a
# gradient for each weight of the critic. The critic's next `zero_grad` throws those away unread.


_STOCK_TRAINS = (sb3.SAC.train, sb3.TD3.train, sb3_contrib.TQC.train, sb3_contrib.CrossQ.train)
_OPTIMIZERS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD)
_STOCK_PACKAGES = ("stable_baselines3.", "sb3_contrib.")


def lean_actor_loss(
    model: OffPolicyAlgorithm, train: Callable[..., None]
) -> contextlib.AbstractContextManager[None]:
    """Keep the critic's weights out of the graph of the actor's loss, where nobody can tell.

    Args:
        model: The model that is about to train.
        train: The algorithm's own `train`, which is about to run.
    """
    if getattr(train, "__func__", None) not in _STOCK_TRAINS:
        return contextlib.nullcontext()
    if not type(model).train.__module__.startswith("envtools."):  # it may go on to read gradients
        return contextlib.nullcontext()
    actor_optimizer = cast(torch.optim.Optimizer, model.actor.optimizer)
    critic = model.critic  # type: ignore[attr-defined]
    if not _is_stock(critic) or type(actor_optimizer) not in _OPTIMIZERS:
        return contextlib.nullcontext()
    weights = _trained_by(critic.optimizer)
    if weights & _trained_by(actor_optimizer) or _is_watched(critic, weights):
        return contextlib.nullcontext()
    names = [name for name in ("forward", "q1_forward") if hasattr(type(critic), name)]
    return temporarily(critic, **{name: _lean(getattr(critic, name), weights) for name in names})


def _lean(forward: Callable[..., object], weights: set[torch.Tensor]) -> Callable[..., object]:
    def lean_forward(obs: object, actions: torch.Tensor) -> object:
        if not actions.requires_grad:  # not the actor's, so this is the critic's own loss
            return forward(obs, actions)
        try:
            for weight in weights:
                weight.requires_grad = False
            return forward(obs, actions)
        finally:
            for weight in weights:
                weight.requires_grad = True

    return lean_forward


def _trained_by(optimizer: torch.optim.Optimizer) -> set[torch.Tensor]:
    groups = optimizer.param_groups
    return {weight for group in groups for weight in group["params"] if weight.requires_grad}


def _is_stock(critic: torch.nn.Module) -> bool:
    return (
        type(critic).__module__.startswith(_STOCK_PACKAGES)
        and not vars(critic).keys() & {"forward", "q1_forward"}
        and type(critic.optimizer) in _OPTIMIZERS
    )


def _is_watched(critic: torch.nn.Module, weights: set[torch.Tensor]) -> bool:
    """Tell whether a hook could see the gradients, or act on them."""
    hooks: list[object] = [
        torch_modules._global_forward_hooks,
        torch_modules._global_backward_hooks,
    ]
    for module in critic.modules():
        hooks += [module._forward_pre_hooks, module._forward_hooks]
        hooks += [module._backward_pre_hooks, module._backward_hooks]
    for weight in weights:
        hooks += [weight._backward_hooks, weight._post_accumulate_grad_hooks]
    return any(hooks)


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
