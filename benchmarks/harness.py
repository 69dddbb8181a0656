"""Timing two functions in turn, and writing the result as a table row."""

import importlib
import multiprocessing
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np


def race(ours, peer, *, rounds=21, seconds=0.1):
    """Return the median seconds a call of each function, and the median ratio peer / ours.

    The two take turns, so that a machine that speeds up or slows down affects both alike.
    """
    calls = []
    for fn in (ours, peer):
        fn()  # compile, and fill caches
        once = _time(fn, 1)
        calls.append(max(1, round(seconds / _time(fn, max(1, int(0.01 / once))))))
    times = [(_time(ours, calls[0]), _time(peer, calls[1])) for _ in range(rounds)]
    columns = zip(*((a, b, b / a) for a, b in times), strict=True)
    return tuple(map(statistics.median, columns))


def take_turns(fns, rounds):
    """Return the seconds, `[rounds, len(fns)]`, of slow functions that are called once a round."""
    for fn in fns:
        fn()  # compile, and fill caches
    return np.array([[_time(fn, 1) for fn in fns] for _ in range(rounds)])


def _time(fn, calls):
    start = time.perf_counter()
    for _ in range(calls):
        fn()
    return (time.perf_counter() - start) / calls


def speed_row(work, peer_name, ours, peer, target=None, *, per=1, **settings):
    """Race two functions that each do `per` units of `work`. A ratio above 1 favours envtools."""
    return timed_row(work, peer_name, *race(ours, peer, **settings), target, per=per)


def timed_row(work, peer_name, our_time, peer_time, ratio, target=None, *, per=1):
    """Write the result of a race as a row."""
    goal = "" if target is None else verdict(f"{target:g}x", ratio >= target)
    times = duration(our_time / per), duration(peer_time / per)
    return work, peer_name, *times, f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x", goal


def check_same(ours, peer):
    """Make sure that two functions in a race give the same numbers."""
    np.testing.assert_allclose(ours(), peer(), atol=1e-4)


def verdict(target, met):
    return target if met else f"{target}, **missed**"


def duration(seconds):
    value, unit = (seconds * 1e6, "us") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:.3g} {unit}" if value < 999 else f"{value:,.0f} {unit}"


def resident_bytes():
    """The memory that this process's data occupies now. Linux only.

    Pages of mapped files, such as libraries, are left out: the system loads and drops them at will.
    """
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))


def in_new_process(fn, *args):
    """Call `fn` where no earlier benchmark has left freed memory lying around."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def measure(name):
    """Return the rows of one benchmark, and print each as it comes."""
    warnings.simplefilter("ignore", DeprecationWarning)
    rows = []
    for row in importlib.import_module(f"benchmarks.{name}").run():
        print(" | ".join(filter(None, row)), flush=True)
        rows.append(row)
    return rows
