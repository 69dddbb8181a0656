"""Saved models and replay buffers, to and from stock SB3 and earlier versions."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from envtools.sb3 import DQN, SAC, TD3, NStepReplayBuffer
from tests.sb3.off_helpers import build, painted, rows, run_of, scripted, weights, windows

SAVED = Path(__file__).parents[1] / "saved"

PREDICT = """
import pickle, sys
sys.modules["envtools"] = None
import stable_baselines3 as sb3
with open("cases.pickle", "rb") as file:
    cases = pickle.load(file)
for name, (algorithm, obs, expected) in cases.items():
    model = getattr(sb3, algorithm).load(name)
    assert abs(model.predict(obs, deterministic=True)[0] - expected).max() < 1e-5, name
    assert model.buffer_size <= 10_000, name
    print(name)
"""


def test_saved_models_predict_in_stock_sb3_without_envtools(tmp_path):
    frames = VecFrameStack(DummyVecEnv([painted]), 4)
    shared = {"frame_stack": 4, "compress": True}
    common = {"n_steps": 3, "learning_starts": 4}
    models = {
        "dict": build(scripted(5, box=True, as_dict=True), SAC, **common),
        "frames": build(frames, buffer_size=20_000, replay_buffer_kwargs=shared, **common),
        "prioritized": build(scripted(5), prioritized=True, **common),
        "plain": build(scripted(5, box=True), TD3, **common),
    }
    cases = {}
    for name, model in models.items():
        model.learn(8).save(tmp_path / name)
        obs = model.env.reset()
        cases[name] = type(model).__name__, obs, model.predict(obs, deterministic=True)[0]
        for same in (model, type(model).load(tmp_path / name)):
            assert (same.n_steps, same.replay_buffer_class) == (3, NStepReplayBuffer)
            assert same.replay_buffer_kwargs == (shared if name == "frames" else {})
            assert same.replay_buffer.replay.capacity == (20_000 if name == "frames" else 200)
            assert getattr(same, "prioritized", False) == (name == "prioritized")
    (tmp_path / "cases.pickle").write_bytes(pickle.dumps(cases))
    command = [
        sys.executable,
        "-Werror::UserWarning",
        "-Wignore::DeprecationWarning",
        "-c",
        PREDICT,
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == list(models), done.stderr


@pytest.mark.parametrize("saver", [DQN, sb3.DQN])
def test_a_buffer_included_in_the_model_file_is_kept(saver, tmp_path):
    build(scripted(), saver, n_steps=3).learn(5).save(tmp_path / "m", include=["replay_buffer"])
    assert windows(DQN.load(tmp_path / "m")) == run_of(0, 0, 5)


def test_a_loaded_buffer_draws_what_the_saved_one_would(tmp_path):
    model = build(scripted(5), n_steps=3, prioritized=True, learning_starts=4).learn(12)
    model.save_replay_buffer(tmp_path / "replay")
    other = build(scripted(5), n_steps=3, prioritized=True, seed=1)
    other.load_replay_buffer(tmp_path / "replay")
    torch.testing.assert_close(other.replay_buffer.sample(50), model.replay_buffer.sample(50))


@pytest.mark.parametrize(("before", "after"), [(1, 17), (17, 2)])
def test_a_buffer_loads_into_other_settings(before, after, tmp_path):
    build(DummyVecEnv([scripted] * before)).learn(4 * before).save_replay_buffer(tmp_path / "r")
    venv = DummyVecEnv([scripted] * after)
    venv.reset()
    model = build(venv, n_steps=2, gamma=0.25, seed=None)
    model.load_replay_buffer(tmp_path / "r")
    assert windows(model.learn(3 * after)) == run_of(0, 0, 4, 2, 0.25) | run_of(1, 0, 3, 2, 0.25)


@pytest.mark.parametrize(("envs", "room"), [(1, 20), (1, 8), (3, 8), (17, 8)])
@pytest.mark.parametrize("kind", ["plain", "dict", "n-step", "memory-saving"])
def test_stock_files_load_and_train(kind, envs, room, tmp_path):
    saving = kind == "memory-saving"
    options = {"n_steps": 3} if kind == "n-step" else {}
    if saving:
        keywords = {"handle_timeout_termination": False}
        options = {"optimize_memory_usage": True, "replay_buffer_kwargs": keywords}

    def make():
        return scripted(4, endings=["truncated", "terminated"], as_dict=kind == "dict")

    stock = build(DummyVecEnv([make] * envs), sb3.DQN, buffer_size=room * envs, **options)
    stock.learn(10 * envs).save_replay_buffer(tmp_path / "replay")
    model = build(make(), n_steps=3, prioritized=True, learning_starts=0)
    model.load_replay_buffer(tmp_path / "replay")

    first = max(10 - room + saving, 0)
    expected = run_of(0, first, 4, terminated=saving)
    expected |= run_of(1, 0, 4, terminated=True) | run_of(2, 0, 2)
    found = windows(model)
    if saving:  # that buffer has lost the final observations, which no target uses
        found, expected = (
            {key: end[2:] if end[3] else end for key, end in each.items()}
            for each in (found, expected)
        )
    assert found == expected
    assert len(model.replay_buffer.replay) == (10 - first) * envs
    before = weights(model)
    assert not torch.equal(weights(model.learn(2)), before)


def test_a_stock_file_keeps_its_actions_and_its_resets_are_found(tmp_path):
    stock = build(scripted(box=True), sb3.SAC).learn(4).learn(4)
    stock.save_replay_buffer(tmp_path / "replay")
    model = build(scripted(box=True), SAC, n_steps=3)
    model.load_replay_buffer(tmp_path / "replay")
    assert windows(model) == run_of(0, 0, 4) | run_of(1, 0, 4)
    got, expected = (rows(each.replay_buffer.sample(300)) for each in (model, stock))
    assert [row[:3] for row in got] == [row[:3] for row in expected]


@pytest.mark.parametrize("saver", [DQN, sb3.DQN])
@pytest.mark.parametrize("space", ["observation_space", "action_space"])
def test_a_file_for_other_spaces_is_refused(saver, space, tmp_path):
    env = scripted(as_dict=space == "observation_space")
    if space == "action_space":
        env.action_space = spaces.Discrete(5)
    build(env, saver).learn(3).save_replay_buffer(tmp_path / "replay")
    model = build(scripted(), n_steps=3).learn(4)
    with pytest.raises(ValueError, match=space):
        model.load_replay_buffer(tmp_path / "replay")
    assert windows(model) == run_of(0, 0, 4)


def test_other_refused_files_leave_the_buffer_too(tmp_path):
    build(scripted(), prioritized=True).save_replay_buffer(tmp_path / "replay")
    (tmp_path / "list.pkl").write_bytes(pickle.dumps([]))
    model = build(scripted(), n_steps=3).learn(4)
    with pytest.raises(ValueError, match="priority_alpha"):
        model.load_replay_buffer(tmp_path / "replay")
    with pytest.raises(AssertionError, match="ReplayBuffer"):
        model.load_replay_buffer(tmp_path / "list.pkl")
    assert windows(model) == run_of(0, 0, 4)


class OwnBuffer(ReplayBuffer):
    pass


def test_a_buffer_of_another_class_is_used_as_on_stock(tmp_path):
    build(scripted(5), replay_buffer_class=OwnBuffer).learn(8).save_replay_buffer(tmp_path / "r")
    results = []
    for algorithm in (DQN, sb3.DQN):
        model = build(scripted(5), algorithm, learning_starts=0)
        model.load_replay_buffer(tmp_path / "r")
        results.append(weights(model.learn(4)))
        assert (type(model.replay_buffer), model.replay_buffer.pos) == (OwnBuffer, 12)
    torch.testing.assert_close(*results)
    with pytest.raises(ValueError, match="OwnBuffer, which ignores n_steps=3"):
        build(scripted(5), n_steps=3).load_replay_buffer(tmp_path / "r")
    model = build(scripted(5), prioritized=True)
    with pytest.raises(ValueError, match=r"OwnBuffer with priority_alpha=None.*has 0\.6"):
        model.load_replay_buffer(tmp_path / "r")
    assert type(model.replay_buffer) is NStepReplayBuffer


@pytest.mark.parametrize("saver", [DQN, sb3.DQN])
def test_a_file_keeps_its_way_with_time_limits_and_takes_the_models_n_steps(saver, tmp_path):
    keywords = {"handle_timeout_termination": False}
    saved = build(scripted(), saver, n_steps=3, replay_buffer_kwargs=keywords).learn(4)
    saved.save_replay_buffer(tmp_path / "replay")
    model = build(scripted())
    model.load_replay_buffer(tmp_path / "replay")
    assert windows(model) == run_of(0, 0, 4, n=1)
    assert not model.replay_buffer.handle_timeout_termination


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 cannot unpickle NumPy 2's arrays")
def test_a_buffer_of_format_2_keeps_loading():
    """The file holds a time limit after 4 steps, a reset after 2 more, and then 3 steps."""
    model = build(scripted(4), n_steps=3, learning_starts=0)
    model.load_replay_buffer(SAVED / "sb3_replay-format-2.pkl")
    assert windows(model) == run_of(0, 0, 4) | run_of(1, 0, 2) | run_of(2, 0, 3)
    buffer = model.replay_buffer
    assert (buffer.pos, buffer.timeouts.nonzero()[0].tolist()) == (9, [3])  # a reset is no timeout
    assert model.learn(2)._n_updates == 2


def test_a_later_format_is_refused():
    state = build(scripted()).replay_buffer.__getstate__()
    with pytest.raises(ValueError, match="upgrade envtools"):
        NStepReplayBuffer.__new__(NStepReplayBuffer).__setstate__(state | {"version": 3})


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 cannot unpickle NumPy 2's arrays")
def test_files_of_format_1_keep_loading():
    model = DQN.load(SAVED / "sb3_model-format-1.zip", scripted(4, as_dict=True))
    assert (model.n_steps, model.gamma, model.prioritized) == (3, 0.5, True)
    assert model.replay_buffer_kwargs == {"seed": 7}
    np.testing.assert_array_equal(weights(model), 0.125)
    model.load_replay_buffer(SAVED / "sb3_replay-format-1.pkl")
    assert windows(model) == run_of(0, 0, 4, terminated=True) | run_of(1, 0, 2)
    model.learning_starts = 0
    assert model.learn(2)._n_updates == 2
