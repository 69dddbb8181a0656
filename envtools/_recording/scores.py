"""Episode scores and lengths: summing them step by step, and showing them."""

from __future__ import annotations

import warnings
from collections import deque
from typing import NamedTuple

import numpy as np

from envtools._recording.decoder import VectorStep
from envtools._recording.dialect import Dialect


class EpisodeScore(NamedTuple):
    """A finished episode, as `pop_episodes` reports it.

    Attributes:
        lane: Where it ran.
        score: The sum of its rewards.
        length: Its number of steps.
    """

    lane: int
    score: float
    length: int


class SavedScores(NamedTuple):
    """All that a `ScoreBoard` remembers."""

    finished: list[EpisodeScore]
    unread: int
    recent: list[float]


class ScoreBoard:
    """The latest finished episodes, and a progress bar with their mean score if asked for."""

    def __init__(self, total_steps: int | None, progress: bool, unit: str = "step") -> None:
        self._finished: deque[tuple[int, float, int]] = deque(maxlen=10_000)
        self._recent: deque[float] = deque(maxlen=100)
        self._unread = 0
        self._total = total_steps
        self._bar = None
        if progress:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=total_steps, unit=unit, unit_scale=unit == "step")

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_bar": None}  # it holds a stream, and belongs to the original

    def make_room(self, episodes: int) -> None:
        """Keep at least so many, so that whoever pops after each chunk loses none."""
        if episodes > (self._finished.maxlen or 0):
            self._finished = deque(self._finished, episodes)

    def add(self, lane: int, score: float, length: int) -> None:
        """Take note of a finished episode."""
        self._finished.append((lane, score, length))
        self._recent.append(score)
        self._unread += 1

    def pop(self) -> list[EpisodeScore]:
        """Return the episodes that were added since the last call."""
        episodes = [EpisodeScore(*row) for row in self._finished]
        if self._unread > len(episodes):
            warnings.warn(
                f"only the latest {len(episodes)} of {self._unread} finished episodes were kept; "
                "call pop_episodes() more often to see them all",
                RuntimeWarning,
                stacklevel=3,
            )
        self._finished.clear()
        self._unread = 0
        return episodes

    def saved(self) -> SavedScores:
        """Return a copy of what the board remembers."""
        finished = [EpisodeScore(*row) for row in self._finished]
        return SavedScores(finished, self._unread, list(self._recent))

    def restore(self, saved: SavedScores, steps: int) -> None:
        """Go back to what was remembered after so many steps."""
        self.make_room(len(saved.finished))
        self._finished = deque(saved.finished, self._finished.maxlen)
        self._recent = deque(saved.recent, self._recent.maxlen)
        self._unread = saved.unread
        if self._bar is not None:  # its rate must not count the earlier steps as just taken
            self._bar.initial = min(steps, self._total or steps)
            self._bar.last_print_n = self._bar.initial
            self._bar.n = self._bar.initial

    def show(self, steps: int) -> None:
        """Bring the progress bar, if there is one, to so many steps."""
        if self._bar is None:
            return
        if recent := self._recent:
            self._bar.set_postfix_str(f"score={sum(recent) / len(recent):.1f}", refresh=False)
        self._bar.update(min(steps, self._total or steps) - self._bar.n)
        if self._total is not None and steps >= self._total:
            self._bar.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Scores(ScoreBoard):
    """A board that sums each lane's rewards by itself."""

    def __init__(
        self, num_lanes: int, total_steps: int | None = None, progress: bool = False
    ) -> None:
        super().__init__(total_steps, progress)
        self.make_room(num_lanes)
        self._score = np.zeros(num_lanes)
        self._began = np.zeros(num_lanes, np.int64)
        self._clock = 0

    def step(self, step: VectorStep, dialect: Dialect) -> bool:
        """Count one step of every lane. Tell whether that finished any episode."""
        reward, ended = dialect.scored(step)
        self._score += reward
        self._clock += 1
        if ended is not None or step.ended is not None:
            lanes = [] if ended is None else ended.nonzero()[0].tolist()
            self._finish(step, dialect, lanes)
            for lane in lanes:
                self._score[lane] = 0.0
                self._began[lane] = self._clock
        if step.filler is not None:
            self.restart(step.filler)
        return ended is not None

    def restart(self, lanes: np.ndarray) -> None:
        """Count from now in `lanes`, a mask or an index."""
        self._score[lanes] = 0.0
        self._began[lanes] = self._clock

    def _finish(self, step: VectorStep, dialect: Dialect, scored: list[int]) -> None:
        """Add the episodes that a step has finished. The sums of the `scored` lanes are final."""
        for lane in scored:
            self.add(lane, self._score.item(lane), self._length(lane))

    def _length(self, lane: int) -> int:
        return self._clock - self._began.item(lane)
