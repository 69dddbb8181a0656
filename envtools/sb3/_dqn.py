"""DQN and QR-DQN, with prioritized replay."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple, TypeVar, cast

import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.type_aliases import RolloutReturn
from torch.nn import functional

from envtools._data import checks
from envtools.sb3._direct.batched import batched_optimizers
from envtools.sb3._direct.mixin import DirectMixin
from envtools.sb3._direct.q import log_updates
from envtools.sb3._off_policy import ReplayMixin
from envtools.sb3.buffers import PrioritizedSamples

Model = TypeVar("Model", bound="_PrioritizedQLearning")


class _RowErrors(NamedTuple):
    loss: torch.Tensor  # [B, 1]
    td_error: torch.Tensor  # [B, 1]


class _PrioritizedQLearning(ReplayMixin):
    """The keywords and the update of prioritized replay. A subclass supplies each row's loss."""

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

    def _alpha(self) -> float | None:
        return self.priority_alpha if self.prioritized else None

    def _sync_buffer(self, *, cut: bool = False) -> None:
        super()._sync_buffer(cut=cut)
        if self.prioritized and (buffer := self._our_buffer()):
            remaining = min(max(self._current_progress_remaining, 0.0), 1.0)
            buffer._beta = 1 - (1 - self.priority_beta) * remaining

    # A subclass's own `train` may sample and never set a priority. It runs between two rollouts,
    # or after the last one, so those are the times at which to look.

    def learn(self: Model, total_timesteps: int, *args: Any, **kwargs: Any) -> Model:
        """Do as SB3 does."""
        if buffer := self._our_buffer():
            buffer._updated = True  # whoever samples before the first rollout is not `train`
        super().learn(total_timesteps, *args, **kwargs)
        self._warn_of_unused_priorities()
        return self

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        """Do as `ReplayMixin` does."""
        self._warn_of_unused_priorities()
        result = super().collect_rollouts(*args, **kwargs)
        if buffer := self._our_buffer():
            buffer._sampled = buffer._updated = False
        return result

    def _warn_of_unused_priorities(self) -> None:
        buffer = self._our_buffer()
        if self.prioritized and buffer and buffer._sampled and not buffer._updated:
            warnings.warn(
                f"prioritized=True has no effect, as {type(self).__name__}.train never updates the "
                "priorities. Multiply each row's loss by batch.weights, and call "
                "self.replay_buffer.update_priorities(batch.indices, td_error.abs())",
                stacklevel=2,
            )

    def _row_errors(self, batch: PrioritizedSamples) -> _RowErrors:
        raise NotImplementedError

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
        assert buffer is not None
        self._sync_buffer()
        self.policy.set_training_mode(True)
        optimizer = self.policy.optimizer
        self._update_learning_rate(optimizer)
        max_norm = self.max_grad_norm  # type: ignore[attr-defined]
        losses = []
        with batched_optimizers(self):
            for _ in range(gradient_steps):
                batch = cast(PrioritizedSamples, buffer.sample(batch_size, self._vec_normalize_env))
                errors = self._row_errors(batch)
                optimizer.zero_grad()
                (batch.weights * errors.loss).mean().backward()
                if max_norm is not None:
                    torch.nn.utils.clip_grad_norm_(self.policy.parameters(), max_norm)
                optimizer.step()
                buffer.update_priorities(batch.indices, errors.td_error.abs())
                losses.append(errors.loss.mean().item())
        log_updates(self, losses)


def _target(batch: PrioritizedSamples, next_value: torch.Tensor) -> torch.Tensor:
    assert batch.discounts is not None
    return batch.rewards + batch.discounts * (1 - batch.dones) * next_value


class DQN(_PrioritizedQLearning, DirectMixin, sb3.DQN):
    """SB3's `DQN` on the envtools replay buffer, with prioritized replay. See `ReplayMixin`.

    It takes all the arguments of SB3's `DQN`, and these keywords.

    Keyword Args:
        prioritized (bool): Sample by the TD error's size, and weight the loss to make up for it.
        priority_alpha (float): The exponent of the priorities.
        priority_beta (float): The weights' exponent at the start. It rises to 1 during `learn`.
        direct (bool): False always acts and trains through SB3's own code. See `update_path`.
    """

    def _row_errors(self, batch: PrioritizedSamples) -> _RowErrors:
        with torch.no_grad():
            best = self.q_net_target(batch.next_observations).amax(dim=1, keepdim=True)
            target = _target(batch, best)
        taken = self.q_net(batch.observations).take_along_dim(batch.actions.long(), dim=1)
        return _RowErrors(functional.huber_loss(taken, target, reduction="none"), target - taken)


class QRDQN(_PrioritizedQLearning, DirectMixin, sb3_contrib.QRDQN):
    """sb3-contrib's `QRDQN` on the envtools replay buffer. See `ReplayMixin`.

    It takes all the arguments of sb3-contrib's `QRDQN`, and these keywords.

    Keyword Args:
        prioritized (bool): As for `DQN`. A step's priority is the TD error of its mean quantile.
        priority_alpha (float): As for `DQN`.
        priority_beta (float): As for `DQN`.
        direct (bool): As for `DQN`.
    """

    def _row_errors(self, batch: PrioritizedSamples) -> _RowErrors:
        # The networks give [B, quantiles, actions].
        rows = torch.arange(len(batch.rewards), device=self.device)
        with torch.no_grad():
            following = self.quantile_net_target(batch.next_observations)
            greedy = following.mean(dim=1).argmax(dim=1)
            target = _target(batch, following[rows, :, greedy])
        taken = self.quantile_net(batch.observations)[rows, :, batch.actions[:, 0].long()]

        # Each quantile is held against every target. Too low an estimate costs in proportion to
        # the quantile's level, and too high a one to the rest.
        gap = target[:, None, :] - taken[:, :, None]
        level = (torch.arange(self.n_quantiles, device=self.device) + 0.5) / self.n_quantiles
        cost = torch.where(gap < 0, 1 - level[:, None], level[:, None])
        huber = functional.huber_loss(gap, torch.zeros_like(gap), reduction="none")
        loss = (cost * huber).mean(dim=2).sum(dim=1, keepdim=True)
        return _RowErrors(loss, (target - taken).mean(dim=1, keepdim=True))
