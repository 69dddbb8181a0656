"""The rules that every recorded chunk keeps."""

import copy
import pickle
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from envtools import Collector, NStepBuffer, RecordChunks, VectorRecordChunks
from envtools.testing import ScriptedEnv
from tests.recording import helpers as h

quick = settings(derandomize=True, deadline=None, max_examples=120, database=None)
script = st.lists(st.integers(1, 5), min_size=1, max_size=3)
endings = st.lists(st.sampled_from(h.ENDINGS), min_size=1, max_size=3)
masks = st.lists(st.booleans(), min_size=3, max_size=3).filter(any)
calls = st.lists(
    st.one_of(st.sampled_from(["step"] * 8 + ["flush", "reset"]), st.just("step"), masks),
    min_size=8,
    max_size=30,
)


@pytest.mark.parametrize(
    ("mode", "obs", "next_obs", "terminated", "reset", "valid"),
    [
        (h.SAME, [0, 1, 10, 11], [1, 2, 11, 12], [0, 1, 0, 1], [1, 0, 1, 0], [1, 1, 1, 1]),
        (h.DISABLED, [0, 1, 10, 11], [1, 2, 11, 12], [0, 1, 0, 1], [1, 0, 1, 0], [1, 1, 1, 1]),
        (h.NEXT, [0, 1, 2, 10], [1, 2, 10, 11], [0, 1, 0, 0], [1, 0, 0, 1], [1, 1, 0, 1]),
    ],
)
def test_layout_of_a_boundary(mode, obs, next_obs, terminated, reset, valid):
    (chunk,) = h.run(VectorRecordChunks(h.sync(mode, ScriptedEnv(2)), 4), 4)
    assert (chunk.obs[:, 0] @ [10, 1]).tolist() == obs
    assert (chunk.next_obs[:, 0] @ [10, 1]).tolist() == next_obs
    assert chunk.terminated[:, 0].tolist() == terminated
    assert chunk.reset[:, 0].tolist() == reset
    assert chunk.valid[:, 0].tolist() == chunk.reward[:, 0].tolist() == valid
    assert (chunk.reward.dtype, chunk.valid.dtype) == (np.float32, bool)


@pytest.mark.parametrize("steps", range(1, 14))
def test_the_tail_is_written(steps):
    chunks = h.run_single(RecordChunks(ScriptedEnv(3), 4), steps)
    assert [c.valid.sum() for c in chunks] == [min(4, steps - t) for t in range(0, steps, 4)]
    assert {chunk.shape for chunk in chunks} == {(4, 1)}


def play(env, calls, logs, step):
    """Make the calls, and check the chunks against the logs of the inner envs."""
    chunks = []
    env.reset()
    for t, call in enumerate(["step", *calls]):
        if call == "step":
            step(t % 2)
        elif call == "flush":
            env.flush()
        else:
            env.reset(options=None if call == "reset" else {"reset_mask": np.array(call)})
        for lane, log in enumerate(logs):
            left = sum(chunk.valid[:, lane].sum() for chunk in chunks)
            if log[-1].get("abandoned") and len(log) > left:
                log[-1]["truncated"] = True
        chunks += env.pop_chunks()
    env.close()
    chunks += env.pop_chunks()
    h.assert_matches_logs(chunks, logs)
    for lane, log in enumerate(logs):
        assert h.column(chunks, "step", lane) == [row["next_obs"][1] for row in log]
    buffer = NStepBuffer(3, 0.5)
    count = sum(len(buffer.add(chunk)) for chunk in chunks) + len(buffer.flush())
    assert count == sum(map(len, logs))


@h.each_mode
@quick
@given(st.tuples(script, script, script), endings, st.integers(1, 6), calls)
def test_vector_rows_are_the_steps_taken(mode, scripts, endings, length, calls):
    envs = VectorRecordChunks(h.vector(mode, scripts, endings=endings), length, info_keys=["step"])
    play(envs, calls, envs.env.get_attr("log"), lambda a: h.step(envs, [a, 1 - a, a]))


@quick
@given(script, endings, st.integers(1, 6), calls)
def test_single_rows_are_the_steps_taken(script, endings, length, calls):
    env = RecordChunks(h.logged(script, endings), length, info_keys=["step"])
    calls = [call if isinstance(call, str) else "reset" for call in calls]
    play(env, calls, [env.env.log], lambda a: any(env.step(a)[2:4]) and env.reset())


