"""The checks of returns and GAE, and what they share with the checks of buffers.

Every check takes the same three steps:

1. It runs the user's code on many cases. Each run is a `Trial`, with a number for each row.
2. `_diagnose` looks for one or two known slips whose imitation gives the same numbers, and for the
   smallest case that shows each fault. Faults that are not in the numbers, such as a changed input
   or a lost row, are seen directly by the run.
3. `conclude` raises the message.

Whether a check passes depends on `reference` alone. The imitations only choose the name.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from envtools._data import checks
from envtools.testing import _cases, _faults
from envtools.testing._cases import Case
from envtools.testing._conventions import Convention, Layout, UnreadableError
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
      place of the advantage; a normalised result; rows in reverse order, or left out.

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
    cases = list(_cases.one_lane(layout.estimator, seed))
    if checks.flag("batched", batched):
        cases += _cases.several_lanes(layout.estimator, seed)
    run = functools.partial(_run, layout, batched)
    conclude(layout.fn, list(map(run, cases)), run, layout.limitation, layout.shown)


@dataclasses.dataclass(eq=False)
class Trial:
    """What came of a case: numbers, a complaint about something else, or both.

    Attributes:
        actual: The `[T, N]` result, with NaN in the missing rows.
        missing: Marks the rows that got no result. If any of them was due, there is a complaint.
        complaint: What else was wrong, as a sentence.
        fault: The name of that complaint, if it has one.
        error: What the code raised.
        given: For a buffer, the transition from which each row's number was worked out.
    """

    case: Case
    actual: np.ndarray | None = None
    missing: np.ndarray | np.bool_ = np.False_
    complaint: str = ""
    fault: Fault | None = None
    error: Exception | None = None
    given: dict[int, object] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def wrong(self) -> np.ndarray:
        """Marks the rows with a wrong number."""
        if self.actual is None:
            return np.zeros(self.case.reward.shape, bool)
        return self.case.differs(self.actual, self.case.expected) & ~self.missing

    @property
    def failed(self) -> bool:
        return bool(self.complaint or self.wrong.any())


Run = Callable[[Case], Trial]


def crashed(case: Case, error: Exception) -> Trial:
    """Return the trial of code that raised an error, or gave something that cannot be read."""
    if isinstance(error, UnreadableError):
        return Trial(case, complaint=str(error))
    return Trial(case, complaint=f"It raised {error!r}.", fault=_faults.CRASH, error=error)


def _run(layout: Layout, batched: bool, case: Case) -> Trial:
    """Call the user's function on the nearest case that its layout can hold."""
    case = layout.fit(case)
    try:
        result, changed = layout.call(case, batched)
    except Exception as error:
        return crashed(case, error)
    try:
        actual = _as_array(result)
    except (TypeError, ValueError, RuntimeError):
        return Trial(case, complaint=f"It returned {checks.brief(result)}, not numbers.")

    rows, lanes = case.reward.shape
    shape = (rows, lanes) if batched else (rows,)
    short = actual.ndim > 0 and len(actual) < rows
    if short and (actual.shape[1:] == shape[1:] or not len(actual)):
        return _too_few_rows(case, actual.reshape(-1, lanes))
    if actual.shape == (2, *shape) and case.estimator == "gae":
        advantage = _advantage_of_pair(case, actual)
        if advantage is None:
            problem = "It returned two arrays, but neither is the other plus value."
            return Trial(case, complaint=f"{problem} Return the advantage alone.")
        actual = advantage
    elif actual.shape != shape:
        return Trial(case, complaint=f"It returned the shape {actual.shape}, not {shape}.")

    trial = Trial(case, actual.reshape(rows, lanes))
    if changed:
        return Trial(case, trial.actual, complaint=changed, fault=_faults.IN_PLACE)
    alone = (_run(layout, batched, case.part(lanes=[lane])) for lane in range(lanes))
    if lanes > 1 and trial.failed and not any(x.failed for x in alone):
        return Trial(case, trial.actual, complaint="Each lane is right alone.", fault=_faults.LANES)
    return trial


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
    lost = len(case.reward) - len(actual)
    n = case.n or 1
    complaint = f"It returned {len(actual)} of {len(case.reward)} rows."
    fault = _faults.TAIL if lost <= n * (1 + case.ended.sum()) else _faults.LOST
    if lost > n or (lost != n - 1 and case.ended[:-1].any()):  # which rows are left is unknown
        return Trial(case, complaint=complaint, fault=fault)
    padded = np.pad(actual, ((0, lost), (0, 0)), constant_values=np.nan)
    return Trial(case, padded, np.indices(padded.shape)[0] >= len(actual), complaint, fault)


