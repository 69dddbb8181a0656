"""Requests and replies: the loop in which a child answers, and that in which its parent waits.

A request names a method of the child's *handler*, with its arguments. A handler is any object
that also has a `close`. The reply holds what the method returned, or how it failed. The commonest
of each travels as an empty message, which a doorbell can carry: a request for `step` with no
arguments, and a result of None.
"""

from __future__ import annotations

import contextlib
import pickle
import selectors
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import cloudpickle

from envtools._processes.channel import Channel
from envtools._processes.child import CHECK_SECONDS, Child
from envtools._processes.failure import Failure
from envtools._system import Selector

PLAIN_STEP = b""  # the request for `step()`
_START_SECONDS = 60.0  # added to a timeout while a new interpreter imports its modules
_LONGEST_GAP_SECONDS = 0.5


class Reply(NamedTuple):
    result: Any = None
    failure: Failure | None = None


_NO_RESULT = Reply()


def encode_request(method: str, *arguments: object) -> bytes:
    return cloudpickle.dumps((method, arguments))


def decode_reply(message: bytes | memoryview) -> Reply:
    try:
        return Reply(*pickle.loads(message)) if message else _NO_RESULT
    except Exception as error:
        what = f"returned a result that could not be unpickled: {error!r}"
        return Reply(failure=Failure.of(error)._replace(what=what))


def answer(handler: object, request: bytes | memoryview) -> bytes:
    """Carry out one request, and return the encoded reply. Whatever goes wrong is put into that."""
    try:
        method, arguments = pickle.loads(request) if request else ("step", ())
        result = getattr(handler, method)(*arguments)
        if result is None:
            return b""
        if type(result) is bytes:  # as for a vector env's step, on which cloudpickle's set-up shows
            return pickle.dumps((result, None))
        return cloudpickle.dumps((result, None))
    except BaseException as error:
        return pickle.dumps((None, Failure.of(error)))


def serve(channel: Channel, handler: Any) -> None:
    """Answer requests until the parent hangs up or dies, and then close the handler."""
    with contextlib.closing(handler), contextlib.suppress(EOFError, OSError):
        while True:
            channel.send(answer(handler, channel.receive()))


class StallTimer:
    """Times one request, sending included. Ask `expired` about every `CHECK_SECONDS`.

    A long gap between two questions hardly counts: this process was suspended, as by Ctrl-Z, and
    could not have heard from the child.

    Args:
        timeout: The seconds allowed, or None for no limit.
        wording: What to say of a child that is late, with `{:g}` in place of the seconds.
    """

    def __init__(self, timeout: float | None, wording: str) -> None:
        self._timeout = timeout
        self._wording = wording
        self._waited = 0.0
        self._last_asked = time.monotonic()

    @classmethod
    def for_start(cls, timeout: float | None) -> StallTimer:
        """Time the first request to a child, which also waits for its imports."""
        if timeout is not None:
            timeout += _START_SECONDS
        return cls(timeout, "stalled: it took over {:g} s to start")

    def expired(self) -> bool:
        now = time.monotonic()
        self._waited += min(now - self._last_asked, _LONGEST_GAP_SECONDS)
        self._last_asked = now
        return self._timeout is not None and self._waited >= self._timeout

    def message(self) -> str:
        return self._wording.format(self._timeout)


class Worker(Child):
    """A child that answers one request at a time. Only one thread may use it."""

    busy = False  # it has a request whose reply `replies` has not given out yet

    def send(self, request: bytes, timer: StallTimer) -> None:
        """Begin a request. This waits only a moment, and never fails: `replies` does the rest."""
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
        """Move the request or its reply along, once the socket is ready for that."""
        try:
            if self.channel.unsent:
                self.channel.resume_send()
                return None
            message = self.channel.resume_receive()
        except (EOFError, OSError):
            return Reply(failure=self.explain_exit())
        return None if message is None else decode_reply(message)

    def check(self) -> Reply | None:
        """Give up on the request if the child has exited or is late."""
        if self.process.poll() is not None:  # a fork of it may still hold the socket open
            return Reply(failure=self.explain_exit())
        if self._timer.expired():
            return Reply(failure=self.explain_stall(self._timer.message()))
        return None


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
    waiting = []
    for worker in workers:
        if worker.channel.was_rung():
            worker.busy = False
            yield worker, _NO_RESULT
        else:
            waiting.append(worker)

    last_check = time.monotonic()
    while waiting:
        # All long waits are in `select`, which keeps to its deadline. After a signal, as from a
        # profiler, Python would repeat a `recv` that has moved no byte, with a fresh time limit.
        selector = Selector()
        for worker in waiting:
            event = selectors.EVENT_WRITE if worker.channel.unsent else selectors.EVENT_READ
            selector.register(worker.channel.descriptor, event)
        ready = {key.fd for key, _ in selector.select(CHECK_SECONDS)}
        checking = time.monotonic() - last_check >= CHECK_SECONDS
        if checking:
            on_check()
            last_check = time.monotonic()
        for worker in waiting:
            reply = worker.advance() if worker.channel.descriptor in ready else None
            if reply is None and checking:
                reply = worker.check()
            if reply is not None:
                worker.busy = False
                yield worker, reply
        waiting = [worker for worker in waiting if worker.busy]
