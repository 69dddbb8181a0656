"""The distributions of actions, in the shape of `jax.vjp`: each result comes with its `back`.

Arrays are float32 and `[B, actions]`, but a log-probability and its gradient are `[B]`. Random
numbers come from torch's generator, just as many and in the same order as SB3 draws them.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

from envtools.sb3._direct.nets import Back, Weight, product

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_BELOW_ONE = float(1 - np.finfo(np.float32).eps)


def standard_normal(*shape: int) -> np.ndarray:
    """Draw the noise of a reparameterised sample, which is `mean + std * noise`."""
    return torch.randn(shape).numpy()


def gaussian(offset: np.ndarray, std: np.ndarray) -> tuple[np.ndarray, Back]:
    """Give the log-density of points that lie `offset` from their means.

    `back(by_log_prob)` gives `by_offset, by_std`, both shaped as `offset`.
    """
    z = offset / std
    log_prob = (-0.5 * z * z - (np.log(std) + _LOG_ROOT_TWO_PI)).sum(axis=1)

    def back(by_log_prob: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scaled = by_log_prob[:, None] / std
        return -scaled * z, scaled * (z * z - 1)

    return log_prob, back


def squash(x: np.ndarray, epsilon: float) -> tuple[np.ndarray, np.ndarray, Back]:
    """Give `y = tanh(x)`, and `log_slope`, by which y's log-density is less than x's.

    `back(by_y, by_log_slope)` gives `by_x`.
    """
    y = np.tanh(x)
    slope = 1 - y * y

    def back(by_y: np.ndarray, by_log_slope: np.ndarray) -> np.ndarray:
        return slope * (by_y - 2 * y * by_log_slope[:, None] / (slope + epsilon))

    return y, np.log(slope + epsilon).sum(axis=1), back


def unsquash(y: np.ndarray) -> np.ndarray:
    """Invert tanh, just short of where the result is infinite."""
    return np.arctanh(y.clip(-_BELOW_ONE, _BELOW_ONE))


class StateDependentNoise:
    """gSDE (Raffin et al., 2021): `noise = latent @ matrix`, for a seldom drawn Gaussian matrix.

    The matrices stay in SB3's distribution, so that `reset_noise` and `resample` both renew them.

    Args:
        stock: Gives the settings, and holds the matrices.
        log_std: Sets the deviations of a matrix's entries. It is this part's one weight.
    """

    def __init__(self, stock: StateDependentNoiseDistribution, log_std: torch.Tensor) -> None:
        self._stock = stock
        self._log_std = Weight(log_std)
        self.weights = [self._log_std]

    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        """Give the entries' deviations, `[latent, actions]`, and their slopes by `log_std`."""
        stock, log_std = self._stock, self._log_std.value
        if stock.use_expln:  # above zero it grows as a logarithm
            below = np.exp(np.minimum(log_std, 0))
            above = np.maximum(log_std, 0) + (1 + stock.epsilon)
            scales = np.where(log_std > 0, np.log(above) + 1, below)
            slopes = np.where(log_std > 0, 1 / above, below)
        else:
            scales = slopes = np.exp(log_std)
        return scales if stock.full_std else scales.repeat(stock.action_dim, axis=1), slopes

    def resample(self, num_envs: int = 1) -> None:
        """Do as `reset_noise`: draw one matrix for any batch, and then one for each env."""
        scales, _ = self._scales()
        stock, shape = self._stock, scales.shape
        stock.exploration_mat = torch.from_numpy(scales * standard_normal(*shape))
        stock.exploration_matrices = torch.from_numpy(scales * standard_normal(num_envs, *shape))

    def noise(self, latent: np.ndarray) -> np.ndarray:
        """Give what is added to the mean. A batch with a row for each env uses their matrices."""
        matrices = self._stock.exploration_matrices
        if 1 < len(latent) == len(matrices):
            return (latent[:, None] @ matrices.detach().numpy())[:, 0]
        return product(latent, self._stock.exploration_mat.detach().numpy())

    def std(self, latent: np.ndarray) -> tuple[np.ndarray, Back]:
        """Give the noise's deviation: `std^2 = latent^2 @ scales^2 + epsilon`.

        `back(by_std, by_noise=None)` sets the gradient of `log_std`, and gives `by_latent`, which
        is 0 without `learn_features`. `by_noise` is for `noise(latent)` right after `resample()`.
        """
        stock = self._stock
        scales, slopes = self._scales()
        squares, variances = latent * latent, scales * scales
        std = np.sqrt(product(squares, variances) + stock.epsilon)

        def back(by_std: np.ndarray, by_noise: np.ndarray | None = None) -> Any:
            ratio = by_std / std
            by_scales = scales * product(squares.T, ratio)
            by_latent = latent * product(ratio, variances.T) if stock.learn_features else 0
            if by_noise is not None:
                matrix = stock.exploration_mat.detach().numpy()
                by_scales += product(latent.T, by_noise) * (matrix / scales)
                if stock.learn_features:
                    by_latent += product(by_noise, matrix.T)
            if not stock.full_std:
                by_scales = by_scales.sum(axis=1, keepdims=True)
            np.multiply(by_scales, slopes, out=self._log_std.gradient)
            return by_latent

        return std, back
