"""Vector environments that are fast, keep true final observations, and fail loudly."""

from envtools.vector._atari import make_atari
from envtools.vector._env import make_vec

__all__ = ["make_atari", "make_vec"]
