"""Kills, interrupts, full disks, damage and wrong input: a clear error, and nothing lost."""

import errno
import gc
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from envtools import Chunk, batching
from envtools.datasets import ChunkWriter, Dataset
from envtools.datasets._part_writer import PartWriter
from tests.datasets.helpers import assert_holds, numbered, of_every_kind, written
from tests.recording.interrupts import at_every_line
from tests.vector import helpers as h

ROOT = Path(__file__).parents[2]


def python(code, *args, **env):
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


KILLER = """
import json, os, random, signal, sys, time
from envtools.datasets import ChunkWriter
from tests.datasets.helpers import numbered, written

written(sys.argv[1] + "/warm", [numbered(0, 3)])  # so that the children have the kernels
random.seed(0)
added = []
for run in range(100):
    read, write = os.pipe()
    child = os.fork()
    if not child:
        whole = numbered(run, 2000)
        os.write(write, bytes(4))
        for start in range(0, 2000, 20):  # each writer is closed in turn, so a part is taken over
            with ChunkWriter(f"{sys.argv[1]}/{run // 20}") as writer:
                for t in range(start, start + 20, 2):
                    writer.add(whole[t : t + 2])
                    os.write(write, (t + 2).to_bytes(4, "little"))
                    if t % 6 == 0:
                        writer.flush()
        os._exit(0)
    os.close(write)
    with open(read, "rb") as reports:
        first = reports.read(4 * random.choice([1, 1, 2, 3, 5]))  # however slow the machine is
        time.sleep(random.uniform(0, 0.02))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        added.append(int.from_bytes((first + reports.read())[-4:], "little"))
print(json.dumps(added))
"""


@h.needs_fork
def test_100_kills_lose_no_added_step_and_give_no_wrong_row(tmp_path):
    added = json.loads(python(KILLER, tmp_path))
    assert sum(rows > 0 for rows in added) > 20
    for folder in range(5):
        data = Dataset(tmp_path / str(folder))
        data.verify()
        obs = np.concatenate([np.zeros((0, 3))] + [e.obs[:, 0] for e in data.episodes()])
        expected = []
        for run in range(20 * folder, 20 * folder + 20):
            rows = np.count_nonzero(obs[:, 0] == run) // 2
            assert rows >= added[run]
            whole = numbered(run, rows + 1)
            for start in range(0, rows, 20):  # no episode goes on from one writer to the next
                expected += batching.episodes(whole[start : min(start + 20, rows)])
        assert_holds(data, expected)


def test_ctrl_c_at_any_line_adds_a_chunk_whole_or_not_at_all(tmp_path, monkeypatch):
    chunks = of_every_kind()[:3]
    written(tmp_path / "warm", chunks, frame_stack=4, compress=True)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # which would take most of the time

    def trial(interrupter):
        path = tmp_path / str(interrupter.at)
        with ChunkWriter(path, frame_stack=4, compress=True) as writer:
            writer.add(chunks[0])
            with interrupter:
                writer.add(chunks[1])
                writer.flush()
            writer.add(chunks[2])
            data = Dataset(path)
        data.verify()
        assert_holds(data, chunks if len(data) == 12 else chunks[::2])

    at_every_line(trial)


FULL_DISK = """
import resource, signal, sys
from envtools.datasets import ChunkWriter, Dataset
from tests.datasets.helpers import assert_holds, numbered

whole = numbered(0, 900)
chunks = [whole[:100], whole[100:800], whole[800:]]
writer = ChunkWriter(sys.argv[1])
writer.add(chunks[0])
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]), unlimited[1]))
try:
    writer.add(chunks[1])
except OSError as error:
    print(error)
writer.flush()
resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
assert_holds(Dataset(sys.argv[1]), chunks[:1])
writer.add(chunks[1])
writer.add(chunks[2])
writer.close()
assert_holds(Dataset(sys.argv[1]), chunks)
Dataset(sys.argv[1]).verify()
"""


@pytest.mark.parametrize(("limit", "file"), [(20_001, "obs.0.bin"), (40_001, "steps.bin")])
@h.needs_limits
def test_a_write_that_finds_no_room_can_be_repeated(tmp_path, limit, file):
    assert file in python(FULL_DISK, tmp_path, limit)


