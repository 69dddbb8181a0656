"""What is wrong with one sampled transition, given the steps that went into the buffer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from envtools.testing import _faults
from envtools.testing._faults import Fault
from envtools.testing._replay_driver import Step
from envtools.testing._samples import Sampled

UNWRITTEN = Fault(
    "a slot that was never written is sampled", "Draw only from the slots that are filled."
)
MIXED = Fault(
    "a row's fields come from different steps", "Write and read every field at the same index."
)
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
NEXT_OBS = Fault("next_obs is the wrong step's", "Give next_obs of the window's last step.")
STALE_FLAG = Fault(
    "a slot keeps the flag of the step that it held before", "Write every field on every add."
)
NEVER_DRAWN = Fault(
    "a stored step is never sampled", "Draw from every filled slot, before and after a wrap."
)
TIME_LIMIT = _faults.TIME_LIMIT._replace(
    cure="Stop a window at either flag, but let only terminated clear its discount or set its done."
)
GAMMA_N = _faults.GAMMA_N._replace(
    cure=f"{_faults.GAMMA_N.cure} So return each row's discount, and not only its done."
)
HEAD_ENDS = _faults.LAST_ROW._replace(
    cure="The episode goes on after the newest step, so a window that stops there bootstraps."
)

# The faults that could each explain one thing that is wrong, the likeliest first.
Suspects = tuple[Fault | None, ...]


class Stream(NamedTuple):
    """The steps added so far, and the buffer's settings."""

    steps: Sequence[Step]
    capacity: int
    n: int
    gamma: float

    def row_of(self, obs: tuple[float, ...]) -> int | None:
        return next((t for t, step in enumerate(self.steps) if step.obs == obs), None)

    def last_row(self, first: int) -> int:
        """Return the last row of the right window."""
        stop = min(first + self.n, len(self.steps))
        return next((t for t in range(first, stop) if self.steps[t].ended), stop - 1)

    def rewards(self, first: int, last: int) -> list[float]:
        return [step.reward for step in self.steps[first : last + 1]]

    def expected(self, first: int) -> Sampled:
        last = self.last_row(first)
        start = self.steps[first]
        end = self.steps[last]
        reward = _discounted(self.rewards(first, last), self.gamma)
        discount = self.gamma ** (last - first + 1) * (not end.terminated)
        return Sampled(start.obs, start.action, reward, discount, end.next_obs)


def _discounted(rewards: Sequence[float], gamma: float) -> float:
    return sum(gamma**i * reward for i, reward in enumerate(rewards))


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-5)


def suspects(stream: Stream, row: Sampled) -> Iterator[Suspects]:
    """Yield the suspects for each thing that is wrong with a row."""
    first = stream.row_of(row.obs)
    if first is None:
        yield (None if any(row.obs) else UNWRITTEN,)
        return
    if row.action != stream.steps[first].action:
        yield (MIXED,)
        return

    right = stream.last_row(first)
    # The reward says which rows were summed.
    tried = [right, *range(first, min(first + 2 * stream.n + 1, len(stream.steps)))]
    sums = {last: _discounted(stream.rewards(first, last), stream.gamma) for last in tried}
    last = next((last for last, total in sums.items() if _close(total, row.reward)), None)
    if last is None:
        fault = _wrong_sum(stream, first, row.reward)
        yield (fault,)
        if fault not in (_faults.REVERSE, _faults.UNDISCOUNTED):
            return
        last = right
    elif any(step.ended for step in stream.steps[first:last]):
        yield (_faults.CROSSES, _faults.SHIFTED)
        return
    elif last > right:
        yield (_faults.TOO_LONG,)
    elif last < right:
        at_wrap = (last + 1) % stream.capacity == 0
        if _stale(stream, last):
            yield (STALE_FLAG, _faults.TOO_SHORT)
            return
        yield (WRAP, _faults.TOO_SHORT) if at_wrap else (_faults.TOO_SHORT,)
    yield from _wrong_bootstrap(stream, first, last, row)


def _at_head(stream: Stream, first: int) -> bool:
    """Say whether a window from this row would need a step that is yet to come."""
    ended = any(step.ended for step in stream.steps[first:])
    return first + stream.n >= len(stream.steps) and not ended


def _stale(stream: Stream, row: int) -> bool:
    """Say whether the slot of this row held an episode's last step before."""
    earlier = range(row - stream.capacity, -1, -stream.capacity)
    return any(stream.steps[t].ended for t in earlier)


def _wrong_sum(stream: Stream, first: int, reward: float) -> Fault | None:
    rewards = stream.rewards(first, stream.last_row(first))
    if _close(reward, _discounted(rewards[::-1], stream.gamma)):
        return _faults.REVERSE
    if _close(reward, sum(rewards)):
        return _faults.UNDISCOUNTED
    # After the newest step, a ring has its empty slots, and then the oldest steps.
    empty = [0.0] * (stream.capacity - len(stream.steps))
    stored = [step.reward for step in stream.steps]
    ring = [*stored[first:], *empty, *stored[-stream.capacity :]][: stream.n]
    for count in range(len(stream.steps) - first + 1, len(ring) + 1):
        if _close(reward, _discounted(ring[:count], stream.gamma)):
            return WRITE_HEAD if _at_head(stream, first) else _faults.CROSSES
    return None


def _wrong_bootstrap(stream: Stream, first: int, last: int, row: Sampled) -> Iterator[Suspects]:
    end = stream.steps[last]
    newest = last + 1 == len(stream.steps)
    if end.terminated:
        if row.discount and end.truncated:
            yield (_faults.BOTH, _faults.TERMINAL, _faults.SHIFTED)
        elif row.discount:
            yield (_faults.TERMINAL, _faults.SHIFTED)
        return
    if not row.discount:
        yield _false_ending(stream, last)
        return

    if row.next_obs != end.next_obs:
        if end.truncated and row.next_obs == end.obs:
            yield (_faults.OWN_VALUE, NEXT_OBS)
        elif end.truncated and row.next_obs == (end.obs[0] + 1, 0):
            yield (RESET_OBS,)
        elif newest and row.next_obs[0] != end.obs[0]:
            yield (WRITE_HEAD, RESET_OBS) if end.truncated else (WRITE_HEAD,)
            return
        elif (last + 1) % stream.capacity == 0:
            yield (WRAP, NEXT_OBS)
        else:
            yield (NEXT_OBS,)
    count = last - first + 1
    if not _close(row.discount, stream.gamma**count):
        powers = [(GAMMA_N, stream.n), (_faults.GAMMA_ONCE, 1)]
        powers += [(_faults.GAMMA_OFF, count - 1), (_faults.GAMMA_OFF, count + 1)]
        fitting = [fault for fault, k in powers if _close(row.discount, stream.gamma**k)]
        yield tuple(fitting) or (None,)


def _false_ending(stream: Stream, last: int) -> Suspects:
    found: list[Fault | None] = []
    if stream.steps[last].truncated:
        found.append(TIME_LIMIT)
    if last + 1 == len(stream.steps):
        found.append(HEAD_ENDS)
    if _stale(stream, last):
        found.append(STALE_FLAG)
    if any(step.terminated for step in stream.steps[max(last - 1, 0) : last + 2]):
        found.append(_faults.SHIFTED)
    return tuple(found) or (None,)
