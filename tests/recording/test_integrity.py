"""No interrupt, fork or copy makes a recorder give wrong data."""

import copy
import multiprocessing
import pickle
import sys

import gymnasium
import numpy as np
import pytest

from envtools import (
    Collector,
    EpisodeScore,
    NStepBuffer,
    PolicyOutput,
    RecordChunks,
    VectorRecordChunks,
    make_vec,
)
from envtools.testing import ScriptedEnv
from tests.recording import helpers as h
from tests.recording.interrupts import SCRIPTS, assert_right, at_every_line, drive_wrapper
from tests.recording.test_state import assert_bootstraps, value_fn

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")


def counting_policy(obs, state):
    """Its state counts the episode's steps. It spoils its arguments, as a policy may."""
    output = PolicyOutput(obs.sum(axis=1) % 2, {"value": value_fn(obs, state)}, state + 1)
    obs[:] = state[:] = -1
    return output


def counting_collector(mode, length):
    inner = [h.logged(script, ("truncated", "terminated")) for script in SCRIPTS]
    envs = make_vec(iter(inner).__next__, len(inner), autoreset_mode=mode)
    collector = Collector(
        envs, counting_policy, length=length, initial_state=np.zeros(1), info_keys=["step"]
    )
    return collector, [env.log for env in inner]


@pytest.mark.parametrize(("mode", "flush"), [(h.NEXT, False), (h.DISABLED, True)])
def test_ctrl_c_at_each_line_of_a_collector(mode, flush):
    def trial(interrupter):
        collector, logs = counting_collector(mode, 2)
        chunks = [collector.collect(1)]
        with interrupter:
            chunks.append(next(collector))
        if flush and (rest := collector.flush()) is not None:
            chunks.append(rest)
        chunks.append(collector.collect())
        assert collector.flush() is None
        assert_right(chunks, logs, may_miss=2)
        assert_bootstraps(chunks)

    at_every_line(trial)


@pytest.mark.parametrize("recovery", ["reset", "step"])
def test_ctrl_c_at_each_line_of_the_single_wrapper(recovery):
    def trial(interrupter):
        delivered, inner = [], h.logged([3, 9])
        on_chunk = None if recovery == "reset" else delivered.append
        env = RecordChunks(inner, 2, on_chunk=on_chunk, info_keys=["step"])

        def step():
            if any(env.step(1)[2:4]):
                env.reset()

        popped = drive_wrapper(env, interrupter, env.reset, step, recovery)
        chunks = sorted(delivered + popped, key=lambda chunk: chunk.obs[0].tolist())
        assert_right(chunks, [inner.log], may_miss=3)

    at_every_line(trial)


@pytest.mark.parametrize(("mode", "recovery"), [(h.SAME, "step"), (h.NEXT, "flush")])
def test_ctrl_c_at_each_line_of_the_vector_wrapper(mode, recovery):
    def trial(interrupter):
        inner = h.vector(mode, SCRIPTS)
        envs = VectorRecordChunks(inner, 2, info_keys=["step"])
        chunks = drive_wrapper(envs, interrupter, envs.reset, lambda: envs.step([0, 1]), recovery)
        assert_right(chunks, inner.get_attr("log"), may_miss=3)

    at_every_line(trial)


def paying(pay):
    return gymnasium.wrappers.TransformReward(ScriptedEnv(99), lambda _: pay[0])


def chunk_source(kind, pay):
    """Return a function that records the next chunk, of two rows."""
    if kind is Collector:
        return Collector(paying(pay), length=2).collect
    env = kind(paying(pay) if kind is RecordChunks else h.sync(h.SAME, paying(pay)), 2)
    env.reset()

    def source():
        for _ in range(2):
            env.step(env.action_space.sample())
        return env.pop_chunks()[0]

    return source


