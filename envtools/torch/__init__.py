"""Chunks and transitions as tensors, and losses that leave out invalid rows."""

from envtools._data.checks import require

require("torch", "torch")

from envtools.torch._tensors import masked_mean, to_torch  # noqa: E402

__all__ = ["masked_mean", "to_torch"]
