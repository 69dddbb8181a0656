"""The parent's side of a vector env's workers: asking them, and naming the env that failed."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AutoresetMode

from envtools._data import nest
from envtools._processes import child
from envtools._processes.channel import HAS_DOORBELLS, Doorbell
from envtools._processes.child import Worker, replies
from envtools._processes.failure import Failure, WorkerError
from envtools._processes.protocol import PLAIN_STEP, StallTimer, encode_request
from envtools._processes.serialization import serialize
from envtools._system import SHARES_SESSION, SharedMemory, usable_cores
from envtools.vector._block import NO_LANE, BlockStep, Infos, LaneFunctions, Stacker
from envtools.vector._block_server import BlockServer, StepArrays, StepMemory, Unshared


class WorkerGroup:
    """Does what a `Block` does, with a block in each of several processes.

    Args:
        factories: A function that makes each env.
        mode: The autoreset mode.
        count: How many workers share the envs.
        timeout: The seconds that a `step` or `reset` may take, or None.
    """

    def __init__(
        self,
        factories: Sequence[Callable[[], object]],
        mode: AutoresetMode,
        count: int,
        timeout: float | None,
    ) -> None:
        edges = [len(factories) * rank // count for rank in range(count + 1)]
        self._lanes = [range(start, stop) for start, stop in itertools.pairwise(edges)]
        self._timeout = timeout
        self._owner = os.getpid()
        self._workers: list[Worker] = []
        self._stop_workers = weakref.finalize(self, child.stop_all, self._workers)
        self._why_stopped = "they were closed"
        self._arrays: Any = None  # the `StepArrays`, while the workers run

        # A process that stays awake without a core of its own takes time from one that has work.
        # The parent can do without one, if its yields pass its core to a worker.
        cores = usable_cores()
        has_doorbells = HAS_DOORBELLS and count <= cores
        watches = count < cores or SHARES_SESSION

        memory = StepMemory(SharedMemory(), count, len(factories), has_doorbells)
        try:
            self._headers = memory.map_headers()
            builds = []
            for rank, lanes in enumerate(self._lanes):
                payload = serialize("env and its keywords", factories[lanes.start : lanes.stop])
                worker = Worker(BlockServer, rank, memory.shared.handles + payload.handles, {})
                self._workers.append(worker)
                running_lane, bell = self._headers[rank]
                running_lane[0] = NO_LANE
                if has_doorbells:
                    worker.channel.doorbell = Doorbell(
                        bell, worker.channel.descriptor, is_parent=True, watches=watches
                    )
                builds.append(encode_request("build", payload, lanes, mode, memory, rank))
            self.descriptions = list(itertools.chain.from_iterable(self._ask(builds)))
            first = self.descriptions[0]
            self._stack = Stacker(first.observation_space)
            self._arrays = memory.map_arrays(first.observation_space, first.action_space)
            self._ask_all("attach", first.observation_space, first.action_space)
        except BaseException:
            self._stop()
            raise
        finally:
            memory.shared.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an env with workers cannot be pickled or copied; for a checkpoint, use the "
            "Collector's state_dict(), and for another process, make the env there"
        )

    def reset(
        self, seeds: dict[int, int | None], options: dict[str, Any] | None
    ) -> tuple[Any, Infos]:
        pickles = self._ask_all("reset", seeds, options, timeout=self._timeout)
        obs, _, _, _, infos, _ = self._gather(pickles)
        return obs, infos

    def step(self, actions: Any) -> BlockStep:
        self.check_usable()  # a fork must not write to its parent's memory
        shared = self._arrays.action
        # Actions go through shared memory only if an env would get just the same in process.
        both_arrays = shared is not None and type(actions) is np.ndarray
        if both_arrays and actions.dtype == shared.dtype and actions.shape == shared.shape:
            shared[...] = actions
            requests = [PLAIN_STEP] * len(self._workers)
        else:
            requests = [
                encode_request("step", actions[lanes.start : lanes.stop]) for lanes in self._lanes
            ]
        return self._gather(self._ask(requests, self._timeout))

    def apply(self, functions: LaneFunctions) -> dict[int, Any]:
        results = {}
        for part in self._ask_all("apply", functions, fatal=False):
            results.update(part)
        return results

    def close(self) -> None:
        """Close the envs and end the processes. Only an error from an env's `close` is raised."""
        try:
            if self._stop_workers.alive and os.getpid() == self._owner:
                with contextlib.suppress(WorkerError):  # a worker that is dead or stuck
                    self._ask_all("close", timeout=child.CLOSE_SECONDS, fatal=False)
        finally:
            self._stop()

    def check_usable(self) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError("this env was made before the process forked; make it in the child")
        if not self._stop_workers.alive:
            raise WorkerError(f"the workers have stopped, so make a new env: {self._why_stopped}")

    def _gather(self, pickles: list[bytes | None]) -> BlockStep:
        """Copy a step out of shared memory, and join to it what the workers sent."""
        arrays: StepArrays = self._arrays
        observations = []
        infos = []
        finals = []
        try:
            parts = [pickle.loads(pickled) for pickled in pickles if pickled is not None]
        except Exception:  # an info holds something like a lock or a generator
            parts = self._ask_again()
        for worker_obs, worker_infos, worker_finals in parts:
            observations += worker_obs
            infos += worker_infos
            finals += worker_finals
        if arrays.final_obs is not None:
            for lane in arrays.has_final.nonzero()[0].tolist():
                finals.append((lane, arrays.final_obs[lane].copy(), {}))
                arrays.has_final[lane] = False
        if arrays.obs is None:
            obs = self._stack(observations)
        else:
            obs = nest.apply(np.ndarray.copy, arrays.obs)
        reward = arrays.reward.copy()
        return obs, reward, arrays.terminated.copy(), arrays.truncated.copy(), infos, finals

    def _ask_again(self) -> list[Unshared]:
        """Get what each worker could not share, less the info values that cannot be pickled."""
        resent = self._ask_all("resend", timeout=self._timeout)
        for _, notes in resent:
            for key, note in notes.items():
                warnings.warn(
                    f"the info key {key!r} holds a value that does not survive pickling, so "
                    f"{note!r} takes its place; to read it, make it picklable or pass workers=0",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return [unshared for unshared, _ in resent]

    def _ask_all(
        self, method: str, *arguments: object, timeout: float | None = None, fatal: bool = True
    ) -> list[Any]:
        request = encode_request(method, *arguments)
        self.check_usable()
        return self._ask([request] * len(self._workers), timeout, fatal)

    def _ask(
        self, requests: list[bytes], timeout: float | None = None, fatal: bool = True
    ) -> list[Any]:
        """Send each worker its request, and return their results by rank.

        If an env raises and that is not `fatal`, its own error is raised and the workers live on.
        Anything else that goes wrong, Ctrl-C included, ends them: a late reply would otherwise be
        taken for the answer to the next request.
        """
        results = [None] * len(requests)
        errors = {}
        try:
            timer = StallTimer(timeout, "did not answer within {:g} s")
            for worker in self._workers:
                worker.send(requests[worker.rank], timer)
            for worker, reply in replies(self._workers):
                if reply.failure is None:
                    results[worker.rank] = reply.result
                elif fatal or reply.failure.lost:
                    raise self._error(worker.rank, reply.failure)
                else:
                    errors[worker.rank] = self._error(worker.rank, reply.failure)
        except BaseException as error:
            self._why_stopped = str(error).partition("\n")[0] or type(error).__name__
            self._stop()
            raise
        if errors:
            remote = errors[min(errors)]
            original, remote.__cause__ = remote.__cause__, None
            if isinstance(original, Exception):  # the env's own, with its traceback as the cause
                raise original from remote
            raise remote
        return results

    def _error(self, rank: int, failure: Failure) -> WorkerError:
        """Name the env that was running, or else the worker's whole block."""
        lanes = self._lanes[rank]
        running_lane, _ = self._headers[rank]
        lane = lanes[0] if len(lanes) == 1 else running_lane[0]
        running_lane[0] = NO_LANE  # or it would also be blamed for a later failure
        if lane == NO_LANE:
            return failure.error(f"worker {rank}, with envs {lanes[0]} to {lanes[-1]},", rank)
        return failure.error(f"env {lane} in worker {rank}", rank)

    def _stop(self) -> None:
        """End the processes, and unmap the shared memory."""
        self._stop_workers()
        self._arrays = None
        self._headers = []
