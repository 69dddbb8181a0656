"""A step table as SB3 lays out its replay buffer: a ring of rows, with a cell for each env.

Steps arrive env by env and row by row, so a step's cell follows from its index.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import DTypeLike
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from envtools._data import arrays, nest
from envtools._data.nest import Nest
from envtools._data.transitions import Transitions
from envtools._table.table import StepTable
from envtools.buffers import ReplayBuffer


class Grid(NamedTuple):
    """Where the steps with the indices from `oldest` up to `end` lie."""

    rows: int
    envs: int
    oldest: int
    end: int
    rows_written: int  # counted on through every wrap-around

    def step_at(self, cells: np.ndarray) -> np.ndarray:
        """The index of the step in each flat cell. For an empty cell it is below `oldest`."""
        newest_cell = self.rows_written * self.envs - 1
        steps_ago = (newest_cell - cells) % (self.rows * self.envs)
        return self.end - 1 - steps_ago


class _Field:
    """One of SB3's arrays, built when it is read. Assigning to it writes into that array."""

    def __init__(self, build: Callable[[Any], Nest]) -> None:
        self.build = build
        self.__doc__ = build.__doc__

    def __get__(self, buffer: object, kind: type | None = None) -> Any:
        return self if buffer is None else self.build(buffer)

    def __set__(self, buffer: object, value: object) -> None:
        self.__get__(buffer)[...] = value


class GridBuffer(buffers.NStepReplayBuffer):
    """SB3's attributes and SB3's random draws, for the steps in `replay`."""

    replay: ReplayBuffer
    optimize_memory_usage: Any  # a bool, or None if the buffer's file did not say
    _first_row: int  # where the first step lies; not 0 if it came from a full buffer of SB3's
    # For each row of the table, whether `add` was told that the episode goes on. The table marks
    # the step before a reset as truncated all the same, and SB3 does not.
    _goes_on: np.ndarray

    def _grid(self) -> Grid:
        oldest = end = 0
        if (table := self.replay._table) is not None:
            oldest, end = table.bounds.tolist()
        # Prefilled steps need not fill whole rows. It is the first row that is left short, so
        # that each later `add` fills one row, with every env in its own column.
        rows_written = self._first_row + -(-end // self.n_envs)
        return Grid(self.buffer_size, self.n_envs, oldest, end, rows_written)

    def _draw_rows(self, count: int) -> np.ndarray:
        """Use NumPy's global generator exactly as SB3's `sample` does."""
        if self.optimize_memory_usage and self.full and self.buffer_size > 1:
            # SB3 has overwritten the oldest row's observations, so it passes over that row.
            return (np.random.randint(1, self.buffer_size, count) + self.pos) % self.buffer_size
        return np.random.randint(0, self.size(), count)

    def _draw_steps(self, rows: np.ndarray) -> np.ndarray:
        """Choose an env in each of `rows` as SB3 does, and return those steps' indices."""
        grid = self._grid()
        cells = rows
        if grid.envs > 1:  # a draw from one choice takes nothing from the generator
            cells = rows * grid.envs + np.random.randint(0, grid.envs, len(rows))
        index = grid.step_at(cells)
        if grid.end - grid.oldest < min(grid.rows_written, grid.rows) * grid.envs:
            # Drawing again from all steps for an empty cell leaves every step equally likely.
            empty = index < grid.oldest
            index[empty] = np.random.randint(grid.oldest, grid.end, empty.sum())
        return index

    def size(self) -> int:
        """Count the rows.

        Returns:
            How many steps are held for each env.
        """
        return min(self._grid().rows_written, self.buffer_size)

    @property
    def pos(self) -> int:
        """The row that the next `add` fills."""
        return self._grid().rows_written % self.buffer_size

    @pos.setter
    def pos(self, value: int) -> None:
        _require_unchanged("pos", self.pos, value)

    @property
    def full(self) -> bool:
        """Whether every row has been filled."""
        return self.size() == self.buffer_size

    @full.setter
    def full(self, value: bool) -> None:
        _require_unchanged("full", self.full, value)

    @_Field
    def observations(self) -> Nest:
        """`[buffer_size, n_envs, ...]`, or a dict of such. A read-only copy."""
        obs = self._observations("obs")
        if self.optimize_memory_usage and len(self.replay):
            # SB3 keeps the newest `next_obs` in the row that comes next.
            table = self.replay._filled().ring.table
            newest = np.arange(table.end - self.n_envs, table.end).clip(table.oldest)
            nest.put(obs, self.pos, table.obs.take(table.field("next_obs", newest)))
        return _read_only(obs)

    @_Field
    def next_observations(self) -> Nest:
        """`[buffer_size, n_envs, ...]`, or a dict of such. A read-only copy."""
        return _read_only(self._observations("next_obs"))

    @_Field
    def actions(self) -> Nest:
        """`[buffer_size, n_envs, action_dim]`."""
        dtype = self._maybe_cast_dtype(self.action_space.dtype)
        return self._column(lambda table: np.asarray(table.action), (self.action_dim,), dtype)

    @_Field
    def rewards(self) -> Nest:
        """`[buffer_size, n_envs]`, of single steps."""
        return self._column(lambda table: table.steps["reward"], (), np.float32)

    @_Field
    def dones(self) -> Nest:
        """`[buffer_size, n_envs]`: 1 where an episode ended in either way. A read-only copy."""
        dones = self._zeros((), np.float32)
        self._fill(dones, lambda table, index: table.field("terminated", index))
        dones += self.timeouts
        if self.optimize_memory_usage or self.optimize_memory_usage is None:
            dones = dones.view(_Dones)
            dones.buffer = self  # type: ignore[attr-defined]
        return _read_only(dones)

    @_Field
    def timeouts(self) -> Nest:
        """`[buffer_size, n_envs]`: 1 where a time limit ended an episode. A read-only copy."""

        def timed_out(table: StepTable, index: np.ndarray) -> np.ndarray:
            ended = table.field("truncated", index) & ~self._goes_on[index % table.capacity]
            return ended & ~table.field("terminated", index)

        timeouts = self._zeros((), np.float32)
        self._fill(timeouts, timed_out)
        return _read_only(timeouts)

    def _truncate_newest_row(self) -> None:
        table = self.replay._filled().ring.table
        rows = np.arange(table.end - self.n_envs, table.end).clip(table.oldest) % table.capacity
        table.steps["truncated"][rows] = True
        self._goes_on[rows] = False

    def _observations(self, field: str) -> Nest:
        space: Any = self.observation_space
        obs: Nest
        if isinstance(self.obs_shape, dict):
            obs = {key: self._zeros(item, space[key].dtype) for key, item in self.obs_shape.items()}
        else:
            obs = self._zeros(self.obs_shape, space.dtype)
        self._fill(obs, lambda table, index: table.obs.take(table.field(field, index)))
        return obs

    def _column(
        self, of: Callable[[StepTable], np.ndarray], item: tuple[int, ...], dtype: DTypeLike | None
    ) -> Nest:
        """Show a column of the table: itself if it lies in SB3's order, or a read-only copy."""
        table = self.replay._table
        if (
            table is not None
            and table.capacity == self.buffer_size * self.n_envs
            and table.end == self._grid().rows_written * self.n_envs
        ):
            return of(table).reshape(self.buffer_size, self.n_envs, *item)
        copy = self._zeros(item, dtype)
        self._fill(copy, lambda table, index: of(table)[index % table.capacity])
        return _read_only(copy)

    def _zeros(self, item: tuple[int, ...], dtype: DTypeLike | None) -> np.ndarray:
        return np.zeros((self.buffer_size, self.n_envs, *item), dtype)

    def _fill(self, target: Nest, read: Callable[[StepTable, np.ndarray], Nest]) -> None:
        """Copy what `read` gives for each step into the step's cell of `target`."""
        with self.replay._lock:
            table = self.replay._table
            if table is None:
                return
            index = self._grid().step_at(np.arange(self.size() * self.n_envs))
            cells = np.flatnonzero(index >= table.oldest)
            nest.put(nest.apply(arrays.cells, target), cells, read(table, index[cells]))


class _Dones(np.ndarray):
    """Read-only but for the one write that a stock model makes, under `optimize_memory_usage`.

    Before it resets its envs, it sets the newest row to True. That truncates their episodes.
    """

    buffer: GridBuffer | None = None

    def __setitem__(self, key: Any, value: Any) -> None:
        buffer = self.buffer
        sets_a_row = value is True and isinstance(key, int)
        if buffer and sets_a_row and key == (buffer.pos - 1) % buffer.buffer_size:
            buffer._truncate_newest_row()
        else:
            super().__setitem__(key, value)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]  # so that a sum or a mean is a plain number


