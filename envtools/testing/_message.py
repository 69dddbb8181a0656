"""The text of a failed check."""

from __future__ import annotations

from typing import Any

import numpy as np

from envtools.testing._faults import Fault
from envtools.testing._trials import Trial


def message(name: str, worst: Trial, faults: list[Fault], trials: list[Trial]) -> str:
    case = worst.case
    title = "; and ".join(fault.name for fault in faults) or "the fault is not a known one"
    lines = [f"{name} is wrong: {title}.", *dict.fromkeys(fault.cure for fault in faults)]
    settings = ", ".join(f"{key}={value}" for key, value in case.settings.items())
    lines += ["", f"The smallest failing input has {settings}:", "", *_table(worst), ""]
    if worst.complaint:
        lines.append(worst.complaint)
    if worst.missing is not False:
        lines.append("A result is the transition's reward + discount * V(next_obs).")
    failed = [trial.case.name for trial in trials if trial.failed]
    count = f"It fails {len(failed)} of {len(trials)} cases"
    named = [name for name in failed if name]
    lines.append(f"{count}, among them: {'; '.join(named[:3])}." if named else f"{count}.")
    return "\n".join(lines)


def _table(trial: Trial) -> list[str]:
    case = trial.case
    row, lane = np.indices(case.reward.shape)
    columns: dict[str, Any] = {"lane": lane} if lane.any() else {}
    columns |= {"t": row, **case.inputs, "expected": case.expected}
    cells = {
        name: [_shown(x) for x in values.T.ravel().tolist()] for name, values in columns.items()
    }
    marks = [""] * row.size
    if trial.actual is not None:
        actual = np.array([_shown(x) for x in trial.actual.T.ravel().tolist()], object)
        for mask, word in ((trial.missing, "none"), (trial.excused, "not yet")):
            actual[np.broadcast_to(mask, row.shape).T.ravel()] = word
        cells["actual"] = actual.tolist()
        marks = ["  <- wrong" * wrong for wrong in trial.wrong.T.ravel().tolist()]
    widths = [max(map(len, [name, *values])) for name, values in cells.items()]
    rows = [list(cells), *zip(*cells.values(), strict=True)]
    return [
        "  " + "  ".join(map(str.rjust, row, widths)) + mark
        for row, mark in zip(rows, ["", *marks], strict=True)
    ]


def _shown(value: bool | float) -> str:
    return str(value) if isinstance(value, bool) else f"{value:.6g}"
