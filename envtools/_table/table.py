"""The two tables of steps: `StepTable` in memory, and `MappedTable` in a dataset's files.

A step is a small record of its reward, its flags and some row numbers. Its action and extras lie
in the same row of other arrays. Observations and states have rows of their own, so that an
observation is stored once though it is one step's `next_obs` and the next one's `obs`.

Both tables are read in the same way. A sampler draws indices within `bounds`, `rows_of` turns those
into what a plan starts from, and the plan's kernel finds the steps in `steps`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from envtools._data import nest
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._jit import copy_bytes, helper, kernel, prefetch_row, record_at
from envtools._table.schema import EnvSteps, Step

# Replay files hold these bytes as they are. As np.record, a step reads the same in plain Python
# as in a kernel.
_FIELDS = [
    ("next", "<i4"),  # how many indices ahead the lane's next step is, or 0
    ("obs", "<i4"),  # a row of the table's observations
    ("next_obs", "<i4"),  # likewise; as a rule it is the next step's `obs`
    ("state", "<i4"),  # a row of the table's states, or -1
    ("reward", "<f4"),
    ("terminated", "?"),
    ("truncated", "?"),  # the linker also sets this before a gap, or a reset in mid-episode
    ("reset", "?"),
    ("whole", "?"),  # the step begins an episode whose end is stored too
    ("owns_next_obs", "?"),  # no later step has that row as its `obs`
    ("blank", "?"),  # no step: it keeps the place of an invalid row in an episode being batched
]
STEP = np.dtype((np.record, np.dtype(_FIELDS, align=True)))

STEP_BYTES = STEP.itemsize

NOWHERE = np.zeros((0, 2), np.intp)  # the location of data that is not worth prefetching


def locate(data: Nest) -> np.ndarray:
    """Return each leaf's address and row size. Kernels only prefetch by it, so it does no harm."""
    found = [(leaf.ctypes.data, leaf.strides[0]) for leaf in nest.leaves(data)]
    return np.array(found, np.intp).reshape(-1, 2)


class Column:
    """Observations or recurrent states, which steps refer to by row number.

    Attributes:
        location: The result of `locate`, if the rows are too many to stay in the CPU's cache.
    """

    def __init__(self, data: Nest) -> None:
        self.data = data
        self.location = NOWHERE

    def take(self, rows: np.ndarray) -> Nest:
        """Copy out some rows."""
        return nest.take(self.data, rows)


@dataclasses.dataclass(eq=False)
class StepTable:
    """Steps in order of arrival. Step `index` lies in row `index % capacity`.

    Links only lead forward, so dropping the oldest steps never leaves one dangling.

    Attributes:
        steps: `[capacity]` of `STEP`.
        obs: What `obs` and `next_obs` refer to.
        action: `[capacity, ...]`.
        extras: A dict of `[capacity, ...]`.
        states: What `state` refers to, or None if no step has one.
        bounds: The oldest step's index, and the index that the next step will get.
        location: As for a `Column`, of `action` and `extras`.
    """

    state_spacing = 0  # steps between stored states, once a sampler has measured it

    steps: np.ndarray
    obs: Column
    action: Nest
    extras: Nest
    states: Column | None = None
    bounds: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2, np.int64))
    location: np.ndarray = dataclasses.field(default_factory=lambda: NOWHERE)

    @property
    def capacity(self) -> int:
        return len(self.steps)

    @property
    def oldest(self) -> int:
        return self.bounds.item(0)

    @property
    def end(self) -> int:
        return self.bounds.item(1)

    def __len__(self) -> int:
        oldest, end = self.bounds.tolist()
        return end - oldest

    def field(self, name: str, index: np.ndarray) -> np.ndarray:
        """Copy one field of the steps `index`."""
        return self.steps[name][index % self.capacity]

    def rows_of(self, index: np.ndarray) -> np.ndarray:
        """Return what a plan starts from. Plans wrap round by themselves, so indices will do."""
        return index

    def take_actions(self, rows: np.ndarray) -> tuple[Nest, Nest]:
        """Copy out the actions and the extras of a plan's rows."""
        extras = nest.take(self.extras, rows) if self.extras else {}
        return nest.take(self.action, rows), extras

    def write_cells(self, chunk: Chunk, cells: np.ndarray) -> None:
        """Copy the actions and extras of some cells to where the next steps will lie."""
        rows = self.coming_rows(len(cells))
        nest.put(self.action, rows, nest.take_cells(chunk.action, cells))
        nest.put(self.extras, rows, nest.take_cells(chunk.extras, cells))

    def coming_rows(self, count: int) -> slice | np.ndarray:
        """Return where the next `count` steps will lie: a slice, unless they wrap round."""
        row = self.end % self.capacity
        if row + count <= self.capacity:
            return slice(row, row + count)
        return np.arange(row, row + count) % self.capacity

    def write_step(self, step: Step, obs_row: int, next_obs_row: int) -> None:
        """Copy a step, whose observations are in those rows, to where the next one will lie."""
        row = self.bounds.item(1) % len(self.steps)
        flags = step.terminated, step.truncated, step.reset or False
        # In the order of `_FIELDS`. The linker sets `next`, `state`, `whole` and `owns_next_obs`.
        self.steps[row] = (0, obs_row, next_obs_row, -1, step.reward, *flags, False, True, False)
        nest.put(self.action, (row, ...), step.action)  # the ellipsis unboxes an object
        if step.extras:
            nest.put(self.extras, (row, ...), step.extras)

    def write_steps(self, steps: EnvSteps, obs_rows: np.ndarray, next_obs_rows: np.ndarray) -> None:
        """Do `write_step` for several envs at once."""
        rows = self.coming_rows(len(obs_rows))
        self.steps["obs"][rows] = obs_rows
        self.steps["next_obs"][rows] = next_obs_rows
        for name in ("reward", "terminated", "truncated", "reset"):
            self.steps[name][rows] = getattr(steps, name)
        nest.put(self.action, rows, steps.action)


