"""Episode scores and lengths: summing them step by step, and showing them."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from envtools._data.arrays import as_numpy
from envtools._envs import modes
from envtools._envs.decoder import Decoder, VectorStep
from envtools._envs.dialect import Dialect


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


# Scores that an env reports by itself, as `info["episode"]`.


_KEY = "episode"


class Report(NamedTuple):
    """What an env says of the episode that has just ended. It may leave out the length."""

    score: float
    length: int | None


def read_reports(decoder: Decoder, step: VectorStep) -> dict[int, Report]:
    """Return the report of each lane that has ended with one."""
    infos = decoder.lane_infos(step)
    reports = {}
    for lane in step.ended_lanes.tolist():
        episode = infos[lane].get(_KEY)
        if isinstance(episode, Mapping) and "r" in episode:  # otherwise it means something else
            length = None
            if "l" in episode:
                length = int(as_numpy(episode["l"]).item())
            reports[lane] = Report(float(as_numpy(episode["r"]).item()), length)
    return reports


def lanes_with_reporter(env: VectorEnv) -> list[bool]:
    """Tell which lanes are inside SB3's `Monitor` or a `RecordEpisodeStatistics` of their own."""
    if all(lanes_with(env, "_stats_key")):
        keys = modes.layers(env)[-1].call("get_wrapper_attr", "_stats_key")
        if set(keys) == {_KEY}:
            return [True] * env.num_envs
    return lanes_with(env, "get_episode_rewards")


def lanes_with(env: VectorEnv, attribute: str) -> list[bool]:
    """Tell which lanes' envs have an attribute. A native vector env has no such envs to ask."""
    try:
        answers = list(modes.layers(env)[-1].call("has_wrapper_attr", attribute))
    except (AttributeError, NotImplementedError, TypeError):
        answers = []
    if len(answers) != env.num_envs:
        return [False] * env.num_envs
    return [answer is True for answer in answers]


class ReportedScores(Scores):
    """A board of the episodes that the env reports. An ending with no report is a lost life."""

    def __init__(
        self, env: VectorEnv, decoder: Decoder, total_steps: int | None, progress: bool
    ) -> None:
        super().__init__(decoder.num_lanes, total_steps, progress)
        self._decoder = decoder
        self._has_reporter = lanes_with_reporter(env)
        self._warned = False

    def _finish(self, step: VectorStep, dialect: Dialect, scored: list[int]) -> None:
        reports = read_reports(self._decoder, step)
        for lane in step.ended_lanes.tolist():
            if lane in reports:
                score, length = reports[lane]
                self._has_reporter[lane] = True
                self.add(lane, score, length or self._length(lane))
            elif dialect.knows_true_scores:
                if lane in scored:
                    self.add(lane, self._score.item(lane), self._length(lane))
            elif step.truncated[lane] or not self._has_reporter[lane]:
                self._warn(lane)

    def _warn(self, lane: int) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"scores is 'info', but an episode ended in lane {lane} with no info['episode'], "
                "so it has no score; wrap each env in gymnasium.wrappers.RecordEpisodeStatistics, "
                "outside its time limit, or pass scores='reward'",
                RuntimeWarning,
                stacklevel=7,
            )
