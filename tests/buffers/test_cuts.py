"""Every consumer of chunks gives the same result however a stream is cut, holes included."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envtools import Chunk, NStepBuffer, ReplayBuffer, batching
from tests.strategies import assert_same, generators, quick, step_arrays


@st.composite
def streams(draw):
    """A chunk with any mix of flags and holes, and its rows cut into parts."""
    arrays = draw(step_arrays(max_rows=draw(st.sampled_from([8, 150]))))
    rng = draw(generators)
    t, lane = np.indices(arrays["valid"].shape)
    obs = 1000 * lane + t
    next_obs = obs + np.where(rng.random(obs.shape) < 0.3, 500, 1)
    chunk = Chunk.from_arrays(obs=obs, action=-obs, next_obs=next_obs, **arrays)
    share = draw(st.sampled_from([0.1, 0.5, 1.0]))
    cuts = [0, *(t for t in range(1, len(obs)) if rng.random() < share), len(obs)]
    parts = [chunk[start:][: stop - start] for start, stop in itertools.pairwise(cuts)]
    return chunk, pickle.loads(pickle.dumps(parts))


def runs(chunk):
    """List each run of steps as its cells, by a plain loop."""
    found = []
    for lane in range(chunk.shape[1]):
        for t in np.flatnonzero(chunk.valid[:, lane]):
            before = t - 1, lane
            ended = chunk.terminated[before] or chunk.truncated[before] or not chunk.valid[before]
            if t == 0 or ended or chunk.reset[t, lane]:
                found.append([])
            found[-1].append((t, lane))
    return found


def expected_windows(chunk, n):
    next_obs, windows = chunk.next_obs, {}
    for run in runs(chunk):
        for i in range(len(run)):
            cells = run[i : i + n]
            reward = sum(0.5**k * float(chunk.reward[cell]) for k, cell in enumerate(cells))
            discount = 0 if chunk.terminated[cells[-1]] else 0.5 ** len(cells)
            windows[chunk.obs[cells[0]]] = reward, discount, next_obs[cells[-1]], len(cells)
    return windows


def assert_windows(batch, expected):
    found = np.stack([batch.reward, batch.discount, batch.next_obs, batch.num_steps], axis=1)
    wanted = np.reshape([expected[obs] for obs in batch.obs], (-1, 4))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert_same(batch.action, -batch.obs)


@quick
@given(streams(), st.sampled_from([1, 2, 5, 60]))
def test_nstep_buffer(stream, n):
    chunk, parts = stream
    buffer, expected = NStepBuffer(n, 0.5), expected_windows(chunk, n)
    batches = [buffer.add(part) for part in parts]
    for batch in batches:
        assert_windows(batch, expected)
    assert sorted(np.concatenate([batch.obs for batch in batches])) == sorted(expected)


@quick
@given(streams(), st.sampled_from([3, 20, 1000]), st.sampled_from([None, 0.5]))
def test_replay(stream, capacity, alpha):
    chunk, parts = stream
    whole, cut = (ReplayBuffer(capacity, gamma=0.5, n=4, alpha=alpha, seed=0) for _ in range(2))
    whole.add(chunk)
    for part in parts:
        cut.add(part)
    assert len(cut) == len(whole) == min(capacity, chunk.valid.sum())
    if not len(cut):
        return
    for buffer in (whole, cut):
        assert_windows(buffer.sample(200), expected_windows(chunk, 4))
    if capacity >= chunk.valid.sum():  # otherwise the two number their steps differently
        assert_same(cut.sample_sequences(50, 6).as_dict(), whole.sample_sequences(50, 6).as_dict())


@quick
@given(streams(), st.booleans())
def test_episodes(stream, drop_unfinished):
    chunk, parts = stream
    whole, cut = (
        sorted(batching.episodes(source, drop_unfinished=drop_unfinished), key=first_obs)
        for source in (chunk, parts)
    )
    assert_same(tuple(e.as_dict() for e in cut), tuple(e.as_dict() for e in whole))
    if not drop_unfinished:
        next_obs = chunk.next_obs
        expected = [[(chunk.obs[cell], next_obs[cell]) for cell in run] for run in runs(chunk)]
        assert [list(zip(e.obs[:, 0], e.next_obs[:, 0], strict=True)) for e in cut] == expected


def first_obs(episode):
    return episode.obs[0, 0]


STRATEGIES = {
    "pad": lambda episodes: [batching.pad(episodes)] if episodes else [],
    "bucket": lambda episodes: batching.bucket(episodes, batch_size=3),
    "pack": lambda episodes: batching.pack(episodes, length=150, batch_size=2),
    "shuffle": lambda episodes: batching.chunk_and_shuffle(
        episodes, length=3, batch_size=2, buffer_size=4, seed=0
    ),
}


@pytest.mark.parametrize("name", STRATEGIES)
@quick
@given(streams(), generators)
def test_batches_do_not_depend_on_which_episodes_were_read(name, stream, rng):
    _, parts = stream
    read = pickle.loads(pickle.dumps(list(batching.episodes(parts))))
    mixed = list(batching.episodes(parts))
    for episode in mixed:
        if rng.random() < 0.1:
            assert episode.valid.all()
    found, expected = (tuple(b.as_dict() for b in STRATEGIES[name](x)) for x in (mixed, read))
    assert_same(found, expected)


def test_a_hole_ends_a_window_even_where_the_chunk_is_cut():
    steps = np.arange(5)
    chunk = Chunk.from_arrays(
        obs=steps,
        action=steps,
        reward=steps,
        next_obs=steps + 1,
        terminated=steps < 0,
        truncated=steps < 0,
        valid=[1, 1, 0, 1, 1],
        reset=[1, 0, 0, 0, 0],
    )
    buffer = NStepBuffer(5, 0.5)
    sizes = [buffer.add(part).num_steps for part in (chunk[:3], chunk[3:])]
    assert np.concatenate(sizes).tolist() == [2, 1, 2, 1]


def test_an_edit_to_an_episode_reaches_its_batch_and_no_other_episode():
    chunk = Chunk.from_arrays(
        obs=[0, 1],
        action=[0, 0],
        reward=[1, 2],
        next_obs=[5, 6],
        terminated=[1, 1],
        truncated=[0, 0],
    )
    episodes = list(batching.episodes(chunk))
    episodes[0].reward[:] = 9
    chunk.reward[:] = 0
    assert batching.pad(episodes).reward.tolist() == [[9, 2]]


def test_episodes_of_streams_that_look_different():
    small = Chunk.from_episode([0, 1, 2], [0, 0], [1, 2], terminated=True)
    wide = Chunk.from_episode(np.zeros((3, 4)), [0, 0], [3, 4], terminated=True)
    found = batching.episodes([small[:1], wide[:1], small[1:], wide[1:]])
    assert [episode.reward[:, 0].tolist() for episode in found] == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match="action must be like that of the episodes which"):
        list(batching.episodes([small[:1], small[1:].replace(action=[[0.5]])]))


def test_a_few_kept_episodes_do_not_hold_the_memory_of_all():
    obs = np.zeros((500, 4, 250))
    ends = np.arange(500)[:, None] % 5 == np.full(4, 4)
    chunk = Chunk.from_arrays(
        obs=obs, action=ends, reward=ends, next_obs=obs, terminated=ends, truncated=ends
    )
    assert len(next(batching.episodes(chunk)).obs) == 5  # now the kernels are loaded
    tracemalloc.start()
    try:
        kept = list(itertools.islice(batching.episodes([chunk] * 20), 0, None, 100))
        assert tracemalloc.get_traced_memory()[0] < 4 * obs.nbytes
    finally:
        tracemalloc.stop()
    assert len(kept) == 80


def test_many_windows_at_once_from_a_backlog_that_wraps():
    rng = np.random.default_rng(0)
    obs = np.arange(60 * 200).reshape(200, 60).T
    ends, reward = rng.random(obs.shape) < 0.1, rng.random(obs.shape)
    flags = {"terminated": ends, "truncated": ends, "valid": rng.random(obs.shape) < 0.95}
    chunk = Chunk.from_arrays(obs=obs, action=-obs, reward=reward, next_obs=obs + 1 + ends, **flags)
    buffer, expected = NStepBuffer(3, 0.5), expected_windows(chunk, 3)
    batches = [buffer.add(chunk[t : t + 5]) for t in range(0, 60, 5)]
    assert sum(map(len, batches)) == len(expected)
    for batch in batches:
        assert_windows(batch, expected)
