"""How A3C scales with workers, and what the Ray backend costs."""

import statistics
import time
from importlib.metadata import version

import gymnasium as gym
import numpy as np
import torch

from benchmarks.harness import duration, speed_row, verdict
from envtools import make_atari
from envtools.parallel import ActorPool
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
    work = f"`examples/a3c.py` on {env_id} with 2 workers, a step"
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
            f"`ActorPool` on Ray {version('ray')}: 2 actors of {LANES} Pong games, a step",
            "the process backend",
            lambda: read(on_ray, chunks),
            lambda: read(in_processes, chunks),
            0.7,
            per=chunks * LANES * LENGTH,
            rounds=5,
        )


class Frames(gym.Env):
    """Atari-sized observations that cost nothing to make."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(2)
    obs = np.zeros((4, 84, 84), np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, False, False, {}


def intake_row(backend):
    """The CPU time that the learner's process spends on taking chunks in."""
    with ActorPool(Frames, None, actors=1, length=LANES * LENGTH, backend=backend) as pool:
        read(pool, 20)
        steps, start = pool.steps, time.process_time()
        read(pool, 300)
        each = (time.process_time() - start) / (pool.steps - steps)
    rate = f"{1 / each:,.0f} steps/s, {Frames.obs.nbytes / each / 1e9:.2f} GB/s"
    return (
        f"The learner's CPU time to take in an Atari step, {backend}",
        "",
        duration(each),
        "",
        rate,
        "",
    )


def run():
    torch.set_num_threads(1)
    yield a3c_row("CartPole-v1", 40_000)
    yield a3c_row("ALE/Pong-v5", 4_000)
    yield ray_row()
    yield intake_row("process")
    yield intake_row("ray")