def _diagnose(trials: list[Trial], run: Run | None) -> dict[Fault | None, Trial]:
    """Return each fault that the trials show, with its smallest example. None is one with no name.

    `run` tries smaller cases, to shrink the examples. Without it they come from `trials`.
    """
    failures = sorted((x for x in trials if x.failed), key=lambda x: x.case.size)
    if not failures:
        return {}
    slips, everywhere = _guess(trials)
    suspects = [slip.fault for slip in slips] + [x.fault for x in failures if x.fault]
    findings: dict[Fault | None, Trial] = {}
    for fault in [*dict.fromkeys(suspects), None]:
        own = [slip for slip in slips if slip.fault == fault]
        for culprits in (own or slips, slips):  # an example of this fault alone is the clearest
            shows = functools.partial(_shows, fault, culprits, everywhere)
            if fault not in findings and (example := next(filter(shows, failures), None)):
                findings[fault] = _shrunk(example, run, shows) if run else example

    if _faults.LOST in findings:  # on longer data it leaves out more than a tail
        findings.pop(_faults.TAIL, None)
    if _faults.CRASH in findings and _only_short_ones_crash(findings[_faults.CRASH], failures):
        findings[_faults.SHORT_CRASH] = findings.pop(_faults.CRASH)
    if len(findings) > 1 and not any(trial.case.ended[:-1].any() for trial in trials):
        findings.pop(_faults.CROSSES, None)  # in one episode, a loop may ignore the flags
    return findings or {None: failures[0]}


def _shrunk(example: Trial, run: Run, shows: Callable[[Trial], bool]) -> Trial:
    """Make an example smaller for as long as it still shows the fault."""
    for trial in map(run, example.case.smaller()):
        if trial.case.size < example.case.size and shows(trial):
            return _shrunk(trial, run, shows)
    return example


def _guess(trials: list[Trial]) -> tuple[Sequence[Slip], bool]:
    """Return one or two slips that explain every number, or none, and if they strike every row."""
    case = trials[0].case
    known = _faults.SLIPS["replay" if case.capacity else case.estimator]
    trials = [x for x in trials if x.actual is not None and x.actual.shape[1] == 1]
    # Several slips leave zeros, so a result of nothing else says nothing.
    only_zeros = not any(np.nan_to_num(np.asarray(trial.actual)).any() for trial in trials)
    if only_zeros or not any(trial.wrong.any() for trial in trials):
        return (), True
    # Nearly every guess is wrong, so the trials that rule out the most go first.
    trials.sort(key=lambda x: not x.case.name)
    for count, everywhere in ((1, True), (1, False), (2, True), (2, False)):
        tried = [slip for slip in known if everywhere or not slip.everywhere]
        for slips in itertools.combinations(tried, count):
            against = next((x for x in trials if not _explains(slips, everywhere, x)), None)
            if against is None:
                return slips, everywhere
            if case.capacity or len(against.case.reward) <= 16:  # a long one would slow each guess
                trials.remove(against)
                trials.insert(0, against)
    return (), True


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


