"""A script gets from the off-policy models what it gets from stock SB3's."""

import copy
import functools
import pickle
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

import envtools.sb3
from envtools import Chunk
from envtools.sb3 import DQN, SAC
from tests.sb3.off_helpers import build, run_of, scripted, weights, windows

ARRAYS = ["observations", "next_observations", "actions", "rewards", "dones", "timeouts"]
SAVING = {"optimize_memory_usage": True}
SAVING["replay_buffer_kwargs"] = {"handle_timeout_termination": False}
KINDS = {"plain": {}, "dict": {}, "n-step": {"n_steps": 3}, "memory-saving": SAVING}


def varied(count, **options):
    """Envs that differ in their rewards and episodes, so that a mix-up of columns shows."""
    options |= {"endings": ["truncated", "terminated"]}
    return DummyVecEnv(
        [
            lambda i=i: scripted(3 + i % 3, rewards=lambda e, s: s - e / 2 + i, **options)
            for i in range(count)
        ]
    )


def tiny(algorithm, kind, envs, **options):
    """Room for 7 rows, from a `buffer_size` that the number of envs does not divide."""
    options |= copy.deepcopy(KINDS[kind])
    return build(
        varied(envs, as_dict=kind == "dict"), algorithm, buffer_size=8 * envs - 1, **options
    )


def assert_same_attributes(ours, stock, names=ARRAYS):
    for name in ("pos", "full", "buffer_size", "n_envs"):
        assert getattr(ours, name) == getattr(stock, name), name
    assert ours.size() == stock.size()
    for name in names:
        got, expected = getattr(ours, name), getattr(stock, name)
        assert isinstance(got, type(expected))
        for key in expected if isinstance(expected, dict) else [...]:
            np.testing.assert_array_equal(got[key], expected[key], name, strict=True)


