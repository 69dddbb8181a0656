"""The first call that needs kernels, in a new process, with an empty cache and with a full one."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.harness import verdict

SCRIPT = """
import time
from envtools import *
chunk = Chunk.from_episode([0.0, 1.0, 2.0], [0, 0], [1.0, 4.0], terminated=True)
x = chunk.reward
replay = ReplayBuffer(9, gamma=0.9)
start = time.perf_counter()
{call}
print(time.perf_counter() - start)
"""
CALLS = {
    "returns.gae": "(chunk, value=x, next_value=x, gamma=0.9, lam=0.9)",
    "replay.add": "(chunk)",
}


def seconds(script, cache):
    variables = {**os.environ, "NUMBA_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", script], env=variables))


def run():
    for name, arguments in CALLS.items():
        script, rounds = SCRIPT.format(call=name + arguments), []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as cache:
                rounds.append((seconds(script, cache), seconds(script, cache)))
        cold, warm = map(statistics.median, zip(*rounds, strict=True))
        result, goal = f"{cold:.2f} s cold, {warm:.2f} s warm", "3 s and 1 s"
        yield f"`{name}`", "", "", "", result, verdict(goal, cold < 3 and warm < 1)
