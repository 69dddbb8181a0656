"""A worker's failure is reported soon, with its place, and leaves nothing behind."""

import functools
import gc
import sys
import time

import pytest

from envtools import make_vec
from envtools.parallel import WorkerError
from tests.vector import helpers as h
from tests.vector.envs import Faulty


@pytest.fixture
def before():
    gc.collect()
    return h.holdings()


def third_is(fault, where="step", first=None):
    """Make envs for blocks of one and two."""
    return [functools.partial(Faulty, first, where), Faulty, lambda: Faulty(fault, where)]


@pytest.mark.parametrize(
    ("fault", "first", "message"),
    [
        ("raise", "hold the GIL", "raised KeyError: 'no such joint'"),
        ("unpicklable", None, "raised ValueError.*holds a lock"),
        ("two arguments", None, "raised .*NeedsTwo: left and right"),
        ("sys.exit", None, "raised SystemExit: 4"),
        ("exit", None, "exited with code 3"),
        pytest.param("exit, leaving a fork", None, "exited with code 3", marks=h.needs_fork),
        ("kill", "sleep", h.KILLED),
    ],
)
def test_a_failed_step_names_the_env(before, fault, first, message):
    with make_vec(third_is(fault, first=first), 3, workers=2) as envs:
        envs.reset()
        with pytest.raises(WorkerError, match=f"^env 2 in worker 1 {message}") as caught:
            envs.step([0, 0, 0])
        assert h.children() == before[0]
        assert ("in misbehave" in str(caught.value)) == message.startswith("raised")
        assert isinstance(caught.value.__cause__, KeyError) == (fault == "raise")
        with pytest.raises(WorkerError, match=r"make a new env: env 2"):
            envs.reset()
    del caught
    gc.collect()
    assert h.holdings() == before


@pytest.mark.parametrize(("where", "first"), [("init", "sleep"), ("reset", None)])
def test_a_failed_factory_or_reset_names_the_env(before, where, first):
    with pytest.raises(WorkerError, match=r"(?s)^env 2 .*holds a lock.*in misbehave"):
        make_vec(third_is("unpicklable", where, first), 3, workers=2).reset()
    assert h.children() == before[0]


def test_a_worker_killed_while_idle_blames_no_single_env():
    with make_vec(Faulty, 2, workers=1) as envs:
        envs.reset()
        pid = envs.call("pid")[0]
        with pytest.raises(AttributeError):
            envs.get_attr("missing")
        h.kill(pid)
        with pytest.raises(WorkerError, match=f"worker 0, with envs 0 to 1, {h.KILLED}"):
            envs.step([0, 0])


@pytest.mark.usefixtures("only_idle_workers_stall")
def test_step_timeout_names_the_stuck_env(before):
    with make_vec(third_is("sleep"), 3, workers=2, step_timeout=1.5) as envs:
        envs.reset()
        started = time.monotonic()
        with pytest.raises(WorkerError, match=r"env 2 in worker 1 did not answer within 1\.5 s"):
            envs.step([0, 0, 0])
        assert time.monotonic() - started >= 1.5
        assert h.children() == before[0]


@h.each_place
def test_close_closes_every_env_even_if_one_raises(tmp_path, workers):
    makers = [functools.partial(Faulty, fault, "close") for fault in ("raise", None, None, None)]
    envs = make_vec(makers, 4, workers=workers, folder=tmp_path)
    with pytest.raises(KeyError):
        envs.close()
    envs.close()
    assert len(list(tmp_path.glob("close-*"))) == 4


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_nothing_outlives_the_env(before, closed):
    envs = make_vec(Faulty, 2, workers=2)
    envs.reset()
    kept, simulators = envs.step([0, 0]), envs.call("start_simulator")
    assert h.holdings()[2] != before[2] or sys.platform != "linux"
    if closed:
        envs.close()
    else:
        del envs
    assert h.holdings() == before
    h.wait_until(lambda: not any(map(h.running, simulators)))
    assert kept[1].tolist() == [1, 1]


@h.needs_proc
def test_idle_workers_never_wake(before):
    def wakings():
        tasks = [task for pid in pids for task in h.PROC.glob(f"{pid}/task/*/status")]
        lines = [line for task in tasks for line in task.read_text().splitlines()]
        return [line for line in lines if "ctxt" in line], [h.stat(pid)[11:13] for pid in pids]

    def quiet():
        earlier = wakings()
        time.sleep(0.5)
        return wakings() == earlier

    with make_vec(Faulty, 2, workers=1) as envs:
        envs.reset()
        envs.step([0, 0])
        pids = h.children() - before[0]
        assert pids
        h.wait_until(quiet)