def assert_same_draws(ours, stock, saving=False):
    results = []
    for buffer in (ours, stock):
        np.random.seed(1)
        batch = buffer.sample(40)
        if saving:  # stock has lost the final observations
            batch = batch._replace(next_observations=batch.next_observations * (1 - batch.dones))
        results.append((batch[:5], np.random.random()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("envs", [1, 3, 17])
@pytest.mark.parametrize("kind", KINDS)
def test_attributes_and_draws_are_stocks_before_and_after_wrapping(kind, envs):
    saving = kind == "memory-saving"
    names = ARRAYS[2:] if saving else ARRAYS
    assert_same_attributes(*(tiny(x, kind, envs).replay_buffer for x in (DQN, sb3.DQN)), names)
    for rows in (2, 7, 17):
        ours, stock = (tiny(x, kind, envs).learn(rows * envs).replay_buffer for x in (DQN, sb3.DQN))
        assert_same_attributes(ours, stock, names)
        assert_same_draws(ours, stock, saving)
        assert_same_attributes(pickle.loads(pickle.dumps(ours)), stock, names)
        if saving:
            going_on = stock.dones[stock.pos - 1] == 0
            got, expected = (x.observations[x.pos, going_on] for x in (ours, stock))
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("rows", [2, 9])
def test_a_reset_in_mid_episode_is_not_shown_as_done(rows):
    ours, stock = (tiny(x, "plain", 3).learn(3 * rows).learn(6) for x in (DQN, sb3.DQN))
    assert_same_attributes(ours.replay_buffer, stock.replay_buffer)
    assert_same_attributes(copy.deepcopy(ours.replay_buffer), stock.replay_buffer)


@pytest.mark.parametrize("rows", [4, 7, 10])
@pytest.mark.parametrize("saver", [DQN, sb3.DQN])
@pytest.mark.parametrize("kind", ["plain", "dict", "memory-saving"])
def test_a_loaded_buffer_goes_on_as_stocks_does(kind, saver, rows, tmp_path):
    def resumed(writer, reader):
        tiny(writer, kind, 2).learn(2 * rows).save_replay_buffer(tmp_path / "replay")
        model = tiny(reader, kind, 2)
        del model.replay_buffer
        model.load_replay_buffer(tmp_path / "replay")
        return model

    ours, stock = resumed(saver, DQN), resumed(sb3.DQN, sb3.DQN)
    assert isinstance(ours.replay_buffer, envtools.sb3.NStepReplayBuffer)
    assert_same_draws(ours.replay_buffer, stock.replay_buffer, kind == "memory-saving")
    if kind != "memory-saving":
        for model in (ours, stock):
            model.set_random_seed(2)
            model.learn(4)
        assert_same_attributes(ours.replay_buffer, stock.replay_buffer)
        assert_same_draws(ours.replay_buffer, stock.replay_buffer)


def test_a_buffer_leaves_the_global_generator_alone_until_it_draws_from_it():
    np.random.seed(3)
    expected = np.random.random()
    np.random.seed(3)
    build(scripted(), seed=None).replay_buffer.reset()
    build(scripted(), seed=None, replay_buffer_kwargs={"seed": 1}).learn(3).replay_buffer.sample(2)
    assert np.random.random() == expected


def test_a_saved_model_keeps_optimize_memory_usage_and_stock_loads_it(tmp_path):
    build(scripted(), optimize_memory_usage=True).save(tmp_path / "model")
    assert DQN.load(tmp_path / "model").replay_buffer.optimize_memory_usage
    assert not sb3.DQN.load(tmp_path / "model").optimize_memory_usage


@pytest.mark.parametrize("steps", [4, 40])
def test_after_a_prefill_every_step_is_as_likely_and_columns_are_envs(steps):
    model = build(varied(3), buffer_size=21)
    obs = np.array([[9, step] for step in range(steps + 1)], np.float32)
    model.prefill(Chunk.from_episode(obs, [0] * steps, np.full(steps, 50.0), terminated=True))
    model.prefill(Chunk.from_episode(obs[:2] + 1, [0], [50.0], terminated=True))
    buffer = model.learn(3).replay_buffer
    assert buffer.rewards[buffer.pos - 1].tolist() == [0, 1, 2]
    assert (buffer.rewards == 50).sum() == len(buffer.replay) - 3
    _, counts = np.unique(buffer._draw_steps(20_000), return_counts=True)
    np.testing.assert_allclose(counts, np.full(len(buffer.replay), counts.mean()), rtol=0.15)
    with pytest.raises(ValueError, match="read-only"):
        buffer.rewards[0] = 1


def test_edits_to_rewards_and_actions_count():
    model = build(scripted(), n_steps=2).learn(4)
    buffer = model.replay_buffer
    buffer.rewards *= 4
    buffer.rewards[3] = 8
    buffer.actions = 1
    assert [windows(model)[0, step][2] for step in range(4)] == [6, 6, 8, 8]
    assert buffer.sample(20).actions.unique().tolist() == [1]


@pytest.mark.parametrize("kind", ["plain", "dict", "memory-saving"])
def test_other_writes_raise(kind):
    buffer = tiny(DQN, kind, 2).learn(8).replay_buffer
    for name in ("observations", "next_observations", "dones", "timeouts"):
        value = getattr(buffer, name)
        with pytest.raises(ValueError, match="read-only"):
            setattr(buffer, name, value)
        array = value["x"] if isinstance(value, dict) else value
        with pytest.raises(ValueError, match=r"read-only.*replay_buffer_class=ReplayBuffer"):
            array[buffer.pos - 1] = 1
        with pytest.raises(ValueError, match="replay_buffer_class=ReplayBuffer"):
            array *= 2
        assert type(array + 1) is type(pickle.loads(pickle.dumps(array))) is np.ndarray
        assert np.isscalar(array.sum())
        array.copy()[0] = 1
    for name, value in (("pos", 0), ("full", True)):
        with pytest.raises(AttributeError, match=name):
            setattr(buffer, name, value)


def test_given_rows_can_be_read():
    batch = build(scripted()).learn(5).replay_buffer._get_samples(np.array([3, 0]))
    assert batch.observations[:, 1].tolist() == [3, 0]


def test_the_buffer_holds_the_agents_action_though_a_wrapper_writes_in_place():
    envs = gym.vector.SyncVectorEnv([scripted] * 2)
    envs = gym.wrappers.vector.VectorizeTransformAction(
        envs, gym.wrappers.TransformAction, func=lambda action: 1, action_space=None
    )
    model = build(envs, learning_starts=0, gradient_steps=0)
    model.predict = lambda *args, **kwargs: (np.zeros(2, np.int64), None)
    assert not model.learn(8).replay_buffer.actions.any()


class Doubled(buffers.ReplayBuffer):
    def add(self, obs, next_obs, action, reward, done, infos):
        super().add(obs, next_obs, action, 2 * reward, done, infos)


@pytest.mark.parametrize(
    ("kind", "n_steps", "keywords"),
    [
        (buffers.NStepReplayBuffer, 1, {"n_steps": 4, "gamma": 0.95}),
        (buffers.NStepReplayBuffer, 1, {"n_steps": 4, "gamma": 0.5}),
        (buffers.NStepReplayBuffer, 2, {"n_steps": 4, "gamma": 0.5}),
        (buffers.NStepReplayBuffer, 1, {"n_steps": 4}),
        (buffers.NStepReplayBuffer, 1, {}),
        (buffers.ReplayBuffer, 3, {}),
        (Doubled, 3, {}),
        (sb3.HerReplayBuffer, 3, {}),
    ],
)
def test_a_buffer_class_runs_as_on_stock_also_after_loading(kind, n_steps, keywords, tmp_path):
    def train(algorithm):
        env = BitFlippingEnv(3, max_steps=3) if kind is sb3.HerReplayBuffer else varied(1)
        options = {"replay_buffer_class": kind, "replay_buffer_kwargs": dict(keywords)}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = build(env, algorithm, n_steps=n_steps, learning_starts=6, **options)
            model.learn(10).save(tmp_path / "model")
            model = algorithm.load(tmp_path / "model", env).learn(10)
        return weights(model), sum("is ignored" in str(each.message) for each in caught)

    torch.testing.assert_close(train(DQN), train(sb3.DQN))


@pytest.mark.parametrize("kind", [buffers.ReplayBuffer, buffers.DictReplayBuffer])
def test_a_class_of_sb3s_that_is_named_is_used_also_after_loading(kind, tmp_path):
    env = scripted(as_dict=kind is buffers.DictReplayBuffer)
    model = build(env, replay_buffer_class=kind)
    model.save(tmp_path / "ours")
    build(env, sb3.DQN).save(tmp_path / "stock")
    named = DQN.load(tmp_path / "stock", replay_buffer_class=kind)
    for each in (model, named, DQN.load(tmp_path / "ours"), sb3.DQN.load(tmp_path / "ours")):
        assert type(each.replay_buffer) is kind
    assert type(DQN.load(tmp_path / "stock").replay_buffer) is envtools.sb3.NStepReplayBuffer


@pytest.mark.parametrize("gone", ["deleted", "None"])
def test_a_model_without_a_buffer_saves_and_loads_one(gone, tmp_path):
    model = build(scripted(box=True), SAC, n_steps=3).learn(4)
    model.save_replay_buffer(tmp_path / "replay")
    del model.replay_buffer
    if gone == "None":
        model.replay_buffer = None
    model.set_env(model.env)
    model.save(tmp_path / "model")
    model.n_steps = 2
    model.load_replay_buffer(tmp_path / "replay")
    assert windows(model) == run_of(0, 0, 4, n=2)


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 cannot unpickle NumPy 2's arrays")
@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_a_uniform_buffer_from_0_1_0_draws_what_it_would_have():
    """The file holds the buffer (3 envs, room for 20 steps, 30 added) and its next sample."""
    saved = Path(__file__).parents[1] / "saved" / "sb3_replay-format-1-uniform.pkl"
    buffer, expected = pickle.loads(saved.read_bytes())
    for same in (copy.deepcopy(buffer), buffer):
        for got, field in zip(same.sample(16), expected, strict=True):
            np.testing.assert_array_equal(got, field)
    assert buffer.observations[buffer.pos - 1, :, 1].tolist() == [9, 9, 9]
    stock = build(DummyVecEnv([scripted] * 3), sb3.DQN, **SAVING)
    stock.replay_buffer = buffer
    stock.learn(3)
    assert buffer.observations[buffer.pos - 1, :, 1].tolist() == [0, 0, 0]
    assert windows(stock)[0, 9][:2] == (0, 10)  # the window ends at the reset


@pytest.mark.parametrize("name", ["add", "sample", "_get_samples"])
def test_a_patch_of_sb3s_buffer_class_is_not_passed_over_in_silence(name, monkeypatch):
    model = build(scripted())
    method = getattr(buffers.ReplayBuffer, name)
    patch = functools.wraps(method)(lambda *args, **kwargs: method(*args, **kwargs))
    monkeypatch.setattr(buffers.ReplayBuffer, name, patch)
    with pytest.warns(UserWarning, match=f"ReplayBuffer.{name} is patched"):
        model.learn(1)
    assert type(build(scripted()).replay_buffer) is buffers.ReplayBuffer

    class Mine(buffers.ReplayBuffer):
        pass

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        build(scripted(), replay_buffer_class=Mine).learn(1)
