"""The ring of steps behind `ReplayBuffer`: how steps get in, and how they are read out."""

from __future__ import annotations

import numpy as np

from envtools._data import nest
from envtools._data.boundary import Origin
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.sparse import Sparse
from envtools._data.spec import owned
from envtools._lazy import LazyModule
from envtools.buffers._archive import Visitor
from envtools.buffers._intake import Layout, Outcome
from envtools.buffers._memory import check_fits
from envtools.buffers._observations import Observations
from envtools.buffers._pool import Pool, allocate, locate, row_bytes

_compiled = LazyModule("envtools.buffers._ring_kernels")

STEP = np.dtype(
    [
        ("next", "<i4"),  # how many indices ahead the lane's next step is, or 0
        ("obs", "<i4"),  # a record of `Observations`
        ("successor", "<i4"),  # the record of next_obs, as a rule the next step's obs
        ("state", "<i4"),  # a row of the state pool, or -1
        ("reward", "<f4"),
        ("terminated", "?"),
        ("truncated", "?"),
        ("reset", "?"),
        ("whole", "?"),  # the step begins an episode whose end is stored too
        ("owns_successor", "?"),  # no later step has that record as its obs
    ],
    align=True,
)


class Ring:
    """Steps in order of arrival. Step `index` lies in slot `index % capacity`.

    Links only lead forward, so dropping the oldest step never leaves one dangling. An add first
    evicts, then writes data that nothing refers to, and last links it in with one compiled call.
    Ctrl-C at any point therefore leaves a ring that can be sampled and saved.

    Attributes:
        bounds: The oldest step's index, and the index that the next step will get.
        state: The recurrent state's structure, with no rows, or None if chunks carry none.
    """

    def __init__(
        self, capacity: int, layout: Layout, state: Nest, frame_stack: int | None, compress: bool
    ) -> None:
        self.capacity, self.layout, self.state = capacity, layout, state
        self._obs = Observations(layout.empty["obs"], frame_stack, compress)
        action, extras = layout.empty["action"], layout.empty["extras"]
        check_fits(capacity, STEP.itemsize + row_bytes((action, extras)) + self._obs.step_bytes)
        self._obs.reserve(capacity)
        self._action, self._extras = allocate(action, capacity), allocate(extras, capacity)
        self._location = locate((self._action, self._extras))
        self._states = Pool(() if state is None else state, 0)
        self._has_objects = any(leaf.dtype.hasobject for leaf in nest.leaves(layout.empty))
        self.steps = np.zeros(capacity, STEP)
        self.bounds = np.zeros(2, np.int64)
        # For each stream, a row for each lane: its last step, its episode's first, its position.
        self._tails: dict[int, np.ndarray] = {}
        # For each env of `add_step`: its last step, the first, the successor, and if it has ended.
        self._step_tails: dict[int, tuple[int, int, int, bool]] = {}
        self._evicted = np.zeros(2, np.int32), np.zeros(1, np.int32)

    def evict(self, count: int) -> None:
        """Drop the oldest `count` steps."""
        records, states = self._evicted
        if count > 1:
            records, states = np.empty(2 * count, np.int32), np.empty(count, np.int32)
        num_records, num_states = _compiled.evict(self.steps, self.bounds, count, records, states)
        self._obs.release(records[:num_records])
        if num_states:
            self._states.release(states[:num_states])

    def add_step(
        self, env: int, obs: Nest, action: Nest, next_obs: Nest, extras: Nest, outcome: Outcome
    ) -> None:
        """Append a checked step, for which there must be room."""
        reward, terminated, truncated, reset = outcome
        if self._has_objects:
            obs, action, next_obs, extras = nest.apply(owned, (obs, action, next_obs, extras))
        oldest, index = self.bounds.tolist()
        previous, start, record, ended = self._step_tails.get(env, (-1, -1, -1, True))
        self._step_tails[env] = (-1, -1, -1, False)  # if this call is interrupted, it leaves a gap
        if previous < oldest or not self._obs.holds(record, obs):
            record = self._obs.add_one(obs)
        successor = self._obs.add_one(next_obs, obs, record)
        slot = (index % self.capacity, ...)
        nest.put(self._action, slot, action)
        if extras:
            nest.put(self._extras, slot, extras)
        start = _compiled.append(
            self.steps, self.bounds, previous, start, True, True, record, successor, -1,
            reward, terminated, truncated, reset or ended,
        )  # fmt: skip
        self._step_tails[env] = (index, start, successor, terminated or truncated)

    def add_chunk(self, chunk: Chunk, cells: np.ndarray) -> None:
        """Append the valid `cells` of a checked chunk, for which there must be room."""
        if self._has_objects:
            chunk = chunk._converted(owned)
        origin, valid = chunk._origin, np.zeros(chunk.shape, bool)
        valid.reshape(-1)[cells] = True
        position = origin.position.copy()
        if len(cells) == self.capacity:  # the chunk's earliest steps may have been left out
            position += (chunk.valid & ~valid).sum(axis=0)
        known = self._tails_of(origin)
        tails = known[origin.lanes]

        records = self._store_observations(chunk, cells, valid, tails[:, 0])
        slots = np.arange(self.bounds[1], self.bounds[1] + len(cells)) % self.capacity
        nest.put(self._action, slots, nest.take_cells(chunk.action, cells))
        nest.put(self._extras, slots, nest.take_cells(chunk.extras, cells))
        states = np.full(chunk.shape[1], -1, np.int32)
        if chunk.state is not None:
            lanes = valid[0].nonzero()[0]
            states[lanes] = self._states.claim(len(lanes))
            nest.put(self._states.data, states[lanes], nest.take(chunk.state, lanes))

        outcome = chunk.reward, chunk.terminated, chunk.truncated, chunk.reset, valid
        _compiled.append_chunk(self.steps, self.bounds, tails, position, *records, states, *outcome)
        known[origin.lanes] = -1 if origin.last else tails
        self._remember(origin.stream, known)

    def _tails_of(self, origin: Origin) -> np.ndarray:
        """Take out a stream's tails. Until they are put back, whatever comes next is a gap."""
        known = self._tails.pop(origin.stream, np.zeros((0, 3), np.int64))
        missing = origin.lanes.max() + 1 - len(known)
        return np.concatenate([known, np.full((missing, 3), -1)]) if missing > 0 else known

    def _remember(self, stream: int, tails: np.ndarray) -> None:
        """Keep a stream's tails, and forget the streams of which no step is left."""
        oldest = self.bounds[0]
        if tails[:, 0].max() >= oldest:
            self._tails[stream] = tails
        while len(self._tails) > 1:
            quietest = next(iter(self._tails))
            if self._tails[quietest][:, 0].max() >= oldest:
                break
            del self._tails[quietest]

    def _store_observations(
        self, chunk: Chunk, cells: np.ndarray, valid: np.ndarray, previous: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the records of each cell's `obs` and `next_obs`, as `[T, N]`.

        A step takes over the successor of its lane's last step wherever the two are identical.
        """
        rows, lanes = chunk.shape
        records = np.full((rows + 1, lanes), -1, np.int32)  # row t + 1 is the successor of row t
        records[1:].reshape(-1)[cells] = self._obs.claim(len(cells))
        obs = records[:-1].copy()
        alive = ((previous >= self.bounds[0]) & valid[0]).nonzero()[0]
        if len(alive):
            last = self.steps["successor"][previous[alive] % self.capacity]
            changed = nest.differs(self._obs.read(last), nest.take_cells(chunk.obs, alive))
            obs[0, alive] = np.where(changed, -1, last)
        apart = np.flatnonzero(chunk._successors.slot[:-1] >= 0)
        if self._obs.has_frames and len(apart):  # a lost life ends an episode, but not the stack
            following = nest.take_cells(chunk.obs, apart + lanes)
            apart = apart[nest.differs(chunk._next_obs_at(apart), following)]
        flat = obs.reshape(-1)
        flat[apart + lanes] = -1

        fresh = cells[flat[cells] < 0]
        flat[fresh] = self._obs.claim(len(fresh))
        self._obs.write(flat[fresh], nest.take_cells(chunk.obs, fresh))
        successors = records[1:].reshape(-1)
        if self._obs.has_frames:
            for start in range(0, len(cells), 32):  # a few at a time, so the copies stay in cache
                part = cells[start : start + 32]
                before = nest.take_cells(chunk.obs, part)
                self._obs.write(successors[part], chunk._next_obs_at(part), before, flat[part])
        else:
            self._obs.write(successors[cells], chunk._next_obs_at(cells))
        return obs, records[1:]

    def windows(self, index: np.ndarray, n: int, gamma: float) -> dict[str, Nest]:
        """Return the fields of `Transitions` for the windows that begin at `index`."""
        count = len(index)
        places, size = np.empty((2, count), np.int64), np.empty(count, np.int64)
        reward, discount = np.empty(count, np.float32), np.empty(count, np.float32)
        records, sums = np.empty(2 * count, np.int64), np.empty((2, count))
        _compiled.windows(
            self.steps, self._obs.location, self._location, index, n, gamma,
            places, records, sums, reward, discount, size,
        )  # fmt: skip
        slot = places[0]
        both = self._obs.read(records)
        fields = {
            "obs": nest.apply(lambda leaf: leaf[:count], both),
            "action": nest.take(self._action, slot),
            "reward": reward,
            "discount": discount,
            "next_obs": nest.apply(lambda leaf: leaf[count:], both),
            "num_steps": size,
            "extras": nest.take(self._extras, slot) if self._extras else {},
        }
        return nest.apply(owned, fields) if self._has_objects else fields

    def window_rewards(self, index: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Return the single rewards of some windows as `[B, longest]`, padded with zeros."""
        rewards = np.zeros((len(index), size.max()), np.float32)
        _compiled.window_rewards(self.steps, index, size, rewards)
        return rewards

    def reach(self, index: np.ndarray, limit: int, *, one_episode: bool = False) -> np.ndarray:
        """Count the rows that are stored from each `index` on, up to `limit`."""
        rows = np.empty(len(index), np.int64)
        _compiled.reach(self.steps, index, limit, one_episode, rows)
        return rows

    def sequences(self, index: np.ndarray, rows: int, weight: np.ndarray | None) -> Chunk:
        """Return the `rows` rows from each `index` on. Without `weight`, return them bare."""
        shape = (rows, len(index))
        slot, records = np.empty(shape, np.int64), np.empty(2 * rows * len(index), np.int64)
        obs, successors = records[: slot.size].reshape(shape), records[slot.size :]
        own, reward = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
        masks = tuple(np.zeros((4, *shape), bool))
        outputs = slot, obs, own, successors, reward, *masks
        scratch = np.empty((2, len(index)), np.int64)
        stored = self.steps, self._obs.location, self._location
        count = _compiled.sequences(*stored, index, *outputs, scratch)
        both = self._obs.read(records[: slot.size + count])
        state = None
        if self.state is not None and weight is not None:
            state = nest.take(self._states.data, self.steps["state"][slot[0]])
        chunk = Chunk(
            nest.apply(lambda leaf: leaf[: slot.size].reshape(shape + leaf.shape[1:]), both),
            nest.take(self._action, slot),
            reward,
            masks[0],
            masks[1],
            masks[2],
            masks[3],
            extras=nest.take(self._extras, slot) if self._extras else {},
            state=state,
            _successors=Sparse(own, nest.apply(lambda leaf: leaf[slot.size :], both)),
            _next_states=None,
            _origin=Origin.alone(len(index)),
            index=None if weight is None else index,
            weight=weight,
        )
        return chunk._converted(owned) if self._has_objects else chunk

    def visit(self, archive: Visitor) -> None:
        """Save or restore everything but the open episode of `add_step`."""
        self.bounds[:] = archive.value("bounds", self.bounds.tolist())
        written = min(int(self.bounds[1]), self.capacity)
        archive.rows("steps", self.steps.view(np.uint8).reshape(self.capacity, -1), written)
        archive.rows("action", self._action, written)
        archive.rows("extras", self._extras, written)
        self._obs.visit(archive)
        self._states.visit("state", archive)
        tails = archive.value("tails", {hex(k): v.tolist() for k, v in self._tails.items()})
        self._tails = {int(k, 16): np.array(v, np.int64) for k, v in tails.items()}
