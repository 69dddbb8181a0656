"""The known faults: their names and their cures."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from envtools.testing._cases import Case


class Fault(NamedTuple):
    name: str
    cure: str


TIME_LIMIT = Fault(
    "a time limit is treated as an ending",
    "Where truncated is set and terminated is not, stop there but still bootstrap from next_value.",
)
TERMINAL = Fault("a bootstrap from a terminal state", "Where terminated is set, add no value.")
CROSSES = Fault(
    "the window crosses an episode's end",
    "Stop at a row with either flag: the rows after it belong to another episode.",
)
TOO_LONG = Fault("the window is one step too long", "Sum the rewards of rows t to t + n - 1.")
TOO_SHORT = Fault("the window is one step too short", TOO_LONG.cure)
_POWER = "After k rewards, discount the value by gamma**k. Near an end, k is less than n."
GAMMA_ONCE = Fault("gamma where gamma**k belongs", _POWER)
GAMMA_N = Fault("gamma**n where gamma**k belongs", _POWER)
GAMMA_OFF = Fault("the power of gamma on the value is off by one", _POWER)
REVERSE = Fault(
    "discounting in reverse", "A row's own term has weight 1, and later rows weigh less and less."
)
BOTH = Fault("both flags at once are mishandled", "The episode ends, and terminated wins.")
SHIFTED = Fault(
    "the flags are shifted by a step",
    "A flag in row t says that step t was its episode's last. With convention='starts', it says "
    "that step t - 1 was.",
)
INVERTED = Fault(
    "the flags are inverted", "A done is 1 where an episode ends, and a mask is 0 there."
)
SHIFTED_REWARDS = Fault("the rewards are shifted by a step", "Row t begins with reward[t].")
FIRST_ROW = Fault("the first row is skipped", "Run a backward loop down to row 0, not to row 1.")
LAST_ROW = Fault(
    "the end of the data is treated as an ending",
    "The episode goes on after the last row, so bootstrap from next_value there.",
)
WRONG_VALUE = Fault(
    "the bootstrap takes the wrong row's value",
    "Use next_value of the window's last row. After a time limit, value[t + 1] is a new episode's.",
)
DECAY = Fault(
    "the trace does not decay by gamma * lam", "A[t] = delta[t] + gamma * lam * A[t + 1]."
)
TARGET = Fault("the result is the target, not the advantage", "Do not add value to it.")
TAIL = Fault(
    "a dropped tail", "Every step gets a result. The last ones before an end get shorter windows."
)
SHORT_CRASH = Fault(
    "a crash on a short episode or window", "A window may have a single step, whatever n is."
)
IN_PLACE = Fault("an input is changed in place", "Copy it first: the caller still needs it.")
LANES = Fault(
    "lanes leak into each other",
    "Each lane is right alone but wrong beside another. Keep every sum and mask to its own column.",
)
TWICE = Fault("a step is given out twice", "Remove a step from the buffer once it is out.")
OWN_VALUE = Fault(
    "a time limit bootstraps from the step's own value",
    "value[t] is that of the observation before the step. Use the final observation's.",
)
ZEROED = Fault(
    "the result is zeroed at a time limit",
    "Some code does so on purpose, and learns nothing from that step. Bootstrap from next_value.",
)
NORMALISED = Fault(
    "the result is normalised",
    "Normalising does no harm in training, but it hides the numbers. Check them before that step.",
)
IGNORES_N = Fault("n is ignored", TOO_LONG.cure)
IGNORES_GAMMA = Fault("gamma is ignored", "Use the gamma that is passed in, and not a constant.")
IGNORES_LAM = Fault("lam is ignored", "Use the lam that is passed in, and not a constant.")
LAST_FIRST = Fault("the rows are in reverse order", "After a backward loop, reverse the list.")
UNDISCOUNTED = Fault("the rewards are not discounted", "Weigh the reward of row t + i by gamma**i.")
FROM_START = Fault("the discount counts from row 0, not from each row", UNDISCOUNTED.cure)


# What a function with known faults would return. A slip is one form of a fault.


_MOVED_REWARDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "next reward": lambda reward: np.concatenate([reward[1:], 0 * reward[:1]]),
    "previous reward": lambda reward: np.concatenate([0 * reward[:1], reward[:-1]]),
    "next reward, wrapped": lambda reward: np.roll(reward, -1),
    "previous reward, wrapped": lambda reward: np.roll(reward, 1),
}
# Where two slips explain the same numbers, the earlier is named, so the narrower comes first.
_SHARED = {
    "cut wins": BOTH,
    "both is neither": BOTH,
    "cut is final": TIME_LIMIT,
    "end is not final": TERMINAL,
    "past cuts": CROSSES,
    "past ends": CROSSES,
    "own value at cuts": OWN_VALUE,
    "zero at cuts": ZEROED,
    "zero where truncated, afterwards": ZEROED,
    "backwards": REVERSE,
    "open end is final": LAST_ROW,
    "last is final": LAST_ROW,
    "next episode's value": WRONG_VALUE,
    "own value": WRONG_VALUE,
    "blank tail": TAIL,
    "blank first row": FIRST_ROW,
    "power less": GAMMA_OFF,
    **{f"{way} {edge}": SHIFTED for way in ("late", "early") for edge in ("clear", "wrap", "edge")},
    "late set": SHIFTED,
    "inverted": INVERTED,
    "inverted done": INVERTED,
    **dict.fromkeys(_MOVED_REWARDS, SHIFTED_REWARDS),
    "last row first": LAST_FIRST,
    "standardised": NORMALISED,
    "standardised as a sample": NORMALISED,
    "centred": NORMALISED,
    "scaled": NORMALISED,
}
SLIPS = {
    "nstep": {
        **_SHARED,
        "past ends, but no value": CROSSES,
        "no value past the data": LAST_ROW,
        "long": TOO_LONG,
        "short": TOO_SHORT,
        "no limit": IGNORES_N,
        "one step": IGNORES_N,
        "power 1": GAMMA_ONCE,
        "power n": GAMMA_N,
        "power more": GAMMA_OFF,
        "first row's value": WRONG_VALUE,
        "no discount": UNDISCOUNTED,
    },
    "gae": {
        **_SHARED,
        "zero at cuts, afterwards": ZEROED,
        "blank last row": TAIL,
        "gamma alone": DECAY,
        "lam alone": DECAY,
        "plus value": TARGET,
    },
    "returns": {
        **_SHARED,
        "zero at cuts, afterwards": ZEROED,
        "blank last row": TAIL,
        "no discount": UNDISCOUNTED,
        "discount from the start": FROM_START,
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
