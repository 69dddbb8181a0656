"""Replay's memory and sampling speed on real Atari frames, 4x84x84, from random play."""

import gymnasium as gym
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3.common.buffers import NStepReplayBuffer

from benchmarks.harness import in_new_process, resident_bytes, speed_row, verdict
from envtools import Collector, ReplayBuffer

LANES, ROWS = 8, 32
STOCK_BYTES = 2 * 4 * 84 * 84  # SB3 stores two stacks a step


def play(game, steps):
    envs = AtariVectorEnv(game, LANES, autoreset_mode="SameStep")
    with Collector(envs, length=ROWS, seed=0, total_steps=steps) as collector:
        yield from collector


def buffer(capacity, compress):
    return ReplayBuffer(capacity, gamma=0.99, n=3, frame_stack=4, compress=compress, seed=0)


def bytes_a_step(game, compress, warm_up=10_000, steps=40_000):
    """How much the process grows for each step added to a buffer of a million."""
    replay, marks = buffer(1_000_000, compress), []
    for chunk in play(game, warm_up + steps):
        replay.add(chunk)
        if len(replay) >= warm_up:
            marks.append((len(replay), resident_bytes()))
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def memory_row(name, game, option, target):
    size = in_new_process(bytes_a_step, game, option == "compress")
    sizes = f"{size:,.0f} B", f"{STOCK_BYTES:,} B", f"1/{STOCK_BYTES / size:.0f}"
    return f"Memory, {name}, `{option}`", "", *sizes, verdict(f"{target:,} B", size <= target)


def run(steps=20_000):
    yield memory_row("Breakout", "breakout", "frame_stack", 7400)
    yield memory_row("Breakout", "breakout", "compress", 700)
    yield memory_row("Ms. Pac-Man", "ms_pacman", "compress", 700)
    spaces = gym.spaces.Box(0, 255, (4, 84, 84), "uint8"), gym.spaces.Discrete(4)
    peer = NStepReplayBuffer(steps, *spaces, "cpu", LANES, n_steps=3, gamma=0.99)
    plain, compressed = buffer(steps, False), buffer(steps, True)
    for chunk in play("breakout", steps):
        plain.add(chunk)
        compressed.add(chunk)
        columns = chunk.obs, chunk.next_obs, chunk.action, chunk.reward, chunk.terminated
        for row in zip(*columns, strict=True):
            peer.add(*row, [{}] * LANES)
    for option, replay, target in (("frame_stack", plain, 1), ("compress", compressed, 0.5)):
        calls = lambda replay=replay: replay.sample(32), lambda: peer.sample(32)
        yield speed_row(f"`sample(32)`, `{option}`", "", *calls, target)
