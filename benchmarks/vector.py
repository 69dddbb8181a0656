"""`make_vec` and `make_atari` beside Gymnasium, SB3, PufferLib, bare ALE and EnvPool."""

import itertools
import os
import signal
import time

import ale_py
import envpool
import gymnasium as gym
import numpy as np
import pufferlib.emulation
import pufferlib.vector
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

from benchmarks.harness import speed_row
from envtools import Collector, make_atari, make_vec

ROWS, SAME_STEP = 128, {"autoreset_mode": "SameStep"}


def cartpole():
    return gym.make("CartPole-v1")


class Busy(gym.Wrapper):
    """CartPole that computes for 300 us of processor time on every step."""

    def __init__(self):
        super().__init__(cartpole())

    def step(self, action):
        until = time.thread_time() + 300e-6
        while time.thread_time() < until:
            pass
        return self.env.step(action)


def actions(lanes, choices=2):
    return list(np.random.default_rng(0).integers(choices, size=(ROWS, lanes)))


def stepping(envs, lanes=16, choices=2):
    """Every side of a race takes the same `ROWS` rows of actions, drawn beforehand."""
    rows = actions(lanes, choices)
    envs.reset()

    def steps():
        for action in rows:
            envs.step(action)

    return steps


def collecting(envs, choices=2):
    rows = itertools.cycle(actions(envs.num_envs, choices))
    collector = Collector(envs, lambda obs: next(rows), length=ROWS, seed=0)
    return collector.collect


def bare_loop():
    envs, rows = [cartpole() for _ in range(16)], actions(16)
    for env in envs:
        env.reset()

    def steps():
        for row in rows:
            for env, action in zip(envs, row, strict=True):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()

    return steps


def puffer_cartpole(buf=None, seed=0):
    return pufferlib.emulation.GymnasiumPufferEnv(env_creator=cartpole, buf=buf, seed=seed)


def beside_pufferlib():
    """Race one worker of each. PufferLib's spins on for 0.5 s, so it is stopped in our turns."""
    peer = pufferlib.vector.make(
        puffer_cartpole, backend="Multiprocessing", num_envs=16, num_workers=1, batch_size=16
    )
    (worker,) = peer.processes
    peer_steps = stepping(peer)

    def steps():
        os.kill(worker.pid, signal.SIGCONT)
        peer_steps()
        os.kill(worker.pid, signal.SIGSTOP)

    try:
        with make_vec(cartpole, 16, workers=1) as envs:
            os.kill(worker.pid, signal.SIGSTOP)
            return row("1 worker", "PufferLib", stepping(envs), steps, 0.9)
    finally:
        os.kill(worker.pid, signal.SIGCONT)
        peer.close()


def row(work, name, ours, peer, target=None, rounds=21):
    return speed_row(work, name, ours, peer, target, per=ROWS, rounds=rounds)


def run():
    ours, peer = stepping(make_vec(cartpole, 16)), SyncVectorEnv([cartpole] * 16, **SAME_STEP)
    yield row("`make_vec`", "`SyncVectorEnv`", ours, stepping(peer), 1.1)
    ours = collecting(make_vec(cartpole, 16))
    yield row("`Collector`", "A bare loop", ours, bare_loop(), 0.85, rounds=41)

    with make_vec(cartpole, 16, workers=2) as envs:
        ours = stepping(envs)
        peer = AsyncVectorEnv([cartpole] * 16, **SAME_STEP)
        yield row("2 workers", "`AsyncVectorEnv`", ours, stepping(peer), 10)
        peer.close()
        peer = SubprocVecEnv([cartpole] * 16, "fork")
        yield row("2 workers", "`SubprocVecEnv`", ours, stepping(peer))
        peer.close()
    # PufferLib's parent and worker both spin, so each needs a core.
    if len(os.sched_getaffinity(0)) >= 2:
        yield beside_pufferlib()
    with make_vec(Busy, 16, workers=2) as envs:
        peer = stepping(SyncVectorEnv([Busy] * 16, **SAME_STEP))
        yield row("2 workers, slow envs", "`SyncVectorEnv`", stepping(envs), peer, 1.6, rounds=7)

    gym.register_envs(ale_py)
    ours = collecting(make_atari("pong", 8), 6)
    for name, make, target in (
        ("Bare ale-py", lambda: AtariVectorEnv("pong", 8), 0.95),
        ("SB3's wrappers", lambda: VecFrameStack(make_atari_env("PongNoFrameskip-v4", 8), 4), 2),
        ("EnvPool", lambda: envpool.make_gymnasium("Pong-v5", num_envs=8), None),
    ):
        yield row("`Collector`, 8 Pongs", name, ours, stepping(make(), 8, 6), target, rounds=11)
