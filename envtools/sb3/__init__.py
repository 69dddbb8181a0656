"""Stable-Baselines3 on envtools: its algorithms under their own names, and bridges to `VecEnv`.

The algorithms subclass SB3's and sb3-contrib's, and take the same arguments. With one seed they
give stock's actions, logged values and weights, to about five decimals in a short run.

All of them read an env more carefully than stock does:

- An observation of the wrong shape, or one that its space's dtype cannot hold, raises.
- A time limit without a final observation raises. At a termination, one that is missing or not
  finite is stored as zeros.
- A final observation survives a reset that reuses its array. For that, each env in a
  `SubprocVecEnv`, or in a subclass of `DummyVecEnv`, gets a `step` attribute and keeps it.
- An `info` may be None or read-only.
- `set_attr` on a model's `DummyVecEnv` reaches the attribute that `get_attr` reads.
- Discrete actions that do not count from 0 are refused, unless the env comes through `to_vec_env`.
"""

# ruff: noqa: E402
import sys as _sys

from envtools._data import checks as _checks

_checks.require("stable_baselines3", "sb3")
_checks.require("sb3_contrib", "sb3")

from envtools.sb3 import policies
from envtools.sb3._dqn import DQN, QRDQN
from envtools.sb3._maskable import MaskablePPO, MaskableRecurrentPPO
from envtools.sb3._off_policy import DDPG, SAC, TD3, TQC, CrossQ, ReplayMixin
from envtools.sb3._on_policy import A2C, PPO, TRPO, ChunkMixin
from envtools.sb3._recording import VecRecordChunks, from_vec_env
from envtools.sb3._recurrent import RecurrentPPO
from envtools.sb3._to_vec_env import to_vec_env
from envtools.sb3._worker_vec_env import WorkerVecEnv
from envtools.sb3.buffers import NStepReplayBuffer
from envtools.sb3.policies import value_function

# A `MaskableRecurrentPPO` that 0.2.0 saved names its policy's module like this.
_sys.modules["envtools.sb3._maskable_policies"] = policies

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "QRDQN",
    "SAC",
    "TD3",
    "TQC",
    "TRPO",
    "ChunkMixin",
    "CrossQ",
    "MaskablePPO",
    "MaskableRecurrentPPO",
    "NStepReplayBuffer",
    "RecurrentPPO",
    "ReplayMixin",
    "VecRecordChunks",
    "WorkerVecEnv",
    "from_vec_env",
    "to_vec_env",
    "value_function",
]
