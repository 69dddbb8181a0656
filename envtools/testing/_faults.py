"""The known faults: their names and their cures."""

from __future__ import annotations

from typing import NamedTuple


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
