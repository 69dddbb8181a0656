"""`ReplayBuffer` beside SB3, cpprb and TorchRL: a million steps, 17 floats observed, 6 acted."""

import itertools
import logging

import cpprb
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.buffers import NStepReplayBuffer
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

from benchmarks.harness import in_new_process, named, resident_bytes, speed_row, verdict
from benchmarks.nstep import ACTION, OBS, stream
from envtools import ReplayBuffer

CAPACITY, ROWS, LANES = 1_000_000, 128, 8
SB3 = named("stable-baselines3", "`NStepReplayBuffer`")


def filled(chunks, capacity=CAPACITY, **options):
    replay = ReplayBuffer(capacity, gamma=0.99, n=3, seed=0, **options)
    for chunk in itertools.islice(itertools.cycle(chunks), capacity // (ROWS * LANES) + 1):
        replay.add(chunk)
    return replay


def sb3_buffer(lanes):
    spaces = gym.spaces.Box(-9, 9, (OBS,)), gym.spaces.Box(-9, 9, (ACTION,))
    buffer = NStepReplayBuffer(CAPACITY, *spaces, "cpu", lanes, n_steps=3, gamma=0.99)
    for array in (buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards):
        array[:] = 0.5
    buffer.dones[:] = np.random.default_rng(0).random(buffer.dones.shape) < 0.01
    buffer.timeouts[:], buffer.full = 0, True
    return buffer


def sb3_add(buffer, chunk):
    infos = [{} for _ in range(chunk.shape[1])]
    columns = chunk.obs, chunk.next_obs, chunk.action, chunk.reward, chunk.terminated
    rows = list(zip(*columns, strict=True))
    return lambda: [buffer.add(*row, infos) for row in rows]


def steps_of(chunk):
    arrays = (chunk.obs, chunk.action, chunk.reward, chunk.next_obs, chunk.terminated)
    return list(zip(*(array[:, 0] for array in (*arrays, chunk.truncated)), strict=True))


def prioritized(chunks):
    replay, priorities = filled(chunks, alpha=0.6), np.random.default_rng(0).random(256)
    shapes = {"obs": OBS, "act": ACTION, "rew": 1, "done": 1, "next_obs": OBS}
    peer = cpprb.PrioritizedReplayBuffer(CAPACITY, {k: {"shape": n} for k, n in shapes.items()})
    peer.add(**{name: np.ones((CAPACITY, n), np.float32) for name, n in shapes.items()})
    return (
        lambda: replay.update_priorities(replay.sample(256).index, priorities),
        lambda: peer.update_priorities(peer.sample(256)["indexes"], priorities),
    )


def torchrl_sequences():
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    sampler = SliceSampler(slice_len=64, traj_key="episode", cache_values=True, strict_length=False)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(CAPACITY), sampler=sampler)
    done = (torch.arange(CAPACITY) % 100 == 99)[:, None]
    following = {"obs": torch.ones(CAPACITY, OBS), "reward": torch.ones(CAPACITY, 1), "done": done}
    data = {"obs": torch.ones(CAPACITY, OBS), "action": torch.ones(CAPACITY, ACTION)}
    data |= {"episode": torch.arange(CAPACITY) // 100, "next": following}
    buffer.extend(TensorDict(data, [CAPACITY]))
    return lambda: buffer.sample(32 * 64)


def memory(capacity):
    chunks = stream(ROWS, LANES, 64)
    filled(chunks, 5000)  # so that loading the kernels is not counted
    before, replay = resident_bytes(), filled(chunks, capacity)
    assert len(replay) == capacity
    return resident_bytes() - before


def run():
    torch.set_num_threads(1)
    chunks = stream(ROWS, LANES, 64)
    replay, peer, source = filled(chunks), sb3_buffer(LANES), itertools.cycle(chunks)

    def sample():
        return replay.sample(256)

    def add():
        replay.add(next(source))

    yield speed_row("Replay `sample(256)`, n=3", SB3, sample, lambda: peer.sample(256), 4)
    name = named("cpprb", "`PrioritizedReplayBuffer`")
    yield speed_row("Prioritized `sample(256)` and update", name, *prioritized(chunks), 2)
    work, name = "`sample_sequences(32, 64)`", named("torchrl", "cached `SliceSampler`")
    yield speed_row(work, name, lambda: replay.sample_sequences(32, 64), torchrl_sequences(), 8)
    work = "Replay `add`, a step of a [128, 8] chunk"
    yield speed_row(work, f"{SB3}, 8 envs", add, sb3_add(peer, chunks[0]), 3, per=ROWS * LANES)

    steps = steps_of(chunks[0])
    ours, theirs = (
        lambda: [replay.add_step(*s) for s in steps],
        sb3_add(sb3_buffer(1), chunks[0][:, 0]),
    )
    yield speed_row("Replay `add_step`", f"{SB3}, 1 env", ours, theirs, 0.5, per=ROWS)

    large, more = filled(chunks, 10 * CAPACITY), itertools.cycle(chunks)
    work, name = "Replay at 10M capacity", "itself at 1M"
    yield speed_row(f"{work}, `sample(256)`", name, lambda: large.sample(256), sample, 0.5)
    yield speed_row(f"{work}, `add`", name, lambda: large.add(next(more)), add, 0.5)
    big, small = (in_new_process(memory, capacity) for capacity in (10 * CAPACITY, CAPACITY))
    sizes = f"{big / 1e6:,.0f} MB", f"{small / 1e6:,.0f} MB"
    yield f"{work}, memory", name, *sizes, f"{big / small:.1f}x", verdict("10x", big < 10.5 * small)
