"""Buffers that turn chunks into n-step transitions."""

from envtools.buffers._nstep import NStepBuffer

__all__ = ["NStepBuffer"]