def _shows(fault: Fault | None, slips: Sequence[Slip], everywhere: bool, trial: Trial) -> bool:
    """Say whether the trial complains of this fault, or its numbers cannot be explained without."""
    if trial.complaint and trial.fault == fault:
        return True
    if not trial.wrong.any() or trial.wrong.shape[1] > 1:  # an imitation has one lane
        return False
    if not slips:
        return fault is None
    others = [slip for slip in slips if slip.fault != fault]
    return (
        not np.isnan(_faults.imitate(trial.case, slips)).any()  # as one row, normalised
        and _explains(slips, everywhere, trial)
        and not _explains(others, everywhere, trial)
    )


def _only_short_ones_crash(smallest: Trial, trials: list[Trial]) -> bool:
    """Say whether every trial without a short episode or window ran to its end."""
    if smallest.case.capacity:  # a replay buffer has one long script, with short episodes in it
        return False
    cases = [trial.case for trial in trials if trial.error is not None]
    overran = len(smallest.case.reward) < (smallest.case.n or 1)
    if overran and isinstance(smallest.error, (IndexError, ValueError)):
        return all(case.n != 1 for case in cases)  # long episodes end in short windows too
    for case in cases:
        lengths = case.steps_left[np.append(True, case.ended[:-1, 0])]  # of its episodes
        if lengths.min() > (case.n or 1):
            return False
    return True


def conclude(
    fn: object,
    trials: list[Trial],
    run: Run | None,
    limitation: str,
    inputs: Callable[[Case], dict[str, np.ndarray]],
    legend: Sequence[str] = (),
) -> None:
    """If a trial failed, raise the faults, their cures, and an example of each.

    Args:
        fn: The user's function or class.
        trials: What came of each case.
        run: Tries another case, if that can be done.
        limitation: What keeps `fn` from seeing time limits, or "". It is a failure too.
        inputs: Gives the columns to show of a case.
        legend: Lines that explain the examples.
    """
    name = getattr(fn, "__name__", "<")
    if name.startswith("<"):  # a lambda, or no name at all
        name = "The function"
    findings = _diagnose(trials, run)
    lines = []
    if findings:
        known = [fault for fault in findings if fault is not None]
        title = "; and ".join(fault.name for fault in known) or "the fault is not a known one"
        lines += [f"{name} is wrong: {title}.", *dict.fromkeys(fault.cure for fault in known)]
        for fault, example in findings.items():
            if len(findings) == 1:
                lead = "The smallest failing input"
            elif fault is None:
                lead = "It also fails in a way that has no name. The smallest such input"
            else:
                lead = f'The smallest input that shows "{fault.name}"'
            lines += [""] if lines[-1] else []
            lines += _example(lead, example, inputs(example.case))
        failed = [trial.case.name for trial in trials if trial.failed]
        count = f"It fails {len(failed)} of {len(trials)} cases"
        named = "; ".join([case for case in failed if case][:3])
        lines += [f"{count}, among them: {named}." if named else f"{count}.", *legend]
    if limitation:
        lines += [f"{name} cannot see time limits: {limitation}.", _BLIND_CURE]
    if lines:
        cause = next((x.error for x in findings.values() if x.error is not None), None)
        raise AssertionError("\n".join(lines)) from cause  # so that its traceback prints


def _example(lead: str, trial: Trial, inputs: dict[str, np.ndarray]) -> list[str]:
    """Show a trial's settings, a table with the wrong rows marked, and what else was wrong."""
    case = trial.case
    settings = [f"capacity={case.capacity}"] if case.capacity else []
    settings += [f"{key}={value}" for key, value in case.settings.items()]
    lines = [f"{lead} has {', '.join(settings)}:", ""]

    columns = {**inputs, "expected": case.expected}
    if trial.actual is not None:
        columns["actual"] = np.where(trial.missing, "none", trial.actual.astype(object))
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
    for row, mark in zip(rows, marks, strict=True):
        lines.append(("  " + "  ".join(map(str.rjust, row, widths))).rstrip() + mark)

    wrong = [f"Row {t} was {x}." for t, x in trial.given.items() if trial.wrong[t]]
    lines += ["", *wrong[:3]]
    return [*lines, trial.complaint] if trial.complaint else lines
