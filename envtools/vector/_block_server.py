"""A worker's side of `make_vec`: a block of envs whose arrays go through shared memory."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import pickle
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from envtools._data import nest
from envtools._data.nest import Nest
from envtools._envs.spaces import ARRAY_SPACES, space_spec
from envtools._processes import protocol
from envtools._processes.channel import DOORBELL_BYTES, Channel, Doorbell
from envtools._processes.serialization import Payload, seed_everything, seed_for
from envtools.vector._base import Final
from envtools.vector._block import Actions, Block, Description, Infos, Method, is_numeric

# The memory that a vector env shares with its workers.
#
# It is a file with no name, passed by descriptor, so nothing is left behind however a process ends.
# It begins with each worker's running lane and doorbell, and grows by the arrays once the spaces
# are known.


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


# Getting infos out of a worker when some of their values do not survive pickling.


def pickled_apart(info: dict[Any, Any]) -> dict[Any, Any]:
    """Return a dict that unpickles as `info`, with a note in place of each value that cannot."""
    result: dict[Any, Any] = {}
    for key, value in info.items():
        if isinstance(value, dict):
            result[key] = pickled_apart(value)
        else:
            result[key] = _Parcel(key, value)
    return result


class _Parcel:
    """One value of an info, whose failure to travel stops no other."""

    def __init__(self, key: object, value: object) -> None:
        self._key = key
        self._value = value

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        kind = type(self._value).__name__
        try:
            return _open, (cloudpickle.dumps(self._value), self._key, kind)
        except Exception:
            return _note, (self._key, kind)


def _open(pickled: bytes, key: object, kind: str) -> object:
    try:
        return pickle.loads(pickled)
    except Exception:
        return _note(key, kind)


def _note(key: object, kind: str) -> str:
    note = f"<{kind} left in its worker>"
    warnings.warn(
        f"the info key {key!r} holds a value that does not survive pickling, so {note!r} takes "
        "its place; to read it, make it picklable or pass workers=0",
        RuntimeWarning,
        stacklevel=1,
    )
    return note


# Spreading workers over the cores, when there is exactly one core for each.
#
# The parent and its workers all stay awake between quick steps. To Linux, two workers on one core
# and the waiting parent on another look as well balanced as anything else, so it leaves them there,
# and every step takes twice as long. Each worker therefore goes to a core of its own now and then.
# It is not pinned: the system may move it again, and whatever an env starts may use every core.


_RETURN_SECONDS = 0.01


class HomeCore:
    """The core of worker `rank`, out of so many `workers`."""

    def __init__(self, rank: int, workers: int) -> None:
        self._rank = rank
        self._workers = workers
        self._due = 0.0

    def return_if_due(self) -> None:
        """Move the calling thread to the core, unless that was done a moment ago."""
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + _RETURN_SECONDS
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            cores = sorted(os.sched_getaffinity(0))
            if len(cores) == self._workers:
                os.sched_setaffinity(0, [cores[self._rank]])
                os.sched_setaffinity(0, cores)


# The observations, infos and finals that do not go through shared memory. A named tuple would have
# its class pickled on every step.
Unshared = tuple[list[object], Infos, list[Final]]


class BlockServer:
    """The handler that holds a `Block`."""

    _block: Block
    _unshared: Unshared  # of the last reset or step

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._home: HomeCore | None = None

    def build(
        self,
        payload: Payload,
        lanes: range,
        mode: AutoresetMode,
        memory: StepMemory,
        rank: int,
        allows_loss: bool,
        has_doorbell: bool,
    ) -> list[Description]:
        os.set_inheritable(memory.descriptor, False)
        if has_doorbell:
            bell = memory.map_doorbells()[rank]
            self._channel.doorbell = Doorbell(bell, self._channel.descriptor, is_parent=False)
            self._home = HomeCore(rank, memory.workers)
        self._memory = memory
        self._lanes = slice(lanes.start, lanes.stop)
        running_lane = memory.map_running_lanes()[rank]
        self._block = Block(payload.load(), mode, lanes.start, running_lane, allows_loss)
        return self._block.describe()

    def attach(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> None:
        """Map the shared arrays, once the parent has made room for them."""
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
        if self._home is not None:
            self._home.return_if_due()
        arrays = self._arrays
        if actions is None:
            assert arrays.action is not None
            actions = arrays.action.copy()  # an env may keep its action
        obs, reward, terminated, truncated, infos, finals = self._block.step(actions)
        arrays.reward[...] = reward
        arrays.terminated[...] = terminated
        arrays.truncated[...] = truncated
        return self._share(obs, infos, finals)

    def resend(self) -> Unshared:
        """Return what the last reset or step could not share, with each info value packed apart."""
        obs, infos, finals = self._unshared
        infos = [(lane, pickled_apart(info)) for lane, info in infos]
        finals = [(lane, final_obs, pickled_apart(info)) for lane, final_obs, info in finals]
        return obs, infos, finals

    def call(
        self, lanes: set[int], name: Method, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> dict[int, Any]:
        return self._block.call(lanes, name, args, kwargs)

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        self._block.set_attr(name, values)

    def close(self) -> None:
        if hasattr(self, "_block"):
            self._block.close()

    def _share(self, obs: Any, infos: Infos, finals: list[Final]) -> bytes | None:
        """Put the observations into shared memory if they fit, and pickle whatever is left."""
        if self._arrays.obs is not None:
            nest.put(self._arrays.obs, ..., obs)
            obs = []
        if finals:
            finals = [final for final in finals if not self._share_final(*final)]
        self._unshared = (obs, infos, finals)
        if not (obs or infos or finals):
            return None
        try:
            return cloudpickle.dumps(self._unshared)
        except Exception:
            return b""  # which the parent cannot load, so it asks for `resend`

    def _share_final(self, lane: int, obs: object, info: dict[str, Any]) -> bool:
        """Put an ending into shared memory if it is just an array, and tell whether it was."""
        arrays = self._arrays
        if info or arrays.final_obs is None or type(obs) is not np.ndarray:
            return False
        if obs.dtype != arrays.final_obs.dtype:  # a final observation keeps the env's own dtype
            return False
        row = lane - self._lanes.start
        arrays.final_obs[row] = obs
        arrays.has_final[row] = True
        return True


def main(channel: Channel) -> None:
    protocol.serve(channel, BlockServer(channel))
