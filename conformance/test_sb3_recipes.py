"""The manual's SB3 recipes for EnvPool and SuperSuit, and off-policy training on a real pool."""

import re
from pathlib import Path

import envpool
import numpy as np
import pytest

from envtools.sb3 import DQN, SAC

PAGE = Path(__file__).parent.parent / "docs" / "sb3.md"


def run_recipe(package):
    blocks = re.findall(r"^```text\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    [recipe] = [block for block in blocks if f"import {package}\n" in block]
    names = {}
    exec(recipe, names)
    return names["model"]


def test_the_envpool_recipe_trains_on_real_steps_alone():
    model = run_recipe("envpool")
    assert model.ep_info_buffer
    assert all(episode["r"] == episode["l"] for episode in model.ep_info_buffer)
    assert (model.replay_buffer.sample(1000).rewards == 1).all()  # filler would pay 0


def test_the_supersuit_recipe_keeps_time_limits():
    chunk = run_recipe("supersuit").last_chunk
    assert chunk.shape == (32, 6)
    assert chunk.truncated[19].all() and not chunk.terminated.any()


@pytest.mark.parametrize(("kind", "name"), [(DQN, "MountainCar-v0"), (SAC, "Pendulum-v1")])
def test_off_policy_steps_on_envpool_never_cross_a_reset(kind, name):
    pool = envpool.make_gymnasium(name, num_envs=3, seed=0, max_episode_steps=4)
    model = kind("MlpPolicy", pool, learning_starts=54, batch_size=8, buffer_size=100).learn(60)
    assert [episode["l"] for episode in model.ep_info_buffer] == [4] * 15
    batch = model.replay_buffer.sample(1000)
    assert not batch.dones.any() and (batch.rewards < 0).all()
    # Each env's position moves by its new speed, which a first observation would not fit.
    obs = batch.observations.numpy()
    next_obs = batch.next_observations.numpy()
    if kind is DQN:
        np.testing.assert_allclose(next_obs[:, 0], obs[:, 0] + next_obs[:, 1], atol=1e-5)
    else:
        angle = np.arctan2(obs[:, 1], obs[:, 0]) + 0.05 * next_obs[:, 2]
        np.testing.assert_allclose(next_obs[:, 0], np.cos(angle), atol=1e-5)
