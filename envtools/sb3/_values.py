"""The state values of any SB3 model, as `envtools.testing.check_agent` wants them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from envtools._data import checks


def value_function(model: BaseAlgorithm) -> Callable[[Any], np.ndarray]:
    """Give the critic of an SB3 or sb3-contrib model, stock or of envtools, as a plain function.

    Args:
        model: An actor-critic gives its value, and a recurrent one that at an episode's start. A
            Q-learner gives its Q-value of the action that it likes best.

    Returns:
        A function from `[B, ...]` raw observations to their `[B]` values.

    Examples:
        >>> from envtools.sb3 import PPO
        >>> value_function(PPO("MlpPolicy", "CartPole-v1"))(np.zeros((3, 4))).shape
        (3,)
    """
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"model must be an SB3 algorithm, got {checks.brief(model)}")

    @torch.no_grad()
    def values(obs: Any) -> np.ndarray:
        if normalizer := model.get_vec_normalize_env():
            obs = normalizer.normalize_obs(obs)
        model.policy.set_training_mode(False)
        tensors, _ = model.policy.obs_to_tensor(obs)
        return _values(model.policy, tensors).reshape(-1).cpu().numpy()

    return values


def _values(policy: Any, obs: Any) -> torch.Tensor:
    if hasattr(policy, "lstm_hidden_state_shape"):
        layers, _, units = policy.lstm_hidden_state_shape
        count = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
        state = torch.zeros(layers, count, units, device=policy.device)
        return policy.predict_values(obs, (state, state), torch.ones(count, device=policy.device))
    if hasattr(policy, "predict_values"):
        return policy.predict_values(obs)
    if hasattr(policy, "q_net"):
        return policy.q_net(obs).amax(1)
    if hasattr(policy, "quantile_net"):
        return policy.quantile_net(obs).mean(1).amax(1)
    if not hasattr(policy, "critic"):
        raise TypeError(f"model must have a critic, and {type(policy).__name__} has none")
    estimates = policy.critic(obs, policy._predict(obs, deterministic=True))
    if isinstance(estimates, tuple):  # one for each critic; TQC gives their quantiles as a tensor
        estimates = torch.stack(estimates, 1)
    return estimates.flatten(1).mean(1)
