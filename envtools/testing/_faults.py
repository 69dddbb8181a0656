"""The known faults, and what code that has them would return.

A fault has a name and a cure. A slip is one exact way to commit it: flags are "shifted by a step"
whether they are read a row early or a row late. `imitate` works out the numbers that a set of slips
would give, and a fault is named only if those are the user's numbers.

To teach the checks a new fault, add a `Slip` to the fitting list below, and a wrong implementation
to the tests.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from envtools.testing._cases import ARRAYS, Case

# The value of an observation of zeros, as in a slot that was never written. It is not 0, so that a
# bootstrap from there shows.
EMPTY_VALUE = -1000.0


class Fault(NamedTuple):
    """What a failed check says is wrong, and how to put it right."""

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
    "The episode goes on after the newest step, so a window that stops there bootstraps.",
)
WRONG_VALUE = Fault(
    "the bootstrap takes the wrong row's value",
    "Use what followed the window's last step. After a time limit, row t + 1 is a new episode's.",
)
DECAY = Fault(
    "the trace does not decay by gamma * lam", "A[t] = delta[t] + gamma * lam * A[t + 1]."
)
TARGET = Fault("the result is the target, not the advantage", "Do not add value to it.")
TAIL = Fault(
    "a dropped tail", "Every step gets a result. The last ones before an end get shorter windows."
)
LOST = Fault(
    "a step never comes out", "Every step gets a result. In a ring, draw from every filled slot."
)
CRASH = Fault("it raises an error", "The traceback is printed above.")
SHORT_CRASH = Fault(
    "a crash on a short episode or window", "A window may have a single step, whatever n is."
)
IN_PLACE = Fault("an input is changed in place", "Copy it first: the caller still needs it.")
LANES = Fault("lanes leak into each other", "Keep every sum and mask to its own column.")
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
MIXED = Fault(
    "a row's fields come from different steps", "Write and read every field at the same index."
)

# Faults that only a replay buffer can have.
UNWRITTEN = Fault("a slot that was never written is sampled", "Draw only from the filled slots.")
WRITE_HEAD = Fault(
    "a window runs past the write head",
    "The slot after the newest step is empty, or holds the oldest. Stop there, or skip such rows.",
)
WRAP = Fault(
    "a window breaks where the ring wraps", "Slot 0 follows the last: take indices modulo capacity."
)
RESET_OBS = Fault(
    "a time limit's next_obs is the next episode's first",
    "Keep the final observation: the next slot holds the one after the reset.",
)
STALE_FLAG = Fault(
    "a slot keeps the flag of the step that it held before", "Write every field on every add."
)


class _Lane(NamedTuple):
    """What an estimator makes of one lane. `imitate` starts from the truth, and slips change it."""

    # The `[T]` arrays of the case.
    reward: np.ndarray
    value: np.ndarray
    next_value: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    # What it does at each row.
    final: np.ndarray  # it adds no value
    stops: np.ndarray  # it sums no later row
    blank: np.ndarray  # it leaves 0 as the result
    # How it sums.
    gamma: float  # the discount on a value
    decay: float  # the discount from one reward to the next
    lam: float
    n: int
    case: Case
    power: Callable[[int], int] = lambda k: k  # of gamma on the value, after k rewards
    backwards: bool = False  # later rows weigh more
    first_value: bool = False  # a window bootstraps from its first row
    any_final: bool = False  # a final row anywhere in a window takes its value away
    afterwards: tuple[Callable[[np.ndarray], np.ndarray], ...] = ()  # done to the whole result

    def then(self, change: Callable[[np.ndarray], np.ndarray]) -> _Lane:
        """Return a lane that also does this to its result."""
        return self._replace(afterwards=(*self.afterwards, change))


class Slip(NamedTuple):
    """One exact form of a fault.

    Attributes:
        everywhere: Name it only if it explains every row, since a few can match it by chance.
    """

    fault: Fault
    change: Callable[[_Lane], _Lane]
    everywhere: bool = False


def _sets(fault: Fault, **fields: Any) -> Slip:
    """Return a slip that gives some fields of the lane fixed values."""
    return Slip(fault, lambda x: x._replace(**fields))


def _moves_flags(move: Callable[[np.ndarray], np.ndarray]) -> Slip:
    return Slip(SHIFTED, lambda x: x._replace(final=move(x.final), stops=move(x.stops)))


def _with(array: np.ndarray, rows: Any, value: Any) -> np.ndarray:
    """Return a copy with `value` in these rows."""
    array = array.copy()
    array[rows] = value
    return array


def _takes_values(x: _Lane, rows: Any, values: np.ndarray) -> _Lane:
    """Bootstrap from other `[T]` values at these rows."""
    return x._replace(next_value=_with(x.next_value, rows, values[rows]))


def _next_rows_value(x: _Lane) -> np.ndarray:
    return np.append(x.value[1:], x.next_value[-1])


def _runs_on(x: _Lane, empty_value: float) -> _Lane:
    """Let windows pass the last row: into padding, or a ring's empty slots and oldest steps."""
    return x._replace(
        reward=_slots(x, x.reward, 0),
        next_value=_slots(x, x.next_value, empty_value),
        final=_slots(x, x.final, False),
        stops=_slots(x, x.stops, False),
    )


