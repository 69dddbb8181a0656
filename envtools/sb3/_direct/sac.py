"""SAC, TQC, TD3 and DDPG: critics learn `Q(s, a)` from replayed steps, and an actor climbs them.

`by_x` is the gradient of a loss by `x`. Actions are `[B, actions]`, scaled to [-1, 1]. The critics'
outputs are `[critics, B, quantiles]`, where only TQC has more than one quantile. A `discount` is
gamma, or its power for an n-step row, and counts as 0 at a termination.

The networks run as often as in SB3 and in its order, so dropout and batch norm see the same calls.
But the actor's loss leaves the critics' gradients alone, as nothing would use them.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from sb3_contrib import TQC
from sb3_contrib.tqc import policies as tqc_policies
from stable_baselines3 import TD3
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.sac import policies as sac_policies

from envtools._data.nest import Nest
from envtools.sb3._direct.distributions import (
    Deferred,
    StateDependentNoise,
    gaussian,
    squash,
    standard_normal,
    unsquash,
)
from envtools.sb3._direct.nets import Back, Chain, Features, Network, Weight, mode_setter
from envtools.sb3._direct.optimizer import Optimizer
from envtools.sb3._direct.q import as_arrays, learn_from_replay, quantile_huber


class Critics:
    """Several estimates of `Q(s, a)`, on the same features.

    Attributes:
        features: Their extractor. One that is shared with the actor learns from the actor alone.
        weights: Those of the layers after it.
    """

    def __init__(self, critic: Any) -> None:
        self.features = Features(critic.features_extractor, critic)
        self._nets = [Chain(net) for net in critic.q_networks]
        self.weights = [weight for net in self._nets for weight in net.weights]
        self._trains_features = bool(self.features.weights) and not critic.share_features_extractor
        for weight in self.features.weights:
            weight.is_used = self._trains_features

    def apply(self, obs: Nest, action: np.ndarray) -> np.ndarray:
        x = np.concatenate([self.features.apply(obs), action], axis=1, dtype=np.float32)
        return np.array([net.apply(x) for net in self._nets])

    def __call__(self, obs: Nest, action: Any, count: int | None = None) -> tuple[np.ndarray, Back]:
        """Give `q` of the first `count` critics, or of all.

        `back(by_q)` only sets the weights' gradients. With `train=False` it only gives `by_action`.
        """
        features, features_back = self.features(obs)
        x = np.concatenate([features, action], axis=1, dtype=np.float32)
        q, backs = zip(*[net(x) for net in self._nets[:count]], strict=True)

        def back(by_q: np.ndarray, train: bool = True) -> Any:
            to_input = self._trains_features or not train
            by_x = [each(by_q[i], train, to_input) for i, each in enumerate(backs)]
            if not train:
                return np.sum(by_x, axis=0)[:, features.shape[1] :]
            if self._trains_features:
                features_back(np.sum(by_x, axis=0)[:, : features.shape[1]])

        return np.array(q), back


class SquashedActor:
    """SAC's and TQC's actor: `a = tanh(mean + noise)`, where the noise is Gaussian.

    Attributes:
        sde: The source of the noise under gSDE, else None.
    """

    def __init__(self, actor: Any) -> None:
        self._trunk = Network(actor, actor.latent_pi)
        self._mean = Chain(actor.mu)  # under gSDE its last layer applies `clip_mean`
        self._stock = actor.action_dist
        self._limits = tqc_policies if isinstance(actor, tqc_policies.Actor) else sac_policies
        self.sde = StateDependentNoise(actor.action_dist, actor.log_std) if actor.use_sde else None
        self._log_std: Any = self.sde or Chain(actor.log_std)
        self.weights = [*self._trunk.weights, *self._mean.weights, *self._log_std.weights]

    def act(self, obs: Nest, deterministic: bool) -> np.ndarray:
        latent = self._trunk.apply(obs)
        mean = self._mean.apply(latent)
        std, _ = self._std(latent)
        if np.isnan(mean + std).any():
            raise ValueError("the actor gave NaN: check the observations and the learning rate")
        self._stock.distribution = Deferred(torch.distributions.Normal, loc=mean, scale=std)
        return np.tanh(mean if deterministic else mean + self._noise(latent, std))

    def __call__(self, obs: Nest) -> tuple[np.ndarray, np.ndarray, Back]:
        """Draw actions, and give them with their log-probabilities, `[B]`.

            log_prob = log N(x - mean; 0, std^2) - log tanh'(x),  where x = mean + noise

        `back(by_action, by_log_prob)` sets the gradients of `weights`.
        """
        latent, trunk_back = self._trunk(obs)
        mean, mean_back = self._mean(latent)
        std, std_back = self._std(latent)
        offset = self._noise(latent, std)
        x = mean + offset
        action = np.tanh(x)
        if self.sde:  # here SB3 recovers x from the action, which clips a saturated one
            x = unsquash(action)
            offset = x - mean
        log_density, gaussian_back = gaussian(offset, std)
        _, log_slope, squash_back = squash(x, self._stock.epsilon)

        def back(by_action: np.ndarray, by_log_prob: np.ndarray) -> None:
            if self.sde:
                by_offset, by_std = gaussian_back(by_log_prob)
                by_x = by_offset + squash_back(0, -by_log_prob)
                is_unclipped = np.abs(action) <= 1 - np.finfo(np.float32).eps
                by_noise = by_action * (1 - action * action) + by_x * is_unclipped
                by_mean = by_noise - by_offset
                by_latent = std_back(by_std, by_noise)
            else:  # `offset / std` is the draw, so of the density only `-log(std)` has a slope
                by_mean = squash_back(by_action, -by_log_prob)
                by_latent = std_back((by_mean * offset - by_log_prob[:, None]) / std)
            trunk_back(by_latent + mean_back(by_mean))

        return action, log_density - log_slope, back

    def _std(self, latent: np.ndarray) -> tuple[np.ndarray, Back]:
        """Give the noise's deviation, and a `back` from `by_std` to `by_latent`."""
        if self.sde:
            return self.sde.std(latent)
        unclipped, back = self._log_std(latent)
        log_std = unclipped.clip(self._limits.LOG_STD_MIN, self._limits.LOG_STD_MAX)
        std = np.exp(log_std)
        return std, lambda by_std: back(by_std * std * (log_std == unclipped))

    def _noise(self, latent: np.ndarray, std: np.ndarray) -> np.ndarray:
        return self.sde.noise(latent) if self.sde else std * standard_normal(*std.shape)


