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

from benchmarks.harness import (
    in_new_process,
    named,
    resident_bytes,
    speed_row,
    take_turns,
    timed_row,
    verdict,
)
from benchmarks.nstep import ACTION, OBS, stream
from benchmarks.replay import LANES, ROWS, filled
from benchmarks.replay_atari import play
from envtools import ReplayBuffer, batching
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
    ours = np.median(times[:, 0])
    for column, peer in ((1, "bare file writes"), (2, named("minari", "HDF5"))):
        rates = (
            f"{1e-6 / seconds:.3g}M steps/s" for seconds in (ours, np.median(times[:, column]))
        )
        ratio = np.median(times[:, column] / times[:, 0])
        yield "Writing", peer, *rates, f"{ratio:.2f}x", verdict("1M steps/s", ours < 1e-6)


def torchrl_buffer(folder):
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(STEPS, scratch_dir=folder))
    done = (torch.arange(STEPS) % 100 == 99)[:, None]
    following = {"obs": torch.ones(STEPS, OBS), "reward": torch.ones(STEPS, 1), "done": done}
    data = {"obs": torch.ones(STEPS, OBS), "action": torch.ones(STEPS, ACTION), "next": following}
    buffer.extend(TensorDict(data, [STEPS]))
    return buffer


def sampling_rows(folder, chunks, replay):
    peer = torchrl_buffer(folder / "torchrl")
    peers = [
        (named("torchrl", "`LazyMemmapStorage`"), lambda: peer.sample(256), 3),
        ("`ReplayBuffer`", lambda: replay.sample(256), 0.5),
    ]
    for parts, label in ((1, "1 part"), (16, "16 parts")):
        data = Dataset(write(folder / label, repeated(chunks, STEPS), parts), seed=0)

        def sample(data=data):
            return data.sample(256, gamma=0.99, n=3)

        data.sample(STEPS, gamma=0.99)  # so that every page is mapped, as in a long run
        for name, theirs, target in peers:
            yield speed_row(f"`sample(256, n=3)`, {label}", name, sample, theirs, target)


def memory(path, steps):
    """Write a large dataset and sample it. Return the most that the process grew by in each."""
    chunks = stream(ROWS, LANES, 64)
    Dataset(write(path, chunks)).sample(1, gamma=0.99)  # so that the kernels are not counted
    before = resident_bytes()
    sizes = []

    def watched(items):
        for i, item in enumerate(items):
            if i % 100 == 0:
                sizes.append(resident_bytes() - before)
            yield item

    write(path, watched(repeated(chunks, steps)))
    writing = max(sizes)
    sizes.clear()
    data = Dataset(path)
    for _ in watched(range(steps // 256)):
        data.sample(256, gamma=0.99, n=3)
    return writing, max(sizes)


def warm(*paths):
    """Read files, which the system may have dropped from its cache since they were written."""
    for path in paths:
        for file in path.rglob("*.bin") if path.is_dir() else [path]:
            with open(file, "rb") as source:
                while source.read(2**24):
                    pass


def opening_row(work, peer_name, ours, peer, target):
    times = take_turns((ours, peer), 9)
    ratio = np.median(times[:, 1] / times[:, 0])
    return timed_row(work, peer_name, *np.median(times, axis=0), ratio, target)


def run():
    torch.set_num_threads(1)
    chunks = stream(ROWS, LANES, 64)
    replay = filled(chunks)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from writing_rows(folder, chunks)
        yield from sampling_rows(folder, chunks, replay)

        def opening(path):
            return lambda: Dataset(folder / path).sample(256, gamma=0.99, n=3)

        def loading():
            return ReplayBuffer.load(folder / "replay").sample(256)

        replay.save(folder / "replay")
        sizes = in_new_process(memory, folder / "large", 20 * STEPS)
        work = "Opening, and a first batch"
        warm(folder / "1 part", folder / "replay")
        yield opening_row(work, "`ReplayBuffer.load`", opening("1 part"), loading, 10)
        warm(folder / "large", folder / "1 part")
        yield opening_row(
            f"{work}, 20M steps", "itself at 1M", opening("large"), opening("1 part"), 0.5
        )
        for doing, size in zip(("writing", "sampling"), sizes, strict=True):
            goal = verdict("100 MB", size < 100e6)
            yield f"Memory, {doing} 20M steps", "", f"{size / 1e6:.1f} MB", "", "", goal
        for game in ("pong", "breakout", "ms_pacman"):
            with ChunkWriter(folder / game, frame_stack=4, compress=True) as writer:
                for chunk in play(game, 20_000):
                    writer.add(chunk)
            size = sum(file.stat().st_size for file in (folder / game).rglob("*")) / 20_000
            cells = (
                f"{size:.0f} B",
                "56,448 B",
                f"1/{56_448 / size:.0f}",
                verdict("700 B", size < 700),
            )
            yield f"Disk a step, {game}, `compress`", "two stacks, as SB3 stores", *cells
