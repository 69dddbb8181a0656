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
from pathlib import Path
from typing import Any

from envtools._processes import serialization
from envtools._processes.channel import Channel
from envtools._processes.failure import Failure

MAX_CHILDREN = 4096  # for one call; so many bare interpreters already need over 100 GB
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

# In a process group of its own, a child leaves Ctrl-C to the parent, and can be killed together
# with any processes that it has started. Linux may schedule each session apart, and a yield then
# passes no core between two. So there it stays in the parent's session, if Python allows that.
SHARES_SESSION = sys.platform == "linux" and sys.version_info >= (3, 11)
_OWN_GROUP: dict[str, Any] = {"process_group": 0} if SHARES_SESSION else {"start_new_session": True}

_START = f"import sys; sys.path[:] = sys.argv[4:]; import {__name__} as child; child._enter()"
# Nothing is ever written to a watchdog, so its `read` returns when the parent is gone. It is a
# process because a thread in the child could not run while a stuck env holds the GIL.
_WATCHDOG = 'read line; command -p sleep 2; kill -s KILL -- "-$0"'
_SIGNAL_NAMES = {int(known): known.name for known in signal.Signals}


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Count the cores that this process may use, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Control groups of version 2 keep the two numbers in one file, and those of version 1 in two.
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota.isdigit():  # no limit is "max" or -1
                cores = min(cores, int(quota) // int(period))
    return max(1, cores)


class Child:
    """A process that runs `main(channel)`, and a watchdog that kills it if the parent dies.

    Args:
        main: The function named `main` in one of this package's modules.
        rank: The child's number among those of its parent.
        descriptors: Open files that the child gets too, under the same numbers.
        environment: Variables to add to the child's environment.
    """

    def __init__(
        self,
        main: Callable[[Channel], None],
        rank: int,
        descriptors: Iterable[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        if os.name != "posix":
            raise NotImplementedError("worker processes need Linux or macOS")
        serialization.refuse_while_loading()
        parent_end, child_end = socket.socketpair()
        self._watchdog_line, watchdog_end = socket.socketpair()
        watchdog_end.setblocking(True)
        self.rank = rank
        self.channel = Channel(parent_end, CHECK_SECONDS)
        self._stack_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._processes: list[subprocess.Popen[bytes]] = []
        _LIVE.add(self)
        passed = (child_end.fileno(), self._stack_file.fileno())
        arguments = (main.__module__, *passed, *sys.path)  # for `_enter`
        # A terminal may stop a background job that prints, so the child inherits a mask against
        # that, and keeps it until it has left the terminal.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, arguments)],
                pass_fds=(*passed, *descriptors),
                stdin=subprocess.DEVNULL,
                env={**os.environ, **(environment or {})},
                **_OWN_GROUP,
            )
            self._processes.append(self.process)
            watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, str(self.process.pid)],
                stdin=watchdog_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._processes.append(watchdog)
        except BaseException:
            self.kill()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            child_end.close()
            watchdog_end.close()

    def explain_exit(self) -> Failure:
        """Say how the child ended, once its channel has."""
        try:
            code = self.process.wait(ABORT_SECONDS)
        except subprocess.TimeoutExpired:
            return Failure("closed its connection")
        if code >= 0:
            return Failure(f"exited with code {code}")
        return Failure(f"was killed by signal {_SIGNAL_NAMES.get(-code, -code)}{self._stack()}")

    def explain_stall(self, what: str) -> Failure:
        """Add to `what` the place where the child is stuck. It must be killed afterwards."""
        self.process.send_signal(signal.SIGUSR1)
        self.process.send_signal(signal.SIGCONT)  # a stopped child could write nothing
        time.sleep(_STACK_SECONDS)
        return Failure(what + self._stack())

    def _stack(self) -> str:
        """Return what `faulthandler` has written in the child, as a paragraph to append."""
        text = os.pread(self._stack_file.fileno(), 2**16, 0).decode(errors="replace").strip()
        return f"\n\n{text}" if text else ""

    def stop(self, seconds: float) -> None:
        """Do `stop_all` for this child alone."""
        stop_all([self], seconds)

    def kill(self) -> None:
        """End the child with all that it has started, and then the watchdog."""
        self.channel.hang_up()
        while self._processes:
            process = self._processes[0]
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            del self._processes[:1]  # only now, so that a call after Ctrl-C finishes the job
        self._release()

    def _release(self) -> None:
        """Close this process's ends, and leave the child as it is."""
        self._processes = []
        self.channel.close()
        self._watchdog_line.close()
        self._stack_file.close()


def stop_all(children: Sequence[Child], seconds: float = ABORT_SECONDS) -> None:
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
    """Keep a fork from ending its parent's children, or from hiding the parent's death."""
    for child in _LIVE:
        child._release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


def _enter() -> None:
    """Run in the child: set it up as `Child` expects, and call its `main`."""
    import fcntl  # Windows has neither module
    import termios

    module = sys.argv[1]
    child_end = int(sys.argv[2])
    stack_file = int(sys.argv[3])
    del sys.argv[1:]

    # Give up the controlling terminal, as a new session would. Printing to it still works. As a
    # background job, the child could change the terminal's modes, and a shell that an env starts
    # would stop itself until it came to the foreground.
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTTOU])

    os.set_inheritable(stack_file, False)
    faulthandler.enable(stack_file)
    faulthandler.register(signal.SIGUSR1, stack_file)
    importlib.import_module(module).main(Channel(socket.socket(fileno=child_end)))