class OffPolicyActorCritic:
    """The learner of a SAC, TQC, TD3 or DDPG model. DDPG is TD3 with one critic and no delay."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._is_td3, self._is_tqc = isinstance(model, TD3), isinstance(model, TQC)
        actor = model.actor  # TD3's is `a = mu(s)`, whose last layer is a tanh
        self._actor: Any = Network(actor, actor.mu) if self._is_td3 else SquashedActor(actor)
        self._critics, self._target_critics = Critics(model.critic), Critics(model.critic_target)
        critic_weights = self._critics.weights
        if self._is_td3 or not model.critic.share_features_extractor:  # TD3 lists even a shared one
            critic_weights = critic_weights + self._critics.features.weights
        self._critic_optimizer = Optimizer(model.critic.optimizer, critic_weights)
        self._actor_optimizer = Optimizer(model.actor.optimizer, self._actor.weights)
        self._scheduled = [model.actor.optimizer, model.critic.optimizer]
        followed = [(model.critic, model.critic_target)]
        if self._is_td3:
            self._target_actor = Network(model.actor_target, model.actor_target.mu)
            followed.append((model.actor, model.actor_target))
        elif model.ent_coef_optimizer is not None:
            self._log_alpha = Weight(model.log_ent_coef)
            self._alpha_optimizer = Optimizer(model.ent_coef_optimizer, [self._log_alpha])
            self._scheduled.append(model.ent_coef_optimizer)
        self._weight_pairs: list[tuple[torch.Tensor, ...]] = []
        self._statistic_pairs: list[tuple[torch.Tensor, ...]] = []
        for source, target in followed:
            weights = ([each.detach() for each in net.parameters()] for net in (source, target))
            statistics = (get_parameters_by_name(net, ["running_"]) for net in (source, target))
            self._weight_pairs += zip(*weights, strict=True)
            self._statistic_pairs += zip(*statistics, strict=True)
        self.set_training_mode = mode_setter(model.policy, model.actor, model.critic)

    @np.errstate(all="ignore")  # torch does not warn of an overflow either
    def act(self, obs: Nest, deterministic: bool, mask: None = None) -> np.ndarray:
        """Give actions `[B, actions]` in [-1, 1], for a batch of raw observations."""
        return self._actor.apply(obs) if self._is_td3 else self._actor.act(obs, deterministic)

    @np.errstate(all="ignore")
    def update(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Do all that the model's `train` does. A loss that is NaN raises `ValueError`."""
        model = self._model
        self.set_training_mode(True)
        model._update_learning_rate(self._scheduled)
        batch_size = batch_size or (100 if self._is_td3 else 64)  # the defaults of `train`
        learn = self._td3_step if self._is_td3 else self._sac_step
        learn_from_replay(model, learn, gradient_steps, batch_size)

    def _td3_step(self, batch: Any, step: int) -> dict[str, Any]:
        """Fujimoto et al. (2018), algorithm 1.

        a'          = clip(target_actor(s') + clip(noise))
        target      = r + discount * min_i target_Q_i(s', a')
        critic_loss = sum_i mean (Q_i(s, a) - target)^2
        actor_loss  = -mean Q_1(s, actor(s)), at every `policy_delay`-th step
        """
        model = self._model
        obs, next_obs = as_arrays(batch.observations), as_arrays(batch.next_observations)
        noise = torch.empty_like(batch.actions).normal_(0, model.target_policy_noise).numpy()
        noise = noise.clip(-model.target_noise_clip, model.target_noise_clip)
        next_action = (self._target_actor.apply(next_obs) + noise).clip(-1, 1)
        next_q = self._target_critics.apply(next_obs, next_action).min(axis=0)
        logged = {"critic_loss": self._fit_critics(batch, next_q)}
        if model._n_updates % model.policy_delay == 0:
            action, actor_back = self._actor(obs)
            q, critics_back = self._critics(obs, action, count=1)
            logged["actor_loss"] = -q.mean()
            actor_back(critics_back(np.full_like(q, -1 / q.size), train=False))
            self._actor_optimizer.step()
            self._move_targets()
        return logged

    def _sac_step(self, batch: Any, step: int) -> dict[str, Any]:
        """Haarnoja et al. (2018), algorithm 1, with `a'` and `a~` drawn from the actor.

        target      = r + discount * (min_i target_Q_i(s', a') - alpha * log_prob(a'))
        critic_loss = sum_i mean (Q_i(s, a) - target)^2 / 2
        actor_loss  = mean (alpha * log_prob(a~) - min_i Q_i(s, a~))

        TQC (Kuznetsov et al., 2020) has no minimum. Its targets are all the critics' quantiles but
        the highest few, and its actor climbs the mean of them all.
        """
        model = self._model
        obs, next_obs = as_arrays(batch.observations), as_arrays(batch.next_observations)
        if self._actor.sde:
            self._actor.sde.resample()
        action, log_prob, actor_back = self._actor(obs)
        logged = self._fit_alpha(log_prob)
        alpha = logged["ent_coef"]

        next_action, next_log_prob, _ = self._actor(next_obs)
        next_q = self._target_critics.apply(next_obs, next_action)
        if self._is_tqc:
            pooled = np.sort(np.concatenate(next_q, axis=1))
            kept = pooled.shape[1] - model.top_quantiles_to_drop_per_net * len(next_q)
            next_q = pooled[:, :kept]
        else:
            next_q = next_q.min(axis=0)
        logged["critic_loss"] = self._fit_critics(batch, next_q - alpha * next_log_prob[:, None])

        q, critics_back = self._critics(obs, action)
        if self._is_tqc:
            share = np.full_like(q, 1 / q.size)  # of each output, in the mean that the actor climbs
        else:
            is_least = np.arange(len(q))[:, None, None] == q.argmin(axis=0)
            share = is_least / np.float32(len(action))
        logged["actor_loss"] = alpha * log_prob.mean() - (share * q).sum()
        actor_back(critics_back(-share, train=False), np.full_like(log_prob, alpha / len(action)))
        self._actor_optimizer.step()
        if step % model.target_update_interval == 0:
            self._move_targets()
        return logged

    def _fit_alpha(self, log_prob: np.ndarray) -> dict[str, Any]:
        """Lower `-log(alpha) * mean (log_prob + target_entropy)`, if alpha is learned.

        The logged `ent_coef` is alpha before this step, which the other two losses use.
        """
        model = self._model
        if model.ent_coef_optimizer is None:
            return {"ent_coef": model.ent_coef_tensor.item()}
        log_alpha = self._log_alpha.value.item()
        excess_entropy = -log_prob.mean() - model.target_entropy
        self._log_alpha.gradient[...] = excess_entropy
        self._alpha_optimizer.step()
        return {"ent_coef": math.exp(log_alpha), "ent_coef_loss": log_alpha * excess_entropy}

    def _fit_critics(self, batch: Any, next_value: np.ndarray) -> float:
        """Step the critics towards `r + discount * next_value`, `[B, targets]`. Give their loss."""
        discount = self._model.gamma if batch.discounts is None else batch.discounts.numpy()
        target = batch.rewards.numpy() + (1 - batch.dones.numpy()) * discount * next_value
        q, back = self._critics(as_arrays(batch.observations), batch.actions.numpy())
        if self._is_tqc:
            losses, slopes = np.array([quantile_huber(each, target) for each in q]).swapaxes(0, 1)
            loss, by_q = losses.mean(), slopes / q.size
        else:
            scale = (1 if self._is_td3 else 0.5) / len(target)
            error = q - target
            loss, by_q = scale * (error * error).sum(), 2 * scale * error
        if math.isnan(loss):
            raise ValueError("the critics' loss is NaN: check the env's data and the learning rate")
        back(by_q)
        self._critic_optimizer.step()
        return loss

    def _move_targets(self) -> None:
        """Polyak averaging: `target += tau * (source - target)`."""
        tau = float(self._model.tau)
        for source, target in self._weight_pairs:
            target.lerp_(source, tau)
        for source, target in self._statistic_pairs:  # batch normalisation's are taken whole
            target.copy_(source)
