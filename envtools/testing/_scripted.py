"""Envs whose episodes follow a script, whatever the actions are.

`ScriptedEnv` plays a user's script, to test code that handles data. `ProbeEnv` plays one of ours,
whose true values are known, to test what an agent learns.
"""

from __future__ import annotations

import re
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
        return np.array([self._episode, 0], np.float32), {"step": 0}

    def step(self, action: object) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Play the script's next step."""
        if not self._running:
            raise ResetNeeded("call reset() before the first step, and after an episode's end")
        line = self._episode % len(self._lengths)
        if callable(self._rewards):
            reward = self._rewards(self._episode, self._step)
        else:
            reward = self._rewards[line][self._step]
        self._step += 1
        self._running = self._step < self._lengths[line]
        ending = self._endings[self._episode % len(self._endings)]
        terminated, truncated = (False, False) if self._running else _ENDINGS[ending]
        obs = np.array([self._episode, self._step], np.float32)
        return obs, float(reward), terminated, truncated, {"step": self._step}


def _reward_table(rewards: Any, lengths: list[int]) -> list[np.ndarray]:
    """Return the `[length]` rewards of each episode, from one number or from lists."""
    if not isinstance(rewards, (list, tuple)) and np.ndim(rewards) == 0:
        return [np.broadcast_to(checks.numeric("rewards", rewards), n) for n in lengths]
    table = [checks.numeric("rewards", row).copy() for row in rewards]
    if [row.shape for row in table] != [(n,) for n in lengths]:
        raise ValueError(
            f"rewards must hold one list for each episode, of lengths {lengths}, "
            f"got {checks.brief(rewards)}"
        )
    return table


# Each probe's episodes, which repeat in order. A letter is a state, and a digit is the reward for
# the step between two states. An episode terminates, unless "!" marks a time limit. So in "a1b!",
# `a` pays 1 and is truncated, with `b` as its final observation.
#
# The state `z` pays nothing and leads to itself. It keeps episodes apart, and is the final
# observation wherever that should not matter, so no value rests on an unseen state.
#
# No script's first episode is cut after one step, which Gymnasium's `check_env` refuses, or ends on
# the observation that the second begins with, which a recorder takes for an overwritten one.
PROBES = {
    # Only the middle step pays. The two episodes are twins, whose values any fault changes alike.
    "Reward": "z0z a0b1c0z z0z d0e1f0z",
    # Only the last of six steps pays, which is further than most n-step windows reach.
    "Discount": "z0z a0b0c0d0e0f1z",
    # `a` and `c` both lead to `b`, but `a` does so at a time limit. The next episode begins in `b`,
    # so it makes no difference whether the final or the reset observation is used.
    "TimeLimit": "z0z a1b! b1z c1b1z",
    # `a` terminates in a state that is worth something elsewhere.
    "Terminal": "a0b z0z b1z z0z",
    # `a` and `b` end in a worthless state, and the next episode begins in one that pays.
    "ResetObservation": "z0z a0z! c1z b0z c1z",
    # `a` and `b` pay the same, but `a` is also a final observation, from which filler starts.
    "Filler": "a1z c0a z0z b1z d0a! z0z",
    # `m` pays after `a` and `c`, but not after `b` and `d`. As no critic can foresee that, it also
    # shows a trace that carries advantages across an ending, which would otherwise add up to 0.
    "NextEpisode": "a0z m1z b0z m0z c0z! m1z d0z! m0z z0z",
    # One lane plays the first half while its neighbour plays the second, in which nothing pays.
    # The halves have as many steps and episodes, so filler keeps them side by side too.
    "Lanes": "m1n1z m0n0z b0c1z b0c1z b0c1z c1z  e0z0z f0z0z d0z! z0z0z z0z0z z0z0z",
    # One state, which only time limits end. Its one value is easy to read off a training log.
    "Endless": "a1a1a!",
}

# A step in that notation: its state, its reward, the next state, and "" if it terminates there.
_STEP = re.compile(r"([a-z])(\d)(?=([a-z])(\S?))")
_OBS_SIZE = 8


def states_of(script: str) -> list[str]:
    """Return a script's states, in the order of their observations."""
    return sorted(set(filter(str.isalpha, script)))


