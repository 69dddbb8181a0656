"""The inputs on which a user's code is tried, and smaller versions of them.

A case is spelled with a letter for each row: `.` goes on, `x` is terminated, `c` is truncated (cut)
and `b` has both flags. So `..x.c.` is two whole episodes and the start of a third.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from envtools.returns._steps import Steps
from envtools.testing import reference

Selection = slice | list[int] | np.ndarray
Estimator = Literal["returns", "nstep", "gae"]

_USUAL = {"returns": 0, "nstep": 3, "gae": 0.75}  # n or lam; plain returns have neither
ARRAYS = ("reward", "value", "next_value", "terminated", "truncated")
_NAMED = {
    "one long episode": "............",
    "an episode of one step": "x....",
    "an episode shorter than the window": ".x....",
    "an end exactly at the window's last step": "..x....",
    "an end just after the window": "...x....",
    "a time limit before another episode": ".c....",
    "both flags at once": ".b....",
    "ends in a row": "xcxcb...",
    "a termination on the last row": ".....x",
    "a time limit on the last row": ".....c",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """`[T, N]` arrays, with `n` for n-step returns, `lam` for GAE, or neither for plain returns.

    Attributes:
        name: What the case is there to test, if a failure should mention it.
        capacity: That of the replay buffer to which these steps were added, or 0.
    """

    reward: np.ndarray
    value: np.ndarray
    next_value: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    estimator: Estimator
    gamma: float
    n: int | None
    lam: float | None
    name: str = ""
    capacity: int = 0

    def __post_init__(self) -> None:
        # Within an episode, a right function may read either of two names for the same value.
        value = np.where(self.ended[:-1], self.value[1:], self.next_value[:-1])
        object.__setattr__(self, "value", np.concatenate([self.value[:1], value]))

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated

    @functools.cached_property
    def steps_left(self) -> np.ndarray:
        """Count, for each row of lane 0, the rows from there to its episode's or the data's end."""
        ends = np.flatnonzero(np.append(self.ended[:-1, 0], True))
        rows = np.arange(len(self.reward))
        return ends[np.searchsorted(ends, rows)] - rows + 1

    @property
    def settings(self) -> dict[str, Any]:
        """The estimator's arguments other than arrays."""
        settings = {"gamma": self.gamma, "n": self.n, "lam": self.lam}
        return {name: value for name, value in settings.items() if value is not None}

    @functools.cached_property
    def expected(self) -> np.ndarray:
        """The right result, from `reference`. Plain returns are n-step returns with no limit."""
        steps = Steps(self.reward, terminated=self.terminated, truncated=self.truncated)
        given = {"next_value": self.next_value, **self.settings}
        if self.estimator == "gae":
            return reference.gae(steps, value=self.value, **given)[0]
        given.setdefault("n", len(self.reward))
        return reference.nstep(steps, **given)

    @functools.cached_property
    def tolerance(self) -> float:
        """Many times float32's rounding, and far below what any fault changes."""
        return 1e-5 * float(1 + np.abs(self.reward).sum(0).max() + np.abs(self.next_value).max())

    def differs(self, a: Any, b: Any) -> np.ndarray:
        """Mark where two results differ. NaN differs from everything."""
        with np.errstate(invalid="ignore"):
            return ~(np.abs(a - b) <= self.tolerance)

    def but(self, **changes: Any) -> Case:
        """Return a changed copy, which has no name."""
        return dataclasses.replace(self, name="", **changes)

    def part(self, rows: Selection = slice(None), lanes: Selection = slice(None)) -> Case:
        """Return some of the rows or lanes."""
        return self.but(**{name: getattr(self, name)[rows][:, lanes] for name in ARRAYS})

    @property
    def size(self) -> tuple[int, int, int]:
        """What makes an example hard to read: its rows, then its flags, then its `n`."""
        return self.reward.size, int(self.terminated.sum() + self.truncated.sum()), self.n or 0

    def smaller(self) -> Iterator[Case]:
        """Yield this case with fewer rows or lanes, a smaller `n`, or one flag less."""
        rows, lanes = self.reward.shape
        for count in (rows // 2, rows // 8, 1):  # big cuts first, so that it shrinks in few calls
            if 0 < count < rows:
                yield from (self.part(slice(count, None)), self.part(slice(-count)))
        if lanes > 1:
            for lane in range(lanes):
                yield self.part(lanes=np.arange(lanes) != lane)
        if self.n is not None and self.n > 1:
            yield self.but(n=self.n - 1)
        for name in ("truncated", "terminated"):
            for cell in np.argwhere(getattr(self, name)):
                flags = getattr(self, name).copy()
                flags[tuple(cell)] = False
                yield self.but(**{name: flags})


def spelled(lanes: Sequence[str], setting: float, estimator: Estimator, name: str = "") -> Case:
    """Make a case with round numbers, chosen so that every term of a sum can be told apart.

    `setting` is `n` or `lam`, whichever the estimator has.
    """
    letters = np.array([list(lane) for lane in lanes]).T
    row, lane = np.indices(letters.shape)
    return Case(
        reward=(np.array([1, 4, 32, 3, 7, 11])[row % 6] + 50 * lane).astype(np.float32),
        value=np.asarray(-8 * (row + 1) - 16 * lane, np.float32),
        next_value=(np.array([10, 100, 60, 36, 84])[row % 5] + 24 * lane).astype(np.float32),
        terminated=(letters == "x") | (letters == "b"),
        truncated=(letters == "c") | (letters == "b"),
        estimator=estimator,
        gamma=0.5,
        n=int(setting) if estimator == "nstep" else None,
        lam=setting if estimator == "gae" else None,
        name=name,
    )


def _patterns(rows: int) -> list[str]:
    return ["".join(letters) for letters in itertools.product(".xcb", repeat=rows)]


def _random(estimator: Estimator, count: int, lanes: Sequence[int], seed: int) -> Iterator[Case]:
    """Yield cases with other numbers and settings. The first is long, to show a fixed horizon."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        shape = (130 if number == 0 else int(rng.integers(2, 25)), int(rng.choice(lanes)))
        reward, value, next_value = rng.integers(-40, 41, (3, *shape)).astype(np.float32) / 8
        terminated, truncated = rng.random((2, *shape)) < (0.05, 0.15, 0.0)[number % 3]
        gamma = (0.99, 0.9, 1.0, 0.7, 0.5)[number % 5]
        n = (5, 2, 8, 1, 3, 30, 4)[number % 7]
        lam = (0.95, 1.0, 0.8, 0.0)[number % 4]
        settings = {"returns": (None, None), "nstep": (n, None), "gae": (None, lam)}[estimator]
        yield Case(reward, value, next_value, terminated, truncated, estimator, gamma, *settings)


@functools.lru_cache(maxsize=4)  # so that a suite of checks works out the right answers once
def one_lane(estimator: Estimator, seed: int, follow: bool = False) -> tuple[Case, ...]:
    """Return every pattern of up to four rows, the named cases, and random ones.

    With `follow`, patterns have up to three rows, and then enough for a buffer to give them out.
    """
    usual = _USUAL[estimator]
    settings = {"returns": [usual], "nstep": [1, 2, usual], "gae": [usual, 1.0, 0.0]}[estimator]
    cases = []
    for rows in range(1, 4 if follow else 5):
        for setting in settings if rows < 4 else (usual,):
            tail = "." * int(setting * follow)
            cases += [spelled([pattern + tail], setting, estimator) for pattern in _patterns(rows)]
    cases += [spelled([pattern], usual, estimator, name) for name, pattern in _NAMED.items()]
    return (*cases, *_random(estimator, 35, [1], seed))


def several_lanes(estimator: Estimator, seed: int) -> Iterator[Case]:
    """Yield cases in which each lane ends beside lanes that do not, square ones among them."""
    usual = _USUAL[estimator]
    for rows in (1, 2, 3):
        for pattern in _patterns(min(rows, 2)):
            lanes = [pattern.ljust(rows, "."), "." * rows]
            yield from (spelled(lanes, usual, estimator), spelled(lanes[::-1], usual, estimator))
    yield spelled([".x.", "c..", "..b"], usual, estimator)
    yield from _random(estimator, 10, [2, 3, 5], seed)
