"""The steps around a stored step: `read` and `extent`, for a replay buffer and a dataset alike.

Links only lead forward, one step at a time. To look back, or far ahead, a `Reader` lists each run's
indices side by side in one array, `order`. A list has a head, which says where it stops:

    slot     0    1   2   3     4    5   6   7   8
    order  [ 4 |  0   2   4 ] [ 7 |  1   3   .   . ]     the second run is open, so it has room

The lists are made when they are first needed, and each later call takes in only the new steps. An
open run that outgrows its room is listed afresh, with as much room again. When `order` is full, all
the stored runs are. So a step is listed a few times at most, on average.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from envtools._data import checks
from envtools._data.chunk import Chunk
from envtools._jit import helper, kernel
from envtools._table import gather, plans
from envtools._table.link import goes_on
from envtools._table.plans import ahead, at, capacity, has_next_in_episode, prefetch_step
from envtools._table.table import CAPACITY, PART_BITS, Table

_INT64 = np.dtype(np.int64)


class Request(NamedTuple):
    """The checked arguments of `read`."""

    indices: np.ndarray  # [B]
    length: int
    start: np.ndarray | None  # [B], or None for 0
    obs: bool

    @classmethod
    def checked(cls, index: ArrayLike, length: int, start: ArrayLike, obs: bool) -> Request:
        indices = checked_index(index)
        offsets = None
        if type(start) is not int or start != 0:
            offsets = _integers("start", start)
            wanted = f"an integer, or have the shape of index, {indices.shape}"
            checks.holds("start", start, offsets.shape in ((), indices.shape), wanted)
            offsets = np.maximum(offsets, np.full(indices.shape, -CAPACITY))  # it can be negated
        return cls(indices, checks.integer("length", length), offsets, checks.flag("obs", obs))

    @property
    def steps_copied(self) -> int:
        """The size of the result, for the check on memory. Steps without `obs` are small."""
        return len(self.indices) * self.length if self.obs else 0


def checked_index(index: ArrayLike) -> np.ndarray:
    """Return an argument as a new `[B]` array of int64."""
    indices = _integers("index", index)
    if indices.ndim != 1 or not len(indices):
        raise ValueError(f"index must have shape [B] with B of at least 1, got {indices.shape}")
    return indices.copy()


def _integers(name: str, value: ArrayLike) -> np.ndarray:
    array = checks.numeric(name, value)
    if array.dtype.kind == "b":
        raise TypeError(f"{name} must hold integers, got bools: {checks.brief(value)}")
    return checks.cast(name, array, _INT64)


class Reader:
    """Reads around the steps of one table, which must hold some. Its owner holds the lock.

    Args:
        size: The most steps that the table will ever hold.
    """

    def __init__(self, table: Table, size: int) -> None:
        self._table = table
        self._size = size

    def extent(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Count the stored steps of each one's run, before it and after it."""
        self._check(index)
        before, after, _ = self._find(index, np.zeros_like(index))
        return before, after

    def read(self, request: Request, *, weighted: bool = True) -> Chunk:
        """Copy out a `[length, B]` chunk. If `weighted`, it has weights of 1."""
        table = self._table
        index, length, start, obs = request
        self._check(index)
        oldest = table.bounds.item(0)
        # `first` is each lane's first valid step, and `begins` its row in the chunk, or -1.
        if start is None:  # the links are enough
            first = np.maximum(index, oldest)
            begins = np.where(index < oldest, -1, 0)
        else:
            before, after, first = self._find(index, start)
            begins = np.maximum(-before - start, 0)
            begins[(index < oldest) | (start > after)] = -1
        rows = np.empty((length, len(index)), np.int64)
        valid = np.empty(rows.shape, bool)
        walk(table.steps, table.rows_of(first), begins, rows, valid)
        plan = plans._chunk(table, rows, np.zeros(len(index), np.int64), False)
        mark_padding(valid, plan.reward, plan.terminated, plan.truncated, plan.reset, plan.valid)
        weight = np.ones(len(index), np.float32) if weighted else None
        return gather.chunk(table, plan, index, weight, with_obs=obs, with_state=False)

    def _check(self, index: np.ndarray) -> None:
        end = self._table.bounds.item(1)
        if index.view(np.uint64).max() >= end:  # as unsigned, a negative one is huge
            wrong = index[(index < 0) | (index >= end)][0]
            raise ValueError(f"index must be from 0 to {end - 1}, as a sample's is, got {wrong}")

    def _find(self, index: np.ndarray, start: np.ndarray) -> np.ndarray:
        """Return `[3, B]`: `before`, `after`, and the stored step nearest to `start` steps on."""
        oldest, end = self._table.bounds.tolist()
        progress, order, places, open_runs = self._lists
        while progress.item(0) < end:  # a second time if `order` was full
            list_new_steps(self._table.steps, oldest, end, progress, order, places, open_runs)
        found = np.empty((3, len(index)), np.int64)
        find(order, places, oldest, index, start, found)
        return found

    @functools.cached_property
    def _lists(self) -> tuple[np.ndarray, ...]:
        """The arrays of `list_new_steps`. Memory is taken only as they are written."""
        slots = 4 * self._size + 1  # a fresh listing needs at most 3 for a step
        order = np.empty(slots, np.int64)
        places = np.empty((self._size, 2), np.int64)
        return np.zeros(3, np.int64), order, places, np.empty((slots // 2, 2), np.int64)


@helper
def row_of(steps: np.ndarray, index: int) -> int:
    """Return the row of a stored step."""
    if steps.ndim == 2:
        part = 0
        while index >= steps[part, 1]:
            index -= steps[part, 1]
            part += 1
        return (part << PART_BITS) + index
    return index % len(steps)


@helper
def first_stored(order: np.ndarray, head: int, oldest: int) -> int:
    """Return the slot of a run's first step that has not been dropped."""
    low = head + 1
    high = order[head] - 1
    while order[low] < oldest:
        middle = (low + high) // 2
        if order[middle] < oldest:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def extend(
    steps: np.ndarray, order: np.ndarray, places: np.ndarray, head: int, limit: int, index: int
) -> bool:
    """Add a step and the rest of its run to a list. Tell whether they fit below slot `limit`."""
    row = row_of(steps, index)
    for slot in range(order[head], limit):
        order[slot] = index
        order[head] = slot + 1
        places[index % len(places), 0] = head
        places[index % len(places), 1] = slot
        step = at(steps, row)
        if not has_next_in_episode(step):
            return True
        index += step.next
        row = ahead(steps, row, step.next)
    return False


@kernel
def list_new_steps(
    steps: np.ndarray, oldest: int, end: int, progress: np.ndarray,
    order: np.ndarray, places: np.ndarray, open_runs: np.ndarray,
) -> None:  # fmt: skip
    """Carry on the open runs, and then list the runs that have begun since the last call.

    `progress` has the first index that is not listed, the slots in use, and the number of open
    runs. It is set to zeros if `order` is full. `places` has each stored step's head and slot, and
    `open_runs` each one's head and the slot at which its room ends.
    """
    unseen = max(progress[0], oldest)
    used = progress[1]
    were_open = progress[2]
    for index in range(unseen, end):
        places[index % len(places), 0] = -1
    still_open = 0
    for i in range(were_open + end - unseen):
        head = limit = 0
        listed = False
        if i < were_open:
            head = open_runs[i, 0]
            limit = open_runs[i, 1]
            last = order[order[head] - 1]
            if last < oldest:
                continue
            order[head] -= 1  # `extend` begins with that step
            listed = extend(steps, order, places, head, limit, last)
            first = order[first_stored(order, head, oldest)]
        else:
            first = unseen + i - were_open
            if places[first % len(places), 0] >= 0:
                continue
        if not listed:
            head = used
            order[head] = head + 1
            if not extend(steps, order, places, head, len(order) - 1, first):
                if progress[0] == 0:
                    raise ValueError("the steps come from a damaged file: their links run together")
                progress[:] = 0
                return
            used = order[head]
        if goes_on(at(steps, row_of(steps, order[order[head] - 1])), True, False):
            if not listed:
                used = limit = min(2 * used - head - 1, len(order) - 1)  # as much room again
            open_runs[still_open, 0] = head
            open_runs[still_open, 1] = limit
            still_open += 1
    progress[0] = end
    progress[1] = used
    progress[2] = still_open


@kernel
def find(
    order: np.ndarray, places: np.ndarray, oldest: int, index: np.ndarray, start: np.ndarray,
    found: np.ndarray,
) -> None:  # fmt: skip
    """Fill in the result of `Reader._find`. A dropped step has no run: it gets the oldest step."""
    for i in range(len(index)):
        before = after = 0
        nearest = oldest
        if index[i] >= oldest:
            head = places[index[i] % len(places), 0]
            slot = places[index[i] % len(places), 1]
            before = slot - first_stored(order, head, oldest)
            after = order[head] - 1 - slot
            nearest = order[slot + min(max(start[i], -before), after)]
        found[0, i] = before
        found[1, i] = after
        found[2, i] = nearest


@kernel
def walk(
    steps: np.ndarray, first: np.ndarray, begins: np.ndarray, rows: np.ndarray, valid: np.ndarray
) -> None:
    """Let lane `j` stay on `first[j]` until row `begins[j]`, and then follow its run to the end."""
    length, lanes = rows.shape
    for t in range(length):
        for j in range(lanes):
            row = rows[t - 1, j] if t else first[j] % capacity(steps)
            valid[t, j] = t == begins[j]
            if t and valid[t - 1, j] and has_next_in_episode(at(steps, row)):
                row = ahead(steps, row, at(steps, row).next)
                valid[t, j] = True
            rows[t, j] = row
            prefetch_step(steps, row)


@kernel
def mark_padding(
    real: np.ndarray, reward: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, reset: np.ndarray, valid: np.ndarray,
) -> None:  # fmt: skip
    """Clear the reward and the masks of a plan's cells that are not `real`."""
    for t in range(real.shape[0]):
        for j in range(real.shape[1]):
            if not real[t, j]:
                reward[t, j] = 0
                terminated[t, j] = truncated[t, j] = reset[t, j] = valid[t, j] = False
