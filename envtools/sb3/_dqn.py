"""DQN, with prioritized replay."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from envtools._data import checks
from envtools.sb3._constructors import StockDQN
from envtools.sb3._off_policy import ReplayMixin


def _after_stock_parameters(init: Callable[..., None]) -> inspect.Signature:
    """Return the signature of SB3's `DQN.__init__`, followed by the keywords that `init` adds."""
    ours = inspect.signature(init).parameters.values()
    added = [parameter for parameter in ours if parameter.kind is parameter.KEYWORD_ONLY]
    stock = inspect.signature(StockDQN.__init__)
    return stock.replace(parameters=[*stock.parameters.values(), *added])


class DQN(ReplayMixin, StockDQN):
    """SB3's `DQN` on the envtools replay buffer, with prioritized replay. See `ReplayMixin`.

    It takes all the arguments of SB3's `DQN`, and these keywords.

    Args:
        prioritized: Sample by the size of the TD error, and weight the loss to make up for it.
        priority_alpha: The exponent of the priorities.
        priority_beta: The exponent of the weights at the start. It rises to 1 during `learn`.
    """

    prioritized: bool
    priority_alpha: float
    priority_beta: float

    if not TYPE_CHECKING:  # which sees the constructor of StockDQN

        def __init__(
            self,
            *args: object,
            prioritized: bool = False,
            priority_alpha: float = 0.6,
            priority_beta: float = 0.4,
            **kwargs: object,
        ) -> None:
            self.prioritized = checks.flag("prioritized", prioritized)
            self.priority_alpha = checks.real("priority_alpha", priority_alpha)
            self.priority_beta = checks.real("priority_beta", priority_beta)
            super().__init__(*args, **kwargs)

        __init__.__signature__ = _after_stock_parameters(__init__)

    def _alpha(self) -> float | None:
        return self.priority_alpha if self.prioritized else None

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Do as SB3 does. If prioritized, weight each row's gradient and update its priority."""
        if not self.prioritized:
            return super().train(gradient_steps, batch_size)
        buffer: Any = self.replay_buffer
        remaining = min(max(self._current_progress_remaining, 0.0), 1.0)
        buffer._beta = 1 - (1 - self.priority_beta) * remaining
        seen: dict[str, np.ndarray] = {}
        losses = []

        def weigh(module: torch.nn.Module, inputs: object, q: torch.Tensor) -> None:
            # The loss is a mean over rows, so scaling a row's gradient is weighting its loss.
            weight = torch.as_tensor(buffer._last_sample.weight, device=q.device)[:, None]
            q.register_hook(lambda gradient: gradient * weight)
            seen["q"] = q.numpy(force=True)

        def watch(module: torch.nn.Module, inputs: object, q: torch.Tensor) -> None:
            seen["next_q"] = q.numpy(force=True)

        with (
            self.q_net.register_forward_hook(weigh),
            self.q_net_target.register_forward_hook(watch),
        ):
            for _ in range(gradient_steps):
                super().train(1, batch_size)
                losses.append(self.logger.name_to_value["train/loss"])
                batch = buffer._last_sample
                target = batch.reward + batch.discount * seen["next_q"].max(axis=1)
                taken = np.take_along_axis(seen["q"], batch.action, axis=1)[:, 0]
                buffer.replay.update_priorities(batch.index, np.abs(target - taken))
        self.logger.record("train/loss", np.mean(losses))
