"""Scores that an env reports by itself, as `info["episode"]`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import NamedTuple

from gymnasium.vector import VectorEnv

from envtools._data.arrays import as_numpy
from envtools._recording import modes
from envtools._recording.decoder import Decoder, VectorStep
from envtools._recording.dialect import Dialect
from envtools._recording.scores import Scores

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
