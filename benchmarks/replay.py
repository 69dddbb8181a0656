"""`ReplayBuffer` beside five peers: a million steps, with 17 floats observed and 6 acted."""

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

from benchmarks.harness import speed_row
from envtools import Chunk, NStepBuffer, ReplayBuffer

CAPACITY, ROWS, LANES = 1_000_000, 128, 8
OBS, ACTION = 17, 6


def stream(rows, lanes, chunks):
    """Consecutive chunks of random data, in which 1 step in 100 ends an episode."""
    rng = np.random.default_rng(0)
    shape = (rows * chunks, lanes)
    obs = rng.standard_normal((shape[0] + 1, lanes, OBS), np.float32)
    done = rng.random(shape) < 0.01
    whole = Chunk.from_arrays(
        obs=obs[:-1],
        action=rng.standard_normal((*shape, ACTION), np.float32),
        reward=rng.standard_normal(shape),
        next_obs=np.where(done[..., None], -obs[1:], obs[1:]),
        terminated=done,
        truncated=np.zeros(shape, bool),
    )
    return [whole[start : start + rows] for start in range(0, shape[0], rows)]


def steps_of(chunk):
    """The arguments of `add_step` for each step of a chunk's first lane."""
    arrays = (chunk.obs, chunk.action, chunk.reward, chunk.next_obs, chunk.terminated)
    return list(zip(*(array[:, 0] for array in (*arrays, chunk.truncated)), strict=True))


def filled(chunks, **options):
    replay = ReplayBuffer(CAPACITY, gamma=0.99, n=3, seed=0, **options)
    for chunk in itertools.islice(itertools.cycle(chunks), CAPACITY // (ROWS * LANES) + 1):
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


def rlox_sample(size):
    buffer = rlox.ReplayBuffer(CAPACITY, OBS, ACTION)
    floats = [np.ones(CAPACITY * size, np.float32) for size in (OBS, OBS, ACTION, 1)]
    flags = np.zeros(CAPACITY, np.uint8)
    buffer.push_batch(*floats, flags, flags)
    seeds = itertools.count()  # with one seed, it would read the same cached rows every time
    return lambda: buffer.sample(size, next(seeds))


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


def cpprb_nstep(chunk):
    """cpprb's `Nstep` takes one lane at a time, and must be told of each episode's end."""
    fields = {"obs": {"shape": OBS}, "act": {"shape": ACTION}, "rew": {}, "done": {}}
    nstep = {"size": 3, "gamma": 0.99, "rew": "rew", "next": "next_obs"}
    buffer = cpprb.ReplayBuffer(ROWS * LANES, {**fields, "next_obs": {"shape": OBS}}, Nstep=nstep)
    columns = chunk.obs, chunk.action, chunk.reward, chunk.terminated, chunk.next_obs
    episodes = []
    for lane in range(LANES):
        cuts = chunk.reset[1:, lane].nonzero()[0] + 1
        parts = [np.split(np.ascontiguousarray(x[:, lane]), cuts) for x in columns]
        names = ("obs", "act", "rew", "done", "next_obs")
        episodes += [dict(zip(names, part, strict=True)) for part in zip(*parts, strict=True)]

    def add():
        for episode in episodes:
            buffer.add(**episode)
            buffer.on_episode_end()

    return add


def run():
    torch.set_num_threads(1)
    chunks = stream(ROWS, LANES, 64)
    replay, peer, source = filled(chunks), sb3_buffer(LANES), itertools.cycle(chunks)

    def add():
        replay.add(next(source))

    yield speed_row("`sample(256)`", "SB3", lambda: replay.sample(256), lambda: peer.sample(256), 4)
    yield speed_row("`sample(32)`", "rlox", lambda: replay.sample(32), rlox_sample(32), 0.7)
    yield speed_row("Prioritized `sample(256)` and update", "cpprb", *prioritized(chunks), 2)
    calls = lambda: replay.sample_sequences(32, 64), torchrl_sequences()
    yield speed_row("`sample_sequences(32, 64)`", "TorchRL", *calls, 8)
    yield speed_row("`add`", "SB3", add, sb3_add(peer, chunks[0]), 3)
    yield speed_row("`add`", "Flashbax", add, flashbax_add(chunks), 1.5)

    steps = steps_of(chunks[0])
    theirs = sb3_add(sb3_buffer(1), chunks[0][:, 0])
    calls = lambda: [replay.add_step(*step) for step in steps], theirs
    yield speed_row("`add_step`", "SB3", *calls, 1, per=ROWS)

    nstep = NStepBuffer(3, 0.99)
    calls = lambda: nstep.add(next(source)), cpprb_nstep(chunks[0])
    yield speed_row("`NStepBuffer.add`", "cpprb", *calls)
