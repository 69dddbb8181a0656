"""The parent's side of a vector env's workers: asking them, and naming the env that failed."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import select
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.vector import AutoresetMode

from envtools._data import nest
from envtools._processes import child, shipping
from envtools._processes.failure import Failure, WorkerError
from envtools.vector import _shared, _worker
from envtools.vector._block import Description, Infos, Stacker, Step

_CHECK_MILLISECONDS = 100


class _Worker(child.Child):
    """One process, and the lanes that it holds."""

    def __init__(self, rank: int, lanes: range, memory: int, descriptors: list[int]) -> None:
        self.rank, self.lanes = rank, lanes
        self._cursor = _shared.cursor(memory, rank)
        self._cursor[0] = -1
        super().__init__(_worker.main, [memory, *descriptors])

    def error(self, failure: Failure) -> WorkerError:
        lane, first, last = self._cursor[0], self.lanes[0], self.lanes[-1]
        self._cursor[0] = -1  # or the env would also be blamed for a later failure
        if lane < 0 and first != last:
            return failure.error(f"worker {self.rank}, with envs {first} to {last},", self.rank)
        return failure.error(f"env {max(lane, first)} in worker {self.rank}", self.rank)

    def _release(self) -> None:
        super()._release()
        self._cursor = [-1]


class Workers:
    """Does what a `Block` does, with a block in each of several processes."""

    def __init__(
        self,
        factories: Sequence[Callable[[], Any]],
        count: int,
        mode: AutoresetMode,
        timeout: float | None,
    ) -> None:
        edges = [len(factories) * rank // count for rank in range(count + 1)]
        blocks = [range(*pair) for pair in itertools.pairwise(edges)]
        parcels = [
            shipping.pack("env and its keywords", [factories[lane] for lane in block])
            for block in blocks
        ]

        self._timeout, self._owner = timeout, os.getpid()
        self._workers: list[_Worker] = []
        self._stop = weakref.finalize(self, child.stop, self._workers)
        self._failure = "they were closed"
        memory = _shared.create(count)
        try:
            builds = []
            for rank, (block, parcel) in enumerate(zip(blocks, parcels, strict=True)):
                self._workers.append(_Worker(rank, block, memory, parcel.descriptors))
                builds.append(pickle.dumps(("build", (parcel, block[0], mode, memory, rank))))
            self._found = _chained(self._ask(builds))
            observation_space, action_space = self._found[0][:2]
            self._stack = Stacker(observation_space)
            layout = (count, len(factories), observation_space, action_space)
            self._arrays = _shared.arrays(memory, *layout)
            self._ask_all("attach", *layout)
        except BaseException:
            self._stop()
            raise
        finally:
            os.close(memory)

    def describe(self) -> list[Description]:
        return self._found

    def reset(
        self, seeds: dict[int, int | None], options: dict[str, Any] | None
    ) -> tuple[Any, Infos]:
        replies = self._ask_all("reset", seeds, options, timeout=self._timeout)
        return self._obs(replies), _chained([reply[1] for reply in replies])

    def step(self, actions: Sequence[Any] | np.ndarray) -> Step:
        shared = self._arrays
        slot = shared.get("action")
        # Any other actions are pickled, so that an env sees them just as it would in process.
        if (
            slot is not None
            and type(actions) is np.ndarray
            and (actions.dtype, actions.shape) == (slot.dtype, slot.shape)
        ):
            self.check_usable()
            slot[...] = actions
            requests = [b""] * len(self._workers)
        else:
            parts = [actions[worker.lanes.start : worker.lanes.stop] for worker in self._workers]
            requests = [cloudpickle.dumps(("step", (part,))) for part in parts]
        replies = [reply for reply in self._ask(requests, self._timeout) if reply]
        return (
            self._obs(replies),
            shared["reward"].copy(),
            shared["terminated"].copy(),
            shared["truncated"].copy(),
            _chained([reply[1] for reply in replies]),
            _chained([reply[2] for reply in replies]),
        )

    def call(
        self, lanes: set[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[tuple[int, Any]]:
        return _chained(self._ask_all("call", lanes, name, args, kwargs, fatal=False))

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self._ask_all("set_attr", name, values, fatal=False)

    def close(self) -> None:
        """Close the envs and end the processes. Only an error from an env's `close` is raised."""
        try:
            if self._stop.alive and os.getpid() == self._owner:
                with contextlib.suppress(WorkerError):  # a worker that is dead or stuck
                    self._ask_all("close", timeout=child.CLOSE_SECONDS, fatal=False)
        finally:
            self._stop()
            self._arrays = {}

    def _obs(self, replies: list[Any]) -> Any:
        if "obs" in self._arrays:
            return nest.apply(np.ndarray.copy, self._arrays["obs"])
        return self._stack(_chained([reply[0] for reply in replies]))

    def check_usable(self) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError("this env was made before the process forked; make it in the child")
        if not self._stop.alive:
            raise WorkerError(f"the workers have stopped, so make a new env: {self._failure}")

    def _ask_all(
        self, method: str, *arguments: Any, timeout: float | None = None, fatal: bool = True
    ) -> list[Any]:
        request = cloudpickle.dumps((method, arguments))
        return self._ask([request] * len(self._workers), timeout, fatal)

    def _ask(
        self, requests: list[bytes], timeout: float | None = None, fatal: bool = True
    ) -> list[Any]:
        """Send each worker its request, and return their results.

        If an env raises and that is not `fatal`, its own error is raised and the workers live on.
        Anything else that goes wrong, Ctrl-C included, ends them: a late reply would otherwise be
        taken for the answer to the next request.
        """
        self.check_usable()
        try:
            replies = self._exchange(requests, timeout, fatal)
        except BaseException as error:
            self._failure = str(error).partition("\n")[0] or type(error).__name__
            self._stop()
            self._arrays = {}
            raise
        for worker, (failure, _) in zip(self._workers, replies, strict=True):
            if failure:
                remote = worker.error(failure)
                original, remote.__cause__ = remote.__cause__, None
                if isinstance(original, Exception):
                    raise original from remote
                raise remote
        return [result for _, result in replies]

    def _exchange(self, requests: list[bytes], timeout: float | None, fatal: bool) -> list[Any]:
        waiting, poller = {}, select.poll()
        for worker, request in zip(self._workers, requests, strict=True):
            try:
                worker.channel.send(request)
            except OSError:
                raise worker.error(worker.death()) from None
            waiting[worker.channel.fileno()] = worker
            poller.register(worker.channel, select.POLLIN)
        replies: list[Any] = [None] * len(requests)
        started = time.monotonic()
        while waiting:
            ready = poller.poll(_CHECK_MILLISECONDS)
            for descriptor, _ in ready:
                poller.unregister(descriptor)
                worker = waiting.pop(descriptor)
                try:
                    reply = worker.channel.receive()
                except (EOFError, OSError):
                    raise worker.error(worker.death()) from None
                failure, _ = replies[worker.rank] = pickle.loads(reply) if reply else (None, None)
                if failure and fatal:
                    raise worker.error(failure)
            for worker in () if ready else waiting.values():
                if worker.process.poll() is not None:  # a fork of it may hold the pipe open
                    raise worker.error(worker.death())
                if timeout is not None and time.monotonic() - started > timeout:
                    raise worker.error(worker.stall(f"did not answer within {timeout:g} s"))
        return replies


def _chained(lists: list[Any]) -> list[Any]:
    return [item for items in lists for item in items]
