"""One-line tests of a user's returns, GAE and streaming buffer."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from envtools._data import checks
from envtools._data.arrays import as_numpy
from envtools._data.transitions import Transitions
from envtools.testing import _cases, _conventions, _faults
from envtools.testing import _conventions as _names
from envtools.testing import _faults as _imitation
from envtools.testing._cases import Case, Estimator
from envtools.testing._conventions import Convention, Layout
from envtools.testing._faults import Fault

# Running a user's function or buffer on one case.


_FIELDS = ("obs", "action", "reward", "discount", "next_obs")


@dataclasses.dataclass(eq=False)
class Trial:
    """What came of a case: `[T, N]` numbers, a complaint about something else, or both."""

    case: Case
    actual: np.ndarray | None = None
    missing: np.ndarray | bool = False  # marks the rows that got no result
    excused: np.ndarray | bool = False  # marks those of them that a buffer may still hold
    complaint: str = ""
    fault: Fault | None = None
    error: Exception | None = None
    streamed: bool = False  # the numbers were worked out from a buffer's transitions

    @functools.cached_property
    def wrong(self) -> np.ndarray:
        return self.case.differs(self.actual, self.case.expected) & np.logical_not(self.excused)

    @property
    def failed(self) -> bool:
        return bool(self.complaint or self.wrong.any())


Subject = Callable[[Case], Trial]


class _Complaint(Exception):
    pass


def guarded(run: Callable[[Case], Trial]) -> Subject:
    def subject(case: Case) -> Trial:
        try:
            return run(case)
        except _Complaint as complaint:
            text, fault = complaint.args
            return Trial(case, complaint=text, fault=fault)
        except Exception as error:
            return Trial(case, complaint=f"It raised {error!r}.", error=error)

    return subject


def run_function(layout: Layout, batched: bool, case: Case) -> Trial:
    result, changed = layout.call(case, batched)
    shape = case.reward.shape if batched else case.reward.shape[:1]
    try:
        actual = _numbers(result)
    except (TypeError, ValueError):
        raise _Complaint(f"It returned {checks.brief(result)}, not numbers.", None) from None
    short = actual.ndim > 0 and len(actual) < shape[0]
    if short and (actual.shape[1:] == shape[1:] or not len(actual)):
        return _too_few_rows(case, actual)
    if actual.shape == (2, *shape) and case.estimator == "gae":
        actual = _advantage_of_pair(case, actual)
    elif actual.shape != shape:
        raise _Complaint(f"It returned the shape {actual.shape}, not {shape}.", None)
    fault = _faults.IN_PLACE if changed else None
    return Trial(case, actual.reshape(case.reward.shape), complaint=changed, fault=fault)


def _advantage_of_pair(case: Case, pair: np.ndarray) -> np.ndarray:
    """Pick the advantages out of advantages and targets, which come in either order."""
    first, second = pair.reshape(2, *case.reward.shape)
    for advantage, target in ((first, second), (second, first)):
        if not case.differs(target, advantage + case.value).any():
            return advantage
    for advantage in (first, second):
        if not abs(advantage.mean()) > case.tolerance:  # it is normalised, which for one row is NaN
            return advantage
    raise _Complaint(
        "It returned two arrays, but neither is the other plus value. Return the advantage alone.",
        None,
    )


def _too_few_rows(case: Case, actual: np.ndarray) -> Trial:
    rows, lanes = case.reward.shape
    lost = rows - len(actual)
    n = case.n or 1
    complaint = f"It returned {len(actual)} of {rows} rows."
    if lost > n * (1 + case.ended.sum()):
        return Trial(case, complaint=complaint)
    if lost > n or (lost != n - 1 and case.ended[:-1].any()):  # which rows are left is unknown
        return Trial(case, complaint=complaint, fault=_faults.TAIL)
    padded = np.concatenate([actual.reshape(-1, lanes), np.full((lost, lanes), np.nan)])
    missing = np.indices(padded.shape)[0] >= len(actual)
    return Trial(case, padded, missing, complaint=complaint, fault=_faults.TAIL)


def _numbers(result: object) -> np.ndarray:
    if isinstance(result, (list, tuple)):  # whose items may be tensors that need gradients
        return np.array([_numbers(item) for item in result], np.float64)
    return checks.numeric("result", result).astype(np.float64)


def run_buffer(make_buffer: Callable[..., Any], convention: set[str], case: Case) -> Trial:
    """Stream the case through a new buffer, and work out the target of each transition."""
    buffer = make_buffer(**case.settings)
    add = getattr(buffer, "add_step", buffer)
    ended = case.ended[:, 0]
    rows = len(case.reward)
    actual = np.full(rows, np.nan)
    missing = np.ones(rows, bool)
    due = np.zeros(rows, bool)
    row_of: dict[tuple[float, ...], int] = {}
    value_of: dict[tuple[float, ...], float] = {}
    trial = Trial(case, streamed=True)
    episode = step = 0
    for t in range(rows):
        obs = (episode, step)
        next_obs = (episode, step + 1)
        row_of[obs] = t
        value_of[obs] = case.value.item(t)
        value_of[next_obs] = case.next_value.item(t)
        flags = [case.terminated.item(t), case.truncated.item(t)]
        if "done" in convention:
            flags = [ended.item(t)]
        elif "masks" in convention:
            flags = [1.0 - ended.item(t)]
        obs_array = np.array(obs, np.float32)
        next_array = np.array(next_obs, np.float32)
        given = add(obs_array, t, case.reward.item(t), next_array, *flags)
        done = list(_transitions(given, convention, case.gamma ** (case.n or 1)))
        if (_key(obs_array), _key(next_array)) != (obs, next_obs):
            raise _Complaint(f"At row {t} it changed obs or next_obs.", _faults.IN_PLACE)
        for first, action, reward, discount, last in done:
            row = row_of.get(_key(first))
            if row is None or _key(action) != (row,) or (discount and _key(last) not in value_of):
                raise _Complaint(
                    f"At row {t} it gave obs={first}, action={action}, next_obs={last}. But an "
                    "observation is [episode, step], and an action is the number of its row.",
                    None,
                )
            if not missing[row]:
                trial.complaint = f"At row {t} it gave out row {row} again."
                trial.fault = _faults.TWICE
                continue
            missing[row] = False
            actual[row] = reward + (discount * value_of[_key(last)] if discount else 0.0)
        step += 1
        if ended[t]:
            episode += 1
            step = 0
        # A buffer may wait for the episode's end, and may then give out just one step at a time.
        due[: t + 1] |= ended[t]
    due[max(0, rows - (case.n or 0)) :] = False
    trial.actual = actual[:, None]
    trial.missing = missing[:, None]
    trial.excused = (missing & ~due)[:, None]
    return trial


def _key(value: object) -> tuple[float, ...]:
    return () if value is None else tuple(as_numpy(value).ravel().tolist())


def _transitions(
    done: Any, convention: set[str], full_discount: float
) -> Iterator[tuple[object, object, float, float, object]]:
    if isinstance(done, Transitions):
        done = zip(*(getattr(done, name) for name in _FIELDS), strict=True)
    items = [] if done is None else list(done)  # outside `try`, as a generator runs here
    try:
        for item in items:
            fields = _fields(item, convention)
            if "discount" in fields:
                discount = as_numpy(fields["discount"]).item()
            elif "masks" in convention:
                discount = full_discount * as_numpy(fields["mask"]).item()
            else:
                discount = full_discount * (1 - as_numpy(fields["done"]).item())
            reward = as_numpy(fields["reward"]).item()
            yield fields["obs"], fields["action"], reward, discount, fields["next_obs"]
    except (KeyError, TypeError, ValueError):
        wanted = f"a list of ({', '.join(_FIELDS)})"
        raise _Complaint(f"It returned {checks.brief(done)}, not {wanted}.", None) from None


def _fields(item: Any, convention: set[str]) -> Mapping[str, object]:
    """Return the fields of one transition, by role."""
    flag = "mask" if "masks" in convention else "done"
    roles = (*_FIELDS, flag) if convention else _FIELDS
    if isinstance(item, Mapping):
        return {role: item[name] for role, name in _names.match(item, roles).items()}
    if all(hasattr(item, name) for name in _FIELDS):
        return {name: getattr(item, name) for name in _FIELDS}
    values = list(item)
    if convention and len(values) == len(_FIELDS) and len(_key(values[3])) != 1:
        return dict(zip(("obs", "action", "reward", "next_obs", flag), values, strict=True))
    return dict(zip(_FIELDS, values, strict=True))


# Experiments that show a fault in one failed trial, whatever else is wrong with the function.
#
# Each changes one input, and watches the wrong rows of the trial's first episode.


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


# Naming the faults behind a set of trials.
#
# A name needs evidence: an imitation that gives the same numbers on every case, or else an
# experiment on the function itself. Each name comes with a failure in which that evidence holds.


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
    if looks_back(search.subject, search.failures[0].case.estimator):
        return []
    findings = []
    for fault, experiment in EXPERIMENTS.items():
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


# The text of a failed check.


__tracebackhide__ = __unittest = True  # a failure points at the user's test, not at this file


class Problem(NamedTuple):
    text: str
    cause: Exception | None = None


def conclude(problem: Problem | None, limitation: str, stacklevel: int) -> None:
    """Raise the problem, if there is one. Either way, say once what could not be checked."""
    note = f"{limitation}, so bootstraps at time limits were not checked. check_agent tests them."
    if problem is not None:
        text = f"{problem.text}\n{note}" if limitation else problem.text
        raise AssertionError(text) from problem.cause
    if limitation:
        warnings.warn(note, stacklevel=stacklevel)


def headline(fn: object, faults: Iterable[Fault | None]) -> list[str]:
    """Return the lines that name the faults and their cures. None is a fault without a name."""
    name = getattr(fn, "__name__", "<")
    if name.startswith("<"):  # a lambda, or no name at all
        name = "The function"
    known = [fault for fault in faults if fault is not None]
    title = "; and ".join(fault.name for fault in known) or "the fault is not a known one"
    return [f"{name} is wrong: {title}.", *dict.fromkeys(fault.cure for fault in known)]


def message(
    fn: object,
    findings: list[Finding],
    trials: list[Trial],
    inputs: Callable[[Case], dict[str, np.ndarray]],
) -> str:
    lines = headline(fn, [finding.fault for finding in findings])
    for fault, example in findings:
        if len(findings) == 1:
            lead = "The smallest failing input"
        elif fault is None:
            lead = "It also fails in a way that has no name. The smallest such input"
        else:
            lead = f'The smallest input that shows "{fault.name}"'
        settings = ", ".join(f"{key}={value}" for key, value in example.case.settings.items())
        if lines[-1]:
            lines.append("")
        lines += [f"{lead} has {settings}:", "", *_table(example, inputs(example.case)), ""]
        if example.complaint:
            lines.append(example.complaint)
    if any(finding.example.streamed for finding in findings):
        lines.append("A result is the transition's reward + discount * V(next_obs).")
    failed = [trial.case.name for trial in trials if trial.failed]
    count = f"It fails {len(failed)} of {len(trials)} cases"
    named = [name for name in failed if name]
    lines.append(f"{count}, among them: {'; '.join(named[:3])}." if named else f"{count}.")
    return "\n".join(lines)


def _table(trial: Trial, inputs: dict[str, np.ndarray]) -> list[str]:
    columns = {**inputs, "expected": trial.case.expected}
    wrong: np.ndarray = np.zeros(trial.case.reward.shape, bool)
    if trial.actual is not None:
        actual = np.where(trial.missing, "none", trial.actual.astype(object))
        columns["actual"] = np.where(trial.excused, "not yet", actual)
        wrong = trial.wrong
    lanes = wrong.shape[1]
    rows: list[list[object]] = [["lane", "t", *columns]]
    marks = [False]
    for lane in range(lanes):
        for t in range(max(map(len, columns.values()))):  # some inputs have T + 1 rows
            cells = [x.item(t, lane) if t < len(x) else None for x in columns.values()]
            rows.append([lane, t, *cells])
            marks.append(t < len(wrong) and wrong[t, lane])
    if lanes == 1:
        rows = [row[1:] for row in rows]
    return [line + "  <- wrong" * int(mark) for line, mark in zip(table(rows), marks, strict=True)]


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Lay out rows of cells in columns. None is an empty cell."""
    cells = [[_shown(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [("  " + "  ".join(map(str.rjust, row, widths))).rstrip() for row in cells]


def _shown(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


__tracebackhide__ = __unittest = True  # a failure points at the user's test, not at this file


def check_returns(
    fn: Callable[..., object],
    *,
    convention: Convention = None,
    one_episode: bool = False,
    batched: bool = False,
    seed: int = 0,
) -> None:
    """Test a function for discounted returns. If it is wrong, raise an `AssertionError`.

    Args:
        fn: Called as `fn(reward=, next_value=, terminated=, truncated=, gamma=)`, as in
            `check_nstep`. It returns each step's discounted rewards up to its episode's end, plus
            the discounted value at a time limit or the end of the data. It may take no value.
        convention: Another layout of the arguments, as in `check_gae`.
        one_episode: The data is a single episode, as in `check_gae`.
        batched: The arrays are `[T, N]`, with a column for each env.
        seed: Picks the random cases.

    Examples:
        >>> def rewards_to_go(rewards, last_value, gamma):
        ...     returns = [last_value]
        ...     for reward in rewards[::-1]:
        ...         returns.insert(0, reward + gamma * returns[0])
        ...     return returns[:-1]
        >>> check_returns(rewards_to_go, convention="last_value", one_episode=True)
    """
    _check_function(fn, "returns", convention, one_episode, batched, seed)


def check_nstep(
    fn: Callable[..., object],
    *,
    convention: Convention = None,
    one_episode: bool = False,
    batched: bool = False,
    seed: int = 0,
) -> None:
    """Test a function for n-step targets. If it is wrong, raise an `AssertionError` that says how.

    Args:
        fn: Called as `fn(reward=, next_value=, terminated=, truncated=, gamma=, n=)` with float32
            and bool arrays of shape `[T]`, where `next_value[t]` is the value of what followed
            step `t`. Other usual names work too, such as `rewards` or `n_steps`. It returns a
            target for each step, as a list, an array or a tensor.
        convention: Another layout of the arguments, as in `check_gae`.
        one_episode: The data is a single episode, as in `check_gae`.
        batched: The arrays are `[T, N]` instead, with a column for each env.
        seed: Picks the random cases.

    Examples:
        >>> def one_step(reward, next_value, terminated, truncated, gamma, n):
        ...     return reward + gamma * next_value * ~terminated
        >>> check_nstep(one_step)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: one_step is wrong: ...
    """
    _check_function(fn, "nstep", convention, one_episode, batched, seed)


def check_gae(
    fn: Callable[..., object],
    *,
    convention: Convention = None,
    one_episode: bool = False,
    batched: bool = False,
    seed: int = 0,
) -> None:
    """Test a function for GAE. If it is wrong, raise an `AssertionError` that says how.

    Where a convention cannot express a time limit, the check warns once, and tests the rest.

    Args:
        fn: Called as `fn(reward=, value=, next_value=, terminated=, truncated=, gamma=, lam=)`,
            as in `check_nstep`. It returns the advantages, not normalised, or a pair of
            them and the value targets.
        convention: Another layout of the arguments: one of these words, or a tuple of them.

            - `"done"`: one flag, `done`, for both kinds of ending.
            - `"masks"`: `mask`, which is 1 while an episode lasts and 0 at its last step.
            - `"discounts"`: `discount`, which is `gamma * mask`.
            - `"starts"`: the flag comes a row later, where an episode starts. It has `T + 1` rows,
              or `T` if `fn` takes the last as `last_done`. Alone, it is named `episode_start`.
            - `"T+1"`: `value` has `T + 1` rows, in place of `next_value`.
            - `"last_value"`: the value after the last row, in place of `next_value`.
            - `"torch"`: the arrays are tensors.
        one_episode: The data is a single episode, so only its last row has a flag. `fn` may then
            take no flags, and the last value is 0 after a termination.
        batched: The arrays are `[T, N]`, with a column for each env.
        seed: Picks the random cases.
    """
    _check_function(fn, "gae", convention, one_episode, batched, seed)


def check_nstep_buffer(
    make_buffer: Callable[..., object], *, convention: Convention = None, seed: int = 0
) -> None:
    """Test a streaming n-step buffer. If it is wrong, raise an `AssertionError` that says how.

    Each step must come out once, by the time that its episode has ended and `n` more steps are in.

    Args:
        make_buffer: Called as `make_buffer(n=, gamma=)`. It returns an object with a method
            `add_step(obs, action, reward, next_obs, terminated, truncated)`, or that function
            itself. This returns the transitions now complete: `Transitions`, None, or a list of
            `(obs, action, reward, discount, next_obs)` tuples or of dicts with those keys.
        convention: `"done"` or `"masks"`, if `add_step` takes one flag in place of the two. Its
            transitions may then be `(obs, action, reward, next_obs, flag)` too.
        seed: Picks the random cases.
    """
    cases: Iterable[Case] = _cases.one_lane("nstep", checks.integer("seed", seed, 0), follow=True)
    words = _conventions.parse(convention, _conventions.BUFFER_WORDS)
    _check_signature("make_buffer", make_buffer, ["n", "gamma"])
    limitation = ""
    if words:
        cases = _conventions.distinct(cases, _conventions.without_time_limits)
        limitation = _conventions.MERGED_FLAG
    subject = guarded(functools.partial(run_buffer, make_buffer, words))
    problem = _problem(make_buffer, subject, cases, (), lambda case: case.inputs)
    conclude(problem, limitation, stacklevel=3)


def _check_function(
    fn: Callable[..., object],
    estimator: Estimator,
    convention: Convention,
    one_episode: bool,
    batched: bool,
    seed: int,
) -> None:
    seed = checks.integer("seed", seed, 0)
    batched = checks.flag("batched", batched)
    layout = Layout(fn, estimator, convention, checks.flag("one_episode", one_episode))
    run = guarded(functools.partial(run_function, layout, batched))
    cases = _conventions.distinct(_cases.one_lane(estimator, seed), layout.fit)
    batches = _cases.several_lanes(estimator, seed) if batched else ()
    problem = _problem(fn, lambda case: run(layout.fit(case)), cases, batches, layout.shown)
    conclude(problem, layout.limitation, stacklevel=4)


def _check_signature(name: str, fn: object, keywords: list[str]) -> None:
    wanted = f"{name} must be a function that takes the keywords {', '.join(keywords)}"
    if not callable(fn):
        raise TypeError(f"{wanted}, got {checks.brief(fn)}")
    try:
        inspect.signature(fn).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise TypeError(f"{wanted}, but: {error}. A lambda can rename them") from None
    except ValueError:  # a built-in has no signature
        pass


def _problem(
    fn: object,
    subject: Subject,
    cases: Iterable[Case],
    batches: Iterable[Case],
    inputs: Callable[[Case], dict[str, np.ndarray]],
) -> Problem | None:
    trials = [subject(case) for case in cases]
    findings = diagnose(subject, trials)
    wide = [subject(case) for case in batches]
    findings += lane_findings(subject, wide, findings)
    if not findings:
        return None
    text = message(fn, findings, trials + wide, inputs)
    errors = (finding.example.error for finding in findings if finding.example.error)
    return Problem(text, next(errors, None))
