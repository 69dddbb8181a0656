"""Callbacks, logs and saved files of the on-policy algorithms."""

import csv
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv

from envtools import make_vec
from envtools.sb3 import A2C, PPO, RecurrentPPO, to_vec_env
from tests.sb3.on_helpers import Hook, Noise, scripts, tiny, weights


def test_locals_are_those_of_stock_sb3():
    names = "n_steps n_rollout_steps obs_tensor actions clipped_actions values log_probs new_obs"
    seen = []

    def step(hook):
        assert hook.locals["self"] is hook.model and hook.locals["env"] is hook.training_env
        limits = [info["TimeLimit.truncated"] for info in hook.locals["infos"]]
        values = [hook.locals[name] for name in [*names.split(), "rewards", "dones"]]
        seen.append([np.array(np.asarray(x)) for x in [*values, limits, hook.num_timesteps]])

    for kind in (PPO, sb3.PPO):
        tiny(kind, DummyVecEnv([Noise] * 2)).learn(32, Hook(step))
    torch.testing.assert_close(seen[:16], seen[16:])


def test_last_chunk_is_the_rollout_and_stays_as_it_was():
    def end(hook):
        chunk, buffer = hook.model.last_chunk, hook.model.rollout_buffer
        obs, action = torch.tensor(chunk.obs[:, 1]), torch.tensor(chunk.action[:, 1])
        value, log_prob, _ = hook.model.policy.evaluate_actions(obs, action)
        torch.testing.assert_close(torch.tensor(chunk.extras["value"][:, 1]), value[:, 0])
        torch.testing.assert_close(torch.tensor(chunk.extras["log_prob"][:, 1]), log_prob)
        buffer.observations[:] = buffer.rewards[:] = -1

    hook = Hook(end=end)
    tiny(PPO, make_vec(scripts(3, 16, endings="truncated"), 2)).learn(32, hook)
    assert [t for chunk in hook.chunks for t in chunk.obs[:, 1, 1]] == list(range(16))
    assert all((chunk.reward == 1).all() for chunk in hook.chunks)


def test_evaluation_checkpoints_and_the_progress_bar(tmp_path):
    evaluate = callbacks.EvalCallback(
        to_vec_env(make_vec(scripts(4), 1)), eval_freq=8, best_model_save_path=str(tmp_path)
    )
    both = [evaluate, callbacks.CheckpointCallback(11, str(tmp_path))]
    model = tiny(PPO, make_vec(scripts(2, 3), 2)).learn(32, both, progress_bar=True)
    assert evaluate.best_mean_reward == 4 and (tmp_path / "best_model.zip").exists()
    loaded = PPO.load(tmp_path / "rl_model_22_steps.zip", make_vec(scripts(2, 3, 4), 3))
    assert loaded.last_chunk is None and not torch.equal(weights(loaded), weights(model))
    assert loaded.learn(1, reset_num_timesteps=False).num_timesteps == 22 + 24


def test_early_stopping_skips_the_update_and_loses_no_step():
    model = tiny(PPO, make_vec(scripts(2, 9), 2))
    before = weights(model)
    model.learn(999, callbacks.StopTrainingOnMaxEpisodes(1))
    assert model.num_timesteps == 8 and torch.equal(weights(model), before)
    chunk = model.learn(1, reset_num_timesteps=False).last_chunk
    assert chunk.obs[0].tolist() == [[2, 0], [0, 4]] and chunk.reset[0].tolist() == [True, False]


def test_after_an_error_the_env_is_reset():
    def interrupt(hook):
        raise KeyboardInterrupt

    model = tiny(A2C, make_vec(scripts(9, 9), 2))
    with pytest.raises(KeyboardInterrupt):
        model.learn(16, Hook(interrupt))
    chunk = model.learn(1, reset_num_timesteps=False).last_chunk
    assert chunk.obs[0].tolist() == [[1, 0]] * 2 and chunk.reset[0].all()


def test_logs_equal_those_of_stock_sb3(tmp_path):
    logs = []
    for kind in (PPO, sb3.PPO):
        model = tiny(kind, Noise())
        model.set_logger(configure(str(tmp_path), ["csv"]))
        model.learn(24).logger.close()
        *_, row = csv.DictReader((tmp_path / "progress.csv").read_text().splitlines())
        logs.append({k: float(v) for k, v in row.items() if k[5:] not in ("fps", "time_elapsed")})
    assert "rollout/ep_rew_mean" in logs[0]
    assert logs[0] == pytest.approx(logs[1], abs=1e-4)


PREDICT = """
import sys, warnings
sys.modules["envtools"] = None
import numpy as np, sb3_contrib, stable_baselines3 as sb3
warnings.simplefilter("error", UserWarning)
for kind in (sb3.A2C, sb3.PPO, sb3_contrib.RecurrentPPO):
    model = kind.load(kind.__name__, device="cpu")
    np.save(kind.__name__, model.predict(np.load("obs.npy"), deterministic=True)[0])
"""


def test_saved_models_predict_without_envtools(tmp_path):
    obs, expected = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32), {}
    np.save(tmp_path / "obs", obs)
    for kind in (A2C, PPO, RecurrentPPO):
        lstm = ("MlpLstmPolicy", {"lstm_hidden_size": 4}) if kind is RecurrentPPO else ()
        model = tiny(kind, gym.make_vec("Pendulum-v1", 2), *lstm).learn(16)
        model.save(tmp_path / kind.__name__)
        expected[kind.__name__] = model.predict(obs, deterministic=True)[0]
    subprocess.run([sys.executable, "-c", PREDICT], cwd=tmp_path, check=True)
    for name, actions in expected.items():
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), actions, atol=1e-6)
