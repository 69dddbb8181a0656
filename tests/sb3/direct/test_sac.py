"""SAC, TQC, TD3 and DDPG on the direct path, against SB3's own `train` and `predict`."""

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import envtools.sb3


class Noisy(BaseFeaturesExtractor):
    """Its statistics and its random draws show each call, and their order."""

    def __init__(self, space):
        super().__init__(space, 6)
        self.net = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 6), nn.Dropout(0.2), nn.Tanh())

    def forward(self, obs):
        return self.net(obs)


def two_actions():
    space = gym.spaces.Box(-1, 1, (2,))
    return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda a: a[:1] - a[1:], space)


OWN = {"features_extractor_class": Noisy}
SHARED = {**OWN, "share_features_extractor": True}
HER = {"replay_buffer_class": sb3.HerReplayBuffer}
CASES = [
    ("SAC", {"target_update_interval": 2, "n_steps": 3}, {"n_critics": 3, **OWN}),
    ("SAC", {"ent_coef": 0.3}, SHARED),
    ("SAC", {"use_sde": True}, {"clip_mean": 0.1, "log_std_init": -1}),
    ("SAC", {"use_sde": True}, {"use_expln": True, "log_std_init": 0, "net_arch": [2]}),
    ("TQC", {"use_sde": True, "top_quantiles_to_drop_per_net": 1}, {"n_quantiles": 5, **SHARED}),
    ("TQC", {"ent_coef": "auto_0.5", **HER}, {"n_critics": 1}),
    ("TD3", {"policy_delay": 3, "target_noise_clip": 0.1}, OWN),
    ("TD3", {"n_steps": 2}, SHARED),
    ("DDPG", HER, {}),
]


def build(library, name, options, policy_options):
    is_her = "replay_buffer_class" in options
    return getattr(library, name)(
        "MultiInputPolicy" if is_her else "MlpPolicy",
        BitFlippingEnv(3, continuous=True) if is_her else two_actions(),
        **options,
        policy_kwargs={"net_arch": [8, 8], **policy_options},
        learning_rate=lambda remaining: 0.003 * (1 + remaining),
        buffer_size=100,
        learning_starts=20,
        batch_size=16,
        gradient_steps=3,
        tau=0.2,
        seed=0,
        device="cpu",
    )


def outcome(model):
    """All that a run leaves. Adam's steps hide a gradient's scale, and its moments show it."""
    model.learn(24)
    saved = model.get_parameters()
    result = {"policy": saved.pop("policy"), **{name: saved[name]["state"] for name in saved}}
    logged = model.logger.name_to_value
    result["logged"] = {name: float(logged[name]) for name in logged if name.startswith("train/")}
    result["actions"] = [model.predict(model._last_obs, deterministic=d)[0] for d in (True, False)]
    if hasattr(model.actor, "action_dist"):
        result["std"] = model.actor.action_dist.distribution.stddev
    result["draws"] = [torch.rand(1), np.random.rand()]
    return result


@pytest.mark.parametrize(("name", "options", "policy_options"), CASES)
def test_a_run_equals_stock(name, options, policy_options):
    expected = outcome(build(sb3_contrib if name == "TQC" else sb3, name, options, policy_options))
    model = build(envtools.sb3, name, options, policy_options)
    found = outcome(model)
    assert model.update_path().direct
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["SAC", "TQC", "TD3"])
def test_nan_raises_before_it_reaches_the_networks(name):
    model = build(envtools.sb3, name, {}, {}).learn(21)
    with torch.no_grad():
        model.critic_target.qf1[0].bias[0] = torch.nan
    with pytest.raises(ValueError, match="loss is NaN"):
        model.train(1, 16)
    assert all(p.isfinite().all() for p in [*model.actor.parameters(), *model.critic.parameters()])


@pytest.mark.parametrize("use_sde", [False, True])
def test_a_saturated_actor_learns_as_stock(use_sde):
    outcomes = []
    for library in (sb3, envtools.sb3):
        model = build(library, "SAC", {"use_sde": use_sde}, {"clip_mean": 0, "log_std_init": 0})
        with torch.no_grad():
            model.actor.mu.bias[0] = 100  # its tanh is exactly 1
            if not use_sde:
                model.actor.log_std.bias[0] = 5  # above the cap
        outcomes.append(outcome(model))
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-5)
