"""Naming the faults behind a set of trials.

A name needs evidence: an imitation that gives the same numbers on every case, or else an
experiment on the function itself. Each name comes with a failure in which that evidence holds.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from envtools.testing import _experiments, _faults, _imitation
from envtools.testing._cases import Case
from envtools.testing._faults import Fault
from envtools.testing._trials import Subject, Trial


class Finding(NamedTuple):
    fault: Fault | None  # None if it has no name
    example: Trial


def diagnose(subject: Subject, trials: list[Trial]) -> list[Finding]:
    """Return each fault in these one-lane trials with its smallest example, or [] if all passed."""
    search = _Search(subject, trials)
    numeric = [trial for trial in trials if trial.actual is not None]
    findings = _wrong_numbers(search, numeric)
    findings += _lost_rows(search, numeric, findings)
    findings += _complaints(search, trials)
    findings += _crashes(search, trials)

    by_fault: dict[Fault | None, Finding] = {}
    for finding in findings:
        by_fault.setdefault(finding.fault, finding)
    if not any(trial.case.ended[:-1].any() for trial in trials):
        by_fault.pop(_faults.CROSSES, None)  # with one episode, a loop is right to ignore the flags
    return sorted(by_fault.values(), key=lambda finding: finding.fault is None)


def lane_findings(subject: Subject, trials: list[Trial], known: list[Finding]) -> list[Finding]:
    """Return what trials of several lanes add to the faults `known` from one lane."""

    def leaks(trial: Trial) -> bool:
        if trial.actual is None:
            return False
        for lane in range(trial.actual.shape[1]):
            alone = subject(trial.case.part(lanes=[lane])).actual
            if alone is None or np.isnan(alone).any():
                return False
            if trial.case.differs(alone, trial.actual[:, [lane]]).any():
                return True
        return False

    # Normalising mixes the lanes by design, and a fault without a name may be of that kind.
    if any(finding.fault in (_faults.NORMALISED, None) for finding in known):
        return []
    search = _Search(subject, trials)
    findings = search.find(_faults.LANES, leaks)
    if findings or known:
        return findings
    return search.find(None, lambda trial: True)


class _Search:
    """Finds the smallest failure that shows a fault."""

    def __init__(self, subject: Subject, trials: list[Trial]) -> None:
        self.subject = subject
        self.failures = sorted((trial for trial in trials if trial.failed), key=_size)

    def find(self, fault: Fault | None, shows: Callable[[Trial], bool]) -> list[Finding]:
        """Return the finding, or [] if no failure shows it."""
        example = next(filter(shows, self.failures), None)
        if example is None:
            return []
        while True:
            size = _size(example)
            tried = map(self.subject, example.case.smaller())
            smaller = next((t for t in tried if t.failed and _size(t) < size and shows(t)), None)
            if smaller is None:
                return [Finding(fault, example)]
            example = smaller


def _size(trial: Trial) -> tuple[int, int, int]:
    case = trial.case
    return case.reward.size, int(case.terminated.sum() + case.truncated.sum()), case.n or 0


def _has_both_flags(trial: Trial) -> bool:
    return bool((trial.case.terminated & trial.case.truncated).any())


def _miscounts(trial: Trial) -> bool:
    return trial.actual is not None and bool((trial.wrong & np.logical_not(trial.missing)).any())


def _wrong_numbers(search: _Search, trials: list[Trial]) -> list[Finding]:
    failures = list(filter(_miscounts, trials))
    if not failures:
        return []
    if all(map(_has_both_flags, failures)):
        return search.find(_faults.BOTH, lambda t: _miscounts(t) and _has_both_flags(t))
    findings = []
    if any(np.nan_to_num(np.asarray(trial.actual)).any() for trial in trials):
        findings = _imitated(search, trials) or _experimented(search)
    return findings or search.find(None, _miscounts)


def _imitated(search: _Search, trials: list[Trial]) -> list[Finding]:
    known = _imitation.SLIPS[trials[0].case.estimator]
    trials = sorted(trials, key=lambda trial: not trial.case.name)  # these rule out the most
    for count, everywhere in ((1, True), (1, False), (2, True), (2, False), (3, True)):
        tried = [slip for slip in known if everywhere or slip not in _imitation.EVERYWHERE_ONLY]
        for slips in itertools.combinations(tried, count):
            against = next((t for t in trials if not _explains(slips, everywhere, t)), None)
            if against is None:
                return _examples(search, {slip: known[slip] for slip in slips}, everywhere)
            if len(against.case.reward) <= 16:  # it is quick, and may well rule out the next too
                trials.remove(against)
                trials.insert(0, against)
    return []


def _explains(slips: Iterable[str], everywhere: bool, trial: Trial) -> bool:
    """Say whether the slips give the trial's numbers: on every row, or each on some rows."""
    assert trial.actual is not None
    slips = tuple(slips)
    options = [slips]
    later = None
    if not everywhere:
        options += [s for count in range(len(slips)) for s in itertools.combinations(slips, count)]
        later = trial.actual  # so that each row is judged alone, whatever the next one got
    unexplained = ~np.broadcast_to(trial.missing, trial.actual.shape)
    for option in options:
        imitation = _imitation.imitate(trial.case, option, later)
        blank = np.isnan(trial.actual) & (imitation == 0)
        unexplained &= trial.case.differs(trial.actual, imitation) & ~np.isnan(imitation) & ~blank
        if not unexplained.any():
            return True
    return False


