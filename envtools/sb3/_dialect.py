"""Decoding the steps of a `VecEnv` for SB3's algorithms."""

from __future__ import annotations

from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecEnv

from envtools._data import checks
from envtools._recording.decoder import Decoder
from envtools._recording.vec_env import (
    Infos,
    SB3Dialect,
    delivered_space,
    flags,
    keeps_filler,
    refuse_filler,
)

__all__ = ["Infos", "flags", "keeps_filler", "require_vec_env", "vec_env_decoder"]


def require_vec_env(venv: object) -> None:
    """Refuse anything but a `VecEnv` on which every step is a real one."""
    if not isinstance(venv, VecEnv):
        raise TypeError(f"venv must be an SB3 VecEnv, got {checks.brief(venv)}")
    refuse_filler(venv)


def vec_env_decoder(venv: VecEnv) -> Decoder:
    """Return a decoder that takes up a `VecEnv` where it now stands."""
    mode = AutoresetMode.NEXT_STEP if keeps_filler(venv) else AutoresetMode.SAME_STEP
    decoder = Decoder(SB3Dialect(venv), mode, delivered_space(venv), venv.num_envs)
    if mode is AutoresetMode.NEXT_STEP:
        decoder.waiting = venv.unwrapped.pending  # type: ignore[attr-defined]
    return decoder
