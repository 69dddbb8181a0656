"""Starting a child process, finding out what became of it, and ending it.

A child is a new interpreter, not a fork, so threads in the parent cannot hang it. Unlike
`multiprocessing`'s, it does not import the user's script again, and a daemon process may have one.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence

from envtools._processes import shipping
from envtools._processes.channel import Channel
from envtools._processes.failure import Failure

_START = f"import sys; sys.path[:] = sys.argv[4:]; import {__name__} as child; child._enter()"
# Nothing is ever written to a guard, so its `read` returns when the parent is gone. It is a process
# because a thread in the child could not run while a stuck env holds the GIL.
_GUARD = 'read line; command -p sleep 2; kill -s KILL -- "-$0"'
CLOSE_SECONDS = 10.0  # for a child to tidy up, which may mean writing a video
ABORT_SECONDS = 1.0  # the same, after a failure
_STACK_SECONDS = 0.3


class Child:
    """A process that runs `main(channel)`, and a guard that kills it if the parent dies.

    Args:
        main: A function at the top level of one of this package's modules.
        descriptors: Open files that the child gets too, under the same numbers.
        environment: Variables to add to the child's environment.
    """

    def __init__(
        self,
        main: Callable[[Channel], None],
        descriptors: Iterable[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        if os.name != "posix":
            raise NotImplementedError("worker processes need Linux or macOS")
        shipping.refuse_while_loading()
        ours, theirs = socket.socketpair()
        watched, self._lifeline = socket.socketpair()
        watched.setblocking(True)
        self.channel = Channel(ours)
        self._stacks = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._processes: list[subprocess.Popen[bytes]] = []
        _LIVE.add(self)
        passed = (theirs.fileno(), self._stacks.fileno())
        words = (f"{main.__module__}:{main.__name__}", *passed, *sys.path)
        with theirs, watched, contextlib.ExitStack() as on_error:
            on_error.callback(self.kill)
            # In a session of its own, a child leaves Ctrl-C to the parent, and can be killed
            # together with any processes that it has started.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, words)],
                pass_fds=(*passed, *descriptors),
                stdin=subprocess.DEVNULL,
                env={**os.environ, **(environment or {})},
                start_new_session=True,
            )
            self._processes.append(self.process)
            guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, str(self.process.pid)],
                stdin=watched.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._processes.append(guard)
            on_error.pop_all()

    def death(self) -> Failure:
        """Say how the child ended, once its channel has."""
        try:
            code = self.process.wait(ABORT_SECONDS)
        except subprocess.TimeoutExpired:
            return Failure("closed its connection")
        if code >= 0:
            return Failure(f"exited with code {code}")
        name = next((known.name for known in signal.Signals if known == -code), -code)
        return Failure(f"was killed by signal {name}{self._written()}")

    def stall(self, what: str) -> Failure:
        """Add to `what` the place where the child is stuck. It must be killed afterwards."""
        for sent in (signal.SIGUSR1, signal.SIGCONT):
            self.process.send_signal(sent)
        deadline, seen = time.monotonic() + _STACK_SECONDS, ""
        while time.monotonic() < deadline:
            time.sleep(0.02)
            before, seen = seen, self._written()
            if seen and seen == before:
                break
        return Failure(what + seen)

    def _written(self) -> str:
        text = os.pread(self._stacks.fileno(), 2**16, 0).decode(errors="replace").strip()
        return text and f"\n\n{text}"

    def kill(self) -> None:
        """End the child with all that it has started, and then the guard."""
        self.channel.hang_up()
        while self._processes:
            process = self._processes[0]
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            del self._processes[:1]
        self._release()

    def _release(self) -> None:
        self._processes = []
        for held in (self.channel, self._lifeline, self._stacks):
            held.close()


def stop(children: Sequence[Child], seconds: float = ABORT_SECONDS) -> None:
    """Hang up on the children, give them `seconds` to end by themselves, and kill them."""
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as kills:  # each of which runs, even after a second Ctrl-C
        for child in children:
            kills.callback(child.kill)
            child.channel.hang_up()
        for child in children:
            if child._processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.process.wait(max(0.0, deadline - time.monotonic()))


_LIVE: weakref.WeakSet[Child] = weakref.WeakSet()


def _disown() -> None:
    """Close a fork's copies of the sockets, which would hide the parent's death, and its say."""
    for child in _LIVE:
        child._release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


def _enter() -> None:
    """Run in the child."""
    (module, name), end, stacks = sys.argv[1].split(":"), *map(int, sys.argv[2:4])
    del sys.argv[1:]
    os.set_inheritable(stacks, False)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has hung up
        getattr(importlib.import_module(module), name)(Channel(socket.socket(fileno=end)))
