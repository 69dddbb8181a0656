"""What holds under every strategy."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envtools import Chunk, Collector, ReplayBuffer, batching, make_vec, returns
from envtools._data import nest
from envtools.testing import ScriptedEnv
from tests.batching.helpers import STRATEGIES, WHOLE, episode, numbered, steps
from tests.strategies import assert_same, quick

few = settings(quick, max_examples=25)
lengths = st.lists(st.integers(1, 12), min_size=1, max_size=25)
every_strategy = pytest.mark.parametrize("run", STRATEGIES.values(), ids=STRATEGIES)


@every_strategy
@few
@given(lengths=lengths, batch_size=st.integers(1, 4))
def test_each_step_appears_once_and_padding_is_blank(run, lengths, batch_size):
    episodes = numbered(lengths)
    batches = list(run(episodes, batch_size))
    assert steps(batches) == steps(episodes)
    for batch in batches:
        assert batch.valid.any()
        assert batch.reward.dtype == np.float32
        np.testing.assert_array_equal(batch.next_obs[batch.valid], batch.obs[batch.valid] + 1)
        np.testing.assert_array_equal(batch.reset, batch.valid & (batch.obs % 1000 == 0))
        for field in (batch.reward, batch.terminated, batch.truncated):
            assert not field[~batch.valid].any()


def estimates(chunk):
    """Map each observation to its value under every estimator."""
    value = np.sin(chunk.obs)
    common = {"next_value": chunk.next_value(value, np.sin), "gamma": 0.9}
    results = [
        returns.nstep(chunk, n=3, **common),
        returns.td_lambda(chunk, lam=1, **common),
        *returns.gae(chunk, value=value, lam=0.8, **common),
        *returns.vtrace(chunk, value=value, log_rho=np.cos(chunk.obs), **common),
        returns.retrace(chunk, q=value, log_rho=np.cos(chunk.obs), **common),
    ]
    return dict(zip(chunk.obs[chunk.valid], np.stack(results, -1)[chunk.valid], strict=True))


def assert_same_returns(batches, episodes):
    actual, expected = (
        np.array([row for _, row in sorted(x for c in chunks for x in estimates(c).items())])
        for chunks in (batches, episodes)
    )
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("run", WHOLE.values(), ids=WHOLE)
@settings(few, max_examples=10)
@given(lengths=lengths, batch_size=st.integers(1, 4))
def test_returns_equal_those_of_the_separate_episodes(run, lengths, batch_size):
    episodes = numbered(lengths)
    assert_same_returns(run(episodes, batch_size), episodes)


@pytest.mark.parametrize(
    "run",
    [*WHOLE.values(), lambda x, n: batching.chunk_and_shuffle(x, length=12, batch_size=n)],
    ids=[*WHOLE, "chunk_and_shuffle"],
)
def test_nothing_flows_between_fragments(run):
    fragments = [episode(i, 9)[2:5] for i in range(4)]
    assert_same_returns(run(fragments, 2), fragments)
    assert not any(part.truncated.any() or part.reset.any() for part in fragments)


@every_strategy
@pytest.mark.parametrize("lengths", [[12], [4], [3, 12, 1, 7, 7, 12]])
def test_inputs_are_unchanged_and_not_shared(run, lengths):
    episodes = numbered(lengths)
    batches = list(run(episodes, 1))
    assert steps(episodes) == steps(numbered(lengths))
    for a, b in itertools.combinations([*episodes, *batches], 2):
        for x, y in zip(nest.leaves(a._rows()), nest.leaves(b._rows()), strict=True):
            assert not np.shares_memory(x, y)


@few
@given(seed=st.integers(0, 1000), buffer_size=st.sampled_from([8, 1024]))
def test_the_seed_decides_the_order(seed, buffer_size):
    episodes = numbered([5, 9, 30, 2, 41])

    def order(seed):
        batches = batching.chunk_and_shuffle(
            episodes, length=3, batch_size=2, buffer_size=buffer_size, seed=seed
        )
        return [batch.obs.tolist() for batch in batches]

    assert order(seed) == order(seed) != order(seed + 1)


@few
@given(lengths=lengths, length=st.integers(1, 7), lanes=st.integers(1, 4), held=st.integers(1, 9))
def test_shuffled_lanes_are_consecutive_steps_in_the_fewest_batches(lengths, length, lanes, held):
    episodes = numbered(lengths)
    batches = list(
        batching.chunk_and_shuffle(
            episodes, length=length, batch_size=lanes, buffer_size=held, seed=1
        )
    )
    assert [b.shape for b in batches] == [(length, lanes)] * -(-sum(lengths) // (length * lanes))
    line = np.concatenate([e.obs[:, 0] for e in episodes]).tolist()
    found = [b.obs[b.valid[:, n], n].tolist() for b in batches for n in range(lanes)]
    assert sorted(filter(None, found)) == [
        line[start : start + length] for start in range(0, len(line), length)
    ]


def observe(x):
    text = np.array([f"s{v}" for v in x], object)
    return {"pixels": np.stack([x, x], -1).astype(np.uint8), "parts": (x, {"text": text})}


@every_strategy
def test_nests_and_objects_pass_through(run):
    ids = [20 * i + np.arange(length + 1) for i, length in enumerate([2, 9, 1, 12, 5])]
    episodes = [
        Chunk.from_episode(
            observe(x),
            (x[:-1], np.float32(x[:-1])),
            x[:-1],
            terminated=True,
            extras=observe(x[:-1]),
        )
        for x in ids
    ]
    seen = []
    for batch in run(episodes, 2):
        flat = batch.flatten()
        x = flat["reward"].astype(np.int64)
        assert_same(flat["obs"], observe(x))
        assert_same(flat["next_obs"], observe(x + 1))
        assert_same(flat["action"], (x, np.float32(x)))
        assert_same(flat["extras"], observe(x))
        assert all(isinstance(text, str) for text in batch.obs["parts"][1]["text"].flat)
        seen += x.tolist()
    assert sorted(seen) == [v for x in ids for v in x[:-1]]


def traced(chunks):
    return sorted(
        (*obs, *next_obs, reset)
        for flat in map(Chunk.flatten, chunks)
        for obs, next_obs, reset in zip(flat["obs"], flat["next_obs"], flat["reset"], strict=True)
    )


def collector():
    envs = make_vec(lambda: ScriptedEnv([3, 11, 1]), 2, autoreset_mode="NextStep")
    return Collector(envs, length=5, seed=0, total_steps=50)


@every_strategy
def test_a_live_collector_is_a_source(run):
    with collector() as live, collector() as twin:
        found = traced(run(batching.episodes(live), 2))
        assert found == traced(twin)
        assert len(found) >= 50


@every_strategy
def test_replay_is_a_source(run):
    replay = ReplayBuffer(40, gamma=0.9, seed=0)
    with collector() as chunks:
        for chunk in chunks:
            replay.add(chunk)
    sample = replay.sample_episodes(9)
    assert traced(run(sample, 2)) == traced(sample)


@every_strategy
def test_tensors_are_taken(run):
    to_torch = pytest.importorskip("envtools.torch").to_torch
    episodes = numbered([3, 5])
    assert steps(run([to_torch(e) for e in episodes], 2)) == steps(episodes)


def test_episodes_in_the_other_byte_order():
    obs = np.arange(3, dtype=np.dtype(np.float32).newbyteorder())
    episode = Chunk.from_episode(obs, obs[:2], [1, 1], terminated=True)
    assert batching.pad([episode, episode]).next_obs.tolist() == [[1, 1], [2, 2]]