def _examples(search: _Search, slips: dict[str, Fault], everywhere: bool) -> list[Finding]:
    def shows(fault: Fault, alone: bool, trial: Trial) -> bool:
        own = [slip for slip in slips if slips[slip] is fault]
        others = [slip for slip in slips if slip not in own]
        return (
            _miscounts(trial)
            and not np.isnan(_imitation.imitate(trial.case, own)).any()  # as one row, normalised
            and _explains(own if alone else slips, everywhere, trial)
            and not _explains(others, everywhere, trial)
        )

    findings = []
    for fault in dict.fromkeys(slips.values()):
        alone = search.find(fault, functools.partial(shows, fault, True))
        findings += alone or search.find(fault, functools.partial(shows, fault, False))
    return findings


def _experimented(search: _Search) -> list[Finding]:
    if _experiments.looks_back(search.subject, search.failures[0].case.estimator):
        return []
    findings = []
    for fault, experiment in _experiments.EXPERIMENTS.items():
        findings += search.find(fault, functools.partial(experiment, search.subject))
    return findings


def _lost_rows(search: _Search, trials: list[Trial], known: list[Finding]) -> list[Finding]:
    faults = [finding.fault for finding in known]
    too_long = _faults.TOO_LONG in faults
    late = too_long or _faults.SHIFTED in faults or _faults.IGNORES_N in faults

    def lost(trial: Trial) -> np.ndarray:
        if not trial.streamed:  # a function that returns too few rows gets a complaint
            return np.zeros(trial.case.reward.shape, bool)
        rows = trial.missing & trial.wrong
        if late and rows.any():  # a row may be still to come, unless a later one is out
            given = np.flatnonzero(np.logical_not(trial.missing))
            rows[given.max(initial=0) :] = False
        return rows

    def beyond_the_tail(trial: Trial) -> bool:
        tail = trial.case.steps_left <= (trial.case.n or 1) + too_long
        return bool(lost(trial)[~tail].any())

    if any(map(beyond_the_tail, trials)) and _faults.IGNORES_N not in faults:
        return search.find(None, beyond_the_tail)
    return search.find(_faults.TAIL, lambda trial: bool(lost(trial).any()))


def _complaints(search: _Search, trials: list[Trial]) -> list[Finding]:
    def shows(fault: Fault | None, trial: Trial) -> bool:
        return bool(trial.complaint) and trial.error is None and trial.fault is fault

    faults = dict.fromkeys(t.fault for t in trials if t.complaint and t.error is None)
    if None in faults:  # on longer data it leaves out more than a tail
        faults.pop(_faults.TAIL, None)
    return [x for fault in faults for x in search.find(fault, functools.partial(shows, fault))]


def _crashes(search: _Search, trials: list[Trial]) -> list[Finding]:
    findings = search.find(None, lambda trial: trial.error is not None)
    if not findings:
        return []
    example = findings[0].example
    if all(_has_both_flags(trial) for trial in trials if trial.error is not None):
        return [Finding(_faults.BOTH, example)]
    if _only_short_ones_crash(example, trials):
        return [Finding(_faults.SHORT_CRASH, example)]
    return findings


def _only_short_ones_crash(worst: Trial, trials: list[Trial]) -> bool:
    def shortest(case: Case) -> int:
        return int(case.steps_left[np.append(True, case.ended[:-1, 0])].min())

    overran = len(worst.case.reward) < (worst.case.n or 1)
    if overran and isinstance(worst.error, (IndexError, ValueError)):
        # Long episodes end in short windows too, unless n is 1.
        long = [trial for trial in trials if trial.case.n == 1]
    else:
        long = [trial for trial in trials if shortest(trial.case) > (trial.case.n or 1)]
    return all(trial.error is None for trial in long)
