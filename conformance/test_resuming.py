"""Copies, checkpoints and true scores, with simulators that do not pickle their state."""

import copy
import pickle

import envpool
import gymnasium as gym
import numpy as np
import pytest

from envtools import Collector, RecordChunks, evaluate, make_vec


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("copied", [pickled, copy.deepcopy])
@pytest.mark.parametrize("env_id", ["Hopper-v5", "LunarLander-v3", "ale_py:ALE/Pong-v5"])
def test_a_copied_collector_begins_a_new_episode(env_id, copied):
    with Collector(env_id, length=8, seed=0) as collector:
        collector.collect()
        with copied(collector) as twin:
            assert twin.collect().reset[0, 0]
        assert not collector.collect().reset[0, 0]


def test_each_step_that_a_pickled_hopper_records_is_one_that_mujoco_takes():
    env = RecordChunks(gym.make("Hopper-v5"), 16)
    env.reset(seed=0)
    action = np.float32([0.5, -0.5, 0.5])
    for _ in range(5):
        env.step(action)
    env = pickled(env)
    with pytest.raises(gym.error.ResetNeeded, match="lost its state"):
        env.step(action)
    env.reset(seed=1)
    env.step(action)
    env.close()
    steps = env.pop_chunks()[0].flatten()
    assert len(steps["obs"]) == 6
    hopper = gym.make("Hopper-v5").unwrapped
    for obs, next_obs in zip(steps["obs"], steps["next_obs"], strict=True):
        hopper.set_state(np.r_[0, obs[:5]], obs[5:])
        np.testing.assert_allclose(hopper.step(action)[0], next_obs, atol=1e-4)


def cleanrl_hopper():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("Hopper-v5"))
    env = gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))
    return gym.wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_scores_are_the_true_ones_under_cleanrls_wrappers(mode):
    def envs(make):
        return make_vec(make, 2, autoreset_mode=mode)

    def collected(make, **options):
        with Collector(envs(make), length=100, seed=0, **options) as collector:
            collector.collect()
            return np.array(collector.pop_episodes())

    true = collected("Hopper-v5")
    np.testing.assert_allclose(collected(cleanrl_hopper), true)
    assert not np.allclose(collected(cleanrl_hopper, scores="reward"), true, rtol=0.1)
    np.testing.assert_allclose(
        evaluate(envs(cleanrl_hopper), None, episodes=5, seed=0),
        evaluate(envs("Hopper-v5"), None, episodes=5, seed=0),
    )


def test_envpools_atari_scores_are_whole_games_unclipped():
    def fire(obs):
        return np.ones(len(obs), int)

    flags = {"episodic_life": True, "reward_clip": True}
    pool = envpool.make_gymnasium("SpaceInvaders-v5", num_envs=2, seed=0, **flags)
    assert [episode.score for episode in evaluate(pool, fire, episodes=2)] == [285, 285]
    Collector(pool, fire, length=300).collect()  # a reset will leave these games running
    assert [episode.score for episode in evaluate(pool, fire, episodes=2)] == [285, 285]


def test_a_pool_that_is_seeded_as_the_manual_says_does_not_replay_its_start():
    def first_obs(steps):
        seed = int(np.random.default_rng([0, steps]).integers(2**30))
        pool = envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=seed)
        with Collector(pool, length=1, seed=0) as collector:
            return collector.collect().obs

    assert (first_obs(200) == first_obs(200)).all()
    assert not np.isin(first_obs(200), first_obs(0)).any()
