"""The threads that keep a pool's actors busy, and the queue that they fill.

Each actor has a thread of its own, so that it goes on collecting while the learner computes.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from envtools._processes.child import ABORT_SECONDS, CLOSE_SECONDS
from envtools._processes.failure import Failure, WorkerError
from envtools._processes.protocol import Reply, encode_request
from envtools._processes.seeding import seed_for
from envtools._processes.serialization import Payload
from envtools._processes.stall_timer import StallTimer
from envtools.parallel._actor import Collected
from envtools.parallel._compression import Packed, Received, Receiver

_MAX_FALSE_STARTS = 3  # so many actors in a row that fail before their first chunk are not bad luck


class ActorHandle(Protocol):
    """What a backend gives for one actor: a `Worker`, or its like on Ray."""

    def call(self, request: bytes, timer: StallTimer, on_check: Callable[[], object]) -> Reply:
        """Send a request and wait for its reply. Meanwhile call `on_check`, which may raise."""

    def stop(self, seconds: float) -> None:
        """Give the actor so long to close its env, and end it."""


class Published(NamedTuple):
    """A version of the policy, and its pickled parameters."""

    version: int
    params: bytes | None


class ActorFailure(NamedTuple):
    error: WorkerError
    replaced: bool  # a new actor is taking its place


class _Closed(Exception):
    """The pool was closed during a call."""


class _CallFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class ActorSupervisor:
    """Starts actors, asks them for chunks, and replaces those that fail.

    Args:
        start_actor: Starts a process for the actor of a given rank.
        payload: The serialized `ActorSpec`.
        queue_size: As for `ActorPool`, like `seed` and `timeout`.
        replace: Whether to start a new actor in place of one that fails.
    """

    def __init__(
        self,
        start_actor: Callable[[int], ActorHandle],
        payload: Payload,
        *,
        queue_size: int,
        seed: int | None,
        timeout: float | None,
        replace: bool,
    ) -> None:
        self.published = Published(version=0, params=None)
        self._start_actor = start_actor
        self._payload = payload
        self._queue_size = queue_size
        self._seed = seed
        self._timeout = timeout
        self._replace = replace
        self._threads: list[threading.Thread] = []
        self._changed = threading.Condition()  # guards all that follows
        self._queue: deque[Collected | Received] = deque()  # beyond `queue_size`, their actors wait
        self._failures: deque[ActorFailure] = deque()
        self._taken = 0
        self._begun = False
        self._closed = False

    def start(self, actors: int) -> None:
        for rank in range(actors):
            thread = threading.Thread(target=self._supervise, args=(rank,), daemon=True)
            thread.start()
            self._threads.append(thread)

    def take(self) -> Collected | Received | ActorFailure:
        """Wait for the next chunk. Failures go ahead of the chunks in the queue."""
        with self._changed:
            self._begun = True
            self._changed.notify_all()
            if not self._wait(lambda: self._queue or self._failures):
                raise RuntimeError("this ActorPool is closed")
            if self._failures:
                return self._failures.popleft()
            self._taken += 1
            self._changed.notify_all()
            return self._queue.popleft()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._queue.clear()
            self._changed.notify_all()
        # The garbage collector may call this in one of the threads, even while that holds the lock.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()

    def _supervise(self, rank: int) -> None:
        """Run the actor of one rank, and each replacement for it, until the pool closes."""
        false_starts = 0
        for generation in itertools.count():
            actor = None
            grace = ABORT_SECONDS
            false_starts += 1
            try:
                actor = self._start_actor(rank)
                self._build(actor, rank, generation)
                loaded_version = 0
                receiver = Receiver()
                is_open = self._wait(lambda: self._begun)
                while is_open:
                    published = self.published
                    result = self._collect(actor, published, loaded_version)
                    collected = receiver.receive(result) if isinstance(result, Packed) else result
                    loaded_version = published.version
                    false_starts = 0
                    is_open = self._put(collected)
                grace = CLOSE_SECONDS  # it is idle, so it can close its env at once
                return
            except _Closed:
                return
            except BaseException as error:
                replaced = self._replace and false_starts < _MAX_FALSE_STARTS
                self._report(error, rank, replaced)
            finally:
                if actor is not None:
                    actor.stop(grace)
            if not replaced or self._closed:
                return

    def _build(self, actor: ActorHandle, rank: int, generation: int) -> None:
        seed = seed_for(self._seed, rank, generation)
        request = encode_request("build", self._payload, rank, seed)
        self._call(actor, request, StallTimer.for_start(self._timeout))

    def _collect(
        self, actor: ActorHandle, published: Published, loaded_version: int
    ) -> Collected | Packed:
        params = None if published.version == loaded_version else published.params
        request = encode_request("collect", published.version, params)
        timer = StallTimer(self._timeout, "stalled: it made no chunk for {:g} s")
        return self._call(actor, request, timer)

    def _call(self, actor: ActorHandle, request: bytes, timer: StallTimer) -> Any:
        reply = actor.call(request, timer, on_check=self._check_open)
        if reply.failure:
            raise _CallFailed(reply.failure)
        return reply.result

    def _check_open(self) -> None:
        if self._closed:
            raise _Closed

    def _report(self, error: BaseException, rank: int, replaced: bool) -> None:
        failure = error.failure if isinstance(error, _CallFailed) else Failure.of(error)
        with self._changed:
            self._failures.append(ActorFailure(failure.error(f"actor {rank}", rank), replaced))
            self._changed.notify_all()

    def _put(self, collected: Collected | Received) -> bool:
        """Join the queue at once, which keeps it fair, and wait until the place is within size."""
        with self._changed:
            self._queue.append(collected)
            self._changed.notify_all()
            place = self._taken + len(self._queue)
        return self._wait(lambda: place - self._taken <= self._queue_size)

    def _wait(self, condition: Callable[[], object]) -> bool:
        """Wait for `condition`, and tell whether the pool is still open."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or condition())
            return not self._closed
