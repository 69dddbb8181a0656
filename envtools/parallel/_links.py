"""What the pool needs of a backend, and the backend that uses child processes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from envtools._processes import child
from envtools._processes.failure import Failure
from envtools.parallel import _actor
from envtools.parallel._patience import CHECK_SECONDS
from envtools.parallel._setup import ONE_THREAD


class Lost(Exception):
    """An actor is of no more use."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Link(Protocol):
    """The way to one actor. Only the thread that made it uses it."""

    def call(self, request: bytes, on_wait: Callable[[], None]) -> bytes:
        """Return the reply or raise `Lost`. Meanwhile call `on_wait`, which may raise too."""

    def stall(self, what: str) -> Failure:
        """Add to `what` whatever is known of where the actor is stuck."""

    def close(self, seconds: float) -> None:
        """Give the actor so long to close its env, and end it."""


class ProcessLink(child.Child):
    def __init__(self, descriptors: list[int]) -> None:
        super().__init__(_actor.main, descriptors, ONE_THREAD)
        self._on_wait: Callable[[], None] = lambda: None
        self.channel.watch(self._check, CHECK_SECONDS)

    def call(self, request: bytes, on_wait: Callable[[], None]) -> bytes:
        self._on_wait = on_wait
        try:
            self.channel.send(request)
            return self.channel.receive()
        except (EOFError, OSError):
            raise Lost(self.death()) from None

    def _check(self) -> None:
        if self.process.poll() is not None:  # a fork of it may hold the socket open
            raise EOFError
        self._on_wait()

    def close(self, seconds: float) -> None:
        child.stop([self], seconds)
