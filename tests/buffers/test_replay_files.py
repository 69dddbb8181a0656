"""Saving and loading a replay buffer."""

import collections
import copy
import errno
import io
import itertools
import json
import os
import pickle
import signal
import stat
import subprocess
import sys
import tracemalloc
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from envtools import Chunk, ReplayBuffer
from envtools._data import nest
from tests.buffers.replay_helpers import assert_same_samples, counting, filled, stack_chunks
from tests.strategies import assert_same, nested_chunk

SAVED = Path(__file__).parents[1] / "saved"
Pair = collections.namedtuple("Pair", ["left", "right"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.replay"


def reloaded(replay, path):
    replay.save(str(path))
    return ReplayBuffer.load(path)


def everything():
    """A wrapped buffer with every option on, and chunks that follow on from its steps."""
    chunks = stack_chunks([3, 5], length=4, count=8, nested=True, recurrent=True)
    replay = filled(14, *chunks[:5], n=3, alpha=0.5, frame_stack=4, compress=True)
    replay.update_priorities([8, 12, 19], [4, 9, 0.25])
    return replay, chunks[5:]


@pytest.mark.parametrize("how", ["file", "pickle", "deepcopy", "copy"])
def test_a_copy_draws_the_same_samples_and_goes_on_alone(how, path):
    replay, later = everything()
    replay.sample(3)
    twin = {
        "file": lambda r: reloaded(r, path),
        "pickle": lambda r: pickle.loads(pickle.dumps(r, 5)),
        "deepcopy": copy.deepcopy,
        "copy": copy.copy,
    }[how](replay)
    for chunk in later:
        assert_same_samples(replay, twin)
        replay.add(chunk), twin.add(chunk)
    assert_same_samples(replay, twin)


def test_an_empty_buffer_keeps_its_settings_and_seed(path):
    replay = filled(5, n=2, alpha=0.3)
    twin = reloaded(replay, path)
    replay.add(counting(0, 9)), twin.add(counting(0, 9))
    assert_same_samples(replay, twin)


def test_structure_and_dtypes_survive(path):
    i = np.arange(4)
    obs = {"a": np.uint8([i, i]).T, 7: (i, Pair(np.float32([i, i, i]).T, i > 1), np.zeros((4, 0)))}
    chunk = Chunk.from_episode(obs, np.float16([1, 2, 3]), [1, 2, 3], terminated=True)
    replay = reloaded(filled(9, chunk), path)
    replay.add(chunk)
    found = replay.sample_episodes(1)[0].obs
    assert nest.layout(found, 2) == nest.layout(chunk.obs, 2)
    assert_same(tuple(nest.leaves(found)), tuple(nest.leaves(chunk.obs)))
    assert b"buffers._" not in pickle.dumps(found)
    assert pickle.loads(pickle.dumps(found))[7][1]._fields == Pair._fields
    assert_same_samples(pickle.loads(pickle.dumps(replay)), replay)


def test_a_pickle_keeps_the_class_of_a_named_tuple():
    obs = Pair(np.arange(3), np.arange(3))
    replay = filled(9, Chunk.from_episode(obs, [0, 0], [1, 2], terminated=True))
    assert_same_samples(pickle.loads(pickle.dumps(replay)), replay)


def test_objects_are_refused_but_can_be_pickled(path):
    sets = np.frompyfunc(lambda text: {text}, 1, 1)
    replay = filled(
        9, nested_chunk().map_obs(lambda x: {"parts": (x["pixels"], sets(x["parts"][1]))})
    )
    with pytest.raises(TypeError, match=r"obs\['parts'\]\[1\].*Python objects.*pickle"):
        replay.save(path)
    assert not list(path.parent.iterdir())
    assert_same_samples(pickle.loads(pickle.dumps(replay)), replay)


MISSIONS = ["go to the red ball", "", "öffne die Tür \U0001f6aa", "a\0b\n", "\ud800", "0"]


def with_text():
    """Five steps with text in `obs` and `extras`, in a buffer that keeps the last four."""
    obs = {"image": np.arange(6 * 64, dtype=np.uint8).reshape(6, 8, 8)}
    obs["mission"] = np.array(MISSIONS, object)
    words = np.array([[f"w{i}", "x" * i] for i in range(5)], object)
    chunk = Chunk.from_episode(obs, range(5), range(5), terminated=True, extras={"words": words})
    return filled(4, chunk[:3], chunk[3:], n=2, compress=True)


def version(path):
    with zipfile.ZipFile(path) as file:
        return json.loads(file.read("envtools-replay.json"))["version"]


def test_text_is_saved_without_pickle_and_alone_needs_format_2(path):
    replay = with_text()
    twin = reloaded(replay, path)
    assert version(path) == 2
    assert_same_samples(replay, twin)
    assert_same_samples(reloaded(twin, path), replay)
    with np.load(path, allow_pickle=False) as entries:
        assert entries["extras/0"].tolist() == [2, 4, 2, 1, 2, 2, 2, 3]
    everything()[0].save(path)
    assert version(path) == 1


def test_a_file_of_format_2():
    """It holds `with_text()`."""
    batch = ReplayBuffer.load(SAVED / "replay-format-2-text.replay").sample(8)
    assert batch.action.tolist() == [3, 2, 1, 1, 4, 4, 3, 3]
    assert batch.obs["mission"].tolist() == [MISSIONS[i] for i in batch.action]
    assert batch.next_obs["mission"].tolist() == [MISSIONS[min(i + 2, 5)] for i in batch.action]
    assert batch.extras["words"].tolist() == [[f"w{i}", "x" * i] for i in batch.action]


def test_keys_that_the_file_cannot_hold_are_refused(path):
    replay = filled(9, Chunk.from_episode({(1, 2): [0, 1]}, [0], [1], terminated=True))
    with pytest.raises(TypeError, match="cannot save obs: the keys"):
        replay.save(path)


def test_a_missing_folder_is_named(path):
    with pytest.raises(FileNotFoundError, match=r"missing.+buffer'$"):
        filled(9).save(path.parent / "missing" / "buffer")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and links")
def test_saving_over_a_file_keeps_its_permissions_and_links(path):
    filled(9).save(path)
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    filled(9, counting(0, 3)).save(link)
    assert link.is_symlink() and len(ReplayBuffer.load(path)) == 3
    assert path.stat().st_mode & 0o777 == 0o600


FAILING_SAVES = """
import errno, resource, signal, sys
from envtools import ReplayBuffer

replay = ReplayBuffer.load(sys.argv[1])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[3]))
for limit in map(int, sys.argv[4:]):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
    try:
        replay.save(sys.argv[2])
    except OSError as error:
        assert error.errno == errno.EFBIG
    else:
        sys.exit("the save did not fail")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_fails_or_is_killed_leaves_the_earlier_file(killed, path):
    """Passing the file size limit kills a process in mid-write, unless it ignores the signal."""
    larger = path.with_name("larger")
    filled(500, counting(0, 500, width=20)).save(larger)
    filled(9, counting(0, 3)).save(path)
    before, size = path.read_bytes(), larger.stat().st_size
    limits = [size // 2] if killed else [*range(0, size, 997), size - 1]
    arguments = larger, path, "SIG_DFL" if killed else "SIG_IGN", *limits
    child = subprocess.run(
        [sys.executable, "-c", FAILING_SAVES, *map(str, arguments)], capture_output=True, text=True
    )
    assert child.returncode == (-signal.SIGXFSZ if killed else 0), child.stderr
    assert path.read_bytes() == before
    assert len(list(path.parent.glob("*.partial"))) == killed
    filled(9).save(path)
    assert sorted(path.parent.iterdir()) == sorted([path, larger])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows never deletes an open file")
def test_a_save_overtaken_by_another_fails_and_leaves_that_file_whole(path, monkeypatch):
    def save_another(descriptor):
        monkeypatch.undo()
        filled(9).save(path)

    monkeypatch.setattr("os.fsync", save_another)
    with pytest.raises(FileNotFoundError):
        filled(9, counting(0, 3)).save(path)
    assert len(ReplayBuffer.load(path)) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX paths")
def test_a_long_name_at_home_on_a_file_system_that_cannot_sync_folders(path, monkeypatch):
    def unsupported(descriptor, *_):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("os.fsync", unsupported)
    monkeypatch.setenv("HOME", str(path.parent))
    name = "x" * os.pathconf(path.parent, "PC_NAME_MAX")
    filled(9, counting(0, 3)).save(f"~/{name}")
    assert os.listdir(path.parent) == [name]
    assert len(ReplayBuffer.load(f"~/{name}")) == 3


def test_a_file_cut_at_any_length(path):
    filled(3, counting(0, 4), alpha=1).save(path)
    with open(path, "r+b") as file:
        for size in reversed(range(path.stat().st_size)):
            file.truncate(size)
            with pytest.raises(ValueError, match="cut short"):
                ReplayBuffer.load(path)


def test_a_flipped_byte_is_reported_or_harmless(path):
    replay, _ = everything()
    replay.save(path)
    data, expected = path.read_bytes(), replay.__getstate__()
    reported = 0
    for offset in range(0, len(data), 19):
        damaged = bytearray(data)
        damaged[offset] ^= 1 << offset % 8
        path.write_bytes(damaged)
        try:
            values, arrays = ReplayBuffer.load(path).__getstate__()
        except ValueError as error:
            assert "corrupt" in str(error) or not 50 < offset < len(data) - 22
            reported += 1
        else:
            assert values["bounds"] == expected[0]["bounds"]
            assert_same(arrays, expected[1])
    assert reported > len(data) // 38


@pytest.mark.parametrize("kind", ["text", "pickle", "npz"])
def test_a_foreign_file(kind, path):
    arrays = io.BytesIO()
    np.savez(arrays, steps=np.zeros(3))
    files = {"text": b"hello", "pickle": pickle.dumps(filled(3)), "npz": arrays.getvalue()}
    path.write_bytes(files[kind])
    with pytest.raises(ValueError, match=r"buffer\.replay: it is not an envtools replay file"):
        ReplayBuffer.load(path)


def test_a_newer_file(path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("envtools-replay.json", json.dumps({"version": 3}))
    with pytest.raises(ValueError, match=r"format 3.*upgrade envtools"):
        ReplayBuffer.load(path)


@pytest.mark.parametrize("options", [{}, {"frame_stack": 4}], ids=str)
def test_saving_and_loading_do_not_double_memory(options, path):
    obs = np.random.default_rng(0).integers(0, 256, (801, 4, 84, 84), np.uint8)
    chunk = Chunk.from_episode(obs, np.zeros(800), np.zeros(800), terminated=True)
    replay = filled(800, chunk, **options)
    tracemalloc.start()
    try:
        replay.save(path)
        assert tracemalloc.get_traced_memory()[1] < 0.25 * obs.nbytes
        ReplayBuffer.load(path)
        assert tracemalloc.get_traced_memory()[1] < 1.4 * obs.nbytes
    finally:
        tracemalloc.stop()


def test_a_plain_file_of_format_1():
    """It holds the last 4 steps of `counting(0, 6, ends=[2, 4])`, added three at a time."""
    replay = ReplayBuffer.load(SAVED / "replay-format-1-plain.replay")
    assert (len(replay), replay.capacity, replay.n, replay.gamma) == (4, 4, 3, 0.5)
    batch = replay.sample(8)
    assert batch.index.tolist() == [4, 3, 2, 2, 5, 5, 4, 4]
    assert batch.obs.tolist() == (-batch.action).tolist() == batch.index.tolist()
    assert batch.reward.tolist() == [4, 5, 2, 2, 5, 5, 4, 4]
    assert batch.next_obs.tolist() == [5, 5, 3, 3, 6, 6, 5, 5]
    assert batch.discount.tolist() == [0, 0, 0, 0, 0.5, 0.5, 0, 0]
    assert replay.sample_episodes(1)[0].obs.tolist() == [[3], [4]]


def test_a_file_of_format_1_with_every_option():
    """It holds `everything()`, and the arrays beside it are the 20 steps that went in."""
    replay = ReplayBuffer.load(SAVED / "replay-format-1-full.replay")
    with np.load(SAVED / "replay-format-1-full.npz") as steps:
        batch = replay.sample(300, n=1, beta=1)
        assert set(batch.index) == set(range(6, 20))
        assert_same(batch.obs["image"], steps["obs"][batch.index])
        assert_same(batch.next_obs["image"], steps["next_obs"][batch.index])
        assert_same(batch.reward, steps["reward"][batch.index])
    assert_same(batch.extras["value"], 5 + batch.obs["parts"][1][:, 1])
    weight = {8: 1 / 4, 12: 1 / 6, 19: 1}
    np.testing.assert_allclose(batch.weight, [weight.get(i, 0.5) for i in batch.index], rtol=1e-6)
    chunk = replay.sample_sequences(50, 4)
    assert set(chunk.index) == {8, 12, 16}
    assert_same(chunk.state[:, 0], chunk.extras["value"][0])


def interrupted(call, lines):
    """Run `call`, with a Ctrl-C after that many lines of the buffer. Tell if it came in time."""

    def trace(frame, event, arg):
        nonlocal lines
        lines -= event == "line"
        if lines < 0:
            raise KeyboardInterrupt
        inner = frame.f_globals.get("__name__", "")
        storage = inner.startswith(("envtools.buffers", "envtools._table"))
        return trace if storage and inner[-7:] != "_replay" else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize("options", [{}, {"frame_stack": 4}], ids=str)
def test_ctrl_c_during_an_add_leaves_a_buffer_that_can_be_saved(options, by_step, path):
    obs = np.arange(99)[:, None, None] + np.arange(4)[:, None] + np.zeros(8, int)
    chunk = Chunk.from_episode(obs, np.arange(98), np.arange(98), terminated=True)

    def add(replay, t):
        if by_step:
            replay.add_step(obs[t], t, t, obs[t + 1], False, False)
        else:
            replay.add(chunk[t])

    for lines in itertools.count():
        replay = filled(3, n=3, **options)
        for t in range(2 + lines % 2):
            add(replay, t)
        if not interrupted(partial(add, replay, t + 1), lines // 2):
            break
        replay = reloaded(replay, path)
        add(replay, 50)
        batch = replay.sample(20)
        assert_same(batch.obs, obs[batch.action])
        assert_same(batch.next_obs, obs[batch.action + batch.num_steps])
    assert lines > 20


def test_an_add_step_can_be_done_again_after_ctrl_c():
    for lines in itertools.count():
        replay = filled(5, n=3)
        steps = np.array([*range(8), 20, 30, 40], np.int64)
        adds = [partial(replay.add_step, t, t, 0, t + 1, False, t >= 7) for t in steps]
        adds[0](), adds[1]()
        if not interrupted(adds[2], lines):
            break
        for add in adds[2:]:
            add()
            batch, chunk = replay.sample(30), replay.sample_sequences(30, 1)
            assert_same(batch.obs, batch.action)
            assert_same(batch.next_obs, batch.action + batch.num_steps)
            assert_same(chunk.reset, chunk.action % 10 == 0)
    assert lines > 10
