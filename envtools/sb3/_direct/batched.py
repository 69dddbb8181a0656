"""The one saving for a model that trains through SB3's own code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr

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
