"""What differs between Windows and POSIX. The rest of the package is the same everywhere.

                         POSIX                           Windows
    a child's family     a process group                 a job object
    if the parent dies   a watchdog kills the group      the job's last handle closes
    a stalled child      writes its stack on a signal    writes it from a thread, on an event
    shared memory        a file with no name             a mapping with a name
    an open file         may be replaced or deleted      may not, so we wait for it

A *handle* is a number by which a child inherits something: a descriptor, or a Windows handle.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import faulthandler
import functools
import mmap
import os
import secrets
import selectors
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")

# Linux may schedule each session apart, and a yield then passes no core between two. So there a
# child stays in the parent's session, if Python allows that.
SHARES_SESSION = sys.platform == "linux" and sys.version_info >= (3, 11)

# `select` fails on descriptors over 1,023. But Windows has no `poll`, nor do some builds for macOS.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

if sys.platform == "win32":
    import msvcrt
    from multiprocessing.connection import PipeConnection

    MAX_CHILDREN = 512  # for one call; Python's `select` takes no more sockets
    WHOLE_MESSAGE = 0
    BUSY_FILE_SECONDS = 60.0  # long enough for another process to load a large replay file
    # `multiprocessing` would pickle these for one child only, and a pool starts many from one.
    PIPE_TYPES: list[type] = [PipeConnection]

    _KILL_ON_JOB_CLOSE = 0x2000
    _JOB_LIMITS = 9  # names a structure of 144 bytes, whose flags lie at byte 16
    _MAY_JOIN = 0x1
    _FOREVER = -1
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)  # handles fit ctypes' C int

    def _call(function: str, *arguments: object) -> int:
        """Call a function of Windows that returns 0 if it fails."""
        result = getattr(_kernel32, function)(*arguments)
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    class Family:
        """See the POSIX class below. With no forks, this one needs no `release`."""

        def __init__(self) -> None:
            self._name = f"envtools-{secrets.token_hex(8)}"
            self._job = _call("CreateJobObjectW", None, self._name)
            self._event = _call("CreateEventW", None, False, False, f"{self._name}-stack")
            limits = struct.pack("16xI124x", _KILL_ON_JOB_CLOSE)
            _call("SetInformationJobObject", self._job, _JOB_LIMITS, limits, len(limits))

        def start(
            self, command: list[str], handles: list[int], stack_file: int, env: dict[str, str]
        ) -> subprocess.Popen[bytes]:
            stack_handle = msvcrt.get_osfhandle(stack_file)
            handles = [*handles, stack_handle]
            for handle in handles:
                os.set_handle_inheritable(handle, True)
            self._process = subprocess.Popen(
                [*command, self._name, str(stack_handle)],
                stdin=subprocess.DEVNULL,
                env=env,
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
            )
            return self._process

        @staticmethod
        def join(name: str, stack_handle: str) -> None:
            # The child joins by itself, since in a venv the parent has started only a launcher.
            job = _call("OpenJobObjectW", _MAY_JOIN, False, name)  # it fails if the parent is gone
            _call("AssignProcessToJobObject", job, ctypes.c_void_p(-1))  # -1 is this process
            _call("CloseHandle", job)
            event = _call("CreateEventW", None, False, False, f"{name}-stack")
            stack_file = msvcrt.open_osfhandle(int(stack_handle), os.O_NOINHERIT)
            faulthandler.enable(stack_file)

            def write_stack() -> None:
                _kernel32.WaitForSingleObject(event, _FOREVER)
                faulthandler.dump_traceback(stack_file)

            threading.Thread(target=write_stack, daemon=True).start()

        def ask_for_stack(self) -> None:
            _call("SetEvent", self._event)

        def kill(self) -> None:
            job, self._job = self._job, 0
            if job:
                _call("CloseHandle", job)
                _call("CloseHandle", self._event)
            if hasattr(self, "_process"):
                self._process.kill()  # it may not have joined yet
                self._process.wait()

else:
    import fcntl
    import termios

    MAX_CHILDREN = 4096  # for one call; so many bare interpreters already need over 100 GB
    WHOLE_MESSAGE = socket.MSG_WAITALL
    BUSY_FILE_SECONDS = 0.0
    PIPE_TYPES: list[type] = []

    _OWN_GROUP: dict[str, Any] = (
        {"process_group": 0} if SHARES_SESSION else {"start_new_session": True}
    )
    # Nothing is ever written to a watchdog, so its `read` returns when the parent is gone. It is a
    # process because a thread in the child could not run while a stuck env holds the GIL.
    _WATCHDOG = 'read line; command -p sleep 2; kill -s KILL -- "-$0"'

    class Family:
        """A child and all that it starts. They leave Ctrl-C to the parent, and die with it."""

        def __init__(self) -> None:
            self._processes: list[subprocess.Popen[bytes]] = []  # the child, and its watchdog
            self._watchdog_line, self._watchdog_end = socket.socketpair()
            self._watchdog_end.setblocking(True)

        def start(
            self, command: list[str], handles: list[int], stack_file: int, env: dict[str, str]
        ) -> subprocess.Popen[bytes]:
            """Start the child. It gets two more arguments, which it must pass to `join`."""
            handles = [*handles, stack_file]
            # A terminal may stop a background job that prints, so the child inherits a mask against
            # that, and keeps it until it has left the terminal.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
            try:
                child = subprocess.Popen(
                    [*command, " ".join(map(str, handles)), str(stack_file)],
                    pass_fds=handles,
                    stdin=subprocess.DEVNULL,
                    env=env,
                    **_OWN_GROUP,
                )
                self._processes.append(child)
                watchdog = subprocess.Popen(
                    ["/bin/sh", "-c", _WATCHDOG, str(child.pid)],
                    stdin=self._watchdog_end.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
                self._processes.append(watchdog)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                self._watchdog_end.close()
            return child

        @staticmethod
        def join(handles: str, stack_file: str) -> None:
            """Run in the child, before anything else."""
            # Give up the controlling terminal, as a new session would. Printing to it still works.
            # As a background job, the child could change the terminal's modes, and a shell that an
            # env starts would stop itself until it came to the foreground.
            with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
                fcntl.ioctl(terminal, termios.TIOCNOTTY)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTTOU])
            for handle in handles.split():
                os.set_inheritable(int(handle), False)
            faulthandler.enable(int(stack_file))
            faulthandler.register(signal.SIGUSR1, int(stack_file))

        def ask_for_stack(self) -> None:
            """Have the child write its stack to the file, as it also does if it crashes."""
            self._processes[0].send_signal(signal.SIGUSR1)
            self._processes[0].send_signal(signal.SIGCONT)  # a stopped child could write nothing

        def kill(self) -> None:
            """End them all. A second call does no harm."""
            while self._processes:
                process = self._processes[0]
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                del self._processes[:1]  # only now, so that a call after Ctrl-C finishes the job
            self.release()

        def release(self) -> None:
            """Close this process's handles. In a fork, that leaves the family as it is."""
            self._processes = []
            self._watchdog_line.close()


