"""Files that others have open, which Windows can neither replace nor delete."""

import pickle
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from envtools import ReplayBuffer, batching
from envtools.datasets import ChunkWriter, Dataset
from envtools.parallel import run_workers
from tests.datasets.helpers import assert_holds, numbered, written
from tests.vector import helpers as h


def hold_open(path):
    threading.Timer(0.3, open(path, "rb").close).start()  # noqa: SIM115


def test_a_flush_waits_for_a_reader(tmp_path):
    with ChunkWriter(tmp_path) as writer:
        writer.add(numbered(0, 9))
        hold_open(tmp_path / "part-00000" / "part.json")
        writer.flush()
    assert_holds(Dataset(tmp_path), [numbered(0, 9)])


def test_four_writers_flush_and_take_over_parts_while_one_reads(tmp_path):
    def work(ctx, chunks):
        if ctx.rank == 4:
            with Dataset(tmp_path) as data:
                while len(data) < 4 * 60:
                    data.refresh()
                    data.verify()
            return
        for chunk in chunks[ctx.rank :: 4]:
            with ChunkWriter(tmp_path) as writer:
                writer.add(chunk)
                writer.flush()

    ChunkWriter(tmp_path).close()
    chunks = [numbered(run, 3) for run in range(40)]
    run_workers(work, workers=5, total_steps=1, args=(chunks,))
    assert_holds(Dataset(tmp_path), chunks)


@pytest.mark.skipif(not h.WINDOWS, reason="elsewhere a save never waits")
def test_saves_wait_for_a_reader_and_spare_each_others_drafts(tmp_path):
    path = tmp_path / "replay"
    replay = ReplayBuffer(99, gamma=0.5)
    replay.save(path)
    replay.add(numbered(0, 9))
    other = pickle.loads(pickle.dumps(replay))
    for _ in range(100):  # so that one save looks at the other's draft in the middle of a rename
        with ThreadPoolExecutor() as threads, open(path, "rb") as reader:
            first = threads.submit(replay.save, path)
            h.wait_until(lambda: any(map(zipfile.is_zipfile, tmp_path.glob("*.partial"))))
            threading.Timer(0.03, reader.close).start()
            other.save(path)
            first.result()
    assert len(ReplayBuffer.load(path)) == 18 and list(tmp_path.iterdir()) == [path]


def test_a_closed_dataset_holds_no_file_and_what_it_gave_stays_valid(tmp_path):
    path = tmp_path / "data"
    chunk = numbered(0, 30)
    with written(path, [chunk]) as data:
        episodes = list(data.episodes())
        written(path, [numbered(1, 5)]).close()
        data.refresh()
        drawn = data.sample_episodes(3)
        batch = data.sample(4, gamma=0.5, n=2)
        window = data.read(batch.index, 2)
        sequences = data.sample_sequences(2, 3)
    maps = h.PROC / "self/maps"
    assert h.WINDOWS or not maps.exists() or str(path) not in maps.read_text()
    shutil.rmtree(path)
    expected = sorted(episode.obs.tolist() for episode in batching.episodes(chunk))
    assert sorted(episode.obs.tolist() for episode in episodes) == expected
    assert all(episode.valid.all() for episode in drawn)
    assert (window.obs[0] == batch.obs).all() and sequences.valid[0].all()


def test_a_closed_dataset_refuses_every_use(tmp_path):
    data = written(tmp_path, [numbered(0, 9)])
    data.close()
    data.close()
    assert "closed" in repr(data)
    for use in (
        len,
        pickle.dumps,
        Dataset.episodes,
        Dataset.refresh,
        Dataset.verify,
        lambda data: data.episode_lengths,
        lambda data: data.sample(1, gamma=1),
        lambda data: data.read([0]),
    ):
        with pytest.raises(ValueError, match="is closed"):
            use(data)
