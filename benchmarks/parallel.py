"""How A3C scales with workers, and what the Ray backend and compression cost."""

import statistics
import time

import gymnasium as gym
import numpy as np
import torch

from benchmarks.harness import duration, speed_row, timed_row, verdict
from envtools import Collector, make_atari, make_vec
from envtools._processes import protocol
from envtools._processes.serialization import serialize
from envtools.parallel import ActorPool
from envtools.parallel._actor import Actor, ActorSpec
from examples import a3c

LANES, LENGTH = 4, 20


def a3c_step_time(env_id, workers, steps):
    """Seconds a step, from the first worker's first claim to the last one's end."""
    results = a3c.train(a3c.Agent(env_id), env_id, workers, steps, seed=0, progress=False)
    taken, began, ended = zip(*results, strict=True)
    return (max(ended) - min(began)) / sum(taken)


def a3c_row(env_id, steps):
    rounds = [
        (a3c_step_time(env_id, 2, 2 * steps), a3c_step_time(env_id, 1, steps)) for _ in range(3)
    ]
    two, one = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(one / two for two, one in rounds)
    work = "A3C on Pong, 2 workers"
    goal = verdict("1.7x", ratio >= 1.7)
    return work, "1 worker", duration(two), duration(one), f"{ratio:.2f}x", goal


def read(pool, chunks):
    for _ in range(chunks):
        next(pool)


def pong_pool(backend):
    def make_env():
        return make_atari("ALE/Pong-v5", LANES, num_threads=1)

    return ActorPool(make_env, None, actors=2, length=LENGTH, backend=backend, seed=0)


def ray_row():
    """While one pool is timed, the other fills its queue: both do the same hidden work."""
    chunks = 60
    with pong_pool("ray") as on_ray, pong_pool("process") as in_processes:
        return speed_row(
            "`ActorPool` on Ray",
            "Processes",
            lambda: read(on_ray, chunks),
            lambda: read(in_processes, chunks),
            0.7,
            per=chunks * LANES * LENGTH,
            rounds=5,
        )


class Playback(gym.Env):
    """Real observations that cost nothing to make."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, recordings):
        self.recording = next(recordings)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.recording[0], {}

    def step(self, action):
        self.t += 1
        return self.recording[self.t], 0.0, self.t == len(self.recording) - 1, False, {}


def playback():
    with Collector(make_atari("ms_pacman", LANES), length=400, seed=0) as collector:
        recordings = iter(collector.collect().obs.swapaxes(0, 1))
    return make_vec(lambda: Playback(recordings), LANES)


def intake_time(compress):
    """The CPU time that the learner's process spends on a step."""
    with ActorPool(playback, None, actors=1, length=LENGTH, compress=compress) as pool:
        read(pool, 5)
        steps = pool.steps
        start = time.process_time()
        read(pool, 250)
        return (time.process_time() - start) / (pool.steps - steps)


def size_row():
    """The mean size of a step in an actor's replies, which no public call shows."""
    sizes = []
    for compress in (True, False):
        spec = ActorSpec(playback, None, {"length": LENGTH, "initial_state": None}, compress)
        actor = Actor()
        actor.build(serialize("spec", spec, local=False), rank=0, seed=0)
        request = protocol.encode_request("collect", 0, None)
        replies = [len(protocol.answer(actor, request)) for _ in range(20)]
        sizes.append(np.mean(replies) / (LANES * LENGTH))
        actor.close()
    ours, plain = sizes
    cells = f"{ours:,.0f} B", f"{plain:,.0f} B", f"1/{plain / ours:.0f}"
    return "`compress`, bytes sent", "Uncompressed", *cells, verdict("1 kB", ours < 1000)


def run():
    torch.set_num_threads(1)
    yield a3c_row("ALE/Pong-v5", 4_000)
    yield ray_row()
    yield size_row()
    ours, plain = intake_time(True), intake_time(False)
    yield timed_row("`compress`, learner's time", "Uncompressed", ours, plain, plain / ours)
