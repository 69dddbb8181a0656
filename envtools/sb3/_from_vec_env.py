"""An SB3 `VecEnv` as a Gymnasium vector env."""

from __future__ import annotations

from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv

from envtools._recording.vec_env import SB3Dialect
from envtools.sb3._dialect import require_vec_env
from envtools.vector._adapters import VecEnvAdapter


def from_vec_env(venv: VecEnv) -> VectorEnv:
    """Present an SB3 `VecEnv` as a same-step `gymnasium.vector.VectorEnv`.

    This is `envtools.as_vector_env`, except that an ending with no `terminal_observation` is not
    refused. It is taken as a termination, as SB3 takes it, with a warning.

    Args:
        venv: The `VecEnv`, with any wrappers.

    Returns:
        The vector env. It cannot reset only some of its envs, and closing it closes `venv`.
    """
    require_vec_env(venv)
    return VecEnvAdapter(venv, SB3Dialect(venv), stand_in=False)
