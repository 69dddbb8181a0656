"""Buffers that turn chunks into n-step transitions, and keep them for replay."""

from envtools.buffers._nstep import NStepBuffer
from envtools.buffers._replay import ReplayBuffer

__all__ = ["NStepBuffer", "ReplayBuffer"]
