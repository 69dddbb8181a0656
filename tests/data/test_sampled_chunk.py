"""What a chunk of sampled sequences has beyond a recorded one."""

import pickle

import numpy as np
import pytest

from envtools import Chunk, ReplayBuffer
from tests.buffers.replay_helpers import filled
from tests.strategies import assert_same, recurrent_chunks


@pytest.fixture
def replay():
    with recurrent_chunks(2) as collector:
        replay = filled(20, *(collector.collect() for _ in range(6)), alpha=1)
    replay.update_priorities(np.arange(12), np.arange(1, 13))
    return replay


def test_index_and_weight_follow_their_lanes(replay):
    chunk = replay.sample_sequences(8, 4)
    assert (chunk.index.dtype, chunk.weight.dtype) == (np.int64, np.float32)
    copies = [pickle.loads(pickle.dumps(chunk)), chunk[1:], chunk.replace(reward=-chunk.reward)]
    for other, lanes in [*((c, slice(None)) for c in copies), (chunk[:2, [5, 0, 5]], [5, 0, 5])]:
        assert_same(other.as_dict()["index"], chunk.index[lanes])
        assert_same(other.as_dict()["weight"], chunk.weight[lanes])


def test_other_chunks_have_neither(replay):
    episode = replay.sample_episodes(1)[0][:, [0]]
    assert episode.index is None and episode.weight is None
    assert not {"index", "weight"} & episode.as_dict().keys()


def test_index_and_weight_as_tensors(replay):
    torch = pytest.importorskip("torch")
    from envtools.torch import to_torch

    chunk = replay.sample_sequences(8, 4)
    tensors = to_torch(chunk)[1:, [3, 1]]
    assert_same(tensors.index.numpy(), chunk.index[[3, 1]])
    assert_same(tensors.weight.numpy(), chunk.weight[[3, 1]])
    replay.update_priorities(tensors.index, torch.full((2,), 1e12, requires_grad=True))
    assert set(replay.sample(50).index) == set(chunk.index[[3, 1]])


def test_next_value_takes_the_states_that_the_learner_computed(replay):
    chunk = replay.sample_sequences(16, 5)
    step = chunk.obs[..., 1]

    def value_fn(obs, state):
        assert_same(state["h"][:, 0], 5 + obs[:, 1])
        return state["h"][:, 0]

    found = chunk.next_value(5 + step, value_fn, next_state={"h": 6 + step[..., None]})
    assert_same(found, np.where(chunk.valid, 6 + step, np.float32(0)))
    with pytest.raises(ValueError, match="Pass next_state"):
        chunk.next_value(step, value_fn)
    with pytest.raises(ValueError, match=r"next_state\['h'\] .* \(5, 16\), got \(16, 1\)"):
        chunk.next_value(step, value_fn, next_state={"h": chunk.state})


def test_a_later_slice_of_a_recurrent_chunk_never_bootstraps_without_a_state():
    with recurrent_chunks(5) as collector:
        chunk = collector.collect()
    value = np.zeros((5, 1))

    def value_fn(obs, state=None):
        return state[:, 0]

    expected = chunk.next_value(value, value_fn)[1:]
    np.testing.assert_array_equal(chunk[1:].next_value(value[1:], value_fn), expected)
    replay = ReplayBuffer(9, gamma=0.5)
    replay.add(chunk)
    with pytest.raises(ValueError, match="Pass next_state"):
        replay.sample_sequences(1, 5, burn_in=1)[1:][2:].next_value(value[2:], value_fn)


def test_an_edit_of_images_with_black_borders_is_seen():
    obs = np.zeros((65, 84, 84), np.uint8)
    obs[:, 20:60, 20:60] = 200
    chunk = Chunk.from_episode(obs, np.zeros(64), np.zeros(64), terminated=True)
    chunk.obs[:] //= 2
    with pytest.raises(ValueError, match="edited in place"):
        chunk.as_dict()
