"""Starting a child process, waiting for its replies, and ending it.

A child is a new interpreter, not a fork, so threads in the parent cannot hang it. Unlike
`multiprocessing`'s, it does not import the user's script again, and a daemon process may have one.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from envtools._processes.channel import Channel
from envtools._processes.failure import Failure
from envtools._processes.protocol import (
    CHECK_SECONDS,
    Handler,
    Reply,
    StallTimer,
    answer,
    decode_reply,
)
from envtools._system import Family, Selector

CLOSE_SECONDS = 10.0  # for a child to tidy up, which may mean writing a video
ABORT_SECONDS = 1.0  # the same, after a failure
_STACK_SECONDS = 0.1  # for a stalled child to write out its stack

# The variables that give a child one compute thread.
ONE_THREAD = {
    "MKL_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
}

_START = f"import sys; sys.path[:] = sys.argv[5:-2]; import {__name__} as child; child._enter()"
_SIGNAL_NAMES = {int(known): known.name for known in signal.Signals}


class Worker:
    """A child that answers one request at a time, and is killed if the parent dies.

    Only one thread may use it.

    Args:
        handler: The class whose instance answers in the child, which imports it by name.
        rank: The child's number among those of its parent.
        handles: Open files and the like that the child gets too, under the same numbers.
        environment: Variables to add to the child's environment.
    """

    def __init__(
        self, handler: type[Handler], rank: int, handles: list[int], environment: Mapping[str, str]
    ) -> None:
        self.rank = rank
        self.busy = False  # it has a request whose reply `replies` has not given out yet
        self._family = Family()
        parent_end, child_end = socket.socketpair()
        self.channel = Channel(parent_end, CHECK_SECONDS)
        self._stack_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        _LIVE.add(self)
        end = (child_end.fileno(), int(child_end.family))
        arguments = (handler.__module__, handler.__name__, *end, *sys.path)  # for `_enter`
        try:
            self.process = self._family.start(
                [sys.executable, "-c", _START, *map(str, arguments)],
                sorted({child_end.fileno(), *handles}),
                self._stack_file.fileno(),
                {**os.environ, **environment},
            )
        except BaseException:
            self.kill()
            raise
        finally:
            child_end.close()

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
            return Reply(failure=self._explain_exit())
        return None if message is None else decode_reply(message)

    def check(self) -> Reply | None:
        """Give up on the request if the child has exited or is late. It must then be killed."""
        if self.process.poll() is not None:  # a fork of it may still hold the socket open
            return Reply(failure=self._explain_exit())
        if self._timer.expired():
            self._family.ask_for_stack()
            time.sleep(_STACK_SECONDS)
            return Reply(failure=Failure(self._timer.message() + self._stack()))
        return None

    def _explain_exit(self) -> Failure:
        """Say how the child ended, once its channel has."""
        try:
            code = self.process.wait(ABORT_SECONDS)
        except subprocess.TimeoutExpired:
            return Failure("closed its connection")
        if code >= 0:
            return Failure(f"exited with code {code}{self._stack()}")  # as a crash does, on Windows
        return Failure(f"was killed by signal {_SIGNAL_NAMES.get(-code, -code)}{self._stack()}")

    def _stack(self) -> str:
        """Return what `faulthandler` has written in the child, as a paragraph to append."""
        self._stack_file.seek(0)
        text = self._stack_file.read(2**16).decode(errors="replace").strip()
        return f"\n\n{text}" if text else ""

    def stop(self, seconds: float) -> None:
        """Do `stop_all` for this child alone."""
        stop_all([self], seconds)

    def kill(self) -> None:
        """End the child with all that it has started."""
        self.channel.hang_up()
        self._family.kill()
        self.channel.close()
        self._stack_file.close()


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
            yield worker, Reply()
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


def stop_all(children: Sequence[Worker], seconds: float = ABORT_SECONDS) -> None:
    """Hang up on the children, give them `seconds` to end by themselves, and kill them."""
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as kills:  # each of which runs, even after a second Ctrl-C
        for child in children:
            kills.callback(child.kill)
            child.channel.hang_up()
        for child in children:
            if not child._stack_file.closed:  # else it has been killed, or is a fork's copy
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.process.wait(max(0.0, deadline - time.monotonic()))


_LIVE: weakref.WeakSet[Worker] = weakref.WeakSet()


def _disown() -> None:
    """Keep a fork from ending its parent's children, or from hiding the parent's death."""
    for child in _LIVE:
        child._family.release()
        child.channel.close()
        child._stack_file.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown)


def _enter() -> None:
    """Run in the child: answer requests until the parent hangs up or dies."""
    module, name, handle, family = sys.argv[1:5]
    Family.join(*sys.argv[-2:])
    del sys.argv[1:]
    channel = Channel(socket.fromfd(int(handle), int(family), socket.SOCK_STREAM))
    handler = getattr(importlib.import_module(module), name)(channel)
    with contextlib.closing(handler), contextlib.suppress(EOFError, OSError):
        while True:
            channel.send(answer(handler, channel.receive()))
