"""The text of a failed check."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from envtools.testing._cases import Case
from envtools.testing._diagnosis import Finding
from envtools.testing._faults import Fault
from envtools.testing._trials import Trial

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
