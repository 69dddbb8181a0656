"""Race this checkout against a release, on the envtools side of every timed row of some tables.

The release's package is extracted under another name, and each benchmark is loaded twice, once on
either package. The two take turns in one process. Peers are not run, and need not be installed.
A result above 1 means that this checkout is the faster.
"""

import argparse
import builtins
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest.mock import MagicMock

import numpy as np

from benchmarks import harness

ROOT = Path(__file__).parent.parent
RELEASE = "a5621a5"  # 0.2.0
RENAMED = "envtools_release"
FLOOR = 0.9
TABLES = ("returns", "recording", "replay", "replay_atari", "vector")
PEERS = (
    "cpprb",
    "envpool",
    "flashbax",
    "jax",
    "pufferlib",
    "rlax",
    "rlox",
    "stable_baselines3",
    "tensordict",
    "tianshou",
    "torchrl",
)


class Work(NamedTuple):
    """The envtools side of a timed row."""

    name: str
    run: Callable[[], object]
    per: int
    settings: dict


def untimed_row(work, peer_name, ours, peer, target=None, *, per=1, **settings):
    return Work(work, ours, per, settings)


# The harness as the benchmarks see it here: it hands over each row's work, and measures nothing.
PASSIVE_HARNESS = SimpleNamespace(
    **vars(harness)
    | {
        "speed_row": untimed_row,
        "take_turns": lambda fns, rounds: np.ones((rounds, len(fns))),
        "check_same": lambda ours, peer: None,
        "in_new_process": lambda fn, *args: 1,
    }
)


def load(name, package):
    """Load a benchmark or an example anew, with `package` as envtools and with mocks as peers."""

    def redirected_import(target, *args):
        top = target.partition(".")[0]
        if top in PEERS:
            return MagicMock()
        if target == "benchmarks.harness":
            return PASSIVE_HARNESS
        if top in ("benchmarks", "examples"):
            return load(target, package)
        if top == "envtools":
            target = target.replace("envtools", package, 1)
        return __import__(target, *args)

    module = ModuleType(f"{package}_{name}")
    module.__builtins__ = vars(builtins) | {"__import__": redirected_import}
    path = ROOT.joinpath(*name.split(".")).with_suffix(".py")
    exec(compile(path.read_text(), path, "exec"), vars(module))
    return module


def extract(commit, folder):
    """Put a commit's package in `folder`, under the import name `RENAMED`."""
    archive = folder / "release.zip"
    subprocess.run(["git", "archive", "-o", archive, f"{commit}:envtools"], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, folder / RENAMED)
    for path in folder.rglob("*.py"):
        path.write_text(re.sub(r"\benvtools\b", RENAMED, path.read_text("utf-8")), "utf-8")


def race_table(table, rounds):
    """Print each timed row of a table, and return the names of those that fell below the floor."""
    warnings.simplefilter("ignore", DeprecationWarning)
    sides = [load(f"benchmarks.{table}", package).run() for package in ("envtools", RENAMED)]
    ratios = {}
    for new, old in zip(*sides, strict=True):
        if not isinstance(new, Work) or new.name in ratios:  # a row recurs for each of its peers
            continue
        settings = new.settings | ({"rounds": rounds} if rounds else {})
        new_time, old_time, ratio = harness.race(new.run, old.run, **settings)
        ratios[new.name] = ratio
        times = [harness.duration(seconds / new.per) for seconds in (new_time, old_time)]
        print(f"| {table} | {new.name} | {times[0]} | {times[1]} | {ratio:.2f}x |", flush=True)
    return [name for name, ratio in ratios.items() if ratio < FLOOR]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.release", description=__doc__)
    parser.add_argument("commit", nargs="?", default=RELEASE, help="by default, that of 0.2.0")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--rounds", type=int, help="turns for each row, in place of its own")
    args = parser.parse_args()
    slower = []
    with tempfile.TemporaryDirectory() as folder:
        extract(args.commit, Path(folder))
        sys.path.append(folder)
        print(f"| Table | Work | Now | {args.commit} | Result |\n{'| --- ' * 5}|", flush=True)
        for table in args.tables:
            slower += harness.in_new_process(race_table, table, args.rounds)
    if slower:
        sys.exit(f"Below {FLOOR}x: {'; '.join(slower)}")


if __name__ == "__main__":
    main()
