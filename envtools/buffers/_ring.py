"""`Ring`: the step table behind `ReplayBuffer`, which keeps the newest steps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from envtools._data import assembly, nest
from envtools._data.chunk import Chunk
from envtools._data.spec import owned
from envtools._jit import helper, kernel
from envtools._system import memory_limit
from envtools._table.around import Reader
from envtools._table.link import Linker
from envtools._table.schema import EnvSteps, Schema, Step
from envtools._table.table import STEP, StepTable, locate
from envtools.buffers._observations import Observations, RowStore, share_rows
from envtools.buffers._samplers import Priorities

_ALWAYS_FITS = 2**28  # below this many bytes, the limit is not even looked up
_PLAN_BYTES = 64  # about what a sample needs for each step, apart from its data


def check_capacity(capacity: int, step_bytes: int) -> None:
    """Raise if `capacity` steps of `step_bytes` each are more than there is memory for.

    Memory is taken only as rows are written, so the process would be killed hours later.
    """
    limit = memory_limit()
    if capacity * step_bytes > limit:
        raise MemoryError(
            f"capacity={capacity:,} needs at least {capacity * step_bytes / 1e9:,.1f} GB at "
            f"{step_bytes:,} bytes a step, and this machine has {limit / 1e9:,.1f} GB. Keep it "
            f"well under {limit // step_bytes:,}, or store images with frame_stack and compress"
        )


def check_sample(name: str, steps: int, schema_bytes: int) -> None:
    """Raise if a sample of so many steps is more than there is memory for."""
    needed = steps * (2 * schema_bytes + _PLAN_BYTES)
    if needed > _ALWAYS_FITS and needed > memory_limit():
        raise MemoryError(
            f"{name} asks for {steps:,} steps, which need about {needed / 1e9:,.0f} GB; "
            "draw several smaller samples"
        )


_FEWEST_TOGETHER = 3  # fewer envs' steps are quicker to add one by one
_LONG_CHUNK = 64  # with so many rows, sharing the first `obs` too saves under 2% of the memory
_STACKS_AT_ONCE = 32  # few enough for their copies to stay in the CPU's cache


class Settings(NamedTuple):
    """The checked arguments of `ReplayBuffer`, apart from its seed."""

    capacity: int
    gamma: float
    n: int
    alpha: float | None
    frame_stack: int | None
    compress: bool


class Ring:
    """Writes steps into a table of fixed size, and drops the oldest to make room.

    An add first evicts, then writes data that nothing refers to, and last links it in. So between
    any two statements the ring can be sampled and saved: after Ctrl-C, from a signal handler, or
    in a child that another thread forked.
    """

    def __init__(self, settings: Settings, schema: Schema, check_memory: bool) -> None:
        capacity = settings.capacity
        self.schema = schema
        state = schema.state
        self.obs = Observations(schema.obs, settings.frame_stack, settings.compress)
        step_bytes = STEP.itemsize + self.obs.step_bytes
        step_bytes += nest.row_bytes((schema.action, schema.extras))
        if check_memory:
            check_capacity(capacity, step_bytes)
        # A system refuses an array that is larger than its memory, though it is never filled.
        self.obs.reserve(min(capacity, memory_limit() * 7 // 8 // step_bytes))
        self.states = RowStore(() if state is None else state, 0)
        action = nest.allocate(schema.action, capacity)
        extras = nest.allocate(schema.extras, capacity)
        self.table = StepTable(
            steps=np.zeros(capacity, STEP),
            obs=self.obs,
            action=action,
            extras=extras,
            states=None if state is None else self.states,
            location=locate((action, extras)),
        )
        self.linker = Linker(self.table)
        self.reader = Reader(self.table, capacity)
        self.priorities = None if settings.alpha is None else Priorities(self.table, settings.alpha)
        # For each env of `add_step`: its latest step, the row of that step's `next_obs`, and
        # whether it ended its episode.
        self._latest: dict[int, tuple[int, int, bool]] = {}
        # For steps that were added together: the first one, and the rows of their `next_obs`.
        self._together: tuple[int, np.ndarray] | None = None

    def add_step(self, env: int, step: Step) -> None:
        """Append a checked step of env number `env`."""
        latest = self._latest.pop(env, None)  # if this call is interrupted, it leaves a gap
        self._together = None
        oldest, index = self._make_room(1)
        previous, obs_row, ended = latest or (-1, -1, True)
        follows = latest is not None
        expected = None if previous < oldest else self.obs.one(obs_row)
        if expected is None or not nest.identical(expected, step.obs):
            if step.reset is None and not ended:
                follows = expected is not None and not nest.jumps(expected, step.obs, lead=0)
            obs_row = self.obs.add_one(step.obs)
        next_obs_row = self.obs.add_one(step.next_obs, step.obs, (obs_row,))
        self.table.write_step(step, obs_row, next_obs_row)
        self.linker.link_steps(env, 1, follows)
        self._latest[env] = (index, next_obs_row, step.terminated or step.truncated)

    def add_steps(self, steps: EnvSteps) -> None:
        """Do `add_step` for each env, all at once where that is quicker."""
        count = len(steps.reward)
        if count < _FEWEST_TOGETHER or count > self.table.capacity or self.obs.images:
            for env in range(count):
                self.add_step(env, steps.of_env(env))
            return
        latest = self._together
        self._together = None  # if this call is interrupted, it leaves a gap
        self._latest.clear()
        if latest is not None and len(latest[1]) != count:
            latest = None
        oldest, index = self._make_room(count)
        fresh = steps.reset.nonzero()[0]
        if latest is None or latest[0] < oldest:
            obs_rows = self.obs.add(steps.obs, count)
        else:
            obs_rows = latest[1]
            if len(fresh):
                obs_rows[fresh] = self.obs.add(nest.take(steps.obs, fresh), len(fresh))
        next_obs_rows = self.obs.add(steps.next_obs, count)
        self.table.write_steps(steps, obs_rows, next_obs_rows)
        self.linker.link_steps(0, count, latest is not None)
        self._together = (index, next_obs_rows)

    def add_chunk(self, chunk: Chunk) -> None:
        """Check a chunk against the earlier data, and append as many of its last steps as fit."""
        self.schema.check(chunk, with_state=True)
        cells = chunk.valid.ravel().nonzero()[0][-self.table.capacity :]
        if not len(cells):
            return
        if self.schema.has_objects:
            chunk = assembly.map_arrays(chunk, owned)
        self._make_room(len(cells))
        first_lanes = cells[: cells.searchsorted(chunk.shape[1])]  # those with a step in row 0
        obs_rows, next_obs_rows = self._store_observations(chunk, cells, first_lanes)
        state_rows = None
        if chunk.state is not None:
            state_rows = np.full(chunk.shape[1], -1, np.int64)
            state_rows[first_lanes] = self.states.claim(len(first_lanes))
            nest.put(self.states.data, state_rows[first_lanes], nest.take(chunk.state, first_lanes))
        self.table.write_cells(chunk, cells)
        self.linker.link_chunk(chunk, obs_rows, next_obs_rows, state_rows, cells.item(0))
        if assembly.origin_of(chunk).last:
            self.linker.end_lanes(assembly.origin_of(chunk))

    def _make_room(self, count: int) -> tuple[int, int]:
        """Drop the oldest steps until `count` more fit, and return the table's bounds."""
        table = self.table
        oldest, end = table.bounds.tolist()
        excess = end - oldest + count - len(table.steps)
        if excess <= 0:
            return oldest, end
        obs = self.obs
        states = self.states
        spare_obs, spare_states = evict(
            table.steps, table.bounds, excess, obs.stack, obs.spare, states.stack, states.spare
        )
        obs.release_pushed(spare_obs)
        states.spare = spare_states
        return oldest + excess, end

    def _store_observations(
        self, chunk: Chunk, cells: np.ndarray, first_lanes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows in which each cell's `obs` and `next_obs` have been stored."""
        obs = self.obs
        carried = self._rows_carried_on(chunk, first_lanes)
        if obs.images:
            apart = assembly.cells_unlike_next_row(chunk)
        else:  # comparing small rows would not pay
            apart = assembly.cells_with_own_next_obs(chunk)
        claimed = obs.claim(len(cells))
        obs_rows, next_obs_rows, unshared = share_rows(chunk, cells, claimed, carried, apart)
        obs_rows[unshared] = obs.add(nest.take_cells(chunk.obs, unshared), len(unshared))
        if not obs.images:
            source = assembly.numbered_observations(chunk)
            obs.copy_in(claimed, source, source.next_obs.take(cells))
            return obs_rows, next_obs_rows
        for start in range(0, len(cells), _STACKS_AT_ONCE):
            some = cells[start : start + _STACKS_AT_ONCE]
            next_obs = assembly.next_obs_at(chunk, some)
            before = nest.take_cells(chunk.obs, some)
            obs.write(next_obs_rows[some], next_obs, before, obs_rows[some].tolist())
        return obs_rows, next_obs_rows

    def _rows_carried_on(self, chunk: Chunk, lanes: np.ndarray) -> np.ndarray:
        """For each lane, the row that already holds its first `obs`, or -1."""
        rows = np.full(chunk.shape[1], -1, np.int32)
        if chunk.shape[0] >= _LONG_CHUNK and not self.obs.images:
            return rows
        origin = assembly.origin_of(chunk)
        latest = self.linker.tails_of(origin)["last"][origin.lanes]
        lanes = lanes[latest[lanes] >= self.table.oldest]
        if len(lanes):
            stored = self.table.field("next_obs", latest[lanes])
            changed = nest.differs(self.obs.take(stored), nest.take_cells(chunk.obs, lanes))
            rows[lanes] = np.where(changed, -1, stored)
        return rows


@kernel
def evict(
    steps: np.ndarray, bounds: np.ndarray, count: int,
    free_obs: np.ndarray, spare_obs: int, free_states: np.ndarray, spare_states: int,
) -> tuple[int, int]:  # fmt: skip
    """Drop the oldest `count` steps, and push the rows that only they used onto two stacks.

    `spare_obs` and `spare_states` are the stacks' heights. Returns their new heights.
    """
    row = bounds[0] % len(steps)
    for _ in range(count):
        step = steps[row]
        spare_obs = push(free_obs, spare_obs, step.obs)
        if step.owns_next_obs:
            spare_obs = push(free_obs, spare_obs, step.next_obs)
        if step.state >= 0:
            spare_states = push(free_states, spare_states, step.state)
        row = row + 1 if row + 1 < len(steps) else 0
    bounds[0] += count
    return spare_obs, spare_states


@helper
def push(stack: np.ndarray, height: int, row: int) -> int:
    if height == len(stack):
        raise ValueError("the replay buffer was loaded from a damaged file: steps share a row")
    stack[height] = row
    return height + 1
