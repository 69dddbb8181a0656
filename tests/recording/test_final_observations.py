"""What a vector env loses or garbles at an episode's end is mended, or refused."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from envtools import Collector, evaluate, make_vec
from tests.recording import helpers as h


class Count(gym.Env):
    """Observes 0, 1, 2 and then `last`, in a dict. Its info has a `cost`."""

    observation_space = spaces.Dict(x=spaces.Box(-9, 9, (1,)))
    action_space = spaces.Discrete(2)

    def __init__(self, last=3.0, terminates=False, reuses=False, cost=0):
        self.last, self.terminates, self.reuses, self.cost = last, terminates, reuses, cost
        self.x = np.zeros(1, np.float32)
        self.resets = 0

    def observe(self, value):
        self.x[:] = value
        return {"x": self.x if self.reuses else self.x.copy()}

    def reset(self, **_):
        self.t = 0
        self.resets += 1
        return self.observe(0), {}

    def step(self, action):
        self.t += 1
        ends = self.t == 3
        flags = ends and self.terminates, ends and not self.terminates
        return self.observe(self.last if ends else self.t), 1.0, *flags, {"cost": self.cost}


def successors(envs, length=3):
    with Collector(envs, length=length) as collector:
        chunk = collector.collect()
    return chunk.next_obs["x"][chunk.valid[:, -1], -1, 0].tolist()


@h.each_mode
@pytest.mark.parametrize("last", [np.nan, np.inf])
@pytest.mark.parametrize("vector", [SyncVectorEnv, partial(make_vec, num_envs=2)])
def test_a_terminal_observation_that_is_not_finite_is_blank(vector, last, mode):
    envs = vector([partial(Count, 3, True), partial(Count, last, True)], autoreset_mode=mode)
    assert successors(envs) == [1, 2, 0]


def test_a_reused_array_keeps_its_final_value_in_a_dummy_vec_env():
    assert successors(DummyVecEnv([partial(Count, reuses=True)])) == [1, 2, 3]


def test_async_refuses_a_reused_array_but_not_an_episode_that_ends_at_its_start():
    with pytest.raises(ValueError, match="reuses its observation array"):
        successors(AsyncVectorEnv([partial(Count, reuses=True)], autoreset_mode=h.SAME))
    assert successors(AsyncVectorEnv([partial(Count, 0)], autoreset_mode=h.SAME)) == [1, 2, 0]


@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_an_info_is_not_rounded_to_the_first_lanes_type(vector):
    envs = vector([Count, partial(Count, cost=0.7)], autoreset_mode=h.SAME)
    with Collector(envs, length=3, info_keys=["cost"]) as collector:
        assert collector.collect().extras["cost"].tolist() == [[0, 0.7]] * 3


def test_an_autoreset_that_the_users_own_loop_left_pending_is_no_step():
    envs = AsyncVectorEnv([Count], shared_memory=False)
    envs.reset()
    for _ in range(3):
        envs.step(np.zeros(1, int))
    assert [episode.length for episode in evaluate(envs, None, episodes=2)] == [3, 3]
    envs.close()


def test_a_fresh_env_is_not_searched_for_pending_autoresets():
    with Collector(AsyncVectorEnv([Count], shared_memory=False), length=1) as collector:
        collector.collect()
        assert collector.env.get_attr("resets") == (1,)
