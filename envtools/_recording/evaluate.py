"""`evaluate`: the scores of a fixed number of episodes, with no bias towards short ones."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Literal

from gymnasium.vector import AutoresetMode

from envtools._data import checks
from envtools._envs import modes
from envtools._envs.decoder import VectorStep
from envtools._recording import scores as reports
from envtools._recording.collector import Collector, EnvLike
from envtools._recording.policy import Arrays, PolicyOutput
from envtools._recording.scores import EpisodeScore, Report, ScoreBoard

_ROWS = 4  # of the chunks, which are thrown away
_MAX_LIVES = 100  # a lane with more endings than this and no report is not going to give one


def evaluate(
    env: EnvLike,
    policy: Callable[..., Arrays | PolicyOutput] | None,
    *,
    episodes: int = 20,
    seed: int | None = None,
    initial_state: Arrays | None = None,
    progress: bool = False,
    scores: Literal["auto", "info", "reward"] = "auto",
    autoreset_mode: AutoresetMode | str | None = None,
    reset_options: Mapping[str, object] | None = None,
) -> list[EpisodeScore]:
    """Play whole episodes, and return their scores.

    Each lane's share of the episodes is fixed beforehand. Taking the first ones to finish would
    favour short episodes.

    Args:
        env: Whatever `Collector` takes. It is reset, and left open unless it was given as an id.
        policy: As for `Collector`. None means random actions.
        episodes: How many to play in all. The first lanes play any that are left over.
        seed: Seeds the first reset, and the random actions.
        initial_state: One lane's recurrent state, as for `Collector`.
        progress: Show a progress bar with the mean score.
        scores: `"auto"` goes by `info["episode"]` where the env reports it, so that scaled rewards
            and lost lives make no difference, and otherwise sums the rewards. `"reward"` always
            sums them. `"info"` waits for reports, for a reporting wrapper of your own.
        autoreset_mode: How a vector env resets, if it does not declare that itself.
        reset_options: The `options` of the reset that begins each episode, as for `Collector`.

    Returns:
        `(lane, score, length)` for each episode, lane by lane.

    Examples:
        >>> def policy(obs):
        ...     return (obs[:, 2] > 0).astype(int)  # push the way that the pole leans
        >>> [episode.score for episode in evaluate("CartPole-v1", policy, episodes=3, seed=0)]
        [41.0, 32.0, 34.0]
    """
    episodes = checks.integer("episodes", episodes)
    progress = checks.flag("progress", progress)
    checks.choice("scores", scores, ("auto", "info", "reward"))
    make_player: Callable[..., _Player] = _Player  # either overload may be the one that fits
    player = make_player(
        env,
        policy,
        length=_ROWS,
        seed=seed,
        initial_state=initial_state,
        autoreset_mode=autoreset_mode,
        reset_options=reset_options,
    )
    with contextlib.ExitStack() as stack:
        if isinstance(env, str):
            stack.callback(player.close)
        elif player.env is not env:
            # Gymnasium 1.1 closes a vector env when it is freed, and this one holds the user's.
            stack.callback(setattr, player.env, "closed", True)
        board = ScoreBoard(episodes, progress, unit="episode")
        stack.callback(board.close)
        return player.play(episodes, scores, board)


class _Player(Collector):
    """A collector that keeps the scores, and no chunks."""

    def play(self, episodes: int, scores: str, board: ScoreBoard) -> list[EpisodeScore]:
        self._end_running_games()
        decoder = self._recorder.decoder
        decoder.dialect.may_overwrite_final_obs = False  # no score depends on them
        shares = self._shares(episodes, scores)
        while any(share.missing for share in shares):
            step = self._play_to_an_ending()
            summed = {episode.lane: episode for episode in self.pop_episodes()}
            reported = {} if scores == "reward" else reports.read_reports(decoder, step)
            for lane in step.ended_lanes.tolist():
                share = shares[lane]
                before = len(share.episodes)
                share.add(summed.get(lane), reported.get(lane), step.truncated.item(lane))
                for episode in share.episodes[before:]:
                    board.add(*episode)
            board.show(episodes - sum(share.missing for share in shares))
        return [episode for share in shares for episode in share.episodes]

    def _play_to_an_ending(self) -> VectorStep:
        while True:
            step = self._step()
            self._recorder.chunks.pop_all()
            if step.ended is not None:
                return step

    def _end_running_games(self) -> None:
        """Make the `EpisodicLifeEnv` of SB3 and CleanRL obey the first reset, even in mid-game."""
        if all(reports.lanes_with(self.env, "was_real_done")):
            modes.layers(self.env)[-1].call("set_wrapper_attr", "was_real_done", True)

    def _shares(self, episodes: int, scores: str) -> list[_Share]:
        lanes = self._recorder.num_lanes
        if scores == "reward" or self._recorder.decoder.dialect.knows_true_scores:
            has_reporter = [False] * lanes
        elif scores == "info":
            has_reporter = [True] * lanes
        else:
            has_reporter = reports.lanes_with_reporter(self.env)
        each, left_over = divmod(episodes, lanes)
        return [_Share(i, each + (i < left_over), has_reporter[i]) for i in range(lanes)]


class _Share:
    """The first `size` episodes of one lane.

    An ending with no report is an episode, unless the lane has a reporter. Then it is a lost life,
    and the report of the whole game is still to come.
    """

    def __init__(self, lane: int, size: int, has_reporter: bool) -> None:
        self._lane = lane
        self._size = size
        self._has_reporter = has_reporter
        self._whole: list[EpisodeScore] = []
        self._unreported: list[EpisodeScore] = []  # the endings since the last whole episode

    @property
    def episodes(self) -> list[EpisodeScore]:
        if self._has_reporter:
            return self._whole[: self._size]
        return (self._whole + self._unreported)[: self._size]

    @property
    def missing(self) -> int:
        count = len(self._whole)
        if not self._has_reporter:
            count += len(self._unreported)
        return max(self._size - count, 0)

    def add(self, summed: EpisodeScore | None, report: Report | None, truncated: bool) -> None:
        """Take note of an ending. `summed` is None for a life that `make_atari` knows to be one."""
        if len(self._whole) >= self._size:
            return
        if report is not None:
            self._add_report(report, 0 if summed is None else summed.length)
        elif summed is not None:
            self._unreported.append(summed)
            if self._has_reporter and truncated:  # a time limit costs no life
                score = sum(life.score for life in self._unreported)
                length = sum(life.length for life in self._unreported)
                self._count_unreported([EpisodeScore(self._lane, score, length)])
            elif self._has_reporter and len(self._unreported) > _MAX_LIVES:
                self._count_unreported(self._unreported)
                self._has_reporter = False

    def _add_report(self, report: Report, steps_since_ending: int) -> None:
        # A report that goes back no further than the last ending shows that to have been no life.
        if self._unreported and report.length == steps_since_ending:
            self._count_unreported(self._unreported)
        length = report.length or steps_since_ending
        self._whole.append(EpisodeScore(self._lane, report.score, length))
        self._unreported = []
        self._has_reporter = True

    def _count_unreported(self, episodes: list[EpisodeScore]) -> None:
        warnings.warn(
            "some episodes ended with no info['episode'], so their rewards were summed instead; "
            "put RecordEpisodeStatistics outside the wrapper that ends them, or pass "
            "scores='reward'",
            RuntimeWarning,
            stacklevel=2,
        )
        self._whole += episodes
        self._unreported = []
