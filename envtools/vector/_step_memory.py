"""The memory that a vector env shares with its workers.

It is a file with no name, passed by descriptor, so nothing is left behind however a process ends.
It begins with each worker's running lane and doorbell, and grows by the arrays once the spaces are
known.
"""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from envtools._data import nest
from envtools._data.nest import Nest
from envtools._processes.doorbell import DOORBELL_BYTES
from envtools._recording.spaces import ARRAY_SPACES, space_spec
from envtools.vector._block import is_numeric

_LINE = 64  # each running lane and each array starts on a cache line of its own
_WORKER_BYTES = _LINE + DOORBELL_BYTES


class StepArrays(NamedTuple):
    """One step, as `[num_envs, ...]` arrays. Those that are None are pickled instead."""

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    has_final: np.ndarray  # the rows of `final_obs` that the parent has yet to take
    obs: Nest | None = None
    final_obs: np.ndarray | None = None
    action: np.ndarray | None = None


class StepMemory(NamedTuple):
    """The file, as a worker is told of it."""

    descriptor: int
    workers: int
    num_envs: int

    @classmethod
    def create(cls, workers: int, num_envs: int) -> StepMemory:
        """Open a new file. The caller must close its descriptor; what is mapped outlives that."""
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("envtools")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        return cls(descriptor, workers, num_envs)

    def map_running_lanes(self) -> list[memoryview]:
        """Map the `running_lane` of each worker's `Block`."""
        return [part[:8].cast("q") for part in self._map_workers()]

    def map_doorbells(self) -> list[memoryview]:
        """Map the memory of each worker's `Doorbell`."""
        return [part[_LINE:] for part in self._map_workers()]

    def map_arrays(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        lanes: slice = slice(None),
    ) -> StepArrays:
        """Map the arrays, or their rows for some `lanes`."""
        templates: dict[str, Any] = {
            "reward": np.zeros(0),
            "terminated": np.zeros(0, bool),
            "truncated": np.zeros(0, bool),
            "has_final": np.zeros(0, bool),
        }
        if is_numeric(observation_space):
            templates["obs"] = space_spec("obs", observation_space, ()).zeros(0)
        if isinstance(observation_space, ARRAY_SPACES) and observation_space.shape:
            templates["final_obs"] = templates["obs"]
        if isinstance(action_space, ARRAY_SPACES):
            templates["action"] = space_spec("action", action_space, ()).zeros(0)

        offsets = [self.workers * _WORKER_BYTES]
        for leaf in nest.leaves(templates):
            size = self.num_envs * leaf.itemsize * math.prod(leaf.shape[1:])
            offsets.append(offsets[-1] + math.ceil(size / _LINE) * _LINE)
        memory = self._map(offsets[-1])
        starts = iter(offsets)

        def place(leaf: np.ndarray) -> np.ndarray:
            shape = (self.num_envs, *leaf.shape[1:])
            return np.ndarray(shape, leaf.dtype, memory, next(starts))[lanes]

        return StepArrays(**{name: nest.apply(place, item) for name, item in templates.items()})

    def _map_workers(self) -> list[memoryview]:
        memory = memoryview(self._map(self.workers * _WORKER_BYTES))
        starts = range(0, len(memory), _WORKER_BYTES)
        return [memory[start : start + _WORKER_BYTES] for start in starts]

    def _map(self, size: int) -> mmap.mmap:
        if os.fstat(self.descriptor).st_size < size:
            os.ftruncate(self.descriptor, size)
        return mmap.mmap(self.descriptor, size)
