"""Whole `learn` calls of the drop-in algorithms, beside stock SB3 and SBX on the same env."""

import copy
from collections.abc import Callable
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
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

import envtools.sb3
from benchmarks.harness import named, take_turns, timed_row

gym.register_envs(ale_py)

ROLLOUT = 2048  # PPO's default `n_steps`
ROUNDS = 9  # a single round can be off by half


class Extractor(BaseFeaturesExtractor):
    """A user's own layer in front of the policy, which rules out the direct path."""

    def __init__(self, space):
        super().__init__(space, features_dim=64)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 64), nn.ReLU())

    def forward(self, obs):
        return self.layers(obs)


class RewardSum(BaseCallback):
    """Reads the loop's variables on every step, as a logging callback does."""

    total = 0.0

    def _on_step(self):
        self.total += self.locals["rewards"].sum()
        return True


def normalized(env_id, lanes):
    return VecNormalize(make_vec_env(env_id, lanes))


def atari(env_id, lanes):
    return VecFrameStack(make_atari_env(env_id, lanes), 4)


@dataclass
class Work:
    """One algorithm on one env. Each timed call is a `learn` of `steps` steps."""

    name: str
    env_id: str
    lanes: int
    steps: int
    target: float
    note: str = ""
    policy: str = "MlpPolicy"
    settings: dict = field(default_factory=dict)
    make_env: Callable = make_vec_env
    callback: BaseCallback | None = None
    threads: int = 1
    sbx_net: list | None = None  # SB3's default layers, to race SBX too: its own defaults differ


def small_networks():
    cartpole = "CartPole-v1"
    for lanes in (1, 8):
        yield Work("PPO", cartpole, lanes, lanes * ROLLOUT, 4, sbx_net=[64, 64])
    cheetah = "PPO", "HalfCheetah-v5", 8, 8 * ROLLOUT
    yield Work(*cheetah, 3, "`VecNormalize`", make_env=normalized, sbx_net=[64, 64])
    yield Work("PPO", cartpole, 1, ROLLOUT, 3, "a callback on every step", callback=RewardSum())
    yield Work("A2C", cartpole, 8, 4000, 2.5)
    for lanes, steps in ((1, 1000), (8, 4800)):
        yield Work("DQN", cartpole, lanes, steps, 2.5, sbx_net=[64, 64])


def other_networks():
    settings = {"policy_kwargs": {"features_extractor_class": Extractor}}
    yield Work("PPO", "CartPole-v1", 1, ROLLOUT, 1.3, "a custom extractor", settings=settings)
    for name, net in (("SAC", [256, 256]), ("TD3", [400, 300])):
        yield Work(name, "Pendulum-v1", 1, 50, 1.3, sbx_net=net)
    for size, target in ((64, 3.5), (256, 2.5)):
        settings = {"n_steps": 128, "batch_size": 256, "policy_kwargs": {"lstm_hidden_size": size}}
        note = f"LSTM {size}"
        yield Work("RecurrentPPO", "CartPole-v1", 8, 1024, target, note, "MlpLstmPolicy", settings)


def large_networks():
    """These are too slow for PPO's whole rollout, and Atari is too big for DQN's whole buffer."""
    for name, settings in (("PPO", {"n_steps": 64}), ("DQN", {"buffer_size": 2000})):
        pong = name, "PongNoFrameskip-v4", 1, 64
        yield Work(*pong, 1, "CNN, 2 threads", "CnnPolicy", settings, atari, threads=2)
        wide = {**settings, "policy_kwargs": {"net_arch": [1024, 1024]}}
        yield Work(name, "CartPole-v1", 1, 64, 1, "1024 units, 2 threads", settings=wide, threads=2)


def learning(library, work, **more):
    """Return a function that carries on the training of one library's model."""
    kind = getattr(library, work.name)
    env = work.make_env(work.env_id, work.lanes)
    model = kind(work.policy, env, seed=0, device="cpu", **copy.deepcopy(work.settings), **more)
    if hasattr(model, "learning_starts"):  # so that no timed step is one of the random first ones
        model.learn(model.learning_starts)
    return lambda: model.learn(work.steps, work.callback, reset_num_timesteps=False)


def rows(work):
    torch.set_num_threads(work.threads)
    if work.name == "RecurrentPPO":
        peers = {"sb3-contrib": learning(sb3_contrib, work)}
    else:
        peers = {"stable-baselines3": learning(stable_baselines3, work)}
    if work.sbx_net:
        peers["sbx-rl"] = learning(sbx, work, policy_kwargs={"net_arch": work.sbx_net})
    ours, *theirs = take_turns([learning(envtools.sb3, work), *peers.values()], ROUNDS).T
    parts = f"`{work.name}`", f"{work.env_id} x{work.lanes}", work.note, "a step"
    title = ", ".join(filter(None, parts))
    for package, times in zip(peers, theirs, strict=True):
        medians = np.median([ours, times, times / ours], axis=1)
        target = None if package == "sbx-rl" else work.target
        yield timed_row(title, named(package, f"`{work.name}`"), *medians, target, per=work.steps)


def run():
    for work in (*small_networks(), *other_networks(), *large_networks()):
        yield from rows(work)
