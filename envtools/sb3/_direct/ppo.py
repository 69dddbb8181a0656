"""The learner of PPO, MaskablePPO and A2C. Its loss is `policy + c1 value - c2 entropy`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.buffers import MaskableRolloutBuffer
from stable_baselines3 import A2C
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.utils import explained_variance
from torch import Tensor

from envtools._data import nest
from envtools._data.nest import Nest
from envtools.sb3._direct.distributions import DISTRIBUTIONS
from envtools.sb3._direct.nets import Chain, Features, Unsupported, mode_setter
from envtools.sb3._direct.optimizer import Optimizer

_KL_MARGIN = 1.5  # SB3 stops at this many times `target_kl`
_PLAIN_GETS = {kind: kind.get for kind in (RolloutBuffer, MaskableRolloutBuffer)}
_FEW_BYTES = 2**24  # of observations, which may then be held twice


class _Losses(NamedTuple):
    """What one minibatch gives, under the names that PPO logs."""

    policy_gradient_loss: float
    value_loss: float
    entropy_loss: float
    clip_fraction: float
    approx_kl: float


class ActorCritic:
    """Acts, values and learns for a model with SB3's actor-critic policy, or the maskable one.

    obs ─► features ─► actor ─► latent ─► action_net ─► output ─► distribution
       └─► features ─► critic ─► value              (the two extractors may be one)
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._policy = policy = model.policy
        bodies = policy.mlp_extractor
        if type(bodies) is not MlpExtractor:
            raise Unsupported(f"mlp_extractor is a {type(bodies).__name__}: use net_arch instead")
        if isinstance(model.ent_coef, Tensor) or isinstance(model.vf_coef, Tensor):
            raise Unsupported("ent_coef or vf_coef is a tensor: give a float")
        extractors = [policy.pi_features_extractor, policy.vf_features_extractor]
        self._is_shared = policy.share_features_extractor
        if self._is_shared and any(each is not policy.features_extractor for each in extractors):
            raise Unsupported("a shared extractor was replaced: use features_extractor_class")
        self._actor_features, self._critic_features = (Features(e, policy) for e in extractors)
        self._actor = Chain(bodies.policy_net)
        self._action_net = Chain(policy.action_net)
        self._critic = Chain(bodies.value_net, policy.value_net)
        kind = type(policy.action_dist)
        if kind not in DISTRIBUTIONS:
            raise Unsupported(f"the distribution is a {kind.__name__}: keep the one that SB3 picks")
        self.distribution = DISTRIBUTIONS[kind](policy)
        parts: list[Any] = [self._actor_features, self._actor, self._action_net, self._critic]
        if not self._is_shared:
            parts.append(self._critic_features)
        weights = [weight for part in parts for weight in part.weights]
        weights += [each for each in self.distribution.weights if each.parameter.requires_grad]
        self._optimizer = Optimizer(policy.optimizer, weights)
        self.set_training_mode = mode_setter(policy, policy)

    @np.errstate(all="ignore")  # torch does not warn of an overflow either
    def act(self, obs: Nest, deterministic: bool, mask: Any = None) -> np.ndarray:
        """Return the actions for a batch of observations, before any clipping."""
        return self._choose(self._actor_features.apply(obs), deterministic, mask)[0]

    @np.errstate(all="ignore")
    def step(self, obs: Nest, mask: Any = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return sampled actions `[N, ...]`, values `[N, 1]` and log-probabilities `[N]`."""
        features = self._actor_features.apply(obs)
        values = self._critic.apply(features) if self._is_shared else self.values(obs)
        actions, log_probs = self._choose(features, False, mask)
        return actions.reshape(-1, *self._policy.action_space.shape), values, log_probs

    def values(self, obs: Nest) -> np.ndarray:
        """Return the values of a batch of observations, `[N, 1]`."""
        return self._critic.apply(self._critic_features.apply(obs))

    def _choose(self, features: np.ndarray, deterministic: bool, mask: Any) -> tuple[Any, Any]:
        latent = self._actor.apply(features)
        output = self._action_net.apply(latent)
        actions, log_probs = self.distribution.choose(output, latent, mask, deterministic)
        _refuse_nan(log_probs)
        return actions, log_probs

    @np.errstate(all="ignore")
    def update(self) -> None:
        """Do all that the algorithm's `train` does."""
        model, buffer = self._model, self._model.rollout_buffer
        self.set_training_mode(True)
        model._update_learning_rate(self._policy.optimizer)
        logged = self._a2c() if isinstance(model, A2C) else self._ppo()
        values, returns = buffer.values.ravel(), buffer.returns.ravel()
        logged["explained_variance"] = explained_variance(values, returns)
        if hasattr(self._policy, "log_std"):
            logged["std"] = float(np.exp(self._policy.log_std.detach().numpy()).mean())
        for name, value in logged.items():
            model.logger.record(f"train/{name}", value)
        model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")

    def _a2c(self) -> dict[str, Any]:
        """Take one step, whose policy loss is `-mean(A log p(a))`. Return what is to be logged."""
        model = self._model
        for batch in self._minibatches(None):
            values, log_probs, entropy, descend = self._evaluate(batch)
            advantages = batch.advantages
            if model.normalize_advantage:
                advantages = _standardized(advantages)
            by_log_prob = advantages / -len(advantages)
            value_loss, by_value = _squared_error(values, batch, None)
            descend(by_value, by_log_prob)
        model._n_updates += 1
        policy_loss = float(by_log_prob.dot(log_probs))
        return {"entropy_loss": -entropy, "policy_loss": policy_loss, "value_loss": value_loss}

    def _ppo(self) -> dict[str, Any]:
        """Run the epochs. Return what is to be logged."""
        model = self._model
        logged = {"clip_range": model.clip_range(model._current_progress_remaining)}
        if model.clip_range_vf is not None:
            logged["clip_range_vf"] = model.clip_range_vf(model._current_progress_remaining)
        max_kl = math.inf if model.target_kl is None else _KL_MARGIN * model.target_kl
        history: list[_Losses] = []
        for epoch in range(model.n_epochs):
            latest = self._ppo_epoch(max_kl, *map(float, logged.values()))
            history += latest
            model._n_updates += 1
            if (kl := latest[-1].approx_kl) > max_kl:
                if model.verbose >= 1:  # the same line as SB3's, for whoever searches a log for it
                    print(f"Early stopping at step {epoch} due to reaching max kl: {kl:.2f}")
                break
        logged.update(zip(_Losses._fields, np.mean(history, axis=0), strict=True))
        logged["approx_kl"] = np.float32(np.mean([losses.approx_kl for losses in latest]))
        last = latest[-1]
        weighted = model.ent_coef * last.entropy_loss + model.vf_coef * last.value_loss
        return {**logged, "loss": float(last.policy_gradient_loss + weighted)}

    def _ppo_epoch(
        self, max_kl: float, clip: float, value_clip: float | None = None
    ) -> list[_Losses]:
        """Schulman et al. (2017), equation 7: the policy loss is `-mean(min(r A, clip(r) A))`."""
        model = self._model
        found = []
        for batch in self._minibatches(model.batch_size):
            values, log_probs, entropy, descend = self._evaluate(batch)
            advantages, size = batch.advantages, len(values)
            # One advantage has no deviation. PPO leaves it as it is, and MaskablePPO gets a NaN.
            if model.normalize_advantage and (size > 1 or isinstance(model, MaskablePPO)):
                advantages = _standardized(advantages)
            log_ratio = log_probs - batch.old_log_prob
            ratio = np.exp(log_ratio)
            clipped = np.minimum(np.maximum(ratio, 1 - clip), 1 + clip)
            gain = ratio * advantages
            objective = np.minimum(gain, clipped * advantages)
            value_loss, by_value = _squared_error(values, batch, value_clip)
            clip_fraction = np.count_nonzero(ratio != clipped) / size
            kl = float((ratio - 1 - log_ratio).sum()) / size
            policy_loss = -float(objective.sum()) / size
            found.append(_Losses(policy_loss, value_loss, -entropy, clip_fraction, kl))
            if kl > max_kl:
                break
            descend(by_value, gain * (gain == objective) / -size)
        return found

    def _minibatches(self, size: int | None) -> Iterator[Any]:
        """Yield what the buffer's own `get` does, as arrays."""
        buffer = self._model.rollout_buffer
        own_get = getattr(buffer.get, "__func__", None)
        is_plain = type(buffer) in _PLAIN_GETS and own_get is _PLAIN_GETS[type(buffer)]
        if not (size and is_plain and buffer.observations.nbytes < _FEW_BYTES):
            yield from (nest.apply(Tensor.numpy, each) for each in buffer.get(size))
            return
        # Making each small minibatch's tensors would take a quarter of the update. These buffers
        # shuffle alike for any size, so one batch of all rows can be cut into the same minibatches.
        (whole,) = buffer.get(None)
        columns = [tensor.numpy() for tensor in whole]
        for start in range(0, len(whole.actions), size):
            yield whole._make([column[start : start + size] for column in columns])

    def _evaluate(self, batch: Any) -> tuple[np.ndarray, np.ndarray, float, Callable[..., None]]:
        """Return a minibatch's values and log-probabilities, both `[B]`, and its mean entropy.

        The fourth result, `descend(by_value, by_log_prob)`, steps the optimizer. It takes the
        gradients of the value loss and the policy loss, and adds the entropy's.
        """
        model = self._model
        features, features_back = self._actor_features(batch.observations)
        critic_features = features
        if not self._is_shared:
            critic_features, critic_features_back = self._critic_features(batch.observations)
        latent, actor_back = self._actor(features)
        values, critic_back = self._critic(critic_features)
        output, action_net_back = self._action_net(latent)
        actions = np.asarray(batch.actions, np.float32).reshape(len(output), -1)
        mask = batch.action_masks if isinstance(model, MaskablePPO) else None
        log_probs, entropy, back = self.distribution.judge(output, latent, mask, actions)
        _refuse_nan(log_probs)

        def descend(by_value: np.ndarray, by_log_prob: np.ndarray) -> None:
            by_output = back(by_log_prob, -float(model.ent_coef) / len(output))
            by_value = float(model.vf_coef) * by_value[:, None]
            to_input = bool(self._actor_features.weights or self._critic_features.weights)
            by_features = actor_back(action_net_back(by_output), to_input=to_input)
            by_critic_features = critic_back(by_value, to_input=to_input)
            if not self._is_shared:
                features_back(by_features)
                critic_features_back(by_critic_features)
            elif to_input:
                features_back(by_features + by_critic_features)
            self._optimizer.step(model.max_grad_norm)

        return values.ravel(), log_probs, entropy, descend


def _refuse_nan(log_probs: np.ndarray) -> None:
    if math.isnan(log_probs.dot(log_probs)):
        raise ValueError(
            "the policy's distribution has invalid values (NaN): check the observations and "
            "rewards with VecCheckNan, or lower the learning rate"
        )


def _standardized(advantages: np.ndarray) -> np.ndarray:
    centred = advantages - advantages.sum() / len(advantages)
    return centred / (np.sqrt(centred.dot(centred) / (len(centred) - 1)) + np.float32(1e-8))


def _squared_error(values: np.ndarray, batch: Any, clip: float | None) -> tuple[float, np.ndarray]:
    """Return `mean((v - return)^2)` and its gradient, with `v` within `clip` of the old value."""
    slope: Any = np.float32(2 / len(values))
    if clip is not None:
        change = values - batch.old_values
        values = batch.old_values + change.clip(-clip, clip)
        slope = slope * (abs(change) <= clip)
    error = values - batch.returns
    return float(error.dot(error)) / len(error), slope * error
