"""A pytest plugin: test files that import a class of SB3's get that of envtools instead."""

from collections import Counter

import pytest
import sb3_contrib
import stable_baselines3
from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import subproc_vec_env

from envtools import sb3

ALGORITHMS = {
    stable_baselines3: ["A2C", "DDPG", "DQN", "PPO", "SAC", "TD3"],
    sb3_contrib: ["CrossQ", "MaskablePPO", "QRDQN", "RecurrentPPO", "TQC", "TRPO"],
}
STOCK = [getattr(module, name) for module, names in ALGORITHMS.items() for name in names]

models_built = Counter()


def pytest_configure():
    """Swap before any test file is imported."""
    for module, names in ALGORITHMS.items():
        for name in names:
            setattr(module, name, getattr(sb3, name))
    vec_env.SubprocVecEnv = sb3.WorkerVecEnv


def pytest_make_parametrize_id(val):
    """Keep each test's name on stock, so that it can be run there again."""
    if val is sb3.WorkerVecEnv:
        return "SubprocVecEnv"
    return None


def pytest_collection_finish(session):
    for module in {item.module for item in session.items}:
        if getattr(module, "SubprocVecEnv", None) is subproc_vec_env.SubprocVecEnv:
            raise pytest.UsageError(f"{module.__name__} still has stock's SubprocVecEnv")


@pytest.fixture(autouse=True)
def no_stock_models(monkeypatch):
    """Stop the run if a test builds a stock model after all, since it would show nothing."""
    init = BaseAlgorithm.__init__

    def checked_init(self, *args, **kwargs):
        if isinstance(self, tuple(STOCK)):
            packages = {base.__module__.split(".")[0] for base in type(self).__mro__}
            if "envtools" not in packages:
                pytest.exit(f"The swap missed {type(self)}")
            models_built[type(self).__name__] += 1
        init(self, *args, **kwargs)

    monkeypatch.setattr(BaseAlgorithm, "__init__", checked_init)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Models built on envtools: {dict(models_built)}")
