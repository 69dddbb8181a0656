"""Guards for ale-py's native vector env."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envtools._data import checks

_LIFE_LOSS = (
    "life_loss_info=True makes ALE set terminated without starting a new episode, so its steps "
    "cannot be told from autoreset filler; use envtools.make_atari(game, num_envs, life_loss=True)"
)


def is_ale(env: Any) -> bool:
    """Tell whether `env` is an `AtariVectorEnv`, without importing ale-py."""
    module = sys.modules.get("ale_py.vector_env")
    return module is not None and isinstance(env, module.AtariVectorEnv)


def ale_seed(seed: int, num_envs: int) -> int:
    """Fold a seed so that it and the seeds of the other lanes fit ALE's signed 32 bits."""
    return seed % (2**31 - num_envs)


def refuse_batches(base: Any) -> None:
    """Raise unless row `i` of every batch is game `i`."""
    if base.batch_size != base.num_envs:
        raise ValueError(
            f"batch_size={base.batch_size} with num_envs={base.num_envs} makes ALE return other "
            "games on every step, so a lane is not one game; leave batch_size at 0"
        )


def check_actions(base: Any, actions: Any) -> None:
    """Raise for a discrete action that is out of range, on which ALE would hang."""
    if not base.continuous:
        chosen = checks.numeric("action", actions, (base.num_envs,)).tolist()
        if min(chosen) < 0 or max(chosen) >= base.single_action_space.n:
            raise ValueError(f"action must lie in {base.single_action_space}, got {chosen}")


class AleGuard:
    """Refuses the ALE settings that cannot be recorded.

    `life_loss_info` shows only in the spec, which an env has if `gymnasium.make_vec` built it.
    Otherwise the frame counters give it away at the first lost life, before any row is wrong.
    """

    def __init__(self, base: Any, mode: AutoresetMode, info_keys: list[str]) -> None:
        refuse_batches(base)
        if base.spec is not None and base.spec.kwargs.get("life_loss_info"):
            raise ValueError(_LIFE_LOSS)
        self._same_step = mode is AutoresetMode.SAME_STEP
        stale = {"lives", "frame_number", "episode_frame_number"}.intersection(info_keys)
        if self._same_step and stale:
            raise ValueError(
                f"info_keys has {sorted(stale)}, which same-step ALE reports only for the new game "
                "where one has ended; build the env with autoreset_mode=AutoresetMode.NEXT_STEP"
            )
        self._last_info: Any = None

    def after_reset(self, info: Any) -> None:
        self._last_info = info

    def after_step(self, info: Any, ended: np.ndarray | None, filler: np.ndarray | None) -> None:
        """Check that each lane that should have begun a new game on this step did."""
        restarted = ended if self._same_step else filler
        for lane in () if restarted is None else restarted.nonzero()[0].tolist():
            start = _game_start(info, lane)
            if start is not None and start == _game_start(self._last_info, lane):
                raise ValueError(_LIFE_LOSS)
        self._last_info = info


def _game_start(info: Any, lane: int) -> int | None:
    """Return the frame at which a lane's game began, unless a wrapper has dropped the counters."""
    try:
        if isinstance(info, list):
            return info[lane]["frame_number"] - info[lane]["episode_frame_number"]
        return info["frame_number"][lane] - info["episode_frame_number"][lane]
    except KeyError:
        return None
