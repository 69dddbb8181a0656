"""Turns a model into its learner. Building is the gate: what cannot be built is not covered."""

from __future__ import annotations

import weakref
from typing import Any, TypeAlias

from sb3_contrib import QRDQN, TQC, MaskablePPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from torch import nn

from envtools.sb3._direct.nets import Unsupported
from envtools.sb3._direct.ppo import ActorCritic
from envtools.sb3._direct.q import QLearner
from envtools.sb3._direct.sac import OffPolicyActorCritic

# A learner stands in for a model's networks. It holds views, and is thrown away when they go stale.
#
#   act(obs, deterministic, mask)   What `policy._predict` gives, from the same random numbers.
#   update(...)                     All that the algorithm's `train` does, with its arguments.
#   set_training_mode(mode)         As the policy's.
Learner: TypeAlias = ActorCritic | QLearner | OffPolicyActorCritic

_LEARNERS: dict[type, Any] = {
    **dict.fromkeys((PPO, A2C, MaskablePPO), ActorCritic),
    **dict.fromkeys((DQN, QRDQN), QLearner),
    **dict.fromkeys((SAC, TQC, TD3), OffPolicyActorCritic),  # DDPG is a TD3
}


def stock_class(model: Any) -> Any:
    """Return the algorithm of SB3's that a model's learner would stand in for."""
    for kind in type(model).__mro__:
        if kind in _LEARNERS:
            return kind
    names = ", ".join(kind.__name__ for kind in _LEARNERS)
    raise Unsupported(f"{type(model).__name__} has no direct path: {names} and DDPG have one")


def build(model: Any) -> Learner:
    """Return the model's learner, or raise `Unsupported`. This changes nothing."""
    for name, value in vars(model).items():  # SB3 acts with `policy.actor`, and trains `actor`
        if isinstance(value, nn.Module) and getattr(model.policy, name, value) is not value:
            raise Unsupported(f"model.{name} is not model.policy.{name}: make them one network")
    # A cycle of references would keep a dropped model's replay buffer in memory.
    return _LEARNERS[stock_class(model)](weakref.proxy(model))
