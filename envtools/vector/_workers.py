"""The parent's side of the worker processes: starting them, asking them, and ending them.

Workers are new interpreters, not forks, so threads in the parent cannot hang them. Unlike
`multiprocessing`'s, they do not import the user's script again, and a daemon process may have them.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import select
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from envtools._data import nest
from envtools.vector import _shared
from envtools.vector._block import Description, Infos, Stacker, Step

_START = "import sys; sys.path[:] = sys.argv[4:]; from envtools.vector._worker import main; main()"
# Nothing is ever written to a guard, so its `read` returns when the parent is gone. It is a process
# because a thread in the worker could not run while a stuck env holds the GIL.
_GUARD = 'read line; command -p sleep 2; kill -s KILL -- "-$0"'
_CLOSE_SECONDS = 10.0  # for the envs to close, which may mean writing a video
_ABORT_SECONDS = 1.0  # the same, after a failure
_CHECK_MILLISECONDS = 100


class WorkerError(RuntimeError):
    """A worker process raised, exited, was killed or stalled.

    The message says where, and holds the remote traceback if there is one. `__cause__` is the
    original error, if that could be pickled.
    """


class _Worker:
    """One process, the lanes that it holds, and a guard that kills it if the parent dies."""

    def __init__(self, rank: int, lanes: range, memory: int) -> None:
        self.rank, self.lanes = rank, lanes
        self._cursor = _shared.cursor(memory, rank)
        self._cursor[0] = -1
        self.connection, theirs = Pipe()
        watched, self._lifeline = Pipe(duplex=False)
        _LIVE.add(self)
        with theirs, watched:
            passed = (theirs.fileno(), memory)
            # In a session of its own, a worker leaves Ctrl-C to the parent, and can be killed
            # together with any processes that its envs have started.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, (*passed, rank, *sys.path))],
                pass_fds=passed,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, str(self.process.pid)],
                stdin=watched.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def error(self, what: str) -> WorkerError:
        lane, first, last = self._cursor[0], self.lanes[0], self.lanes[-1]
        self._cursor[0] = -1  # or the env would also be blamed for a later failure
        if lane < 0 and first != last:
            return WorkerError(f"worker {self.rank}, with envs {first} to {last}, {what}")
        return WorkerError(f"env {max(lane, first)} in worker {self.rank} {what}")

    def death(self) -> WorkerError:
        try:
            code = self.process.wait(_ABORT_SECONDS)
        except subprocess.TimeoutExpired:
            return self.error("closed its connection")
        if code >= 0:
            return self.error(f"exited with code {code}")
        name = next((known.name for known in signal.Signals if known == -code), -code)
        return self.error(f"was killed by signal {name}")

    def raised(self, summary: str, remote: str, pickled: bytes) -> WorkerError:
        error = self.error(f"raised {summary}\n\nRemote {remote.rstrip()}")
        with contextlib.suppress(Exception):
            error.__cause__ = pickle.loads(pickled)
        return error

    def kill(self) -> None:
        """End the process with all that its envs have started, and then the guard."""
        for process in (self.process, self._guard):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self.release()

    def release(self) -> None:
        """Close this process's descriptors."""
        self.connection.close()
        self._lifeline.close()
        self._cursor = [-1]


_LIVE: weakref.WeakSet[_Worker] = weakref.WeakSet()


def _release_all() -> None:
    """Close a fork's copies of the pipes, which would hide the parent's death from its workers."""
    for worker in _LIVE:
        worker.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_all)


def _stop(workers: list[_Worker], owner: int) -> None:
    """End the processes: they get a moment to close their envs, and are then killed."""
    if os.getpid() != owner:  # a fork of the owner has copies of these objects, but no say
        return
    deadline = time.monotonic() + _ABORT_SECONDS
    try:
        for worker in workers:
            worker.connection.close()
        for worker in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(0.0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            worker.kill()


class Workers:
    """Does what a `Block` does, with a block in each of several processes."""

    def __init__(
        self,
        factories: Sequence[Callable[[], Any]],
        count: int,
        mode: AutoresetMode,
        timeout: float | None,
    ) -> None:
        if os.name != "posix":
            raise NotImplementedError(f"workers={count} needs Linux or macOS; use workers=0")
        edges = [len(factories) * rank // count for rank in range(count + 1)]
        blocks = [range(*pair) for pair in itertools.pairwise(edges)]
        specs = _registered_specs()
        builds = [
            ("build", (_pickled(factories, block), block[0], mode, specs)) for block in blocks
        ]

        self._timeout, self._owner = timeout, os.getpid()
        self._workers: list[_Worker] = []
        self._stop = weakref.finalize(self, _stop, self._workers, self._owner)
        self._failure = "they were closed"
        memory = _shared.create(count)
        try:
            for rank, block in enumerate(blocks):
                self._workers.append(_Worker(rank, block, memory))
            self._found = _chained(self._ask([pickle.dumps(build) for build in builds]))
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
                    self._ask_all("close", timeout=_CLOSE_SECONDS, fatal=False)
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
                remote = worker.raised(*failure)
                original, remote.__cause__ = remote.__cause__, None
                if isinstance(original, Exception):
                    raise original from remote
                raise remote
        return [result for _, result in replies]

    def _exchange(self, requests: list[bytes], timeout: float | None, fatal: bool) -> list[Any]:
        waiting, poller = {}, select.poll()
        for worker, request in zip(self._workers, requests, strict=True):
            try:
                worker.connection.send_bytes(request)
            except OSError:
                raise worker.death() from None
            waiting[worker.connection.fileno()] = worker
            poller.register(worker.connection, select.POLLIN)
        replies: list[Any] = [None] * len(requests)
        started = time.monotonic()
        while waiting:
            ready = poller.poll(_CHECK_MILLISECONDS)
            for descriptor, _ in ready:
                poller.unregister(descriptor)
                worker = waiting.pop(descriptor)
                try:
                    reply = worker.connection.recv_bytes()
                except (EOFError, OSError):
                    raise worker.death() from None
                failure, _ = replies[worker.rank] = pickle.loads(reply) if reply else (None, None)
                if failure and fatal:
                    raise worker.raised(*failure)
            for worker in () if ready else waiting.values():
                if worker.process.poll() is not None:  # a fork of it may hold the pipe open
                    raise worker.death()
                if timeout is not None and time.monotonic() - started > timeout:
                    raise worker.error(f"did not answer within {timeout:g} s")
        return replies


def _chained(lists: list[Any]) -> list[Any]:
    return [item for items in lists for item in items]


def _pickled(factories: Sequence[Callable[[], Any]], block: range) -> bytes:
    try:
        return cloudpickle.dumps([factories[lane] for lane in block])
    except Exception as error:
        raise TypeError(
            f"env and its keywords must be picklable to reach a worker, but: {error}. Create such "
            "things inside the function, or use workers=0"
        ) from error


def _registered_specs() -> dict[str, bytes]:
    """Pickle the registry, so that ids which the user's script registered work in a worker."""
    specs = {}
    for env_id, spec in gymnasium.registry.items():
        with contextlib.suppress(Exception):
            specs[env_id] = cloudpickle.dumps(spec)
    return specs
