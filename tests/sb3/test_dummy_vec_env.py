"""A `DummyVecEnv` that converts still steps as SB3's does."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from envtools.sb3._steps import convert_inside


class ReusedInfo(gym.Wrapper):
    """Returns one info on every step. On odd steps it holds a list, which keeps changing."""

    def __init__(self, env):
        super().__init__(env)
        self.info = {}
        self.history = []

    def step(self, action):
        *result, _ = self.env.step(action)
        self.history.append(int(action))
        self.info.clear()
        self.info["count"] = len(self.history)
        if len(self.history) % 2:
            self.info["history"] = self.history
        return *result, self.info


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_steps_and_buffers_are_stocks_and_outlast_later_steps(env_id):
    def run(*, converts):
        venv = DummyVecEnv([lambda: ReusedInfo(gym.make(env_id, max_episode_steps=4))] * 3)
        if converts:
            convert_inside(venv)
        venv.seed(0)
        venv.reset()
        actions = np.random.default_rng(0).integers(2, size=(20, 3))
        steps = [venv.step(row) for row in actions]
        return steps, venv.buf_obs, venv.buf_rews, venv.buf_dones, venv.buf_infos, venv.reset_infos

    np.testing.assert_equal(run(converts=True), run(converts=False))