def test_a_failed_sync_is_never_taken_for_a_good_one(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(5, "Input/output error")

    whole = numbered(0, 9)
    with ChunkWriter(tmp_path) as writer:
        writer.add(whole[:3])
        writer.flush()
        writer.add(whole[3:6])
        with (
            monkeypatch.context() as patch,
            pytest.raises(OSError, match=r"may be lost.*steps\.bin"),
        ):
            patch.setattr(os, "fsync", fail)
            writer.flush()
        writer.add(whole[6:])
    assert len(list(tmp_path.glob("part-*"))) == 2
    assert_holds(Dataset(tmp_path), [whole[:6], numbered(0, 9)[6:]])  # a part for each


def test_a_full_disk_takes_nothing_that_was_added(tmp_path, monkeypatch):
    write = PartWriter._write

    def no_room(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    def no_room_in_journal(part, column, row, data):
        if column == "journal":
            write(part, column, row, data[:-1])
            no_room()
        write(part, column, row, data)

    whole = numbered(0, 9)
    with ChunkWriter(tmp_path) as writer:
        writer.add(whole[:3])
        with monkeypatch.context() as patch:
            patch.setattr(PartWriter, "_write", no_room_in_journal)
            patch.setattr(os, "replace", no_room)
            for call in (lambda: writer.add(whole[3:]), writer.flush):
                with pytest.raises(OSError, match="No space"):
                    call()
                assert_holds(Dataset(tmp_path), [whole[:3]])
        writer.add(whole[3:])
        assert_holds(Dataset(tmp_path), [whole])


@pytest.mark.parametrize("loss", ["cut", "zeroed"])
def test_a_power_cut_leaves_at_least_what_was_flushed(tmp_path, loss):
    chunks = of_every_kind()
    with ChunkWriter(tmp_path / "data", frame_stack=4) as writer:
        writer.add(chunks[0])
        writer.flush()
        synced = files(writer.path)
        for chunk in chunks[1:]:
            writer.add(chunk)
        unsynced = dict(files(writer.path).items() - synced.items())
        assert len(unsynced) > 8
        for file, new in unsynced.items():  # this file's writes alone had not reached the disk
            copy = shutil.copytree(writer.path, tmp_path / file.name)
            left = synced[file].ljust(len(new) if loss == "zeroed" else 0, b"\0")
            (copy / file.relative_to(writer.path)).write_bytes(left)
            data = Dataset(copy)
            data.verify()
            assert_holds(data, chunks if left == new else chunks[:1])


def test_a_reader_follows_a_writer_that_has_not_flushed(tmp_path):
    whole = numbered(0, 20)
    with ChunkWriter(tmp_path) as writer:
        data = Dataset(tmp_path)
        for t in range(0, 20, 4):
            writer.add(whole[t : t + 4])
            data.refresh()
            assert_holds(data, [whole[: t + 4]])


def test_ordinary_folders_and_file_systems(tmp_path, monkeypatch):
    fsync = os.fsync

    def sync_only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_only_files)
    monkeypatch.setenv("USERPROFILE" if h.WINDOWS else "HOME", str(tmp_path))
    name = "x" * 255
    (tmp_path / name / "lost+found").mkdir(parents=True)
    assert len(written(f"~/{name}", [numbered(0, 3)])) == len(Dataset(tmp_path / name)) == 6
    assert (tmp_path / name / "lost+found").is_dir()


def test_an_unfinished_episode_is_not_read_until_it_is_used(tmp_path):
    no = np.zeros(50, bool)
    obs = np.zeros((50, 100_000), np.uint8)
    lane = Chunk.from_arrays(
        obs=obs, next_obs=obs, action=no * 1, reward=no * 1.0, terminated=no, truncated=no
    )
    data = written(tmp_path, [lane])
    assert next(data.episodes()).truncated[-1, 0]
    tracemalloc.start()
    shapes = [episode.shape for episode in data.episodes()]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert shapes == [(50, 1)]
    assert peak < obs.nbytes / 10


def read_everything(path):
    data = Dataset(path, seed=0)
    data.sample(200, gamma=0.5, n=5)
    data.sample_sequences(50, 6, burn_in=1)
    batching.pad(data.sample_episodes(9))
    batching.pad(data.episodes())


@pytest.mark.parametrize("compress", [False, True])
def test_any_damage_is_found_by_verify_and_crashes_nothing(tmp_path, compress):
    written(tmp_path, of_every_kind(), frame_stack=4, compress=compress)
    rng = np.random.default_rng(0)
    refused = 0
    for file, whole in sorted(files(tmp_path).items()):
        for _ in range(25 if file.suffix == ".bin" else 0):
            damaged = bytearray(whole)
            damaged[rng.integers(len(whole))] ^= int(rng.choice([1, 0x40, 0x80, 0xFF]))
            file.write_bytes(damaged)
            with pytest.raises(ValueError, match=f"checksums show: {re.escape(str(file))}$"):
                Dataset(tmp_path).verify()
            try:
                read_everything(tmp_path)
            except ValueError as error:
                assert "damaged" in str(error)
                refused += 1
        file.write_bytes(whole)
    assert refused > 30


@pytest.mark.parametrize("field", ["next", "obs", "next_obs", "state"])
@pytest.mark.parametrize("value", [-2, 99, 2**31 - 1, -(2**31)])
def test_a_row_number_out_of_range_raises(tmp_path, field, value):
    with ChunkWriter(tmp_path) as writer:
        writer.add(of_every_kind()[0])
        written(tmp_path, of_every_kind()[:1])
    part = tmp_path / "part-00001"
    dtype = json.loads((part / "part.json").read_text())["columns"]["steps"]["dtype"]
    np.memmap(part / "steps.bin", dtype)[field][0] = value
    with pytest.raises(ValueError, match="damaged"):
        read_everything(tmp_path)


def test_it_works_and_checks_without_compiling(tmp_path):
    code = """
import sys
from envtools.datasets import ChunkWriter
from tests.buffers.replay_helpers import filled
from tests.datasets.helpers import *
chunks = of_every_kind()
assert_draws_as(written(sys.argv[1], chunks, frame_stack=4), filled(99, *chunks))
"""
    python(code, tmp_path, NUMBA_DISABLE_JIT="1")


def cut(file):
    file.write_bytes(file.read_bytes()[:-5])


def replace(old, new):
    return lambda file: file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        ("part-00000/obs.0.bin", cut, r"obs.0.bin is cut short"),
        ("part-00001/steps.bin", Path.unlink, r"steps.bin is missing"),
        ("part-00000/part.json", cut, "part.json is damaged or cut short"),
        ("part-00000/part.json", replace('"rows": 18', '"rows": 17'), "checksum"),
        ("part-00000/part.json", Path.unlink, "part.json is missing"),
        ("part-00000", shutil.rmtree, "part-00000 is missing"),
        ("manifest.json", cut, "manifest.json is damaged or cut short"),
        ("manifest.json", Path.unlink, "not an envtools dataset"),
        ("manifest.json", replace("envtools", "other"), "another program's"),
        ("manifest.json", replace("1", "2"), "upgrade envtools"),
    ],
)
@pytest.mark.parametrize("opener", [Dataset, ChunkWriter])
def test_a_cut_foreign_or_newer_dataset_is_named_and_left_alone(
    tmp_path, opener, name, harm, message
):
    with ChunkWriter(tmp_path) as writer:
        writer.add(numbered(0, 9))
        written(tmp_path, [numbered(1, 9)])
    harm(tmp_path / name)
    before = files(tmp_path)
    with pytest.raises(ValueError, match=message):
        opener(tmp_path)
    assert files(tmp_path) == before


