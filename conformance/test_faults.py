"""Parallel runs always end, when faults strike at random moments."""

import contextlib
import os
import random
import signal
import threading
import time
import uuid
import warnings
from pathlib import Path

import gymnasium as gym

from envtools import Collector
from envtools.parallel import WorkerError, run_workers

RUNS, TIMEOUT = 40, 0.5
SIGNALS = {"kill": signal.SIGKILL, "stall": signal.SIGSTOP, "raise": signal.SIGUSR2}


def fail(*_):
    raise ValueError("a planned fault")


def work(ctx, victim, fault, delay, stamp):
    """A signal lands anywhere: in a step, in a claim, or halfway through a message."""

    def strike():
        Path(stamp).write_text(str(time.time()))
        os.kill(os.getpid(), SIGNALS[fault])

    with Collector("CartPole-v1", length=5, seed=ctx.seed) as collector:
        if ctx.rank == victim:
            signal.signal(signal.SIGUSR2, fail)
            threading.Timer(delay, strike).start()
        while rows := ctx.claim(5):
            collector.collect(rows)
            time.sleep(0.004)  # so that the budget outlasts the delay on any machine
    return collector.steps


def marked(mark):
    """Count the other processes whose environment holds `mark`. Linux only."""
    count = 0
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            count += mark.encode() in path.read_bytes()
    return count


def faulty_run(rng, stamp):
    """Return the seconds from the fault to its report, which must name it."""
    victim, fault = rng.randrange(2), rng.choice(list(SIGNALS))
    on_failure = rng.choice(["raise", "continue"])
    args, reports = (victim, fault, rng.uniform(0, 0.1), stamp), []
    with warnings.catch_warnings():
        warnings.simplefilter("always", RuntimeWarning)
        warnings.showwarning = lambda message, *_: reports.append((str(message), time.time()))
        try:
            run_workers(
                work, workers=2, total_steps=500, args=args, timeout=TIMEOUT, on_failure=on_failure
            )
        except WorkerError as error:
            reports.append((str(error), time.time()))
    words = {"kill": "was killed", "stall": "stalled", "raise": "raised"}[fault]
    ((message, reported),) = reports
    assert f"worker {victim} {words}" in message
    return reported - float(Path(stamp).read_text())


def test_every_run_ends_soon_names_its_fault_and_leaves_no_process(tmp_path, monkeypatch):
    # Other tests register envs, whose packages each of the many workers would import.
    for env_id in set(gym.registry) - {"CartPole-v1"}:
        monkeypatch.delitem(gym.registry, env_id)
    rng = random.Random(0)
    mark = uuid.uuid4().hex
    monkeypatch.setenv("ENVTOOLS_TEST_MARK", mark)  # every child inherits it
    for _ in range(RUNS):
        assert faulty_run(rng, tmp_path / "stamp") < 5
        assert marked(mark) == 0