class ProbeEnv(gymnasium.Env[np.ndarray, Any]):
    """A tiny env whose true values are known, whatever the policy does.

    Each of its states is observed as a one-hot float32 vector of size 8. It is registered as
    `envtools/Probe<name>-v0`, and with continuous actions as `envtools/Probe<name>Continuous-v0`.
    So a script that takes an env id can run on `envtools.testing:envtools/ProbeEndless-v0`
    unchanged. Its logged mean value, or Q-value, should settle at the figure below.

    | Probe | The fault that it shows | Mean value, gamma 0.5 | gamma 0.99 |
    |---|---|---|---|
    | `Endless` | A time limit taken for an ending, or learned filler | 2.00 | 100.00 |
    | `Reward` | Rewards that are off by a step | 0.38 | 0.50 |
    | `Discount` | A wrong discount | 0.28 | 0.84 |
    | `TimeLimit` | A time limit taken for an ending, or bootstrapped wrongly | 1.00 | 1.20 |
    | `Terminal` | A bootstrap from a terminal state | 0.25 | 0.25 |
    | `ResetObservation` | A bootstrap from the reset observation | 0.40 | 0.40 |
    | `Filler` | Autoreset filler that is learned from | 0.42 | 0.50 |
    | `NextEpisode` | Returns or traces that run into the next episode | 0.22 | 0.22 |
    | `Lanes` | Lanes that leak | 0.36 | 0.45 |

    Start with `Endless`, which has one state: either fault gives under 1.5 at gamma 0.5. In the
    others a fault moves only some states, so compare each of `observations` with `values`.

    Args:
        name: One of the probes above, such as `"TimeLimit"`.
        continuous: Actions are one number from -1 to 1, in place of `Discrete(2)`.

    Examples:
        >>> env = ProbeEnv("TimeLimit")
        >>> env.observations.shape, env.values(gamma=0.5)
        ((4, 8), array([1.5, 1. , 1.5, 0. ]))
    """

    _scripts = PROBES

    def __init__(self, name: str, *, continuous: bool = False) -> None:
        checks.choice("name", name, tuple(self._scripts))
        self.metadata = {"render_modes": []}
        self.observation_space = spaces.Box(0, 1, (_OBS_SIZE,), np.float32)
        self.action_space = spaces.Discrete(2)
        if checks.flag("continuous", continuous):
            self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self._episodes = self._scripts[name].split()
        self._visits = _STEP.findall(self._scripts[name])
        self._states = states_of(self._scripts[name])
        # The episode with which every second lane begins.
        self._second_start = len(self._episodes) // 2 if name == "Lanes" else 0
        self._episode: int | None = None  # the first reset decides where the script begins
        self._rest = ""  # the script of the running episode, from the present state on

    @property
    def observations(self) -> np.ndarray:
        """`[S, 8]`: the observation of each state."""
        return np.eye(len(self._states), _OBS_SIZE, dtype=np.float32)

    def values(self, gamma: float) -> np.ndarray:
        """Work out the true values.

        Args:
            gamma: The discount, below 1.

        Returns:
            `[S]`: the value of each of `observations`.
        """
        gamma = checks.real("gamma", gamma, high=0.9999)
        # The Bellman equation of each state, summed over its visits.
        size = len(self._states)
        visits = np.zeros(size)
        rewards = np.zeros(size)
        moves = np.zeros((size, size))  # to a state whose value counts
        for state, reward, next_state, bootstraps in self._visits:
            i = self._states.index(state)
            visits[i] += 1
            rewards[i] += int(reward)
            moves[i, self._states.index(next_state)] += bool(bootstraps)
        return np.linalg.solve(np.diag(visits) - gamma * moves, rewards) + 0.0  # no -0.0

    def mean_value(self, gamma: float) -> float:
        """Say what a right agent's logged value, or Q-value, should be.

        Args:
            gamma: The discount, below 1.

        Returns:
            The mean of the true values over many steps.
        """
        visited = [self._states.index(state) for state, *_ in self._visits]
        return float(self.values(gamma)[visited].mean())

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Begin the script's next episode, or its first if a seed is given."""
        super().reset(seed=seed)
        if self._episode is None or seed is not None:
            lane = int(self.np_random.integers(2)) if seed is None else seed  # lane i has seed + i
            self._episode = lane % 2 * self._second_start
        self._rest = self._episodes[self._episode]
        return self.observations[self._states.index(self._rest[0])], {}

    def step(self, action: object) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Play the script's next step."""
        if self._episode is None or not _STEP.match(self._rest):
            raise ResetNeeded("call reset() before the first step, and after an episode's end")
        reward = float(self._rest[1])
        self._rest = self._rest[2:]
        state, after = self._rest[0], self._rest[1:]
        if after in ("", "!"):  # and not in `reset`, so that a second reset skips no episode
            self._episode = (self._episode + 1) % len(self._episodes)
        return self.observations[self._states.index(state)], reward, after == "", after == "!", {}


for _name in PROBES:
    for _suffix in ("", "Continuous"):
        gymnasium.register(
            f"envtools/Probe{_name}{_suffix}-v0",
            entry_point="envtools.testing:ProbeEnv",
            kwargs={"name": _name, "continuous": bool(_suffix)},
        )
