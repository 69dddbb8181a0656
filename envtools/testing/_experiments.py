"""Experiments that show a fault in one failed trial, whatever else is wrong with the function.

Each changes one input, and watches the wrong rows of the trial's first episode.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from envtools.testing import _cases, _faults
from envtools.testing._cases import Estimator
from envtools.testing._trials import Subject, Trial


def _notices(subject: Subject, trial: Trial, name: str, changed: slice, seen: np.ndarray) -> bool:
    """Say whether any of the rows `seen` reacts to other numbers in rows `changed` of an input."""
    array = getattr(trial.case, name).copy()
    array[changed] += 64
    after = subject(trial.case.but(**{name: array})).actual
    if trial.actual is None or after is None:
        return False
    return bool((trial.case.differs(trial.actual, after) & ~np.isnan(trial.actual))[seen].any())


def _first_episode(trial: Trial) -> tuple[int, np.ndarray]:
    """Return its last row, and those of its rows that got a wrong number."""
    end = int(trial.case.steps_left[0]) - 1
    if trial.actual is None:
        return end, np.zeros(0, int)
    return end, np.flatnonzero((trial.wrong & ~np.isnan(trial.actual))[: end + 1])


def looks_back(subject: Subject, estimator: Estimator) -> bool:
    """Say whether a row reacts to earlier rewards. The result is then too mixed up to judge."""
    trial = subject(_cases.spelled(["...x......"], _cases.USUAL[estimator], estimator))
    return _notices(subject, trial, "reward", slice(4), np.arange(4, 10))


def _crosses(subject: Subject, trial: Trial) -> bool:
    end, rows = _first_episode(trial)
    if not rows.size or end + 1 == len(trial.case.reward):
        return False
    return _notices(subject, trial, "reward", slice(end + 1, None), rows)


def _bootstraps_from_terminal(subject: Subject, trial: Trial) -> bool:
    end, rows = _first_episode(trial)
    if not rows.size or not trial.case.terminated[end, 0] or trial.case.truncated[end, 0]:
        return False
    return _notices(subject, trial, "next_value", slice(end, end + 1), rows)


def _ignored_time_limit(subject: Subject, trial: Trial) -> int | None:
    """Return the row of a time limit whose value goes unused, though it counts without the flag."""
    end, rows = _first_episode(trial)
    case = trial.case
    if end not in rows or case.terminated[end, 0] or not case.truncated[end, 0]:
        return None
    own = slice(end, end + 1)
    row = np.array([end])
    if _notices(subject, trial, "next_value", own, row) or _crosses(subject, trial):
        return None
    unflagged = subject(case.but(truncated=np.zeros_like(case.truncated)))
    return end if _notices(subject, unflagged, "next_value", slice(end, None), row) else None


def _ends_at_time_limit(subject: Subject, trial: Trial) -> bool:
    end = _ignored_time_limit(subject, trial)
    if end is None or trial.actual is None:
        return False
    ending = subject(trial.case.but(terminated=trial.case.ended)).actual
    if ending is None or trial.case.differs(trial.actual, ending)[end, 0]:
        return False
    # A row that is left blank at either kind of ending is no evidence.
    return _notices(subject, trial, "reward", slice(end, end + 1), np.array([end]))


def _takes_a_later_value(subject: Subject, trial: Trial) -> bool:
    end = _ignored_time_limit(subject, trial)
    if end is None:
        return False
    later = slice(end + 1, None)
    names = ("value", "next_value")
    return any(_notices(subject, trial, name, later, np.array([end])) for name in names)


def _ignores(setting: str, subject: Subject, trial: Trial) -> bool:
    """Say whether no row reacts to another gamma or lam, here or on longer episodes."""
    if setting not in trial.case.settings or trial.actual is None or not trial.wrong.any():
        return False
    estimator = trial.case.estimator
    for case in (trial.case, _cases.spelled(["......x..c.."], _cases.USUAL[estimator], estimator)):
        low, high = (subject(case.but(**{setting: x})) for x in (0.25, 0.75))
        if low.actual is None or high.actual is None or case.differs(low.actual, high.actual).any():
            return False
        if not case.differs(low.case.expected, high.case.expected).any():
            return False
    return True


EXPERIMENTS: dict[_faults.Fault, Callable[[Subject, Trial], bool]] = {
    _faults.CROSSES: _crosses,
    _faults.TERMINAL: _bootstraps_from_terminal,
    _faults.TIME_LIMIT: _ends_at_time_limit,
    _faults.WRONG_VALUE: _takes_a_later_value,
    _faults.IGNORES_GAMMA: functools.partial(_ignores, "gamma"),
    _faults.IGNORES_LAM: functools.partial(_ignores, "lam"),
}
