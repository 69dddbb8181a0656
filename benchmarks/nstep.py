"""`NStepBuffer` beside a plain copy of its output, and beside cpprb."""

import itertools

import cpprb
import numpy as np

from benchmarks.harness import named, speed_row
from envtools import Chunk, NStepBuffer

ROWS, LANES, OBS, ACTION = 128, 64, 17, 6


def stream(rows, lanes, chunks, obs_size=OBS):
    """Consecutive chunks of random data, in which 1 step in 100 ends an episode."""
    rng = np.random.default_rng(0)
    shape = (rows * chunks, lanes)
    obs = rng.standard_normal((shape[0] + 1, lanes, obs_size), np.float32)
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


def cpprb_buffer():
    fields = {"obs": {"shape": OBS}, "act": {"shape": ACTION}, "rew": {}, "done": {}}
    nstep = {"size": 3, "gamma": 0.99, "rew": "rew", "next": "next_obs"}
    return cpprb.ReplayBuffer(ROWS * LANES, {**fields, "next_obs": {"shape": OBS}}, Nstep=nstep)


def cpprb_add_step(steps):
    buffer = cpprb_buffer()

    def add():
        for obs, action, reward, next_obs, terminated, _ in steps:
            buffer.add(obs=obs, act=action, rew=reward, done=terminated, next_obs=next_obs)
            if terminated:
                buffer.on_episode_end()

    return add


def cpprb_add(chunk):
    """cpprb's `Nstep` takes one lane at a time, and must be told of each episode's end."""
    buffer = cpprb_buffer()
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
    chunks = stream(ROWS, LANES, 8)
    buffer, source = NStepBuffer(3, 0.99), itertools.cycle(chunks)

    def add():
        return buffer.add(next(source))

    add()
    output = [array for array in add().as_dict().values() if isinstance(array, np.ndarray)]
    work = "`NStepBuffer.add`, [128, 64], n=3"
    yield speed_row(work, "copying its output", add, lambda: [x.copy() for x in output], 0.2)
    yield speed_row(work, named("cpprb", "`Nstep`"), add, cpprb_add(chunks[0]))

    steps = steps_of(chunks[0])
    single = NStepBuffer(3, 0.99)
    calls = (lambda: [single.add_step(*step) for step in steps]), cpprb_add_step(steps)
    yield speed_row("`NStepBuffer.add_step`, n=3", named("cpprb", "`Nstep`"), *calls, per=ROWS)