class _ReadOnlyDict(dict[str, Nest]):
    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError("the replay buffer's observations are a read-only copy")

    __setitem__ = __delitem__ = __ior__ = update = pop = clear = _refuse

    def __reduce__(self) -> tuple[object, ...]:  # copies are the caller's own
        return dict, (dict(self),)


def _read_only(copy: Any) -> Nest:
    """Make a write to a copy raise, since it would not reach the buffer."""
    if isinstance(copy, dict):
        return _ReadOnlyDict({key: _read_only(array) for key, array in copy.items()})
    copy.flags.writeable = False
    return copy


def _require_unchanged(name: str, present: object, value: object) -> None:
    if value != present:
        raise AttributeError(
            f"{name} follows from the steps held, so it cannot be set to {value}; "
            "call add() or reset()"
        )


# Sampled transitions, in the form that SB3's algorithms take.


Samples = ReplayBufferSamples | DictReplayBufferSamples


class _Prioritized:
    """Attributes beside a named tuple's fields, so that it still unpacks as SB3's does."""

    weights: torch.Tensor  # [B, 1]: what to multiply each row's loss by
    indices: np.ndarray  # [B]: for `update_priorities`

    def _replace(self, **fields: object) -> Any:
        changed = super()._replace(**fields)  # type: ignore[misc]
        vars(changed).update(vars(self))
        return changed


class PrioritizedSamples(_Prioritized, ReplayBufferSamples):
    """SB3's samples, with `weights` and `indices`."""


class PrioritizedDictSamples(_Prioritized, DictReplayBufferSamples):
    """SB3's samples of Dict observations, with `weights` and `indices`."""


def as_samples(
    batch: Transitions, gamma: float, device: torch.device, *, prioritized: bool
) -> Samples:
    """Turn a batch into tensors. SB3 keeps `dones` apart from `discounts`."""
    arrays = (
        batch.obs,
        batch.action,
        batch.next_obs,
        (batch.discount == 0).astype(np.float32)[:, None],
        batch.reward[:, None],
        (gamma**batch.num_steps).astype(np.float32)[:, None],
    )
    fields = nest.apply(lambda array: torch.from_numpy(array).to(device), arrays)
    is_dict = isinstance(batch.obs, dict)
    if not prioritized:
        return DictReplayBufferSamples(*fields) if is_dict else ReplayBufferSamples(*fields)
    samples = PrioritizedDictSamples(*fields) if is_dict else PrioritizedSamples(*fields)
    samples.weights = torch.as_tensor(batch.weight, device=device)[:, None]
    samples.indices = np.asarray(batch.index)
    return samples
