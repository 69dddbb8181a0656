"""`from_vec_env`: a `VecEnv` under Gymnasium code."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from envtools import Collector, make_vec
from envtools.sb3 import PPO, from_vec_env, to_vec_env
from tests.sb3.on_helpers import MIXED, Noise, scripts, tiny

ZEROS = np.zeros(2, np.int64)


@pytest.mark.parametrize(
    ("factories", "info_keys"),
    [
        (scripts(2, [3, 1], endings=["truncated", "terminated"]), ["step"]),
        ([partial(Noise, MIXED)] * 2, []),
    ],
)
@pytest.mark.parametrize("build", [DummyVecEnv, lambda fns: to_vec_env(make_vec(fns, 2))])
def test_a_collector_gets_the_chunks_of_make_vec(build, factories, info_keys):
    got, expected = (
        Collector(envs, length=20, seed=4, info_keys=info_keys).collect()
        for envs in (from_vec_env(build(factories)), make_vec(factories, 2))
    )
    assert expected.terminated.any() and expected.truncated.any()
    for name in ("obs", "next_obs", "action", "reward", "terminated", "reset", "valid", "extras"):
        np.testing.assert_equal(getattr(got, name), getattr(expected, name), name)
    # A VecEnv cannot say that an episode was both terminated and truncated.
    np.testing.assert_array_equal(got.truncated, expected.truncated & ~expected.terminated)


def test_returned_observations_are_never_overwritten():
    envs = from_vec_env(VecFrameStack(DummyVecEnv(scripts(9, 9)), 2))
    envs.reset()
    obs = envs.step(ZEROS)[0]
    envs.reset()
    assert obs[0].tolist() == [0, 0, 0, 1]


def test_normalised_integers_are_declared_as_floats():
    env = partial(Noise, spaces.Box(0, 9, (2,), np.int64))
    envs = from_vec_env(VecNormalize(DummyVecEnv([env] * 2)))
    assert envs.reset(seed=0)[0] in envs.observation_space


def test_options_and_attributes_reach_the_envs():
    envs = from_vec_env(DummyVecEnv([Noise] * 2))
    envs.reset(seed=5, options={"level": 1})
    envs.set_attr("steps", [3, 4])
    assert envs.get_attr("options") == ({"level": 1},) * 2
    assert envs.get_attr("np_random_seed") == (5, 6)
    assert envs.call("get_wrapper_attr", "steps") == (3, 4)


def test_refusals():
    with pytest.raises(TypeError, match="VecEnv"):
        from_vec_env(make_vec(Noise, 2))
    with pytest.raises(ValueError, match="filler"):
        from_vec_env(tiny(PPO, gym.make_vec("CartPole-v1", 2)).get_env())
    envs = from_vec_env(DummyVecEnv([Noise] * 2))
    envs.reset()
    with pytest.raises(ValueError, match="reset_mask"):
        envs.reset(options={"reset_mask": np.array([True, False])})
