"""`episodes` against a plain model of what the environments did."""

import itertools
import tracemalloc
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from hypothesis import given, settings
from hypothesis import strategies as st

from envtools import Chunk, Collector, RecordChunks, batching, make_vec
from envtools.testing import ScriptedEnv
from tests.batching.helpers import STRATEGIES, episode, numbered, steps
from tests.strategies import assert_same, chunk_arrays, nested_chunk, quick

ENDINGS = ["terminated", "truncated", "both"]
scripts = st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=3), min_size=1, max_size=3)


def summary(found):
    """Check an episode of a `ScriptedEnv`, and return (reward, number, first, stop, terminated)."""
    assert found.shape[1] == 1
    assert found.valid.all()
    (number, first), rows = found.obs[0, 0].tolist(), found.shape[0]
    line = [[number, first + t] for t in range(rows + 1)]
    assert found.obs[:, 0].tolist() == line[:-1]
    assert found.next_obs[:, 0].tolist() == line[1:]
    assert found.reset[:, 0].tolist() == [step == 0 for _, step in line[:-1]]
    assert (found.terminated | found.truncated)[:, 0].tolist() == [False] * (rows - 1) + [True]
    (reward,) = set(found.reward.flat)
    return reward, number, first, first + rows, found.terminated[-1, 0]


def record(scripts, mode, length, rows, tag=0):
    """Collect so many `rows` at a time. A lane's rewards are `tag` plus its number."""
    makers = [
        partial(ScriptedEnv, script, endings=ENDINGS, rewards=tag + lane)
        for lane, script in enumerate(scripts)
    ]
    with Collector(make_vec(makers, len(makers), autoreset_mode=mode), length=length, seed=0) as c:
        return [c.collect(min(count, length)) for count in rows]


def model(scripts, chunks, kept, drop_unfinished, tag=0):
    """Play each script for as many steps as the chunks hold, and group those of kept chunks."""
    result = []
    for lane, script in enumerate(scripts):
        played = (
            (number, step, step == size - 1)
            for number, size in enumerate(itertools.cycle(script))
            for step in range(size)
        )
        runs = []
        for chunk, keep in zip(chunks, kept, strict=True):
            for number, step, ends in itertools.islice(played, int(chunk.valid[:, lane].sum())):
                if keep:
                    carries_on = runs and runs[-1][0] == number and runs[-1][2] == step
                    runs.append((number, runs.pop()[1] if carries_on else step, step + 1, ends))
        if drop_unfinished and runs and not runs[-1][3]:
            runs.pop()
        result += [(tag + lane, n, a, b, ends and n % 3 != 1) for n, a, b, ends in runs]
    return result


@pytest.mark.parametrize("mode", AutoresetMode)
@settings(quick, max_examples=40)
@given(
    scripts=scripts,
    length=st.integers(1, 8),
    plan=st.lists(st.tuples(st.integers(1, 12), st.integers(0, 4)), min_size=1, max_size=7),
    cut=st.integers(0, 7),
    drop=st.booleans(),
)
def test_streams_with_flushes_gaps_and_slices(mode, scripts, length, plan, cut, drop):
    rows, kept = [count for count, _ in plan], [luck != 4 for _, luck in plan]
    first = record(scripts, mode, length, rows)
    second = record(scripts, mode, 3, [3] * 4, tag=10)
    source = list(itertools.compress(first, kept))
    if 0 < cut < length:
        source = [part for chunk in source for part in (chunk[:cut], chunk[cut:])]
    by_lane = [chunk[:, [n]] for chunk in second for n in reversed(range(len(scripts)))]
    found = batching.episodes(batching.interleave(source, by_lane), drop_unfinished=drop)
    expected = model(scripts, first, kept, drop) + model(scripts, second, [True] * 4, drop, 10)
    assert sorted(map(summary, found)) == sorted(expected)


