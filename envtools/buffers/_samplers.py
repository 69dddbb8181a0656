"""Choosing steps from the ring: uniformly, or in proportion to their priorities."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from envtools._lazy import LazyModule
from envtools.buffers._archive import Visitor
from envtools.buffers._ring import Ring

_compiled = LazyModule("envtools.buffers._tree_kernels")

PRIORITY_FLOOR = 1e-6


class SumTree:
    """A mass for each slot, from which slots can be drawn in proportion.

    Attributes:
        mass: A view of the leaves, for reading.
    """

    def __init__(self, capacity: int) -> None:
        widths = [capacity]
        while len(widths) == 1 or widths[-1] > 1:
            widths[-1] += -widths[-1] % 8
            widths.append(widths[-1] // 8)
        self._starts = np.cumsum([0, *widths])
        self._sums = np.zeros(self._starts[-1])
        self._mins = np.zeros(self._starts[-1] - self._starts[1])
        self.mass = self._sums[:capacity]

    @property
    def total(self) -> float:
        return float(self._sums[-1])

    @property
    def least(self) -> float:
        """The smallest mass that is not 0."""
        return float(self._mins[-1])

    def assign(self, slots: np.ndarray, mass: np.ndarray) -> None:
        _compiled.assign(self._sums, self._mins, self._starts, slots, mass)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        slots = np.empty(count, np.int64)
        _compiled.find(self._sums, self._starts, rng.random(count) * self.total, slots)
        return slots


class Uniform:
    """Draws every step of a ring equally often."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        oldest, end = self._ring.bounds.tolist()
        # Several times quicker than rng.integers, and biased by less than one part in 10**7.
        return (rng.random(count) * (end - oldest)).astype(np.int64) + oldest

    def mass(self, index: np.ndarray) -> np.ndarray:
        return np.ones(len(index))

    def weight(self, index: np.ndarray, beta: float) -> np.ndarray:
        return np.ones(len(index), np.float32)

    def draw_where(
        self, rng: np.random.Generator, count: int, accept: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray | None:
        """Draw from the steps that `accept` marks, or return None if there are none."""
        oldest, end = self._ring.bounds.tolist()
        found, tries = np.zeros(0, np.int64), count
        while tries == count or tries < end - oldest:
            index = self.draw(rng, tries)
            found = np.append(found, index[accept(index)])
            if len(found) >= count:
                return found[:count]
            tries *= 4
        index = np.arange(oldest, end)  # they are so rare that listing them is quicker
        index = index[accept(index)]
        mass = self.mass(index)
        return rng.choice(index, count, p=mass / mass.sum()) if mass.any() else None


class Proportional(Uniform):
    """Draws steps in proportion to their masses in a tree."""

    def __init__(self, ring: Ring) -> None:
        super().__init__(ring)
        self.tree = SumTree(ring.capacity)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        if not self.tree.total:
            return super().draw(rng, count)
        oldest = int(self._ring.bounds[0])
        return (self.tree.draw(rng, count) - oldest) % self._ring.capacity + oldest

    def mass(self, index: np.ndarray) -> np.ndarray:
        return self.tree.mass[index % self._ring.capacity]

    def weight(self, index: np.ndarray, beta: float) -> np.ndarray:
        if not self.tree.total:
            return super().weight(index, beta)
        return ((self.tree.least / self.mass(index)) ** beta).astype(np.float32)


class Priorities:
    """Every step's priority, raised to `alpha`.

    Attributes:
        steps: Draws from all steps.
        starts: Draws from those at which a sequence may start.
    """

    def __init__(self, ring: Ring, alpha: float) -> None:
        self._ring, self._alpha = ring, alpha
        self._highest = 1.0
        self.steps = Proportional(ring)
        self.starts = self.steps if ring.state is None else Proportional(ring)

    def update(self, index: np.ndarray, priority: np.ndarray) -> None:
        if len(index):
            self._highest = max(self._highest, float(priority.max()))
            self._assign(index, np.maximum(priority, PRIORITY_FLOOR) ** self._alpha)

    def admit(self, first: int, count: int) -> None:
        """Give new steps the highest priority so far."""
        self._assign(np.arange(first, first + count), np.full(count, self._highest**self._alpha))

    def forget(self, first: int, count: int) -> None:
        self._assign(np.arange(first, first + count), np.zeros(count))

    def _assign(self, index: np.ndarray, mass: np.ndarray) -> None:
        slots = index % self._ring.capacity
        self.steps.tree.assign(slots, mass)
        if self.starts is not self.steps:
            self.starts.tree.assign(slots, mass * (self._ring.steps["state"][slots] >= 0))

    def visit(self, archive: Visitor) -> None:
        """Save or restore the priorities. The sums follow from the leaves."""
        self._highest = archive.value("highest_priority", self._highest)
        written = min(int(self._ring.bounds[1]), self._ring.capacity)
        archive.rows("priority", self.steps.tree.mass, written)
        if archive.restoring:
            self._assign(np.arange(written), self.steps.tree.mass[:written])