def test_a_chunk_that_does_not_fit_is_refused_and_the_stream_goes_on(tmp_path):
    whole = numbered(0, 8)
    with ChunkWriter(tmp_path) as writer, ChunkWriter(tmp_path) as other:
        objects = Chunk.from_episode(np.array(["a", None], object), [0], [0], terminated=True)
        with pytest.raises(TypeError, match="next_obs has None"):
            writer.add(objects)
        writer.add(whole[:4])
        for each in (writer, other):
            with pytest.raises(ValueError, match="action must be like the dataset's earlier data"):
                each.add(whole[4:].replace(action=np.zeros((4, 2))))
        writer.add(whole[4:])
    assert_holds(Dataset(tmp_path), [whole])
    with pytest.raises(ValueError, match="compress=True differs from the dataset's"):
        ChunkWriter(tmp_path, compress=True)
    with pytest.raises(ValueError, match="is closed"):
        writer.add(whole)


def test_an_empty_or_missing_dataset(tmp_path):
    with pytest.raises(FileNotFoundError, match="no dataset at"):
        Dataset(tmp_path / "new")
    data = written(tmp_path / "new", [])
    assert len(data) == len(data.episode_lengths) == len(list(data.episodes())) == 0
    with pytest.raises(ValueError, match="is empty"):
        data.sample(1, gamma=0.5)
    data = written(tmp_path / "new", [numbered(0, 3)])
    with pytest.raises(ValueError, match="no whole episode"):
        data.sample_episodes(1)
    with pytest.raises(MemoryError, match="batch_size"):
        data.sample(10**12, gamma=0.5)


