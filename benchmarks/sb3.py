"""Whole `learn` calls of the drop-in algorithms, beside stock SB3 and SBX on the same env."""

import copy
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

# SBX needs this. Imported after TensorFlow, which SB3's logger loads, it would ask for TF-Keras.
import tensorflow_probability  # noqa: F401

# isort: split
import ale_py
import gymnasium as gym
import numpy as np
import sb3_contrib
import sbx
import stable_baselines3
import torch
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import envtools.sb3
from benchmarks.harness import speed_row, take_turns, timed_row

gym.register_envs(ale_py)

ROUNDS = 5
CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
NEVER_SLOWER = 0.95


def normalized(env_id, lanes):
    return VecNormalize(make_vec_env(env_id, lanes))


def masked(env_id, lanes):
    def allow_both(env):
        return ActionMasker(env, lambda env: np.ones(2, bool))

    return make_vec_env(env_id, lanes, wrapper_class=allow_both)


def atari(env_id, lanes):
    return VecFrameStack(make_atari_env(env_id, lanes), 4)


@dataclass
class Work:
    """One algorithm on one env. A round is a `learn` of `steps`, which for PPO is one rollout."""

    name: str
    env_id: str
    steps: int
    target: float
    note: str = ""
    settings: dict = field(default_factory=dict)
    lanes: int = 1
    policy: str = "MlpPolicy"
    make_env: Callable = make_vec_env
    threads: int = 1
    sbx_net: list | None = None  # SB3's default layers, to race SBX too: its own defaults differ


def of_policy(**keywords):
    return {"policy_kwargs": keywords}


WIDE = of_policy(net_arch=[256, 256])
WIDEST = of_policy(net_arch=[1024, 1024])
CNN = {"batch_size": 256, "n_epochs": 4}
WORKS = (
    Work("PPO", CARTPOLE, 512, 4.5, sbx_net=[64, 64]),
    Work("PPO", "HalfCheetah-v5", 1024, 3, "normalised", lanes=8, make_env=normalized),
    Work("PPO", CARTPOLE, 64, NEVER_SLOWER, "1024x1024", WIDEST, threads=2),
    Work("PPO", "PongNoFrameskip-v4", 256, 1.4, "CNN", CNN, 8, "CnnPolicy", atari),
    Work("MaskablePPO", CARTPOLE, 512, 3, make_env=masked),
    Work("A2C", CARTPOLE, 2000, 2.5, lanes=8),
    Work("RecurrentPPO", CARTPOLE, 256, 2.5, "", {"batch_size": 256}, 2, "MlpLstmPolicy"),
    Work("DQN", CARTPOLE, 500, 2.5, sbx_net=[64, 64]),
    Work("QRDQN", CARTPOLE, 32, 1.5, "256x256", WIDE | {"batch_size": 128}),
    Work("SAC", PENDULUM, 24, 1.6, sbx_net=[256, 256]),
)


@contextmanager
def confined(cores):
    """Keep every thread of this process to so many cores, as JAX has no setting for its threads."""

    def allow(allowed):
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):  # it has just ended
                os.sched_setaffinity(int(thread), allowed)

    before = os.sched_getaffinity(0)
    allow(sorted(before)[:cores])
    try:
        yield
    finally:
        allow(before)


def learning(library, work, **more):
    """Return a function that carries on the training of one library's model."""
    settings = copy.deepcopy(work.settings) | more
    if "PPO" in work.name:
        settings["n_steps"] = work.steps // work.lanes
    env = work.make_env(work.env_id, work.lanes)
    model = getattr(library, work.name)(work.policy, env, seed=0, device="cpu", **settings)
    if hasattr(model, "learning_starts"):  # so that no timed step is one of the random first ones
        model.learn(model.learning_starts)
    return lambda: model.learn(work.steps, reset_num_timesteps=False)


def rows(work):
    torch.set_num_threads(work.threads)
    with ExitStack() as stack:
        stock = sb3_contrib if hasattr(sb3_contrib, work.name) else stable_baselines3
        peers = {"SB3": learning(stock, work)}
        if work.sbx_net:
            stack.enter_context(confined(work.threads))
            peers["SBX"] = learning(sbx, work, **of_policy(net_arch=work.sbx_net))
        sides = [learning(envtools.sb3, work), *peers.values()]
        ours, *theirs = take_turns(sides, ROUNDS).T
    env = work.env_id if work.lanes == 1 else f"{work.env_id} x{work.lanes}"
    parts = [f"`{work.name}`", env, work.note, work.threads > 1 and f"{work.threads} threads"]
    title = ", ".join(filter(None, parts))
    for package, times in zip(peers, theirs, strict=True):
        medians = np.median([ours, times, times / ours], axis=1)
        target = None if package == "SBX" else work.target
        yield timed_row(title, package, *medians, target, per=work.steps)


def predict_row():
    torch.set_num_threads(1)
    obs = np.zeros(4, np.float32)

    def predicting(library):
        model = library.PPO("MlpPolicy", CARTPOLE, seed=0, device="cpu")
        return lambda: model.predict(obs, deterministic=True)

    sides = predicting(envtools.sb3), predicting(stable_baselines3)
    return speed_row("`PPO.predict`, one observation", "SB3", *sides, 3, rounds=ROUNDS)


FIRST_RUN = """
import importlib, time
import stable_baselines3, torch

def seconds(package, steps):
    start = time.perf_counter()
    kind = importlib.import_module(package).{name}
    kind("MlpPolicy", "CartPole-v1", seed=0, device="cpu").learn(steps)
    return time.perf_counter() - start

torch.set_num_threads(1)
seconds("stable_baselines3", 0)  # torch's lazy imports, which either side would pay for
print(seconds("envtools.sb3", 10_000), seconds("stable_baselines3", 10_000))
"""


def first_run_row(name):
    """Time one run in a new process, where envtools is yet to be imported and compiled."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", FIRST_RUN.format(name=name)]
        printed = subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache})
    ours, stock = map(float, printed.split())
    title = f"`{name}`, first 10,000 steps, with compiling"
    return timed_row(title, "SB3", ours, stock, stock / ours, 1)


def run():
    for work in WORKS:
        yield from rows(work)
    yield predict_row()
    yield first_run_row("DQN")
