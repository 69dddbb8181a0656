"""Choosing steps from a table: uniformly, or in proportion to their priorities."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from envtools._data import checks
from envtools._data.chunk import Chunk
from envtools._jit import helper, kernel, prefetch_row
from envtools._table import gather, plans
from envtools._table.table import StepTable, Table

PRIORITY_FLOOR = 1e-6
_CHUNKS_TO_MEASURE = 256

WeightScale = Literal["buffer", "batch"]  # where the importance weight that counts as 1 is sought
Accept = Callable[[np.ndarray], np.ndarray]  # marks the steps, given by index, that may be drawn


class Uniform:
    """Draws every step of a table equally often."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return the indices of `count` steps, with replacement."""
        index = np.empty(count, np.int64)
        # Several times quicker than rng.integers, and biased by less than one part in 10**7.
        spread(rng.random(count), self._table.bounds, index)
        return index

    def mass(self, index: np.ndarray) -> np.ndarray:
        """Return numbers in proportion to which these steps are drawn."""
        return np.ones(len(index))

    def weight(self, index: np.ndarray, beta: float, scale: WeightScale) -> np.ndarray:
        """Return the importance weights `(least mass / mass) ** beta`."""
        weight = np.empty(len(index), np.float32)
        weight.fill(1.0)  # in a third of the time of np.ones
        return weight

    def draw_where(self, rng: np.random.Generator, count: int, accept: Accept) -> np.ndarray | None:
        """Draw from the steps that `accept` marks, or return None and leave `rng` as it was."""
        before = rng.bit_generator.state
        oldest, end = self._table.bounds.tolist()
        found = np.zeros(0, np.int64)
        tries = count
        while tries == count or tries < end - oldest:
            index = self.draw(rng, tries)
            found = np.append(found, index[accept(index)])
            if len(found) >= count:
                return found[:count]
            tries *= 4
        # They are so rare that listing them is quicker.
        index = np.arange(oldest, end, dtype=np.int64)
        index = index[accept(index)]
        mass = self.mass(index)
        if not mass.any():
            rng.bit_generator.state = before
            return None
        return rng.choice(index, count, p=mass / mass.sum())


@kernel
def spread(fractions: np.ndarray, bounds: np.ndarray, index: np.ndarray) -> None:
    """Turn numbers from 0 to 1 into indices within a table's bounds."""
    for i in range(len(index)):
        index[i] = bounds[0] + int(fractions[i] * (bounds[1] - bounds[0]))


