"""Episode scores and lengths, kept step by step."""

from __future__ import annotations

import warnings
from collections import deque
from typing import NamedTuple

import numpy as np


class Episode(NamedTuple):
    """A finished episode: its lane, the sum of its rewards, and its number of steps."""

    lane: int
    score: float
    length: int


class Scores:
    """Sums each lane's rewards, and remembers the latest `limit` finished episodes."""

    def __init__(self, num_lanes: int, limit: int) -> None:
        self._score = np.zeros(num_lanes)
        self._began = np.zeros(num_lanes, np.int64)
        self._clock = 0
        self._finished: deque[tuple[int, float, int]] = deque(maxlen=limit)
        self._unread = 0
        self.recent: deque[float] = deque(maxlen=100)

    def step(self, reward: np.ndarray, ended: np.ndarray | None) -> None:
        self._score += reward
        self._clock += 1
        if ended is not None:
            score, began, clock = self._score, self._began, self._clock
            for lane in ended.nonzero()[0].tolist():
                self._finished.append((lane, score.item(lane), clock - began.item(lane)))
                self._unread += 1
                self.recent.append(score.item(lane))
                score[lane], began[lane] = 0.0, clock

    def restart(self, lanes: np.ndarray) -> None:
        """Count from now in `lanes`, a mask or an index."""
        self._score[lanes] = 0.0
        self._began[lanes] = self._clock

    def pop(self) -> list[Episode]:
        episodes = [Episode(*row) for row in self._finished]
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
