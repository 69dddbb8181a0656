"""The checks of returns and GAE, and what they share with the checks of buffers.

Every check takes the same three steps:

1. It runs the user's code on many cases. Each run is a `Trial`, with a number for each row.
2. `diagnose` looks for one or two known slips whose imitation gives the same numbers, and for the
   smallest case that shows each fault. A few faults, such as a changed input, are seen directly.
3. `describe` writes the message, and `conclude` raises it.

Whether a check passes depends on `reference` alone. The imitations only choose the name.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from envtools._data import checks
from envtools.testing import _cases, _conventions, _faults
from envtools.testing._cases import Case
from envtools.testing._conventions import Convention, Layout
from envtools.testing._faults import Fault, Slip

__tracebackhide__ = __unittest = True  # a failure points at the user's test, not at this file

_BLIND_CURE = """\
A time limit stops a return, but still bootstraps from the final observation. That takes both
`terminated` and `truncated`, and each step's own next observation or next value.
If other code handles time limits, as SB3 does by adding that value to the reward, pass
time_limits=False, and test the whole loop with check_agent."""


def check_returns(
    fn: Callable[..., object],
    *,
    convention: Convention = None,
    one_episode: bool = False,
    batched: bool = False,
    time_limits: bool = True,
    seed: int = 0,
) -> None:
    """Test a function for discounted returns. If it is wrong, raise an `AssertionError`.

    Args:
        fn: Called as `fn(reward=, next_value=, terminated=, truncated=, gamma=)`, as in
            `check_nstep`. It returns each step's discounted rewards up to its episode's end, plus
            the discounted value at a time limit or the end of the data. With
            `time_limits=False`, it may take no value.
        convention: Another layout of the arguments, as in `check_gae`.
        one_episode: The data is a single episode, as in `check_gae`.
        batched: The arrays are `[T, N]`, with a column for each env.
        time_limits: False for code that handles them elsewhere, as in `check_gae`.
        seed: Picks the random cases.

    Examples:
        >>> def rewards_to_go(rewards, last_value, gamma):
        ...     returns = [last_value]
        ...     for reward in rewards[::-1]:
        ...         returns.insert(0, reward + gamma * returns[0])
        ...     return returns[:-1]
        >>> check_returns(rewards_to_go, convention="last_value", one_episode=True)
    """
    _check_function(Layout(fn, "returns", convention, one_episode, time_limits), batched, seed)


def check_nstep(
    fn: Callable[..., object],
    *,
    convention: Convention = None,
    one_episode: bool = False,
    batched: bool = False,
    time_limits: bool = True,
    seed: int = 0,
) -> None:
    """Test a function for n-step targets. If it is wrong, raise an `AssertionError` that says how.

    The cases are named boundaries, every pattern of endings on up to four rows, and seeded random
    data, which may stop in mid-episode. This check, `check_returns` and `check_gae` name:

    - Endings: a time limit that is treated as an ending, bootstrapped from the step's own value,
      or zeroed; a bootstrap from a terminal state; both flags mishandled; inverted or shifted
      flags; the end of the data treated as an ending.
    - Windows: crossing an episode's end; one step too long or too short; `n` ignored; the wrong
      row's value; shifted rewards; a dropped tail; a skipped first row.
    - Discounts: a wrong power of `gamma`; discounting in reverse, from row 0, or not at all; a
      wrong trace decay; a usual constant, such as 0.99, in place of `gamma` or `lam`.
    - Others: a crash on a short episode; an input changed in place; lanes that leak; the target in
      place of the advantage; a normalised result; rows in reverse order.

    A fault is named only if an imitation of one or two faults gives your numbers on every case,
    though they may strike only some rows. Any other wrong result fails without a name.

    Args:
        fn: Called as `fn(reward=, next_value=, terminated=, truncated=, gamma=, n=)` with float32
            and bool arrays of shape `[T]`, where `next_value[t]` is the value of what followed
            step `t`. Other usual names work too, such as `rewards` or `n_steps`. It returns a
            target for each step, as a list, an array or a tensor.
        convention: Another layout of the arguments, as in `check_gae`.
        one_episode: The data is a single episode, as in `check_gae`.
        batched: The arrays are `[T, N]` instead, with a column for each env.
        time_limits: False for code that handles them elsewhere, as in `check_gae`.
        seed: Picks the random cases.

    Examples:
        >>> def one_step(reward, next_value, terminated, truncated, gamma, n):
        ...     return reward + gamma * next_value * ~terminated
        >>> check_nstep(one_step)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: one_step is wrong: ...
    """
    _check_function(Layout(fn, "nstep", convention, one_episode, time_limits), batched, seed)


def check_gae(
    fn: Callable[..., object],
    *,
    convention: Convention = None,
    one_episode: bool = False,
    batched: bool = False,
    time_limits: bool = True,
    seed: int = 0,
) -> None:
    """Test a function for GAE. If it is wrong, raise an `AssertionError` that says how.

    A function that cannot see time limits fails too. A single flag does not tell them from
    terminations, and over several episodes, `"T+1"` and `"last_value"` have no place for a final
    observation's value. To see them, take `next_value` for each row, and `terminated` or
    `truncated` beside a merged flag.

    Args:
        fn: Called as `fn(reward=, value=, next_value=, terminated=, truncated=, gamma=, lam=)`,
            as in `check_nstep`. It returns the advantages, not normalised, or a pair of
            them and the value targets.
        convention: Another layout of the arguments: one of these words, or a tuple of them.
            Case, spaces and a plural's "s" do not matter. For example, ikostrikov's `masks` and
            `value_preds` are `("masks", "starts", "T+1")`.

            - `"done"`: one flag, `done`, for both kinds of ending.
            - `"masks"`: `mask`, which is 1 while an episode lasts and 0 at its last step.
            - `"discounts"`: `discount`, which is `gamma * mask`. `fn` then needs no `gamma`.
            - `"starts"`: the flag comes a row later, where an episode starts. It has `T + 1` rows,
              or `T` if `fn` takes the last as `next_done` or `next_mask`. Alone, it is named
              `episode_start`.
            - `"T+1"`: `value` has `T + 1` rows, in place of `next_value`.
            - `"last_value"`: the value after the last row, in place of `next_value`.
            - `"torch"`: the arrays are tensors, and a merged flag is float32.
        one_episode: The data is a single episode, so only its last row has a flag. `fn` may then
            take no flags, and the last value is 0 after a termination.
        batched: The arrays are `[T, N]`, with a column for each env.
        time_limits: False leaves out the bootstrap at a time limit, for code that handles it
            elsewhere. SB3 does, by adding the final observation's value to the reward. A function
            that takes both flags must still stop there.
        seed: Picks the random cases.
    """
    _check_function(Layout(fn, "gae", convention, one_episode, time_limits), batched, seed)


def _check_function(layout: Layout, batched: bool, seed: int) -> None:
    seed = checks.integer("seed", seed, 0)
    batched = checks.flag("batched", batched)
    run = functools.partial(_run, layout, batched)
    cases = _conventions.distinct(_cases.one_lane(layout.estimator, seed), layout.fit)
    trials = list(map(run, cases))
    findings = diagnose(trials, run)
    if batched:
        wide = list(map(run, _cases.several_lanes(layout.estimator, seed)))
        findings |= _diagnose_lanes(wide, run, findings)
        trials += wide
    lines = describe(layout.fn, findings, trials, layout.shown) if findings else []
    conclude(layout.fn, lines, [x.error for x in findings.values()], layout.limitation)


@dataclasses.dataclass(eq=False)
class Trial:
    """What came of a case: numbers, a complaint about something else, or both.

    Attributes:
        actual: The `[T, N]` result, with NaN in the missing rows.
        missing: Marks the rows that got no result.
        excused: Marks those of them that a buffer need not have given out.
        complaint: What else was wrong, as a sentence.
        fault: The name of that complaint, if it has one.
        error: What the code raised.
        given: For a buffer, the transition from which each row's number was worked out.
    """

    case: Case
    actual: np.ndarray | None = None
    missing: np.ndarray | np.bool_ = np.False_
    excused: np.ndarray | np.bool_ = np.False_
    complaint: str = ""
    fault: Fault | None = None
    error: Exception | None = None
    given: dict[int, object] | None = None

    @functools.cached_property
    def wrong(self) -> np.ndarray:
        """Marks the rows with a wrong number, or none where one was due."""
        if self.actual is None:
            return np.zeros(self.case.reward.shape, bool)
        return self.case.differs(self.actual, self.case.expected) & ~self.excused

    @functools.cached_property
    def failed(self) -> bool:
        return bool(self.complaint or self.wrong.any())

    @property
    def miscounted(self) -> bool:
        """Whether a number that it did give is wrong."""
        return self.failed and bool((self.wrong & ~self.missing).any())

    @property
    def size(self) -> tuple[int, int, int]:
        """What makes an example hard to read: its rows, then its flags, then its `n`."""
        case = self.case
        return case.reward.size, int(case.terminated.sum() + case.truncated.sum()), case.n or 0


Run = Callable[[Case], Trial]
Findings = dict[Fault | None, Trial]  # an example of each fault; None is one that has no name


def _run(layout: Layout, batched: bool, case: Case) -> Trial:
    """Call the user's function on the nearest case that its layout can hold."""
    case = layout.fit(case)
    try:
        result, changed = layout.call(case, batched)
    except Exception as error:
        return Trial(case, complaint=f"It raised {error!r}.", error=error)
    try:
        actual = _as_array(result)
    except (TypeError, ValueError, RuntimeError):
        return Trial(case, complaint=f"It returned {checks.brief(result)}, not numbers.")

    shape = case.reward.shape if batched else case.reward.shape[:1]
    short = actual.ndim > 0 and len(actual) < shape[0]
    if short and (actual.shape[1:] == shape[1:] or not len(actual)):
        return _too_few_rows(case, actual)
    if actual.shape == (2, *shape) and case.estimator == "gae":
        advantage = _advantage_of_pair(case, actual)
        if advantage is None:
            problem = "It returned two arrays, but neither is the other plus value."
            return Trial(case, complaint=f"{problem} Return the advantage alone.")
        actual = advantage
    elif actual.shape != shape:
        return Trial(case, complaint=f"It returned the shape {actual.shape}, not {shape}.")
    fault = _faults.IN_PLACE if changed else None
    return Trial(case, actual.reshape(case.reward.shape), complaint=changed, fault=fault)


