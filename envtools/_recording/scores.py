"""Episodes' scores: a tracker that finds them in the steps, and a board that keeps them."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from envtools._data.arrays import as_numpy
from envtools._data.saving import PublicName
from envtools._envs import modes
from envtools._envs.decoder import Decoder
from envtools._envs.dialect import VectorStep

_KEY = "episode"  # of the info in which an env reports a score
_MAX_LIVES = 100  # a lane with more endings than this and no report is not going to give one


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

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles of 0.2.0 name this module, so the class must stay in it.
        return PublicName("envtools:EpisodeScore"), tuple(self)


class ScoreTracker:
    """Follows the steps of a vector env, and tells which episodes they finish.

    Summing the rewards is wrong under wrappers that scale them, or that end an episode at each lost
    life. A *reporter* inside those wrappers, such as `RecordEpisodeStatistics` or SB3's `Monitor`,
    knows better, and *reports* the whole game in `info["episode"]`:

        ending     life    life    game over
        report     -       -       r=70, l=300    ->  one episode, with a score of 70

    So an ending with no report is a lost life if the lane has a reporter, and otherwise an episode.

    Args:
        env: The env, which is asked which of its lanes have a reporter.
        decoder: Its decoder.
        source: `"reward"` sums the rewards, and reads no report. `"auto"` prefers reports. `"info"`
            does too, and takes every lane to have a reporter, as it may be one that we cannot see.
            `"reports"` never sums, so an ending with no report has no score.

    Attributes:
        has_reporter: For each lane, whether it is known to have one. A first report shows that.
        unreported: For each lane, the endings since its last report. Where no reporter is known,
            they are episodes for as long as none shows itself. `step` never returns those.
    """

    def __init__(self, env: VectorEnv, decoder: Decoder, source: str) -> None:
        lanes = decoder.num_lanes
        self._decoder = decoder
        self._source = "reward" if decoder.dialect.knows_true_scores else source
        self.has_reporter = [self._source == "info"] * lanes
        if self._source in ("auto", "reports"):
            self.has_reporter = lanes_with_reporter(env)
        self.unreported: list[list[EpisodeScore]] = [[] for _ in range(lanes)]
        self._sum = np.zeros(lanes)  # of each lane's rewards since its last ending
        self._began = np.zeros(lanes, np.int64)  # the clock at that ending
        self._clock = 0
        self._warned = False

    def restart(self, lanes: np.ndarray | int) -> None:
        """Count from here in `lanes`, a mask or an index."""
        self._sum[lanes] = 0.0
        self._began[lanes] = self._clock

    def step(self, step: VectorStep) -> list[EpisodeScore]:
        """Count one step of every lane, and return the episodes whose score it settles."""
        reward, ended = self._decoder.dialect.scored(step)
        self._sum += reward
        self._clock += 1
        episodes = []
        if ended is not None:
            infos = None if self._source == "reward" else self._decoder.lane_infos(step)
            for lane in ended.nonzero()[0].tolist():
                length = self._clock - self._began.item(lane)
                summed = EpisodeScore(lane, self._sum.item(lane), length)
                self.restart(lane)
                if infos is None:
                    episodes.append(summed)
                    continue
                report = infos[lane].get(_KEY)
                if isinstance(report, Mapping) and "r" in report:  # or it means something else
                    episodes += self._with_report(summed, report)
                else:
                    episodes += self._without_report(summed, step.truncated.item(lane))
        if step.filler is not None:
            self.restart(step.filler)
        return episodes

    def _with_report(self, summed: EpisodeScore, report: Mapping[str, Any]) -> list[EpisodeScore]:
        """Settle an ending by its report, which may leave out the length."""
        lane = summed.lane
        score = float(as_numpy(report["r"]).item())
        length = int(as_numpy(report.get("l", 0)).item())
        # A report that goes back no further than the last ending shows that to have been no life.
        earlier = self.unreported[lane] if length == summed.length else []
        if earlier:
            self._warn(lane)
        self.unreported[lane] = []
        self.has_reporter[lane] = True
        return [*earlier, EpisodeScore(lane, score, length or summed.length)]

    def _without_report(self, summed: EpisodeScore, truncated: bool) -> list[EpisodeScore]:
        """Hold back an ending that may be a lost life, unless no report can be coming."""
        lane = summed.lane
        if self._source == "reports":
            if truncated or not self.has_reporter[lane]:
                self._warn(lane)
            return []
        lives = self.unreported[lane]
        lives.append(summed)
        if not self.has_reporter[lane] or not (truncated or len(lives) > _MAX_LIVES):
            return []
        self._warn(lane)
        self.unreported[lane] = []
        if truncated:  # a time limit outside the reporter has ended the whole game
            score = sum(life.score for life in lives)
            return [EpisodeScore(lane, score, sum(life.length for life in lives))]
        self.has_reporter[lane] = False
        return lives

    def _warn(self, lane: int) -> None:
        if self._warned:
            return
        self._warned = True
        outcome = "it has no score" if self._source == "reports" else "its rewards were summed"
        warnings.warn(
            f"an episode ended in lane {lane} with no info['episode'], so {outcome}; wrap each env "
            "in gymnasium.wrappers.RecordEpisodeStatistics, outside whatever ends its episodes, "
            "or pass scores='reward'",
            RuntimeWarning,
            stacklevel=6,
        )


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


class ScoreBoard:
    """The latest finished episodes, and a progress bar with their mean score if asked for.

    Attributes:
        finished: `(lane, score, length)` of the latest episodes that have not been popped.
        unread: How many such episodes there are, with those that `finished` has dropped.
        recent: The scores that the bar averages.
    """

    def __init__(self, total: int | None, progress: bool, unit: str = "step") -> None:
        self.finished: deque[tuple[int, float, int]] = deque(maxlen=10_000)
        self.unread = 0
        self.recent: deque[float] = deque(maxlen=100)
        self._total = total
        self._bar = None
        if progress:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=total, unit=unit, unit_scale=unit == "step")

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_bar": None}  # it holds a stream, and belongs to the original

    def make_room(self, episodes: int) -> None:
        """Keep at least so many, so that whoever pops after each chunk loses none."""
        if episodes > (self.finished.maxlen or 0):
            self.finished = deque(self.finished, episodes)

    def add(self, lane: int, score: float, length: int) -> None:
        """Take note of a finished episode."""
        self.finished.append((lane, score, length))
        self.recent.append(score)
        self.unread += 1

    def pop(self) -> list[EpisodeScore]:
        """Return the episodes that were added since the last call."""
        episodes = [EpisodeScore(*row) for row in self.finished]
        if self.unread > len(episodes):
            warnings.warn(
                f"only the latest {len(episodes)} of {self.unread} finished episodes were kept; "
                "call pop_episodes() more often to see them all",
                RuntimeWarning,
                stacklevel=3,
            )
        self.finished.clear()
        self.unread = 0
        return episodes

    def restore(
        self, finished: list[EpisodeScore], unread: int, recent: list[float], steps: int
    ) -> None:
        """Go back to the attributes that a board had after so many steps."""
        self.make_room(len(finished))
        self.finished = deque(finished, self.finished.maxlen)
        self.unread = unread
        self.recent = deque(recent, self.recent.maxlen)
        if self._bar is not None:  # its rate must not count the earlier steps as just taken
            self._bar.initial = min(steps, self._total or steps)
            self._bar.last_print_n = self._bar.initial
            self._bar.n = self._bar.initial

    def show(self, done: int) -> None:
        """Bring the progress bar, if there is one, to so many units."""
        if self._bar is None:
            return
        if recent := self.recent:
            self._bar.set_postfix_str(f"score={sum(recent) / len(recent):.1f}", refresh=False)
        self._bar.update(min(done, self._total or done) - self._bar.n)
        if self._total is not None and done >= self._total:
            self._bar.close()

    def close(self) -> None:
        """Close the progress bar, if there is one."""
        if self._bar is not None:
            self._bar.close()
