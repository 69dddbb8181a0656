"""`examples/pong.py` beside stock SB3's PPO with the zoo's Atari settings, on all cores."""

import cProfile
import os
import pstats
import tempfile
from functools import partial
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

import envtools
from benchmarks.harness import take_turns, timed_row, verdict
from examples import pong

STEPS, STOCK_STEPS = 16_384, 2_048
TORCH_DECORATOR = "decorate_context"  # through which envtools calls `act` and `value`


def stock():
    gym.register_envs(ale_py)
    envs = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 8), 4)
    settings = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "ent_coef": 0.01}
    model = PPO("CnnPolicy", envs, learning_rate=2.5e-4, clip_range=0.1, device="cpu", **settings)

    def learn():
        torch.set_num_threads(os.cpu_count())
        model.learn(STOCK_STEPS, reset_num_timesteps=False)

    return learn


def example(folder):
    torch.set_num_threads(1)
    pong.train(STEPS, 0, f"{folder}/pong.pt", progress=False)


def library_share(train):
    """Return the share of a run that is spent in envtools, and in all that it calls.

    The policy and the emulator are called by envtools too, so their time is taken off.
    """
    profile = cProfile.Profile()
    profile.runcall(train)
    stats = pstats.Stats(profile)
    package = str(Path(envtools.__file__).parent)
    seconds = 0.0
    for (file, _, name), (*_, callers) in stats.stats.items():
        for (caller, _, _), (*_, cumulative) in callers.items():
            if file.startswith(package) and caller == pong.__file__:
                seconds += cumulative
            elif caller.startswith(package) and (name == TORCH_DECORATOR or "ale_py" in file):
                seconds -= cumulative
    return seconds / stats.total_tt


def run():
    with tempfile.TemporaryDirectory() as folder:
        train = partial(example, folder)
        ours, theirs = (take_turns([train, stock()], rounds=3) / [STEPS, STOCK_STEPS]).T
        yield timed_row("A step", "", *np.median([ours, theirs, theirs / ours], axis=1), 3)
        share = library_share(train)
    yield "Share of the time in envtools", "", f"{share:.1%}", "", "", verdict("5%", share < 0.05)
