"""Batches of episodes of any length, with masks and with little padding.

The iterators are lazy, and drop nothing: the last batch is padded. `compare` tells which strategy
suits your episode lengths.
"""

from envtools.batching._compare import compare
from envtools.batching._episodes import episodes
from envtools.batching._strategies import bucket, chunk_and_shuffle, pack, pad
from envtools.batching._streams import interleave, prefetch

__all__ = [
    "bucket",
    "chunk_and_shuffle",
    "compare",
    "episodes",
    "interleave",
    "pack",
    "pad",
    "prefetch",
]
