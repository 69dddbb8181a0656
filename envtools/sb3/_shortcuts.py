"""Quicker ways through the same arithmetic. Each lasts for one call, and leaves no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr

_ADAM = "fused" if torch.__version__ >= "2.4" else "foreach"
_OPTION = {torch.optim.Adam: _ADAM, torch.optim.AdamW: _ADAM, torch.optim.RMSprop: "foreach"}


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
