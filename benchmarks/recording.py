"""What recording costs: a wrapped env beside the same env unwrapped."""

import gymnasium as gym
import numpy as np

from benchmarks.harness import speed_row
from envtools import RecordChunks, VectorRecordChunks

LENGTH = 128


def discard(chunk):
    pass


def vector_steps(envs):
    actions = list(np.random.default_rng(0).integers(2, size=(LENGTH, envs.num_envs)))
    envs.reset(seed=0)

    def steps():
        for action in actions:
            envs.step(action)

    return steps


def single_steps(env):
    actions = np.random.default_rng(0).integers(2, size=LENGTH).tolist()
    env.reset(seed=0)

    def steps():
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return steps


def run():
    ours = single_steps(RecordChunks(gym.make("CartPole-v1"), LENGTH, on_chunk=discard))
    yield row("One CartPole", ours, single_steps(gym.make("CartPole-v1")), 0.75)
    for work, make, target in (
        ("`SyncVectorEnv`, 16 CartPoles", lambda: gym.make_vec("CartPole-v1", 16, "sync"), 0.93),
        ("1,024 native CartPoles", lambda: gym.make_vec("CartPole-v1", 1024), 0.8),
    ):
        ours = vector_steps(VectorRecordChunks(make(), LENGTH, on_chunk=discard))
        yield row(work, ours, vector_steps(make()), target)


def row(work, ours, peer, target):
    return speed_row(work, "", ours, peer, target, per=LENGTH, rounds=41)
