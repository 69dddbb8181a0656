"""What the drop-in algorithms learn beside stock SB3: three seeds each, on the same budget."""

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import envtools.sb3
from benchmarks.harness import named
from benchmarks.sb3 import stock


def decaying(rate):
    return lambda remaining: rate * max(remaining, 0)


PPO = {"n_steps": 128, "batch_size": 256, "learning_rate": 1e-3}
DQN = {
    "learning_rate": decaying(2.3e-3),
    "batch_size": 64,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 64,
    "gradient_steps": 64,
    "exploration_fraction": 0.16,
    "policy_kwargs": {"net_arch": [128, 128]},
}
SAC = {"n_steps": 3, "learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}}


def score(kind, env_id, lanes, steps, settings, seed):
    settings = {**settings, "policy_kwargs": dict(settings.get("policy_kwargs", {}))}
    model = kind("MlpPolicy", make_vec_env(env_id, lanes), seed=seed, device="cpu", **settings)
    env = Monitor(gym.make(env_id))
    env.reset(seed=1000)
    return evaluate_policy(model.learn(steps), env, n_eval_episodes=20)[0]


def run():
    torch.set_num_threads(1)
    for name, *task in (
        ("PPO", "CartPole-v1", 8, 50_000, PPO),
        ("DQN", "CartPole-v1", 4, 60_000, DQN),
        ("SAC", "Pendulum-v1", 1, 6000, SAC),
    ):
        kinds = getattr(envtools.sb3, name), stock(name)
        scores = [[score(kind, *task, seed) for seed in range(3)] for kind in kinds]
        shown = [", ".join(f"{x:.0f}" for x in side) for side in scores]
        means = "mean {:.0f} and {:.0f}".format(*np.mean(scores, axis=1))
        work = f"`{name}`, {task[0]}, score after {task[2] // 1000}k steps, seeds 0 to 2"
        yield work, named("stable-baselines3", f"`{name}`"), *shown, means, "level"
