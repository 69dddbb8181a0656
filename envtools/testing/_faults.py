"""The known faults: their names, their cures, and what a function that has them would return."""

from __future__ import annotations

from collections.abc import Collection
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
    "terminated[t] and truncated[t] say that step t was its episode's last.",
)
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

# Each way of going wrong that `imitate` knows, and the fault that it is a form of.
_SHARED = {
    "cut is final": TIME_LIMIT,
    "end is not final": TERMINAL,
    "past cuts": CROSSES,
    "past ends": CROSSES,
    "backwards": REVERSE,
    "cut wins": BOTH,
    "last is final": LAST_ROW,
    "open end is final": LAST_ROW,
    **{f"{way} {edge}": SHIFTED for way in ("late", "early") for edge in ("clear", "wrap", "edge")},
}
NSTEP_SLIPS = {
    **_SHARED,
    "past ends, but no value": CROSSES,
    "no value past the data": LAST_ROW,
    "long": TOO_LONG,
    "short": TOO_SHORT,
    "power 1": GAMMA_ONCE,
    "power n": GAMMA_N,
    "power less": GAMMA_OFF,
    "power more": GAMMA_OFF,
    "first row's value": WRONG_VALUE,
    "next episode's value": WRONG_VALUE,
}
GAE_SLIPS = {
    **_SHARED,
    "next episode's value": WRONG_VALUE,
    "gamma alone": DECAY,
    "lam alone": DECAY,
    "plus value": TARGET,
}


def imitate(case: Case, slips: Collection[str]) -> np.ndarray:
    """Return what a function with these slips gives for one lane, with NaN where that may vary."""
    flags = (_shifted(x[:, 0].tolist(), slips) for x in (case.terminated, case.truncated))
    final = []
    stops = []
    for terminated, truncated in zip(*flags, strict=True):
        ends = terminated and "end is not final" not in slips
        if truncated:
            ends = "cut is final" in slips or (ends and "cut wins" not in slips)
        final.append(ends)
        stops.append(terminated or (truncated and "past cuts" not in slips))
    if "past ends" in slips or "past ends, but no value" in slips:
        stops = [False] * len(stops)
    final[-1] |= "last is final" in slips or ("open end is final" in slips and not stops[-1])
    after = case.next_value[:, 0].tolist()
    if "next episode's value" in slips:
        after[:-1] = case.value[1:, 0].tolist()
    sums = _gae if case.n is None else _nstep
    return np.array(sums(case, slips, after, final, stops))[:, None]


def _shifted(flags: list[bool], slips: Collection[str]) -> list[bool]:
    for way, _, edge in (slip.partition(" ") for slip in slips):
        if way == "late":
            return [{"clear": False, "wrap": flags[-1], "edge": flags[0]}[edge], *flags[:-1]]
        if way == "early":
            return [*flags[1:], {"clear": False, "wrap": flags[0], "edge": flags[-1]}[edge]]
    return flags


def _nstep(
    case: Case, slips: Collection[str], after: list[float], final: list[bool], stops: list[bool]
) -> list[float]:
    reward = case.reward[:, 0].tolist()
    gamma = case.gamma
    n = case.n or 0
    size = n + ("long" in slips) - ("short" in slips)
    if not size:
        return [np.nan] * len(reward)
    result = []
    for first in range(len(reward)):
        last = first
        while last + 1 < min(first + size, len(reward)) and not stops[last]:
            last += 1
        window = reward[first : last + 1]
        if "backwards" in slips:
            window.reverse()
        total = sum(gamma**i * r for i, r in enumerate(window))
        power = len(window) + ("power more" in slips) - ("power less" in slips)
        if "power 1" in slips:
            power = 1
        elif "power n" in slips:
            power = n
        lost = "no value past the data" in slips and len(window) < size and not stops[last]
        heeded = first if "past ends, but no value" in slips else last
        if not lost and not any(final[heeded : last + 1]):
            total += gamma**power * after[first if "first row's value" in slips else last]
        result.append(total)
    return result


def _gae(
    case: Case, slips: Collection[str], after: list[float], final: list[bool], stops: list[bool]
) -> list[float]:
    reward = case.reward[:, 0].tolist()
    value = case.value[:, 0].tolist()
    decay = 1.0 if "lam alone" in slips else case.gamma
    decay *= 1.0 if "gamma alone" in slips else case.lam or 0.0
    result = [0.0] * len(reward)
    carry = 0.0
    for t in range(len(reward))[:: 1 if "backwards" in slips else -1]:
        delta = reward[t] + (0.0 if final[t] else case.gamma * after[t]) - value[t]
        carry = delta + (0.0 if stops[t] else decay * carry)
        result[t] = carry + value[t] * ("plus value" in slips)
    return result
