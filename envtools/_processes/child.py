"""Starting a child process, finding out what became of it, and ending it.

A child is a new interpreter, not a fork, so threads in the parent cannot hang it. Unlike
`multiprocessing`'s, it does not import the user's script again, and a daemon process may have one.
"""

from __future__ import annotations

import contextlib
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

from envtools._processes import serialization
from envtools._processes.channel import Channel
from envtools._processes.failure import Failure
from envtools._system import Family

CHECK_SECONDS = 0.05  # how often a parent that waits looks for dead and stalled children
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

_START = f"import sys; sys.path[:] = sys.argv[4:-2]; import {__name__} as child; child._enter()"
_SIGNAL_NAMES = {int(known): known.name for known in signal.Signals}


class Child:
    """A process that runs `main(channel)`, and is killed if the parent dies.

    Args:
        main: The function named `main` in one of this package's modules.
        rank: The child's number among those of its parent.
        handles: Open files and the like that the child gets too, under the same numbers.
        environment: Variables to add to the child's environment.
    """

    def __init__(
        self,
        main: Callable[[Channel], None],
        rank: int,
        handles: Iterable[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        serialization.refuse_while_loading()
        self.rank = rank
        self._family = Family()
        parent_end, child_end = socket.socketpair()
        self.channel = Channel(parent_end, CHECK_SECONDS)
        self._stack_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        _LIVE.add(self)
        arguments = (main.__module__, child_end.fileno(), int(child_end.family), *sys.path)
        try:
            self.process = self._family.start(
                [sys.executable, "-c", _START, *map(str, arguments)],
                sorted({child_end.fileno(), *handles}),
                self._stack_file.fileno(),
                {**os.environ, **(environment or {})},
            )
        except BaseException:
            self.kill()
            raise
        finally:
            child_end.close()

    def explain_exit(self) -> Failure:
        """Say how the child ended, once its channel has."""
        try:
            code = self.process.wait(ABORT_SECONDS)
        except subprocess.TimeoutExpired:
            return Failure("closed its connection")
        if code >= 0:
            return Failure(f"exited with code {code}{self._stack()}")  # as a crash does, on Windows
        return Failure(f"was killed by signal {_SIGNAL_NAMES.get(-code, -code)}{self._stack()}")

    def explain_stall(self, what: str) -> Failure:
        """Add to `what` the place where the child is stuck. It must be killed afterwards."""
        self._family.ask_for_stack()
        time.sleep(_STACK_SECONDS)
        return Failure(what + self._stack())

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
        self._release()

    def _release(self) -> None:
        """Close this process's ends, and leave the child as it is."""
        self._family.release()
        self.channel.close()
        self._stack_file.close()


def stop_all(children: Sequence[Child], seconds: float = ABORT_SECONDS) -> None:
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


_LIVE: weakref.WeakSet[Child] = weakref.WeakSet()


def _disown() -> None:
    """Keep a fork from ending its parent's children, or from hiding the parent's death."""
    for child in _LIVE:
        child._release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


def _enter() -> None:
    """Run in the child: set it up as `Child` expects, and call its `main`."""
    module, handle, family = sys.argv[1:4]
    Family.join(*sys.argv[-2:])
    del sys.argv[1:]
    end = socket.fromfd(int(handle), int(family), socket.SOCK_STREAM)
    importlib.import_module(module).main(Channel(end))
