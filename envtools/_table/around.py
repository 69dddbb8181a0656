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

import numpy as np
from numpy.typing import ArrayLike

from envtools._data import checks
from envtools._data.chunk import Chunk
from envtools._jit import helper, kernel
from envtools._table import gather, plans
from envtools._table.link import goes_on
from envtools._table.plans import ahead, at, has_next_in_episode, prefetch_step
from envtools._table.table import PART_BITS, Table


class Reader:
    """Reads around the steps of one table, which must hold some. Its owner holds the lock.

    Args:
        size: The most steps that the table will ever hold.
    """

    def __init__(self, table: Table, size: int) -> None:
        self._table = table
        self._size = size

    def extent(self, index: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Count the stored steps of each one's run, before it and after it."""
        index = self.checked(index)
        before, after, _, _ = self._find(index, index)  # any `start` will do
        return before, after

    def read(
        self, index: ArrayLike, length: int, start: ArrayLike, obs: bool, *, weighted: bool = True
    ) -> Chunk:
        """Copy out a `[length, B]` chunk. Only `length` has been checked. Weights are 1 or None."""
        table = self._table
        first = index = self.checked(index)
        obs = checks.flag("obs", obs)
        begins = zeros = np.zeros(len(index), np.int64)
        if type(start) is not int or start != 0:  # otherwise the links are enough
            start = integers("start", start)
            if start.shape not in ((), index.shape):
                raise ValueError(f"start must be an integer or {index.shape}, got {start.shape}")
            _, _, first, begins = self._find(index, zeros + start)
        rows = np.empty((length, len(index)), np.int64)
        valid = np.empty(rows.shape, bool)
        walk(table.steps, table.bounds.item(0), first, begins, rows, valid)
        plan = plans.chunk_of_rows(table, rows, valid, zeros, pad_with_next_obs=True)
        weight = np.ones(len(index), np.float32) if weighted else None
        return gather.chunk(table, plan, index, weight, with_obs=obs, with_state=False)

    def checked(self, given: ArrayLike) -> np.ndarray:
        """Return indices that the table has given out, as a new `[B]` array."""
        index = integers("index", given).copy()
        if index.ndim != 1 or not len(index):
            raise ValueError(f"index must have shape [B], even for one step, got {index.shape}")
        end = self._table.bounds.item(1)
        highest = index.item(index.view(np.uint64).argmax())  # or a negative one, if there is any
        if not 0 <= highest < end:
            raise ValueError(f"index must be from 0 to {end - 1}, as a sample's is, got {highest}")
        return index

    def _find(self, index: np.ndarray, start: np.ndarray) -> np.ndarray:
        """Return `[4, B]`: `before`, `after`, and for a read from `start` what `walk` needs."""
        oldest, end = self._table.bounds.tolist()
        progress, order, places, open_runs = self._lists
        while progress.item(0) < end:  # a second time if `order` was full
            list_new_steps(self._table.steps, oldest, end, progress, order, places, open_runs)
        found = np.empty((4, len(index)), np.int64)
        find(order, places, oldest, index, start, found)
        return found

    @functools.cached_property
    def _lists(self) -> tuple[np.ndarray, ...]:
        """The arrays of `list_new_steps`. Memory is taken only as they are written."""
        slots = 4 * self._size + 1  # a fresh listing needs at most 3 for a step
        order = np.empty(slots, np.int64)
        places = np.empty((self._size, 2), np.int64)
        return np.zeros(3, np.int64), order, places, np.empty((slots // 2, 2), np.int64)


def integers(name: str, value: ArrayLike) -> np.ndarray:
    """Return indices or offsets as int64."""
    array = checks.numeric(name, value)
    if array.dtype.kind == "b":
        raise TypeError(f"{name} must hold integers, got a mask of bools: {checks.brief(value)}")
    return checks.cast(name, array, np.dtype(np.int64))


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
    """Fill in the result of `Reader._find`. A dropped step has no run, and stays as it is."""
    for i in range(len(index)):
        before = after = begins = 0
        first = index[i]
        if first >= oldest:
            head = places[first % len(places), 0]
            slot = places[first % len(places), 1]
            before = slot - first_stored(order, head, oldest)
            after = order[head] - 1 - slot
            nearest = min(max(start[i], -before), after)
            first = order[slot + nearest]
            begins = nearest - start[i]  # negative if the whole read lies after the run
        found[0, i], found[1, i], found[2, i], found[3, i] = before, after, first, begins


@kernel
def walk(
    steps: np.ndarray, oldest: int, first: np.ndarray, begins: np.ndarray,
    rows: np.ndarray, valid: np.ndarray,
) -> None:  # fmt: skip
    """Let lane `j` stay on step `first[j]` until row `begins[j]`, then follow its run to the end.

    If that step has been dropped, the lane stays on the oldest one, and is never valid.
    """
    length, lanes = rows.shape
    for t in range(length):
        for j in range(lanes):
            row = rows[t - 1, j] if t else row_of(steps, max(first[j], oldest))
            valid[t, j] = t == begins[j] and first[j] >= oldest
            if t and valid[t - 1, j] and has_next_in_episode(at(steps, row)):
                row = ahead(steps, row, at(steps, row).next)
                valid[t, j] = True
            rows[t, j] = row
            prefetch_step(steps, row)
