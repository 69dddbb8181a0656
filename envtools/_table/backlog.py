"""`Backlog`: a table for steps that wait for the rest of their window or episode."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from envtools._data import nest
from envtools._data.assembly import count_observations, numbered_observations
from envtools._data.chunk import Chunk
from envtools._table.link import Linker, places
from envtools._table.schema import Schema, Step
from envtools._table.table import STEP, Column, StepTable

_SPARE_STEPS = 16


class Size(NamedTuple):
    """How much room some steps need."""

    steps: int
    observations: int

    @classmethod
    def of(cls, chunk: Chunk) -> Size:
        return cls(chunk.valid.size, count_observations(chunk))


ONE_STEP = Size(steps=1, observations=2)


class Backlog:
    """Steps come in, and their owner releases the oldest by raising `table.bounds[0]`.

    When a backlog has no room, its owner copies the steps that it still needs to a new one, with
    `keeping`. That leaves as much room again, so the copying takes linear time in all.

    Observations are written a chunk at a time into a circle of rows, so the oldest step's `obs`
    is the oldest row that is in use.
    """

    def __init__(self, schema: Schema, steps: int = 1, observations: int = 1) -> None:
        self.schema = schema
        self.table = StepTable(
            steps=np.zeros(steps, STEP),
            obs=Column(nest.allocate(schema.obs, observations)),
            action=nest.allocate(schema.action, steps),
            extras=nest.allocate(schema.extras, steps),
        )
        self.linker = Linker(self.table)
        self._obs_capacity = observations
        self._obs_end = 0

    def has_room(self, size: Size) -> bool:
        fits = len(self.table) + size.steps <= self.table.capacity
        return fits and self._place_for(size.observations) >= 0

    def add_chunk(self, chunk: Chunk) -> np.ndarray:
        """Append a checked chunk, for which there is room. Return the runs that it ends."""
        found = numbered_observations(chunk)
        cells = len(found.next_obs)
        count = count_observations(chunk)
        start = self._place_for(count)
        self._obs_end = start + count
        nest.put(self.table.obs.data, slice(start, start + cells), found.obs)
        nest.put(self.table.obs.data, slice(start + cells, self._obs_end), found.others)
        self.table.write_cells(chunk, chunk.valid.ravel().nonzero()[0])
        obs_rows = np.arange(start, start + cells, dtype=np.int32)
        return self.linker.link_chunk(chunk, obs_rows, found.next_obs + np.int32(start))

    def add_step(self, step: Step, follows: bool) -> None:
        """Append a checked step, for which there is room."""
        start = self._place_for(2)
        self._obs_end = start + 2
        nest.put(self.table.obs.data, (start, ...), step.obs)
        nest.put(self.table.obs.data, (start + 1, ...), step.next_obs)
        self.table.write_step(step, start, start + 1)
        self.linker.link_steps(0, 1, follows)

    def keeping(self, kept: np.ndarray, size: Size) -> Backlog:
        """Return a backlog of the steps `kept`, which are rising, with room for `size` more."""
        count = len(kept)
        backlog = Backlog(
            self.schema,
            steps=2 * (count + size.steps + _SPARE_STEPS),
            observations=2 * (2 * count + size.observations + 2 * _SPARE_STEPS),
        )
        old = self.table
        new = backlog.table
        rows = kept % old.capacity
        steps = old.steps[rows]
        # Kept step `i` gets row `i` for its `obs`. Its `next_obs` is the `obs` of the step that
        # follows it, or else lies apart, in the rows after those.
        own = np.arange(count)
        following = np.maximum(places(kept, kept + steps["next"]), own)
        apart = (following == own) | (steps["next_obs"] != steps["obs"][following])
        obs_rows = np.concatenate([steps["obs"], steps["next_obs"][apart]])

        steps["next"] = following - own
        steps["obs"] = own
        steps["next_obs"] = np.where(apart, count + apart.cumsum() - 1, following)
        new.steps[:count] = steps
        nest.put(new.obs.data, slice(len(obs_rows)), old.obs.take(obs_rows))
        nest.put(new.action, slice(count), nest.take(old.action, rows))
        nest.put(new.extras, slice(count), nest.take(old.extras, rows))
        new.bounds[1] = count
        backlog._obs_end = len(obs_rows)
        backlog.linker = self.linker.moved(new, kept)
        return backlog

    def _place_for(self, count: int) -> int:
        """Return the first of `count` free rows of observations that lie side by side, or -1."""
        table = self.table
        oldest, end = table.bounds.tolist()
        if oldest == end:
            return 0 if count <= self._obs_capacity else -1
        in_use = table.steps["obs"].item(oldest % table.capacity)
        if self._obs_end <= in_use:  # writing has gone round the circle, and reading has not
            return self._obs_end if self._obs_end + count <= in_use else -1
        if self._obs_end + count <= self._obs_capacity:
            return self._obs_end
        return 0 if count <= in_use else -1