def _slots(x: _Lane, column: np.ndarray, empty: float) -> np.ndarray:
    """Return a column, and after it what a reader would find who went on past its last row."""
    capacity = x.case.capacity or len(column) + x.n
    padding = np.full(max(capacity - len(column), 0), empty, column.dtype)
    return np.concatenate([column, padding, column[-capacity:]])


def _reads_past_the_head(x: _Lane) -> _Lane:
    """Take the newest step's `next_obs` from the slot after it."""
    return _takes_values(x, -1, _slots(x, x.value, EMPTY_VALUE)[1 : len(x.value) + 1])


def _stops_at_the_wrap(x: _Lane) -> _Lane:
    last_slot = slice(x.case.capacity - 1, None, x.case.capacity)
    return x._replace(stops=_with(x.stops, last_slot, True))


def _keeps_old_flags(x: _Lane) -> _Lane:
    """Set a slot's flag, and never clear it."""
    final = x.final.copy()
    for t in range(x.case.capacity, len(final)):
        final[t] |= final[t - x.case.capacity]
    return x._replace(final=final, stops=x.stops | final)


def _standardised(result: np.ndarray, ddof: int) -> np.ndarray:
    if result.std() < 0.1:  # the function's epsilon decides
        return np.full_like(result, np.nan)
    return (result - result.mean()) / result.std(ddof=ddof)


def _misses_both_flags(x: _Lane) -> _Lane:
    """Go on where both flags are set, as `terminated + truncated == 1` does."""
    both = x.terminated & x.truncated
    return x._replace(final=x.final & ~both, stops=x.stops & ~both)