def _as_array(result: object) -> np.ndarray:
    if isinstance(result, (list, tuple)):  # whose items may be tensors that need gradients
        return np.array([_as_array(item) for item in result], np.float64)
    return checks.numeric("result", result).astype(np.float64)


def _advantage_of_pair(case: Case, pair: np.ndarray) -> np.ndarray | None:
    """Pick the advantages out of advantages and targets, which come in either order."""
    first, second = pair.reshape(2, *case.reward.shape)
    for advantage, target in ((first, second), (second, first)):
        if not case.differs(target, advantage + case.value).any():
            return advantage
    # Normalised advantages have a mean of 0, or NaN if there is one row.
    return next((x for x in (first, second) if not abs(x.mean()) > case.tolerance), None)


def _too_few_rows(case: Case, actual: np.ndarray) -> Trial:
    """Call it a dropped tail if each episode lost at most `n` rows, and keep what can be judged."""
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


def diagnose(trials: list[Trial], run: Run | None) -> Findings:
    """Return each fault in these one-lane trials with its smallest example, or {} if all passed.

    `run` tries smaller cases, to shrink the examples. Without it they come from `trials`.
    """
    search = _Search(trials, run)
    if not search.failures:
        return {}
    if any(trial.miscounted for trial in search.failures) and not _name_numbers(search, trials):
        search.find(None, lambda trial: trial.miscounted)
    _name_lost_rows(search)

    complaints = dict.fromkeys(x.fault for x in search.failures if x.complaint and not x.error)
    if None in complaints:  # on longer data it leaves out more than a tail
        complaints.pop(_faults.TAIL, None)
    for fault in complaints:
        search.find(fault, functools.partial(_complains_of, fault))
    crash = search.smallest(lambda trial: trial.error is not None)
    if crash is not None:
        short = _only_short_ones_crash(crash, trials)
        search.findings.setdefault(_faults.SHORT_CRASH if short else None, crash)

    if len(search.findings) > 1 and not any(trial.case.ended[:-1].any() for trial in trials):
        search.findings.pop(_faults.CROSSES, None)  # in one episode, a loop may ignore the flags
    return dict(sorted(search.findings.items(), key=lambda item: item[0] is None))


