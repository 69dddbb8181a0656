"""`examples/ppo.py`: each kind of action, its statistics, and its checkpoints."""

import importlib.util
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from envtools import evaluate

TAXI = "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"


@pytest.fixture
def ppo():
    """A copy of the example with small rollouts, of 256 steps."""
    path = Path(__file__).parents[2] / "examples" / "ppo.py"
    spec = importlib.util.spec_from_file_location("ppo", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.LENGTH = 32
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield module
    torch.set_num_threads(threads)


def test_it_learns_cartpole(ppo):
    ppo.LEARNING_RATE = 1e-3
    agent = ppo.train("CartPole-v1", 8000, 0, progress=False)
    episodes = evaluate("CartPole-v1", agent.act, episodes=10, seed=0)
    assert np.mean([episode.score for episode in episodes]) > 60  # random play scores about 22


def test_it_never_takes_a_masked_action(ppo):
    allowed = []

    class Referee(gym.Wrapper):
        def step(self, action):
            taxi = self.unwrapped
            allowed.append(taxi.action_mask(taxi.s)[action])
            return super().step(action)

    make_env = ppo.make_env
    ppo.make_env = lambda env_id: Referee(make_env(env_id))
    agent = ppo.train(TAXI, 2048, 0, progress=False)  # long enough to reach the time limit
    evaluate(ppo.make_env(TAXI), agent.best_action, episodes=1, seed=0)
    assert len(allowed) > 2048 and all(allowed)
    assert all(weight.isfinite().all() for weight in agent.parameters())


def test_it_trains_on_the_observations_that_it_acted_on(ppo):
    acted_on = []
    matches = []
    forward = ppo.Agent.forward

    def spy(agent, obs):
        if torch.is_inference_mode_enabled():
            acted_on.append(obs)
        elif acted_on:
            matches.append(torch.equal(obs, torch.stack(acted_on)))
            acted_on.clear()
        return forward(agent, obs)

    ppo.Agent.forward = spy
    agent = ppo.train("Pendulum-v1", 768, 0, progress=False)
    assert matches == [True] * 3
    assert agent.normalizer.steps == 768
    assert agent.log_std.abs().sum() > 0


def test_resuming_keeps_the_counts_and_the_weights(ppo, tmp_path, monkeypatch, capsys):
    path = tmp_path / "run.pt"

    def run(*flags):
        command = ["ppo.py", "--env", "Pendulum-v1", "--save", str(path), *flags]
        monkeypatch.setattr(sys, "argv", command)
        ppo.main()
        return torch.load(path), capsys.readouterr().out

    _, first_score = run("--steps", "512")
    assert "Mean score of 20 episodes: -" in first_score
    assert run("--steps", "512", "--resume")[1] == first_score  # nothing is left to do

    saved, _ = run("--steps", "768", "--resume")
    assert saved["collector"]["steps"] == saved["normalizer"]["steps"] == 768
    assert saved["adam"]["state"][0]["step"] == 3 * ppo.EPOCHS
    assert list(tmp_path.iterdir()) == [path]


def test_a_save_that_is_cut_short_leaves_the_last_checkpoint(ppo, tmp_path, monkeypatch):
    path = tmp_path / "run.pt"
    ppo.train("CartPole-v1", 256, 0, progress=False, save=path)

    def cut_short(state, target):
        Path(target).write_bytes(b"PK")
        raise OSError("disk full")

    monkeypatch.setattr(torch, "save", cut_short)
    with pytest.raises(OSError, match="disk full"):
        ppo.train("CartPole-v1", 512, 0, progress=False, save=path, resume=True)
    assert torch.load(path)["collector"]["steps"] == 256
