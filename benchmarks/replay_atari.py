"""Sampling speed on real Atari frames, 4x84x84, from random play."""

import gymnasium as gym
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3.common.buffers import NStepReplayBuffer

from benchmarks.harness import named, speed_row
from envtools import Collector, ReplayBuffer

LANES, ROWS = 8, 32


def play(game, steps):
    envs = AtariVectorEnv(game, LANES, autoreset_mode="SameStep")
    with Collector(envs, length=ROWS, seed=0, total_steps=steps) as collector:
        yield from collector


def buffer(capacity, compress):
    return ReplayBuffer(capacity, gamma=0.99, n=3, frame_stack=4, compress=compress, seed=0)


def run(steps=20_000):
    spaces = gym.spaces.Box(0, 255, (4, 84, 84), "uint8"), gym.spaces.Discrete(4)
    peer = NStepReplayBuffer(steps, *spaces, "cpu", LANES, n_steps=3, gamma=0.99)
    plain, compressed = buffer(steps, False), buffer(steps, True)
    for chunk in play("breakout", steps):
        plain.add(chunk)
        compressed.add(chunk)
        columns = chunk.obs, chunk.next_obs, chunk.action, chunk.reward, chunk.terminated
        for row in zip(*columns, strict=True):
            peer.add(*row, [{}] * LANES)
    name, work = named("stable-baselines3", "`NStepReplayBuffer`"), "Breakout `sample(32)`, n=3"
    for option, replay, target in (("frame_stack", plain, 1), ("compress", compressed, 0.5)):
        calls = lambda replay=replay: replay.sample(32), lambda: peer.sample(32)
        yield speed_row(f"{work}, `{option}`", name, *calls, target)
