"""The distributions of actions, given the output of an actor network."""

from __future__ import annotations

from typing import NamedTuple, SupportsIndex, cast

import numpy as np
import torch
from stable_baselines3.common.distributions import MultiCategoricalDistribution
from stable_baselines3.common.policies import ActorCriticPolicy

from envtools.sb3._direct import on_policy_kernels as kernels
from envtools.sb3._direct.mlp import gradient_of, values_of


class Sample(NamedTuple):
    actions: np.ndarray  # [N, parts]
    log_probs: np.ndarray  # [N]


class Evaluation(NamedTuple):
    log_probs: np.ndarray  # [B]
    entropy: float  # the batch's mean


class Categorical:
    """One independent choice for each part of the action. A `Discrete` action has one part."""

    def __init__(self, policy: ActorCriticPolicy, num_envs: int) -> None:
        self._stock = policy.action_dist
        if isinstance(self._stock, MultiCategoricalDistribution):
            sizes = list(self._stock.action_dims)
        else:
            sizes = [cast(torch.nn.Linear, policy.action_net).out_features]
        self._edges = np.cumsum([0, *sizes])
        self._parts = [
            (slice(int(start), int(start + size)), _Noise(num_envs, size))
            for start, size in zip(self._edges, sizes, strict=False)
        ]

    def sample(self, logits: np.ndarray) -> Sample | None:
        """Draw as torch does, or return None if the logits make no distribution."""
        actions = np.zeros((len(logits), len(self._parts)), np.int64)
        log_probs = np.zeros(len(logits), np.float32)
        latest = []
        for part, (columns, noise) in enumerate(self._parts):
            noise.tensor.exponential_()
            start = columns.start
            if not kernels.categorical_sample(logits, start, noise.array, part, actions, log_probs):
                return None
            latest.append(_Deferred(torch.distributions.Categorical, logits=logits[:, columns]))
        is_list = type(self._stock) is MultiCategoricalDistribution
        vars(self._stock)["distribution"] = latest if is_list else latest[0]
        return Sample(actions, log_probs)

    def evaluate(self, logits: np.ndarray, actions: np.ndarray) -> Evaluation:
        """Judge `[B, parts]` float32 actions, and keep what `backward` needs."""
        _check_actions(actions, (len(logits), len(self._parts)))
        self._actions = actions
        self._log_p = np.empty_like(logits)
        self._entropies = np.empty_like(actions)
        log_probs = np.empty(len(logits), np.float32)
        kernels.categorical_evaluate(
            logits, self._edges, actions, self._log_p, self._entropies, log_probs
        )
        return Evaluation(log_probs, float(self._entropies.sum()) / len(logits))

    def backward(self, by_log_prob: np.ndarray, by_entropy: float) -> np.ndarray:
        """Turn the gradients by each row's log-probability and entropy into that by the logits."""
        by_logits = np.empty_like(self._log_p)
        kernels.categorical_backward(
            self._log_p, self._edges, self._actions, self._entropies, by_log_prob, by_entropy,
            by_logits,
        )  # fmt: skip
        return by_logits


class Gaussian:
    """Independent normal distributions, whose deviations are the policy's `log_std`."""

    def __init__(self, policy: ActorCriticPolicy, num_envs: int) -> None:
        self._stock = policy.action_dist
        self._parameter = policy.log_std
        self._log_std = values_of(policy.log_std)
        self._noise = _Noise(num_envs, len(self._log_std))

    def sample(self, means: np.ndarray) -> Sample | None:
        """Draw as torch does, or return None if the parameters make no distribution."""
        actions = np.empty_like(means)
        log_probs = np.empty(len(means), np.float32)
        self._noise.tensor.normal_()
        if not kernels.gaussian_sample(means, self._log_std, self._noise.array, actions):
            return None
        kernels.gaussian_evaluate(means, self._log_std, actions, log_probs)
        latest = _Deferred(torch.distributions.Normal, loc=means, scale=np.exp(self._log_std))
        vars(self._stock)["distribution"] = latest
        return Sample(actions, log_probs)

    def evaluate(self, means: np.ndarray, actions: np.ndarray) -> Evaluation:
        """Judge `[B, parts]` float32 actions, and keep what `backward` needs."""
        _check_actions(actions, means.shape)
        self._means = means
        self._actions = actions
        log_probs = np.empty(len(means), np.float32)
        entropy = kernels.gaussian_evaluate(means, self._log_std, actions, log_probs)
        return Evaluation(log_probs, entropy)

    def backward(self, by_log_prob: np.ndarray, by_entropy: float) -> np.ndarray:
        """Return the gradient by the means, and set the `grad` of `log_std`."""
        by_means = np.empty_like(self._means)
        kernels.gaussian_backward(
            self._means, self._log_std, self._actions, by_log_prob, by_entropy, by_means,
            gradient_of(self._parameter),
        )  # fmt: skip
        return by_means


def _check_actions(actions: np.ndarray, shape: tuple[int, ...]) -> None:
    if actions.shape != shape:  # the kernels trust it
        raise ValueError(f"a minibatch's actions must have shape {shape}, got {actions.shape}")


class _Noise:
    """Memory that torch's generator fills, and NumPy reads."""

    def __init__(self, rows: int, columns: int) -> None:
        self.array = np.empty((rows, columns), np.float32)
        self.tensor = torch.from_numpy(self.array)


class _Deferred:
    """Turns into a torch distribution when it is first used.

    SB3 leaves each step's in `policy.action_dist.distribution`, where a callback may read it. Few
    do, and making one takes longer than the rest of acting.
    """

    def __init__(self, kind: type[torch.distributions.Distribution], **arrays: np.ndarray) -> None:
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
        made = kind(**{key: torch.from_numpy(array) for key, array in arrays.items()})
        vars(self).update(vars(made))
        self.__class__ = kind
