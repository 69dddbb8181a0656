"""What the tests run in workers and actors. It imports neither pytest nor torch, to start fast."""

import os
import sys
import threading
import time

import gymnasium
import numpy as np
import psutil

from envtools import PolicyOutput


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("it holds a lock")
        self.lock = threading.Lock()


def misbehave(how):
    if how == "raise":
        raise IndexError("an empty segment")
    if how == "unpicklable":
        raise Unpicklable
    if how == "sys.exit":
        sys.exit(3)
    if how == "os._exit":
        os._exit(4)
    if how == "sleep":
        time.sleep(600)
    if how == "SIGKILL":
        psutil.Process().kill()
    psutil.Process().suspend()


def spend(ctx, k=7):
    steps = 0
    while granted := ctx.claim(k):
        steps += granted
        time.sleep(0.001)
    return steps


def fail_in_worker_1(ctx, how, folder):
    if ctx.rank == 1:
        ctx.claim(5)
        (folder / "when").write_text(str(time.time()))
        misbehave(how)
    return spend(ctx)


class Probe(gymnasium.Env):
    """Observes `[rank, pid, step]` in episodes of 6 steps, and takes orders from files.

    It waits while `hold<rank>` exists, and misbehaves once as `fault<rank>` says. It adds a byte
    to `steps<rank>` at each step, and leaves `closed<rank>` when it is closed.
    """

    observation_space = gymnasium.spaces.Box(0, 2**31, (3,), np.int64)
    action_space = gymnasium.spaces.Discrete(100)

    def __init__(self, folder, rank):
        self.folder, self.rank, self.t = folder, rank, 0

    def file(self, name):
        return self.folder / f"{name}{self.rank}"

    def observe(self):
        return np.array([self.rank, os.getpid(), self.t])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        while self.file("hold").exists():
            time.sleep(0.01)
        if self.file("fault").exists() and (how := self.file("fault").read_text()):
            self.file("fault").unlink()
            misbehave(how)
        with self.file("steps").open("a") as file:
            file.write(".")
        self.t += 1
        info = {
            "draw": self.np_random.random(),
            "global_draw": np.random.random(),
            "threads": int(os.environ["OMP_NUM_THREADS"]),
        }
        return self.observe(), 1.0 + self.rank, self.t % 6 == 0, False, info

    def close(self):
        self.file("closed").touch()


class Film(Probe):
    """Also observes a stack of four frames, which depend on its pid and its step."""

    observation_space = gymnasium.spaces.Tuple(
        [Probe.observation_space, gymnasium.spaces.Box(0, 255, (4, 20, 20), np.uint8)]
    )

    def observe(self):
        return super().observe(), film(os.getpid(), self.t)


def film(pid, step):
    frames = np.random.default_rng(pid).integers(256, size=(20, 20), dtype=np.uint8)[None]
    frames = frames.repeat(4, axis=0)
    frames[:, 0, 0] = np.arange(step, step + 4) % 256
    return frames


class Constant:
    """Takes the action that was last published."""

    action = 0

    def __call__(self, obs):
        return [self.action] * len(obs)

    def load_state_dict(self, params):
        self.action = int(params["action"][0])


def count(obs, state):
    return PolicyOutput(state.astype(int), state=state + 1)
