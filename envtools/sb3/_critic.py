"""Leaves out the gradients of the critic's weights in the actor's loss.

SAC and its kin pass the actor's actions through the critic, so `backward` also works out a
gradient for each weight of the critic. The critic's next `zero_grad` throws those away unread.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import cast

import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch.nn.modules import module as torch_modules

from envtools.sb3._shortcuts import temporarily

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
