"""`evaluate`: the scores of a fixed number of episodes, with no bias towards short ones."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any, Literal

from gymnasium.vector import AutoresetMode

from envtools._data import checks
from envtools._envs import modes
from envtools._envs.info import InfoKeys, parse_info_keys
from envtools._recording.collector import Collector, EnvLike
from envtools._recording.policy import Arrays, PolicyOutput
from envtools._recording.scores import EpisodeScore, ScoreBoard, ScoreTracker, lanes_with

_ROWS = 4  # of the chunks, which are thrown away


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
    info_keys: InfoKeys = (),
) -> list[EpisodeScore]:
    """Play whole episodes, and return their scores.

    Each lane's share of the episodes is fixed beforehand. Taking the first ones to finish would
    favour short episodes. It returns only when all have ended, so an endless env needs a time
    limit.

    Args:
        env: Whatever `Collector` takes. It is reset, and left open unless it was given as an id.
            A `Collector` that shares it has its running episodes truncated.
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
        info_keys: Keys of the info of each episode's last step, to keep in `EpisodeScore.info`. For
            keys that only some endings have, pass a dict of keys and their defaults.

    Returns:
        `(lane, score, length)` for each episode, lane by lane.

    Raises:
        ValueError: If a stock wrapper changes the rewards, and nothing inside it reports.
        KeyError: If an episode's last step lacks one of the `info_keys`, which has no default.

    Examples:
        >>> def policy(obs):
        ...     return (obs[:, 2] > 0).astype(int)  # push the way that the pole leans
        >>> [episode.score for episode in evaluate("CartPole-v1", policy, episodes=3, seed=0)]
        [41.0, 32.0, 34.0]
    """
    episodes = checks.integer("episodes", episodes)
    progress = checks.flag("progress", progress)
    checks.choice("scores", scores, ("auto", "info", "reward"))
    keys, defaults = parse_info_keys(info_keys)
    collector = Collector(
        env,
        policy,
        length=_ROWS,
        scores="reward",  # its tracker is replaced below
        seed=seed,
        initial_state=initial_state,
        autoreset_mode=autoreset_mode,
        reset_options=reset_options,
    )
    envs = collector.env
    with contextlib.ExitStack() as stack:
        if isinstance(env, str):
            stack.callback(collector.close)
        elif envs is not env:
            # Gymnasium 1.1 closes a vector env when it is freed, and this one holds the user's.
            stack.callback(setattr, envs, "closed", True)
        board = ScoreBoard(episodes, progress, unit="episode")
        stack.callback(board.close)

        # The `EpisodicLifeEnv` of SB3 and CleanRL ignores a reset in mid-game, unless it is told.
        if all(lanes_with(envs, "was_real_done")):
            modes.layers(envs)[-1].call("set_wrapper_attr", "was_real_done", True)
        decoder = collector._recorder.decoder
        decoder.dialect.may_overwrite_final_obs = False  # no score depends on them
        decoder.dialect.check_setup(decoder.mode, keys)
        collector._tracker = ScoreTracker(envs, decoder, scores, keys)

        each, left_over = divmod(episodes, decoder.num_lanes)
        shares = [each + (lane < left_over) for lane in range(decoder.num_lanes)]
        played: list[EpisodeScore] = []
        while len(played) < episodes:
            for episode in collector._step():
                if shares[episode.lane] > 0:
                    shares[episode.lane] -= 1
                    _fill_info(episode, keys, defaults)
                    played.append(episode)
                    board.add(*episode)
                    board.show(len(played))
            collector._recorder.chunks.clear()
        collector._tracker.check()
    return sorted(played, key=lambda episode: episode.lane)


def _fill_info(episode: EpisodeScore, keys: list[str], defaults: dict[str, Any]) -> None:
    """Give an episode the default of each key that its last step lacked."""
    episode.info.update(copy.deepcopy(defaults) | episode.info)
    if missing := [key for key in keys if key not in episode.info]:
        raise KeyError(
            f"info[{missing[0]!r}] is missing on an episode's last step in lane {episode.lane}; if "
            f"only some endings have it, give a default, as in info_keys={{{missing[0]!r}: 0.0}}"
        )
