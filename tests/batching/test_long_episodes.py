"""Episodes that are longer than a buffer, and those that a dataset has not finished."""

import pickle
import tracemalloc

import numpy as np
import pytest

from envtools import Chunk, Collector, batching
from envtools.datasets import ChunkWriter, Dataset
from envtools.testing import ScriptedEnv
from tests.strategies import assert_same

STRATEGIES = {
    "shuffle": lambda e: batching.chunk_and_shuffle(
        e, length=4, batch_size=2, buffer_size=5, seed=0
    ),
    "windows": lambda e: batching.windows(e, length=4, batch_size=2),
    "spaced windows": lambda e: batching.windows(e, length=3, batch_size=2, period=5),
}
every_strategy = pytest.mark.parametrize("run", STRATEGIES.values(), ids=STRATEGIES)


def stored(folder, chunks):
    with ChunkWriter(folder) as writer:
        for chunk in chunks:
            writer.add(chunk)
    return Dataset(folder)


@pytest.fixture
def chunks():
    """Episodes of 31 and 2 steps, and 25 steps of a third."""
    with Collector(ScriptedEnv([31, 2]), length=8, total_steps=58, seed=0) as collector:
        return list(collector)


@every_strategy
@pytest.mark.parametrize("unread", [False, True])
def test_a_long_episode_is_never_copied_whole(run, unread, tmp_path):
    frames = np.zeros((401, 10_000), np.uint8)
    episodes = [
        Chunk.from_episode(frames[: n + 1], np.zeros(n), np.zeros(n), terminated=True)
        for n in (1, 400)
    ]
    sum(1 for _ in run(episodes))  # loads the kernels
    if unread:  # and in another table than its neighbour
        data = stored(tmp_path, episodes[1:])
        next(run(data.episodes()))
        episodes[1:] = data.episodes()
    tracemalloc.start()
    try:
        for _ in run(episodes):
            assert tracemalloc.get_traced_memory()[1] < frames.nbytes / 2
    finally:
        tracemalloc.stop()


def test_a_cut_between_pieces_is_no_boundary(chunks):
    def rows(batches):
        flat = [batch.flatten() for batch in batches]
        names = ("obs", "next_obs", "reset", "terminated", "truncated")
        return sorted(r for f in flat for r in zip(*(f[n].tolist() for n in names), strict=True))

    whole = list(batching.episodes(chunks))
    assert rows(whole) == rows(STRATEGIES["shuffle"](whole))


@pytest.mark.parametrize(
    "run", [*STRATEGIES.values(), lambda e: [batching.pad(e)]], ids=[*STRATEGIES, "pad"]
)
def test_unread_episodes_give_the_batches_of_read_ones(run, chunks, tmp_path):
    read = [episode[:] for episode in batching.episodes(chunks)]
    assert read[-1].truncated[-1, 0]
    for unread in (batching.episodes(chunks), stored(tmp_path, chunks).episodes()):
        for batch, expected in zip(run(unread), run(read), strict=True):
            assert_same(batch.flatten(), expected.flatten())


@pytest.mark.parametrize(
    "change",
    [lambda e: e, lambda e: e.map_obs(np.negative), lambda e: pickle.loads(pickle.dumps(e))],
    ids=["unread", "mapped", "pickled"],
)
def test_drop_unfinished_knows_episodes_that_were_cut_before(change, chunks, tmp_path):
    for source in (stored(tmp_path, chunks).episodes, lambda: batching.episodes(chunks)):
        for drop, lengths in [(True, [31, 2]), (False, [31, 2, 25])]:
            kept = list(batching.episodes(map(change, source()), drop_unfinished=drop))
            assert [episode.shape[0] for episode in kept] == lengths
            assert len(list(batching.episodes(kept, drop_unfinished=True))) == 2
