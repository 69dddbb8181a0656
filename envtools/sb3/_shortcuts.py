"""Quicker ways through the same arithmetic. Each lasts for one call, and leaves no trace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.save_util import recursive_getattr

_OPTION = {torch.optim.Adam: "fused", torch.optim.AdamW: "fused", torch.optim.RMSprop: "foreach"}


@contextlib.contextmanager
def batched_optimizers(model: BaseAlgorithm) -> Iterator[None]:
    """Have each optimizer update all its parameters in one call, unless it was told how to work.

    On the CPU torch loops over them in Python, which for SB3's small networks is a good part of a
    gradient step. The results differ by rounding alone.
    """
    changed = []
    for name in model._get_torch_save_params()[0] if model.device.type == "cpu" else ():
        optimizer = recursive_getattr(model, name)
        option = _OPTION.get(type(optimizer))
        for group in optimizer.param_groups if option else ():
            if (
                group["foreach"] is None
                and group.get("fused") is None
                and not group["differentiable"]
            ):
                group[option] = True
                changed.append((group, option))
    try:
        yield
    finally:
        for group, option in changed:
            group[option] = None


@contextlib.contextmanager
def quick_modes(policy: torch.nn.Module) -> Iterator[None]:
    """Speed up `train(mode)` on a policy and its networks, which SB3 calls twice for each update.

    Torch sets the flag through `Module.__setattr__`, which first rules out that it is a parameter.
    """
    networks = [x for x in (policy, *policy._modules.values()) if isinstance(x, BaseModel)]
    with contextlib.ExitStack() as stack:
        for network in filter(_has_plain_mode, networks):
            stack.enter_context(temporarily(network, train=functools.partial(_set_mode, network)))
        yield


def _has_plain_mode(module: torch.nn.Module) -> bool:
    kind, plain = type(module), torch.nn.Module
    stock = kind.train is plain.train and kind.__setattr__ is plain.__setattr__
    return stock and "train" not in vars(module)


def _set_mode(module: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
    vars(module)["training"] = mode
    for child in module._modules.values():
        if child is not None and _has_plain_mode(child):
            _set_mode(child, mode)
        elif child is not None:
            child.train(mode)
    return module


@contextlib.contextmanager
def temporarily(target: Any, **values: Any) -> Iterator[None]:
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
