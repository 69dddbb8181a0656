"""`make_atari`: ale-py's native vector env, with its traps taken out."""

from __future__ import annotations

import difflib
import os
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import ArrayLike

from envtools._data import checks
from envtools._data.spec import spec_of
from envtools._envs import ale
from envtools._envs.dialect import TrustedDialect, VectorStep
from envtools._envs.modes import parse_mode
from envtools.vector._base import BaseVectorEnv, Final

_MAX_GAMES = 4096  # an emulator takes over 1 MB, and about 0.2 s to start
_FROM_ID = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")


def make_atari(
    game: str, num_envs: int, *, life_loss: bool = False, **ale_kwargs: Any
) -> AtariGames:
    """Make Atari games with the standard preprocessing: 4x84x84 stacks, and 4 frames a step.

    The last two frames of a step are max-pooled. A game starts with up to 30 no-ops and FIRE. If
    the frame limit falls inside a step, the final observation repeats the last frame.

    Rewards are clipped to [-1, 1], unless `reward_clipping=False`. `info["raw_reward"]` is not, and
    `info["game_over"]` marks the end of a whole game. `Collector.pop_episodes` goes by those two,
    but other statistics wrappers see the clipped rewards.

    Args:
        game: A name such as `"pong"`, or an id such as `"ALE/Pong-v5"`. An id brings its
            registered settings, which for v5 means sticky actions.
        num_envs: How many games to run, up to 4,096.
        life_loss: Make a lost life end the episode as `terminated`, while the game plays on. The
            frame stack carries on too, and no FIRE is pressed for the agent.
        **ale_kwargs: Passed to ale-py's `AtariVectorEnv`. `autoreset_mode` is same-step by default.

    Returns:
        A `gymnasium.vector.VectorEnv`, which is also a context manager.
    """
    checks.require("ale_py.vector_env", "atari")  # which also registers the games
    num_envs = checks.integer("num_envs", num_envs, 1, _MAX_GAMES)
    life_loss = checks.flag("life_loss", life_loss)
    mode = parse_mode(ale_kwargs.pop("autoreset_mode", AutoresetMode.SAME_STEP))
    if mode is AutoresetMode.DISABLED or (life_loss and mode is AutoresetMode.NEXT_STEP):
        raise ValueError(
            f"autoreset_mode must be SAME_STEP, or NEXT_STEP without life_loss, got {mode}"
        )
    clip = bool(ale_kwargs.pop("reward_clipping", True))
    games = _make_native(num_envs, {**_settings_of(game), **ale_kwargs})
    return AtariGames(games, mode, life_loss, clip)


def _settings_of(game: object) -> dict[str, Any]:
    """Return the arguments of `AtariVectorEnv` that a game's name or id stands for."""
    specs = {k: s.kwargs for k, s in gymnasium.registry.items() if "ale_py" in str(s.entry_point)}
    names = {kwargs["game"] for kwargs in specs.values() if "game" in kwargs}
    if isinstance(game, str) and game in names:
        return {"game": game}
    if isinstance(game, str) and game in specs:
        return {key: specs[game][key] for key in _FROM_ID if key in specs[game]}
    close = difflib.get_close_matches(str(game), [*names, *specs], 1)
    raise ValueError(
        f"game must be a name such as 'ms_pacman' or an id such as 'ALE/MsPacman-v5', got {game!r}"
        + (f"; did you mean {close[0]!r}?" if close else "")
    )


def _make_native(num_envs: int, settings: dict[str, object]) -> VectorEnv:
    """Make an `AtariVectorEnv` that reports true last observations and unclipped rewards."""
    native = checks.require("ale_py.vector_env", "atari").AtariVectorEnv
    for name, fault in (("episodic_life", "restarts the game"), ("life_loss_info", "gives junk")):
        if settings.pop(name, False):
            raise ValueError(f"{name}=True {fault} at each lost life; use life_loss=True instead")
    for name in ("stack_num", "img_height", "img_width"):
        if name in settings:  # ALE hangs on 0
            settings[name] = checks.integer(name, settings[name])
    shared = dict(VectorEnv.metadata)
    try:
        # Next-step is the mode in which ALE reports a game's true last observation and info.
        games = native(
            num_envs=num_envs, reward_clipping=False, autoreset_mode="NextStep", **settings
        )
    finally:  # ALE writes its mode into the dict that all other vector envs inherit
        VectorEnv.metadata.clear()
        VectorEnv.metadata.update(shared)
    ale.AleDialect(games).check_setup(AutoresetMode.NEXT_STEP, ())
    return games


