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
from envtools._processes import channel as doorbell
from envtools._processes import child as cores
from envtools._processes.channel import Doorbell
from envtools.vector import _block_server as _home_core
from envtools.vector import _worker_group
from tests.vector import helpers as h

pytestmark = h.needs_proc


@pytest.fixture
def ends():
    memory = memoryview(mmap.mmap(-1, doorbell.DOORBELL_BYTES))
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
                time.sleep(rng.uniform(0, 2 * doorbell.WATCH_SECONDS))


def test_a_worker_sleeps_after_quick_steps_and_wakes_for_the_next():
    with make_vec("CartPole-v1", 2, workers=1, step_timeout=60) as envs:
        (worker,) = envs._envs._workers
        envs.reset(seed=0)
        for _ in range(3):
            for _ in range(50):
                assert envs.step(np.zeros(2, np.int64))[1].tolist() == [1, 1]
            h.wait_until(lambda: h.stat(worker.process.pid)[0] == "S")


@pytest.mark.parametrize(("workers", "moves"), [(2, 0), (3, 10)], ids=["spare core", "none spare"])
def test_a_worker_returns_to_its_core_now_and_then_and_is_not_pinned(monkeypatch, workers, moves):
    masks = []
    home = _home_core.HomeCore(1, workers)
    with monkeypatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda pid: {9, 2, 5})
        patch.setattr(os, "sched_setaffinity", lambda pid, mask: masks.append(set(mask)))
        for step in range(40):
            now = 1000 + 0.3 * step * _home_core._RETURN_SECONDS
            patch.setattr(time, "monotonic", lambda now=now: now)
            home.return_if_due()
    assert masks == [{5}, {2, 5, 9}] * moves


@pytest.mark.skipif(cores.usable_cores() < 2, reason="needs two cores")
def test_each_worker_tries_a_core_of_its_own_and_steps_on_if_that_is_forbidden():
    def make():
        env = gymnasium.make("CartPole-v1")
        env.masks = []

        def refuse(pid, mask):
            env.masks.append(list(mask))
            raise PermissionError

        os.sched_getaffinity = lambda pid: {4, 7}
        os.sched_setaffinity = refuse
        return env

    with make_vec(make, 2, workers=2, step_timeout=60) as envs:
        envs.reset(seed=0)
        assert envs.step(np.zeros(2, np.int64))[1].tolist() == [1, 1]
        assert envs.get_attr("masks") == ([[4]], [[7]])


def test_affinity_and_quota_limit_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 2, 5})
    for quotas, expected in (([], 3), ([8.0, 2.5], 2), ([0.5], 1)):
        monkeypatch.setattr(cores, "cpu_quotas", lambda *paths, quotas=quotas: quotas)
        assert cores.usable_cores() == expected


def test_quotas_of_both_cgroup_versions_are_read(tmp_path):
    files = {
        "groups": "3:memory:/job\n2:cpu,cpuacct:/job\n0::/pod/box\n",
        "cpu/job/cpu.cfs_quota_us": "-1\n",
        "cpu/job/cpu.cfs_period_us": "100000\n",
        "cpu/cpu.cfs_quota_us": "400000\n",
        "cpu/cpu.cfs_period_us": "100000\n",
        "pod/box/cpu.max": "max 100000\n",
        "pod/cpu.max": "150000 100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cpu_quotas(tmp_path / "groups", tmp_path) == [4.0, 1.5]
    assert cores.cpu_quotas(tmp_path / "missing", tmp_path) == []
