"""A worker's side of `make_vec`: a block of envs whose arrays go through shared memory.

That memory begins with a header for each worker, and grows once the spaces are known:

    | running lane, doorbell | ... | the arrays of `StepArrays`, with a row for each env |

Whatever does not fit these arrays is pickled into the reply. A step that leaves nothing over is an
empty request and an empty reply, which is the quick case.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import time
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from envtools._data import nest
from envtools._data.nest import Nest
from envtools._data.spec import ARRAY_SPACES, spec_of
from envtools._processes.channel import DOORBELL_BYTES, Doorbell
from envtools._processes.protocol import Handler
from envtools._processes.serialization import Payload, seed_everything, seed_for
from envtools._system import SharedMemory
from envtools.vector._base import Final
from envtools.vector._block import Actions, Block, Description, Infos, LaneFunctions, is_numeric

_LINE = 64  # each running lane and each array starts on a cache line of its own
_HEADER_BYTES = _LINE + DOORBELL_BYTES
_RETURN_SECONDS = 0.01  # how often a worker goes back to its own core

# The observations, infos and finals that do not go through shared memory. A named tuple would have
# its class pickled on every step.
Unshared = tuple[list[object], Infos, list[Final]]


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
    """The memory, as a worker is told of it."""

    shared: SharedMemory
    workers: int
    num_envs: int
    has_doorbells: bool  # the headers' doorbells are in use

    def map_headers(self) -> list[tuple[memoryview, memoryview]]:
        """Map, for each worker, the `running_lane` of its `Block` and its `Doorbell`'s memory."""
        memory = memoryview(self.shared.map(self.workers * _HEADER_BYTES))
        return [
            (memory[start : start + 8].cast("q"), memory[start + _LINE : start + _HEADER_BYTES])
            for start in range(0, len(memory), _HEADER_BYTES)
        ]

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
            templates["obs"] = spec_of("obs", observation_space, ()).zeros(0)
        if isinstance(observation_space, ARRAY_SPACES) and observation_space.shape:
            templates["final_obs"] = templates["obs"]
        if isinstance(action_space, ARRAY_SPACES):
            templates["action"] = spec_of("action", action_space, ()).zeros(0)

        offsets = [self.workers * _HEADER_BYTES]
        for leaf in nest.leaves(templates):
            size = self.num_envs * leaf.itemsize * math.prod(leaf.shape[1:])
            offsets.append(offsets[-1] + math.ceil(size / _LINE) * _LINE)
        memory = self.shared.map(offsets[-1])
        starts = iter(offsets)

        def place(leaf: np.ndarray) -> np.ndarray:
            shape = (self.num_envs, *leaf.shape[1:])
            return np.ndarray(shape, leaf.dtype, memory, next(starts))[lanes]

        return StepArrays(**{name: nest.apply(place, item) for name, item in templates.items()})


class BlockServer(Handler):
    """The handler that holds a `Block`. A `WorkerGroup` asks for `build` and `attach` first."""

    def build(
        self, payload: Payload, lanes: range, mode: AutoresetMode, memory: StepMemory, rank: int
    ) -> list[Description]:
        """Make the envs of `lanes`, and describe them."""
        self._memory = memory
        self._rank = rank
        self._return_due = 0.0
        self._lanes = slice(lanes.start, lanes.stop)
        running_lane, bell = memory.map_headers()[rank]
        if memory.has_doorbells:
            self._channel.doorbell = Doorbell(bell, self._channel.descriptor, is_parent=False)
        self._block = Block(payload.load(), mode, lanes.start, running_lane)
        self._resources.callback(self._block.close)
        return self._block.descriptions

    def attach(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> None:
        """Map the shared arrays. The spaces are env 0's, as equal dicts may differ in order."""
        self._arrays = self._memory.map_arrays(observation_space, action_space, self._lanes)
        if self._arrays.obs is None:
            self._block.stack = list  # the parent batches them

    def reset(self, seeds: dict[int, int | None], options: dict[str, Any] | None) -> bytes | None:
        # Many envs draw from the global generators, and those of a worker serve only its envs.
        own_seeds = [seeds.get(lane) for lane in range(self._lanes.start, self._lanes.stop)]
        given = [seed for seed in own_seeds if seed is not None]
        if given:
            seed_everything(seed_for(*given))
        obs, infos = self._block.reset(seeds, options)
        return self._share(obs, infos, [])

    def step(self, actions: Actions | None = None) -> bytes | None:
        """Step with `actions`, or with those in shared memory."""
        if self._channel.doorbell is not None and time.monotonic() >= self._return_due:
            self._return_to_own_core()
        arrays = self._arrays
        if actions is None:
            assert arrays.action is not None
            actions = arrays.action.copy()  # an env may keep its action
        obs, reward, terminated, truncated, infos, finals = self._block.step(actions)
        arrays.reward[...] = reward
        arrays.terminated[...] = terminated
        arrays.truncated[...] = truncated
        return self._share(obs, infos, finals)

    def resend(self) -> tuple[Unshared, dict[object, str]]:
        """Return what the last reset or step could not share, less what cannot be pickled.

        Returns:
            That, with a note in place of each such info value, and those notes by their keys.
        """
        obs, infos, finals = self._unshared
        notes: dict[object, str] = {}
        infos = [(lane, _picklable(info, notes)) for lane, info in infos]
        finals = [(lane, final_obs, _picklable(info, notes)) for lane, final_obs, info in finals]
        return (obs, infos, finals), notes

    def apply(self, functions: LaneFunctions) -> dict[int, Any]:
        return self._block.apply(functions)

    def _share(self, obs: Any, infos: Infos, finals: list[Final]) -> bytes | None:
        """Put the observations into shared memory if they fit, and pickle whatever is left."""
        arrays = self._arrays
        if arrays.obs is not None:
            nest.put(arrays.obs, ..., obs)
            obs = []
        other_finals = []
        rows = arrays.final_obs
        for lane, final_obs, info in finals:
            # A final observation keeps the env's own dtype, which may not be that of its space.
            is_array = type(final_obs) is np.ndarray
            if is_array and rows is not None and final_obs.dtype == rows.dtype and not info:
                rows[lane - self._lanes.start] = final_obs
                arrays.has_final[lane - self._lanes.start] = True
            else:
                other_finals.append((lane, final_obs, info))
        self._unshared: Unshared = (obs, infos, other_finals)
        if not (obs or infos or other_finals):
            return None
        try:
            return cloudpickle.dumps(self._unshared)
        except Exception:
            return b""  # which the parent cannot load, so it asks for `resend`

    def _return_to_own_core(self) -> None:
        """Spread the workers over the cores, if there is exactly one core for each.

        The parent and its workers all stay awake between quick steps. To Linux, two workers on one
        core and the waiting parent on another look as well balanced as anything else, so it leaves
        them there, and every step takes twice as long. A worker is not pinned, so that whatever an
        env starts may use every core.
        """
        self._return_due = time.monotonic() + _RETURN_SECONDS
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            cores = sorted(os.sched_getaffinity(0))
            if len(cores) == self._memory.workers:
                os.sched_setaffinity(0, [cores[self._rank]])
                os.sched_setaffinity(0, cores)


def _picklable(info: dict[Any, Any], notes: dict[object, str]) -> dict[Any, Any]:
    """Copy `info`, with a note in place of each value that does not survive pickling."""
    result = dict(info)
    for key, value in info.items():
        if isinstance(value, dict):
            result[key] = _picklable(value, notes)
            continue
        try:
            pickle.loads(cloudpickle.dumps(value))
        except Exception:
            result[key] = notes[key] = f"<{type(value).__name__} left in its worker>"
    return result
