"""Priorities that come with a chunk, weights within a batch, and sequences within an episode."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envtools import Chunk, ReplayBuffer
from tests.buffers.test_cuts import runs, streams
from tests.strategies import generators, quick


def three_steps():
    return Chunk.from_episode(range(4), [0] * 3, [0] * 3, terminated=True)


@quick
@given(streams(), st.sampled_from([3, 1000]), generators)
def test_each_step_gets_its_own_priority(stream, capacity, rng):
    chunk, parts = stream
    priority = np.where(chunk.valid, rng.uniform(1, 9, chunk.shape), np.nan)
    replay = ReplayBuffer(capacity, gamma=0.5, alpha=0.5, seed=0)
    for part in parts:
        replay.add(part, priority=priority[part.obs[:, 0]])
    if not len(replay):
        return
    least = priority[chunk.valid][-capacity:].min()
    for weights in ("buffer", "batch"):
        batch = replay.sample(20, beta=1, weights=weights)
        sequences = replay.sample_sequences(20, 2, beta=1, weights=weights)
        for obs, weight in ((batch.obs, batch.weight), (sequences.obs[0], sequences.weight)):
            own = priority[obs % 1000, obs // 1000]
            scale = least if weights == "buffer" else own.min()
            np.testing.assert_allclose(weight, (own / scale) ** -0.5, rtol=1e-5)


def test_one_zero_priority_does_not_shrink_the_weights_of_a_batch():
    replay = ReplayBuffer(9, gamma=0.5, alpha=0.6, seed=0)
    replay.add(three_steps(), priority=[[0], [1], [1]])
    assert replay.sample(8, beta=1).weight.max() < 0.001
    assert replay.sample(8, beta=1, weights="batch").weight.tolist() == [1] * 8


@pytest.mark.parametrize(
    ("alpha", "priority", "message"),
    [(None, [[1]] * 3, "alpha"), (1, [1, 1], "shape"), (1, [[1], [-1], [1]], "got -1")],
)
def test_wrong_priorities_add_nothing(alpha, priority, message):
    replay = ReplayBuffer(9, gamma=0.5, alpha=alpha)
    with pytest.raises(ValueError, match=message):
        replay.add(three_steps(), priority=priority)
    assert len(replay) == 0


@quick
@given(streams(), st.integers(1, 5), st.integers(0, 2))
def test_sequences_within_episodes(stream, length, burn_in):
    chunk, parts = stream
    replay = ReplayBuffer(1000, gamma=0.5, seed=0)
    for part in parts:
        replay.add(part)
    possible = [
        [chunk.obs[cell] for cell in run[i : i + burn_in + length]]
        for run in runs(chunk)
        for i in range(len(run) - burn_in)
    ]
    if not possible:
        with pytest.raises(ValueError, match="replay buffer"):
            replay.sample_sequences(9, length, burn_in=burn_in, across_episodes=False)
        return
    batch = replay.sample_sequences(30, length, burn_in=burn_in, across_episodes=False)
    for lane in range(30):
        assert batch.obs[batch.valid[:, lane], lane].tolist() in possible
