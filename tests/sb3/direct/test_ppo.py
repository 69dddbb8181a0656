"""The learner of PPO, A2C and MaskablePPO, against stock, for each distribution and extractor."""

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import envtools.sb3

BOX = spaces.Box(-1, 1, (2,))


class Noise(gym.Env):
    observation_space = spaces.Box(-1, 1, (3,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 3).astype(np.float32), {}

    def step(self, action):
        ending = self.np_random.integers(8)
        return self.reset()[0], float(np.sum(action)), ending == 0, ending == 1, {}

    def action_masks(self):
        return self.np_random.random(6) < 0.6  # at times a part has nothing allowed


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layers = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.1))

    def forward(self, obs):
        return self.layers(obs)


class Watcher(BaseCallback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def _on_step(self):
        distribution = self.model.policy.action_dist
        self.seen.append([self.locals[name] for name in ("actions", "values", "log_probs")])
        self.seen.append(distribution.log_prob(torch.as_tensor(self.locals["actions"])))
        return True


SDE = {"use_sde": True, "sde_sample_freq": 3}
OWN = {"features_extractor_class": Extractor}


@pytest.mark.parametrize(
    ("name", "space", "options", "policy"),
    [
        ("PPO", spaces.Discrete(3), {"clip_range_vf": 0.01, "clip_range": 0.01}, OWN),
        ("PPO", spaces.MultiDiscrete([2, 3]), {"target_kl": 1e-4}, {}),
        ("PPO", spaces.MultiBinary(3), {}, {"net_arch": []}),
        ("PPO", BOX, {}, {**OWN, "share_features_extractor": False}),
        ("PPO", BOX, SDE, {"use_expln": True, "log_std_init": 1e-3}),
        ("A2C", BOX, SDE, {"squash_output": True, "full_std": False, "log_std_init": -2}),
        ("A2C", spaces.Discrete(3), {"normalize_advantage": True}, {}),
        ("MaskablePPO", spaces.Discrete(6), {}, {}),
        ("MaskablePPO", spaces.MultiDiscrete([2, 4]), {}, {}),
        ("MaskablePPO", spaces.MultiBinary(3), {}, {}),
        ("PPO", spaces.Discrete(300), {}, {}),
    ],
)
def test_a_seeded_run_equals_stock(name, space, options, policy):
    options = {"n_steps": 8, "ent_coef": 0.1, "seed": 0, "device": "cpu", **options}
    if name != "A2C":
        options.update(batch_size=8, n_epochs=3, learning_rate=3e-3)
    results = []
    for library in (sb3 if hasattr(sb3, name) else sb3_contrib, envtools.sb3):
        env = make_vec_env(lambda: Noise(space), 2)
        policy_kwargs = {"net_arch": [8], **policy}
        model = getattr(library, name)("MlpPolicy", env, policy_kwargs=policy_kwargs, **options)
        model.learn(32, watcher := Watcher())
        logged = {key: float(value) for key, value in model.logger.name_to_value.items()}
        obs = env.reset()
        actions = [model.predict(obs, deterministic=flag)[0] for flag in (False, True)]
        results.append([watcher.seen, model.policy.state_dict(), logged, actions, torch.rand(1)])
    assert model.update_path().direct
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.MultiBinary(3), BOX])
def test_a_nan_stops_training(space):
    env = gym.wrappers.TransformReward(Noise(space), lambda reward: np.nan)
    model = envtools.sb3.PPO("MlpPolicy", env, n_steps=8, batch_size=4, device="cpu")
    with pytest.raises(ValueError, match="invalid values"):
        model.learn(8)


def test_a_buffer_of_the_users_gets_each_step_and_gives_each_minibatch():
    class Doubling(RolloutBuffer):
        def add(self, obs, action, reward, *rest):
            super().add(obs, action, 2 * reward, *rest)

        def get(self, batch_size=None):
            return (each._replace(returns=each.returns + 1) for each in super().get(batch_size))

    weights = []
    for kind in (sb3.A2C, envtools.sb3.A2C):
        model = kind("MlpPolicy", Noise(BOX), rollout_buffer_class=Doubling, seed=0, device="cpu")
        weights.append(model.learn(15).policy.state_dict())
    assert model.update_path().direct
    torch.testing.assert_close(*weights, rtol=1e-3, atol=2e-5)
