"""Gradient clipping, torch's Adam, AdamW and RMSprop, and Polyak averaging, on views of memory.

On a small network a call costs more than its arithmetic. So one call serves all weights: it takes a
table with a row for each, which holds its size and the addresses of its arrays.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NoReturn

import numpy as np
import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch.optim import Adam, AdamW, RMSprop

from envtools._jit import floats_at, kernel
from envtools.sb3._direct.nets import Unsupported, Weight, view_of

# Settings that change the update, and that the kernels know only as switched off.
_MUST_BE_OFF = ("amsgrad", "maximize", "momentum", "centered", "capturable", "differentiable")


class Optimizer:
    """Steps a torch optimizer's weights, and keeps its state where torch does.

    Args:
        optimizer: Gives the settings, which are read at each step, and holds the state.
        weights: Those of the parts that it trains.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, weights: Sequence[Weight]) -> None:
        known = (Adam, AdamW, RMSprop, RMSpropTFLike)
        if type(optimizer) not in known or len(optimizer.param_groups) != 1:
            raise Unsupported(
                f"the optimizer is {type(optimizer).__name__}: use Adam, AdamW or RMSprop, with "
                "one group of parameters"
            )
        self._settings = optimizer.param_groups[0]
        if on := [name for name in _MUST_BE_OFF if self._settings.get(name)]:
            raise Unsupported(f"the optimizer has {on[0]}: leave that setting out")
        held = [id(each) for each in self._settings["params"] if each.requires_grad]
        if sorted(held) != sorted(id(weight.parameter) for weight in weights):
            raise Unsupported("the optimizer must hold each weight of the policy's layers once")
        self._optimizer = optimizer
        self._weights = weights
        self._is_adam = type(optimizer) in (Adam, AdamW)
        self._is_tf_like = type(optimizer) is RMSpropTFLike
        self._used: list[Weight] = []  # the weights that the table lists
        self._table = _Table([], 5)
        self._partial_sums = np.empty(256, np.float32)

    def step(self, max_grad_norm: float | None = None) -> None:
        """Clip the weights' gradients to a joint norm, if one is given, and update the weights."""
        used = [weight for weight in self._weights if weight.is_used]
        if used != self._used:
            self._table, self._used = _Table([self._arrays(weight) for weight in used], 5), used
        for weight in self._weights:
            grad = weight.grad if weight.is_used else None
            if weight.parameter.grad is not grad:  # as after `zero_grad`
                weight.parameter.grad = grad
        scale = 1.0
        if max_grad_norm is not None:
            norm = _gradient_norm(self._table.rows, self._partial_sums)
            scale = min(float(max_grad_norm) / (norm + 1e-6), 1.0)

        settings = self._settings
        lr, eps = float(settings["lr"]), float(settings["eps"])
        beta1, beta2 = settings["betas"] if self._is_adam else (0, settings["alpha"])
        shrink, decay = 1.0, float(settings["weight_decay"])
        if type(self._optimizer) is AdamW or settings.get("decoupled_weight_decay"):
            shrink, decay = 1 - lr * decay, 0.0
        eps_inside = 0.0
        if self._is_tf_like:
            eps_inside, eps = eps, 0.0
            for weight in used:
                self._optimizer.state[weight.parameter]["step"] += 1  # a Python number
        rates = lr, float(beta1), float(beta2)
        _step(self._table.rows, scale, *rates, eps, eps_inside, decay, shrink, self._is_adam)

    def _arrays(self, weight: Weight) -> list[np.ndarray]:
        """Return a weight's gradient, value, two moments, and count of steps."""
        parameter = weight.parameter
        state = self._optimizer.state[parameter]
        names = ("exp_avg", "exp_avg_sq") if self._is_adam else ("square_avg",)
        if not state:  # as in torch, there is none before the first step
            state["step"] = 0 if self._is_tf_like else torch.zeros(())
            start = 1 if self._is_tf_like else 0
            state.update({name: torch.full_like(parameter, start) for name in names})
        moments = [view_of(state[name]).reshape(parameter.shape) for name in names]
        if not self._is_adam:  # RMSprop keeps no mean, so the kernel gets scratch space
            moments.insert(0, np.zeros_like(weight.value))
        steps = torch.zeros(()) if self._is_tf_like else state["step"]
        return [weight.gradient, weight.value, *moments, view_of(steps)]


