"""A hand-written `VecEnv` that gives no infos unless an episode ends."""

import pytest
import stable_baselines3 as stock
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper

from envtools import sb3


class Terse(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        return obs, rewards, dones, infos if dones.any() else []


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("A2C", {}),
        ("DQN", {"replay_buffer_kwargs": {"handle_timeout_termination": False}}),
    ],
)
def test_training_gives_stocks_weights(name, options):
    def trained(library):
        venv = Terse(make_vec_env("CartPole-v1", 2))
        model = getattr(library, name)("MlpPolicy", venv, seed=0, device="cpu", **options)
        return model.learn(140).policy.state_dict()

    torch.testing.assert_close(trained(sb3), trained(stock), atol=1e-5, rtol=0)
