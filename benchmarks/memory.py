"""Memory over a long recording, and in one chunk of images."""

import tracemalloc

import gymnasium as gym
from ale_py.vector_env import AtariVectorEnv

from benchmarks.harness import resident_bytes, verdict
from envtools import Collector, NStepBuffer


def growth():
    buffer, marks = NStepBuffer(3, 0.99), []
    envs = gym.make_vec("CartPole-v1", 64)
    with Collector(envs, length=128, seed=0, total_steps=10_000_000) as collector:
        for chunk in collector:
            buffer.add(chunk)
            if collector.steps >= 1_000_000:
                marks.append(resident_bytes())
    return (max(marks) - marks[0]) / 2**20


def image_chunk(rows):
    with Collector(AtariVectorEnv("pong", 4), length=rows, seed=0) as collector:
        tracemalloc.start()
        chunk = collector.collect() and collector.collect()
        obs_bytes, before = chunk.obs.nbytes, tracemalloc.get_traced_memory()[0]
        del chunk
        freed = before - tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    return freed / obs_bytes


def run():
    grown = growth()
    work = "Memory from 1 to 10 million steps through `Collector` and `NStepBuffer`"
    yield work, "", f"{grown:+.1f} MiB", "", "", verdict("flat", grown < 5)
    for rows in (5, 128):
        held, ideal = image_chunk(rows), (rows + 1) / rows
        work = f"Memory of a [{rows}, 4] Pong chunk"
        goal = verdict(f"about {ideal:.3f}x", held < ideal * 1.01)
        yield work, "its `obs`", "", "", f"{held:.3f}x", goal
