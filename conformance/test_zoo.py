"""rl-zoo3 trains, saves and resumes a model of envtools through examples/zoo.py."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from stable_baselines3.common.save_util import load_from_pkl

from envtools.sb3 import DQN, NStepReplayBuffer

REPOSITORY = Path(__file__).parent.parent
STEPS = 512  # the zoo's settings for CartPole train after every 256


def train(folder, *flags):
    command = [sys.executable, REPOSITORY / "examples" / "zoo.py", "--algo", "dqn"]
    command += ["--env", "CartPole-v1", "--n-timesteps", str(STEPS), "--seed", "0"]
    command += ["--eval-freq", "256", "--eval-episodes", "1", "--save-replay-buffer"]
    command += ["--verbose", "0"]
    command += ["--hyperparams", "learning_starts:100", "gradient_steps:4", "n_steps:3"]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    subprocess.run([*command, *flags], cwd=folder, env=environment, check=True)


def test_a_run_resumes_with_its_model_and_replay_buffer(tmp_path):
    first = tmp_path / "logs" / "dqn" / "CartPole-v1_1"
    second = tmp_path / "logs" / "dqn" / "CartPole-v1_2"
    train(tmp_path)
    train(tmp_path, "--trained-agent", first / "CartPole-v1.zip")

    saved = load_from_pkl(first / "replay_buffer.pkl")
    resumed = load_from_pkl(second / "replay_buffer.pkl")
    assert isinstance(saved, NStepReplayBuffer)  # so the zoo did use the class of envtools
    assert isinstance(resumed, NStepReplayBuffer)
    assert saved.size() == STEPS
    assert resumed.size() == 2 * STEPS
    np.testing.assert_array_equal(resumed.observations[:STEPS], saved.observations[:STEPS])

    assert DQN.load(first / "CartPole-v1.zip")._n_updates == 8
    assert DQN.load(second / "CartPole-v1.zip")._n_updates == 16
    assert (second / "best_model.zip").exists()
