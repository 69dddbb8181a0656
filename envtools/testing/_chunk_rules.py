"""`assert_chunk`: the rules that can be read off one chunk."""

from __future__ import annotations

from typing import Any

import numpy as np

from envtools._data import boundary, nest
from envtools._data.assembly import checked_chunk, numpy_chunk
from envtools._data.chunk import Chunk

__tracebackhide__ = __unittest = True


def assert_chunk(chunk: Chunk[Any]) -> None:
    """Raise an `AssertionError`, naming the rule and the first cell, if `chunk` breaks a rule.

    It checks shapes and dtypes; that some row is valid; that invalid rows have no reward and no
    flags; that `reset` follows every ending; that no valid row has a NaN in its observations,
    action or reward; and that within an episode, `next_obs` is the next row's `obs`.

    Args:
        chunk: Any chunk, of arrays or of tensors.
    """
    try:
        chunk = numpy_chunk("chunk", chunk)
        checked_chunk("chunk", chunk)  # for the shapes. It would mend a dtype, so its result goes
    except (TypeError, ValueError) as error:
        raise AssertionError(str(error)) from None
    for name in ("reward", "terminated", "truncated", "reset", "valid"):
        dtype = "float32" if name == "reward" else "bool"
        if getattr(chunk, name).dtype != dtype:
            raise AssertionError(f"{name} must be {dtype}, got {getattr(chunk, name).dtype}")

    valid = chunk.valid
    ended = chunk.terminated | chunk.truncated
    if not valid.any():
        raise AssertionError("a chunk must have a valid row")
    _nowhere(~valid & (chunk.reward != 0), "an invalid row must have reward 0")
    _nowhere(~valid & (ended | chunk.reset), "an invalid row must have no flags")
    # A lane owes a reset from an ending up to its next valid row, however much filler lies between.
    owed = np.zeros(chunk.shape, bool)
    for t in range(1, len(valid)):
        owed[t] = np.where(valid[t - 1], ended[t - 1], owed[t - 1])
    _nowhere(owed & valid & ~chunk.reset, "the first valid row after an ending must have reset set")
    for name in ("obs", "action", "reward", "next_obs"):  # in extras, a NaN may mean "absent"
        for path, leaf in nest.named_leaves(getattr(chunk, name), name):
            if leaf.dtype.kind == "f":
                has_nan = np.isnan(leaf).any(axis=tuple(range(2, leaf.ndim)))
                _nowhere(valid & has_nan, f"a valid row must have no NaN in {path}")
    following = nest.apply(lambda x: np.roll(x, -1, axis=0), chunk.obs)
    linked = boundary.links(valid, chunk.terminated, chunk.truncated, chunk.reset)
    jumps = nest.differs(chunk.next_obs, following, 2)
    _nowhere(linked & jumps, "within an episode, next_obs must be the next row's obs")


def _nowhere(broken: np.ndarray, rule: str) -> None:
    if broken.any():
        row, lane = np.argwhere(broken)[0]
        raise AssertionError(f"{rule}, but see row {row} of lane {lane}")
