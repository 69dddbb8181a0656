"""The updates of PPO and A2C. Both descend `policy loss + c1 value loss - c2 entropy`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.buffers import RolloutBuffer

from envtools._data import nest
from envtools._data.nest import Nest
from envtools.sb3._direct import on_policy_kernels as kernels
from envtools.sb3._direct.actor_critic import ActorCritic
from envtools.sb3._shortcuts import temporarily

_KL_MARGIN = 1.5  # SB3 stops at this many times `target_kl`


class _Minibatch(NamedTuple):
    obs: Nest
    actions: np.ndarray  # [B, parts]
    values: np.ndarray  # [B], as are the rest
    log_probs: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray


class _Losses(NamedTuple):
    """What PPO finds on one minibatch."""

    policy: float
    value: float
    entropy: float
    clip_fraction: float
    kl: np.float32


def update_ppo(model: PPO, network: ActorCritic) -> None:
    """Do what `PPO.train` does."""
    network.begin_update()
    model._update_learning_rate(model.policy.optimizer)
    progress = model._current_progress_remaining
    clip = model.clip_range(progress)  # type: ignore[operator]
    value_clip = math.inf
    if model.clip_range_vf is not None:
        value_clip = model.clip_range_vf(progress)  # type: ignore[operator]

    history: list[_Losses] = []
    for epoch in range(model.n_epochs):
        with np.errstate(all="ignore"):  # torch does not warn of an overflow either
            latest = _ppo_epoch(model, network, float(clip), float(value_clip))
        history += latest
        model._n_updates += 1
        if _has_strayed(model, latest[-1]):
            if model.verbose >= 1:
                # The same line as SB3's, for whoever searches a log for it.
                print(f"Early stopping at step {epoch} due to reaching max kl: {latest[-1].kl:.2f}")
            break

    last = history[-1]
    record = model.logger.record
    record("train/entropy_loss", -np.mean([losses.entropy for losses in history]))
    record("train/policy_gradient_loss", np.mean([losses.policy for losses in history]))
    record("train/value_loss", np.mean([losses.value for losses in history]))
    record("train/approx_kl", np.mean([losses.kl for losses in latest]))
    record("train/clip_fraction", np.mean([losses.clip_fraction for losses in history]))
    total = last.policy + model.vf_coef * last.value - model.ent_coef * last.entropy
    record("train/loss", float(total))
    record("train/explained_variance", _explained_variance(model.rollout_buffer))
    _record_std(model)
    record("train/n_updates", model._n_updates, exclude="tensorboard")
    record("train/clip_range", clip)
    if model.clip_range_vf is not None:
        record("train/clip_range_vf", value_clip)


def _ppo_epoch(model: PPO, network: ActorCritic, clip: float, value_clip: float) -> list[_Losses]:
    """Step on each minibatch, until the policy has strayed too far."""
    found = []
    for batch in _minibatches(model.rollout_buffer, model.batch_size):
        values, log_probs, entropy = network.evaluate(batch.obs, batch.actions)
        if model.normalize_advantage and len(values) > 1:
            kernels.standardize(batch.advantages)
        by_log_prob = np.empty_like(log_probs)
        policy_loss, clip_fraction, kl = kernels.clipped_surrogate(
            log_probs, batch.log_probs, batch.advantages, clip, by_log_prob
        )
        by_value = np.empty_like(values)
        value_loss = kernels.squared_error(
            values, batch.values, batch.returns, value_clip, float(model.vf_coef), by_value
        )
        found.append(_Losses(policy_loss, value_loss, entropy, clip_fraction, np.float32(kl)))
        if _has_strayed(model, found[-1]):
            break
        by_entropy = -float(model.ent_coef) / len(values)
        network.descend(by_value, by_log_prob, by_entropy, model.max_grad_norm)
    return found


def _has_strayed(model: PPO, losses: _Losses) -> bool:
    return model.target_kl is not None and bool(losses.kl > _KL_MARGIN * model.target_kl)


def update_a2c(model: A2C, network: ActorCritic) -> None:
    """Do what `A2C.train` does: one step, whose policy loss is `-mean(A log p(a))`."""
    network.begin_update()
    model._update_learning_rate(model.policy.optimizer)
    (batch,) = _minibatches(model.rollout_buffer, None)
    with np.errstate(all="ignore"):
        values, log_probs, entropy = network.evaluate(batch.obs, batch.actions)
        if model.normalize_advantage:
            kernels.standardize(batch.advantages)
        by_log_prob = batch.advantages / -len(values)
        policy_loss = float(by_log_prob.dot(log_probs))
        by_value = np.empty_like(values)
        value_loss = kernels.squared_error(
            values, batch.values, batch.returns, math.inf, float(model.vf_coef), by_value
        )
        by_entropy = -float(model.ent_coef) / len(values)
        network.descend(by_value, by_log_prob, by_entropy, model.max_grad_norm)
    model._n_updates += 1

    record = model.logger.record
    record("train/n_updates", model._n_updates, exclude="tensorboard")
    record("train/explained_variance", _explained_variance(model.rollout_buffer))
    record("train/entropy_loss", -entropy)
    record("train/policy_loss", policy_loss)
    record("train/value_loss", value_loss)
    _record_std(model)


def _minibatches(buffer: RolloutBuffer, size: int | None) -> Iterator[_Minibatch]:
    """Yield copies of the rows that the buffer's own `get` picks, without making tensors."""
    with temporarily(buffer, _get_samples=lambda rows: rows):
        picks: list[np.ndarray] = list(buffer.get(size))  # type: ignore[arg-type]
    actions = buffer.actions.astype(np.float32, copy=False)
    columns = (buffer.values, buffer.log_probs, buffer.advantages, buffer.returns)
    # A callback may have put in an array of its own. Stacking checks its length.
    numbers = np.array([column.ravel() for column in columns], np.float32)
    for rows in picks:
        obs = nest.take(buffer.observations, rows)
        yield _Minibatch(obs, actions.take(rows, axis=0), *numbers.take(rows, axis=1))


def _explained_variance(buffer: RolloutBuffer) -> float:
    """Return `1 - var(returns - values) / var(returns)`, or NaN if the returns are all alike."""
    returns = buffer.returns.ravel()
    variance = kernels.variance(returns)
    if variance == 0:
        return math.nan
    return float(1 - kernels.variance(returns - buffer.values.ravel()) / variance)


def _record_std(model: A2C | PPO) -> None:
    if hasattr(model.policy, "log_std"):
        model.logger.record("train/std", model.policy.log_std.detach().exp().mean().item())
