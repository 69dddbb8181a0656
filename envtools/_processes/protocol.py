"""Requests and replies, and the loop in which a child answers them.

A request names a method of the child's handler, with its arguments. The reply holds what the
method returned, or how it failed. The commonest of each travels as an empty message: a request
for `step` with no arguments, and a result of None.
"""

from __future__ import annotations

import contextlib
import pickle
from typing import Any, NamedTuple, Protocol

import cloudpickle

from envtools._processes.channel import Channel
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
