"""Workers stay awake only for a moment, and no wake-up is lost when they fall asleep."""

import mmap
import os
import random
import socket
import time

import gymnasium
import numpy as np
import pytest

from envtools import make_vec
from envtools._processes.channel import DOORBELL_BYTES, HAS_DOORBELLS, WATCH_SECONDS, Doorbell
from envtools._system import usable_cores
from envtools.vector import _worker_group
from tests.vector import helpers as h

pytestmark = pytest.mark.skipif(not HAS_DOORBELLS, reason="needs semaphores in shared memory")


@pytest.fixture
def ends():
    memory = memoryview(mmap.mmap(-1, DOORBELL_BYTES))
    left, right = socket.socketpair()
    with left, right:
        parent = Doorbell(memory, left.fileno(), is_parent=True)
        yield parent, Doorbell(memory, right.fileno(), is_parent=False)


def test_an_empty_message_is_rung_unless_its_receiver_has_gone_to_sleep(ends):
    sender, receiver = ends
    assert not sender.announce(b"first")
    rng = random.Random(0)
    for _ in range(200):
        sender, receiver = receiver, sender
        message = rng.choice([b"", b"", b"long"])
        if rng.random() < 0.3:
            assert not receiver.wait()
            assert not sender.announce(message)
        else:
            assert sender.announce(message) == (not message)
            assert receiver.wait() == (not message)


def test_a_ring_just_before_sleep_is_heard(ends, monkeypatch):
    parent, child = ends
    parent.announce(b"first")
    monkeypatch.setattr(parent, "_watch", lambda: not child.announce(b""))
    assert parent.wait()


def test_watching_in_vain_takes_a_small_share_of_the_time(ends, monkeypatch):
    parent, _ = ends
    now = 1000.0
    watched = 0.0

    def yield_core():
        nonlocal now, watched
        now += 1e-4
        watched += 1e-4

    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now)
        patch.setattr(os, "sched_yield", yield_core)
        for _ in range(2000):
            parent.announce(b"request")
            assert not parent.wait()
            now += 1e-3
    assert 0 < watched < 0.12 * (now - 1000)


@pytest.mark.parametrize("claimed_cores", [1, 64], ids=["asleep", "awake"])
def test_workers_on_one_core_give_every_step_at_any_pace(monkeypatch, claimed_cores):
    monkeypatch.setattr(_worker_group, "usable_cores", lambda: claimed_cores)
    rng = np.random.default_rng(0)
    reference = make_vec("CartPole-v1", 6)
    with make_vec("CartPole-v1", 6, workers=3, step_timeout=60) as envs:
        for worker in envs._envs._workers:
            assert (worker.channel.doorbell is None) == (claimed_cores == 1)
            os.sched_setaffinity(worker.process.pid, {min(os.sched_getaffinity(0))})
        h.assert_same(envs.reset(seed=0), reference.reset(seed=0))
        for _ in range(400):
            actions = rng.integers(2, size=6)
            h.assert_same(envs.step(actions), reference.step(actions))
            if rng.random() < 0.3:  # about as long as a worker stays awake
                time.sleep(rng.uniform(0, 2 * WATCH_SECONDS))


def test_a_worker_sleeps_after_quick_steps_and_wakes_for_the_next():
    with make_vec("CartPole-v1", 2, workers=1, step_timeout=60) as envs:
        (worker,) = envs._envs._workers
        envs.reset(seed=0)
        for _ in range(3):
            for _ in range(50):
                assert envs.step(np.zeros(2, np.int64))[1].tolist() == [1, 1]
            h.wait_until(lambda: h.stat(worker.process.pid)[0] == "S")


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_a_worker_returns_to_its_core_now_and_then_and_is_not_pinned():
    def make():
        env = gymnasium.make("CartPole-v1")
        env.now, env.cores, env.masks, env.forbidden = 1000.0, {7, 4}, [], False

        def move(pid, mask):
            env.masks.append(list(mask))
            if env.forbidden:
                raise PermissionError

        time.monotonic = lambda: env.now
        os.sched_yield = lambda: setattr(env, "now", env.now + 1e-4)
        os.sched_getaffinity = lambda pid: env.cores
        os.sched_setaffinity = move
        return env

    def masks_of_two_steps(now):
        envs.set_attr("masks", [[], []])
        envs.set_attr("now", now)
        for _ in range(2):
            assert envs.step(np.zeros(2, np.int64))[1].tolist() == [1, 1]
        return envs.get_attr("masks")

    with make_vec(make, 2, workers=2, step_timeout=60) as envs:
        envs.reset(seed=0)
        assert masks_of_two_steps(2000) == ([[4], [4, 7]], [[7], [4, 7]])
        envs.set_attr("forbidden", True)
        assert masks_of_two_steps(3000) == ([[4]], [[7]])
        envs.set_attr("cores", {4, 7, 9})  # with one to spare, they stay where they are
        assert masks_of_two_steps(4000) == ([], [])


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 3),
        ({"cpu.max": "max 100000"}, 3),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_affinity_and_quota_limit_the_cores(monkeypatch, tmp_path, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 2, 5})
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected
