"""The distributions of actions, in the shape of `jax.vjp`: each result comes with its `back`.

Arrays are float32 and `[B, actions]`, but a log-probability and its gradient are `[B]`. Random
numbers come from torch's generator, just as many and in the same order as SB3 draws them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from sb3_contrib.common.maskable import distributions as maskable
from stable_baselines3.common import distributions as plain
from torch import distributions

from envtools.sb3._direct.nets import Back, Unsupported, Weight, product

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_FEW_LOGITS = 400  # up to here a call of torch costs more than its quicker loop saves
_FORBIDDEN = np.float32(-1e8)  # the logit that sb3-contrib gives a masked action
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

    def __init__(self, stock: plain.StateDependentNoiseDistribution, log_std: torch.Tensor) -> None:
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
        stock: Any = self._stock
        stock.weights_dist = Deferred(distributions.Normal, loc=0 * scales, scale=scales)
        stock.exploration_mat = torch.from_numpy(scales * standard_normal(*scales.shape))
        for_envs = standard_normal(num_envs, *scales.shape)
        stock.exploration_matrices = torch.from_numpy(scales * for_envs)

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


# The distributions of an actor-critic policy. Each takes the `output` of its `action_net`, the
# `latent` that went into that, and a mask or None, and has two methods:
#
#   actions, log_probs = choose(output, latent, mask, deterministic)
#   log_probs, mean_entropy, back = judge(output, latent, mask, actions)
#
# `back(by_log_prob, by_entropy)` gives `by_output`, and sets the gradients of the `weights`.
# `by_entropy` is one number, the gradient by each row's entropy.


class Categorical:
    """One independent choice for each part of the action. A `Discrete` action has one part."""

    weights: Sequence[Weight] = ()

    def __init__(self, policy: Any) -> None:
        self._stock = policy.action_dist
        self._has_parts = hasattr(self._stock, "action_dims")
        ends = [0, *np.cumsum(self._stock.action_dims).tolist()] if self._has_parts else [0, None]
        self._parts = list(itertools.starmap(slice, itertools.pairwise(ends)))
        self._is_maskable = isinstance(self._stock, maskable.MaskableDistribution)

    def _log_p(self, output: np.ndarray, mask: Any) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield each part's log-probabilities, `[B, choices]`, and its mask."""
        if mask is not None:
            mask = np.asarray(mask, bool).reshape(output.shape)
            output = np.where(mask, output, _FORBIDDEN)
        for part in self._parts:
            logits = output[:, part]
            if logits.size <= _FEW_LOGITS:
                # Rounded only once, as torch's is, which shows where all choices are masked.
                normalizer = np.logaddexp.reduce(logits, 1, np.float64).astype(np.float32)
            else:
                normalizer = torch.from_numpy(logits).logsumexp(1).numpy()
            yield logits - normalizer[:, None], None if mask is None else mask[:, part]

    def choose(self, output: Any, latent: Any, mask: Any, deterministic: bool) -> tuple[Any, Any]:
        kind = maskable.MaskableCategorical if self._is_maskable else distributions.Categorical
        choices, log_probs, latest = [], [], []
        for log_p, allowed in self._log_p(output, mask):
            scores = log_p
            if not deterministic:  # the largest `p / exponential noise` is a sample of `p`
                scores = np.empty(log_p.shape, np.float32)
                torch.from_numpy(scores).exponential_()
                np.divide(np.exp(log_p), scores, scores)
            choices.append(scores.argmax(axis=1))
            log_probs.append(log_p[np.arange(len(log_p)), choices[-1]])
            latest.append(Deferred(kind, logits=log_p, masks=allowed))
        if not self._has_parts:
            self._stock.distribution = latest[0]
            return choices[0], log_probs[0]
        setattr(self._stock, "distributions" if self._is_maskable else "distribution", latest)
        return np.stack(choices, axis=1), sum(log_probs)

    def judge(self, output: Any, latent: Any, mask: Any, actions: Any) -> tuple[Any, float, Back]:
        """By logit i, `log p(a)` has the slope `[i = a] - p_i`, and H has `-p_i (log p_i + H)`."""
        log_probs, entropy, parts = 0, 0.0, []
        for chosen, (log_p, allowed) in zip(actions.T, self._log_p(output, mask), strict=True):
            is_chosen = chosen[:, None] == np.arange(log_p.shape[1], dtype=np.float32)
            if np.count_nonzero(is_chosen) != len(chosen):
                raise ValueError("the rollout buffer holds an action outside the action space")
            log_probs = log_probs + log_p[is_chosen]
            p = np.exp(log_p)
            p_log_p = p * np.maximum(log_p, -1e38)  # 0 log 0 is 0
            entropy -= float(p_log_p.sum()) / len(p)
            parts.append((is_chosen, p, p_log_p, allowed))

        def back(by_log_prob: np.ndarray, by_entropy: float) -> np.ndarray:
            by_output = np.empty_like(output)
            for part, (is_chosen, p, p_log_p, allowed) in zip(self._parts, parts, strict=True):
                by_logits = by_log_prob[:, None] * (is_chosen - p)
                if by_entropy:
                    by_logits += by_entropy * (p * p_log_p.sum(axis=1, keepdims=True) - p_log_p)
                by_output[:, part] = by_logits if allowed is None else by_logits * allowed
            return by_output

        return log_probs, entropy, back


