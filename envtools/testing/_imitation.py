"""What a function with known faults would return. A slip is one form of a fault."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from envtools.testing import _faults
from envtools.testing._cases import Case

_MOVED_REWARDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "next reward": lambda reward: np.concatenate([reward[1:], 0 * reward[:1]]),
    "previous reward": lambda reward: np.concatenate([0 * reward[:1], reward[:-1]]),
    "next reward, wrapped": lambda reward: np.roll(reward, -1),
    "previous reward, wrapped": lambda reward: np.roll(reward, 1),
}
# Where two slips explain the same numbers, the earlier is named, so the narrower comes first.
_SHARED = {
    "cut wins": _faults.BOTH,
    "both is neither": _faults.BOTH,
    "cut is final": _faults.TIME_LIMIT,
    "end is not final": _faults.TERMINAL,
    "past cuts": _faults.CROSSES,
    "past ends": _faults.CROSSES,
    "own value at cuts": _faults.OWN_VALUE,
    "zero at cuts": _faults.ZEROED,
    "zero where truncated, afterwards": _faults.ZEROED,
    "backwards": _faults.REVERSE,
    "open end is final": _faults.LAST_ROW,
    "last is final": _faults.LAST_ROW,
    "next episode's value": _faults.WRONG_VALUE,
    "own value": _faults.WRONG_VALUE,
    "blank tail": _faults.TAIL,
    "blank first row": _faults.FIRST_ROW,
    "power less": _faults.GAMMA_OFF,
    **{
        f"{way} {edge}": _faults.SHIFTED
        for way in ("late", "early")
        for edge in ("clear", "wrap", "edge")
    },
    "late set": _faults.SHIFTED,
    "inverted": _faults.INVERTED,
    "inverted done": _faults.INVERTED,
    **dict.fromkeys(_MOVED_REWARDS, _faults.SHIFTED_REWARDS),
    "last row first": _faults.LAST_FIRST,
    "standardised": _faults.NORMALISED,
    "standardised as a sample": _faults.NORMALISED,
    "centred": _faults.NORMALISED,
    "scaled": _faults.NORMALISED,
}
SLIPS = {
    "nstep": {
        **_SHARED,
        "past ends, but no value": _faults.CROSSES,
        "no value past the data": _faults.LAST_ROW,
        "long": _faults.TOO_LONG,
        "short": _faults.TOO_SHORT,
        "no limit": _faults.IGNORES_N,
        "one step": _faults.IGNORES_N,
        "power 1": _faults.GAMMA_ONCE,
        "power n": _faults.GAMMA_N,
        "power more": _faults.GAMMA_OFF,
        "first row's value": _faults.WRONG_VALUE,
        "no discount": _faults.UNDISCOUNTED,
    },
    "gae": {
        **_SHARED,
        "zero at cuts, afterwards": _faults.ZEROED,
        "blank last row": _faults.TAIL,
        "gamma alone": _faults.DECAY,
        "lam alone": _faults.DECAY,
        "plus value": _faults.TARGET,
    },
    "returns": {
        **_SHARED,
        "zero at cuts, afterwards": _faults.ZEROED,
        "blank last row": _faults.TAIL,
        "no discount": _faults.UNDISCOUNTED,
        "discount from the start": _faults.FROM_START,
    },
}
# A few rows can match these by chance, so they are named only if every row does.
EVERYWHERE_ONLY = {"plus value", "inverted", "inverted done"}


class _Rows(NamedTuple):
    """What the function makes of each row."""

    after: list[float]  # the value that it would bootstrap from
    final: list[bool]  # it adds no value
    stops: list[bool]  # it sums no later row
    blank: list[bool]  # it leaves 0


def imitate(case: Case, slips: Collection[str], later: np.ndarray | None = None) -> np.ndarray:
    """Return what a function with these slips gives for one lane, with NaN where that may vary.

    With `later`, a recursion takes the next row's result from there, in place of its own.
    """
    for slip, move in _MOVED_REWARDS.items():
        if slip in slips:
            case = case.but(reward=move(case.reward))
    rows = _rows(case, slips)
    if case.n is None:
        result = np.array(_recursion(case, slips, rows, later))
    else:
        result = np.array(_windows(case, slips, rows))
    if "zero at cuts, afterwards" in slips:
        result[(case.truncated & ~case.terminated)[:, 0]] = 0
    if "zero where truncated, afterwards" in slips:
        result[case.truncated[:, 0]] = 0
    if "discount from the start" in slips:
        result *= case.gamma ** np.arange(len(result))
    if "last row first" in slips:
        result = result[::-1]
    return _normalised(result, slips)[:, None]


def _rows(case: Case, slips: Collection[str]) -> _Rows:
    flags = (_shifted(x[:, 0].tolist(), slips) for x in (case.terminated, case.truncated))
    value = case.value[:, 0].tolist()
    after = case.next_value[:, 0].tolist()
    if "next episode's value" in slips:
        after[:-1] = value[1:]
    rows = _Rows(after, [], [], [])
    past_ends = "past ends" in slips or "past ends, but no value" in slips
    for t, (terminated, truncated) in enumerate(zip(*flags, strict=True)):
        if "inverted" in slips:
            terminated = not terminated
        elif "inverted done" in slips:
            terminated = not (terminated or truncated)
            truncated = False
        if terminated and truncated and "both is neither" in slips:
            terminated = truncated = False
        final = terminated and "end is not final" not in slips
        if truncated:
            final = "cut is final" in slips or (final and "cut wins" not in slips)
        if "own value" in slips or (truncated and "own value at cuts" in slips):
            after[t] = value[t]
        blank = truncated and "zero at cuts" in slips
        if "blank tail" in slips:
            blank |= case.steps_left[t] <= (case.n or 1)
        rows.final.append(final)
        rows.stops.append(
            not past_ends and (terminated or (truncated and "past cuts" not in slips))
        )
        rows.blank.append(blank)
    if "last is final" in slips or ("open end is final" in slips and not rows.stops[-1]):
        rows.final[-1] = True
    rows.blank[0] |= "blank first row" in slips
    rows.blank[-1] |= "blank last row" in slips
    return rows


def _shifted(flags: list[bool], slips: Collection[str]) -> list[bool]:
    for way, _, edge in (slip.partition(" ") for slip in slips):
        if way == "late":
            first = {"clear": False, "set": True, "wrap": flags[-1], "edge": flags[0]}[edge]
            return [first, *flags[:-1]]
        if way == "early":
            return [*flags[1:], {"clear": False, "wrap": flags[0], "edge": flags[-1]}[edge]]
    return flags


def _windows(case: Case, slips: Collection[str], rows: _Rows) -> list[float]:
    reward = case.reward[:, 0].tolist()
    gamma = case.gamma
    n = case.n or 0
    size = n + ("long" in slips) - ("short" in slips)
    if "no limit" in slips:
        size = len(reward)
    elif "one step" in slips:
        size = 1
    if not size:
        return [np.nan] * len(reward)
    decay = 1.0 if "no discount" in slips else gamma
    result = []
    for first in range(len(reward)):
        last = first
        while last + 1 < min(first + size, len(reward)) and not rows.stops[last]:
            last += 1
        window = reward[first : last + 1]
        if "backwards" in slips:
            window.reverse()
        total = sum(decay**i * r for i, r in enumerate(window))
        power = len(window) + ("power more" in slips) - ("power less" in slips)
        if "power 1" in slips:
            power = 1
        elif "power n" in slips:
            power = n
        lost = "no value past the data" in slips and len(window) < size and not rows.stops[last]
        heeded = first if "past ends, but no value" in slips else last
        if not lost and not any(rows.final[heeded : last + 1]):
            total += gamma**power * rows.after[first if "first row's value" in slips else last]
        result.append(0.0 if rows.blank[first] else total)
    return result


def _recursion(
    case: Case, slips: Collection[str], rows: _Rows, later: np.ndarray | None
) -> list[float]:
    """Run GAE's recursion, or that of plain returns."""
    reward = case.reward[:, 0].tolist()
    value = case.value[:, 0].tolist()
    gamma = 1.0 if "no discount" in slips else case.gamma
    decay = 1.0 if "lam alone" in slips else gamma
    if case.lam is not None and "gamma alone" not in slips:
        decay *= case.lam
    order = range(len(reward))[:: 1 if "backwards" in slips else -1]
    result = [0.0] * len(reward)
    carry = 0.0
    for t in order:
        bootstrap = 0.0 if rows.final[t] else rows.after[t]
        if "power less" not in slips:
            bootstrap *= gamma
        if rows.stops[t]:
            carry = 0.0
        if case.lam is not None:
            carry = reward[t] + bootstrap - value[t] + decay * carry
        elif rows.stops[t] or t == order[0]:
            carry = reward[t] + bootstrap
        else:
            carry = reward[t] + decay * carry
        if rows.blank[t]:
            carry = 0.0
        added = value[t] * ("plus value" in slips)
        result[t] = carry + added
        if later is not None:
            carry = float(np.nan_to_num(later[t, 0])) - added
    return result


def _normalised(result: np.ndarray, slips: Collection[str]) -> np.ndarray:
    sample = "standardised as a sample" in slips
    standardised = sample or "standardised" in slips
    if standardised or "scaled" in slips:
        if result.std() < 0.1:  # the function's epsilon decides
            return np.full_like(result, np.nan)
        result = result / result.std(ddof=int(sample))
    if standardised or "centred" in slips:
        result = result - result.mean()
    return result
