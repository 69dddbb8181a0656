"""sb3-contrib's LSTM policies, with action masks.

They have the very layers of sb3-contrib's, and only change the logits. So with every action
allowed they give the same numbers, for each kind of action space.
"""

from __future__ import annotations

import contextlib
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from sb3_contrib.common.recurrent import policies
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.distributions import Distribution

from envtools.sb3._shortcuts import temporarily

Masks: TypeAlias = ArrayLike | torch.Tensor | None
_NEVER = -1e8  # a logit of probability 0. Infinity would make the entropy's gradient NaN


def mask_width(space: spaces.Space[Any]) -> int:
    """Return the number of flags in one env's mask, laid out as `MaskablePPO` has them."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum())
    if isinstance(space, spaces.MultiBinary):
        return 2 * spaces.flatdim(space)  # for each bit: may it be 0, and may it be 1
    raise ValueError(
        f"action masks need a Discrete, MultiDiscrete or MultiBinary action space, got {space}"
    )


class MaskedStates(RNNStates):
    """A minibatch's LSTM states, with its masks.

    sb3-contrib's `train` has no place for masks, but hands the states to the policy untouched.
    """

    action_masks: torch.Tensor


class MaskableLstmPolicy(policies.RecurrentActorCriticPolicy):
    """An LSTM policy whose methods that concern actions also take `action_masks`, `[B, width]`."""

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

    def _masking(self, masks: Masks) -> contextlib.AbstractContextManager[None]:
        if masks is None:  # those of an outer call still hold
            return contextlib.nullcontext()
        return temporarily(self, _action_masks=masks)

    def _get_action_dist_from_latent(self, latent_pi: torch.Tensor) -> Distribution:
        logits = self.action_net(latent_pi)
        if self._action_masks is not None:
            allowed = self._allowed(len(logits))
            if isinstance(self.action_space, spaces.MultiBinary):  # one logit for each bit
                logits = torch.where(allowed[:, 0::2], logits, -_NEVER)
                logits = torch.where(allowed[:, 1::2], logits, _NEVER)
            else:
                logits = torch.where(allowed, logits, _NEVER)
        return self.action_dist.proba_distribution(action_logits=logits)

    def _allowed(self, rows: int) -> torch.Tensor:
        """Return the masks of the call in progress as flags, `[rows, width]`."""
        masks = self._action_masks
        if not isinstance(masks, torch.Tensor):
            masks = torch.from_numpy(np.array(masks, bool))
        width = mask_width(self.action_space)
        if masks.numel() != rows * width or (rows > 1 and len(masks) not in (rows, rows * width)):
            raise ValueError(
                f"action_masks must have shape ({rows}, {width}) for {rows} observations and "
                f"{self.action_space}, got {tuple(masks.shape)}"
            )
        return masks.to(self.device, torch.bool).reshape(rows, width)


class MaskableCnnLstmPolicy(MaskableLstmPolicy, policies.RecurrentActorCriticCnnPolicy):
    """The same for images."""


class MaskableMultiInputLstmPolicy(
    MaskableLstmPolicy, policies.RecurrentMultiInputActorCriticPolicy
):
    """The same for Dict observations."""
