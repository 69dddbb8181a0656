"""Requests and replies, and the time that they may take, for a child process or a Ray actor.

A request names a method of the child's `Handler`, with its arguments. The reply holds what the
method returned, or how it failed. The commonest of each travels as an empty message, which a
doorbell can carry: a request for `step` with no arguments, and a result of None.
"""

from __future__ import annotations

import contextlib
import pickle
import time
from typing import Any, NamedTuple

import cloudpickle

from envtools._processes.channel import Channel
from envtools._processes.failure import Failure

CHECK_SECONDS = 0.05  # how often a parent that waits looks for dead and stalled children
PLAIN_STEP = b""  # the request for `step()`
_START_SECONDS = 60.0  # added to a timeout while a new interpreter imports its modules
_LONGEST_GAP_SECONDS = 0.5


class Reply(NamedTuple):
    result: Any = None
    failure: Failure | None = None


class Handler:
    """The object in a child whose methods the parent asks for.

    A subclass sets itself up in `build`. That is the first request, so its errors reach the parent
    as any others do. It leaves what must be closed in `_resources`.

    Args:
        channel: The child's end. On Ray there is none.
    """

    def __init__(self, channel: Any = None) -> None:
        self._channel: Channel = channel
        self._resources = contextlib.ExitStack()

    def close(self) -> None:
        """Close whatever `build` has opened, however far it got. A second call does nothing."""
        self._resources.close()


def encode_request(method: str, *arguments: object) -> bytes:
    return cloudpickle.dumps((method, arguments))


def decode_reply(message: bytes | memoryview) -> Reply:
    try:
        return Reply(*pickle.loads(message)) if message else Reply()
    except Exception as error:
        what = f"returned a result that could not be unpickled: {error!r}"
        return Reply(failure=Failure.of(error)._replace(what=what))


def answer(handler: Handler, request: bytes | memoryview) -> bytes:
    """Carry out one request, and return the encoded reply. Whatever goes wrong is put into that."""
    try:
        method, arguments = pickle.loads(request) if request else ("step", ())
        result = getattr(handler, method)(*arguments)
        return b"" if result is None else cloudpickle.dumps((result, None))
    except BaseException as error:
        return pickle.dumps((None, Failure.of(error)))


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