class SharedMemory:
    """Memory that leaves nothing behind, however a process ends.

    A child inherits its `handles`, and is then sent a pickle of it.
    """

    def __init__(self) -> None:
        self._name = f"envtools-{secrets.token_hex(8)}"
        self.handles: list[int] = []
        if hasattr(os, "memfd_create"):  # which some builds for Linux lack, as conda's may
            self.handles = [os.memfd_create(self._name)]  # no disk backs it
        elif sys.platform != "win32":
            with tempfile.TemporaryFile() as file:
                self.handles = [os.dup(file.fileno())]

    def map(self, size: int) -> mmap.mmap:
        """Map `size` bytes. The parent must come first, and mappings of one size are the same."""
        if sys.platform == "win32":
            return mmap.mmap(-1, size, tagname=f"{self._name}-{size}")
        if os.fstat(self.handles[0]).st_size < size:
            os.ftruncate(self.handles[0], size)
        return mmap.mmap(self.handles[0], size)

    def close(self) -> None:
        """Map no more. What is mapped already stays."""
        for handle in self.handles:
            os.close(handle)


def limit_waits(end: socket.socket, seconds: float) -> None:
    """Let each call on a socket wait for `seconds`, which is under 1. With 0 there is no limit."""
    if sys.platform == "win32":  # whose own timeouts spoil a socket, and whose pairs are TCP
        end.settimeout(seconds or None)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return
    # A blocking socket moves a long message in one call. Python's own timeouts move it in pieces,
    # and a thread would have to win the GIL back from the learner after each.
    end.setblocking(True)
    limit = struct.pack("ll", 0, int(seconds * 1e6))
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)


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


def memory_limit() -> int:
    """Return the bytes of the machine's memory, or of its container's if that is less."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # the structure's own size, and then the total
        _call("GlobalMemoryStatusEx", status)
        return status[1]
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(ValueError, OSError):
            limit = min(limit, int(Path("/sys/fs/cgroup", name).read_text()))
    return limit


def patiently(action: Callable[..., Result], *arguments: object) -> Result:
    """Open or rename a file, and on Windows try again for as long as it is in use.

    There a file cannot be replaced while anyone has it open, a virus scanner included, nor be
    opened while it is being replaced.
    """
    deadline = time.monotonic() + BUSY_FILE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return action(*arguments)
        time.sleep(0.002)
    return action(*arguments)


def sync_folder(folder: Path) -> None:
    """Make a new name in a folder survive a power cut, where the system has a way to."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows and some network file systems refuse, each with an error of its own.
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise


def map_file(path: Path, size: int, *, private: bool, scattered: bool) -> np.ndarray:
    """View a file's first `size` bytes, which it must have, until the last view is dropped.

    Python's `mmap` holds a descriptor for each mapping, and a process often gets only 1,024. A
    dataset of 64 parts with 16 arrays in a step has more files than that, so this calls the C
    library.

    Args:
        private: The view can be written to, which leaves the file as it is.
        scattered: It will be read at random places.
    """
    with open(path, "rb") as file:
        if sys.platform == "win32":  # which has no such limit, and no such library
            access = mmap.ACCESS_COPY if private else mmap.ACCESS_READ
            return np.frombuffer(mmap.mmap(file.fileno(), size, access=access), np.uint8)
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if private else 0)
        sharing = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        address = _libc().mmap(None, size, protection, sharing, file.fileno(), 0)
        if address == ctypes.c_void_p(-1).value:
            number = ctypes.get_errno()
            raise OSError(number, f"cannot map the file: {os.strerror(number)}", str(path))
    if scattered:  # reading ahead would fetch 128 kB for each row
        _libc().madvise(address, size, mmap.MADV_RANDOM)
    return np.asarray(_Mapping(address, size, writeable=private))


class _Mapping:
    """The owner of mapped memory. Every array that views the memory refers to it."""

    def __init__(self, address: int, size: int, *, writeable: bool) -> None:
        data = (address, not writeable)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}
        unmap = weakref.finalize(self, _libc().munmap, address, size)
        unmap.atexit = False  # a daemon thread may still be reading


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span = (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.madvise.argtypes = [*span, ctypes.c_int]
    libc.munmap.argtypes = span
    return libc
