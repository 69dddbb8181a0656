"""Edited copies of a chunk share its place in the stream. No window may mix two of them."""

import copy

import numpy as np
import pytest

from envtools import Chunk, NStepBuffer, ReplayBuffer, batching
from envtools.datasets import ChunkWriter, Dataset

WHOLE = Chunk.from_episode(np.arange(13), np.zeros(12, int), np.ones(12), terminated=True)


def version(chunk, scale):
    return chunk.map_obs(lambda obs: obs * scale).replace(reward=chunk.reward * scale)


def versions(scales, together):
    """Cut the episode into four, and give `together` chunks at a time in each version."""
    chunks = [WHOLE[start : start + 3] for start in range(0, 12, 3)]
    for start in range(0, 4, together):
        for scale in scales:
            yield from (version(chunk, scale) for chunk in chunks[start : start + together])


def nstep(chunks, folder):
    buffer = NStepBuffer(3, 1.0)
    return [*map(buffer.add, chunks), buffer.flush()]


def episodes(chunks, folder):
    return nstep(batching.episodes(chunks), folder)


def replay(chunks, folder):
    buffer = ReplayBuffer(64, gamma=1.0, n=3, seed=0)
    for chunk in chunks:
        buffer.add(chunk)
    return [buffer.sample(1000)]


def dataset(chunks, folder):
    with ChunkWriter(folder) as writer:
        for chunk in chunks:
            writer.add(chunk)
    return [Dataset(folder, seed=0).sample(1000, gamma=1.0, n=3)]


def assert_unmixed(batches, scales):
    found = set()
    for batch in batches:
        scale = (batch.next_obs - batch.obs) / batch.num_steps
        assert set(scale) <= set(scales)
        assert (batch.reward == scale * batch.num_steps).all()
        found |= set(zip(scale, batch.obs / scale, strict=True))
    assert found == {(scale, step) for scale in scales for step in range(12)}


@pytest.mark.parametrize("together", [1, 2])
@pytest.mark.parametrize("scales", [(1, 100), (1, -1, 100)])
@pytest.mark.parametrize("consumer", [nstep, episodes, replay, dataset])
def test_no_window_runs_from_one_version_into_another(consumer, scales, together, tmp_path):
    assert_unmixed(consumer(versions(scales, together), tmp_path), scales)


def test_a_copied_buffer_knows_that_its_latest_chunk_came_twice():
    buffer = ReplayBuffer(64, gamma=1.0, n=3, seed=0)
    for i, chunk in enumerate(versions((1, 100), 1)):
        buffer.add(chunk)
        if i % 2:
            buffer = copy.copy(buffer)
    assert_unmixed([buffer.sample(1000)], (1, 100))


@pytest.mark.parametrize("again", [[WHOLE[:6]], [WHOLE[:2], WHOLE[2:6]]])
def test_a_stream_that_is_added_again_from_its_start_stays_joined(again):
    buffer = NStepBuffer(12, 1.0)
    for chunk in (WHOLE[:3], *again):
        buffer.add(chunk)
    assert buffer.add(WHOLE[6:]).num_steps.tolist() == list(range(12, 0, -1))
