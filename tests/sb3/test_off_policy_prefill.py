"""Recorded chunks go into a model's buffer as if the model had taken their steps."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from envtools import Chunk, Collector
from envtools.sb3 import SAC, to_vec_env
from tests.sb3.off_helpers import build, painted, rows, run_of, scripted, windows


def record(make, length, count):
    """Consecutive chunks of one env, without filler."""
    envs = gym.vector.SyncVectorEnv([make], autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    with Collector(envs, length=length, total_steps=length * count) as collector:
        return list(collector)


def episode(actions, **ending):
    obs = np.array([[9, step] for step in range(len(actions) + 1)], np.float32)
    return Chunk.from_episode(obs, actions, np.ones(len(actions)), **ending)


def test_box_actions_are_clipped_and_scaled():
    model = build(scripted(box=True), SAC)
    chunk = episode(np.array([[-3.0], [2.5], [10], [40]]), terminated=True)
    model.prefill(chunk)
    assert [row[2] for row in rows(model.replay_buffer.sample(200))] == [-1, -0.5, 1, 1]
    assert chunk.action[:, 0, 0].tolist() == [-3, 2.5, 10, 40]


@pytest.mark.parametrize("as_dict", [False, True])
def test_windows_join_chunks_but_not_the_models_own_steps(as_dict):
    chunks = record(lambda: scripted(as_dict=as_dict), 2, 3)
    env = scripted(as_dict=as_dict)
    env.reset()
    model = build(env, n_steps=3, seed=None, learning_starts=0)
    model.prefill(chunks[:2])
    model.learn(4)
    model.prefill(chunks[2])
    assert windows(model) == run_of(0, 0, 6) | run_of(1, 0, 4)
    assert model._n_updates == 4


def test_filler_rows_are_left_out():
    model = build(scripted(), n_steps=3)
    with Collector(gym.vector.SyncVectorEnv([lambda: scripted(3)]), length=6) as collector:
        model.prefill(next(iter(collector)))
    found = windows(model)
    assert found.items() >= run_of(0, 0, 3, terminated=True).items()
    assert (0, 3) not in found


@pytest.mark.parametrize("as_dict", [False, True])
def test_images_are_transposed_as_in_the_models_own_steps(as_dict):
    def make():
        env = painted(3, 4, (37, 36), endings="truncated")
        env.action_space = spaces.Discrete(1)
        space = spaces.Dict(image=env.observation_space)
        wrapped = gym.wrappers.TransformObservation(env, lambda x: {"image": x}, space)
        return wrapped if as_dict else env

    prefilled, played = build(make(), n_steps=3), build(make(), n_steps=3).learn(10)
    prefilled.prefill(record(make, 5, 2))
    assert rows(prefilled.replay_buffer.sample(100)) == rows(played.replay_buffer.sample(100))


def test_discrete_actions_count_from_zero():
    env = scripted()
    env.action_space = spaces.Discrete(2, start=5)
    with pytest.warns(UserWarning, match="counts from 0"):
        model = build(to_vec_env(gym.vector.SyncVectorEnv([lambda: env])))
    model.prefill(episode([6, 5], terminated=True))
    assert [row[2] for row in rows(model.replay_buffer.sample(100))] == [1, 0]


@pytest.mark.parametrize("handle", [True, False])
def test_time_limits_are_handled_as_the_model_handles_them(handle):
    options = {"handle_timeout_termination": handle}
    model = build(scripted(), n_steps=3, replay_buffer_kwargs=options)
    model.prefill(episode([0, 1], terminated=False))
    assert windows(model) == run_of(9, 0, 2, terminated=not handle)


def test_chunks_of_another_env_are_refused():
    model = build(scripted(box=True), SAC)
    with pytest.raises(ValueError, match="action"):
        model.prefill(episode(np.zeros((2, 3)), terminated=True))
    with pytest.raises(ValueError, match="obs"):
        model.prefill(record(lambda: painted(box=True), 2, 1))
    assert model.replay_buffer.size() == 0
