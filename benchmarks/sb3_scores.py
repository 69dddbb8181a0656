"""What the drop-in algorithms learn beside stock SB3: three seeds each, on the same budget."""

import copy
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import LinearSchedule

import envtools.sb3
from benchmarks.harness import verdict

SEEDS = range(3)


class Task(NamedTuple):
    name: str
    env_id: str
    lanes: int
    steps: int
    settings: dict


PPO = {"n_steps": 128, "batch_size": 256, "learning_rate": 1e-3}
DQN = {
    "learning_rate": LinearSchedule(2.3e-3, 0, end_fraction=1),
    "batch_size": 64,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 64,
    "gradient_steps": 64,
    "exploration_fraction": 0.16,
    "policy_kwargs": {"net_arch": [128, 128]},
}
SAC = {"learning_rate": 2e-3, "batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}}
TASKS = (
    Task("PPO", "InvertedPendulum-v5", 8, 60_000, PPO),
    Task("A2C", "CartPole-v1", 8, 150_000, {}),
    Task("DQN", "CartPole-v1", 4, 60_000, DQN),
    Task("SAC", "Pendulum-v1", 1, 4_000, SAC | {"gamma": 0.98, "tau": 0.02}),
)


def score(kind, task, seed):
    torch.set_num_threads(1)
    envs = make_vec_env(task.env_id, task.lanes)
    model = kind("MlpPolicy", envs, seed=seed, device="cpu", **copy.deepcopy(task.settings))
    env = Monitor(gym.make(task.env_id))
    env.reset(seed=1000)
    mean, _ = evaluate_policy(model.learn(task.steps), env, n_eval_episodes=20)
    return mean


def row(task, ours, stock):
    work = f"`{task.name}`, {task.env_id}, {task.steps // 1000}k steps"
    shown = [", ".join(f"{x:.0f}" for x in side) for side in (ours, stock)]
    level = np.mean(ours) >= min(np.mean(stock) - 0.1 * abs(np.mean(stock)), *stock)
    return work, "", *shown, "", verdict("level", level)


def run():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:

        def start(library, task):
            return [pool.submit(score, getattr(library, task.name), task, seed) for seed in SEEDS]

        started = [(start(envtools.sb3, task), start(stable_baselines3, task)) for task in TASKS]
        for task, sides in zip(TASKS, started, strict=True):
            yield row(task, *([job.result() for job in side] for side in sides))