class Polyak:
    """Moves a target network towards its source: `target += tau * (source - target)`."""

    def __init__(self, source: Iterable[torch.Tensor], target: Iterable[torch.Tensor]) -> None:
        pairs = zip(source, target, strict=True)
        self._table = _Table([[view_of(a).reshape(b.shape), view_of(b)] for a, b in pairs], 2)

    def step(self, tau: float) -> None:
        _blend(self._table.rows, float(tau))


class _Table:
    """For each list of `width` arrays, a row: the size of the first, and the address of each."""

    def __init__(self, lists: list[list[np.ndarray]], width: int) -> None:
        self._lists = lists  # keeps the memory alive
        rows = [[arrays[0].size, *(each.ctypes.data for each in arrays)] for arrays in lists]
        self.rows = np.array(rows, np.intp).reshape(len(lists), 1 + width)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a copy of a table would hold the addresses of the original's arrays")


@kernel
def _gradient_norm(table: np.ndarray, sums: np.ndarray) -> float:
    """Add the squares up in many `sums`, since one alone would rule out vector instructions."""
    for i in range(len(sums)):
        sums[i] = 0
    for row in range(len(table)):
        size = table[row, 0]
        for start in range(0, size, len(sums)):
            block = floats_at(table[row, 1] + 4 * start, min(len(sums), size - start))
            for i in range(len(block)):
                sums[i] += block[i] * block[i]
    total = 0.0
    for i in range(len(sums)):
        total += sums[i]
    return math.sqrt(total)


@kernel
def _blend(table: np.ndarray, tau: float) -> None:
    for row in range(len(table)):
        size = table[row, 0]
        source, target = floats_at(table[row, 1], size), floats_at(table[row, 2], size)
        for i in range(size):
            target[i] = np.float32(1 - tau) * target[i] + np.float32(tau) * source[i]


@kernel
def _step(
    table: np.ndarray, scale: float, lr: float, beta1: float, beta2: float, eps: float,
    eps_inside: float, decay: float, shrink: float, corrects_bias: bool,
) -> None:  # fmt: skip
    """Kingma and Ba (2015), algorithm 1, on the gradient times `scale`, which is the clipping.

    Adam adds `decay` times the weights to the gradient, where AdamW multiplies them by `shrink`.
    RMSprop has a `beta1` of 0 and corrects no bias. TensorFlow's has its epsilon inside the root.
    """
    real = np.float32
    for row in range(len(table)):
        size = table[row, 0]
        gradient, value = floats_at(table[row, 1], size), floats_at(table[row, 2], size)
        means, squares = floats_at(table[row, 3], size), floats_at(table[row, 4], size)
        steps = floats_at(table[row, 5], 1)
        steps[0] += 1
        root = math.sqrt(1 - beta2 ** np.float64(steps[0])) if corrects_bias else 1.0
        step_size = real(lr * root / (1 - beta1 ** np.float64(steps[0])))
        for i in range(size):
            gradient[i] *= real(scale)
            g = gradient[i] + real(decay) * value[i]
            mean = means[i] + real(1 - beta1) * (g - means[i])
            square = real(beta2) * squares[i] + real(1 - beta2) * g * g
            spread = np.sqrt(square + real(eps_inside)) + real(eps * root)
            value[i] = real(shrink) * value[i] - step_size * mean / spread
            # A dead unit's moments would decay into denormal numbers, which are slow on many CPUs.
            means[i] = real(0) if abs(mean) < real(1e-30) else mean
            squares[i] = real(0) if square < real(1e-36) else square
