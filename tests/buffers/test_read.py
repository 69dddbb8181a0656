"""`read`, `extent` and `episodes` of both stores, against a plain list of episodes."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envtools import Chunk, ReplayBuffer, batching, returns
from envtools._data import nest
from envtools.datasets import ChunkWriter, Dataset
from envtools.testing import assert_chunk
from tests.buffers.replay_helpers import counting, filled, stack_chunks
from tests.strategies import assert_same, quick

IMAGES = [{}, {"frame_stack": 2}, {"frame_stack": 2, "compress": True}]
MASKS = ("terminated", "truncated", "reset")


def observed(number):
    """A nested observation with a stack of two frames, which overlaps that of `number + 1`."""
    frames = (number[..., None] + np.arange(2)) % 256
    image = np.broadcast_to(frames[..., None, None], (*frames.shape, 6, 6)).astype(np.uint8)
    return {"image": image, "parts": (number,)}


class Stream:
    """Lanes with endings, holes and lost chunks. A step's action is its name, as is its `obs`."""

    def __init__(self, rng, number, rows=48):
        shape = rows, rng.integers(1, 4)
        self.rng, self.row, self.latest = rng, 0, {}
        self.name = 1000 * number + 100 * np.arange(shape[1]) + np.arange(rows)[:, None]
        self.valid = rng.random(shape) >= rng.choice([0, 0.15])
        self.terminated, self.truncated = rng.random((2, *shape)) < rng.choice([0, 0.05, 0.4])
        self.terminated &= self.valid
        self.truncated &= self.valid
        ended = self.terminated | self.truncated
        self.next_name = np.where(ended, self.name + 50, self.name + 1)
        self.whole = Chunk.from_arrays(
            obs=observed(self.name),
            action=self.name,
            reward=self.name,
            next_obs=observed(self.next_name),
            terminated=self.terminated,
            truncated=self.truncated,
            valid=self.valid,
        )

    def feed(self, add, steps):
        """Add a chunk, and append its steps to `steps`. Each knows its episode, which is a list."""
        self.row += self.rng.random() < 0.1  # a lost row
        rows = range(self.row, min(self.row + self.rng.integers(1, 4), len(self.name)))
        self.row = rows.stop
        add(self.whole[rows.start : rows.stop])
        for t, j in np.argwhere(self.valid[rows]) + np.array([rows.start, 0]):
            step = {name: bool(getattr(self.whole, name)[t, j]) for name in MASKS}
            step |= {"name": self.name[t, j], "next": self.next_name[t, j], "episode": []}
            before = self.latest.get(j)
            if before and not (before["terminated"] or before["truncated"]):
                if before["name"] + 1 == step["name"]:
                    step["episode"] = before["episode"]
                else:
                    before["truncated"] = True
            step["episode"].append(len(steps))
            steps.append(step)
            self.latest[j] = step


def assert_rows(chunk, steps, index, valid, obs=True):
    def column(key):
        return np.array([[steps[i][key] for i in row] for row in index])

    assert_same((chunk.valid, chunk.action), (valid, column("name")))
    assert (chunk.reward == column("name") * valid).all()
    for name in MASKS:
        assert_same(getattr(chunk, name), column(name) & valid)
    assert_same(chunk.obs, observed(column("name")) if obs else {})
    assert_same(chunk.next_obs, observed(column("next")) if obs else {})


def assert_reads(store, steps, rng):
    oldest = len(steps) - len(store)
    index = rng.permutation(np.arange(max(0, oldest - 2), len(steps)))
    stored = [[k for k in steps[i]["episode"] if k >= oldest <= i] or [oldest] for i in index]
    before = np.array([np.searchsorted(run, i) for run, i in zip(stored, index, strict=True)])
    after = np.array(list(map(len, stored))) - 1 - before
    assert_same(store.extent(index), (before, after))
    for start in (0, int(rng.integers(-4, 4)), rng.integers(-9, 9, len(index))):
        length, obs = rng.integers(1, 6), rng.random() < 0.8
        wanted = before + start + np.arange(length)[:, None]
        nearest = wanted.clip(0, before + after)
        rows = [[run[k] for run, k in zip(stored, row, strict=True)] for row in nearest]
        chunk = store.read(index, length, start=start, obs=obs)
        assert_rows(chunk, steps, rows, (wanted == nearest) & (index >= oldest), obs)
        assert_same(chunk.index, index)
    if chunk.valid.any():
        assert_chunk(chunk)


def assert_folds(store, batch):
    folded = returns.transitions(store.read(batch.index, 3), gamma=0.5)
    assert_same(folded.as_dict(), batch.as_dict())