# Where two slips explain the same numbers, the earlier is named, so the narrower comes first.
# Several slips take effect in this order too.
_ANY = [
    Slip(BOTH, lambda x: x._replace(final=x.final & ~x.truncated)),
    Slip(BOTH, _misses_both_flags),
    Slip(TIME_LIMIT, lambda x: x._replace(final=x.final | x.truncated)),
    Slip(TERMINAL, lambda x: x._replace(final=x.final & ~x.terminated)),
    Slip(CROSSES, lambda x: x._replace(stops=x.terminated)),
    Slip(CROSSES, lambda x: x._replace(stops=np.zeros_like(x.stops))),
    Slip(OWN_VALUE, lambda x: _takes_values(x, x.truncated, x.value)),
    _sets(REVERSE, backwards=True),
    Slip(LAST_ROW, lambda x: x._replace(final=_with(x.final, -1, x.final[-1] | ~x.stops[-1]))),
    Slip(LAST_ROW, lambda x: x._replace(final=_with(x.final, -1, True))),
    Slip(WRONG_VALUE, lambda x: x._replace(next_value=x.value)),
    _sets(GAMMA_OFF, power=lambda k: k - 1),
    _moves_flags(lambda flags: np.append(False, flags[:-1])),
    _moves_flags(lambda flags: np.append(True, flags[:-1])),
    _moves_flags(lambda flags: np.append(flags[-1], flags[:-1])),
    _moves_flags(lambda flags: np.append(flags[1:], False)),
    _moves_flags(lambda flags: np.append(flags[1:], flags[-1])),
    _moves_flags(lambda flags: np.append(flags[1:], flags[0])),
    *(_sets(IGNORES_GAMMA, gamma=usual, decay=usual) for usual in (0.99, 0.95, 0.9)),
]
_RETURNS_AND_GAE = [
    Slip(ZEROED, lambda x: x.then(lambda result: result * (x.terminated | ~x.truncated))),
    Slip(TAIL, lambda x: x._replace(blank=_with(x.blank, -1, True))),
]
_NOT_REPLAY = [
    Slip(ZEROED, lambda x: x._replace(blank=x.truncated)),
    Slip(ZEROED, lambda x: x.then(lambda result: result * ~x.truncated)),
    Slip(WRONG_VALUE, lambda x: x._replace(next_value=_next_rows_value(x))),
    Slip(TAIL, lambda x: x._replace(blank=x.blank | (x.case.steps_left <= (x.case.n or 1)))),
    Slip(FIRST_ROW, lambda x: x._replace(blank=_with(x.blank, 0, True))),
    Slip(INVERTED, lambda x: x._replace(final=~x.final, stops=~x.final | x.truncated), True),
    Slip(INVERTED, lambda x: x._replace(final=~x.stops, stops=~x.stops), True),
    Slip(SHIFTED_REWARDS, lambda x: x._replace(reward=np.append(x.reward[1:], 0))),
    Slip(SHIFTED_REWARDS, lambda x: x._replace(reward=np.append(0, x.reward[:-1]))),
    Slip(SHIFTED_REWARDS, lambda x: x._replace(reward=np.append(x.reward[-1], x.reward[:-1]))),
    Slip(LAST_FIRST, lambda x: x.then(np.flip)),
    Slip(NORMALISED, lambda x: x.then(lambda result: _standardised(result, ddof=0))),
    Slip(NORMALISED, lambda x: x.then(lambda result: _standardised(result, ddof=1))),
    Slip(NORMALISED, lambda x: x.then(lambda result: result - result.mean())),
]
_WINDOWS = [
    Slip(CROSSES, lambda x: x._replace(stops=np.zeros_like(x.stops), any_final=True)),
    Slip(TOO_LONG, lambda x: x._replace(n=x.n + 1)),
    Slip(IGNORES_N, lambda x: x._replace(n=len(x.reward))),
    _sets(IGNORES_N, n=1),
    _sets(GAMMA_ONCE, power=lambda k: 1),
    Slip(GAMMA_N, lambda x: x._replace(power=lambda k: x.case.n or 1)),
    _sets(GAMMA_OFF, power=lambda k: k + 1),
    _sets(WRONG_VALUE, first_value=True),
    _sets(UNDISCOUNTED, decay=1.0),
]
_NSTEP = [
    Slip(TOO_SHORT, lambda x: x._replace(n=(x.case.n or 1) - 1)),
    Slip(LAST_ROW, lambda x: _runs_on(x, 0.0)),
]
_RETURNS = [
    _sets(UNDISCOUNTED, gamma=1.0, decay=1.0),
    Slip(FROM_START, lambda x: x.then(lambda result: result * x.gamma ** np.arange(len(result)))),
]
_GAE = [
    _sets(DECAY, lam=1.0),
    _sets(DECAY, decay=1.0),
    *(_sets(IGNORES_LAM, lam=usual) for usual in (0.95, 0.97, 0.9)),
    Slip(TARGET, lambda x: x.then(lambda result: result + x.value), True),
]
_REPLAY = [
    Slip(RESET_OBS, lambda x: _takes_values(x, x.truncated & ~x.terminated, _next_rows_value(x))),
    Slip(STALE_FLAG, _keeps_old_flags),
    Slip(WRAP, _stops_at_the_wrap),
    # A window stays at 1, since an empty one would explain any buffer that has only n=1.
    Slip(TOO_SHORT, lambda x: x._replace(n=max(x.n - 1, 1))),
    Slip(WRITE_HEAD, _reads_past_the_head),
    Slip(WRITE_HEAD, lambda x: _runs_on(x, EMPTY_VALUE)),
]
SLIPS = {
    "returns": _ANY + _NOT_REPLAY + _RETURNS_AND_GAE + _RETURNS,
    "gae": _ANY + _NOT_REPLAY + _RETURNS_AND_GAE + _GAE,
    "nstep": _ANY + _NOT_REPLAY + _WINDOWS + _NSTEP,
    "replay": _ANY + _WINDOWS + _REPLAY,
}


