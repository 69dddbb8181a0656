"""The manual's simulators and recipes, so that the tests run the lines that readers copy."""

import importlib
import re
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym

import envtools

PAGE = Path(__file__).parent.parent / "docs" / "simulators.md"
ROW = re.compile(r"^\| (.+) \| `(.+)` \| (.+) \|$", re.MULTILINE)


class Row(NamedTuple):
    line: str
    versions: str


def table(heading):
    """Return the rows under a heading, by family."""
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return {family: Row(line, versions) for family, line, versions in ROW.findall(section)}


SINGLE_ENVS = table("Single envs")
VECTOR_ENVS = table("Vector envs")
ROWS = SINGLE_ENVS | VECTOR_ENVS


class Packages(dict):
    """Imports a package when a line names it, so that a worker loads only its own simulator."""

    def __missing__(self, name):
        if name in envtools.__all__:
            return getattr(envtools, name)
        return importlib.import_module(name)


def make(family, **names):
    """Run a family's line. `names` replace the manual's own."""
    return eval(ROWS[family].line, {}, Packages(gym=gym, **names))


def run_recipe(heading, **names):
    """Run the block under a heading of docs/recipes.md, given `names`, and return its chunks."""
    section = PAGE.with_name("recipes.md").read_text().split(f"\n## {heading}\n")[1]
    exec(section.split("```text\n")[1].split("```")[0], names)
    return names["chunks"]
