"""What the models store, and where their n-step windows end."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from envtools.sb3 import DQN, SAC, TD3, NStepReplayBuffer
from tests.sb3.off_helpers import StopAt, build, run_of, scripted, windows


@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3])
def test_three_rewards_of_one_sum_with_the_models_gamma(algorithm):
    model = build(scripted(box=algorithm is not DQN), algorithm, n_steps=3).learn(20)
    batch = model.replay_buffer.sample(64)
    whole = batch.observations[:, 1] <= 17
    assert batch.discounts.shape == batch.rewards.shape == batch.dones.shape == (64, 1)
    assert set(batch.rewards[whole, 0].tolist()) == {1.75}
    assert set(batch.discounts[whole, 0].tolist()) == {0.125}


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_only_a_termination_is_done(mode):
    make = [lambda: scripted(4, endings=["truncated", "terminated"])] * 2
    model = build(gym.vector.SyncVectorEnv(make, autoreset_mode=mode), n_steps=3).learn(20)
    expected = run_of(0, 0, 4) | run_of(1, 0, 4, terminated=True) | run_of(2, 0, 2)
    assert windows(model) == expected


@pytest.mark.parametrize("as_dict", [False, True])
def test_final_observations_are_normalised(as_dict):
    venv = DummyVecEnv([lambda: scripted(14, endings="truncated", as_dict=as_dict)])
    keys = ["x"] if as_dict else None
    venv = VecNormalize(venv, training=False, norm_reward=False, norm_obs_keys=keys)
    stats = venv.obs_rms["x"] if as_dict else venv.obs_rms
    stats.mean[:], stats.var[:] = 10, 4
    model = build(venv, n_steps=3).learn(15)
    assert windows(model)[0, 13] == pytest.approx((0, 14, 1, 0), abs=1e-5)
    assert windows(model, venv)[-5, 1.5] == pytest.approx((-5, 2, 1, 0), abs=1e-5)


def test_resuming_a_live_model_keeps_its_windows_open():
    model = build(scripted(), n_steps=3).learn(4).learn(4, reset_num_timesteps=False)
    assert windows(model) == run_of(0, 0, 8)


def interrupt(model, how, folder):
    """Take 4 steps, and break off so that the env is reset. Return the model and how to go on."""
    if how == "exception":
        with pytest.raises(KeyboardInterrupt):
            model.learn(99, StopAt(5, KeyboardInterrupt()))
        return model, False
    model.learn(4)
    if how == "failed set-up":
        callback = StopAt(99)
        callback._init_callback = lambda: 1 / 0
        with pytest.raises(ZeroDivisionError):
            model.learn(4, callback)
    elif how == "set_env":
        model.set_env(model.env)
    elif how == "load":
        model.save(folder / "model")
        model.save_replay_buffer(folder / "replay")
        model = DQN.load(folder / "model", model.env, seed=None)
        model.load_replay_buffer(folder / "replay")
    return model, how == "learn"


BREAKS = ["learn", "set_env", "exception", "load", "failed set-up"]


@pytest.mark.parametrize("envs", [1, 17])
@pytest.mark.parametrize("how", BREAKS)
def test_no_window_crosses_a_reset(how, envs, tmp_path):
    model = build(DummyVecEnv([scripted] * envs), n_steps=3, train_freq=4)
    model, restart = interrupt(model, how, tmp_path)
    model.learn(4, reset_num_timesteps=restart)
    assert windows(model) == run_of(0, 0, 4) | run_of(1, 0, 4)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("how", BREAKS)
def test_a_reset_ends_windows_though_the_observations_hide_it(how, stacked, tmp_path):
    env = scripted(rewards=lambda episode, step: 100**episode)
    venv = DummyVecEnv([lambda: gym.wrappers.TransformObservation(env, np.zeros_like, None)])
    model = build(VecFrameStack(venv, 2) if stacked else venv, n_steps=3)
    model, restart = interrupt(model, how, tmp_path)
    model.learn(4, reset_num_timesteps=restart)
    assert set(model.replay_buffer.sample(500).rewards[:, 0].tolist()) == {
        1, 1.5, 1.75, 100, 150, 175,
    }  # fmt: skip


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("length", [3, 1000])
def test_the_step_on_which_a_callback_stops_is_kept(length, normalised):
    venv = DummyVecEnv([lambda: scripted(length)])
    model = build(VecNormalize(venv, training=False) if normalised else venv, n_steps=3)
    model.learn(99, [StopAt(3)]).learn(2, reset_num_timesteps=False)
    later = run_of(1, 0, 2) if length == 3 else run_of(0, 3, 5)
    assert windows(model) == run_of(0, 0, 3, terminated=length == 3) | later


def test_the_buffer_follows_changes_to_the_model():
    model = build(scripted(), n_steps=3).learn(6)
    model.n_steps, model.gamma = 2, 0.25
    model.train(1, 8)
    assert windows(model) == run_of(0, 0, 6, 2, 0.25)


@pytest.mark.parametrize("given", [{}, {"gamma": 0.25, "n_steps": 4}, {"n_steps": 1}])
@pytest.mark.parametrize("saver", ["envtools", "dict", "stock", "stock with keywords"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_buffer_follows_a_loaded_model(saver, given, tmp_path):
    options = {"n_steps": 3}
    if saver == "stock with keywords":
        keywords = {"n_steps": 3, "gamma": 0.5}
        options = {"replay_buffer_class": NStepReplayBuffer, "replay_buffer_kwargs": keywords}
    env = scripted(as_dict=saver == "dict")
    build(env, sb3.DQN if "stock" in saver else DQN, **options).save(tmp_path / "model")
    model = DQN.load(tmp_path / "model", env, **given).learn(6)
    assert windows(model) == run_of(0, 0, 6, given.get("n_steps", 3), given.get("gamma", 0.5))


def test_custom_objects_count_as_given_to_load(tmp_path):
    build(scripted(as_dict=True), n_steps=3).save(tmp_path / "model")
    assert DQN.load(tmp_path / "model", None, "cpu", {"n_steps": 2}).replay_buffer.n_steps == 2


def test_buffer_keywords_may_repeat_the_model():
    model = build(scripted(), replay_buffer_kwargs={"n_steps": 3, "gamma": 0.5}).learn(5)
    assert windows(model) == run_of(0, 0, 5)


@pytest.mark.parametrize("kind", [None, NStepReplayBuffer])
@pytest.mark.parametrize(("n_steps", "gamma"), [(2, 0.5), (3, 0.25)])
def test_buffer_keywords_that_contradict_the_model_are_refused(kind, n_steps, gamma):
    keywords = {"n_steps": n_steps, "gamma": gamma}
    with pytest.raises(ValueError, match="on the model alone"):
        build(scripted(), n_steps=3, replay_buffer_class=kind, replay_buffer_kwargs=keywords)


def test_a_contradiction_that_stock_refuses_is_refused():
    with pytest.raises(TypeError, match="gamma"):
        build(scripted(), sb3.DQN, replay_buffer_kwargs={"gamma": 0.9})
    with pytest.raises(ValueError, match="on the model alone"):
        build(scripted(), replay_buffer_kwargs={"gamma": 0.9})


@pytest.mark.parametrize("edit", [{"n_steps": 2}, {"gamma": 0.25}])
def test_a_setting_of_the_buffer_is_not_overwritten_in_silence(edit):
    model = build(scripted(), n_steps=3)
    vars(model.replay_buffer).update(edit)
    with pytest.raises(ValueError, match="set them on the model"):
        model.learn(5)
    vars(model).update(edit)
    assert windows(model.learn(5)) == run_of(0, 0, 5, model.n_steps, model.gamma)


@pytest.mark.parametrize(
    "options", [{"n_steps": 3}, {"replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.5}}]
)
def test_a_subclass_of_the_buffer_follows_the_model_too(options):
    class Mine(NStepReplayBuffer):
        pass

    model = build(scripted(), replay_buffer_class=Mine, **options).learn(5)
    assert type(model.replay_buffer) is Mine
    assert windows(model) == run_of(0, 0, 5)
