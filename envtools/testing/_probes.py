"""Probe envs: tiny scripts whose true values are known, each of which shows one fault.

Each state is a letter. The state `z` pays nothing and leads to itself. It keeps episodes apart, and
is the final observation wherever that should not matter, so no value rests on an unseen state.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from envtools._data import checks

OBS_SIZE = 8


class Episode(NamedTuple):
    """`states` has one letter more than there are `rewards`: the final observation."""

    states: str
    rewards: tuple[int, ...]
    truncated: bool = False


class Script(NamedTuple):
    """Episodes that repeat in order."""

    episodes: tuple[Episode, ...]
    second_start: int = 0  # the episode with which every second lane begins


_REST = Episode("zz", (0,))

# No script's first episode is cut after one step, which Gymnasium's `check_env` refuses, or ends on
# the observation that the second begins with, which a recorder takes for an overwritten one.
SCRIPTS = {
    # Only the middle step pays. The two episodes are twins, whose values any fault changes alike.
    "Reward": Script((_REST, Episode("abcz", (0, 1, 0)), _REST, Episode("defz", (0, 1, 0)))),
    # Only the last of six steps pays, which is further than most n-step windows reach.
    "Discount": Script((_REST, Episode("abcdefz", (0, 0, 0, 0, 0, 1)))),
    # `a` and `c` both lead to `b`, but `a` does so at a time limit. The next episode begins in `b`,
    # so it makes no difference whether the final or the reset observation is used.
    "TimeLimit": Script(
        (
            _REST,
            Episode("ab", (1,), truncated=True),
            Episode("bz", (1,)),
            Episode("cbz", (1, 1)),
        )
    ),
    # `a` terminates in a state that is worth something elsewhere.
    "Terminal": Script((Episode("ab", (0,)), _REST, Episode("bz", (1,)), _REST)),
    # `a` and `b` end in a worthless state, and the next episode begins in one that pays.
    "ResetObservation": Script(
        (
            _REST,
            Episode("az", (0,), truncated=True),
            Episode("cz", (1,)),
            Episode("bz", (0,)),
            Episode("cz", (1,)),
        )
    ),
    # `a` and `b` pay the same, but `a` is also a final observation, from which filler starts.
    "Filler": Script(
        (
            Episode("az", (1,)),
            Episode("ca", (0,)),
            _REST,
            Episode("bz", (1,)),
            Episode("da", (0,), truncated=True),
            _REST,
        )
    ),
    # `m` pays after `a` and `c`, but not after `b` and `d`. As no critic can foresee that, it also
    # shows a trace that carries advantages across an ending, which would otherwise add up to 0.
    "NextEpisode": Script(
        (
            Episode("az", (0,)),
            Episode("mz", (1,)),
            Episode("bz", (0,)),
            Episode("mz", (0,)),
            Episode("cz", (0,), truncated=True),
            Episode("mz", (1,)),
            Episode("dz", (0,), truncated=True),
            Episode("mz", (0,)),
            _REST,
        )
    ),
    # One lane plays the first half while its neighbour plays the second, in which nothing pays.
    # The halves have as many steps and episodes, so filler keeps them side by side too.
    "Lanes": Script(
        (
            Episode("mnz", (1, 1)),
            Episode("mnz", (0, 0)),
            *[Episode("bcz", (0, 1))] * 3,
            Episode("cz", (1,)),
            Episode("ezz", (0, 0)),
            Episode("fzz", (0, 0)),
            Episode("dz", (0,), truncated=True),
            *[Episode("zzz", (0, 0))] * 3,
        ),
        second_start=6,
    ),
    # One state, which only time limits end. Its one value is easy to read off a training log.
    "Endless": Script((Episode("aaa", (1, 1), truncated=True),)),
}

# `m` pays after `a` and not after `b`, so the gap between their values is the decay of the agent's
# trace. As that differs among right agents, only `check_agent` plays this script.
ALL_SCRIPTS = SCRIPTS | {"Trace": Script((_REST, Episode("amz", (0, 1)), Episode("bmz", (0, 0))))}


class ProbeEnv(gymnasium.Env[np.ndarray, Any]):
    """A tiny env whose true values are known, whatever the policy does.

    Each of its states is observed as a one-hot float32 vector of size 8. It is registered as
    `envtools/Probe<name>-v0`, and with continuous actions as `envtools/Probe<name>Continuous-v0`.

    Args:
        name: The fault to show: `"Reward"`, `"Discount"`, `"TimeLimit"`, `"Terminal"`,
            `"ResetObservation"`, `"Filler"`, `"NextEpisode"`, `"Lanes"` or `"Endless"`.
        continuous: Actions are one number from -1 to 1, in place of `Discrete(2)`.

    Examples:
        >>> env = ProbeEnv("TimeLimit")
        >>> env.observations.shape, env.values(gamma=0.5)
        ((4, 8), array([1.5, 1. , 1.5, 0. ]))
    """

    _scripts = SCRIPTS

    def __init__(self, name: str, *, continuous: bool = False) -> None:
        checks.choice("name", name, tuple(self._scripts))
        self.metadata = {"render_modes": []}
        self.observation_space = spaces.Box(0, 1, (OBS_SIZE,), np.float32)
        self.action_space = spaces.Discrete(2)
        if checks.flag("continuous", continuous):
            self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self._script = self._scripts[name]
        self._states = states_of(name)
        self._episode: int | None = None  # the first reset decides where the script begins
        self._step: int | None = None  # None between episodes

    @property
    def observations(self) -> np.ndarray:
        """`[S, 8]`: the observation of each state."""
        return np.eye(len(self._states), OBS_SIZE, dtype=np.float32)

    def values(self, gamma: float) -> np.ndarray:
        """Work out the true values.

        Args:
            gamma: The discount, below 1.

        Returns:
            `[S]`: the value of each of `observations`.
        """
        gamma = checks.real("gamma", gamma, high=0.9999)
        visits, rewards, moves = self._counts()
        # The Bellman equation of each state, summed over its visits.
        return np.linalg.solve(np.diag(visits) - gamma * moves, rewards) + 0.0  # no -0.0

    def mean_value(self, gamma: float) -> float:
        """Say what a right agent's logged value, or Q-value, should be.

        Args:
            gamma: The discount, below 1.

        Returns:
            The mean of the true values over many steps.
        """
        visits, _, _ = self._counts()
        return float(np.average(self.values(gamma), weights=visits))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Begin the script's next episode, or its first if a seed is given."""
        super().reset(seed=seed)
        if self._episode is None or seed is not None:
            self._episode = self._first_episode(seed)
        self._step = 0
        return self._observe(self._script.episodes[self._episode].states[0]), {}

    def step(self, action: object) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Play the script's next step."""
        if self._episode is None or self._step is None:
            raise ResetNeeded("call reset() before the first step, and after an episode's end")
        episode = self._script.episodes[self._episode]
        reward = float(episode.rewards[self._step])
        self._step += 1
        obs = self._observe(episode.states[self._step])
        ended = self._step == len(episode.rewards)
        if ended:  # and not in `reset`, so that a second reset skips no episode
            self._episode = (self._episode + 1) % len(self._script.episodes)
            self._step = None
        return obs, reward, ended and not episode.truncated, ended and episode.truncated, {}

    def _first_episode(self, seed: int | None) -> int:
        lane = int(self.np_random.integers(2)) if seed is None else seed  # lane i has seed + i
        return lane % 2 * self._script.second_start

    def _observe(self, state: str) -> np.ndarray:
        obs = np.zeros(OBS_SIZE, np.float32)
        obs[self._states.index(state)] = 1
        return obs

    def _counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sum each state's visits, rewards, and moves to a state whose value counts."""
        size = len(self._states)
        visits = np.zeros(size)
        rewards = np.zeros(size)
        moves = np.zeros((size, size))
        for episode in self._script.episodes:
            path = [self._states.index(state) for state in episode.states]
            for t, reward in enumerate(episode.rewards):
                visits[path[t]] += 1
                rewards[path[t]] += reward
                if episode.truncated or t + 1 < len(episode.rewards):
                    moves[path[t], path[t + 1]] += 1
        return visits, rewards, moves


def states_of(name: str) -> str:
    """Return a probe's states, in the order of their observations."""
    return "".join(
        sorted({state for episode in ALL_SCRIPTS[name].episodes for state in episode.states})
    )


def register() -> None:
    """Make the probes known to `gymnasium.make`."""
    for name in SCRIPTS:
        for suffix, continuous in (("", False), ("Continuous", True)):
            gymnasium.register(
                f"envtools/Probe{name}{suffix}-v0",
                entry_point="envtools.testing:ProbeEnv",
                kwargs={"name": name, "continuous": continuous},
            )
