"""Whole `learn` calls on a sample of rl-zoo3's tuned set-ups, beside stock SB3.

The sample is chosen by position alone. List the zoo's set-ups in the order of its files. Keep those
of an algorithm that envtools has, on an env that comes with Gymnasium or on Atari. Cut the list
into twelve equal parts, and take the middle of each.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import rl_zoo3
import torch
import yaml
from rl_zoo3.exp_manager import ExperimentManager

import envtools.sb3
from benchmarks.harness import take_turns, timed_row

SAMPLE = 12
SECONDS = 0.6  # of stock's in a round, unless one rollout with its update takes longer
ROLLOUTS = {"ppo": 512, "ppo_lstm": 64, "trpo": 1024}  # at most, in steps of all envs together
FIRST_STEPS = 512  # random ones, which an off-policy model takes before it is timed
NEVER_SLOWER = 0.95


def sample():
    """Return the zoo's name of the algorithm, the env and the settings, for each chosen set-up."""
    setups = []
    for algo, stock in sorted(rl_zoo3.ALGOS.items()):
        path = Path(rl_zoo3.__file__).parent / "hyperparams" / f"{algo}.yml"
        for key, settings in yaml.safe_load(path.read_text()).items():
            entry_point = str(getattr(gym.registry.get(key), "entry_point", ""))
            is_at_hand = key == "atari" or entry_point.startswith("gymnasium.envs.")
            if is_at_hand and hasattr(envtools.sb3, stock.__name__):
                setups.append((algo, "PongNoFrameskip-v4" if key == "atari" else key, settings))
    return [setups[int((i + 0.5) * len(setups) / SAMPLE)] for i in range(SAMPLE)]


def shortened(algo, settings):
    """Return the settings to replace. Each step keeps its share of the minibatches."""
    if algo == "a2c":
        return {}
    if algo in ROLLOUTS:
        most = max(ROLLOUTS[algo], settings.get("batch_size", 0)) // settings.get("n_envs", 1)
        return {"n_steps": min(most, settings.get("n_steps", most))}
    return {"learning_starts": FIRST_STEPS, "buffer_size": 10_000}


def build(kind, algo, env_id, settings):
    """Let the zoo build the model, with its wrappers, schedules and noise."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(rl_zoo3.ALGOS, {algo: kind}),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        manager = ExperimentManager(
            argparse.Namespace(),
            algo,
            env_id,
            folder,
            hyperparams=shortened(algo, settings),
            eval_freq=-1,
            verbose=0,
            device="cpu",
        )
        model, _ = manager.setup_experiment()
    if hasattr(model, "learning_starts"):
        model.learn(FIRST_STEPS)
    return model


def plan(model):
    """Return the steps of a round, which are whole rollouts, and the number of rounds."""
    if hasattr(model, "train_freq"):
        steps = model.n_envs * model.train_freq.frequency * getattr(model, "policy_delay", 1)
    else:
        steps = model.n_envs * model.n_steps
    seconds = timeit.timeit(partial(model.learn, steps, reset_num_timesteps=False), number=1)
    return steps * max(1, round(SECONDS / seconds)), 5 if seconds < 2 else 3


def run():
    torch.set_num_threads(1)
    ratios = []
    for algo, env_id, settings in sample():
        stock = rl_zoo3.ALGOS[algo]
        kinds = getattr(envtools.sb3, stock.__name__), stock
        models = [build(kind, algo, env_id, settings) for kind in kinds]
        steps, rounds = plan(models[1])
        sides = [partial(model.learn, steps, reset_num_timesteps=False) for model in models]
        ours, theirs = take_turns(sides, rounds).T
        medians = np.median([ours, theirs, theirs / ours], axis=1)
        ratios.append(medians[-1])
        title = f"`{stock.__name__}`, {env_id}"
        yield timed_row(title, "", *medians, NEVER_SLOWER, per=steps)
    yield "The geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}x", ""
