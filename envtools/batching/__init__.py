"""Minibatches of a rollout, and batches of episodes of any length, with little padding.

The iterators are lazy, and drop nothing. `compare` tells which strategy suits your episode lengths.
"""

from envtools.batching._compare import compare
from envtools.batching._episodes import episodes
from envtools.batching._minibatches import lane_batches, minibatches
from envtools.batching._positions import attention_mask, positions
from envtools.batching._strategies import bucket, chunk_and_shuffle, pack, pad
from envtools.batching._streams import interleave, prefetch
from envtools.batching._windows import windows

__all__ = [
    "attention_mask",
    "bucket",
    "chunk_and_shuffle",
    "compare",
    "episodes",
    "interleave",
    "lane_batches",
    "minibatches",
    "pack",
    "pad",
    "positions",
    "prefetch",
    "windows",
]
