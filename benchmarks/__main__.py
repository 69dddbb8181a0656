"""Run the named benchmarks, or all of them, and print their rows as Markdown."""

import argparse
import importlib
import warnings

TIMED = [
    "returns",
    "recording",
    "nstep",
    "a2c",
    "replay",
    "replay_atari",
    "vector",
    "sb3",
    "batching",
    "unroll",
    "parallel",
]
NAMES = [*TIMED, "faults", "memory", "replay_memory", "sb3_memory", "scores", "sb3_scores"]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
names = parser.parse_args().names or NAMES
if unknown := [name for name in names if name not in NAMES]:
    parser.error(f"unknown benchmarks {unknown}; choose from {NAMES}")

warnings.simplefilter("ignore", DeprecationWarning)
print("| Work | Beside | envtools | Peer | Result | Target |\n|---|---|---|---|---|---|")
for name in names:
    for row in importlib.import_module(f"benchmarks.{name}").run():
        print("| " + " | ".join(row) + " |", flush=True)