@settings(quick, max_examples=30)
@given(st.tuples(script, script), st.lists(st.integers(1, 7), min_size=3, max_size=3))
def test_rows_depend_on_neither_mode_nor_length(scripts, lengths):
    results = []
    for mode, length in zip(h.MODES, lengths, strict=True):
        envs = h.vector(mode, scripts)
        chunks = list(
            Collector(envs, lambda obs: obs.sum(1) % 2, length=length, total_steps=40, seed=0)
        )
        results.append([h.rows(chunks, lane)[:10] for lane in range(2)])
    assert results[0] == results[1] == results[2]


def test_a_chunk_leaves_during_the_step_that_fills_it_unless_it_is_all_filler():
    seen, counts = [], []
    envs = VectorRecordChunks(h.vector(h.NEXT, [[2]]), 1, on_chunk=seen.append)
    envs.reset()
    for _ in range(6):
        envs.step([0])
        counts.append(len(seen))
    envs.flush()
    assert counts == [1, 2, 2, 3, 4, 4]
    assert len(seen) == 4
    assert envs.pop_chunks() == []


@h.each_mode
def test_an_emitted_chunk_is_never_written_again_and_pickles(mode):
    seen = []
    inner = h.vector(mode, copy=False)
    envs = VectorRecordChunks(
        inner, 3, on_chunk=lambda c: seen.append((c, pickle.dumps(c))), info_keys=["step"]
    )
    envs.reset()
    action, value, state = h.zeros(envs), np.zeros(3), np.zeros((3, 2))
    for t in range(14):
        action[:], value[:], state[:] = t % 2, t, t
        envs.annotate({"value": value}, state, state)
        h.step(envs, action)[0][:] = -1
        if t == 6:
            envs.flush()
        if t in (2, 6):
            envs.reset()
    envs.close()
    assert all(pickle.dumps(chunk) == saved for chunk, saved in seen)
    h.assert_matches_logs([pickle.loads(saved) for _, saved in seen], inner.get_attr("log"))


@pytest.mark.parametrize(("length", "truncated"), [(4, [0, 1, 0]), (2, [0, 0, 0])])
def test_reset_in_mid_episode(length, truncated):
    env = RecordChunks(ScriptedEnv(9), length)
    for steps in (2, 0, 1):
        env.reset()
        for _ in range(steps):
            env.step(0)
    env.close()
    chunks = env.pop_chunks()
    assert h.column(chunks, "truncated") == truncated
    assert h.column(chunks, "reset") == [1, 0, 1]
    assert h.column(chunks, "next_obs") == [[0, 1], [0, 2], [2, 1]]


@pytest.mark.parametrize(("copied", "reward"), [(False, 2), (True, 1)])
def test_chunks_of_a_copied_env_are_another_stream(copied, reward):
    env, buffer = RecordChunks(ScriptedEnv(9), 1), NStepBuffer(2, 1.0)
    (first,) = h.run_single(env, 1)
    env = copy.deepcopy(env) if copied else env
    env.step(0)
    parts = buffer.add(first), buffer.add(*env.pop_chunks()), buffer.flush()
    assert max(r for part in parts for r in part.reward) == reward


def test_a_copied_env_goes_on_filling_its_open_chunk():
    env = RecordChunks(h.logged([9]), 3)
    env.reset()
    env.step(0)
    env = copy.deepcopy(env)
    env.step(1), env.step(1)
    h.assert_matches_logs(env.pop_chunks(), [env.env.log])


@h.each_mode
def test_an_image_chunk_holds_each_observation_once(mode):
    def make():
        space = spaces.Box(0, 255, (84, 84, 4), np.uint8)
        return gymnasium.wrappers.TransformObservation(
            ScriptedEnv(1000), lambda obs: np.full(space.shape, obs[1], np.uint8), space
        )

    envs = VectorRecordChunks(h.sync(mode, make(), make()), 16)
    tracemalloc.start()
    try:
        chunk = h.run(envs, 32)[1]
        size, held = chunk.obs.nbytes, tracemalloc.get_traced_memory()[0]
        del chunk
        held -= tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held / size == pytest.approx(17 / 16, abs=0.02)
