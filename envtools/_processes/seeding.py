"""Giving a child process random numbers that repeat, and are its own."""

from __future__ import annotations

import random
import sys

import numpy as np


def seed_for(seed: int | None, *key: int) -> int:
    """Derive a 31-bit seed. Vector envs add the lane to it, so `seed + rank` would repeat."""
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 1)


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and, if it is loaded, torch."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
