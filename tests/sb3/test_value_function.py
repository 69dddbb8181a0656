"""`value_function` reads the critic of each kind of model."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from envtools import sb3


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "DQN", "QRDQN", "TD3", "TQC", "CrossQ"])
def test_each_observation_gets_its_own_value(name):
    env_id = "CartPole-v1" if "DQN" in name else "Pendulum-v1"
    model = getattr(sb3, name)("MlpLstmPolicy" if "Rec" in name else "MlpPolicy", env_id, seed=0)
    obs = np.random.default_rng(0).random((5, *model.observation_space.shape))
    values = sb3.value_function(model)
    assert len(set(values(obs))) == 5
    np.testing.assert_allclose(values(obs), [values(row[None])[0] for row in obs], atol=1e-5)


def test_raw_observations_are_normalised_as_in_training():
    envs = VecNormalize(DummyVecEnv([lambda: gym.make("CartPole-v1")]))
    envs.obs_rms.mean += 1
    model = sb3.PPO("MlpPolicy", envs)
    expected = model.policy.predict_values(torch.full((1, 4), 2.0, device=model.device)).item()
    assert sb3.value_function(model)(np.full((1, 4), 3.0)) == pytest.approx([expected], abs=1e-5)