class _Search:
    """Collects the smallest failure that shows each fault."""

    def __init__(self, trials: list[Trial], run: Run | None) -> None:
        self._run = run
        self.failures = sorted((x for x in trials if x.failed), key=lambda x: x.size)
        self.findings: Findings = {}

    def smallest(self, shows: Callable[[Trial], bool]) -> Trial | None:
        """Take the first failure that `shows` accepts, and shrink it for as long as it does."""
        example = next(filter(shows, self.failures), None)
        while example is not None and self._run is not None:
            size = example.size
            tried = map(self._run, example.case.smaller())
            smaller = next((x for x in tried if x.failed and x.size < size and shows(x)), None)
            if smaller is None:
                break
            example = smaller
        return example

    def find(self, fault: Fault | None, shows: Callable[[Trial], bool]) -> bool:
        """Note the fault if a failure shows it. Say whether one did."""
        example = self.smallest(shows)
        if example is not None:
            self.findings.setdefault(fault, example)
        return example is not None


def _name_numbers(search: _Search, trials: list[Trial]) -> bool:
    """Find one or two slips that explain every number, and say whether there are any."""
    case = trials[0].case
    known = _faults.SLIPS["replay" if case.capacity else case.estimator]
    # Nearly every guess is wrong, so the trials that rule out the most go first.
    trials = sorted((x for x in trials if x.actual is not None), key=lambda x: not x.case.name)
    if not any(np.nan_to_num(np.asarray(trial.actual)).any() for trial in trials):
        return False  # several slips leave zeros, so a result of nothing else says nothing
    for count, everywhere in ((1, True), (1, False), (2, True), (2, False)):
        tried = [slip for slip in known if everywhere or not slip.everywhere]
        for slips in itertools.combinations(tried, count):
            against = next((x for x in trials if not _explains(slips, everywhere, x)), None)
            if against is None:
                for fault in dict.fromkeys(slip.fault for slip in slips):
                    shows = functools.partial(_shows, fault, slips, everywhere)
                    if not search.find(fault, functools.partial(shows, True)):
                        search.find(fault, functools.partial(shows, False))
                return bool(search.findings)
            if case.capacity or len(against.case.reward) <= 16:  # a long one would slow each guess
                trials.remove(against)
                trials.insert(0, against)
    return False


