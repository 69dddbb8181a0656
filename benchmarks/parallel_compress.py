"""What `ActorPool(compress=True)` saves in bytes, and what it costs the learner."""

import functools
import time

import gymnasium as gym
import numpy as np

from benchmarks.harness import duration, verdict
from envtools import Collector, make_atari, make_vec
from envtools._processes import protocol
from envtools._processes.serialization import serialize
from envtools.parallel import ActorPool, _ray
from envtools.parallel._actor import Actor, ActorSpec

LANES = 4
LENGTHS = 5, 20, 128
PEER = "`compress=False`"


def games(game, lanes):
    return make_atari(f"ALE/{game}-v5", lanes, num_threads=1)


def bytes_sent(game, lanes, length, compress, rows):
    """The mean size of a step in an actor's replies."""
    spec = ActorSpec(functools.partial(games, game, lanes), None, {"length": length}, compress)
    actor = Actor()
    actor.build(serialize("spec", spec, local=False), rank=0, seed=0)
    request = protocol.encode_request("collect", 0, None)
    sizes = [len(protocol.answer(actor, request)) for _ in range(rows // length)]
    actor.close()
    return np.mean(sizes) / (lanes * length)


def size_row(game, lanes, length):
    ours = bytes_sent(game, lanes, length, True, rows=640)
    plain = bytes_sent(game, lanes, length, False, rows=length)
    work = f"Bytes sent for a step of {game}, chunks of [{length}, {lanes}]"
    sizes = f"{ours:.0f} B", f"{plain / 1000:.1f} kB"
    return work, PEER, *sizes, f"{plain / ours:.0f}x", verdict("under 1 kB", ours < 1000)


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
    with Collector(games("MsPacman", LANES), length=400, seed=0) as collector:
        recordings = iter(collector.collect().obs.swapaxes(0, 1))
    return make_vec(lambda: Playback(recordings), LANES)


def intake_time(backend, length, compress):
    """The CPU time that the learner's process spends on a step."""
    options = {"length": length, "backend": backend, "compress": compress}
    with ActorPool(playback, None, actors=1, **options) as pool:
        for _ in range(5):
            next(pool)
        steps = pool.steps
        start = time.process_time()
        for _ in range(5000 // length):
            next(pool)
        return (time.process_time() - start) / (pool.steps - steps)


def intake_row(backend, length):
    ours = intake_time(backend, length, True)
    plain = intake_time(backend, length, False)
    work = f"The learner's CPU time for a step, chunks of [{length}, {LANES}], {backend}"
    return work, PEER, duration(ours), duration(plain), f"{plain / ours:.2f}x", ""


def run():
    for game in ("Pong", "Breakout", "MsPacman"):
        yield size_row(game, 1, LENGTHS[0])
        for length in LENGTHS:
            yield size_row(game, LANES, length)
    for length in LENGTHS:
        yield intake_row("process", length)
    with _ray.connection():  # one cluster for all the pools
        for length in LENGTHS:
            yield intake_row("ray", length)
