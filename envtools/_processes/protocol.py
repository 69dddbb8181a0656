"""Requests and replies, and the loop in which a child answers them.

A request names a method of the child's handler, with its arguments. The reply holds what the
method returned, or how it failed. The commonest of each travels as an empty message: a request
for `step` with no arguments, and a result of None.
"""

from __future__ import annotations

import contextlib
import pickle
import select
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import cloudpickle

from envtools._processes.channel import Channel
from envtools._processes.child import CHECK_SECONDS, Child, StallTimer
from envtools._processes.failure import Failure


class Handler(Protocol):
    """The object in a child whose methods the requests name."""

    def close(self) -> None:
        """Tidy up, once the parent has hung up or died."""


class Reply(NamedTuple):
    result: Any = None
    failure: Failure | None = None


_PLAIN_STEP = ("step", ())
NO_RESULT = Reply()


def encode_request(method: str, *arguments: object) -> bytes:
    if (method, arguments) == _PLAIN_STEP:
        return b""
    return cloudpickle.dumps((method, arguments))


def decode_request(message: bytes) -> tuple[str, tuple[Any, ...]]:
    """Return the method's name and its arguments."""
    if not message:
        return _PLAIN_STEP
    return pickle.loads(message)


def encode_reply(result: object = None, failure: Failure | None = None) -> bytes:
    if result is None and failure is None:
        return b""
    if type(result) is bytes:  # as for a vector env's step, on which cloudpickle's set-up shows
        return pickle.dumps((result, failure))
    return cloudpickle.dumps((result, failure))


def decode_reply(message: bytes) -> Reply:
    if not message:
        return NO_RESULT
    try:
        return Reply(*pickle.loads(message))
    except Exception as error:
        what = f"returned a result that could not be unpickled: {error!r}"
        return Reply(failure=Failure.of(error)._replace(what=what))


def answer(handler: Handler, request: bytes) -> bytes:
    """Carry out one request. Whatever goes wrong is put into the reply."""
    try:
        method, arguments = decode_request(request)
        return encode_reply(getattr(handler, method)(*arguments))
    except BaseException as error:
        return encode_reply(failure=Failure.of(error))


def serve(channel: Channel, handler: Handler) -> None:
    """Answer requests until the parent hangs up or dies, and then close the handler."""
    with contextlib.closing(handler), contextlib.suppress(EOFError, OSError):
        while True:
            channel.send(answer(handler, channel.receive()))


# The parent's side of the protocol: sending requests, and waiting for the replies.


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