def test_a_copy_that_lacks_its_last_parts_is_refused(tmp_path):
    with ChunkWriter(tmp_path) as writer:
        writer.add(numbered(0, 9))
        written(tmp_path, [numbered(1, 9)])
    for name in ("part-00001", "part-00000"):
        shutil.rmtree(tmp_path / name)
        for opener in (Dataset, ChunkWriter):
            with pytest.raises(ValueError, match=f"{name} is missing"):
                opener(tmp_path)
    replace('"parts": 2', '"parts": 0')(tmp_path / "manifest.json")  # as the error advises
    assert len(Dataset(tmp_path)) == 0


def test_a_path_inside_a_dataset_points_to_its_folder(tmp_path):
    written(tmp_path, [numbered(0, 9)])
    for name in ("part-00000", "manifest.json"):
        with pytest.raises(ValueError, match=re.escape(f"did you mean {tmp_path}")):
            Dataset(tmp_path / name)


@h.deletes_open_files
@pytest.mark.parametrize("all_flushed", [False, True])
def test_a_forgotten_writer_leaves_a_new_dataset_at_its_path_alone(tmp_path, all_flushed):
    path = tmp_path / "data"
    forgotten = ChunkWriter(path)
    forgotten.add(numbered(0, 9))
    if all_flushed:
        forgotten.flush()
    shutil.rmtree(path)
    with ChunkWriter(path) as writer:
        writer.add(numbered(1, 30))
        writer.flush()
        before = files(path)
        if not all_flushed:
            with pytest.raises(FileNotFoundError, match="was removed or moved"):
                forgotten.close()
        forgotten.close()
        assert files(path) == before


MANY_PARTS = """
import resource, sys
from envtools.datasets import ChunkWriter, Dataset
from tests.datasets.helpers import assert_holds, numbered

extras = dict.fromkeys("abcdefg", [[0, 1]] * 3)
chunks = [numbered(run, 3).replace(extras=extras) for run in range(9)]
for chunk in chunks:
    with ChunkWriter(sys.argv[1]) as writer:
        writer.add(chunk)
    next(writer.path.glob("*/free")).unlink()  # as after a kill, the next writer makes a part
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
data = Dataset(sys.argv[1])
data.verify()
assert_holds(data, chunks)
"""


@h.needs_limits
def test_a_dataset_may_have_more_files_than_a_process_can_open(tmp_path):
    python(MANY_PARTS, tmp_path)
    assert len(list(tmp_path.rglob("*.bin"))) > 64


@h.deletes_open_files
def test_an_open_dataset_outlives_its_folder(tmp_path):
    path = tmp_path / "data"
    data = written(path, [numbered(0, 9)])
    shutil.rmtree(path)
    written(path, [numbered(1, 20)])
    assert_holds(data, [numbered(0, 9)])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_files_stay_mapped_until_their_last_episode_is_dropped(tmp_path):
    episode = next(written(tmp_path, [numbered(1, 9)]).episodes())
    gc.collect()
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    assert episode.obs[0, 0, 0] == 1  # it has now copied its rows
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
