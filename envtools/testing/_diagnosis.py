"""Naming the fault behind a set of trials.

A name needs evidence: an imitation that gives the same numbers on every case, or else an
experiment on the function itself. Without either, the fault gets no name.
"""

from __future__ import annotations

import itertools

import numpy as np

from envtools.testing import _faults
from envtools.testing._cases import Case, spelled
from envtools.testing._faults import Fault
from envtools.testing._trials import Subject, Trial


def diagnose(subject: Subject, worst: Trial, trials: list[Trial]) -> list[Fault]:
    """Name the faults, given the smallest failure and the trials of all one-lane cases."""
    if worst.fault is _faults.TAIL and any(t.kind == (True, True, None) for t in trials):
        return []  # on longer data it leaves out more than a tail
    if worst.fault is not None:
        return [worst.fault]
    if worst.case.reward.shape[1] > 1:
        lanes = range(worst.case.reward.shape[1])
        alone = any(subject(worst.case.part(lanes=[lane])).failed for lane in lanes)
        return [] if worst.actual is None or alone else [_faults.LANES]
    failures = [trial for trial in trials if trial.failed and trial.kind == worst.kind]
    if failures and all(_has_both_flags(trial.case) for trial in failures):
        return [_faults.BOTH]
    if worst.error is not None:
        return [_faults.SHORT_CRASH] if _only_short_ones_crash(worst, trials) else []
    if worst.actual is None or not failures:
        return []
    numeric = failures + [trial for trial in trials if not trial.failed]
    if not any(np.nan_to_num(np.asarray(trial.actual)).any() for trial in numeric):
        return []
    # In dropping a tail, a buffer gives nothing and a function leaves the zeros it began with.
    if all(map(_only_the_tail_is_blank, failures)):
        return [_faults.TAIL]
    return _imitated(numeric) or _probed(subject, worst.case.n is None)


def _has_both_flags(case: Case) -> bool:
    return bool((case.terminated & case.truncated).any())


def _steps_left(case: Case) -> np.ndarray:
    """Count, for each row of a lane, the rows from there to its episode's or the data's end."""
    ends = np.flatnonzero(np.append(case.ended[:-1, 0], True))
    rows = np.arange(len(case.reward))
    return ends[np.searchsorted(ends, rows)] - rows + 1


def _only_short_ones_crash(worst: Trial, trials: list[Trial]) -> bool:
    def shortest(case: Case) -> int:
        return int(_steps_left(case)[np.append(True, case.ended[:-1, 0])].min())

    overran = len(worst.case.reward) < (worst.case.n or 1)
    if overran and isinstance(worst.error, (IndexError, ValueError)):
        # Long episodes end in short windows too, unless n is 1.
        long = [trial for trial in trials if trial.case.n == 1]
    else:
        long = [trial for trial in trials if shortest(trial.case) > (trial.case.n or 1)]
    return all(trial.error is None for trial in long)


def _tail(case: Case) -> np.ndarray:
    return _steps_left(case)[:, None] <= (case.n or 1)


def _only_the_tail_is_blank(trial: Trial) -> bool:
    assert trial.actual is not None
    tail = _tail(trial.case)
    blank = (trial.actual == 0) | np.isnan(trial.actual)
    if trial.case.n is None:  # the rows before a blank one miss its term, and are wrong as well
        return bool((blank & tail).any() and not np.isnan(trial.actual[~tail]).any())
    return bool((blank & tail)[trial.wrong].all())


def _imitated(trials: list[Trial]) -> list[Fault]:
    slips = _faults.GAE_SLIPS if trials[0].case.n is None else _faults.NSTEP_SLIPS
    trials = sorted(trials, key=lambda trial: not trial.case.name)  # these rule out the most

    def explains(chosen: tuple[str, ...], trial: Trial) -> bool:
        imitation = _faults.imitate(trial.case, chosen)
        unlike = trial.case.differs(trial.actual, imitation) & ~np.isnan(imitation)
        return not (unlike & np.logical_not(trial.missing)).any()

    lost = np.concatenate([_tail(trial.case)[trial.missing & trial.wrong] for trial in trials])
    dropped = bool(lost.size and lost.all())
    for count in range(4):  # no slip at all explains a buffer whose only fault is to lose steps
        for chosen in itertools.combinations(slips, count):
            if all(explains(chosen, trial) for trial in trials):
                faults = list(dict.fromkeys(slips[slip] for slip in chosen))
                late = _faults.TOO_LONG in faults or _faults.SHIFTED in faults
                return faults + [_faults.TAIL] * (dropped and not late)
    return []


def _probed(subject: Subject, gae: bool) -> list[Fault]:
    """Change one input at a time, and see whether the rows of the first episode notice."""

    def notices(ending: str, name: str, rows: slice, seen: slice = slice(4)) -> bool | None:
        case = spelled([f"...{ending}......"], 0.75 if gae else 3, gae)
        changed = getattr(case, name).copy()
        changed[rows] += 64
        before = subject(case).actual
        after = subject(case.but(**{name: changed})).actual
        if before is None or after is None or np.isnan(before[seen]).all():
            return None
        return bool((case.differs(before, after) & ~np.isnan(before))[seen].any())

    last = slice(3, 4)
    later = slice(4, None)
    if notices("x", "reward", slice(4), later):  # no window looks back: the result is mixed up
        return []
    found = {
        _faults.CROSSES: any(notices(ending, "reward", later) for ending in "xc"),
        _faults.TERMINAL: notices("x", "next_value", last),
    }
    bootstraps = notices(".", "next_value", slice(None)) or notices(".", "value", later)
    if bootstraps and not found[_faults.CROSSES] and notices("c", "next_value", last) is False:
        wrong_row = notices("c", "value", later) or notices("c", "next_value", later)
        found[_faults.WRONG_VALUE if wrong_row else _faults.TIME_LIMIT] = True
    return [fault for fault, seen in found.items() if seen]
