"""Buffers that turn chunks into n-step transitions, and keep them for replay."""

from envtools.buffers._archive import _named_tuple as _named_tuple  # pickles find it here
from envtools.buffers._nstep import NStepBuffer
from envtools.buffers._replay import ReplayBuffer

__all__ = ["NStepBuffer", "ReplayBuffer"]
