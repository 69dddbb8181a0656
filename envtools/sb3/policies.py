"""LSTM policies with action masks, and the state values of any policy.

SB3 saves a policy's class by its module's name, so this module is public.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from sb3_contrib.common.recurrent import policies
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import Distribution

from envtools._data import checks
from envtools.sb3._rollout_buffers import MaskedStates

__all__ = [
    "MaskableCnnLstmPolicy",
    "MaskableLstmPolicy",
    "MaskableMultiInputLstmPolicy",
    "value_function",
]

Masks: TypeAlias = ArrayLike | torch.Tensor | None
_NEVER = -1e8  # a logit of probability 0. Infinity would make the entropy's gradient NaN


class MaskableLstmPolicy(policies.RecurrentActorCriticPolicy):
    """An LSTM policy whose methods that concern actions also take `action_masks`, `[B, width]`.

    It has the very layers of sb3-contrib's, and only changes the logits. So with every action
    allowed it gives the same numbers, for each kind of action space.
    """

    _action_masks: Masks = None  # of the call in progress

    def forward(self, *args: Any, action_masks: Masks = None, **kwargs: Any) -> Any:
        with self._masking(action_masks):
            return super().forward(*args, **kwargs)

    def get_distribution(self, *args: Any, action_masks: Masks = None, **kwargs: Any) -> Any:
        with self._masking(action_masks):
            return super().get_distribution(*args, **kwargs)

    def predict(self, *args: Any, action_masks: Masks = None, **kwargs: Any) -> Any:
        with self._masking(action_masks):
            return super().predict(*args, **kwargs)

    def evaluate_actions(  # type: ignore[override]
        self,
        obs: torch.Tensor,
        actions: torch.Tensor,
        lstm_states: RNNStates,
        episode_starts: torch.Tensor,
        action_masks: Masks = None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        if action_masks is None and isinstance(lstm_states, MaskedStates):
            action_masks = lstm_states.action_masks
        with self._masking(action_masks):
            return super().evaluate_actions(obs, actions, lstm_states, episode_starts)

    @contextlib.contextmanager
    def _masking(self, masks: Masks) -> Iterator[None]:
        outer = self._action_masks  # without new masks, those of an outer call still hold
        self._action_masks = outer if masks is None else masks
        try:
            yield
        finally:
            self._action_masks = outer

    def _get_action_dist_from_latent(self, latent_pi: torch.Tensor) -> Distribution:
        logits = self.action_net(latent_pi)
        masks = self._action_masks
        if masks is None:
            return self.action_dist.proba_distribution(action_logits=logits)

        if not isinstance(masks, torch.Tensor):
            masks = torch.from_numpy(np.array(masks, bool))
        # A bit has one logit, and two flags: whether it may be 0, and whether it may be 1.
        is_binary = isinstance(self.action_space, spaces.MultiBinary)
        rows = len(logits)
        width = logits.shape[1] * (2 if is_binary else 1)
        if masks.numel() != rows * width or (rows > 1 and len(masks) not in (rows, rows * width)):
            raise ValueError(
                f"action_masks must have shape ({rows}, {width}) for {rows} observations and "
                f"{self.action_space}, got {tuple(masks.shape)}"
            )
        allowed = masks.to(self.device, torch.bool).reshape(rows, width)
        if is_binary:
            logits = torch.where(allowed[:, 0::2], logits, -_NEVER)
            logits = torch.where(allowed[:, 1::2], logits, _NEVER)
        else:
            logits = torch.where(allowed, logits, _NEVER)
        return self.action_dist.proba_distribution(action_logits=logits)


class MaskableCnnLstmPolicy(MaskableLstmPolicy, policies.RecurrentActorCriticCnnPolicy):
    """The same for images."""


class MaskableMultiInputLstmPolicy(
    MaskableLstmPolicy, policies.RecurrentMultiInputActorCriticPolicy
):
    """The same for Dict observations."""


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
    checks.instance("model", model, BaseAlgorithm, "an SB3 algorithm")

    @torch.no_grad()
    def values(obs: Any) -> np.ndarray:
        if normalizer := model.get_vec_normalize_env():
            obs = normalizer.normalize_obs(obs)
        model.policy.set_training_mode(False)
        tensors, _ = model.policy.obs_to_tensor(obs)
        return _values(model.policy, tensors).reshape(-1).cpu().numpy()

    return values


def _values(policy: Any, obs: Any) -> torch.Tensor:
    """Tell a policy's family by its parts, since the families share no class or method."""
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
    estimates = policy.critic(obs, policy._predict(obs, deterministic=True))
    if isinstance(estimates, tuple):  # one for each critic; TQC gives their quantiles as a tensor
        estimates = torch.stack(estimates, 1)
    return estimates.flatten(1).mean(1)
