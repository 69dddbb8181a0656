"""The threads that keep a pool's actors busy, and the queue that they fill.

Each actor has a thread of its own, so one that is slow or stuck in mid-message blocks nobody.
"""

from __future__ import annotations

import itertools
import pickle
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from envtools._processes.child import ABORT_SECONDS, CLOSE_SECONDS
from envtools._processes.failure import Failure, WorkerError
from envtools._processes.shipping import Parcel
from envtools.parallel._links import Link, Lost
from envtools.parallel._patience import Patience
from envtools.parallel._setup import seed_for

_FALSE_STARTS = 3  # so many actors in a row that fail before their first chunk are not bad luck


class _Closed(Exception):
    pass


class Feed:
    """Runs actors. `published` is the newest policy version, with its pickled parameters."""

    def __init__(
        self,
        connect: Callable[[], Link],
        parcel: Parcel,
        *,
        size: int,
        seed: int | None,
        timeout: float | None,
        replace: bool,
    ) -> None:
        self.published: tuple[int, bytes | None] = 0, None
        self._connect, self._parcel, self._size = connect, parcel, size
        self._seed, self._timeout, self._replace = seed, timeout, replace
        self._changed = threading.Condition()
        self._queue: deque[Any] = deque()  # beyond `size`: those whose actors wait for room
        self._taken = 0
        self._failures: deque[tuple[WorkerError, bool]] = deque()
        self._begun = self._closed = False
        self._threads: list[threading.Thread] = []

    def start(self, actors: int) -> None:
        for rank in range(actors):
            thread = threading.Thread(target=self._keep_busy, args=(rank,), daemon=True)
            thread.start()
            self._threads.append(thread)

    def take(self) -> tuple[WorkerError | None, Any]:
        """Wait for `(None, result)` or, sooner, `(error, whether the actor is being replaced)`."""
        with self._changed:
            self._begun = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._queue or self._failures or self._closed)
            if self._closed:
                raise RuntimeError("this ActorPool is closed")
            if self._failures:
                return self._failures.popleft()
            self._taken += 1
            self._changed.notify_all()
            return None, self._queue.popleft()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._queue.clear()
            self._changed.notify_all()
        # The garbage collector may call this in one of the threads, even while that holds the lock.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()

    def _keep_busy(self, rank: int) -> None:
        false_starts = 0
        for life in itertools.count():
            link, grace = None, ABORT_SECONDS
            false_starts += 1
            try:
                link = self._connect()
                self._call(link, "build", self._parcel, rank, seed_for(self._seed, rank, life))
                loaded, going = 0, self._wait(lambda: self._begun)
                while going:
                    version, params = self.published
                    result = self._call(
                        link, "collect", version, None if version == loaded else params
                    )
                    loaded, false_starts = version, 0
                    going = self._put(result)
                grace = CLOSE_SECONDS  # it is idle, so it can close its env at once
                return
            except _Closed:
                return
            except BaseException as error:
                failure = error.failure if isinstance(error, Lost) else Failure.of(error)
                again = self._replace and false_starts < _FALSE_STARTS
                with self._changed:
                    self._failures.append((failure.error(f"actor {rank}", rank), again))
                    self._changed.notify_all()
            finally:
                if link is not None:
                    link.close(grace)
            if not again or self._closed:
                return

    def _call(self, link: Link, method: str, *arguments: Any) -> Any:
        patience = Patience(self._timeout, starting=method == "build")

        def on_wait() -> None:
            if self._closed:
                raise _Closed
            if patience.spent():
                raise Lost(link.stall(patience.complaint("chunk")))

        failure, result = pickle.loads(link.call(pickle.dumps((method, arguments)), on_wait))
        if failure:
            raise Lost(failure)
        return result

    def _put(self, result: Any) -> bool:
        """Join the queue at once, which keeps it fair, and wait until the place is within size."""
        with self._changed:
            self._queue.append(result)
            self._changed.notify_all()
            place = self._taken + len(self._queue)
        return self._wait(lambda: place - self._taken <= self._size)

    def _wait(self, condition: Callable[[], bool]) -> bool:
        """Wait for `condition`, and tell whether the pool is still open."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or condition())
            return not self._closed
