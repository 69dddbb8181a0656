"""Comparisons, and views of processes, that the vector tests share."""

import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil
import pytest

ROOT = pathlib.Path(__file__).parents[2]
PROC = pathlib.Path("/proc")
WINDOWS = sys.platform == "win32"
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_fork = pytest.mark.skipif(WINDOWS, reason="Windows has no fork")
needs_signals = pytest.mark.skipif(WINDOWS, reason="Windows lacks this signal")
needs_limits = pytest.mark.skipif(WINDOWS, reason="Windows has no setrlimit")
deletes_open_files = pytest.mark.skipif(WINDOWS, reason="Windows cannot delete an open file")
KILLED = "exited with code 15" if WINDOWS else "was killed by signal SIGKILL"  # by `kill`
FORK = pytest.param("fork", marks=needs_fork)
each_place = pytest.mark.parametrize("workers", [0, 2], ids=["in-process", "workers"])


def assert_same(got, want):
    """Compare nests by structure, type, dtype and value."""
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        for key in want:
            assert_same(got[key], want[key])
    elif isinstance(want, np.ndarray) and want.dtype != object:
        np.testing.assert_array_equal(got, want, strict=True)
    elif isinstance(want, (tuple, list, np.ndarray)):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert got == want


def stat(pid):
    """Return a process's fields from its state onwards, or None if it is gone."""
    with contextlib.suppress(OSError):
        return (PROC / str(pid) / "stat").read_text().rpartition(")")[2].split()


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(pid):
    psutil.Process(pid).kill()


def press_ctrl_c(pid):
    """Interrupt all the processes on the terminal of one that was started `ON_ITS_OWN`."""
    if not WINDOWS:
        return os.killpg(pid, signal.SIGINT)
    press = f"""if True:
        import ctypes
        windows = ctypes.windll.kernel32
        windows.FreeConsole()
        assert windows.AttachConsole({pid})
        windows.SetConsoleCtrlHandler(None, True)  # not this process
        assert windows.GenerateConsoleCtrlEvent(0, 0)
    """
    subprocess.run([sys.executable, "-c", press], check=True)


ON_ITS_OWN = (
    {"creationflags": subprocess.CREATE_NEW_CONSOLE} if WINDOWS else {"start_new_session": True}
)


def runnable(pid):
    """Tell whether any thread of a process has work to do, with a core or waiting for one."""
    with contextlib.suppress(OSError):
        threads = os.listdir(PROC / str(pid) / "task")
        return any((stat(f"{pid}/task/{thread}") or "Z")[0] in "RD" for thread in threads)
    return False


def children(parent=None):
    """Find a process's children, zombies too."""
    return {child.pid for child in psutil.Process(parent).children()}


def holdings():
    """List this process's children, and on Linux its descriptors and shared mappings."""
    if sys.platform != "linux":
        return children(), [], []
    maps = [line for line in (PROC / "self/maps").read_text().splitlines() if "memfd:" in line]
    return children(), sorted(os.listdir(PROC / "self/fd")), maps


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


@contextlib.contextmanager
def script(folder, source, *arguments):
    """Start a script in a process group of its own, with pipes for all three streams."""
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    with subprocess.Popen(
        [sys.executable, "-u", path, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **ON_ITS_OWN,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def run_script(folder, source):
    """Run a script to its end, and return its lines and its stderr."""
    with script(folder, source) as process:
        out, err = process.communicate(timeout=90)
    assert process.returncode == 0, err
    return out.splitlines(), err
