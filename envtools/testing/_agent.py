"""`check_agent`: train a user's agent on the probes, and compare its values with the true ones."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from envtools._data import checks
from envtools.testing._agent_faults import Evidence, Finding, Values, diagnose
from envtools.testing._probes import ALL_SCRIPTS, SCRIPTS, ProbeEnv, states_of

__tracebackhide__ = __unittest = True  # a failure points at the user's test, not at this file

ValueFn = Callable[[np.ndarray], object]
Train = Callable[[Callable[..., gymnasium.Env[np.ndarray, Any]], float], ValueFn]

_PROBES = [name for name in SCRIPTS if name != "Endless"]  # which is for logs, and slow to learn
_NOISY_STATES = "mn"  # their rewards cannot be foreseen, so their learned values keep moving

_NOT_CONVERGED = """\
Train for longer, with a larger learning rate if the values are far off and a smaller one if they
are close, and update any target network often. Turn off reward scaling, and entropy bonuses that
enter the values. If the values do not move with more training, the fault is one without a name:
check that the last steps of short episodes reach the learner, and that observations and targets are
flattened in the same order."""


def check_agent(train: Train, *, gamma: float = 0.5, continuous: bool = False) -> None:
    """Test a whole agent. If its values are wrong, raise an `AssertionError` that says why.

    Args:
        train: Called as `train(make_env, gamma)` for each of nine probe envs, and once more to
            confirm each fault. It trains a new agent on one or more envs from `make_env()`, for a
            few thousand steps. It returns a function from `[B, 8]` float32 observations to `[B]`
            values, or `[B, actions]` Q-values.
        gamma: The discount to train with, from 0.3 to 0.999. A small one is learned soonest.
        continuous: The envs take `Box` actions, in place of `Discrete(2)`.

    Examples:
        >>> def train(make_env, gamma):
        ...     env = make_env()
        ...     values = np.zeros(8)
        ...     obs, _ = env.reset()
        ...     for _ in range(1000):
        ...         next_obs, reward, terminated, truncated, _ = env.step(0)
        ...         target = reward + gamma * (values @ next_obs) * (not terminated)
        ...         values += 0.1 * (target - values @ obs) * obs
        ...         obs = env.reset()[0] if terminated or truncated else next_obs
        ...     return lambda batch: batch @ values
        >>> check_agent(train)
    """
    if not callable(train):
        raise TypeError(f"train must be a function of (make_env, gamma), got {checks.brief(train)}")
    gamma = checks.real("gamma", gamma, low=0.3, high=0.999)
    continuous = checks.flag("continuous", continuous)
    tolerance = 0.2 * min(gamma, 0.5)  # a fifth of what one step's discount leaves of a reward
    learned = {name: _learn(train, name, gamma, continuous) for name in _PROBES}
    errors = {name: _largest_error(name, learned[name], gamma) for name in _PROBES}
    failed = [name for name in _PROBES if errors[name] > tolerance]
    if not failed:
        _check_trace(_learn(train, "Trace", gamma, continuous), gamma, tolerance)
        return
    evidence = Evidence(learned, failed, gamma, tolerance)

    def confirmed(finding: Finding) -> bool:
        if finding.keeps_starting_values:
            return True
        # Without rewards every value is 0, whatever the fault. So what is left comes from the
        # agent's starting values, which can pass for value that has leaked in from elsewhere.
        left = _learn(train, finding.probe, gamma, continuous, pays=False)
        return all(abs(value) < 1.5 * tolerance for value in left.values())

    if findings := list(filter(confirmed, diagnose(evidence))):
        raise AssertionError(_named(findings, evidence))
    raise AssertionError(_unnamed(max(failed, key=errors.__getitem__), evidence))


def _check_trace(learned: Values, gamma: float, tolerance: float) -> None:
    """Raise if a trace decays too slowly, which leaves the values of every other probe right."""
    decay = learned["a"] - learned["b"]
    if decay > gamma + 2.5 * tolerance:
        lines = [
            f"The agent is wrong: the trace decays by about {decay:.2f} a step, and gamma is "
            f"{gamma:g}.",
            "",
            "Decay a trace by gamma * lam, and not by lam alone.",
            *_episodes("Trace"),
            f"  The learned values are {learned['a']:.2f} for a, and {learned['b']:.2f} for b. "
            "They should differ by gamma at most.",
        ]
        raise AssertionError("\n".join(lines))


class _Lane(ProbeEnv):
    """A probe that plays its whole script, even for a loop that seeds every reset."""

    _scripts = ALL_SCRIPTS

    def __init__(self, name: str, continuous: bool, pays: bool, number: int | None) -> None:
        super().__init__(name, continuous=continuous)
        self._pays = pays
        self._number = number

    def step(self, action: object) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward * self._pays, terminated, truncated, info

    def _first_episode(self, seed: int | None) -> int:
        if self._episode is not None:
            return self._episode
        return super()._first_episode(seed if self._number is None else self._number)


class _MakeEnv:
    """Makes envs of one probe, numbered so that neighbours differ however they are seeded."""

    def __init__(self, name: str, continuous: bool, pays: bool) -> None:
        self._name = name
        self._pays = pays
        self._continuous = continuous
        self._process = os.getpid()
        self._count = 0

    def __call__(self) -> ProbeEnv:
        self._count += 1
        # Each worker has a count of its own, so there the seeds have to tell the lanes apart.
        number = self._count if os.getpid() == self._process else None
        return _Lane(self._name, self._continuous, self._pays, number)


def _learn(train: Train, name: str, gamma: float, continuous: bool, pays: bool = True) -> Values:
    make_env = _MakeEnv(name, continuous, pays)
    value_fn = train(make_env, gamma)
    if not callable(value_fn):
        raise TypeError(
            "train must return a function from a batch of observations to their values, got "
            f"{checks.brief(value_fn)}. For an SB3 model, return envtools.sb3.value_function(model)"
        )
    states = states_of(name)
    values = checks.numeric("the values", value_fn(make_env().observations))
    if values.ndim not in (1, 2) or len(values) != len(states) or not values.size:
        raise ValueError(
            f"the function that train returns must give [{len(states)}] values, or "
            f"[{len(states)}, actions] Q-values, for {len(states)} observations, got {values.shape}"
        )
    best = values.reshape(len(states), -1).max(axis=1)
    return dict(zip(states, best.astype(float).tolist(), strict=True))


def _true_values(name: str, gamma: float) -> Mapping[str, float]:
    values = zip(states_of(name), ProbeEnv(name).values(gamma).tolist(), strict=True)
    return {state: value for state, value in values if state not in _NOISY_STATES}


def _largest_error(name: str, learned: Values, gamma: float) -> float:
    errors = [abs(learned[state] - value) for state, value in _true_values(name, gamma).items()]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def _named(findings: list[Finding], evidence: Evidence) -> str:
    lines = [f"The agent is wrong: {'; and '.join(finding.name for finding in findings)}."]
    for finding in findings:
        lines += ["", textwrap.fill(finding.cure, 100), *_table(finding.probe, evidence)]
    return "\n".join(lines)


def _unnamed(worst: str, evidence: Evidence) -> str:
    headline = (
        "The agent has not converged: its values are neither right nor those of a known fault."
    )
    count = (
        f"It is off by more than {evidence.tolerance:g} on {len(evidence.failed)} of "
        f"{len(_PROBES)} probes: {', '.join(evidence.failed)}."
    )
    return "\n".join([headline, "", _NOT_CONVERGED, *_table(worst, evidence), "", count])


def _episodes(name: str) -> list[str]:
    lines = ["", f"  The probe {name} repeats these episodes, with the rewards in the arrows:"]
    for episode in dict.fromkeys(ALL_SCRIPTS[name].episodes):
        steps = zip(episode.states, episode.rewards, strict=False)
        path = "".join(f"{state} -{reward}-> " for state, reward in steps) + episode.states[-1]
        lines.append(f"    {path}, {'truncated' if episode.truncated else 'terminated'}")
    return lines


def _table(name: str, evidence: Evidence) -> list[str]:
    """Show a probe's episodes, and the right and the learned value of each state."""
    lines = [*_episodes(name), "  state  expected  learned"]
    for state, expected in _true_values(name, evidence.gamma).items():
        value = evidence.values[name][state]
        mark = "" if evidence.near(value, expected) else "  <- wrong"
        lines.append(f"  {state:>5}  {expected:8.2f}  {value:7.2f}{mark}")
    return lines