def in_a_fork(work):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(work()))
    child.start()
    child.join()
    assert child.exitcode == 0
    return results.get()


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", [Collector, RecordChunks, VectorRecordChunks])
def test_each_forked_process_is_a_stream_of_its_own(kind):
    pay = [0]
    source = chunk_source(kind, pay)
    source()

    def work(amount):
        pay[0] = amount
        return [source(), source()]

    runs = in_a_fork(lambda: work(1)), in_a_fork(lambda: work(100)), work(10_000)
    buffer = NStepBuffer(3, 1.0)
    parts = [buffer.add(run[i]) for i in range(2) for run in runs] + [buffer.flush()]
    sums = sorted(reward for part in parts for reward in part.reward)
    assert sums == [steps * amount for amount in (1, 100, 10_000) for steps in (1, 2, 3, 3)]


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_unseeded_random_actions_differ_between_forks():
    collector = Collector(ScriptedEnv(99), length=64)
    collector.collect()
    first, second = (in_a_fork(lambda: collector.collect().action.tolist()) for _ in range(2))
    assert first != second


class Sink(list):
    def add(self, chunk):
        self.append(chunk)

    def __deepcopy__(self, memo):
        raise AssertionError("the sink was copied")


@pytest.mark.parametrize("kind", ["single", "remade", "vector"])
@pytest.mark.parametrize("bound", [False, True])
def test_a_deep_copy_feeds_no_real_sink(kind, bound):
    sink = Sink()
    on_chunk = sink.add if bound else lambda chunk: sink.add(chunk)
    if kind == "vector":
        env, action = VectorRecordChunks(h.vector(h.SAME), 2, on_chunk=on_chunk), [0, 0, 0]
    else:
        env, action = RecordChunks(gymnasium.make("CartPole-v1"), 2, on_chunk=on_chunk), 0
        env = gymnasium.make(env.spec) if kind == "remade" else env
    env.reset(seed=0)
    env.step(action)
    imagined = copy.deepcopy(env)
    imagined.step(action)
    imagined.close()
    assert not sink
    env.step(action)
    assert len(sink) == 1
    assert h.rows(imagined.pop_chunks()) == h.rows(sink)


def test_a_deep_copy_has_observations_of_its_own():
    env = RecordChunks(h.logged([9]), 4)
    env.reset()
    env.step(0)
    imagined = copy.deepcopy(env)
    imagined.reset()
    env.step(1)
    imagined.step(0)
    env.close(), imagined.close()
    assert h.column(env.pop_chunks(), "next_obs") == [[0, 1], [0, 2]]
    assert h.column(imagined.pop_chunks(), "obs") == [[0, 0], [1, 0]]


def test_a_shallow_copy_steps_the_same_env_into_the_same_recording():
    env = RecordChunks(h.logged([2]), 8)
    twin = copy.copy(env)
    env.reset()
    twin.step(0), env.step(1), twin.reset(), env.step(0)
    twin.flush()
    h.assert_matches_logs(env.pop_chunks(), [env.env.log])


def test_a_count_of_steps_can_be_resumed():
    collector = Collector(ScriptedEnv(3), length=4, total_steps=10)
    collector.steps = 7
    assert [chunk.valid.sum() for chunk in collector] == [3]
    assert collector.steps == 10


def test_an_episode_score_from_the_first_release_loads():
    saved = b"\x80\x02cenvtools\nEpisodeScore\nK\x01G@\x04\x00\x00\x00\x00\x00\x00K\x03\x87\x81."
    assert pickle.loads(saved) == EpisodeScore(lane=1, score=2.5, length=3)


@pytest.mark.parametrize("value", [EpisodeScore(1, 2.5, 3), PolicyOutput([0], {"v": [1.0]})])
def test_a_new_pickle_names_no_private_module(value):
    saved = pickle.dumps(value)
    assert b"_recording" not in saved
    assert pickle.loads(saved) == copy.copy(value) == copy.deepcopy(value) == value


def test_a_handler_may_take_a_collectors_state_at_each_line():
    def trial(interrupter):
        collector, logs = counting_collector(h.SAME, 3)
        states = []
        interrupter.handler = lambda: states.append(collector.state_dict())
        with interrupter:
            chunks = [collector.collect()]
        chunks.append(collector.collect())
        assert_right(chunks, logs, may_miss=0)
        assert_bootstraps(chunks)
        for state in states:
            resumed, _ = counting_collector(h.SAME, 3)
            resumed.load_state_dict(state)
            if (held := resumed.flush()) is not None:
                assert_right([held], logs, may_miss=5)

    at_every_line(trial)