class Bernoulli:
    """Independent bits, each 1 with the probability `sigmoid(output)`."""

    weights: Sequence[Weight] = ()

    def __init__(self, policy: Any) -> None:
        self._stock = policy.action_dist

    def choose(self, output: Any, latent: Any, mask: Any, deterministic: bool) -> tuple[Any, Any]:
        p = torch.from_numpy(output).sigmoid()
        actions = (p.round() if deterministic else p.nan_to_num().bernoulli()).numpy()
        self._stock.distribution = Deferred(distributions.Bernoulli, logits=output)
        return actions, self.judge(output, latent, mask, actions)[0]

    def judge(self, output: Any, latent: Any, mask: Any, actions: Any) -> tuple[Any, float, Back]:
        normalizer = np.logaddexp(0, output)
        p = np.exp(output - normalizer)

        def back(by_log_prob: np.ndarray, by_entropy: float) -> np.ndarray:
            return by_log_prob[:, None] * (actions - p) - by_entropy * output * p * (1 - p)

        entropy = float((normalizer - p * output).sum()) / len(p)
        return (actions * output - normalizer).sum(axis=1), entropy, back


class Gaussian:
    """Independent normals around `output`, with the deviations `exp(log_std)` or those of gSDE."""

    def __init__(self, policy: Any) -> None:
        self._stock = stock = policy.action_dist
        self.sde = StateDependentNoise(stock, policy.log_std) if policy.use_sde else None
        if stock.learn_features if self.sde else policy.log_std.shape != (stock.action_dim,):
            raise Unsupported("log_std's shape or learn_features was changed: keep SB3's")
        self.weights = self.sde.weights if self.sde else [Weight(policy.log_std)]
        self._bijector = stock.bijector if self.sde else None

    def _std(self, latent: np.ndarray) -> tuple[np.ndarray, Back]:
        if self.sde:
            return self.sde.std(latent)
        (log_std,) = self.weights
        std = np.exp(log_std.value)
        return std, lambda by_std: np.multiply(by_std.sum(axis=0), std, out=log_std.gradient)

    def _log_probs(self, mean: Any, std: Any, actions: Any) -> tuple[np.ndarray, Back]:
        if self._bijector is None:
            return gaussian(actions - mean, std)
        unsquashed = unsquash(actions)
        log_probs, back = gaussian(unsquashed - mean, std)
        return log_probs - squash(unsquashed, self._bijector.epsilon)[1], back

    def choose(self, output: Any, latent: Any, mask: Any, deterministic: bool) -> tuple[Any, Any]:
        std, _ = self._std(latent)
        actions = output.copy()
        if not deterministic:
            actions += self.sde.noise(latent) if self.sde else std * standard_normal(*output.shape)
        if self._bijector is not None:
            actions = np.tanh(actions)
        if self.sde:
            self._stock._latent_sde = torch.from_numpy(latent)
        self._stock.distribution = Deferred(distributions.Normal, loc=output, scale=std)
        return actions, self._log_probs(output, std, actions)[0]

    def judge(self, output: Any, latent: Any, mask: Any, actions: Any) -> tuple[Any, float, Back]:
        """A squashed action's entropy has no closed form, so `-log p(a)` stands in for it."""
        std, std_back = self._std(latent)
        log_probs, log_probs_back = self._log_probs(output, std, actions)
        is_squashed = self._bijector is not None

        def back(by_log_prob: np.ndarray, by_entropy: float) -> np.ndarray:
            by_offset, by_std = log_probs_back(by_log_prob - by_entropy * is_squashed)
            std_back(by_std if is_squashed else by_std + by_entropy / std)
            return -by_offset

        if is_squashed:
            return log_probs, -float(log_probs.sum()) / len(output), back
        mean_log_std = float(np.log(std).sum()) / std.size
        return log_probs, output.shape[1] * (mean_log_std + 0.5 + _LOG_ROOT_TWO_PI), back


# For each kind of `policy.action_dist`, ours.
DISTRIBUTIONS: dict[type, Any] = {
    plain.CategoricalDistribution: Categorical,
    plain.MultiCategoricalDistribution: Categorical,
    maskable.MaskableCategoricalDistribution: Categorical,
    maskable.MaskableMultiCategoricalDistribution: Categorical,
    maskable.MaskableBernoulliDistribution: Categorical,  # each bit is a choice of two
    plain.BernoulliDistribution: Bernoulli,
    plain.DiagGaussianDistribution: Gaussian,
    plain.StateDependentNoiseDistribution: Gaussian,
}


class Deferred:
    """Turns into the torch distribution `kind(**arrays)` when it is first used.

    SB3 leaves each step's in `policy.action_dist.distribution`, where a callback may read it. Few
    do, and making one takes longer than the rest of acting.
    """

    def __init__(self, kind: type[distributions.Distribution], **arrays: Any) -> None:
        self._recipe = kind, arrays

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # as when `copy` looks for a method of its own
            raise AttributeError(name)
        self._become_real()
        return getattr(self, name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        self._become_real()  # so that a pickled policy names no class of envtools
        return self.__reduce_ex__(protocol)

    def _become_real(self) -> None:
        kind, arrays = vars(self).pop("_recipe")
        made = kind(**{key: torch.from_numpy(x) for key, x in arrays.items() if x is not None})
        vars(self).update(vars(made))
        self.__class__ = kind