def _explains(slips: Sequence[Slip], everywhere: bool, trial: Trial) -> bool:
    """Say whether the slips give the trial's numbers: on every row, or each on some rows."""
    assert trial.actual is not None
    options = [slips]
    later = None
    if not everywhere:
        options += [s for count in range(len(slips)) for s in itertools.combinations(slips, count)]
        later = trial.actual  # so that each row is judged alone, whatever the next one got
    unexplained = ~trial.missing
    for option in options:
        imitation = _faults.imitate(trial.case, option, later)
        blank = np.isnan(trial.actual) & (imitation == 0)  # a row left unfilled may hold NaN
        differs = trial.case.differs(trial.actual, imitation) & ~np.isnan(imitation) & ~blank
        unexplained = unexplained & differs
        if not unexplained.any():
            return True
    return False


def _shows(
    fault: Fault, slips: Sequence[Slip], everywhere: bool, alone: bool, trial: Trial
) -> bool:
    """Say whether it takes this fault to explain the trial, and with `alone`, no other."""
    own = [slip for slip in slips if slip.fault == fault]
    others = [slip for slip in slips if slip.fault != fault]
    return (
        trial.miscounted
        and not np.isnan(_faults.imitate(trial.case, own)).any()  # as one row, normalised
        and _explains(own if alone else slips, everywhere, trial)
        and not _explains(others, everywhere, trial)
    )


def _name_lost_rows(search: _Search) -> None:
    """Name the steps that a buffer never gave out. They are a tail if all lie just before ends."""
    faults = search.findings
    too_long = _faults.TOO_LONG in faults
    late = too_long or _faults.SHIFTED in faults or _faults.IGNORES_N in faults

    def loses(beyond_tail: bool, trial: Trial) -> bool:
        if trial.given is None or (trial.complaint and trial.fault is None):
            return False  # it is a function, or gave transitions that cannot be placed
        lost = (trial.missing & trial.wrong)[:, 0]
        if late:  # a row may be still to come, unless a later one is out
            lost[max(trial.given, default=0) :] = False
        if beyond_tail:
            lost &= trial.case.steps_left > (trial.case.n or 1) + too_long
        return bool(lost.any())

    fault = _faults.NEVER_DRAWN if search.failures[0].case.capacity else None
    if _faults.IGNORES_N in faults or not search.find(fault, functools.partial(loses, True)):
        search.find(_faults.TAIL, functools.partial(loses, False))


def _complains_of(fault: Fault | None, trial: Trial) -> bool:
    return bool(trial.complaint) and trial.error is None and trial.fault is fault


def _only_short_ones_crash(worst: Trial, trials: list[Trial]) -> bool:
    """Say whether every trial without a short episode or window ran to its end."""
    crashed = [trial.case for trial in trials if trial.error is not None]
    overran = len(worst.case.reward) < (worst.case.n or 1)
    if overran and isinstance(worst.error, (IndexError, ValueError)):
        return all(case.n != 1 for case in crashed)  # long episodes end in short windows too
    for case in crashed:
        lengths = case.steps_left[np.append(True, case.ended[:-1, 0])]  # of its episodes
        if lengths.min() > (case.n or 1):
            return False
    return True


