"""`ChunkWriter` and `Dataset` beside bare files, Minari, TorchRL and `ReplayBuffer`."""

import contextlib
import itertools
import logging
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

from benchmarks.harness import speed_row, take_turns, timed_row
from benchmarks.replay import ACTION, LANES, OBS, ROWS, filled, stream
from envtools import batching
from envtools.datasets import ChunkWriter, Dataset
from envtools.minari import to_dataset

STEPS = 1_000_000


def repeated(chunks, steps):
    return itertools.islice(itertools.cycle(chunks), steps // (ROWS * LANES) + 1)


def write(path, chunks, parts=1):
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(ChunkWriter(path)) for _ in range(parts)]
        for i, chunk in enumerate(chunks):
            writers[i // 8 % parts].add(chunk)
    return path


def write_bare(path, chunks):
    path.unlink(missing_ok=True)
    with open(path, "wb") as file:
        for chunk in chunks:
            for array in (chunk.obs, chunk.action, chunk.reward, chunk.terminated, chunk.truncated):
                file.write(array)
        file.flush()
        os.fsync(file.fileno())


def write_minari(folder, episodes):
    shutil.rmtree(folder, ignore_errors=True)
    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    spaces = gym.spaces.Box(-9, 9, (OBS,)), gym.spaces.Box(-9, 9, (ACTION,))
    with warnings.catch_warnings(action="ignore"):
        to_dataset(episodes, "random-v0", observation_space=spaces[0], action_space=spaces[1])


def writing_rows(folder, chunks):
    episodes = list(batching.episodes(chunks))
    calls = (
        lambda: write(folder / "written", repeated(chunks, STEPS)),
        lambda: write_bare(folder / "bare", repeated(chunks, STEPS)),
        lambda: write_minari(folder / "minari", episodes),
    )
    times = take_turns(calls, 5) / [STEPS, STEPS, sum(e.shape[0] for e in episodes)]
    ours, *peers = times.T
    for name, theirs in zip(("Bare writes", "Minari"), peers, strict=True):
        yield timed_row("Writing a step", name, *np.median([ours, theirs, theirs / ours], axis=1))


def torchrl_buffer(folder):
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(STEPS, scratch_dir=folder))
    done = (torch.arange(STEPS) % 100 == 99)[:, None]
    following = {"obs": torch.ones(STEPS, OBS), "reward": torch.ones(STEPS, 1), "done": done}
    data = {"obs": torch.ones(STEPS, OBS), "action": torch.ones(STEPS, ACTION), "next": following}
    buffer.extend(TensorDict(data, [STEPS]))
    return buffer


def sampling_rows(folder, chunks):
    data = Dataset(write(folder / "sampled", repeated(chunks, STEPS), parts=16), seed=0)
    data.sample(STEPS, gamma=0.99)  # so that every page is mapped, as in a long run
    for name, peer, target in (
        ("TorchRL", torchrl_buffer(folder / "torchrl"), 3),
        ("Our `ReplayBuffer`", filled(chunks), 0.5),
    ):
        calls = lambda: data.sample(256, gamma=0.99, n=3), lambda peer=peer: peer.sample(256)
        yield speed_row("`sample(256)`", name, *calls, target)


def run():
    torch.set_num_threads(1)
    chunks = stream(ROWS, LANES, 64)
    with tempfile.TemporaryDirectory() as folder:
        yield from writing_rows(Path(folder), chunks)
        yield from sampling_rows(Path(folder), chunks)
