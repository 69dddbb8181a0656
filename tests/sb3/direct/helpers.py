"""Tiny models of every algorithm with a direct path, ours and stock's."""

import copy
from functools import partial

import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

import envtools.sb3
from tests.sb3.on_helpers import VECTOR, Noise

ON_POLICY = ["PPO", "A2C", "MaskablePPO"]
CONTINUOUS = ["SAC", "TD3", "DDPG", "TQC"]
NAMES = [*ON_POLICY, "DQN", "QRDQN", *CONTINUOUS]
BOX = spaces.Box(np.float32([-0.5, 0]), np.float32([0.5, 3]))


def stock_class(name):
    return getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)


def both(name):
    return getattr(envtools.sb3, name), stock_class(name)


def make(kind, obs=VECTOR, action=None, policy=None, policy_kwargs=(), **options):
    """Build a model of a class, or our class of that name."""
    kind = getattr(envtools.sb3, kind) if isinstance(kind, str) else kind
    name = next(base.__name__ for base in kind.__mro__ if base.__name__ in NAMES)
    if action is None:
        action = BOX if name in CONTINUOUS else spaces.Discrete(3)
    defaults = {"seed": 0, "device": "cpu", "learning_rate": 1e-3}
    if name in ON_POLICY:
        defaults |= {"n_steps": 8} | ({} if name == "A2C" else {"batch_size": 4, "n_epochs": 1})
    else:
        defaults |= {"buffer_size": 50, "learning_starts": 4, "batch_size": 4, "train_freq": 4}
    env = DummyVecEnv([partial(Noise, copy.deepcopy(obs), copy.deepcopy(action))])
    policy = policy or ("MultiInputPolicy" if isinstance(obs, spaces.Dict) else "MlpPolicy")
    policy_kwargs = {"net_arch": [4, 4], "activation_fn": torch.nn.Tanh, **dict(policy_kwargs)}
    return kind(policy, env, policy_kwargs=policy_kwargs, **defaults | options)


def outcome(model):
    """The weights, and the next draws, which show that as many random numbers were taken."""
    return model.policy.state_dict(), np.random.rand(), torch.rand(1)


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=2e-5)


def assert_ordinary(model, reason):
    path = model.update_path()
    assert not path.direct
    assert reason in path.reason
