"""`Chunk`: steps laid out as time x lanes.

A chunk stores each observation once. `next_obs` is the next row's `obs`, except in a few cells
whose successor is kept apart: where an episode ended, and in the last row. In one lane:

    obs                  a0   a1   b0   b1
    _successors.slot     -1    0   -1    1        _successors.values   aF   b2
    next_obs             a1   aF   b1   b2

So whatever changes `obs` must change those too, and a slice must keep its new last row's. An edit
in place cannot, so a checksum of `obs` is tested wherever `next_obs` is needed. A *cell*
is one row of one lane, and has the number `t * N + n`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from envtools._data import arrays, boundary, checks, nest
from envtools._data.arrays import Array, as_numpy
from envtools._data.boundary import Origin, Sparse
from envtools._data.nest import Nest
from envtools._data.saving import StablePickle, check_version
from envtools._data.spec import (
    beside,
    check_leading_axes,
    like_obs,
    owned,
    owned_extras,
    owned_nest,
)

if TYPE_CHECKING:
    import torch


MASKS = ("terminated", "truncated", "reset", "valid")
ROW_FIELDS = ("obs", "action", "reward", *MASKS, "extras")
_PICKLE_VERSION = 1

SomeChunk = TypeVar("SomeChunk", bound="Chunk[Any]")
Values = TypeVar("Values", Any, np.ndarray, "torch.Tensor")  # Any is for lists and JAX's arrays


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Chunk(StablePickle, Generic[Array]):
    """`T` rows of `N` lanes. Row `t` of a lane is one transition, and episodes lie end to end.

    Chunks come from a recorder, a buffer, `from_episode` or `from_arrays`; the constructor
    itself is private. To a type checker, a plain `Chunk` holds NumPy arrays, and `to_torch` gives
    a `Chunk[torch.Tensor]`. The types of `obs` and `action` depend on the env's spaces.

    You can rely on these things in the chunks of any recorder:

    - Every real step is in exactly one valid row. A lane's valid rows are the same in every
      autoreset mode, and at every chunk length.
    - An invalid row has a reward of 0 and no flags. Its other fields hold zeros or real data.
    - A chunk comes out during the step that fills it. One with no valid row never comes out.
    - A chunk is never written again, and shares no memory with the env or the policy.
    - A `reset()` in mid-episode sets `truncated` on the abandoned episode's last row. If that row
      has already left, the next row's `reset` alone marks the boundary. Everything in envtools
      ends its windows before a `reset` row.

    **Streams.** A chunk knows its stream and its place there. Buffers join only chunks that follow
    each other, and treat a gap as a truncation, so the chunks of several recorders may arrive
    interleaved. After a fork, each process's recorder is a stream of its own.

    **Editing.** Use `map_obs` and `replace`, which check what you give them. Final observations are
    stored apart from `obs`, so an edit in place, such as `chunk.obs[:] /= 255`, cannot reach them.
    After such an edit, whatever needs `next_obs` raises, for arrays and tensors alike. The test
    reads a sample of the numbers, so it can miss an edit of a few rows. `dataclasses.replace`
    refuses another `obs` for the same reason. It checks no other field, so a wrong shape is refused
    only when the chunk reaches a buffer.

    **Pickles.** A chunk pickles as a dict of its fields with a format version, which is 1. Later
    releases keep reading it.

    Attributes:
        obs: `[T, N, ...]`, what the policy saw, in the space's dtypes. Dict and Tuple spaces give
            dicts and tuples of arrays. Text, Sequence, Graph, OneOf and custom spaces give arrays
            of objects.
        action: `[T, N, ...]`, what it did.
        reward: `[T, N]` float32, what that paid. No bootstrap is ever added to it.
        terminated: `[T, N]` bool, the episode ended here for good. It wins over `truncated`.
        truncated: `[T, N]` bool, the episode was cut here, so its value carries on.
        reset: `[T, N]` bool, `obs[t]` is the first of its episode.
        valid: `[T, N]` bool, False on padding and on next-step autoreset filler.
        extras: A dict of `[T, N, ...]`: the policy's other outputs, and chosen info keys.
        state: The policy's recurrent state on entering row 0, `[N, ...]`, or None.
        index: `[N]` int64, for `update_priorities`. None unless drawn or read from a store.
        weight: `[N]` float32, the importance weights of such a sample.
    """

    obs: Any
    action: Any
    reward: Array
    terminated: Array
    truncated: Array
    reset: Array
    valid: Array
    extras: dict[str, Any]
    state: Any
    _successors: Sparse  # next_obs of each valid cell where that is not the next row's obs
    _next_states: Sparse | None  # the state that followed each cell that needs a bootstrap
    _origin: Origin
    _checksum: int  # of `obs`, as it was when it went with `_successors`
    # `| Any` admits None, without making each user of a sample rule that out.
    index: Array | Any = None
    weight: Array | Any = None
    _paired_obs: object = None  # the `obs` that `_successors` belongs to
    _pieces: bool = False  # its lanes were cut out of episodes, and are in no stream's order
    _unfinished: bool = False  # it is an episode that was still running, and so ends as truncated
    _unread = cast(Any, None)  # no field: it is what `assembly.unread_chunk` was given, until read

    def __post_init__(self) -> None:
        # `dataclasses.replace` comes through here, and would change only a part of `next_obs`.
        if self._paired_obs is not None and self._paired_obs is not self.obs:
            raise ValueError(
                "obs cannot be replaced by itself, as next_obs would keep the old final "
                "observations; use chunk.map_obs(fn), which changes both"
            )
        object.__setattr__(self, "_paired_obs", self.obs)

    @classmethod
    def from_arrays(
        cls,
        *,
        obs: object,
        action: object,
        reward: ArrayLike,
        next_obs: object = None,
        terminated: ArrayLike,
        truncated: ArrayLike,
        reset: ArrayLike | None = None,
        valid: ArrayLike | None = None,
        extras: Mapping[str, object] | None = None,
    ) -> Chunk[np.ndarray]:
        """Copy arrays into a chunk. If `reward` is `[T]`, they all lack the lane axis.

        Tuples in the data are read as structure, so pass values of varying size as object arrays.

        Args:
            obs: `[T, N, ...]`, an array, or dicts and tuples of arrays.
            action: `[T, N, ...]`, likewise.
            reward: `[T, N]`. It is cleared on invalid rows, as are the flags.
            next_obs: Like `obs`, with the final observation where an episode ended. A terminal
                one that is not finite is stored as zeros. By default it is the next row's `obs`,
                where that row is valid and carries on the episode. So a row has no successor at
                either flag, before an invalid or `reset` row, and at the end. If such a row
                terminated, its `next_obs` repeats its `obs`. If not, it becomes invalid and its
                reward is lost. The row before it then bootstraps from its `obs`, and takes over its
                `truncated`. So pass `next_obs` if you have the final observations.
            terminated: `[T, N]` flags.
            truncated: `[T, N]` flags.
            reset: `[T, N]` flags. By default an episode begins at row 0, after either flag,
                after an invalid row, and after a gap: a row whose `next_obs` is not the next
                row's `obs`, as where a dataset has dropped its time limits. That row is marked as
                truncated. If the two differ for another reason, such as noise, pass `reset`, and
                only your flags count.
            valid: `[T, N]` flags. By default every row is valid.
            extras: A dict of `[T, N, ...]`.

        Returns:
            A `[T, N]` chunk that is a stream of its own: buffers join its slices to each other,
            and to nothing else.

        Examples:
            >>> chunk = Chunk.from_arrays(
            ...     obs=[0, 1, 2, 10, 11],
            ...     action=[0, 0, 0, 0, 0],
            ...     reward=[1, 1, 1, 1, 1],
            ...     terminated=[0, 0, 0, 0, 1],
            ...     truncated=[0, 0, 1, 0, 0],
            ... )
            >>> rows = chunk.flatten()
            >>> rows["obs"].tolist(), rows["next_obs"].tolist()
            ([0, 1, 10, 11], [1, 2, 11, 11])
        """
        reward = checks.numeric("reward", reward)
        lead = reward.shape
        if reward.ndim not in (1, 2) or reward.size == 0:
            raise ValueError(f"reward must have shape [T, N] or [T], not empty, got {lead}")
        if valid is None:
            valid = np.ones(lead, bool)
        valid = checks.flags("valid", valid, lead).copy()
        terminated = checks.flags("terminated", terminated, lead) & valid
        truncated = checks.flags("truncated", truncated, lead) & valid
        begins = checks.flags("reset", np.zeros(lead, bool) if reset is None else reset, lead)
        obs = owned_nest("obs", obs, lead)
        if next_obs is None:
            linked = boundary.links(valid, terminated, truncated, begins)
            next_obs = nest.apply(np.array, obs)
            nest.put(next_obs, linked, nest.view(obs, np.roll(linked, 1, axis=0)))
            valid = linked | terminated
            before_time_limit = linked & np.roll(truncated & ~terminated, -1, axis=0)
            truncated = (truncated & terminated) | before_time_limit
        rows: dict[str, Any] = {
            "obs": obs,
            "action": owned_nest("action", action, lead),
            "reward": np.where(valid, reward, 0).astype(np.float32),
            "next_obs": owned_nest("next_obs", next_obs, lead),
            "terminated": terminated,
            "truncated": truncated,
            "reset": begins & valid,
            "valid": valid,
            "extras": owned_extras(extras, lead),
        }
        rows["next_obs"] = like_obs(rows["obs"], rows["next_obs"], len(lead))
        if len(lead) == 1:
            rows = nest.apply(lambda leaf: leaf[:, None], rows)
        rows = nest.apply(np.ascontiguousarray, rows)

        # Keep only the successors that the next row does not show.
        successors = nest.finite_finals(rows.pop("next_obs"), rows["terminated"])
        apart = rows["valid"].copy()
        following = nest.view(rows["obs"], slice(1, None))
        apart[:-1] &= nest.differs(nest.view(successors, slice(-1)), following, 2)
        if reset is None:
            masks = rows["valid"], rows["terminated"], rows["truncated"]
            linked = boundary.links(*masks, np.zeros_like(apart))
            gaps = linked & apart
            at = np.flatnonzero(gaps)
            gaps.flat[at] = nest.jumps(*nest.take_cells((successors, following), at))
            rows["truncated"] |= gaps
            rows["reset"] = boundary.starts(rows["valid"], linked & ~gaps)
        return Chunk(
            **rows,
            state=None,
            _successors=Sparse.at(apart, nest.take_cells(successors, np.flatnonzero(apart))),
            _next_states=None,
            _origin=Origin.alone(apart.shape[1]),
            _checksum=nest.checksum(rows["obs"]),
        )

    @classmethod
    def from_episode(
        cls,
        obs: object,
        action: object,
        reward: ArrayLike,
        *,
        terminated: bool | np.bool_,
        extras: Mapping[str, object] | None = None,
    ) -> Chunk[np.ndarray]:
        """Copy one episode into a chunk.

        Args:
            obs: `[L + 1, ...]`, from the first observation to the final one.
            action: `[L, ...]`.
            reward: `[L]`.
            terminated: False means that the episode was truncated.
            extras: A dict of `[L, ...]`.

        Returns:
            An `[L, 1]` chunk that is a stream of its own, as from `from_arrays`.

        Examples:
            >>> Chunk.from_episode([0, 1, 2], [0, 0], [1.0, 4.0], terminated=True).next_obs[:, 0]
            array([1, 2])
        """
        reward = checks.numeric("reward", reward)
        if reward.ndim != 1 or reward.size == 0:
            raise ValueError(f"reward must have shape [L] with L >= 1, got {reward.shape}")
        ended = checks.flags("terminated", terminated, ())
        obs = owned_nest("obs (one more than there are rewards)", obs, (len(reward) + 1,))
        last = np.arange(len(reward)) == len(reward) - 1
        return cls.from_arrays(
            obs=nest.view(obs, slice(-1)),
            action=action,
            reward=reward,
            next_obs=nest.view(obs, slice(1, None)),
            terminated=last & ended,
            truncated=last & ~ended,
            extras=extras,
        )

    @property
    def shape(self) -> tuple[int, int]:
        """`(T, N)`: rows and lanes."""
        if self._unread is not None:
            return self._unread.length, 1
        return self._successors.slot.shape

    @property
    def next_obs(self) -> Any:
        """`[T, N, ...]`, the true successor of `obs`: the final observation where an episode ended.

        Observations are stored once, so this is built on each access, from `obs` and the few rows
        that differ. Keep the result if you need it twice.
        """
        rows, lanes = self.shape
        flat = self._next_obs_at(np.arange(rows * lanes))
        return nest.apply(lambda x: x.reshape(rows, lanes, *x.shape[1:]), flat)

    @property
    def continues(self) -> Array:
        """`[T, N]` bool: the next row is this episode's next step. The last row is all False."""
        masks = {name: as_numpy(getattr(self, name)) for name in MASKS}
        return arrays.like(boundary.links(**masks), self.reward)

    def as_dict(self) -> dict[str, Any]:
        """Give every field in a form that `jax.jit` and `torch.compile` take.

        Returns:
            A dict of fixed-shape arrays, with `next_obs` among them.
        """
        return {**self._rows(), "next_obs": self.next_obs, "state": self.state, **self._sampled()}

    def flatten(self) -> dict[str, Any]:
        """Copy out the valid rows.

        Returns:
            A dict of `[B, ...]`, in the order of `x[chunk.valid]`.
        """
        cells = np.flatnonzero(as_numpy(self.valid))
        return {**nest.take_cells(self._rows(), cells), "next_obs": self._next_obs_at(cells)}

    def replace(
        self: SomeChunk,
        *,
        reward: ArrayLike | None = None,
        extras: Mapping[str, object] | None = None,
        action: object = None,
    ) -> SomeChunk:
        """Swap some fields for copies of other data. For observations, use `map_obs`.

        You may give a buffer several versions of a chunk, such as a relabelled or mirrored copy
        beside the original. The next chunk could carry on any of them, so the buffer treats that
        edge as a gap. To keep windows whole, cut the stream with `batching.episodes` first, and
        make versions of the episodes.

        Args:
            reward: `[T, N]`. It is cleared on invalid rows.
            extras: A dict of `[T, N, ...]`, in place of all the present ones.
            action: `[T, N, ...]`, of any structure and dtype.

        Returns:
            A new chunk, which has this one's place in its stream.
        """
        changes: dict[str, Nest] = {}
        if reward is not None:
            reward = np.where(as_numpy(self.valid), checks.numeric("reward", reward, self.shape), 0)
            changes["reward"] = np.ascontiguousarray(reward, np.float32)
        if extras is not None:
            changes["extras"] = owned_extras(extras, self.shape)
        if action is not None:
            changes["action"] = owned_nest("action", action, self.shape)
        return self._with(**nest.apply(lambda x: arrays.like(x, self.reward), changes))

    def map_obs(self: SomeChunk, fn: Callable[[Any], object]) -> SomeChunk:
        """Transform every observation, the final ones included.

        Args:
            fn: Called once, with a batch `[B, ...]` that it may change in place. It returns a
                batch of `B`, of any structure and dtype, and must treat each item by itself.

        Returns:
            A new chunk with that `obs` and `next_obs`, which has this one's place in its stream.

        Examples:
            >>> chunk = Chunk.from_episode([100, 200, 300], [0, 0], [1, 1], terminated=True)
            >>> chunk.map_obs(lambda obs: obs / 100).next_obs[:, 0]
            array([2., 3.])
        """
        self._check_unedited()
        rows, lanes = self.shape
        size = rows * lanes
        batch = nest.concatenate([nest.apply(arrays.cells, self.obs), self._successors.values])
        count = len(nest.leaves(batch)[0])
        result = fn(nest.apply(lambda x: owned(x) if x.dtype == object else x, batch))
        if arrays.is_tensor(self.reward):  # tensors keep their device and their gradients
            check_leading_axes("fn's result", result, (count,))
            result = nest.apply(lambda leaf: beside(leaf, self.reward), result)
        else:
            result = owned_nest("fn's result", result, (count,))
        obs = nest.apply(lambda x: x[:size].reshape(rows, lanes, *x.shape[1:]), result)
        return self._with(
            obs=obs,
            _checksum=nest.checksum(obs),
            _successors=Sparse(self._successors.slot, nest.view(result, slice(size, None))),
        )

    def next_value(
        self,
        value: Values,
        value_fn: Callable[..., object],
        *,
        next_state: object = None,
        pad_to: int | None = None,
    ) -> Values:
        """Work out `V(next_obs)`, with as few new evaluations as can be.

        Args:
            value: `[T, N, ...]`, `V(obs)`. It is reused wherever the successor is the next row.
            value_fn: Called at most once, for the other rows: truncations and each lane's last
                valid row. It gets a batch of `K` observations and returns `[K, ...]` values. If
                the chunk has `state`, or is a slice of one that has, it also gets the state that
                followed each of those rows. That is the state before any reset. Only a whole
                recorded chunk has all of those states, so call `next_value` first and slice
                afterwards.
            next_state: Any nest of `[T, N, ...]`: the state that followed every row, in place of
                the recorded ones. Slices and sampled sequences of a recurrent policy need it.
            pad_to: Make `K` a multiple of this, by repeating the last row, so that a jitted
                `value_fn` meets few shapes. A lane needs one row for its end, and one for each
                truncation.

        Returns:
            An array shaped like `value`, with 0 where a row is terminated or invalid. A tensor
            `value` gives a detached tensor on its device.
        """
        known = checks.numeric("value", value)
        checks.trailing_axes("value", known.shape, self.shape)
        if pad_to is not None:
            pad_to = checks.integer("pad_to", pad_to)
        checks.function("value_fn", value_fn)
        if next_state is not None:
            check_leading_axes("next_state", next_state, self.shape)

        reuse = as_numpy(self.continues) & (self._successors.slot < 0)
        result = np.zeros(known.shape, np.float64 if known.dtype == np.float64 else np.float32)
        where = reuse.reshape(reuse.shape + (1,) * (known.ndim - 2))
        np.copyto(result[:-1], known[1:], where=where[:-1])

        cells = np.flatnonzero(as_numpy(self.valid) & ~(as_numpy(self.terminated) | reuse))
        if len(cells):
            asked = cells
            if pad_to is not None:
                asked = np.pad(cells, (0, -len(cells) % pad_to), mode="edge")
            inputs: list[object] = [self._next_obs_at(asked)]
            if next_state is not None:
                inputs.append(nest.take_cells(next_state, asked))
            elif self.state is not None or self._next_states is not None:
                inputs.append(self._next_states_at(asked))
            shape = asked.shape + known.shape[2:]
            fresh = checks.numeric("value_fn's result", value_fn(*inputs), shape)
            arrays.cells(result)[cells] = fresh[: len(cells)]
        return arrays.like(result, value)

    def __getitem__(self: SomeChunk, key: int | np.integer | slice | tuple[Any, Any]) -> SomeChunk:
        """Select consecutive rows and any lanes: `chunk[2:6]`, `chunk[:, [0, 3]]`.

        Args:
            key: A row or a slice of rows, and optionally any NumPy index of lanes.

        Returns:
            A chunk, in which both axes stay. One that starts after row 0 has no `state`. A slice
            of rows shares memory with its parent, as in NumPy.
        """
        start, stop, lanes = _selection(key, *self.shape)
        fields = nest.view(self._rows(), slice(start, stop))
        state = self.state if start == 0 else None
        if isinstance(key, tuple) and not (isinstance(key[1], slice) and key[1] == slice(None)):
            fields = nest.take(fields, lanes, axis=1)
            state = None if state is None else nest.take(state, lanes)

        cells = np.arange(start, stop)[:, None] * self.shape[1] + lanes
        apart = self._successors.slot.take(cells) >= 0
        apart[-1] = True  # the row that held these successors is left behind
        next_states = None
        if self._next_states is not None:
            kept = self._next_states.slot.take(cells) >= 0
            next_states = Sparse.at(kept, self._next_states_at(cells[kept]))
        elif self.state is not None:  # none is known, but `next_value` must not go on without one
            next_states = Sparse.at(np.zeros(cells.shape, bool), ())
        return self._with(
            **fields,
            **nest.take(self._sampled(), lanes),
            state=state,
            _checksum=nest.checksum(fields["obs"]),
            _successors=Sparse.at(apart, self._next_obs_at(cells[apart])),
            _next_states=next_states,
            _origin=self._origin_of_slice(start, stop, lanes),
            _unfinished=self._unfinished and stop == self.shape[0],
        )

    def _origin_of_slice(self, start: int, stop: int, lanes: np.ndarray) -> Origin:
        """Place a slice in the stream, so that a buffer can join it to the slice before it."""
        stream, own_lanes, position, last, after_hole, overlapping = self._origin
        if len(set(lanes.tolist())) < len(lanes):  # a lane that comes twice follows nothing
            return Origin.alone(len(lanes))._replace(overlapping=overlapping)
        position = position[lanes]
        if start > 0:
            position += self._valid_so_far[start - 1, lanes]
            after_hole = ~as_numpy(nest.view(self.valid, start - 1))
        after_hole = None if after_hole is None else after_hole[lanes]
        last = last and stop == self.shape[0]
        return Origin(stream, own_lanes[lanes], position, last, after_hole, overlapping)

    __iter__ = None  # otherwise `for chunk in chunks` would accept a lone chunk, row by row

    def __repr__(self) -> str:
        text = f"Chunk(shape={self.shape}"
        for name in ("valid", "terminated", "truncated"):
            text += f", {name}={int(getattr(self, name).sum())}"
        text += f", obs={nest.describe(self.obs, 2)}, action={nest.describe(self.action, 2)}"
        if self.extras:
            text += f", extras={list(self.extras)}"
        if self.state is not None:
            text += f", state={nest.describe(self.state, 1)}"
        return text + ")"

    def __getstate__(self) -> dict[str, Any]:
        """Give the pickle: a dict of arrays, tuples and numbers, which names no private class.

        Version 1 has the public fields under their names, and:

            _successors    (slot [T, N] int32, values [K, ...])
            _next_states   the same, or None
            _origin        (stream, lanes [N], position [N], last)
            after_hole     [N] bool or None. It may be missing, like `index` and `weight`
            overlapping    True on overlapping windows. It may be missing too
            pieces         True on pieces of episodes. Likewise
            unfinished     True on an episode that was still running. Likewise
            checksum       `nest.checksum` of `obs` before any edit in place. Likewise
        """
        return {
            "version": _PICKLE_VERSION,
            **self._rows(),
            **{name: getattr(self, name) for name in ("state", "index", "weight")},
            "_successors": tuple(self._successors),
            "_next_states": self._next_states and tuple(self._next_states),
            "_origin": self._origin[:4],
            "after_hole": self._origin.after_hole,
            "overlapping": self._origin.overlapping,
            "pieces": self._pieces,
            "unfinished": self._unfinished,
            "checksum": self._checksum,
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        check_version("this pickle of a Chunk", saved["version"], _PICKLE_VERSION)
        stream, lanes, position, last = saved["_origin"]
        overlapping = saved.get("overlapping", False)
        vars(self).update(
            {name: saved[name] for name in (*ROW_FIELDS, "state")},
            index=saved.get("index"),
            weight=saved.get("weight"),
            _successors=Sparse(*saved["_successors"]),
            _next_states=saved["_next_states"] and Sparse(*saved["_next_states"]),
            _origin=Origin(stream, lanes, position, last, saved.get("after_hole"), overlapping),
            _checksum=saved["checksum"] if "checksum" in saved else nest.checksum(saved["obs"]),
            _paired_obs=saved["obs"],
            _pieces=saved.get("pieces", False),
            _unfinished=saved.get("unfinished", False),
        )

    if not TYPE_CHECKING:  # or a type checker would let any misspelt field pass

        def __getattr__(self, name: str) -> object:
            """Read an unread chunk's arrays, when the first of them is found to be missing."""
            unread = self._unread
            if unread is not None and name in self.__dataclass_fields__:
                for field, value in vars(unread.read()).items():
                    vars(self).setdefault(field, value)  # another thread may have been first
                vars(self)["_unread"] = None
            return object.__getattribute__(self, name)

    def _with(self: SomeChunk, **changes: Any) -> SomeChunk:
        """Change fields that the caller knows to fit together."""
        return dataclasses.replace(self, **changes, _paired_obs=None)

    def _rows(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ROW_FIELDS}

    def _sampled(self) -> dict[str, Any]:
        fields = {"index": self.index, "weight": self.weight}
        return {name: value for name, value in fields.items() if value is not None}

    @functools.cached_property
    def _valid_so_far(self) -> np.ndarray:
        """`[T, N]`, kept so that slicing a chunk row by row takes linear time."""
        return as_numpy(self.valid).cumsum(axis=0, dtype=np.int32)

    def _check_unedited(self) -> None:
        if nest.checksum(self.obs) != self._checksum:
            raise ValueError(
                "this chunk's obs was edited in place, so next_obs would mix new observations with "
                "old final ones; use chunk.map_obs(fn), which changes both, or edit a copy of obs"
            )

    def _next_obs_at(self, cells: np.ndarray) -> Nest:
        """Build `next_obs` for some cells, numbered `t * N + n`."""
        self._check_unedited()
        slot = self._successors.slot
        slots = slot.take(cells)
        if slots.size and slots.min() >= 0:  # as for the last rows of windows: one copy will do
            return nest.take(self._successors.values, slots)
        result = nest.take_cells(self.obs, np.minimum(cells + slot.shape[1], slot.size - 1))
        apart = (slots >= 0).nonzero()[0]
        nest.put(result, apart, nest.take(self._successors.values, slots[apart]))
        return result

    def _next_states_at(self, cells: np.ndarray) -> Nest:
        """Copy out the recurrent states that followed some cells, or refuse if one is unknown."""
        kept = self._next_states
        if kept is None or (kept.slot.take(cells) < 0).any():
            raise ValueError(
                "this chunk is a recurrent policy's, but lacks the states that followed its last "
                "steps. Pass next_state, or call next_value on a whole recorded chunk and slice "
                "the result; with a wrapper, pass next_state to annotate()"
            )
        return nest.take(kept.values, kept.slot.take(cells))


def _selection(key: object, num_rows: int, num_lanes: int) -> tuple[int, int, np.ndarray]:
    """Read the index in `chunk[key]` as `(start, stop, lanes)`."""
    time, lane = key if isinstance(key, tuple) and len(key) == 2 else (key, slice(None))
    if isinstance(time, (int, np.integer)):
        time = slice(time, time + 1 or None)  # row -1 ends at None, and not at 0
    rows = range(num_rows)[time] if isinstance(time, slice) else range(0)
    lane = as_numpy(lane) if arrays.is_tensor(lane) else lane
    lanes = np.atleast_1d(np.arange(num_lanes, dtype=np.int64)[lane])
    if not rows or rows.step != 1 or lanes.size == 0 or lanes.ndim != 1:
        raise IndexError(
            f"an index must select consecutive rows and at least one lane of {num_rows, num_lanes}"
            f", as in chunk[2:6, [0, 3]], got {checks.brief(key)}; for scattered rows, index the "
            "arrays of chunk.flatten()"
        )
    return rows.start, rows.stop, lanes
