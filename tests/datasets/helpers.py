"""Chunks and comparisons that the datasets' tests share."""

import numpy as np

from envtools import Chunk, batching
from envtools._data import nest
from envtools.datasets import ChunkWriter, Dataset
from tests.buffers.replay_helpers import stack_chunks
from tests.strategies import assert_same


def written(path, chunks, **options):
    with ChunkWriter(path, **options) as writer:
        for chunk in chunks:
            writer.add(chunk)
    return Dataset(path, seed=0)


def assert_draws_as(data, replay):
    """With one part and one seed, the two draw the very same steps."""
    assert len(data) == len(replay)
    for n in (1, 4):
        options = {"n": n, "gamma": 0.5}
        assert_same(data.sample(40, **options).as_dict(), replay.sample(40, **options).as_dict())
    for across in (True, False):
        ours, theirs = (x.sample_sequences(20, 5, across_episodes=across) for x in (data, replay))
        assert_same(ours.as_dict(), theirs.as_dict())
        assert_same((ours.index, ours.state), (theirs.index, theirs.state))
        if ours.state is not None:  # sequences from stored states must run across episodes
            break


def contents(episode):
    return repr(nest.apply(lambda leaf: np.asarray(leaf).tolist(), episode.as_dict()))


def assert_holds(data, chunks):
    """One pass gives what cutting the chunks into episodes gives."""
    episodes = list(data.episodes())
    assert data.episode_lengths.tolist() == [episode.shape[0] for episode in episodes]
    assert sorted(map(contents, episodes)) == sorted(map(contents, batching.episodes(chunks)))


def numbered(run, rows, lanes=2):
    """A stream whose every value follows from its `obs`, which is `[run, lane, t]`."""
    t, lane = np.indices((rows, lanes), np.int64)
    obs = np.stack([np.full_like(t, run), lane, t], axis=-1)
    return Chunk.from_arrays(
        obs=obs,
        action=t + lane,
        reward=t,
        next_obs=obs + np.array([0, 0, 1]),
        terminated=(t + lane) % 7 == 6,
        truncated=t < 0,
    )


def of_every_kind():
    """Chunks with frames, nested arrays, text, extras and a recurrent state."""

    def with_text(obs):
        names = np.array([f"é{x}" for x in obs["parts"][0]], object)
        return obs | {"name": names}

    chunks = stack_chunks([3, 9, 1], length=4, count=6, recurrent=True, nested=True)
    return [chunk.map_obs(with_text) for chunk in chunks]


def add_in_pieces(writer, run):
    """What a child process does. It never closes the writer."""
    whole = numbered(run, 40)
    for t in range(0, 40, 4):
        writer.flush()
        writer.add(whole[t : t + 4])


class Draws:
    """Two items for a `DataLoader`, each of which stands for a fresh sample."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return 2

    def __getitem__(self, _):
        return hash(tuple(self.data.sample(8, gamma=0.5).index.tolist()))
