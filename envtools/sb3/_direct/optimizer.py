"""Gradient clipping, and torch's Adam, AdamW and RMSprop, on views of memory.

On a small network a call costs more than its arithmetic. So one call serves all weights: it takes a
table with a row for each, which holds its size and the addresses of its arrays.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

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
        self._frozen = [each for each in self._settings["params"] if not each.requires_grad]
        self._is_adam = type(optimizer) in (Adam, AdamW)
        self._is_tf_like = type(optimizer) is RMSpropTFLike
        self._used: list[Weight] = []  # the weights that the table lists
        self._table = np.empty((0, 6), np.intp)

    def step(self, max_grad_norm: float | None = None) -> None:
        """Clip the weights' gradients to a joint norm, if one is given, and update the weights."""
        used = [weight for weight in self._weights if weight.is_used]
        # State that is cleared right after the first update looks to the watch as it did before.
        if used != self._used or len(self._optimizer.state) < len(used):
            lists = [self._arrays(weight) for weight in used]
            rows = [[arrays[0].size, *(each.ctypes.data for each in arrays)] for arrays in lists]
            table = np.array(rows, np.intp).reshape(-1, 6)
            # The table holds only addresses, so the tensors must be kept too.
            self._table, self._kept_alive, self._used = table, lists, used
        for weight in self._weights:
            grad = weight.grad if weight.is_used else None
            if weight.parameter.grad is not grad:  # as after `zero_grad`
                weight.parameter.grad = grad
        for parameter in self._frozen:
            parameter.grad = None
        scale = 1.0
        if max_grad_norm is not None:
            scale = min(float(max_grad_norm) / (_gradient_norm(self._table) + 1e-6), 1.0)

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
        _step(self._table, scale, *rates, eps, eps_inside, decay, shrink, self._is_adam)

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


@functools.partial(kernel, fastmath={"reassoc"})  # vector instructions add in another order
def _gradient_norm(table: np.ndarray) -> float:
    total = 0.0
    for row in range(len(table)):
        gradient = floats_at(table[row, 1], table[row, 0])
        for i in range(len(gradient)):
            total += np.float64(gradient[i] * gradient[i])
    return math.sqrt(total)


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
