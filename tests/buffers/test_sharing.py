"""Buffers under threads, forks, copies, signals and Ctrl-C."""

import copy
import functools
import itertools
import multiprocessing
import os
import pickle
import sys
import threading
import tracemalloc

import numpy as np
import pytest

from envtools import Chunk, NStepBuffer, ReplayBuffer
from tests.buffers.replay_helpers import counting, filled
from tests.strategies import assert_same
from tests.vector import helpers as h


def send_sample(replay, queue):
    queue.put(replay.sample(16).index.tolist())


def samples_in_children(replay, count, method="fork"):
    context = multiprocessing.get_context(method)
    queue = context.Queue()
    children = [context.Process(target=send_sample, args=(replay, queue)) for _ in range(count)]
    try:
        for child in children:
            child.start()
        return [tuple(queue.get(timeout=60)) for _ in children]
    finally:
        for child in children:
            child.kill()
            child.join()


@h.needs_fork
@pytest.mark.parametrize("method", [h.FORK, "spawn"])
def test_an_unseeded_buffer_draws_other_samples_in_each_process(method, tmp_path):
    filled(100, counting(0, 100), seed=None).save(tmp_path / "replay")
    replay = ReplayBuffer.load(tmp_path / "replay")
    assert len(set(samples_in_children(replay, 2, method))) == 2


class Subclass(ReplayBuffer):
    pass


def samples_through_a_pipe(replay, count):
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, writer:
        copies = (writer.send(replay) or reader.recv() for _ in range(count))
        return [tuple(each.sample(16).index) for each in copies]


@h.needs_fork
@pytest.mark.parametrize("kind", [ReplayBuffer, Subclass])
def test_each_worker_of_a_seeded_buffer_draws_its_own_samples_alike_in_each_run(kind):
    def run(workers):
        replay = kind(20, gamma=0.5, seed=3)
        replay.add(counting(0, 20))
        replay.sample(1)  # now the kernels are loaded
        drawn = samples_in_children(replay, workers) + samples_through_a_pipe(replay, workers)
        return [*drawn, tuple(replay.sample(16).index)]

    drawn = run(2)
    assert len(set(drawn)) == 5 and run(2) == drawn
    assert run(0) == drawn[-1:]


@h.needs_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_forking_and_copying_while_a_thread_adds():
    chunk = counting(0, 2000, width=50)
    replay, stop = filled(3000, chunk, seed=None), threading.Event()
    replay.sample(1)

    def keep_adding():
        while not stop.is_set():
            replay.add(chunk)

    thread = threading.Thread(target=keep_adding)
    thread.start()
    try:
        assert len(set(samples_in_children(replay, 6))) == 6
        for how in (copy.copy, copy.deepcopy) * 20:
            batch = how(replay).sample(50)
            assert_same(batch.obs[:, 0], -batch.action)
    finally:
        stop.set()
        thread.join()


@h.needs_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_one_thread_copies_while_another_forks():
    replay = filled(100)
    stop = threading.Event()

    def keep_copying():
        while not stop.is_set():
            copy.copy(replay)

    def fork_often():
        for _ in range(20):
            if (child := os.fork()) == 0:
                os._exit(0)
            os.waitpid(child, 0)

    copier, forker = (threading.Thread(target=f, daemon=True) for f in (keep_copying, fork_often))
    copier.start()
    forker.start()
    forker.join(60)
    stop.set()
    assert not forker.is_alive()


def at_each_line(call, action):
    """Run `call`, and `action` before each line of envtools that it runs, as a signal might."""

    def trace(frame, event, arg):
        if event == "line":
            action()
        return trace if frame.f_globals.get("__name__", "").startswith("envtools") else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        return call()
    finally:
        sys.settrace(earlier)


