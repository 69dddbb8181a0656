"""The learner of DQN and QR-DQN.

Both networks give `[B, quantiles, actions]` here: DQN's has one quantile, which is its Q-value. An
action's value is the mean of its quantiles, and those of the action taken are drawn towards

    target = reward + discount * (1 - done) * Z_target(next_obs, its best action)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sb3_contrib import QRDQN

from envtools._data import nest
from envtools._data.nest import Nest
from envtools._jit import kernel
from envtools.sb3._direct.nets import Network, mode_setter
from envtools.sb3._direct.optimizer import Optimizer


class QLearner:
    """Acts and trains for a DQN or a QRDQN. It raises `Unsupported` if it cannot."""

    def __init__(self, model: Any) -> None:
        self._model = model
        has_quantiles = isinstance(model, QRDQN)
        name = "quantile_net" if has_quantiles else "q_net"
        online, target = getattr(model, name), getattr(model, f"{name}_target")
        self._online = Network(online, getattr(online, name))
        self._target = Network(target, getattr(target, name))
        self._optimizer = Optimizer(model.policy.optimizer, self._online.weights)
        self._loss = quantile_huber if has_quantiles else _huber
        self._shape = (-1, online.n_quantiles if has_quantiles else 1, int(online.action_space.n))
        self.set_training_mode = mode_setter(model.policy, online)

    def act(self, obs: Nest, deterministic: bool, mask: None = None) -> np.ndarray:
        """Return the best action, `[B]`. The algorithm explores, and its policy does not."""
        return _best(self._online.apply(obs).reshape(self._shape))

    @np.errstate(all="ignore")  # torch does not warn of an overflow either
    def update(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Do all that the algorithm's `train` does."""
        model = self._model
        self.set_training_mode(True)
        model._update_learning_rate(model.policy.optimizer)
        learn_from_replay(model, self._step, gradient_steps, batch_size)

    def _step(self, batch: Any, step: int) -> dict[str, Any]:
        """Learn from one sample. The logged loss is its mean, without the rows' weights."""
        model = self._model
        rows = np.arange(len(batch.rewards))
        following = self._target.apply(as_arrays(batch.next_observations)).reshape(self._shape)
        discount = model.gamma if batch.discounts is None else batch.discounts.numpy()
        discount = discount * (1 - batch.dones.numpy())
        target = batch.rewards.numpy() + discount * following[rows, :, _best(following)]

        outputs, back = self._online(as_arrays(batch.observations))
        quantiles = outputs.reshape(self._shape)
        action = batch.actions.numpy()[:, 0].astype(np.int64)
        if action.min() < 0:  # it would count from the end
            raise ValueError(f"stored actions must be from 0 to {self._shape[2] - 1}, got {action}")
        taken = quantiles[rows, :, action]
        loss, by_taken = self._loss(taken, target)
        if getattr(model, "prioritized", False) and hasattr(batch, "weights"):
            by_taken *= batch.weights.numpy()
            model.replay_buffer.update_priorities(batch.indices, abs((target - taken).mean(axis=1)))

        by_quantiles = np.zeros(quantiles.shape, np.float32)
        by_quantiles[rows, :, action] = by_taken / len(rows)
        back(by_quantiles.reshape(outputs.shape))
        self._optimizer.step(model.max_grad_norm)
        return {"loss": float(loss.sum()) / len(rows)}


def learn_from_replay(
    model: Any, learn: Callable[[Any, int], dict[str, Any]], gradient_steps: int, batch_size: int
) -> None:
    """Run the loop of an off-policy `train`: sample, count the update, learn, and log the means.

    Args:
        model: Has the buffer and the logger.
        learn: Takes a sample and its number within this call, and returns the values to log.
        gradient_steps: How many samples.
        batch_size: The rows of each.
    """
    history = defaultdict(list)
    for step in range(gradient_steps):
        batch = model.replay_buffer.sample(batch_size, env=model._vec_normalize_env)
        model._n_updates += 1
        for name, value in learn(batch, step).items():
            history[name].append(float(value))
    model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")
    for name, values in history.items():
        model.logger.record(f"train/{name}", np.float64(sum(values) / len(values)))


def as_arrays(tensors: Any) -> Any:
    """View a nest of a sample's tensors as NumPy arrays."""
    return nest.apply(torch.Tensor.numpy, tensors)


def _best(quantiles: np.ndarray) -> np.ndarray:
    # `sum` is slow along a middle axis.
    values = quantiles[:, 0] if quantiles.shape[1] == 1 else np.einsum("bqa->ba", quantiles)
    return values.argmax(axis=1)


def _huber(value: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's loss and its slope: `error**2 / 2`, and a straight line beyond 1."""
    error = value - target
    slope = np.minimum(np.maximum(error, -1), 1)
    return slope * (error - slope / 2), slope


def quantile_huber(quantiles: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Hold each quantile against every target of its row, as Dabney et al. (2018), equation 10.

    Too low an estimate costs the Huber loss times the quantile's level, and too high a one the
    Huber loss times the rest.

    Args:
        quantiles: `[B, N]`, at the levels `(i + 0.5) / N`.
        targets: `[B, M]`.

    Returns:
        Each quantile's mean loss over the targets, and the slope of that. Both are `[B, N]`.
    """
    count = quantiles.shape[1]
    levels = (np.arange(count, dtype=np.float32) + 0.5) / count
    loss, slope = np.zeros((2, *quantiles.shape), np.float32)
    _add_up_pairs(quantiles.copy(), targets.copy(), levels, loss, slope)  # copies are contiguous
    return loss / targets.shape[1], slope / targets.shape[1]


@kernel
def _add_up_pairs(
    quantiles: np.ndarray, targets: np.ndarray, levels: np.ndarray,
    loss: np.ndarray, slope: np.ndarray,
) -> None:  # fmt: skip
    one, half = np.float32(1), np.float32(0.5)
    for row in range(quantiles.shape[0]):
        for j in range(targets.shape[1]):
            target = targets[row, j]
            for i in range(quantiles.shape[1]):  # each has its own sums, so this loop vectorises
                error = quantiles[row, i] - target
                level = levels[i]
                clipped = one if error > one else error  # a NaN stays
                clipped = -one if clipped < -one else clipped
                pull = clipped * (one - level if error > 0 else level)
                loss[row, i] += pull * (error - half * clipped)
                slope[row, i] += pull
