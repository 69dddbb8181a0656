"""`ReplayBuffer` beside five peers: a million steps, with 17 floats observed and 6 acted."""

import functools
import itertools
import logging

import cpprb
import flashbax
import gymnasium as gym
import jax
import numpy as np
import rlox
import torch
from stable_baselines3.common.buffers import NStepReplayBuffer
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

from benchmarks.harness import in_new_process, named, resident_bytes, speed_row, verdict
from benchmarks.nstep import ACTION, OBS, steps_of, stream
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


def flashbax_add(chunks):
    """Flashbax gets NumPy arrays that are already lanes first, and updates its state in place."""
    buffer = flashbax.make_trajectory_buffer(
        add_batch_size=LANES,
        sample_batch_size=256,
        sample_sequence_length=4,
        period=1,
        min_length_time_axis=4,
        max_length_time_axis=CAPACITY // LANES,
    )
    names = ("obs", "action", "reward", "terminated", "truncated")
    batches = [{name: getattr(c, name).swapaxes(0, 1).copy() for name in names} for c in chunks]
    state = buffer.init({name: array[0, 0] for name, array in batches[0].items()})
    compiled = jax.jit(buffer.add, donate_argnums=0)
    source = itertools.cycle(batches)

    def add():
        nonlocal state
        state = jax.block_until_ready(compiled(state, next(source)))

    return add


def rlox_sample():
    buffer = rlox.ReplayBuffer(CAPACITY, OBS, ACTION)
    floats = [np.ones(CAPACITY * size, np.float32) for size in (OBS, OBS, ACTION, 1)]
    flags = np.zeros(CAPACITY, np.uint8)
    buffer.push_batch(*floats, flags, flags)
    seeds = itertools.count()  # with one seed, it would read the same cached rows every time
    return lambda size: buffer.sample(size, next(seeds))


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
    theirs = rlox_sample()
    for size, target in ((32, 0.7), (256, 1.2)):
        calls = functools.partial(replay.sample, size), functools.partial(theirs, size)
        work = f"Replay `sample({size})`, n=3"
        yield speed_row(work, named("rlox", "`ReplayBuffer`, n=1"), *calls, target)
    name = named("cpprb", "`PrioritizedReplayBuffer`")
    yield speed_row("Prioritized `sample(256)` and update", name, *prioritized(chunks), 2)
    work, name = "`sample_sequences(32, 64)`", named("torchrl", "cached `SliceSampler`")
    yield speed_row(work, name, lambda: replay.sample_sequences(32, 64), torchrl_sequences(), 8)
    work = "Replay `add`, a step of a [128, 8] chunk"
    yield speed_row(work, f"{SB3}, 8 envs", add, sb3_add(peer, chunks[0]), 3, per=ROWS * LANES)
    name = named("flashbax", "trajectory buffer, under `jit`")
    yield speed_row(work, name, add, flashbax_add(chunks), 1.5, per=ROWS * LANES)

    steps = steps_of(chunks[0])
    ours, theirs = (
        lambda: [replay.add_step(*s) for s in steps],
        sb3_add(sb3_buffer(1), chunks[0][:, 0]),
    )
    yield speed_row("Replay `add_step`", f"{SB3}, 1 env", ours, theirs, 1, per=ROWS)

    large, more = filled(chunks, 10 * CAPACITY), itertools.cycle(chunks)
    work, name = "Replay at 10M capacity", "itself at 1M"
    yield speed_row(f"{work}, `sample(256)`", name, lambda: large.sample(256), sample, 0.5)
    yield speed_row(f"{work}, `add`", name, lambda: large.add(next(more)), add, 0.5)
    big, small = (in_new_process(memory, capacity) for capacity in (10 * CAPACITY, CAPACITY))
    sizes = f"{big / 1e6:,.0f} MB", f"{small / 1e6:,.0f} MB"
    yield f"{work}, memory", name, *sizes, f"{big / small:.1f}x", verdict("10x", big < 10.5 * small)
