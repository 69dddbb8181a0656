"""`concatenate`, against NumPy's on each field."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envtools import Chunk, ReplayBuffer, batching, returns
from tests.strategies import assert_same, chunk_arrays, nested_chunk, quick, recurrent_chunks


def episode(obs=(0.0, 1.0, 2.0), action=(0, 1), **extras):
    return Chunk.from_episode(
        np.array(obs), np.array(action), [1, 4], terminated=False, extras=extras
    )


@quick
@given(st.lists(chunk_arrays(max_rows=6), min_size=1, max_size=3))
def test_chunks_lie_side_by_side(sources):
    rows = min(len(arrays["reward"]) for arrays in sources)
    sources = [{name: x[:rows] for name, x in arrays.items()} for arrays in sources]
    whole = {name: np.hstack([arrays[name] for arrays in sources]) for name in sources[0]}
    joined = batching.concatenate(Chunk.from_arrays(**arrays) for arrays in sources)
    assert_same(joined.flatten(), Chunk.from_arrays(**whole).flatten())
    assert_same(joined.valid, whole["valid"])


def test_transitions_keep_shared_extras_the_first_dtypes_and_their_weights():
    first = episode(np.float32([0, 1, 2]), tag=[7, 8], own=[0, 0])
    second = episode([5.0, 6.0, 7.0], np.int32([3, 3]), tag=[9, 9])
    second = dataclasses.replace(second, index=np.array([0]), weight=np.float32([0.5]))
    batch = batching.concatenate([returns.transitions(c, gamma=0.5) for c in (first, second)])
    expected = {
        "obs": np.float32([0, 5]),
        "action": np.array([0, 3]),
        "reward": np.float32([3, 3]),
        "discount": np.float32([0.25, 0.25]),
        "next_obs": np.float32([2, 7]),
        "num_steps": np.array([2, 2]),
        "extras": {"tag": np.array([7, 9])},
        "weight": np.float32([1, 0.5]),
    }
    assert_same(batch.as_dict(), expected)
    lanes = batching.concatenate([first, second])[:, [0, 1]]
    assert_same(returns.transitions(lanes, gamma=0.5).as_dict(), expected)


def test_nested_observations_and_recurrent_states_are_joined():
    nested = nested_chunk()
    assert_same(batching.concatenate([nested, nested])[:, 1].next_obs, nested.next_obs)

    def values(chunk):
        return chunk.next_value(np.zeros(chunk.shape), lambda obs, state: state[:, 0])

    with recurrent_chunks(4) as collector:
        parts = [collector.collect(), collector.collect()]
    joined = batching.concatenate(parts)
    assert_same(joined.state, np.concatenate([part.state for part in parts]))
    assert_same(values(joined), np.hstack([values(part) for part in parts]))
    with pytest.raises(ValueError, match=r"parts\[1\], both or neither must have a state"):
        batching.concatenate([parts[0][:3], parts[1][1:]])


def test_overlapping_windows_stay_marked():
    windows = next(batching.windows([episode()], length=2, batch_size=2))
    with pytest.raises(ValueError, match="overlapping"):
        ReplayBuffer(10, gamma=1).add(batching.concatenate([episode(), windows]))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (episode()[:1], r"parts\[1\] must have 2 rows, got 1"),
        (episode(np.zeros((3, 2))), r"parts\[1\].obs must look like .* got float64\[2\]"),
        (episode(np.uint8([0, 1, 2])), r"parts\[1\].obs must look like .* got uint8"),
        (episode(action=[0, 300]), "action must hold whole numbers that fit int8, got 300"),
        (returns.transitions(episode(), gamma=1), r"parts\[1\] must be Chunk"),
    ],
)
def test_a_part_that_does_not_fit_is_named(other, message):
    with pytest.raises((TypeError, ValueError), match=message):
        batching.concatenate([episode(action=np.int8([0, 1])), other])


def test_a_read_from_a_prioritized_buffer_needs_its_samples_weights():
    replay = ReplayBuffer(8, gamma=0.5, alpha=0.6, seed=0)
    replay.add(Chunk.from_episode([0, 1, 2], [0, 0], [1, 4], terminated=True))
    replay.update_priorities([0, 1], [1.0, 9.0])
    sample = replay.sample(16)
    folded = returns.transitions(replay.read(sample.index, 2), gamma=0.5)
    with pytest.raises(ValueError, match="prioritized"):
        batching.concatenate([folded, sample])
    joined = batching.concatenate([dataclasses.replace(folded, weight=sample.weight), sample])
    np.testing.assert_array_equal(joined.weight, np.tile(sample.weight, 2))