# A `MappedTable` numbers its rows `part << PART_BITS | row in that part`. So a link, which is a
# distance, works as it does in memory, and one plan and one copy serve any number of parts.
PART_BITS = 40
IN_PART = (1 << PART_BITS) - 1
CAPACITY = 1 << 62  # more than any row's number, so that none wraps round
DAMAGED = "the dataset is damaged: a row number is out of range. Its verify() names the file"


def beside(rows: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Turn the `[B, ...]` row numbers that `rows` hold, which count within a part, into rows.

    A `StepTable` is like one part, so its numbers stay as they are.
    """
    starts = rows & ~IN_PART
    return starts.reshape(starts.shape + (1,) * (numbers.ndim - rows.ndim)) + numbers


class Parts:
    """One column of all parts. Nothing in the files is trusted, so each row number is checked.

    Attributes:
        directory: `[P, 2]`: each part's address and number of rows, for the kernels.
    """

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self._parts = parts  # this keeps the addresses valid
        self._item = parts[0].shape[1:]
        self._dtype = parts[0].dtype
        self._row_bytes = math.prod(self._item) * self._dtype.itemsize
        self.directory = np.array([(part.ctypes.data, len(part)) for part in parts], np.int64)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Copy out some rows."""
        result = np.empty((rows.size, self._row_bytes), np.uint8)
        copy_rows(self.directory, rows.ravel(), result)
        return np.ndarray(rows.shape + self._item, self._dtype, result)

    def span(self, row: int, count: int) -> np.ndarray:
        """View `count` rows of one part, from `row` on."""
        part = row >> PART_BITS
        start = row & IN_PART
        if not (0 <= part < len(self._parts) and 0 <= count <= len(self._parts[part]) - start):
            raise ValueError(DAMAGED)
        return self._parts[part][start : start + count]


class MappedField(Column):
    """A field such as `obs`. `data` is a nest with a function for each array, which takes rows."""

    def take(self, rows: np.ndarray) -> Nest:
        return nest.apply(lambda take: take(rows), self.data)


class MappedTable:
    """Steps in several parts, read as a `StepTable` is. Indices count from 0 through all parts."""

    state_spacing = 0  # steps between stored states, once a sampler has measured it

    capacity = CAPACITY
    location = NOWHERE

    def __init__(
        self, steps: Parts, obs: Column, action: Column, extras: Column, states: Column | None
    ) -> None:
        self._steps = steps
        self.steps = steps.directory
        self.obs = obs
        self._action = action
        self._extras = extras
        self.states = states
        sizes = steps.directory[:, 1]
        self._ends = sizes.cumsum()
        # For each part, what to add to an index to get its row.
        self._offsets = (np.arange(len(sizes), dtype=np.int64) << PART_BITS) - (self._ends - sizes)
        self.bounds = np.array([0, self._ends[-1]], np.int64)

    def __len__(self) -> int:
        return self.bounds.item(1)

    def rows_of(self, index: np.ndarray) -> np.ndarray:
        if len(self._ends) == 1:
            return index
        return index + self._offsets.take(self._ends.searchsorted(index, side="right"))

    def field(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self._steps.take(rows)[name]

    def take_actions(self, rows: np.ndarray) -> tuple[Nest, Nest]:
        return self._action.take(rows), self._extras.take(rows)


Table: TypeAlias = StepTable | MappedTable


@helper
def address_of(directory: np.ndarray, row: int, row_bytes: int) -> int:
    """Find a row of `Parts`. Unlike other kernels, those that read files check each number."""
    part = row >> PART_BITS
    if part < 0 or part >= len(directory) or (row & IN_PART) >= directory[part, 1]:
        raise ValueError(DAMAGED)
    return directory[part, 0] + (row & IN_PART) * row_bytes


@helper
def mapped_step(directory: np.ndarray, row: int) -> np.record:
    """Return a step whose link stays within its part."""
    step = record_at(address_of(directory, row, STEP_BYTES), STEP)
    steps_left = directory[row >> PART_BITS, 1] - (row & IN_PART)
    if step.next < 0 or step.next >= steps_left or step.state < -1 or step.blank:
        raise ValueError(DAMAGED)
    return step


@kernel
def copy_rows(directory: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`, which is `[len(rows), bytes in a row]`."""
    row_bytes = out.shape[1]
    for row in rows:
        prefetch_row(address_of(directory, row, row_bytes), row_bytes, 0)
    for i in range(len(rows)):
        target = np.intp(out.ctypes.data) + i * row_bytes
        copy_bytes(target, address_of(directory, rows[i], row_bytes), row_bytes)
