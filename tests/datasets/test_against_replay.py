"""A dataset gives what a `ReplayBuffer` and `batching.episodes` give for the same chunks."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from envtools import Chunk, Collector, ReplayBuffer, batching, make_atari
from envtools.datasets import ChunkWriter, Dataset, _part_writer
from tests.buffers.replay_helpers import STACKINGS, filled, stack_chunks
from tests.buffers.test_cuts import assert_windows, expected_windows, streams
from tests.datasets.helpers import (
    assert_draws_as,
    assert_holds,
    contents,
    numbered,
    of_every_kind,
    written,
)
from tests.strategies import assert_same, quick

SAVED = Path(__file__).parents[1] / "saved"


class Machine(RuleBasedStateMachine):
    """Streams come interleaved, with gaps and by single lanes, and a reader looks in."""

    def __init__(self):
        super().__init__()
        self.path = tempfile.mkdtemp()
        self.writer = ChunkWriter(self.path)
        self.waiting, self.added, self.readers = [], [], []

    def teardown(self):
        self.writer.close()
        for data, chunks in self.readers:  # all that came later has changed nothing for them
            data.verify()
            assert_holds(data, chunks)
            if len(data):
                assert_draws_as(data, filled(9999, *chunks))
            data.close()
        shutil.rmtree(self.path)

    @rule(stream=streams())
    def begin_a_stream(self, stream):
        self.waiting.append(list(stream[1]))

    @precondition(lambda self: any(self.waiting))
    @rule(which=st.integers(0, 9), how=st.sampled_from(["whole"] * 4 + ["by lanes", "lost"]))
    def add(self, which, how):
        queues = [queue for queue in self.waiting if queue]
        chunk = queues[which % len(queues)].pop(0)
        lanes = [chunk[:, lane] for lane in range(chunk.shape[1])]
        for part in {"whole": [chunk], "by lanes": lanes, "lost": []}[how]:
            self.writer.add(part)
            self.added.append(part)

    @rule()
    def flush(self):
        self.writer.flush()

    @rule()
    def read(self):
        self.readers.append((Dataset(self.path, seed=0), list(self.added)))

    @rule()
    def reopen(self):
        self.writer.close()
        self.writer = ChunkWriter(self.path)
        self.waiting.clear()


TestMachine = Machine.TestCase
TestMachine.settings = settings(quick, max_examples=40, stateful_step_count=25)


@settings(quick, max_examples=25)
@given(st.lists(streams(), min_size=2, max_size=5))
def test_several_parts_read_as_one(sources):
    def own(chunk, number):
        chunk = chunk.map_obs(lambda obs: obs + 10_000 * number)
        return chunk.replace(action=-chunk.obs)

    with tempfile.TemporaryDirectory() as path:
        writers = [ChunkWriter(path) for _ in sources]
        chunks, windows = [], {}
        for number, (whole, parts) in enumerate(sources):
            windows |= expected_windows(own(whole, number), 3)
            for part in parts:
                chunks.append(own(part, number))
                writers[number].add(chunks[-1])
        for writer in writers:
            writer.close()
        with Dataset(path, seed=0) as data, Dataset(path, seed=0) as unused:
            assert_holds(data, chunks)
            if windows:
                assert_windows(data.sample(99, gamma=0.5, n=3), windows)
                assert_draws_as(unused, filled(9999, *chunks))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("frame_stack", [None, 4])
def test_data_of_every_kind_in_two_parts(tmp_path, frame_stack, compress):
    first, second = of_every_kind(), of_every_kind()[1:]
    with ChunkWriter(tmp_path, frame_stack=frame_stack, compress=compress) as writer:
        for chunk in first:
            writer.add(chunk)
        written(tmp_path, second)  # it takes the dataset's options
    data, replay = Dataset(tmp_path, seed=0), filled(99, *first, *second)
    assert_draws_as(data, replay)
    ours, theirs = (x.sample_sequences(9, 4, burn_in=3) for x in (data, replay))
    assert_same(ours.as_dict(), theirs.as_dict())
    assert_holds(data, first + second)
    found, expected = (set(map(contents, x.sample_episodes(200))) for x in (data, replay))
    assert found == expected
    data.verify()


@pytest.mark.parametrize("stacking", STACKINGS)
def test_each_frame_is_stored_once(tmp_path, stacking):
    chunks = stack_chunks([30], stacking, length=2, count=30)
    assert_holds(written(tmp_path, chunks, frame_stack=4), chunks)
    frames = (tmp_path / "part-00000" / "obs.0.frames.bin").stat().st_size // 64
    assert frames <= (4 * 62 if stacking == "apart" else 62 + 4)


def test_real_atari(tmp_path):
    with Collector(make_atari("breakout", 2), length=50, seed=0, total_steps=400) as collector:
        chunks = list(collector)
    data = written(tmp_path, chunks, frame_stack=4, compress=True)
    assert_draws_as(data, filled(400, *chunks))
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.bin")) < 700 * 400


def test_the_batching_functions_take_its_episodes(tmp_path):
    with ChunkWriter(tmp_path) as writer:
        writer.add(numbered(0, 30))
        data = written(tmp_path, [numbered(1, 20)])
    data.refresh()
    read = [episode[:] for episode in data.episodes()]
    for batches in (
        lambda episodes: batching.pack(episodes, length=16, batch_size=2),
        lambda episodes: batching.bucket(episodes, batch_size=3, boundaries=[4, 8]),
        lambda episodes: batching.windows(episodes, length=3, batch_size=4),
        lambda episodes: batching.chunk_and_shuffle(episodes, length=3, batch_size=2, seed=0),
    ):
        found, expected = (tuple(b.as_dict() for b in batches(x)) for x in (data.episodes(), read))
        assert_same(found, expected)


@pytest.mark.parametrize("strategy", [batching.pack, batching.chunk_and_shuffle])
def test_an_episode_keeps_its_final_observation_beside_one_of_another_part(tmp_path, strategy):
    def episode(obs):
        return Chunk.from_episode(obs, [0] * (len(obs) - 1), [0] * (len(obs) - 1), terminated=True)

    # 12 and 30 are both row 2 of their part's observations.
    with ChunkWriter(tmp_path) as writer:
        writer.add(episode([10, 11, 12]))
        written(tmp_path, [episode([20, 21]), episode([30, 31])])
    first, _, last = Dataset(tmp_path).episodes()
    batch = next(strategy([first, last], length=3, batch_size=1))
    assert batch.next_obs[:, 0].tolist() == [11, 12, 31]


def test_a_full_part_cuts_the_running_episodes_and_loses_no_step(tmp_path, monkeypatch):
    monkeypatch.setattr(_part_writer, "MAX_STEPS", 10)
    whole = numbered(0, 10)
    data = written(tmp_path, [whole[:5], whole[5:]])
    assert sorted(data.episode_lengths.tolist()) == [1, 2, 3, 4, 5, 5]


@pytest.mark.parametrize("name", ["dataset-format-1", "dataset-format-1-journal"])
def test_a_saved_dataset_of_version_1_opens_and_grows(tmp_path, name):
    chunks = of_every_kind()
    data = Dataset(SAVED / name, seed=0)  # its writer had not closed
    data.verify()
    replay = ReplayBuffer(99, gamma=0.5, seed=0)
    for chunk in chunks:
        replay.add(chunk)
    assert_draws_as(data, replay)
    more = of_every_kind()
    assert_holds(written(shutil.copytree(SAVED / name, tmp_path / "copy"), more), chunks + more)


def test_samples_are_the_users_own(tmp_path):
    data = written(tmp_path, [numbered(1, 9)])
    for sample in (data.sample(9, gamma=1), data.sample_sequences(2, 2), next(data.episodes())):
        sample.obs[...] = -1
    assert np.all(data.sample(99, gamma=1).obs[:, 0] == 1)