@pytest.mark.parametrize("call", ["add", "add_step", "sample"])
def test_a_save_in_the_middle_of_a_call_is_whole(call, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # hundreds would take seconds
    obs = np.arange(9)[:, None, None] + np.arange(4)[:, None] + np.zeros(8, int)
    chunk = Chunk.from_episode(obs, np.arange(8), np.arange(8), terminated=True)
    replay = filled(4, chunk[:4], n=2, alpha=1, frame_stack=4)
    replay.add_step(obs[3], 3, 3, obs[4], False, False)
    replay.sample(1)  # now the kernels are loaded
    calls = {
        "add": lambda: replay.add(chunk[4:5]),
        "add_step": lambda: replay.add_step(obs[4], 4, 4, obs[5], False, False),
        "sample": lambda: replay.sample(2),
    }
    sizes = []

    def save_and_check():
        replay.save(tmp_path / "replay")
        loaded = ReplayBuffer.load(tmp_path / "replay")
        batch = loaded.sample(60)
        assert len(set(batch.index)) == len(loaded)
        assert_same(batch.obs, obs[batch.action])
        assert_same(batch.next_obs, obs[batch.action + batch.num_steps])
        sizes.append(len(loaded))

    at_each_line(calls[call], save_and_check)
    assert len(sizes) > 50 and min(sizes) >= 3


@pytest.mark.parametrize("how", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_nstep_buffer_goes_on_by_itself(how):
    buffer = NStepBuffer(3, 0.5)
    buffer.add_step(0, 0, 1, 1, False, False)
    twin = how(buffer)
    assert twin.add_step(1, 0, 100, 2, True, False).reward.tolist() == [51, 100]
    assert buffer.add_step(1, 0, 2, 2, True, False).reward.tolist() == [2, 2]


def test_four_threads_on_one_nstep_buffer():
    buffer, found = NStepBuffer(3, 1), []

    def feed(first):
        chunk = counting(first, first + 200)
        found.extend([buffer.add(chunk[t]) for t in range(200)])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        threads = [threading.Thread(target=feed, args=(1000 * i,)) for i in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    obs, next_obs = (np.concatenate([getattr(b, k) for b in found]) for k in ("obs", "next_obs"))
    assert sorted(obs) == [1000 * i + t for i in range(4) for t in range(200)]
    assert_same(next_obs, np.minimum(obs + 3, obs // 1000 * 1000 + 200))


@pytest.mark.parametrize("by_step", [False, True])
def test_ctrl_c_at_any_line_of_an_nstep_buffer_leaves_its_windows_right(by_step):
    chunk = counting(0, 9)

    def add(buffer, t):
        if by_step:
            return buffer.add_step(t, -t, t, t + 1, False, False)
        return buffer.add(chunk[t])

    def interrupt():
        if next(lines) == stop_at:
            raise KeyboardInterrupt

    def started():
        buffer = NStepBuffer(3, 1)
        return buffer, [add(buffer, t) for t in range(3)]

    lines, stop_at = itertools.count(), None
    at_each_line(functools.partial(add, started()[0], 3), interrupt)
    # On its last two lines, a call has done its work and only returns.
    for stop_at in range(next(lines) - 2):  # noqa: B007
        (buffer, batches), lines = started(), itertools.count()
        with pytest.raises(KeyboardInterrupt):
            at_each_line(functools.partial(add, buffer, 3), interrupt)
        # A lone step has no position, so it is given again. A chunk's gap would show.
        batches += [add(buffer, t) for t in range(3 if by_step else 4, 6)] + [buffer.flush()]
        seen = [obs for batch in batches for obs in batch.obs if obs != 3]
        assert len(seen) == len(set(seen)) >= 4
        for batch in batches:
            assert_same(batch.next_obs, batch.obs + batch.num_steps)
    assert stop_at > 50


def test_add_step_does_not_copy_the_observations_that_it_holds():
    buffer, image = NStepBuffer(500, 0.5), np.zeros((84, 84), np.uint8)
    for _ in range(1200):
        buffer.add_step(image, 0, 1, image, False, False)
    tracemalloc.start()
    try:
        for _ in range(2500):
            assert len(buffer.add_step(image, 0, 1, image, False, False)) == 1
        assert tracemalloc.get_traced_memory()[1] < 20 * image.nbytes
    finally:
        tracemalloc.stop()
