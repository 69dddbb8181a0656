"""Memory and sampling speed on real Atari frames, 4x84x84, from random play."""

import gymnasium as gym
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3.common.buffers import NStepReplayBuffer

from benchmarks.harness import in_new_process, named, resident_bytes, speed_row, verdict
from envtools import Collector, ReplayBuffer

LANES, ROWS, STEPS, WARM_UP = 8, 32, 50_000, 10_000


def play(game, steps):
    envs = AtariVectorEnv(game, LANES, autoreset_mode="SameStep")
    with Collector(envs, length=ROWS, seed=0, total_steps=steps) as collector:
        yield from collector


def buffer(capacity, compress):
    return ReplayBuffer(capacity, gamma=0.99, n=3, frame_stack=4, compress=compress, seed=0)


def bytes_a_step(game, compress):
    """How much the process grows for each step added to a buffer of a million."""
    replay, marks = buffer(1_000_000, compress), []
    for chunk in play(game, WARM_UP + STEPS):
        replay.add(chunk)
        if len(replay) >= WARM_UP:
            marks.append((len(replay), resident_bytes()))
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def sampling(steps=20_000):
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


def run():
    yield from sampling()
    for game, compress, target in (
        ("breakout", False, 7400),
        ("pong", True, 700),
        ("breakout", True, 700),
        ("ms_pacman", True, 700),
    ):
        size, stock = in_new_process(bytes_a_step, game, compress), 2 * 4 * 84 * 84
        work = f"Replay memory a step, {game}, `{'compress' if compress else 'frame_stack'}`"
        sizes = f"{size:,.0f} B", f"{stock:,} B", f"1/{stock / size:.0f}"
        yield work, "two stacks, as SB3 stores", *sizes, verdict(f"{target:,} B", size <= target)
