"""`StepTable`: steps as flat columns, each with a link to the next step of its lane."""

from __future__ import annotations

import dataclasses
from typing import Protocol

import numpy as np

from envtools._data import arrays, nest
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._table.schema import Step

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

NOWHERE = np.zeros((0, 2), np.intp)


def locate(data: Nest) -> np.ndarray:
    """Return each leaf's address and row size. Kernels only prefetch by it, so it does no harm."""
    found = [(leaf.ctypes.data, leaf.strides[0]) for leaf in nest.leaves(data)]
    return np.array(found, np.intp).reshape(-1, 2)


class Rows(Protocol):
    """Data that is read by row number."""

    @property
    def location(self) -> np.ndarray:
        """The result of `locate` if prefetching by it pays, and otherwise `NOWHERE`."""

    def take(self, rows: np.ndarray) -> Nest:
        """Copy out some rows."""


class Table(Protocol):
    """What plans, samplers and the gather read: a `StepTable`, or a `MappedTable` on files.

    Samplers draw indices, which lie within `bounds`. All else takes the results of `rows_of`.
    """

    @property
    def steps(self) -> np.ndarray:
        """What the plans' kernels find the steps in."""

    @property
    def capacity(self) -> int: ...
    @property
    def bounds(self) -> np.ndarray: ...
    @property
    def location(self) -> np.ndarray: ...
    @property
    def obs(self) -> Rows: ...
    @property
    def states(self) -> Rows | None: ...
    def __len__(self) -> int: ...
    def rows_of(self, index: np.ndarray) -> np.ndarray: ...
    def field(self, name: str, rows: np.ndarray, /) -> np.ndarray: ...
    def take_actions(self, rows: np.ndarray) -> tuple[Nest, Nest]: ...
    def take_states(self, rows: np.ndarray) -> Nest | None: ...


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

    def take_states(self, rows: np.ndarray) -> Nest | None:
        """Copy out the states of some steps that have one, unless the table keeps none."""
        if self.states is None:
            return None
        return self.states.take(self.field("state", rows))

    def write_cells(self, chunk: Chunk, cells: np.ndarray) -> None:
        """Copy the actions and extras of some cells to where the next steps will lie."""
        row = self.end % self.capacity
        before_wrap = min(len(cells), self.capacity - row)

        def write(column: np.ndarray, grid: np.ndarray) -> None:
            values = arrays.cells(grid)
            if len(cells) < len(values):
                values = values.take(cells, 0)
            column[row : row + before_wrap] = values[:before_wrap]
            if before_wrap < len(cells):
                column[: len(cells) - before_wrap] = values[before_wrap:]

        nest.apply(write, self.action, chunk.action)
        nest.apply(write, self.extras, chunk.extras)

    def coming_rows(self, count: int) -> slice | np.ndarray:
        """Return where the next `count` steps will lie."""
        capacity = len(self.steps)
        row = self.bounds.item(1) % capacity
        if row + count <= capacity:
            return slice(row, row + count)
        return np.arange(row, row + count) % capacity

    def write_step(self, step: Step) -> None:
        """Copy a step's action and extras to where the next step will lie."""
        row = (self.bounds.item(1) % len(self.steps), ...)  # the ellipsis unboxes an object
        nest.put(self.action, row, step.action)
        if step.extras:
            nest.put(self.extras, row, step.extras)