@pytest.mark.parametrize("length", [1, 2, 3, 10])
@pytest.mark.parametrize("drop", [False, True])
def test_a_reset_in_mid_episode_truncates(length, drop):
    env = RecordChunks(ScriptedEnv(5), length)
    for count in (2, 5, 1):
        env.reset()
        for _ in range(count):
            env.step(0)
    env.flush()
    found = batching.episodes(env.pop_chunks(), drop_unfinished=drop)
    expected = [(1, 0, 0, 2, False), (1, 1, 0, 5, True), (1, 2, 0, 1, False)]
    assert list(map(summary, found)) == (expected[:2] if drop else expected)


@quick
@given(arrays=chunk_arrays())
def test_any_chunk_is_split_at_its_boundaries_and_left_unchanged(arrays):
    chunk = Chunk.from_arrays(**arrays)
    found = list(batching.episodes(chunk))
    assert sorted(
        pair for e in found for pair in zip(e.obs.flat, e.next_obs.flat, strict=True)
    ) == (sorted(zip(chunk.obs[chunk.valid], arrays["next_obs"][chunk.valid], strict=True)))
    begins = chunk.reset.copy()
    begins[0] = chunk.valid[0]
    assert sorted(e.obs[0, 0] for e in found) == sorted(chunk.obs[begins])
    assert not any(np.shares_memory(e.obs, chunk.obs) for e in found)
    assert_same(chunk.truncated, arrays["truncated"] & arrays["valid"])


def test_episodes_come_out_as_they_end():
    makers = [partial(ScriptedEnv, size, rewards=size) for size in (7, 3)]
    with Collector(make_vec(makers, 2), length=4, seed=0) as collector:
        found = batching.episodes(collector)
        assert collector.steps == 0
        assert [(next(found).shape[0], collector.steps) for _ in range(3)] == [
            (3, 8),
            (3, 16),
            (7, 16),
        ]


def test_a_chunk_that_is_a_whole_stream_is_not_held_back():
    source = iter([Chunk.from_arrays(**episode(0, 3)[:2].flatten()), episode(1, 2)])
    assert next(batching.episodes(source)).obs[:, 0].tolist() == [0, 1]
    assert len(list(source)) == 1


def test_nests_are_joined_across_slices():
    chunk = nested_chunk()
    first, second = batching.episodes([chunk[:1], chunk[1:]])
    assert_same(first.flatten(), chunk[:2].flatten())
    assert_same(second.next_obs, chunk[2:].next_obs)


def test_packing_can_be_undone():
    episodes = numbered([4, 1, 7, 2, 2, 6])
    found = list(batching.episodes(batching.pack(episodes, length=8, batch_size=2)))
    assert len(found) == 6
    assert steps(found) == steps(episodes)


def recorded_in_many_tables():
    """Short chunks, so that `episodes` outgrows several tables."""
    makers = [lambda s=s: ScriptedEnv(s) for s in ([3, 12, 1], [7, 2], [5])]
    with Collector(make_vec(makers, 3), length=4, seed=0, total_steps=900) as collector:
        return list(collector)


@pytest.mark.parametrize("run", STRATEGIES.values(), ids=STRATEGIES)
@pytest.mark.parametrize("read_every", [5, 1000])
def test_ranges_are_batched_as_separate_episodes_are(run, read_every):
    chunks = recorded_in_many_tables()
    separate = [found[:] for found in batching.episodes(chunks)]
    ranges = list(batching.episodes(chunks))
    for found in ranges[4::read_every]:
        assert found.valid.all()  # which reads it
    for found, expected in zip(run(ranges, 4), run(separate, 4), strict=True):
        np.testing.assert_equal(found.as_dict(), expected.as_dict())


def test_a_long_stream_and_a_few_kept_episodes_hold_little_memory():
    def chunks():
        obs = np.zeros((50, 2, 5000), np.uint8)
        ends = np.arange(100).reshape(50, 2) % 20 > 17
        for _ in range(120):  # 60 MB
            yield Chunk.from_arrays(
                obs=obs, action=ends, reward=ends, next_obs=obs, terminated=ends, truncated=ends
            )

    list(batching.episodes(next(chunks())))  # load the kernels
    tracemalloc.start()
    try:
        stream = batching.episodes(chunks())
        kept = list(itertools.islice(stream, 0, None, 50))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(kept) == 24
    assert peak < 30e6