def imitate(case: Case, slips: Iterable[Slip], later: np.ndarray | None = None) -> np.ndarray:
    """Return the `[T, 1]` result of code with these slips, with NaN where that may vary.

    Args:
        case: A case of one lane.
        slips: Some of `SLIPS`, in its order. With none, the result is right.
        later: A `[T, 1]` result from which a recursion takes the next row's, in place of its own.
            Each row can then be judged alone.
    """
    lane = _Lane(
        **{name: getattr(case, name)[:, 0] for name in ARRAYS},
        final=case.terminated[:, 0],
        stops=case.ended[:, 0],
        blank=np.zeros(len(case.reward), bool),
        gamma=case.gamma,
        decay=case.gamma,
        lam=1.0 if case.lam is None else case.lam,
        n=case.n or 0,
        case=case,
    )
    for slip in slips:
        lane = slip.change(lane)
    result = _windows(lane) if case.n else _recursion(lane, later)
    for change in lane.afterwards:
        result = change(result)
    return result[:, None]


def _windows(x: _Lane) -> np.ndarray:
    """G[t] = r[t] + decay * r[t + 1] + ... + gamma**k * next_value[t + k - 1], for k <= n rows."""
    if not x.n:  # there is no telling what code makes of an empty window
        return np.full(len(x.blank), np.nan)
    reward = x.reward.tolist()
    result = np.zeros(len(x.blank))
    for first in np.flatnonzero(~x.blank).tolist():
        last = first
        while last + 1 < min(first + x.n, len(reward)) and not x.stops[last]:
            last += 1
        window = reward[first : last + 1]
        if x.backwards:
            window.reverse()
        total = sum(x.decay**i * r for i, r in enumerate(window))
        if not (x.final[first : last + 1].any() if x.any_final else x.final[last]):
            value = x.next_value.item(first if x.first_value else last)
            total += x.gamma ** x.power(len(window)) * value
        result[first] = total
    return result


def _recursion(x: _Lane, later: np.ndarray | None) -> np.ndarray:
    """A[t] = delta[t] + decay * lam * A[t + 1] for GAE, or G[t] = r[t] + decay * G[t + 1]."""
    result = np.zeros(len(x.reward))
    order = range(len(result))[:: 1 if x.backwards else -1]
    carries = result if later is None else np.where(np.isnan(later), 0, later)[:, 0]
    carry = 0.0
    for t in order:
        one_step = x.reward.item(t)
        if not x.final[t]:
            one_step += x.gamma ** x.power(1) * x.next_value.item(t)
        goes_on = t != order[0] and not x.stops[t]
        if x.blank[t]:
            result[t] = 0
        elif x.case.lam is not None:
            result[t] = one_step - x.value.item(t) + (x.decay * x.lam * carry if goes_on else 0)
        else:
            result[t] = x.reward.item(t) + x.decay * carry if goes_on else one_step
        carry = carries.item(t)
    return result
