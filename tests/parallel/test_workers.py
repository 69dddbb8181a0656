"""`run_workers`: the budget, what each worker starts with, and every way for one to fail."""

import os
import random
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from envtools import Collector
from envtools.parallel import WorkerError, run_workers
from envtools.testing import ScriptedEnv
from tests.parallel import cast
from tests.vector import helpers as h


def test_with_one_worker_dead_and_one_slow_the_rest_stop_together_on_the_exact_total():
    def work(ctx):
        if ctx.rank == 7:
            raise IndexError("an empty segment")
        rows = []
        with Collector(ScriptedEnv([1, 5, 6]), length=5) as collector:
            while granted := ctx.claim(5):
                rows.append(int(collector.collect(granted).valid.sum()))
                time.sleep(0.2 if ctx.rank == 0 else 0.01)
        return rows, ctx.steps, ctx.claim(1)

    with pytest.warns(RuntimeWarning, match="worker 7 raised IndexError"):
        *results, dead = run_workers(work, workers=8, total_steps=2003, on_failure="continue")
    rows, steps, late_grants = zip(*results, strict=True)
    every = [n for own in rows for n in own]
    assert dead is None and sorted(every) == [3] + [5] * 400
    assert set(steps) == {2003} and set(late_grants) == {0}
    assert len(rows[0]) < len(every) / 7  # the slow one took less than an equal share


def test_seeds_differ_between_workers_and_repeat_between_runs():
    def draw(ctx):
        threads = int(os.environ["OPENBLAS_NUM_THREADS"])
        if sys.platform == "linux":
            threads = psutil.Process().num_threads()  # NumPy's BLAS has started its own by now
        return ctx.rank, threads, (ctx.seed, random.random(), np.random.random())

    first, again, other = (run_workers(draw, workers=2, total_steps=1, seed=s) for s in (0, 0, 1))
    assert first == again
    assert [result[:2] for result in first] == [(0, 1), (1, 1)]
    assert len({value for *_, values in first + other for value in values}) == 12


FAULTS = {
    "raise": ("raised IndexError: an empty segment", "in misbehave", IndexError),
    "unpicklable": ("Unpicklable: it holds a lock", "in misbehave", type(None)),
    "sys.exit": ("raised SystemExit: 3", "in misbehave", SystemExit),
    "os._exit": ("exited with code 4", "", type(None)),
    "SIGKILL": (h.KILLED, "", type(None)),
    "SIGSTOP": ("stalled: it made no claim for 1.5 s", "in misbehave", type(None)),
    "sleep": ("stalled: it made no claim for 1.5 s", "in misbehave", type(None)),
}


@pytest.mark.parametrize(
    "how", [pytest.param(how, marks=[h.needs_signals] * (how == "SIGSTOP")) for how in FAULTS]
)
@pytest.mark.usefixtures("only_idle_workers_stall")
def test_a_failure_is_reported_with_its_rank_and_cause(how, tmp_path):
    what, where, cause = FAULTS[how]
    options = {"args": (how, tmp_path), "timeout": 1.5 if "stalled" in what else None}
    before = h.holdings()
    with pytest.raises(WorkerError, match=f"^worker 1 .*{what}") as caught:
        run_workers(cast.fail_in_worker_1, workers=2, total_steps=10**9, **options)
    assert (tmp_path / "when").exists()  # the others would never end
    assert caught.value.rank == 1 and where in str(caught.value)
    assert type(caught.value.__cause__) is cause
    assert h.children() <= before[0] and len(h.holdings()[1]) <= len(before[1])


@pytest.mark.usefixtures("only_idle_workers_stall")
def test_continue_gives_the_rest_of_the_budget_to_the_others(tmp_path):
    def work(ctx):
        if ctx.rank == 0:
            while not (tmp_path / "pid").exists() or alive():
                steps.append(ctx.claim(1))
                time.sleep(0.05)
            return sum(steps) + ctx.claim(10**6)
        ctx.claim(5)
        (tmp_path / "new").write_text(str(os.getpid()))
        (tmp_path / "new").rename(tmp_path / "pid")
        psutil.Process().suspend()
        ctx.claim(10**6)  # it is woken to show its stack

    def alive():
        return psutil.pid_exists(int((tmp_path / "pid").read_text()))

    steps = []
    with pytest.warns(RuntimeWarning, match="worker 1 stalled"):
        results = run_workers(work, workers=2, total_steps=9999, timeout=1.5, on_failure="continue")
    assert results == [9999 - 5, None]


def test_continue_raises_once_no_worker_is_left():
    with pytest.warns(RuntimeWarning, match="going on"), pytest.raises(WorkerError, match="k must"):
        run_workers(lambda ctx: ctx.claim(0), workers=2, total_steps=9, on_failure="continue")


@pytest.mark.usefixtures("only_idle_workers_stall")
def test_a_stall_in_the_middle_of_a_message_is_found():
    def work(ctx):
        ctx._channel._socket.send((1000).to_bytes(8, "little") + b"half")
        time.sleep(600)

    with pytest.raises(WorkerError, match="worker 0 stalled"):
        run_workers(work, workers=1, total_steps=9, timeout=0.3)


def test_no_worker_begins_if_one_fails_to_load(tmp_path):
    def load():
        try:
            (tmp_path / "first").touch(exist_ok=False)
        except FileExistsError:
            time.sleep(0.5)
            raise

    class Argument:
        def __reduce__(self):
            return load, ()

    def work(ctx, argument):
        (tmp_path / "begun").touch()

    with pytest.raises(WorkerError, match="FileExistsError"):
        run_workers(work, workers=2, total_steps=9, args=(Argument(),))
    assert not (tmp_path / "begun").exists()


def test_one_bar_covers_all_workers(capfd):
    assert sum(run_workers(cast.spend, workers=2, total_steps=500, progress=True)) == 500
    bar = capfd.readouterr().err
    assert bar.count("\n") == 1 and "500/500" in bar.split("\r")[-1]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"fn": 3}, "fn must be a function, got 3"),
        ({"workers": 0}, "workers must be"),
        ({"workers": 10**6}, "workers must be an integer from 1 to (4096|512)"),
        ({"total_steps": 1.5}, "total_steps must be"),
        ({"args": "ab"}, "args must be a tuple"),
        ({"args": (threading.Lock(),)}, "fn and args must be picklable"),
        ({"seed": -1}, "seed must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"on_failure": "replace"}, "on_failure must be 'raise' or 'continue'"),
    ],
)
def test_a_wrong_argument_is_refused(wrong, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_workers(**{"fn": cast.spend, "workers": 1, "total_steps": 1} | wrong)
