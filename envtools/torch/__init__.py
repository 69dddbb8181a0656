"""Chunks as tensors, masked losses, RNNs across resets, and a model shared between processes."""

from envtools._data import checks as _checks

_checks.require("torch", "torch")

from envtools.torch._shared_optimizer import SharedAdam, move_gradients  # noqa: E402
from envtools.torch._tensors import masked_mean, to_torch  # noqa: E402
from envtools.torch._unroll import unroll  # noqa: E402

__all__ = ["SharedAdam", "masked_mean", "move_gradients", "to_torch", "unroll"]
