"""Gradient clipping and the step of torch's Adam or RMSprop, on views of the optimizer's state."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from envtools._jit import kernel
from envtools.sb3._direct.mlp import gradient_of, values_of

_MOMENTS: dict[type, tuple[str, ...]] = {
    torch.optim.Adam: ("exp_avg", "exp_avg_sq"),
    torch.optim.RMSprop: ("square_avg",),
}
# Settings that change the update, and that the kernels know only as switched off.
_MUST_BE_OFF = (
    "weight_decay", "amsgrad", "maximize", "momentum", "centered", "capturable", "differentiable"
)  # fmt: skip


def unsupported(optimizer: torch.optim.Optimizer) -> str | None:
    """Say what keeps `Stepper` from doing as this optimizer does, or return None."""
    if type(optimizer) not in _MOMENTS:
        return f"the optimizer is {type(optimizer).__name__}"
    if len(optimizer.param_groups) != 1:
        return "the optimizer has several parameter groups"
    for name in _MUST_BE_OFF:
        if optimizer.param_groups[0].get(name):
            return f"the optimizer has {name}"
    return None


class _Views(NamedTuple):
    """One parameter's memory, flat."""

    values: np.ndarray
    steps: np.ndarray  # [1]: how many it has had
    moments: tuple[np.ndarray, ...]


class Stepper:
    """Does what `clip_grad_norm_` and `optimizer.step()` do. Like an `Mlp`, it can go stale."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._settings = optimizer.param_groups[0]
        self._parameters = list(self._settings["params"])
        self._views: list[_Views] = []
        self._gradients: list[np.ndarray] = []
        self._addresses: list[int] = []

    def is_current(self, optimizer: torch.optim.Optimizer) -> bool:
        """Tell whether this still views the optimizer's state, which loading replaces."""
        is_same = optimizer is self._optimizer and optimizer.param_groups[0] is self._settings
        return is_same and self._find_addresses() == self._addresses

    def renew_gradients(self) -> None:
        """Give each parameter a new `grad` of zeros. As in torch, the old one stays as it was."""
        self._gradients = []
        for parameter in self._parameters:
            gradient = np.zeros(parameter.shape, np.float32)
            parameter.grad = torch.from_numpy(gradient)
            self._gradients.append(gradient.ravel())

    def step(self, max_grad_norm: float) -> None:
        """Clip the parameters' `grad`s to a joint norm, and update the parameters."""
        if not self._views:  # as in torch, there is no state before the first step
            self._views = [self._views_of(parameter) for parameter in self._parameters]
            self._addresses = self._find_addresses()
        if not self._gradients:
            self._gradients = [_flat(gradient_of(p), p.shape) for p in self._parameters]
        norm = math.sqrt(sum([gradient.dot(gradient) for gradient in self._gradients]))
        scale = min(float(max_grad_norm) / (norm + 1e-6), 1.0)
        lr = float(self._settings["lr"])
        eps = float(self._settings["eps"])
        pairs = zip(self._gradients, self._views, strict=True)
        if type(self._optimizer) is torch.optim.Adam:
            beta1, beta2 = map(float, self._settings["betas"])
            for gradient, (values, steps, (mean, square)) in pairs:
                adam(values, gradient, steps, mean, square, scale, lr, eps, beta1, beta2)
        else:
            alpha = float(self._settings["alpha"])
            for gradient, (values, steps, (square,)) in pairs:
                rmsprop(values, gradient, steps, square, scale, lr, eps, alpha)

    def _find_addresses(self) -> list[int]:
        states = self._optimizer.state.values()
        return [tensor.data_ptr() for state in states for tensor in state.values()]

    def _views_of(self, parameter: torch.nn.Parameter) -> _Views:
        names = _MOMENTS[type(self._optimizer)]
        state = self._optimizer.state[parameter]
        if not state:
            state["step"] = torch.zeros(())
            state.update({name: torch.zeros_like(parameter) for name in names})
        values = values_of(parameter)
        return _Views(
            values=_flat(values, values.shape),
            steps=_flat(state["step"].numpy(), ()),
            moments=tuple(_flat(state[name].numpy(), values.shape) for name in names),
        )


def _flat(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """View an array for a kernel, which trusts its size. A copy would lose the update."""
    if array.shape != shape or not array.flags.c_contiguous:
        raise ValueError(f"the optimizer's state must be contiguous {shape}, got {array.shape}")
    return array.reshape(-1)


# The optimizers' arithmetic on flat float32 arrays, compiled.
#
# Each update first scales the gradient in place, which is the clipping.


@kernel
def adam(
    values: np.ndarray, gradient: np.ndarray, steps: np.ndarray, mean: np.ndarray,
    square: np.ndarray, scale: float, lr: float, eps: float, beta1: float, beta2: float,
) -> None:  # fmt: skip
    """Kingma and Ba (2015), algorithm 1."""
    real = np.float32
    steps[0] += 1
    step_size = real(lr / (1 - beta1 ** np.float64(steps[0])))
    root_of_correction = real(math.sqrt(1 - beta2 ** np.float64(steps[0])))
    for i in range(len(values)):
        gradient[i] *= real(scale)
        mean[i] += real(1 - beta1) * (gradient[i] - mean[i])
        square[i] = real(beta2) * square[i] + real(1 - beta2) * gradient[i] * gradient[i]
        values[i] -= step_size * mean[i] / (np.sqrt(square[i]) / root_of_correction + real(eps))


@kernel
def rmsprop(
    values: np.ndarray, gradient: np.ndarray, steps: np.ndarray, square: np.ndarray,
    scale: float, lr: float, eps: float, alpha: float,
) -> None:  # fmt: skip
    real = np.float32
    steps[0] += 1
    for i in range(len(values)):
        gradient[i] *= real(scale)
        square[i] = real(alpha) * square[i] + real(1 - alpha) * gradient[i] * gradient[i]
        values[i] -= real(lr) * gradient[i] / (np.sqrt(square[i]) + real(eps))