class WholeGamesDialect(TrustedDialect):
    """`make_atari`, whose scores are unclipped and run over all the lives of a game."""

    knows_true_scores = True

    def scored(self, step: VectorStep) -> tuple[np.ndarray, np.ndarray | None]:
        # From the env itself, as a wrapper may have dropped or reshaped the info.
        return self.base._raw_reward, self.base._game_over


class AtariGames(BaseVectorEnv):
    """Atari games on ALE's threads. It is also a context manager.

    ALE itself always runs next-step. For same-step mode, `step` restarts each finished game through
    a `reset_mask`. A lost life restarts nothing: its final observation is also the next first one.
    """

    _step_dialect = WholeGamesDialect

    def __init__(self, games: VectorEnv, mode: AutoresetMode, life_loss: bool, clip: bool) -> None:
        action_space = games.single_action_space
        super().__init__(games.num_envs, games.single_observation_space, action_space, {}, mode)
        self._native = ale.AleDialect(games)
        self._life_loss = life_loss
        self._clip = clip
        self._action = spec_of("actions", action_space, (self.num_envs,))
        self._owner = os.getpid()
        self._lives = np.zeros(self.num_envs, np.int32)
        # What the last step counts for in scores, which `WholeGamesDialect` reads.
        self._raw_reward = np.zeros(self.num_envs)
        self._game_over: np.ndarray | None = None

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Restart games.

        Args:
            seed: One for each game, or one integer, from which game `i` gets `seed + i`.
            options: Its `reset_mask`, `[N]` bool, picks the games to restart. The default is all.

        Returns:
            The observations of all games, and their info.
        """
        seeds, _ = self._reset_arguments(seed, options)
        mask = np.zeros(self.num_envs, bool)
        mask[list(seeds)] = True
        # ALE takes a seed for each game that it restarts, and -1 for none.
        ale_seeds = np.array([-1 if s is None else s % ale.SEED_LIMIT for s in seeds.values()], int)
        self._ready = False
        obs, info = self._native.base.reset(seed=ale_seeds, options={"reset_mask": mask})
        self._lives = info["lives"].copy()
        self._ready = True
        return obs, info

    def step(
        self, actions: ArrayLike
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Play four frames of every game.

        Args:
            actions: `[N]`, one for each game.

        Returns:
            `obs, reward, terminated, truncated, info`, each with one entry for each game.
        """
        self._check_ready()
        actions = np.ascontiguousarray(self._action.convert(actions))
        self._native.check_actions(actions)
        self._ready = False
        obs, reward, terminated, truncated, info = self._native.base.step(actions)
        raw_reward = reward.astype(np.float64)
        game_over = terminated | truncated
        info["raw_reward"] = raw_reward.copy()
        info["game_over"] = game_over.copy()
        ended = game_over
        if self._life_loss:
            # Some games linger on 0 lives before they end, and that is one loss, not two.
            lost = (info["lives"] < self._lives) & (info["lives"] > 0)
            terminated = terminated | lost
            ended = game_over | lost
        if self.autoreset_mode is AutoresetMode.SAME_STEP and np.count_nonzero(ended):
            obs = self._autoreset(obs, info, ended, game_over)
        self._lives = info["lives"].copy()
        self._raw_reward = raw_reward
        self._game_over = game_over if np.count_nonzero(game_over) else None
        self._ready = True
        reward = np.sign(raw_reward) if self._clip else raw_reward.copy()
        return obs, reward, terminated, truncated, info

    def _autoreset(
        self, obs: np.ndarray, info: dict[str, Any], ended: np.ndarray, game_over: np.ndarray
    ) -> np.ndarray:
        """Put the endings into `info`, restart the games that are over, and return the new obs."""
        finals: list[Final] = [(lane, obs[lane].copy(), {}) for lane in ended.nonzero()[0].tolist()]
        final_info = {}
        for key, value in info.items():
            final_info[key] = value * ended
            final_info[f"_{key}"] = ended.copy()
        if game_over.any():
            obs, reset_info = self._native.base.reset(options={"reset_mask": game_over})
            for key, value in reset_info.items():
                info[key] = np.where(game_over, value, info[key])
        self._add_finals(info, finals)
        info["final_info"] = final_info
        return obs

    def close_extras(self, **kwargs: Any) -> None:
        """End ALE's threads."""
        if os.getpid() == self._owner:
            vars(self).pop("_native", None)

    def _check_open(self) -> None:
        super()._check_open()
        if os.getpid() != self._owner:
            raise RuntimeError(
                "this env was made before the process forked, which left ALE's threads behind; "
                "call make_atari in the child"
            )