def assert_episodes(store, steps):
    oldest = len(steps) - len(store)
    runs = {tuple(i for i in step["episode"] if i >= oldest) for step in steps[oldest:]}
    ended = [run for run in runs if steps[run[-1]]["terminated"] or steps[run[-1]]["truncated"]]
    assert len(list(batching.episodes(store.episodes(), drop_unfinished=True))) == len(ended)
    marked = [step.copy() for step in steps]
    for run in runs - set(ended):
        marked[run[-1]]["truncated"] = True
    episodes = sorted(store.episodes(), key=lambda episode: episode.action[0, 0])
    for episode, run in zip(episodes, sorted(runs, key=lambda r: steps[r[0]]["name"]), strict=True):
        assert_rows(episode, marked, np.array(run)[:, None], np.ones((len(run), 1), bool))


@settings(quick, max_examples=20)
@given(st.integers(0, 2**32), st.sampled_from([25, 9, 12, 200]), st.sampled_from(IMAGES))
def test_a_ring_reads_as_a_list_of_episodes(seed, capacity, images):
    rng = np.random.default_rng(seed)
    streams = [Stream(rng, number, rows=48) for number in range(rng.integers(1, 4))]
    replay, steps = ReplayBuffer(capacity, gamma=0.5, **images), []
    for _ in range(40):
        stream = streams[rng.integers(len(streams))]
        if stream.row < 44:
            stream.feed(replay.add, steps)
        if steps and rng.random() < 0.4:
            assert_reads(replay, steps, rng)
    assert_episodes(replay, steps)
    with tempfile.TemporaryDirectory() as folder:
        replay.save(Path(folder, "replay"))
        loaded = ReplayBuffer.load(Path(folder, "replay"))
    assert_reads(loaded, steps, rng)
    assert_folds(loaded, loaded.sample(40, n=3))
    assert_episodes(loaded, steps)


@settings(quick, max_examples=5)
@given(st.integers(0, 2**32), st.sampled_from(IMAGES))
def test_a_dataset_of_several_parts_reads_as_a_list_of_episodes(seed, images):
    rng = np.random.default_rng(seed)
    steps, writers = [], []
    with tempfile.TemporaryDirectory() as folder:
        for part in range(3):
            writers.append(ChunkWriter(folder, **images))
            streams = [Stream(rng, 2 * part), Stream(rng, 2 * part + 1)]
            for _ in range(8):
                streams[rng.integers(2)].feed(writers[-1].add, steps)
            if not part:
                data = Dataset(folder, seed=0)
            data.refresh()
            assert_reads(data, steps, rng)
        assert_episodes(data, steps)
        assert_folds(data, data.sample(40, gamma=0.5, n=3))
        for opened in (*writers, data):
            opened.close()


@pytest.mark.parametrize("capacity", [1, 2, 16])
@pytest.mark.parametrize("length", [1, 5, 1000])
def test_reading_after_every_step_of_a_ring_that_wraps_many_times(capacity, length):
    replay = ReplayBuffer(capacity, gamma=0.5)
    for i in range(200):
        replay.add_step(i, i, 0.0, i + 1, i % length == length - 1, False)
        index = np.arange(i + 1 - len(replay), i + 1)
        first = np.maximum(index - index % length, index[0])
        last = np.minimum(index - index % length + length - 1, i)
        assert_same(replay.extent(index), (index - first, last - index))
        assert_same(replay.read(index, start=-(2**63)).obs[0], first)


def test_a_read_is_a_sound_chunk_with_no_state_and_no_false_weight():
    chunks = stack_chunks([3, 9, 1], length=4, count=6, recurrent=True, nested=True)
    replay = filled(18, *chunks, alpha=0.5)
    chunk = replay.read(np.arange(24), 4, start=-2)
    assert_chunk(chunk)
    assert chunk.state is None
    assert chunk.weight is None
    assert_same(chunk[:, :3].index, np.arange(3))
    assert nest.leaves(replay.read([9], 2, obs=False).flatten()["obs"]) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"index": [0, 5]}, "index must be from 0 to 4.*got 5"),
        ({"index": [-1]}, "index must be from 0 to 4.*got -1"),
        ({"index": [0.5]}, "index must hold whole"),
        ({"index": [True]}, "index must hold integers"),
        ({"index": 1}, r"index must have shape \[B\]"),
        ({"index": [1], "start": [1, 2]}, "start must be an integer"),
        ({"index": [1], "length": 0}, "length must be"),
        ({"index": [1], "obs": "no"}, "obs must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        filled(3, counting(0, 2), counting(2, 5)).read(**arguments)


def test_episodes_never_gives_steps_that_were_overwritten():
    assert list(filled(4).episodes()) == []
    replay = filled(4, counting(0, 4, ends=[1]))
    episodes = replay.episodes()
    first = next(episodes)
    replay.add(counting(10, 13))
    assert first.obs[:, 0].tolist() == [0, 1]
    with pytest.raises(RuntimeError, match=r"list\(replay.episodes\(\)\)"):
        next(episodes)
