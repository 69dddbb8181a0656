"""Each family of single envs gives the true steps through each entrance, and through replay."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from conformance import entrances, manual
from conformance.reference import SEED, assert_same_steps, play, recorded_steps
from conformance.round_trip import assert_round_trip
from envtools import RecordChunks, make_vec
from envtools.sb3 import DQN, SAC, VecRecordChunks

LANES = 2


class Run(NamedTuple):
    """A time limit near the length of a random episode gives both kinds of ending."""

    time_limit: int
    steps: int


RUNS = {
    "MuJoCo": Run(time_limit=20, steps=96),
    "Box2D": Run(time_limit=90, steps=320),
    "MiniGrid": Run(time_limit=20, steps=96),
    "MiniGrid for SB3": Run(time_limit=20, steps=96),
    "POPGym": Run(time_limit=5, steps=48),
    "highway-env": Run(time_limit=12, steps=32),
    "MO-Gymnasium": Run(time_limit=5, steps=48),
    "dm_control": Run(time_limit=20, steps=48),
    "dm_control for SB3": Run(time_limit=20, steps=48),
}


def maker(family):
    time_limit = RUNS[family].time_limit
    return lambda: gym.wrappers.TimeLimit(manual.make(family), time_limit)


def record_chunks(make, steps):
    return entrances.own_loop(RecordChunks(make(), entrances.LENGTH), steps)


def vector_record_chunks(make, steps, mode):
    envs = gym.vector.SyncVectorEnv([make] * LANES, autoreset_mode=mode)
    return entrances.vector_record_chunks(envs, steps)


def collector(make, steps):
    return entrances.collector(make(), steps)


def made_vec(make, steps, **options):
    return entrances.collector(make_vec(make, LANES, **options), steps)


def sb3_vec_env(make, steps):
    return entrances.collector(DummyVecEnv([make] * LANES), steps)


def sb3_vec_record_chunks(make, steps):
    venv = VecRecordChunks(DummyVecEnv([make] * LANES), entrances.LENGTH)
    actions = gym.vector.utils.batch_space(venv.action_space, LANES)
    actions.seed(SEED)
    venv.seed(SEED)
    venv.reset()
    for _ in range(steps):
        venv.step(actions.sample())
    venv.close()
    return venv.pop_chunks()


def sb3_ppo(make, steps):
    return entrances.ppo(make(), steps)


def sb3_ppo_on_make_vec(make, steps):
    return entrances.ppo(make_vec(make, LANES), steps)


ENTRANCES = {
    "RecordChunks": record_chunks,
    "VectorRecordChunks, next-step": partial(vector_record_chunks, mode="NextStep"),
    "VectorRecordChunks, same-step": partial(vector_record_chunks, mode="SameStep"),
    "Collector": collector,
    "make_vec": made_vec,
    "make_vec, disabled": partial(made_vec, autoreset_mode="Disabled"),
    "make_vec, workers": partial(made_vec, workers=2),
}
SB3_ENTRANCES = {
    "Collector on a VecEnv": sb3_vec_env,
    "VecRecordChunks": sb3_vec_record_chunks,
    "PPO": sb3_ppo,
    "PPO on make_vec": sb3_ppo_on_make_vec,
}


def cases():
    for family in manual.SINGLE_ENVS:
        ways = {}
        if not family.endswith(" for SB3"):
            ways |= ENTRANCES
        if f"{family} for SB3" not in manual.SINGLE_ENVS:
            ways |= SB3_ENTRANCES
        for name, entrance in ways.items():
            yield pytest.param(family, entrance, id=f"{family}: {name}")


@pytest.mark.parametrize(("family", "entrance"), list(cases()))
def test_steps_are_the_envs_own(family, entrance, tmp_path):
    make = maker(family)
    chunks = entrance(make, RUNS[family].steps)
    recorded = recorded_steps(chunks)

    played = []
    for lane, steps in enumerate(recorded):
        env = make()
        played.append(play(env, [step.action for step in steps], SEED + lane))

    assert_same_steps(recorded, played, env.observation_space)
    assert_round_trip(chunks, played, env.observation_space, tmp_path)


@pytest.mark.parametrize(
    ("family", "algorithm"),
    [("MuJoCo", SAC), ("Box2D", DQN), ("MiniGrid for SB3", DQN), ("dm_control for SB3", SAC)],
)
def test_off_policy_models_store_the_envs_own_episodes(family, algorithm):
    make = maker(family)
    steps = RUNS[family].steps
    env = RecordChunks(make(), entrances.LENGTH)  # to learn the actions that the env was given
    model = algorithm("MlpPolicy", env, buffer_size=steps, learning_starts=steps - 8, seed=SEED)
    model.learn(steps)
    env.close()

    [recorded] = recorded_steps(env.pop_chunks())
    played = play(make(), [step.action for step in recorded], SEED)
    starts = [time for time, step in enumerate(played) if step.reset]
    episodes = {played[a].obs.tobytes(): played[a:b] for a, b in pairwise([*starts, steps])}

    for episode in model.replay_buffer.replay.sample_episodes(20):
        expected = episodes[episode.obs[0, 0].tobytes()]
        np.testing.assert_array_equal(episode.next_obs[:, 0], [step.next_obs for step in expected])
        assert episode.reward[:, 0].tolist() == [np.float32(step.reward) for step in expected]
        assert episode.terminated[-1, 0] == expected[-1].terminated
