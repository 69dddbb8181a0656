"""Turns a model into its learner. Building is the gate."""

from __future__ import annotations

import importlib
from typing import Any

from sb3_contrib import QRDQN, TQC, MaskablePPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3

from envtools.sb3._direct.nets import Unsupported

_LEARNERS = {
    (PPO, A2C, MaskablePPO): ("ppo", "ActorCritic"),
    (DQN, QRDQN): ("q", "QLearner"),
    (SAC, TQC, TD3): ("sac", "OffPolicyActorCritic"),  # DDPG is a TD3
}


def build(model: Any) -> Any:
    """Return the model's learner, or raise `Unsupported`."""
    if model.device.type != "cpu":
        raise Unsupported(f"the device is {model.device}: pass device='cpu'")
    for algorithms, (module, name) in _LEARNERS.items():
        if isinstance(model, algorithms):
            return getattr(importlib.import_module(f"{__package__}.{module}"), name)(model)
    raise Unsupported(f"{type(model).__name__} has no direct path")
