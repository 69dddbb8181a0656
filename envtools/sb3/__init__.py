"""Stable-Baselines3 on envtools: its algorithms under their own names, and bridges to `VecEnv`."""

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
