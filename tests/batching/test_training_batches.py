"""Minibatches, windows, positions and attention masks, held against plain loops."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from envtools import Chunk, Normalizer, NStepBuffer, ReplayBuffer, batching
from envtools.torch import to_torch
from tests.buffers.test_cuts import runs, streams
from tests.strategies import assert_same, nested_chunk, quick, recurrent_chunks

as_given = st.sampled_from([lambda chunk: chunk, to_torch])


@quick
@given(streams(), st.integers(1, 9), as_given)
def test_minibatches_hold_each_valid_row_once(stream, size, convert):
    chunk, _ = stream
    given_chunk = convert(chunk)
    batches = list(batching.minibatches(given_chunk, size, seed=0, target=2 * chunk.reward))
    assert all(len(batch["obs"]) == size for batch in batches[:-1])
    assert all(type(batch["target"]) is type(given_chunk.reward) for batch in batches)
    expected = chunk.flatten() | {"target": 2 * chunk.reward[chunk.valid]}
    if not batches:
        assert not chunk.valid.any()
        return
    assert batches[0].keys() == expected.keys()
    names = ["obs", "action", "reward", "next_obs", "terminated", "truncated", "target"]
    found = [
        row for batch in batches for row in zip(*(batch[k].tolist() for k in names), strict=True)
    ]
    assert sorted(found) == sorted(zip(*(expected[k].tolist() for k in names), strict=True))


def test_a_seed_fixes_the_order_and_a_generator_moves_on():
    chunk = Chunk.from_episode(range(21), [0] * 20, [0] * 20, terminated=True)

    def order(seed):
        return next(batching.minibatches(chunk, 20, seed=seed))["obs"].tolist()

    rng = np.random.default_rng(0)
    assert order(0) == order(0) != list(range(20))
    assert order(rng) != order(rng)


def test_minibatches_of_nested_rows_and_of_tensors_with_a_graph():
    batch = next(batching.minibatches(nested_chunk(), 3, seed=0))
    assert [f"s{x}" for x in batch["next_obs"]["parts"][0]] == batch["next_obs"]["parts"][
        1
    ].tolist()

    chunk = to_torch(Chunk.from_episode(range(5), [0] * 4, [0] * 4, terminated=True))
    value = torch.zeros(4, 1, requires_grad=True)
    for batch in batching.minibatches(chunk, 2, value=value):
        batch["value"].sum().backward()
    assert value.grad.tolist() == [[1]] * 4


@quick
@given(streams(), st.integers(1, 3), as_given)
def test_lane_batches_hold_each_lane_once(stream, lanes, convert):
    chunk, _ = stream
    seen = []
    for batch in batching.lane_batches(convert(chunk), lanes, seed=1, target=2 * chunk.reward):
        own = np.asarray(batch.obs[0]) // 1000
        seen += own.tolist()
        for name in ("obs", "next_obs", "valid", "reset"):
            assert_same(np.asarray(getattr(batch, name)), getattr(chunk, name)[:, own])
        assert_same(np.asarray(batch.extras["target"]), 2 * chunk.reward[:, own])
    assert sorted(seen) == list(range(chunk.shape[1]))
    assert not chunk.extras


def test_lane_batches_keep_the_state():
    with recurrent_chunks(2) as collector:
        collector.collect()
        assert next(batching.lane_batches(collector.collect(), 1)).state.tolist() == [[7]]


@pytest.mark.parametrize("batches", [batching.minibatches, batching.lane_batches])
def test_further_arrays_are_checked_at_the_call(batches):
    with pytest.raises(ValueError, match="target"):
        batches(nested_chunk(), 2, target=np.zeros(3))
    with pytest.raises(ValueError, match="would hide"):
        batches(nested_chunk().replace(extras={"obs": np.zeros((3, 1))}), 2, obs=np.zeros((3, 1)))


@quick
@given(streams(), as_given)
def test_positions_and_attention_mask(stream, convert):
    chunk, _ = stream
    length, lanes = chunk.shape
    positions = np.zeros(chunk.shape, np.int64)
    mask = np.tile(np.eye(length, dtype=bool), (lanes, 1, 1))
    for run in runs(chunk):
        for i, (t, lane) in enumerate(run):
            positions[t, lane] = i
            mask[lane, t, [earlier for earlier, _ in run[:i]]] = True
    assert_same(np.asarray(batching.positions(convert(chunk))), positions)
    assert_same(np.asarray(batching.attention_mask(convert(chunk))), mask)


@quick
@given(streams(), st.integers(1, 5), st.integers(1, 7), st.integers(1, 6))
def test_windows(stream, length, batch_size, period):
    _, parts = stream
    expected = []
    for episode in batching.episodes(parts):
        steps = list(zip(episode.obs[:, 0], episode.next_obs[:, 0], strict=True))
        expected += [steps[i : i + length] for i in range(0, len(steps), period)]
    found = []
    episodes = batching.episodes(parts)
    for batch in batching.windows(episodes, length=length, batch_size=batch_size, period=period):
        assert batch.shape == (length, batch_size)
        for lane in np.flatnonzero(batch.valid[0]):
            rows = batch.valid[:, lane], lane
            found.append(list(zip(batch.obs[rows], batch.next_obs[rows], strict=True)))
    assert found == expected


@pytest.mark.parametrize(
    "passed_on",
    [
        lambda batch: batch,
        lambda batch: batch[1:, :2],
        lambda batch: batch.map_obs(np.negative).replace(reward=batch.reward),
        lambda batch: pickle.loads(pickle.dumps(batch)),
        to_torch,
    ],
)
def test_overlapping_windows_are_never_counted(passed_on):
    episode = Chunk.from_episode(range(7), [0] * 6, [1] * 6, terminated=True)
    batch = passed_on(next(batching.windows([episode], length=3, batch_size=6)))
    for count in (NStepBuffer(2, 0.5).add, ReplayBuffer(9, gamma=0.5).add, Normalizer().update):
        with pytest.raises(ValueError, match="overlap"):
            count(batch)


def test_windows_that_do_not_overlap_are_counted_once_and_never_joined():
    episode = Chunk.from_episode(range(7), [0] * 6, [1] * 6, terminated=True)
    buffer = NStepBuffer(6, 1.0)
    batches = batching.windows([episode], length=3, batch_size=1, period=3)
    assert [buffer.add(batch).reward.tolist() for batch in batches] == [[3, 2, 1]] * 2


@pytest.mark.parametrize(
    "batched",
    [
        lambda items: batching.windows(items, length=3, batch_size=2, period=3),
        lambda items: batching.pack(items, length=3, batch_size=2),
        batching.pad,
    ],
)
def test_batches_of_overlapping_windows_are_refused(batched):
    episode = Chunk.from_episode(range(5), [0] * 4, [1] * 4, terminated=True)
    first = next(batching.windows([episode], length=3, batch_size=4))
    unpadded = [first[:, [0]], first[:, [1]]]
    with pytest.raises(ValueError, match="overlapping"):
        list(batched(unpadded))
