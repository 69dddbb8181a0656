"""The envtools replay buffer, behind SB3's interface.

SB3 saves a model's `replay_buffer_class` by its module's name, so this module is public.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from numpy.typing import ArrayLike, DTypeLike
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from envtools._data import arrays, checks, nest
from envtools._data.arrays import as_numpy
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.saving import check_version
from envtools._envs.dialect import Infos, flags, for_each_lane
from envtools._table.schema import EnvSteps
from envtools._table.table import StepTable
from envtools.buffers import ReplayBuffer
from envtools.sb3._read_only import read_only

__all__ = ["NStepReplayBuffer", "PrioritizedDictSamples", "PrioritizedSamples"]

_PICKLE_VERSION = 2
_NUMBER = np.zeros((), np.float32)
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


class _Field(property):
    """One of SB3's attributes, worked out when it is read. A write reaches the buffer or raises."""

    def __set__(self, buffer: object, value: object) -> None:
        present = self.__get__(buffer)
        if not np.isscalar(present):
            for array in nest.leaves(present):
                array[...] = value
        elif value != present:
            raise AttributeError(
                f"pos and full follow from the steps held, so neither can be set to {value}; "
                "call add() or reset()"
            )


class NStepReplayBuffer(buffers.NStepReplayBuffer):
    """A `replay_buffer_class` for any off-policy SB3 algorithm, set by `replay_buffer_kwargs`.

    Where an observation is not its env's last `next_obs`, the env was reset, and windows end there.

    SB3's `observations`, `next_observations`, `actions`, `rewards`, `dones` and `timeouts` are
    built when they are read. `actions` and `rewards` can be edited in place, unless the buffer is
    empty or its steps are not in SB3's order, as may happen after `prefill` or a load. The others
    are read-only copies, and `pos` and `full` cannot be set.

    These also differ from SB3's buffers:

    - Actions from a Box of integers are kept as float32, since SB3 has scaled them to [-1, 1].
    - A sample always has `discounts`. With `gamma=0` its `dones` are all 1, which gives the same
      targets.
    - `add` counts any `done` but 0 as an ending, and ignores a time limit without `done`.
    - An override of `_normalize_reward` may be skipped.

    A stock model drops the step on which a callback stops it. The buffer cannot see that, so resume
    such a model with `reset_num_timesteps=True`.

    Args:
        buffer_size: How many steps to keep, over all envs. SB3 passes this and the next four.
        observation_space: The model's.
        action_space: The model's.
        device: Where samples go.
        n_envs: How many envs each `add` has a step of.
        gamma: The model's gamma. SB3 does not pass it on, so it has no default.
        n_steps: The most rewards to sum. Like `gamma`, it has no default.
        frame_stack: The frames along an image's first axis, each of which is then stored once.
            For stacks of colour frames along that axis, use `compress` alone.
        compress: Store images losslessly compressed.
        seed: Gives the buffer a generator of its own. Without one it draws the rows that SB3's
            buffers would, from NumPy's global generator.
        handle_timeout_termination: False treats a time limit as a termination, as in SB3.
        optimize_memory_usage: Pass over the oldest row when drawing, as SB3 then does. Observations
            are always stored once, and final ones are never lost.

    Attributes:
        replay: The `envtools.ReplayBuffer` that holds the steps, in SB3's shapes and scaling.
    """

    optimize_memory_usage: Any  # a bool, or None if the buffer's file did not say
    _followed: tuple[int, float] | None = None  # the `n_steps` and `gamma` that a model last set

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        gamma: float | None = None,
        n_steps: int | None = None,
        frame_stack: int | None = None,
        compress: bool = False,
        seed: int | None = None,
        _alpha: float | None = None,
    ) -> None:
        if gamma is None or n_steps is None:
            raise TypeError(
                "NStepReplayBuffer needs the model's n_steps and gamma, which SB3 does not pass: "
                "repeat both in replay_buffer_kwargs={'n_steps': ..., 'gamma': ...}"
            )
        self.n_steps = checks.integer("n_steps", n_steps)
        self.gamma = checks.real("gamma", gamma)
        rows = max(checks.integer("buffer_size", buffer_size) // n_envs, 1)
        self._start_with(
            ReplayBuffer(
                rows * n_envs,
                gamma=gamma,
                n=n_steps,
                alpha=_alpha,
                frame_stack=frame_stack,
                compress=compress,
                seed=_seed_from_numpy() if seed is None else seed,
            )
        )
        self.n_envs = n_envs  # `pos` needs these two, and SB3 sets it before them
        self.buffer_size = rows
        # SB3's own ReplayBuffer.__init__ would allocate its arrays.
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = bool(optimize_memory_usage)
        self.handle_timeout_termination = handle_timeout_termination
        self._draws_as_stock = seed is None and _alpha is None
        self._beta = 0.4

    def _start_with(self, replay: ReplayBuffer) -> None:
        self.replay = replay
        replay._checks_memory = False  # as on stock, a short run may have a size that never fits
        self._first_row = 0  # where the first step lies, after `_copy_steps` not always 0
        # For each row of the table, whether `add` was told that the episode goes on. The table
        # marks the step before a reset as truncated all the same, and SB3 does not.
        self._goes_on = np.zeros(replay.capacity, bool)
        # A model clears these two, to find out whether its `train` uses the priorities.
        self._sampled = False
        self._updated = False
        self._cut()

    def _cut(self) -> None:
        """End every env's open window, for when steps were missed and the buffer cannot tell."""
        self._last: tuple[Nest, np.ndarray] | None = None  # the last next_obs, and which ended

    def add(
        self,
        obs: Nest,
        next_obs: Nest,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Infos,
    ) -> None:
        """Store one step of every env.

        Args:
            obs: `[n_envs, ...]`.
            next_obs: `[n_envs, ...]`, with the final observation where an episode ended.
            action: `[n_envs, ...]`.
            reward: `[n_envs]`.
            done: `[n_envs]` flags.
            infos: A dict for each env, in which `"TimeLimit.truncated"` marks a time limit.
        """
        count = np.size(done)
        infos = for_each_lane(infos, count)
        obs = self._as_stored(obs, count)
        next_obs = self._as_stored(next_obs, count)
        action = self._stored_actions(action, (count,))
        reward = np.asarray(reward, np.float32).reshape(count)
        terminated, truncated = flags(np.asarray(done).ravel(), infos)
        if not self.handle_timeout_termination:
            terminated |= truncated
        reset = self._starts(obs, count)
        self.replay._add_steps(
            EnvSteps(obs, action, reward, next_obs, terminated, truncated, reset)
        )
        ended = terminated | truncated
        self._note_newest(~ended)
        self._last = nest.apply(np.ndarray.copy, next_obs), ended

    def _note_newest(self, goes_on: np.ndarray) -> None:
        """Record for the steps that were just added whether their episodes go on."""
        first = (self._bounds()[1] - len(goes_on)) % len(self._goes_on)
        self._goes_on.put(first + np.arange(len(goes_on), dtype=np.int64), goes_on, mode="wrap")

    def _copy_steps(self, stock: buffers.ReplayBuffer) -> None:
        """Add all that one of SB3's own buffers holds, oldest first."""
        size = stock.buffer_size
        saving = stock.optimize_memory_usage
        # When saving memory, the newest next_obs has overwritten the oldest row's observation.
        first = stock.pos - size + saving if stock.full else 0
        if (size, stock.n_envs) == (self.buffer_size, self.n_envs):  # every row keeps its place
            self._first_row = first + size if stock.full else 0
        following = stock.observations if saving else stock.next_observations
        for row in (np.arange(first, stock.pos, dtype=np.int64) % size).tolist():
            self.add(
                nest.take(stock.observations, row),
                nest.take(following, (row + saving) % size),
                stock.actions[row].reshape(stock.n_envs, *(self.action_space.shape or (1,))),
                stock.rewards[row],
                stock.dones[row],
                [{"TimeLimit.truncated": timeout} for timeout in stock.timeouts[row]],
            )
        self._cut()

    def _starts(self, obs: Nest, count: int) -> np.ndarray:
        """Mark the envs whose last step ended an episode, or did not lead to `obs`."""
        last = self._last
        self._last = None  # in case this add is interrupted
        if last is None or len(last[1]) != count:
            return np.ones(count, bool)
        expected, ended = last
        return ended | nest.differs(obs, expected)

    def _add_chunk(self, chunk: Chunk) -> None:
        """Store a chunk whose observations and actions are as SB3 would pass them to `add`."""
        chunk = chunk.map_obs(lambda obs: self._as_stored(obs, len(nest.leaves(obs)[0])))
        chunk = chunk.replace(action=self._stored_actions(chunk.action, chunk.shape), extras={})
        if not self.handle_timeout_termination:
            chunk = dataclasses.replace(chunk, terminated=chunk.terminated | chunk.truncated)
        self.replay.add(dataclasses.replace(chunk, state=None))
        ended = (chunk.terminated | chunk.truncated)[chunk.valid]
        self._note_newest(~ended[-self.replay.capacity :])

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None
    ) -> Samples:
        """Draw n-step transitions.

        Args:
            batch_size: How many.
            env: Normalises the observations, and scales and clips the rewards one by one.

        Returns:
            SB3's samples, with `[batch_size, 1]` `rewards`, `dones` and `discounts`. Those of a
            prioritized model also have `weights`, `[batch_size, 1]`, to multiply each row's loss
            by, and `indices`, `[batch_size]`, for `update_priorities`.
        """
        self._sampled = True
        choose = self._draw_steps if self._draws_as_stock else None
        return self._windows(batch_size, env, choose)

    def update_priorities(
        self, indices: ArrayLike | torch.Tensor, priorities: ArrayLike | torch.Tensor
    ) -> None:
        """Set the priorities of sampled steps, in the `train` of a prioritized model.

        Args:
            indices: `[B]`, a sample's `indices`.
            priorities: `[B]` or `[B, 1]` numbers of at least 0, such as `td_error.abs()`.
        """
        if self.replay.alpha is None:
            raise ValueError("update_priorities needs a model made with prioritized=True")
        self.replay.update_priorities(as_numpy(indices).ravel(), as_numpy(priorities).ravel())
        self._updated = True

    def _get_samples(  # type: ignore[override]
        self, batch_inds: np.ndarray, env: VecNormalize | None = None
    ) -> Samples:
        """SB3's way to read given rows, each at a random env."""
        rows = np.arange(self.size())[batch_inds]
        return self._windows(len(rows), env, lambda _: self._draw_envs(rows))

    def _windows(
        self, count: int, env: VecNormalize | None, choose: Callable[[int], np.ndarray] | None
    ) -> Samples:
        """Read normalised windows, from the steps that `choose` gives or from `replay`'s draw."""
        each_reward = env.normalize_reward if env is not None and env.norm_reward else None
        batch = self.replay._sample(
            count, self.n_steps, self.gamma, self._beta, each_reward, choose
        )
        obs, next_obs = batch.obs, batch.next_obs
        if env is not None:
            obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
        dones = (batch.discount == 0).astype(np.float32)[:, None]  # SB3 keeps these two apart
        discounts = (self.gamma**batch.num_steps).astype(np.float32)[:, None]
        columns = (obs, batch.action, next_obs, dones, batch.reward[:, None], discounts)
        fields = [nest.apply(torch.from_numpy, column) for column in columns]
        if str(self.device) != "cpu":
            fields = [nest.apply(lambda tensor: tensor.to(self.device), each) for each in fields]
        is_dict = isinstance(batch.obs, dict)
        if self.replay.alpha is None:
            return DictReplayBufferSamples(*fields) if is_dict else ReplayBufferSamples(*fields)
        samples = PrioritizedDictSamples(*fields) if is_dict else PrioritizedSamples(*fields)
        samples.weights = torch.as_tensor(batch.weight, device=self.device)[:, None]
        samples.indices = np.asarray(batch.index)
        return samples

    def reset(self) -> None:
        """Empty the buffer."""
        self._start_with(ReplayBuffer(**self.replay._settings._asdict(), seed=_seed_from_numpy()))

    def __getstate__(self) -> dict[str, Any]:
        # The format is the attributes, a subclass's too, with `_goes_on` as bits.
        saved = {**vars(self), "version": _PICKLE_VERSION, "_last": None}
        saved.pop("_followed", None)
        saved["_goes_on"] = np.packbits(self._goes_on[: len(self.replay)])
        return saved

    def __setstate__(self, saved: dict[str, Any]) -> None:
        check_version("this replay buffer", saved["version"], _PICKLE_VERSION)
        self._start_with(saved["replay"])
        self._draws_as_stock = False
        # Format 1 also has `_stream` and `_rows`, which mean nothing. As 0.1.0 wrote it, it lacks
        # `_draws_as_stock`, `_first_row` and `_goes_on`.
        for key in saved.keys() - {"version", "_goes_on", "_stream", "_rows"}:
            setattr(self, key, saved[key])
        if "_goes_on" in saved:
            held = len(self.replay)
            self._goes_on[:held] = np.unpackbits(saved["_goes_on"], count=held)
        else:
            self.optimize_memory_usage = None  # 0.1.0 saved False, whatever it was given

    def _as_stored(self, obs: Any, count: int) -> Nest:
        """Give `count` observations the shapes and dtypes that they have in SB3's buffers."""
        space = self.observation_space
        shape: Any = self.obs_shape
        if not isinstance(space, spaces.Dict):
            return _shaped("obs", obs, (count,), shape, space.dtype)
        has_keys = isinstance(obs, dict) and obs.keys() == space.keys()
        checks.holds("obs", obs, has_keys, "a dict with the keys of the observation space")
        return {
            key: _shaped(f"obs[{key!r}]", obs[key], (count,), shape[key], part.dtype)
            for key, part in space.items()
        }

    def _stored_actions(self, action: object, lead: tuple[int, ...]) -> np.ndarray:
        """Do the same for a batch of actions, whose leading axes are `lead`."""
        dtype: Any = self._maybe_cast_dtype(self.action_space.dtype)
        if isinstance(self.action_space, spaces.Box) and self.action_space.dtype.kind != "f":
            dtype = np.float32  # SB3 scales the actions to [-1, 1], and its buffers then round them
        stored = _shaped("action", action, lead, self.action_space.shape or (1,), dtype)
        return stored.reshape(*lead, self.action_dim)

    # SB3 lays its buffer out as a ring of rows, with a cell for each env. Our steps arrive env by
    # env and row by row, so a step's cell follows from its index in the table:
    #
    #            env 0   env 1
    #     row 0    6       7       <- the newest row, which has replaced steps 0 and 1
    #     row 1    2       3       <- pos
    #     row 2    4       5
    #
    # Prefilled steps need not fill whole rows. It is the first row that is left short, so that each
    # later `add` fills one row, with every env in its own column.

    def _bounds(self) -> tuple[int, int, int]:
        """Return the index of the oldest step, that of the next one, and the rows ever written."""
        table = self.replay._table
        oldest, end = (0, 0) if table is None else table.bounds.tolist()
        return oldest, end, self._first_row + math.ceil(end / self.n_envs)

    def _step_at(self, cells: np.ndarray) -> np.ndarray:
        """Return the index of the step in each flat cell. An empty cell's is below the oldest."""
        _, end, rows_written = self._bounds()
        steps_ago = (rows_written * self.n_envs - 1 - cells) % (self.buffer_size * self.n_envs)
        return end - 1 - steps_ago

    def _draw_steps(self, count: int) -> np.ndarray:
        """Draw steps' indices, using NumPy's global generator exactly as SB3's `sample` does."""
        size = self.buffer_size
        if self.optimize_memory_usage and self.full and size > 1:
            # SB3 has overwritten the oldest row's observations, so it passes over that row.
            return self._draw_envs((np.random.randint(1, size, count) + self.pos) % size)
        return self._draw_envs(np.random.randint(0, self.size(), count))

    def _draw_envs(self, rows: np.ndarray) -> np.ndarray:
        """Choose an env in each of `rows` as SB3 does, and return those steps' indices."""
        cells = rows
        if self.n_envs > 1:  # a draw from one choice takes nothing from the generator
            cells = rows * self.n_envs + np.random.randint(0, self.n_envs, len(rows))
        index = self._step_at(cells)
        oldest, end, rows_written = self._bounds()
        if end - oldest < min(rows_written, self.buffer_size) * self.n_envs:
            # Drawing again from all steps for an empty cell leaves every step equally likely.
            empty = index < oldest
            index[empty] = np.random.randint(oldest, end, empty.sum(), dtype=np.int64)
        return index

    def size(self) -> int:
        """Count the rows.

        Returns:
            How many steps are held for each env.
        """
        return min(self._bounds()[2], self.buffer_size)

    @_Field
    def pos(self) -> int:
        """The row that the next `add` fills."""
        return self._bounds()[2] % self.buffer_size

    @_Field
    def full(self) -> bool:
        """Whether every row has been filled."""
        return self.size() == self.buffer_size

    @_Field
    def observations(self) -> Nest:
        """`[buffer_size, n_envs, ...]`, or a dict of such. A read-only copy."""
        obs = self._observations("obs")
        table = self.replay._table
        if self.optimize_memory_usage and table is not None and len(self.replay):
            # SB3 keeps the newest `next_obs` in the row that comes next.
            newest = np.arange(table.end - self.n_envs, table.end, dtype=np.int64).clip(
                table.oldest
            )
            nest.put(obs, self.pos, table.obs.take(table.field("next_obs", newest)))
        return read_only(obs)

    @_Field
    def next_observations(self) -> Nest:
        """`[buffer_size, n_envs, ...]`, or a dict of such. A read-only copy."""
        return read_only(self._observations("next_obs"))

    @_Field
    def actions(self) -> Nest:
        """`[buffer_size, n_envs, action_dim]`."""
        blank = self._stored_actions(np.zeros(self.action_space.shape or ()), ())
        return self._column(lambda table: np.asarray(table.action), blank)

    @_Field
    def rewards(self) -> Nest:
        """`[buffer_size, n_envs]`, of single steps."""
        return self._column(lambda table: table.steps["reward"], _NUMBER)

    @_Field
    def dones(self) -> Nest:
        """`[buffer_size, n_envs]`: 1 where an episode ended in either way. A read-only copy."""
        terminated = self._laid_out(lambda table, index: table.field("terminated", index))
        dones = read_only(terminated + self.timeouts)
        if self.optimize_memory_usage is not False:
            dones.marked_row = (self.pos - 1) % self.buffer_size
        return dones

    @_Field
    def timeouts(self) -> Nest:
        """`[buffer_size, n_envs]`: 1 where a time limit ended an episode. A read-only copy."""

        def timed_out(table: StepTable, index: np.ndarray) -> np.ndarray:
            ended = table.field("truncated", index) & ~self._goes_on[index % table.capacity]
            return ended & ~table.field("terminated", index)

        return read_only(self._laid_out(timed_out))

    def _observations(self, field: str) -> Nest:
        blank = nest.take(self._as_stored(create_empty_array(self.observation_space), 1), 0)
        return self._laid_out(lambda table, index: table.obs.take(table.field(field, index)), blank)

    def _column(self, of: Callable[[StepTable], np.ndarray], like: np.ndarray) -> Nest:
        """Show a column of the table: itself if it lies in SB3's order, or a read-only copy."""
        table = self.replay._table
        _, end, rows_written = self._bounds()
        is_in_order = end == rows_written * self.n_envs
        if table is not None and is_in_order and table.capacity == self.buffer_size * self.n_envs:
            return of(table).reshape(self.buffer_size, self.n_envs, *like.shape)
        return read_only(self._laid_out(lambda t, index: of(t)[index % t.capacity], like))

    def _laid_out(self, read: Callable[[StepTable, np.ndarray], Nest], like: Nest = _NUMBER) -> Any:
        """Put what `read` gives for each step into its cell. `like` is an example of one cell."""
        lead = (self.buffer_size, self.n_envs)
        grid = nest.apply(lambda cell: np.zeros(lead + cell.shape, cell.dtype), like)
        with self.replay._lock:
            if (table := self.replay._table) is not None:
                index = self._step_at(np.arange(self.size() * self.n_envs))
                cells = np.flatnonzero(index >= table.oldest)
                nest.put(nest.apply(arrays.cells, grid), cells, read(table, index[cells]))
        return grid


def _seed_from_numpy() -> int:
    """Peek at NumPy's global generator, which SB3 seeds. A draw would change the whole run."""
    state = np.random.get_state()
    seed = int(np.random.randint(2**31))
    np.random.set_state(state)
    return seed


def _shaped(
    name: str, value: object, lead: tuple[int, ...], item: tuple[int, ...], dtype: DTypeLike | None
) -> np.ndarray:
    """Check a batch, and give a Discrete the axis of 1 that it has in SB3's buffers."""
    array = np.asarray(value)
    try:
        array = checks.cast(name, array, np.dtype(dtype))
    except ValueError as error:
        raise ValueError(f"{error}; declare a space whose dtype holds it, or round it") from None
    if array.shape == lead + item:
        return array
    if array.shape == lead and item == (1,):
        return array[..., None]
    if lead == (1,) and array.shape in (item, ()) and array.size == np.prod(item):
        return array.reshape(lead + item)  # SB3 takes a single env's step without its batch axis
    raise ValueError(f"{name} must have shape {lead + item} for this model, got {array.shape}")
