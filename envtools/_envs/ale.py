"""The dialect of ale-py's native vector env, with all of ALE's quirks."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from envtools._data import checks
from envtools._envs.dialect import TrustedDialect
from envtools._envs.info import Info

SEED_LIMIT = 2**31  # ALE's seeds are signed 32-bit integers
_LIFE_LOSS = (
    "life_loss_info=True makes ALE set terminated without starting a new episode, so its steps "
    "cannot be told from autoreset filler; use envtools.make_atari(game, num_envs, life_loss=True)"
)


class AleDialect(TrustedDialect):
    """ale-py's `AtariVectorEnv`. It refuses the settings that cannot be recorded.

    `life_loss_info` shows only in the spec, which an env has if `gymnasium.make_vec` built it.
    Otherwise the frame counters give it away at the first lost life, before any row is wrong.
    """

    _last_info: Info = {}  # noqa: RUF012 (replaced, never written to)

    def seed(self, seed: int) -> int:
        return seed % (SEED_LIMIT - self.base.num_envs)  # game i gets seed + i

    def check_setup(self, mode: AutoresetMode, info_keys: Collection[str]) -> None:
        super().check_setup(mode, info_keys)
        base = self.base
        if base.batch_size != base.num_envs:
            raise ValueError(
                f"batch_size={base.batch_size} with num_envs={base.num_envs} makes ALE return "
                "other games on every step, so a lane is not one game; leave batch_size at 0"
            )
        if base.spec is not None and base.spec.kwargs.get("life_loss_info"):
            raise ValueError(_LIFE_LOSS)
        stale = {"lives", "frame_number", "episode_frame_number"}.intersection(info_keys)
        if mode is AutoresetMode.SAME_STEP and stale:
            raise ValueError(
                f"info_keys has {sorted(stale)}, which same-step ALE reports only for the new game "
                "where one has ended; build the env with autoreset_mode=AutoresetMode.NEXT_STEP"
            )

    def check_actions(self, actions: object) -> None:
        """Raise for a discrete action that is out of range, on which ALE would hang."""
        space = self.base.single_action_space
        # A wrapper with an action space of its own turns these actions into others.
        if isinstance(space, spaces.Discrete) and self.env.single_action_space is space:
            chosen = checks.numeric("action", actions, (self.base.num_envs,)).tolist()
            if min(chosen) < 0 or max(chosen) >= space.n:
                raise ValueError(f"action must lie in {space}, got {chosen}")

    def check_info(self, info: Info, restarted: np.ndarray | None) -> None:
        """Check that each lane that should have begun a new game on this step did."""
        if restarted is not None:
            for lane in restarted.nonzero()[0].tolist():
                start = _game_start(info, lane)
                if start is not None and start == _game_start(self._last_info, lane):
                    raise ValueError(_LIFE_LOSS)
        self._last_info = info


def _game_start(info: Info, lane: int) -> int | None:
    """Return the frame at which a lane's game began, unless a wrapper has dropped the counters."""
    try:
        if isinstance(info, Mapping):
            return info["frame_number"][lane] - info["episode_frame_number"][lane]
        return info[lane]["frame_number"] - info[lane]["episode_frame_number"]
    except KeyError:
        return None
