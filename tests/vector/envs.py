"""Environments for the vector tests. Workers import this, so it stays light."""

import copy
import ctypes
import os
import pathlib
import subprocess
import sys
import threading
import time
from typing import ClassVar

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces


class Noisy(gymnasium.Env):
    """Has random episodes and uneven infos, and shows every action, seed and option."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 7}
    render_mode = "rgb_array"

    def __init__(self):
        self.observation_space = spaces.Box(-9, 9, (2,), np.float32)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self.level = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.random(2)
        return self.position.copy(), {"options": repr(options)} if options is not None else {}

    def step(self, action):
        self.position = self.position / 2 + action
        end, cut, talk = self.np_random.random(3) < (0.25, 0.2, 0.4)
        info = {"kind": str(action.dtype), "deep": {"at": self.position.copy(), "n": 3}}
        return self.position.copy(), self.position[0], end, bool(cut), info if talk else {}

    def render(self):
        return np.full((2, 2, 3), self.level, np.uint8)

    def scaled(self, factor, *, name=0):
        return self.level * factor + name


class Echo(gymnasium.Env):
    """Observes its own action, for two steps."""

    def __init__(self, space):
        self.observation_space = self.action_space = copy.deepcopy(space)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return action, 0, self.steps == 2, False, {}


class Thrifty(gymnasium.Env):
    """Writes each step number, 0 to 2, into the same observation and info."""

    def __init__(self, nested=False):
        box = spaces.Box(0, 9, (1,), np.float32)
        self.observation_space = spaces.Dict(x=box) if nested else box
        self.action_space = spaces.Discrete(2)
        self.array, self.items = np.zeros(1, np.float32), [0]
        self.obs = {"x": self.array} if nested else self.array
        self.info = {"deep": {"array": self.array}, "items": self.items, "pair": (self.array, 0)}

    def reset(self, *, seed=None, options=None):
        self.array[0] = self.items[0] = self.info["step"] = 0
        return self.obs, self.info

    def step(self, action):
        self.array[0] = self.items[0] = self.info["step"] = self.info["step"] + 1
        return self.obs, 0.0, self.info["step"] == 2, False, self.info


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def misbehave(fault):
    if fault == "raise":
        raise KeyError("no such joint")
    if fault == "unpicklable":
        raise ValueError("holds a lock", threading.Lock())
    if fault == "two arguments":
        raise NeedsTwo("left", "right")
    if fault == "sys.exit":
        sys.exit(4)
    if fault == "exit, leaving a fork" and not os.fork():
        time.sleep(600)
    if fault in ("exit", "exit, leaving a fork"):
        os._exit(3)
    if fault == "kill":
        psutil.Process().kill()
    if fault == "sleep":
        time.sleep(600)
    if fault == "hold the GIL":
        ctypes.PyDLL("kernel32").Sleep(600_000) if os.name == "nt" else ctypes.PyDLL(None).sleep(
            600
        )


class Faulty(gymnasium.Env):
    """Misbehaves in the method `where`, and leaves a file in `folder` for each that it enters."""

    def __init__(self, fault=None, where="step", folder=None, info=None):
        self.observation_space, self.action_space = spaces.Discrete(2), spaces.Discrete(2)
        self.fault, self.where, self.folder, self.info = fault, where, folder, info or {}
        self.enter("init")

    def enter(self, method):
        if self.folder:
            pathlib.Path(self.folder, f"{method}-{os.getpid()}-{id(self)}").touch()
        if method == self.where:
            misbehave(self.fault)

    def reset(self, *, seed=None, options=None):
        self.enter("reset")
        return 0, {}

    def step(self, action):
        self.enter("step")
        return 1, 1.0, False, False, self.info

    def close(self):
        self.enter("close")

    def pid(self):
        return os.getpid()

    def start_simulator(self):
        self.simulator = subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(600)"])
        return self.simulator.pid