class Proportional(Uniform):
    """Draws steps in proportion to their masses, or uniformly while all of those are 0.

    The masses are the leaves of a sum tree with eight children to a node, which is one cache line
    of them. The levels lie end to end, leaves first, and level `k` begins at `starts[k]`. `sums`
    holds them all; `mins` holds the smallest positive leaf below each node above the leaves, or 0
    for none. The root is the last of each.

    Attributes:
        masses: A view of the leaves, one for each row of the table, for reading.
    """

    def __init__(self, table: StepTable) -> None:
        super().__init__(table)
        widths = [table.capacity]
        while len(widths) == 1 or widths[-1] > 1:
            widths[-1] += -widths[-1] % 8
            widths.append(widths[-1] // 8)
        self._starts = np.cumsum([0, *widths], dtype=np.int64)
        self._sums = np.zeros(self._starts[-1])
        self._mins = np.zeros(self._starts[-1] - self._starts[1])
        self.masses = self._sums[: table.capacity]

    def assign(self, rows: np.ndarray, mass: np.ndarray) -> None:
        set_leaves(self._sums, self._mins, self._starts, rows, mass)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        total = self._sums.item(-1)
        if not total:
            return super().draw(rng, count)
        rows = np.zeros(count, np.int64)  # each search begins at the root
        find_leaves(self._sums, self._starts, rng.random(count) * total, rows)
        oldest = self._table.bounds.item(0)
        return (rows - oldest) % self._table.capacity + oldest

    def mass(self, index: np.ndarray) -> np.ndarray:
        return self.masses[index % self._table.capacity]

    def weight(self, index: np.ndarray, beta: float, scale: WeightScale) -> np.ndarray:
        if not self._sums.item(-1):
            return super().weight(index, beta, scale)
        mass = self.mass(index)
        least = mass.min() if scale == "batch" else self._mins.item(-1)
        return ((least / mass) ** beta).astype(np.float32)


class Priorities:
    """Every step's priority, raised to `alpha`.

    It catches up with the table whenever it is used, so an interrupted add cannot leave the two
    out of step.

    Attributes:
        highest: The highest priority so far, which new steps get.
    """

    def __init__(self, table: StepTable, alpha: float) -> None:
        self._table = table
        self._alpha = alpha
        self.highest = 1.0
        self._steps = Proportional(table)
        self._starts = self._steps if table.states is None else Proportional(table)
        self._seen = [0, 0]  # the table's bounds at the last catching up

    def sampler(self, *, starts: bool = False) -> Proportional:
        """Return a sampler of all steps, or of the `starts` of sequences."""
        self._catch_up()
        return self._starts if starts else self._steps

    def update(self, index: np.ndarray, priority: np.ndarray) -> None:
        self._catch_up()
        self.highest = float(priority.max(initial=self.highest))
        self._assign(index, np.maximum(priority, PRIORITY_FLOOR) ** self._alpha)

    def restore(self, mass: np.ndarray, highest: float) -> None:
        """Take the saved masses of the table's first rows."""
        self.highest = highest
        self._assign(np.arange(len(mass)), mass)
        self._seen = self._table.bounds.tolist()

    def _catch_up(self) -> None:
        """Give dropped steps no mass, and new ones the highest."""
        bounds = self._table.bounds.tolist()
        if bounds == self._seen:
            return
        oldest, end = bounds
        seen_oldest, seen_end = self._seen
        dropped = np.arange(seen_oldest, min(oldest, seen_end), dtype=np.int64)
        new = np.arange(max(oldest, seen_end), end, dtype=np.int64)
        mass = np.repeat([0.0, self.highest**self._alpha], [len(dropped), len(new)])
        self._assign(np.concatenate([dropped, new]), mass)  # of two for one row, the later wins
        self._seen = bounds

    def _assign(self, index: np.ndarray, mass: np.ndarray) -> None:
        rows = index % self._table.capacity
        self._steps.assign(rows, mass)
        if self._starts is not self._steps:
            self._starts.assign(rows, mass * (self._table.steps["state"][rows] >= 0))


class Sequences:
    """A request for sequences, to `ReplayBuffer` or `Dataset`. Making it checks the arguments."""

    def __init__(self, batch_size: int, length: int, burn_in: int, across_episodes: bool) -> None:
        self.batch_size = checks.integer("batch_size", batch_size)
        self.burn_in = checks.integer("burn_in", burn_in, low=0)
        self.length = checks.integer("length", length)
        self.rows = self.burn_in + self.length
        self.one_episode = not checks.flag("across_episodes", across_episodes)

    def draw(
        self, table: Table, sampler: Uniform, rng: np.random.Generator, owner: str
    ) -> np.ndarray:
        """Draw the indices of the first steps. `owner` names the table in an error."""
        has_states = table.states is not None
        if not (self.burn_in or has_states):
            return sampler.draw(rng, self.batch_size)
        if has_states:
            self._check_settings(table)

        def can_start(index: np.ndarray) -> np.ndarray:
            first = table.rows_of(index)
            fit = np.ones(len(first), bool)
            if has_states:
                fit = table.field("state", first) >= 0
            if self.burn_in:
                limit = self.burn_in + 1
                reach = plans.reach(table, first[fit], limit, one_episode=self.one_episode)
                fit[fit] = reach == limit
            return fit

        index = sampler.draw_where(rng, self.batch_size, can_start)
        if index is None:
            lack = f"no sequence with more than burn_in={self.burn_in} steps"
            if has_states:
                lack += " that starts at a recorded state"
            raise ValueError(f"{owner}'s {len(table)} steps hold {lack}; add more first")
        return index

    def _check_settings(self, table: Table) -> None:
        """Refuse settings with which the steps between two stored states are not all drawn."""
        # It is measured once, so that settings that have passed never fail in mid-training.
        spacing = table.state_spacing = table.state_spacing or _state_spacing(table)
        # An episode that begins between two states is reached only from the one before it.
        loses_starts = self.one_episode and spacing > 1
        if self.length < spacing or loses_starts:
            raise ValueError(
                f"sequences start only at stored states, which are {spacing} steps apart, so with "
                f"length={self.length} and across_episodes={not self.one_episode} some steps would "
                f"never be trained on. Use a length of at least {spacing}"
                + (" and across_episodes=True, with the reset mask" if loses_starts else "")
            )

    def read(self, table: Table, index: np.ndarray, weight: np.ndarray) -> Chunk:
        """Copy out the sequences that begin at the steps `index`."""
        first = table.rows_of(index)
        lengths: np.ndarray | int = self.rows
        if self.one_episode:
            lengths = plans.reach(table, first, self.rows, one_episode=True)
        shape = (self.rows, len(first))
        plan = plans.side_by_side(table, first, lengths, shape, pad_with_next_obs=True)
        return gather.chunk(table, plan, index, weight)


def _state_spacing(table: Table) -> int:
    """Return the most steps from a stored state to its lane's next, in a sample. 0 if none."""
    starts = Uniform(table).draw_where(
        np.random.default_rng(0),  # the owner's own draws stay as they are
        _CHUNKS_TO_MEASURE,
        lambda index: table.field("state", table.rows_of(index)) >= 0,
    )
    if starts is None:
        return 0
    rows = table.rows_of(starts)
    spacing = 0
    while len(rows) and spacing < len(table):  # a damaged file's links may never end
        spacing += 1
        ahead = table.field("next", rows)
        rows = (rows + ahead)[ahead > 0] % table.capacity
        rows = rows[table.field("state", rows) < 0]
    return spacing


@helper
def refresh(sums: np.ndarray, mins: np.ndarray, starts: np.ndarray, level: int, node: int) -> None:
    """Sum a node anew from its children. It is never adjusted, so rounding cannot build up."""
    first = starts[level - 1] + 8 * node
    leaves = starts[1]
    total = 0.0
    least = np.inf
    for child in range(first, first + 8):
        total += sums[child]
        below = sums[child] if level == 1 else mins[child - leaves]
        least = min(least, below if below > 0.0 else np.inf)
    sums[starts[level] + node] = total
    mins[starts[level] + node - leaves] = least if total > 0.0 else 0.0


@kernel
def set_leaves(
    sums: np.ndarray, mins: np.ndarray, starts: np.ndarray, rows: np.ndarray, values: np.ndarray
) -> None:
    """Set some leaves. Of two values for one row, the later wins."""
    for i in range(len(rows)):
        sums[rows[i]] = values[i]
    for level in range(1, len(starts) - 1):
        width = starts[level + 1] - starts[level]
        if 2 * width <= len(rows):  # near the root, most nodes would be done many times over
            for node in range(min(width, (starts[level] - starts[level - 1]) // 8)):
                refresh(sums, mins, starts, level, node)
            continue
        done = -1
        for i in range(len(rows)):
            node = rows[i] >> (3 * level)
            if node != done:
                refresh(sums, mins, starts, level, node)
                done = node


@kernel
def find_leaves(sums: np.ndarray, starts: np.ndarray, mass: np.ndarray, rows: np.ndarray) -> None:
    """Find the leaf at each cumulative `mass`, which is used up. It is never an empty leaf."""
    for level in range(len(starts) - 3, -1, -1):
        for i in range(len(rows)):
            first = starts[level] + 8 * rows[i]
            chosen = 0
            skipped = 0.0
            total = 0.0
            for child in range(8):
                value = sums[first + child]
                if (value > 0.0) & (total <= mass[i]):
                    chosen = child
                    skipped = total
                total += value
            rows[i] = 8 * rows[i] + chosen
            mass[i] -= skipped
            if level:
                below = np.intp(sums.ctypes.data) + 8 * starts[level - 1]
                prefetch_row(below, 64, rows[i])
