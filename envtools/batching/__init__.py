"""Minibatches of a rollout, and batches of episodes of any length, with little padding.

The iterators are lazy, and drop nothing. `compare` tells which strategy suits your episode lengths.
Padding repeats real data, so a model can take it. A batch of episodes has no recurrent `state`.
"""

from envtools.batching._episodes import episodes
from envtools.batching._grouping import compare
from envtools.batching._minibatches import (
    attention_mask,
    concatenate,
    lane_batches,
    minibatches,
    positions,
)
from envtools.batching._strategies import bucket, chunk_and_shuffle, pack, pad, windows
from envtools.batching._streams import interleave, prefetch

__all__ = [
    "attention_mask",
    "bucket",
    "chunk_and_shuffle",
    "compare",
    "concatenate",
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
