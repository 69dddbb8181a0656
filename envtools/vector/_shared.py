"""The memory that a vector env shares with its workers.

It is a file with no name, passed by descriptor, so nothing is left behind however a process ends.
It begins with a cursor for each worker, and grows by the arrays once the spaces are known.
"""

from __future__ import annotations

import mmap
import os
import tempfile
from typing import Any

import numpy as np
from gymnasium import spaces

from envtools._data import nest
from envtools._recording.spaces import ARRAY_SPACES, space_spec
from envtools.vector._block import is_numeric

_LINE = 64  # each cursor and array starts on a cache line of its own


def create(workers: int) -> int:
    """Return the descriptor of a new file with room for the cursors."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("envtools")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, workers * _LINE)
    return descriptor


def cursor(descriptor: int, rank: int) -> Any:
    """Map one worker's cursor, as a sequence of one integer."""
    return memoryview(mmap.mmap(descriptor, (rank + 1) * _LINE))[rank * _LINE :][:8].cast("q")


def arrays(
    descriptor: int,
    workers: int,
    num_envs: int,
    observation_space: spaces.Space[Any],
    action_space: spaces.Space[Any],
) -> dict[str, Any]:
    """Map the `[num_envs, ...]` arrays. `obs` and `action` are missing if they must be pickled."""
    empty: dict[str, Any] = {"reward": np.zeros(0)}
    empty["terminated"] = empty["truncated"] = np.zeros(0, bool)
    if is_numeric(observation_space):
        empty["obs"] = space_spec("obs", observation_space, ()).zeros(0)
    if isinstance(action_space, ARRAY_SPACES):
        empty["action"] = space_spec("action", action_space, ()).zeros(0)

    offsets = [workers * _LINE]
    for leaf in nest.leaves(empty):
        size = num_envs * leaf.itemsize * int(np.prod(leaf.shape[1:]))
        offsets.append(offsets[-1] + size + -size % _LINE)
    if os.fstat(descriptor).st_size < offsets[-1]:
        os.ftruncate(descriptor, offsets[-1])
    memory, starts = mmap.mmap(descriptor, offsets[-1]), iter(offsets)
    return nest.apply(
        lambda leaf: np.ndarray((num_envs, *leaf.shape[1:]), leaf.dtype, memory, next(starts)),
        empty,
    )
