"""The drop-in algorithms beside stock SB3, on the same env and with the same settings."""

import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env

import envtools.sb3
from benchmarks.harness import named, speed_row


def stock(name):
    return getattr(sb3_contrib if name == "RecurrentPPO" else stable_baselines3, name)


def learning(kind, env_id, lanes, steps, **settings):
    policy = "MlpLstmPolicy" if kind.__name__ == "RecurrentPPO" else "MlpPolicy"
    model = kind(policy, make_vec_env(env_id, lanes), seed=0, device="cpu", **settings)
    return lambda: model.learn(steps, reset_num_timesteps=False)


def row(name, work, target, env_id, lanes, steps, rounds=11, **settings):
    kinds = getattr(envtools.sb3, name), stock(name)
    calls = [learning(kind, env_id, lanes, steps, **settings) for kind in kinds]
    peer = named("sb3-contrib" if name == "RecurrentPPO" else "stable-baselines3", f"`{name}`")
    work = f"`{name}`, {env_id} x{lanes}{work}, a step"
    return speed_row(work, peer, *calls, target, per=steps, rounds=rounds)


def run():
    torch.set_num_threads(1)
    for size, target in ((64, 3.5), (256, 2.5)):
        settings = {"n_steps": 128, "batch_size": 256, "policy_kwargs": {"lstm_hidden_size": size}}
        yield row("RecurrentPPO", f", LSTM {size}", target, "CartPole-v1", 8, 1024, 3, **settings)
    yield row("A2C", "", 1, "CartPole-v1", 8, 1000, 31)
    yield row("PPO", ", `n_steps=128`", 1, "CartPole-v1", 8, 1024, n_steps=128)
    yield row("DQN", "", 1, "CartPole-v1", 1, 400, 31)
    yield row("DQN", ", `n_steps=3`", 1, "CartPole-v1", 8, 1600, 31, n_steps=3)
    yield row("SAC", ", `n_steps=3`", 1, "Pendulum-v1", 1, 30, learning_starts=10, n_steps=3)
