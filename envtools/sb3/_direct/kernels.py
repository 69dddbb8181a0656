"""The optimizers' arithmetic on flat float32 arrays, compiled.

Each update first scales the gradient in place, which is the clipping.
"""

from __future__ import annotations

import math

import numpy as np

from envtools._jit import kernel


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
