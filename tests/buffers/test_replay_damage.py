"""Saved buffers whose checksums match but whose numbers are wrong, and paths that are no files."""

import io
import json
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest

from envtools import ReplayBuffer
from tests.buffers.replay_helpers import filled, stack_chunks


def saved_entries(path):
    chunks = stack_chunks([3, 5], length=4, count=5, recurrent=True)
    filled(14, *chunks, n=3, alpha=0.5, frame_stack=4, compress=True).save(path)
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def assert_refused(path, entries):
    with zipfile.ZipFile(path, "w") as file:
        for name, data in entries.items():
            file.writestr(name, data)
    with pytest.raises(ValueError, match=r"corrupt.*out of range"):
        ReplayBuffer.load(path)


@pytest.mark.parametrize("value", [-2, 10**9])
@pytest.mark.parametrize(
    ("entry", "column"),
    [*[("steps/0", i) for i in range(4)], ("obs/data/0", 0), ("frames/0/data/2", 0)],
)
def test_a_row_number_out_of_range(entry, column, value, tmp_path):
    entries = saved_entries(tmp_path / "replay")
    array = np.load(io.BytesIO(entries[f"{entry}.npy"]))
    array.view(np.int32).reshape(len(array), -1)[:, column] = value
    np.save(file := io.BytesIO(), array)
    assert_refused(tmp_path / "replay", entries | {f"{entry}.npy": file.getvalue()})


@pytest.mark.parametrize(
    "change",
    [
        {"bounds": [-1, 13]},
        {"bounds": [0, 20]},
        {"bounds": [21, 20]},
        {"tails": {"0x1": [[20, -1, 20]]}},
        {"obs/used": -1},
        {"highest_priority": float("nan")},
    ],
    ids=str,
)
def test_a_header_out_of_range(change, tmp_path):
    entries = saved_entries(tmp_path / "replay")
    header = json.loads(entries["envtools-replay.json"]) | change
    assert_refused(tmp_path / "replay", entries | {"envtools-replay.json": json.dumps(header)})


def test_a_pickle_is_checked_too_and_names_no_private_module():
    replay = filled(9, *stack_chunks([3], length=4, count=1))
    assert b"envtools." not in pickle.dumps(replay)
    header, arrays = replay.__getstate__()
    arrays["steps/0"][0, :4] = 255
    with pytest.raises(ValueError, match="links between steps"):
        object.__new__(ReplayBuffer).__setstate__((header, arrays))


@pytest.mark.parametrize("fault", ["links", "padding", "counts of rows", "dropped steps"])
def test_numbers_that_are_in_range_but_would_give_wrong_samples(fault):
    chunks = stack_chunks([3, 5], length=4, count=5)
    header, arrays = filled(14, *chunks, alpha=0.5).__getstate__()
    oldest, end = header["bounds"]
    if fault == "links":
        arrays["steps/0"][(end - 1) % 14, 0] = 1  # the newest step has a next one
    elif fault == "padding":
        arrays["steps/0"][0, 25] = 1
    elif fault == "counts of rows":
        arrays["obs/free"] = np.zeros(2, np.int32)
    else:
        header["bounds"] = [oldest + 1, end]
    with pytest.raises(ValueError, match=fault):
        object.__new__(ReplayBuffer).__setstate__((header, arrays))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_a_pipe_is_neither_replaced_nor_waited_on(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    for call in (filled(3).save, ReplayBuffer.load):
        with pytest.raises(ValueError, match="must be a regular file"):
            call(pipe)
    assert pipe.is_fifo() and os.listdir(tmp_path) == ["pipe"]


def test_a_sample_that_cannot_fit_in_memory_is_refused():
    replay = filled(9, *stack_chunks([3], length=4, count=1))
    for call in (replay.sample, replay.sample_episodes, lambda n: replay.sample_sequences(2, n)):
        with pytest.raises(MemoryError, match="draw several smaller samples"):
            call(10**11)
