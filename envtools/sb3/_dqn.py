"""DQN and QR-DQN, with prioritized replay."""

from __future__ import annotations

import warnings
from typing import Any, cast

import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.type_aliases import RolloutReturn
from torch.nn import functional

from envtools._data import checks
from envtools.sb3._direct.mixin import DirectMixin
from envtools.sb3._direct.q import learn_from_replay
from envtools.sb3._off_policy import ReplayMixin
from envtools.sb3.buffers import PrioritizedSamples


class _PrioritizedQLearning(ReplayMixin):
    """The keywords and the update of prioritized replay."""

    def __init__(
        self,
        *args: Any,
        prioritized: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: float = 0.4,
        **kwargs: Any,
    ) -> None:
        self.prioritized = checks.flag("prioritized", prioritized)
        self.priority_alpha = checks.real("priority_alpha", priority_alpha)
        self.priority_beta = checks.real("priority_beta", priority_beta)
        super().__init__(*args, **kwargs)

    @property
    def _alpha(self) -> float | None:  # type: ignore[override]
        return self.priority_alpha if self.prioritized else None

    def _sync_buffer(self, *, cut: bool = False) -> None:
        super()._sync_buffer(cut=cut)
        if self.prioritized and (buffer := self._our_buffer()):
            remaining = min(max(self._current_progress_remaining, 0.0), 1.0)
            buffer._beta = 1 - (1 - self.priority_beta) * remaining

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        """Do as `ReplayMixin` does, but warn if `train` has just sampled and set no priority."""
        buffer = self._our_buffer()
        if buffer is None or not self.prioritized:
            return super().collect_rollouts(*args, **kwargs)
        # Whoever samples before the first rollout, or during one, is not `train`.
        follows_rollout = self.num_timesteps > self._num_timesteps_at_start
        if follows_rollout and buffer._sampled and not buffer._updated:
            warnings.warn(
                f"prioritized=True has no effect, as {type(self).__name__}.train never updates the "
                "priorities. Multiply each row's loss by batch.weights, and call "
                "self.replay_buffer.update_priorities(batch.indices, td_error.abs())",
                stacklevel=2,
            )
        result = super().collect_rollouts(*args, **kwargs)
        buffer._sampled = buffer._updated = False
        return result

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Do as SB3 does. If prioritized, weight each row's loss and update its priority."""
        buffer = self._our_buffer()
        if self.prioritized and (buffer is None or buffer.replay.alpha is None):
            raise ValueError(
                "prioritized=True needs the replay buffer that the model builds when it is "
                "given that keyword"
            )
        if not self.prioritized or cast(DirectMixin, self)._learner_to_train():
            return super().train(gradient_steps, batch_size)
        self._sync_buffer()
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        learn_from_replay(self, self._weighted_step, gradient_steps, batch_size)

    def _weighted_step(self: Any, batch: PrioritizedSamples, step: int) -> dict[str, Any]:
        """Take one gradient step through torch, for a model that is not on the direct path.

        Both networks give `[B, quantiles, actions]` here. DQN's one quantile is its Q-value.
        """
        has_quantiles = isinstance(self, sb3_contrib.QRDQN)
        name = "quantile_net" if has_quantiles else "q_net"
        rows = torch.arange(len(batch.rewards), device=self.device)
        shape = (len(rows), -1, int(self.action_space.n))
        with torch.no_grad():
            following = getattr(self, f"{name}_target")(batch.next_observations).reshape(shape)
            best = following[rows, :, following.mean(dim=1).argmax(dim=1)]
            target = batch.rewards + batch.discounts * (1 - batch.dones) * best  # type: ignore[operator]
        quantiles = getattr(self, name)(batch.observations).reshape(shape)
        taken = quantiles[rows, :, batch.actions[:, 0].long()]

        gap = target[:, None, :] - taken[:, :, None]  # each quantile against every target
        cost = functional.huber_loss(gap, torch.zeros_like(gap), reduction="none")
        if has_quantiles:
            # Too low an estimate costs in proportion to its level, and too high a one to the rest.
            level = (torch.arange(self.n_quantiles, device=self.device) + 0.5) / self.n_quantiles
            cost = cost * torch.where(gap < 0, 1 - level[:, None], level[:, None])
        loss = cost.mean(dim=2).sum(dim=1, keepdim=True)

        self.policy.optimizer.zero_grad()
        (batch.weights * loss).mean().backward()
        if self.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        self.replay_buffer.update_priorities(batch.indices, (target - taken).mean(dim=1).abs())
        return {"loss": loss.mean().item()}


class DQN(_PrioritizedQLearning, DirectMixin, sb3.DQN):
    """SB3's `DQN` on the envtools replay buffer, with prioritized replay. See `ReplayMixin`.

    With priorities, the logged loss is the unweighted one. A subclass's own `train` must use each
    sample's `weights`, and pass its `indices` to `replay_buffer.update_priorities`. If it leaves
    the priorities as they are, `learn` warns before the next rollout.

    It takes all the arguments of SB3's `DQN`, and these keywords.

    Keyword Args:
        prioritized (bool): Sample by the TD error's size, and weight the loss to make up for it.
        priority_alpha (float): The exponent of the priorities.
        priority_beta (float): The weights' exponent at the start. It rises to 1 during `learn`.
        direct (bool): False always acts and trains through SB3's own code. See `update_path`.
    """


class QRDQN(_PrioritizedQLearning, DirectMixin, sb3_contrib.QRDQN):
    """sb3-contrib's `QRDQN` on the envtools replay buffer. See `ReplayMixin`.

    It takes all the arguments of sb3-contrib's `QRDQN`, and these keywords.

    Keyword Args:
        prioritized (bool): As for `DQN`. A step's priority is the TD error of its mean quantile.
        priority_alpha (float): As for `DQN`.
        priority_beta (float): As for `DQN`.
        direct (bool): As for `DQN`.
    """
