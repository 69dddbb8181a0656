"""The savings inside SB3's own `train` and acting change nothing that a user can see."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from torch import nn

import envtools.sb3

ENVS = ["CartPole-v1", "Pendulum-v1"]


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 6)
        self.net = nn.Sequential(nn.Linear(space.shape[0], 6), nn.Tanh())

    def forward(self, obs):
        return self.net(obs)


def build(kind, env="Pendulum-v1", policy="MlpPolicy", policy_kwargs=(), **options):
    if "PPO" in kind.__name__:
        options |= {"n_steps": 12, "batch_size": 6, "n_epochs": 2}
    policy_kwargs = {"net_arch": [8], "features_extractor_class": Extractor, **dict(policy_kwargs)}
    model = kind(policy, env, policy_kwargs=policy_kwargs, seed=1, device="cpu", **options)
    model.set_logger(Logger(None, []))
    return model


def assert_trains_as_stock(name, *args, **options):
    ours = build(getattr(envtools.sb3, name), *args, **options).learn(16)
    draw = torch.rand(1)
    theirs = build(getattr(sb3, name), *args, **options).learn(16)
    assert torch.rand(1) == draw
    expected = theirs.policy.state_dict()
    torch.testing.assert_close(ours.policy.state_dict(), expected, atol=2e-5, rtol=1e-5)
    assert "train/n_updates" in theirs.logger.name_to_value
    assert ours.logger.name_to_value == pytest.approx(theirs.logger.name_to_value, 1e-4, 1e-5)


@pytest.mark.parametrize("env", ENVS)
def test_callbacks_see_the_distribution_that_stock_has(env):
    class Watch(BaseCallback):
        def _on_step(self):
            distribution = self.model.policy.action_dist
            assert b"envtools" not in pickle.dumps(distribution)
            seen.append(distribution.entropy())
            return True

    seen = []
    for kind in (envtools.sb3.A2C, sb3.A2C):
        build(kind, env).learn(5, Watch())
    torch.testing.assert_close(seen[:5], seen[5:])


@pytest.mark.parametrize("env", ENVS)
def test_acting_skips_torchs_checks_unless_forward_is_overridden(env):
    class Mine(ActorCriticPolicy):
        def forward(self, obs):
            return super().forward(obs)

    class Watch(BaseCallback):
        def _on_step(self):
            checked.append(self.model.policy.action_dist.distribution._validate_args)
            return False

    checked = []
    for policy in ("MlpPolicy", Mine):
        build(envtools.sb3.A2C, env, policy).learn(5, Watch())
    assert checked == [False, True]


def test_training_skips_torchs_checks_unless_train_is_overridden():
    class MyPPO(envtools.sb3.PPO):
        def train(self):
            super().train()

    for kind, is_checked in ((envtools.sb3.PPO, False), (MyPPO, True)):
        distribution = build(kind, "CartPole-v1").learn(5).policy.action_dist
        assert distribution.distribution._validate_args == is_checked
        assert b"envtools" not in pickle.dumps(type(distribution))


@pytest.mark.parametrize("kind", [envtools.sb3.PPO, sb3.PPO])
def test_a_distribution_that_breaks_in_training_raises(kind):
    model = build(kind, "CartPole-v1").learn(12)
    model.policy.action_net.bias.data[0] = np.nan
    with pytest.raises(ValueError, match="found invalid values"):
        model.train()
    assert type(model.policy.action_dist).__module__.startswith("stable_baselines3")


@pytest.mark.parametrize("kind", [envtools.sb3.PPO, sb3.PPO])
@pytest.mark.parametrize(
    ("env", "name", "value"),
    [
        ("CartPole-v1", "action_net.bias", np.nan),
        ("CartPole-v1", "action_net.bias", np.inf),
        ("Pendulum-v1", "action_net.bias", np.nan),
        ("Pendulum-v1", "log_std", np.nan),
        ("Pendulum-v1", "log_std", -200),
    ],
)
def test_a_broken_distribution_raises_before_the_env_steps(kind, env, name, value):
    model = build(kind, gym.make(env))
    model.policy.get_parameter(name).data[0] = value
    with pytest.raises(ValueError, match="found invalid values"):
        model.learn(1)
    assert model.num_timesteps == 0
    assert type(model.policy.action_dist).__module__.startswith("stable_baselines3")


@pytest.mark.parametrize("kind", [envtools.sb3.PPO, sb3.PPO])
@pytest.mark.parametrize("extractor", [Extractor, FlattenExtractor])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_broken_logits_raise_even_with_torchs_checks_off(kind, extractor, value):
    torch.distributions.Distribution.set_default_validate_args(False)
    model = build(kind, "CartPole-v1", policy_kwargs={"features_extractor_class": extractor})
    model.policy.action_net.bias.data[0] = value
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        model.learn(1)
    assert model.num_timesteps == 0


@pytest.mark.parametrize("name", ["sample", "log_prob"])
def test_a_patch_of_torchs_categorical_counts(name, monkeypatch):
    method = getattr(torch.distributions.Categorical, name)
    monkeypatch.setattr(torch.distributions.Categorical, name, lambda *args: 1 - method(*args))
    assert_trains_as_stock("PPO", "CartPole-v1")
