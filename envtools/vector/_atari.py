"""`make_atari`: ale-py's native vector env, with its traps taken out."""

from __future__ import annotations

import difflib
import os
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envtools._data import checks
from envtools._recording import ale
from envtools._recording.modes import parse_mode
from envtools._recording.spaces import space_spec
from envtools.vector._base import BaseVectorEnv, Final

_FROM_ID = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")


def make_atari(
    game: str, num_envs: int, *, life_loss: bool = False, **ale_kwargs: Any
) -> AtariGames:
    """Make Atari games with the standard preprocessing: 4x84x84 stacks, and 4 frames a step.

    Rewards are clipped to [-1, 1]. `info["raw_reward"]` is not, and `info["game_over"]` marks the
    end of a whole game; `Collector.pop_episodes` goes by those two.

    Args:
        game: A name such as `"pong"`, or an id such as `"ALE/Pong-v5"`. An id brings its
            registered settings, which for v5 means sticky actions.
        num_envs: How many games to run.
        life_loss: Make a lost life end the episode as `terminated`, while the game plays on.
        **ale_kwargs: Passed to ale-py's `AtariVectorEnv`. `autoreset_mode` is same-step by default.
    """
    native = checks.require("ale_py.vector_env", "atari").AtariVectorEnv
    num_envs = checks.integer("num_envs", num_envs)
    life_loss = checks.flag("life_loss", life_loss)
    mode = parse_mode(ale_kwargs.pop("autoreset_mode", AutoresetMode.SAME_STEP))
    if mode is AutoresetMode.DISABLED or (life_loss and mode is AutoresetMode.NEXT_STEP):
        raise ValueError(
            f"autoreset_mode must be SAME_STEP, or NEXT_STEP without life_loss, got {mode}"
        )
    for name, fault in (("episodic_life", "restarts the game"), ("life_loss_info", "gives junk")):
        if ale_kwargs.pop(name, False):
            raise ValueError(f"{name}=True {fault} at each lost life; use life_loss=True instead")
    for name in ("stack_num", "img_height", "img_width"):
        if name in ale_kwargs:  # ALE hangs on 0
            ale_kwargs[name] = checks.integer(name, ale_kwargs[name])
    clip = bool(ale_kwargs.pop("reward_clipping", True))
    settings = {**_settings_of(game), **ale_kwargs}

    shared = dict(VectorEnv.metadata)
    try:
        # Next-step is the mode in which ALE reports a game's true last observation and info.
        games = native(
            num_envs=num_envs, reward_clipping=False, autoreset_mode="NextStep", **settings
        )
    finally:  # ALE writes its mode into the dict that all other vector envs inherit
        VectorEnv.metadata.clear()
        VectorEnv.metadata.update(shared)
    ale.refuse_batches(games)
    return AtariGames(games, mode, life_loss, clip)


def scored(base: Any, reward: np.ndarray, ended: np.ndarray | None) -> tuple[np.ndarray, Any]:
    """Return what a step counts for in scores: on Atari, unclipped rewards and whole games."""
    return base._game_outcome if type(base) is AtariGames else (reward, ended)


def _settings_of(game: Any) -> dict[str, Any]:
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


class AtariGames(BaseVectorEnv):
    """Atari games on ALE's threads. It is also a context manager."""

    def __init__(self, games: Any, mode: AutoresetMode, life_loss: bool, clip: bool) -> None:
        observation_space, action_space = games.single_observation_space, games.single_action_space
        super().__init__(games.num_envs, observation_space, action_space, {}, mode)
        self._games, self._life_loss, self._clip = games, life_loss, clip
        self._action = space_spec("actions", action_space, (self.num_envs,))
        self._owner = os.getpid()
        self._lives = np.zeros(self.num_envs, np.int32)
        # The last step's raw rewards, and a mask of the games that it ended, or None.
        self._game_outcome: tuple[np.ndarray, np.ndarray | None] = np.zeros(self.num_envs), None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Restart all games, or those of `options["reset_mask"]`. Game `i` gets `seed + i`."""
        seeds, _ = self._reset_arguments(seed, options)
        self._check_process()
        mask = np.zeros(self.num_envs, bool)
        mask[list(seeds)] = True
        folded = np.array([-1 if s is None else s % 2**31 for s in seeds.values()], np.int64)
        self._ready = False
        obs, info = self._games.reset(seed=folded, options={"reset_mask": mask})
        self._lives = info["lives"].copy()
        self._ready = True
        return obs, info

    def step(self, actions: Any) -> Any:
        """Play four frames of every game."""
        self._check_ready()
        self._check_process()
        actions = np.ascontiguousarray(self._action.convert(actions))
        ale.check_actions(self._games, actions)
        self._ready = False
        obs, reward, terminated, truncated, info = self._games.step(actions)
        raw, over = reward.astype(np.float64), terminated | truncated
        info["raw_reward"], info["game_over"] = raw.copy(), over.copy()
        ended = over
        if self._life_loss:
            # Some games linger on 0 lives before they end, and that is one loss, not two.
            lost = (info["lives"] < self._lives) & (info["lives"] > 0)
            terminated, ended = terminated | lost, over | lost
        any_over = bool(np.count_nonzero(over))
        if self.autoreset_mode is AutoresetMode.SAME_STEP and np.count_nonzero(ended):
            finals: list[Final] = [(i, obs[i].copy(), {}) for i in ended.nonzero()[0].tolist()]
            final_info = {}
            for key, value in info.items():
                final_info[key], final_info[f"_{key}"] = value * ended, ended.copy()
            if any_over:
                obs, restarted = self._games.reset(options={"reset_mask": over})
                info.update({key: np.where(over, new, info[key]) for key, new in restarted.items()})
            self._add_finals(info, finals)
            info["final_info"] = final_info
        self._lives = info["lives"].copy()
        self._game_outcome = raw, over if any_over else None
        self._ready = True
        return obs, np.sign(raw) if self._clip else raw.copy(), terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        """End ALE's threads."""
        if os.getpid() == self._owner:
            self._games = None

    def _check_process(self) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError(
                "this env was made before the process forked, which left ALE's threads behind; "
                "call make_atari in the child"
            )
