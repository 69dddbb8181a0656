"""The parent's side of the protocol: sending requests, and waiting for the replies."""

from __future__ import annotations

import select
import time
from collections.abc import Callable, Iterable, Iterator

from envtools._processes.child import Child
from envtools._processes.protocol import NO_RESULT, Reply, decode_reply
from envtools._processes.stall_timer import CHECK_SECONDS, StallTimer


class Worker(Child):
    """A child that answers one request at a time. Only one thread may use it."""

    busy = False  # it has a request whose reply `replies` has not given out yet

    def send(self, request: bytes, timer: StallTimer) -> None:
        """Begin a request. This never waits or fails: `replies` does the rest."""
        self.busy = True
        self._timer = timer
        try:
            self.channel.begin_send(request)
        except OSError:
            return  # `advance` will meet the same error, and find its cause

    def call(self, request: bytes, timer: StallTimer, on_check: Callable[[], object]) -> Reply:
        """Send a request and wait for its reply. `on_check` is as for `replies`."""
        self.send(request, timer)
        _, reply = next(replies([self], on_check))
        return reply

    def advance(self) -> Reply | None:
        """Move the request or its reply along, for about `CHECK_SECONDS` at most."""
        try:
            if self.channel.unsent:
                self.channel.resume_send()
                return None
            message = self.channel.try_receive()
        except (EOFError, OSError):
            return Reply(failure=self.explain_exit())
        if message is None:
            return None
        return decode_reply(message)

    def check(self) -> Reply | None:
        """Give up on the request if the child has exited or is late."""
        exited = self.process.poll() is not None  # a fork of it may still hold the socket open
        if not exited and not self._timer.expired():
            return None
        reply = self.advance()  # it may have come while this process was busy or suspended
        if reply is not None:
            return reply
        if exited:
            return Reply(failure=self.explain_exit())
        return Reply(failure=self.explain_stall(self._timer.message()))

    def awaited_event(self) -> int:
        return select.POLLOUT if self.channel.unsent else select.POLLIN


def replies(
    workers: Iterable[Worker], on_check: Callable[[], object] = lambda: None
) -> Iterator[tuple[Worker, Reply]]:
    """Yield each busy worker's reply as it comes. One that is slow or stuck delays no other.

    The caller may at once send the worker that replied another request, which is awaited too,
    unless its channel has a doorbell.

    Args:
        workers: Workers that have each been sent a request.
        on_check: Called about every `CHECK_SECONDS`. It may raise, to end the wait.
    """
    waiting = {}
    for worker in workers:
        if worker.channel.was_rung():
            worker.busy = False
            yield worker, NO_RESULT
        else:
            waiting[worker.channel.descriptor] = worker
    if not waiting:
        return
    poller = select.poll()
    for descriptor, worker in waiting.items():
        poller.register(descriptor, worker.awaited_event())
    last_check = time.monotonic()
    while waiting:
        checking = time.monotonic() - last_check >= CHECK_SECONDS
        if checking:
            on_check()
            due = list(waiting)
        elif len(waiting) == 1:  # `advance` can wait for one worker by itself
            due = list(waiting)
        else:
            due = [descriptor for descriptor, _ in poller.poll(1000 * CHECK_SECONDS)]
        for descriptor in due:
            worker = waiting[descriptor]
            reply = worker.check() if checking else worker.advance()
            if reply is not None:
                worker.busy = False
                yield worker, reply
            if worker.busy:
                poller.modify(descriptor, worker.awaited_event())
            else:
                poller.unregister(descriptor)
                del waiting[descriptor]
        if checking:
            last_check = time.monotonic()