def _diagnose_lanes(trials: list[Trial], run: Run, known: Findings) -> Findings:
    """Return what trials of several lanes add to the faults `known` from one lane."""

    def leaks(trial: Trial) -> bool:
        if trial.actual is None:
            return False
        for lane in range(trial.actual.shape[1]):
            alone = run(trial.case.part(lanes=[lane])).actual
            if alone is None or np.isnan(alone).any():
                return False
            if trial.case.differs(alone, trial.actual[:, [lane]]).any():
                return True
        return False

    # Normalising mixes the lanes by design, and a fault without a name may be of that kind.
    if _faults.NORMALISED in known or None in known:
        return {}
    search = _Search(trials, run)
    if not search.find(_faults.LANES, leaks) and not known:
        search.find(None, lambda trial: True)
    return search.findings


def describe(
    fn: object,
    findings: Findings,
    trials: list[Trial],
    inputs: Callable[[Case], dict[str, np.ndarray]],
) -> list[str]:
    """Return the lines of a failure: the faults, their cures, and an example of each.

    `inputs` gives the columns to show of a case.
    """
    known = [fault for fault in findings if fault is not None]
    title = "; and ".join(fault.name for fault in known) or "the fault is not a known one"
    lines = [f"{_name(fn)} is wrong: {title}.", *dict.fromkeys(fault.cure for fault in known)]
    for fault, example in findings.items():
        if len(findings) == 1:
            lead = "The smallest failing input"
        elif fault is None:
            lead = "It also fails in a way that has no name. The smallest such input"
        else:
            lead = f'The smallest input that shows "{fault.name}"'
        case = example.case
        settings = [f"capacity={case.capacity}"] if case.capacity else []
        settings += [f"{key}={value}" for key, value in case.settings.items()]
        if lines[-1]:
            lines.append("")
        lines += [f"{lead} has {', '.join(settings)}:", "", *_table(example, inputs(case)), ""]
        wrong = [f"Row {t} was {x}." for t, x in (example.given or {}).items() if example.wrong[t]]
        lines += wrong[:3]
        if example.complaint:
            lines.append(example.complaint)
    failed = [trial.case.name for trial in trials if trial.failed]
    if failed:
        count = f"It fails {len(failed)} of {len(trials)} cases"
        named = [name for name in failed if name]
        lines.append(f"{count}, among them: {'; '.join(named[:3])}." if named else f"{count}.")
    return lines


def _name(fn: object) -> str:
    name = getattr(fn, "__name__", "<")
    return "The function" if name.startswith("<") else name  # a lambda, or no name at all


def _table(trial: Trial, inputs: dict[str, np.ndarray]) -> list[str]:
    """Lay out a trial's inputs and results in columns, and mark the wrong rows."""
    columns = {**inputs, "expected": trial.case.expected}
    if trial.actual is not None:
        actual = np.where(trial.missing, "none", trial.actual.astype(object))
        columns["actual"] = np.where(trial.excused, "not due", actual)
    length, lanes = trial.wrong.shape
    rows = [["lane", "t", *columns]]
    marks = [""]
    for lane in range(lanes):
        for t in range(max(map(len, columns.values()))):  # some inputs have T + 1 rows
            cells = [lane, t, *(x.item(t, lane) if t < len(x) else "" for x in columns.values())]
            rows.append([f"{x:.6g}" if isinstance(x, float) else str(x) for x in cells])
            marks.append("  <- wrong" if t < length and trial.wrong[t, lane] else "")
    if lanes == 1:
        rows = [row[1:] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [("  " + "  ".join(map(str.rjust, row, widths))).rstrip() for row in rows]
    return [line + mark for line, mark in zip(lines, marks, strict=True)]


def conclude(fn: object, lines: list[str], errors: list[Exception | None], limitation: str) -> None:
    """Raise the lines of a failure, and the `limitation` that keeps `fn` from seeing time limits.

    The first of the `errors` that is not None becomes the cause, so that its traceback prints.
    """
    if limitation:
        lines = [*lines, f"{_name(fn)} cannot see time limits: {limitation}.", _BLIND_CURE]
    if lines:
        cause = next((error for error in errors if error is not None), None)
        raise AssertionError("\n".join(lines)) from cause
