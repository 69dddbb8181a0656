"""The protocol that all children speak: one deadline covers every byte of a request and reply."""

import contextlib
import functools
import os
import pickle
import socket
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from envtools import make_vec
from envtools._processes import protocol
from envtools._processes.channel import Channel
from envtools.parallel import ActorPool, WorkerError, run_workers
from tests.parallel import cast
from tests.vector import helpers as h
from tests.vector.envs import Echo

MEGABYTE = bytes(2**20)  # more than a socket holds


@pytest.fixture(autouse=True)
def a_hang_fails_the_test():
    """Kill this test's children after a while, which ends any wait with the wrong error."""
    before = h.children()

    def kill():
        for pid in h.children() - before:
            h.kill(pid)

    timer = threading.Timer(90, kill)
    timer.start()
    yield
    timer.cancel()


def stop(pid):
    psutil.Process(pid).suspend()
    h.wait_until(lambda: not h.runnable(pid))


@pytest.mark.parametrize("big", ["options", "actions"])
@pytest.mark.usefixtures("only_idle_workers_stall")
def test_step_timeout_covers_sending_to_a_stopped_worker(big):
    def make_env():
        env = Echo(spaces.Box(0, 1, (2**17,), np.float32))
        env.pid = os.getpid()
        return env

    with make_vec(make_env, 1, workers=1, step_timeout=1) as envs:
        options = {"map": MEGABYTE}
        actions = np.ones((1, 2**17))  # not the space's dtype, so they are sent in the request
        envs.reset(options=options)
        assert envs.step(actions)[0].all()
        stop(envs.get_attr("pid")[0])
        started = time.monotonic()
        with pytest.raises(WorkerError, match=r"^env 0 in worker 0 did not answer within 1 s"):
            envs.reset(options=options) if big == "options" else envs.step(actions)
        assert time.monotonic() - started >= 1


@pytest.mark.parametrize("trickle", [False, True])
@pytest.mark.usefixtures("only_idle_workers_stall")
def test_step_timeout_covers_a_half_sent_reply(trickle):
    def send_half(channel, message):
        channel._socket.send((10**6).to_bytes(8, "little") + b"half")
        while True:
            time.sleep(0.01)
            if trickle:
                channel._socket.send(b".")

    class HalfReply(Echo):
        def step(self, action):
            Channel.begin_send = send_half
            return super().step(action)

    with make_vec(lambda: HalfReply(spaces.Discrete(2)), 1, workers=1, step_timeout=0.5) as envs:
        envs.reset()
        with pytest.raises(WorkerError, match=r"(?s)did not answer within 0\.5 s.*in send_half"):
            envs.step([0])


@pytest.mark.usefixtures("only_idle_workers_stall")
def test_an_actors_timeout_covers_sending_it_parameters(tmp_path):
    make_env = functools.partial(cast.Probe, tmp_path)
    with ActorPool(make_env, cast.Constant, actors=1, length=4, timeout=1, queue_size=0) as pool:
        pid = int(next(pool).obs[0, 0, 1])
        h.wait_until(lambda: pool._supervisor._queue)  # the actor is idle until that is read
        stop(pid)
        pool.publish({"action": [1], "weights": MEGABYTE})
        next(pool)
        with pytest.raises(WorkerError, match=r"^actor 0 stalled: it made no chunk for 1 s"):
            next(pool)


def test_a_workers_timeout_covers_sending_it_arguments(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(protocol, "_START_SECONDS", 0)
    with pytest.raises(WorkerError, match=r"^worker 0 stalled: it took over 0\.3 s to start"):
        run_workers(cast.spend, workers=1, total_steps=1, args=(MEGABYTE,), timeout=0.3)


@pytest.mark.parametrize("size", [0, 2**20], ids=["receiving", "sending"])
@h.needs_signals
def test_frequent_signals_as_from_a_profiler_do_not_put_a_timeout_off(tmp_path, size):
    source = f"""
        import os, signal
        from envtools import make_vec
        from envtools.parallel import WorkerError
        from envtools.testing import ScriptedEnv

        def make_env():
            env = ScriptedEnv(3)
            env.pid = os.getpid()
            return env

        envs = make_vec(make_env, 1, workers=1, step_timeout=0.3)
        os.kill(envs.get_attr("pid")[0], signal.SIGSTOP)
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        try:
            envs.reset(options=dict(map=bytes({size})))
        except WorkerError as error:
            print(error)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert "did not answer within 0.3 s" in h.run_script(tmp_path, source)[0][0]


def test_a_parent_that_was_suspended_blames_no_worker(monkeypatch):
    clock = iter([0, 0.05, 3600, 3600.4, 3600.5])
    monkeypatch.setattr(protocol, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    timer = protocol.StallTimer(1, "")
    assert [timer.expired() for _ in range(4)] == [False, False, False, True]


@pytest.mark.parametrize("size", [0, 1, 2**16, 2**16 + 1, 2**21])
def test_a_message_arrives_whole_however_its_transfer_is_cut(size):
    message = np.random.default_rng(0).bytes(size)
    ends = socket.socketpair()
    with ends[0], ends[1]:
        sender, receiver = (Channel(end, wait_seconds=0.001) for end in ends)
        for _ in range(2):
            sender.begin_send(message)
            while (received := receiver.resume_receive()) is None:
                if sender.unsent:
                    sender.resume_send()
            assert received == message and not sender.unsent
        for part, expected in [((2).to_bytes(8, "little"), None), (b"o", None), (b"k", b"ok")]:
            ends[0].send(part)
            assert receiver.resume_receive() == expected


def test_large_and_unreadable_results_and_a_thread_that_still_claims():
    class Unreadable:
        def __reduce__(self):
            return int, ("x",)

    def work(ctx, data):
        def keep_claiming():
            while ctx.claim(1):
                pass

        threading.Thread(target=keep_claiming, daemon=True).start()
        ctx.claim(1)
        return Unreadable() if ctx.rank else data

    options = {"total_steps": 10**9, "args": (MEGABYTE,), "on_failure": "continue"}
    with pytest.warns(RuntimeWarning, match="worker 1 returned a result that could not") as warned:
        assert run_workers(work, workers=2, **options) == [MEGABYTE, None]
    assert warned[0].filename == __file__


def test_a_worker_error_that_release_0_1_pickled_loads():
    saved = (
        b"cenvtools.parallel\nWorkerError\np0\n(Vworker 1 failed\np1\ntp2\nRp3\n"
        b"(dp4\nVrank\np5\nI1\nsb."
    )
    old = pickle.loads(saved)
    for error in (old, pickle.loads(pickle.dumps(old))):
        assert (type(error), str(error), error.rank) == (WorkerError, "worker 1 failed", 1)
    assert b"envtools.parallel" in pickle.dumps(old) and b"_processes" not in pickle.dumps(old)


@pytest.mark.parametrize("size", [10, 70_000])
def test_a_report_that_overtakes_an_abandoned_claim_is_the_one_received(size):
    """A signal's handler may raise in a worker that has sent a claim, and not yet had its grant."""
    with contextlib.ExitStack() as stack:
        worker, parent = (Channel(stack.enter_context(end)) for end in socket.socketpair())
        worker.send(b"claim")
        worker.begin_send(b"r" * size)
        with ThreadPoolExecutor(1) as thread:
            received = thread.submit(parent.receive)
            while worker.unsent:
                worker.resume_send()
            assert bytes(received.result()) == b"r" * size
