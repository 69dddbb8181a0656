"""An environment whose episodes follow a script."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from envtools._data import checks

_ENDINGS = {"terminated": (True, False), "truncated": (False, True), "both": (True, True)}


class ScriptedEnv(gymnasium.Env[np.ndarray, Any]):
    """Plays episodes of known lengths, endings and rewards, whatever the actions are.

    The observation is `[episode, step]` as float32, so every row of data can be traced to its
    step, and the info is `{"step": step}`. The script repeats when it runs out. A reset with a
    seed goes back to episode 0.

    Args:
        lengths: The length of each episode, or one length for all.
        endings: `"terminated"`, `"truncated"` or `"both"`, for all episodes or for each in turn.
        rewards: One number for all steps, a list of rewards for each episode of `lengths`, or a
            function of `(episode, step)`.

    Examples:
        >>> env = ScriptedEnv([2, 1], endings=["truncated", "terminated"], rewards=[[1, 4], [100]])
        >>> env.reset()[0], env.step(0)[:4]
        (array([0., 0.], dtype=float32), (array([0., 1.], dtype=float32), 1.0, False, False))
    """

    def __init__(
        self,
        lengths: int | Sequence[int],
        *,
        endings: str | Sequence[str] = "terminated",
        rewards: float | Sequence[Sequence[float]] | Callable[[int, int], float] = 1.0,
    ) -> None:
        self._lengths = [checks.integer("lengths", n) for n in np.ravel(lengths).tolist()]
        self._endings = np.atleast_1d(np.array(endings, object)).tolist()
        if not self._lengths:
            raise ValueError(f"lengths must name at least one episode, got {lengths!r}")
        if not self._endings or any(ending not in list(_ENDINGS) for ending in self._endings):
            raise ValueError(f"endings must be among {list(_ENDINGS)}, got {endings!r}")
        self._rewards = rewards if callable(rewards) else _reward_table(rewards, self._lengths)
        self.metadata = {"render_modes": []}
        self.observation_space = spaces.Box(0, 2**24, (2,), np.float32)
        self.action_space = spaces.Discrete(2)
        self._episode = -1
        self._step = 0
        self._running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Begin the next episode of the script, or the first if a seed is given."""
        super().reset(seed=seed)
        self._episode = 0 if seed is not None else self._episode + 1
        self._step = 0
        self._running = True
        return self._observe(), {"step": 0}

    def step(self, action: object) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Play the script's next step."""
        if not self._running:
            raise ResetNeeded("call reset() before the first step, and after an episode's end")
        episode = self._episode
        line = self._episode % len(self._lengths)
        rewards = self._rewards
        reward = rewards(episode, self._step) if callable(rewards) else rewards[line][self._step]
        self._step += 1
        self._running = self._step < self._lengths[line]
        ending = self._endings[episode % len(self._endings)]
        terminated, truncated = (False, False) if self._running else _ENDINGS[ending]
        return self._observe(), float(reward), terminated, truncated, {"step": self._step}

    def _observe(self) -> np.ndarray:
        return np.array([self._episode, self._step], np.float32)


def _reward_table(rewards: Any, lengths: list[int]) -> list[np.ndarray]:
    if not isinstance(rewards, (list, tuple)) and np.ndim(rewards) == 0:
        return [np.broadcast_to(checks.numeric("rewards", rewards), n) for n in lengths]
    table = [checks.numeric("rewards", row).copy() for row in rewards]
    if [row.shape for row in table] != [(n,) for n in lengths]:
        raise ValueError(
            f"rewards must hold one list for each episode, of lengths {lengths}, "
            f"got {checks.brief(rewards)}"
        )
    return table
