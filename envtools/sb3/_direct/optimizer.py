"""Gradient clipping, torch's Adam, AdamW and RMSprop, and Polyak averaging, on views of memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch.optim import Adam, AdamW, RMSprop

from envtools._jit import kernel
from envtools.sb3._direct.nets import Unsupported, Weight

_MOMENTS: dict[type, tuple[str, ...]] = {
    Adam: ("exp_avg", "exp_avg_sq"),
    AdamW: ("exp_avg", "exp_avg_sq"),
    RMSprop: ("square_avg",),
}
# Settings that change the update, and that the kernels know only as switched off.
_MUST_BE_OFF = ("amsgrad", "maximize", "momentum", "centered", "capturable", "differentiable")


class Optimizer:
    """Steps a torch optimizer's weights, and keeps its state where torch does.

    Args:
        optimizer: Gives the settings, which are read at each step, and holds the state.
        weights: Those of the parts that it trains.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, weights: Sequence[Weight]) -> None:
        if type(optimizer) not in _MOMENTS or len(optimizer.param_groups) != 1:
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
        self._views: dict[Weight, tuple[np.ndarray, ...]] = {}

    def step(self, max_grad_norm: float | None = None) -> None:
        """Clip the weights' gradients to a joint norm, if one is given, and update the weights."""
        views = [self._views.get(w) or self._view(w) for w in self._weights if w.is_used]
        for weight in self._weights:  # `zero_grad` takes it away
            weight.parameter.grad = torch.from_numpy(weight.gradient) if weight.is_used else None
        scale = 1.0
        if max_grad_norm is not None:
            norm = math.sqrt(sum([_sum_of_squares(view[1]) for view in views]))
            scale = min(float(max_grad_norm) / (norm + 1e-6), 1.0)
        settings = self._settings
        common = (
            scale,
            float(settings["lr"]),
            float(settings["eps"]),
            float(settings["weight_decay"]),
        )
        if type(self._optimizer) is RMSprop:
            for view in views:
                _rmsprop(*view, *common, float(settings["alpha"]))
        else:
            beta1, beta2 = map(float, settings["betas"])
            decoupled = type(self._optimizer) is AdamW or bool(
                settings.get("decoupled_weight_decay")
            )
            for view in views:
                _adam(*view, *common, beta1, beta2, decoupled)

    def _view(self, weight: Weight) -> tuple[np.ndarray, ...]:
        """Return flat views of a weight, its gradient, its count of steps, and its moments."""
        names = _MOMENTS[type(self._optimizer)]
        state = self._optimizer.state[weight.parameter]
        if not state:  # as in torch, there is none before the first step
            state["step"] = torch.zeros(())
            state.update({name: torch.zeros_like(weight.parameter) for name in names})
        size = weight.value.size  # the kernels trust it, and `view` raises where it would copy
        moments = [state[name].view(size).numpy() for name in names]
        steps = state["step"].view(1).numpy()
        self._views[weight] = (weight.value.ravel(), weight.gradient.ravel(), steps, *moments)
        return self._views[weight]


class Polyak:
    """Moves a target network towards its source: `target += tau * (source - target)`."""

    def __init__(self, source: Iterable[torch.Tensor], target: Iterable[torch.Tensor]) -> None:
        pairs = [(Weight(a).value, Weight(b).value) for a, b in zip(source, target, strict=True)]
        self._pairs = [(a.reshape(b.size), b.ravel()) for a, b in pairs]

    def step(self, tau: float) -> None:
        for source, target in self._pairs:
            _blend(source, target, float(tau))


@kernel
def _sum_of_squares(values: np.ndarray) -> float:
    total = 0.0
    for value in values:
        total += value * value
    return total


@kernel
def _blend(source: np.ndarray, target: np.ndarray, tau: float) -> None:
    for i in range(len(target)):
        target[i] = np.float32(1 - tau) * target[i] + np.float32(tau) * source[i]


@kernel
def _adam(
    values: np.ndarray, gradient: np.ndarray, steps: np.ndarray, mean: np.ndarray,
    square: np.ndarray, scale: float, lr: float, eps: float, decay: float,
    beta1: float, beta2: float, decoupled: bool,
) -> None:  # fmt: skip
    """Kingma and Ba (2015), algorithm 1, on the gradient times `scale`, which is the clipping."""
    real = np.float32
    steps[0] += 1
    step_size = real(lr / (1 - beta1 ** np.float64(steps[0])))
    root_of_correction = real(math.sqrt(1 - beta2 ** np.float64(steps[0])))
    # AdamW shrinks the weights, where Adam adds them to the gradient.
    shrink, penalty = (real(1 - lr * decay), real(0)) if decoupled else (real(1), real(decay))
    for i in range(len(values)):
        gradient[i] *= real(scale)
        g = gradient[i] + penalty * values[i]
        mean[i] += real(1 - beta1) * (g - mean[i])
        square[i] = real(beta2) * square[i] + real(1 - beta2) * g * g
        spread = np.sqrt(square[i]) / root_of_correction + real(eps)
        values[i] = shrink * values[i] - step_size * mean[i] / spread


@kernel
def _rmsprop(
    values: np.ndarray, gradient: np.ndarray, steps: np.ndarray, square: np.ndarray,
    scale: float, lr: float, eps: float, decay: float, alpha: float,
) -> None:  # fmt: skip
    """Divide the gradient times `scale` by the root of its running mean square."""
    real = np.float32
    steps[0] += 1
    for i in range(len(values)):
        gradient[i] *= real(scale)
        g = gradient[i] + real(decay) * values[i]
        square[i] = real(alpha) * square[i] + real(1 - alpha) * g * g
        values[i] -= real(lr) * g / (np.sqrt(square[i]) + real(eps))
