"""`Chunk`: steps laid out as time x lanes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from envtools._data import arrays, boundary, checks, nest, pickling
from envtools._data.arrays import as_numpy
from envtools._data.boundary import Origin
from envtools._data.nest import Nest
from envtools._data.sparse import Sparse
from envtools._data.spec import owned_nest

_ROW_FIELDS = ("obs", "action", "reward", "terminated", "truncated", "reset", "valid", "extras")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Chunk:
    """`T` rows of `N` lanes. Row `t` of a lane is one transition, and episodes lie end to end.

    Chunks come from a recorder, a buffer, `from_episode` or `from_arrays`; the constructor
    itself is private.

    Attributes:
        obs: `[T, N, ...]`, what the policy saw. Dict and Tuple spaces give dicts and tuples.
        action: `[T, N, ...]`, what it did.
        reward: `[T, N]` float32, what that paid.
        terminated: `[T, N]` bool, the episode ended here for good. It wins over `truncated`.
        truncated: `[T, N]` bool, the episode was cut here, so its value carries on.
        reset: `[T, N]` bool, `obs[t]` is the first of its episode.
        valid: `[T, N]` bool, False on padding and on next-step autoreset filler.
        extras: A dict of `[T, N, ...]`: the policy's other outputs, and chosen info keys.
        state: The policy's recurrent state on entering row 0, `[N, ...]`, or None.
        index: `[N]` int64, for `update_priorities`. None unless from `sample_sequences`.
        weight: `[N]` float32, the importance weights of such a sample.
    """

    obs: Nest
    action: Nest
    reward: Any
    terminated: Any
    truncated: Any
    reset: Any
    valid: Any
    extras: dict[str, Nest]
    state: Nest
    _successors: Sparse  # next_obs of each valid cell where that is not the next row's obs
    _next_states: Sparse | None  # the state that followed each cell that needs a bootstrap
    _origin: Origin
    index: Any = None
    weight: Any = None

    @classmethod
    def from_arrays(
        cls,
        *,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        reset: Any = None,
        valid: Any = None,
        extras: Mapping[str, Any] | None = None,
    ) -> "Chunk":
        """Copy `[T, N, ...]` arrays into a chunk. If `reward` is `[T]`, they are one lane.

        Without `reset`, an episode begins at row 0, after either flag and after an invalid row.
        Rewards and flags on invalid rows are cleared. The chunk is a stream of its own: buffers
        join its slices to each other, and to nothing else.
        """
        reward = checks.numeric("reward", reward)
        lead = reward.shape
        if reward.ndim not in (1, 2) or reward.size == 0:
            raise ValueError(f"reward must have shape [T, N] or [T], not empty, got {lead}")
        valid = np.ones(lead, bool) if valid is None else checks.flags("valid", valid, lead).copy()
        terminated = checks.flags("terminated", terminated, lead) & valid
        truncated = checks.flags("truncated", truncated, lead) & valid
        if reset is None:
            linked = boundary.links(valid, terminated, truncated, np.zeros(lead, bool))
            reset = boundary.starts(valid, linked)
        rows = {
            "obs": owned_nest("obs", obs, lead),
            "action": owned_nest("action", action, lead),
            "reward": np.where(valid, reward, 0).astype(np.float32),
            "next_obs": owned_nest("next_obs", next_obs, lead),
            "terminated": terminated,
            "truncated": truncated,
            "reset": checks.flags("reset", reset, lead) & valid,
            "valid": valid,
            "extras": _owned_extras(extras, lead),
        }
        rows["next_obs"] = _like_obs(rows["obs"], rows["next_obs"], len(lead))
        rows = nest.apply(lambda x: np.ascontiguousarray(x if len(lead) == 2 else x[:, None]), rows)

        next_obs = rows.pop("next_obs")
        own = np.ones(rows["valid"].shape, bool)
        own[:-1] = nest.differs(
            nest.apply(lambda x: x[:-1], next_obs), nest.apply(lambda x: x[1:], rows["obs"]), 2
        )
        own &= rows["valid"]
        return cls(
            **rows,
            state=None,
            _successors=Sparse.at(own, nest.take_cells(next_obs, np.flatnonzero(own))),
            _next_states=None,
            _origin=Origin.alone(own.shape[1]),
        )

    @classmethod
    def from_episode(
        cls,
        obs: Any,
        action: Any,
        reward: Any,
        *,
        terminated: bool,
        extras: Mapping[str, Any] | None = None,
    ) -> "Chunk":
        """Make an `[L, 1]` chunk from `L + 1` observations, `L` actions and `L` rewards.

        `terminated=False` means that the episode was truncated.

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
            obs=nest.apply(lambda x: x[:-1], obs),
            action=action,
            reward=reward,
            next_obs=nest.apply(lambda x: x[1:], obs),
            terminated=last & ended,
            truncated=last & ~ended,
            extras=extras,
        )

    @property
    def shape(self) -> tuple[int, int]:
        """`(T, N)`: rows and lanes."""
        return self._successors.slot.shape

    @property
    def next_obs(self) -> Nest:
        """`[T, N, ...]`, the true successor of `obs`: the final observation where an episode ended.

        It is built anew on each access, so keep the result if you need it twice.
        """
        rows, lanes = self.shape
        flat = self._next_obs_at(np.arange(rows * lanes))
        return nest.apply(lambda x: x.reshape(rows, lanes, *x.shape[1:]), flat)

    def as_dict(self) -> dict[str, Any]:
        """Return every field as fixed-shape arrays, for `jax.jit` and `torch.compile`."""
        return {**self._rows(), "next_obs": self.next_obs, "state": self.state, **self._sampled()}

    def flatten(self) -> dict[str, Any]:
        """Return the valid rows as a dict of `[B, ...]`, in the order of `x[chunk.valid]`."""
        index = np.flatnonzero(as_numpy(self.valid))
        return {**nest.take_cells(self._rows(), index), "next_obs": self._next_obs_at(index)}

    def replace(self, *, reward: Any = None, extras: Mapping[str, Any] | None = None) -> "Chunk":
        """Return this chunk with other rewards or extras. It keeps its place in its stream."""
        changes: dict[str, Any] = {}
        if reward is not None:
            reward = np.where(as_numpy(self.valid), checks.numeric("reward", reward, self.shape), 0)
            changes["reward"] = np.ascontiguousarray(reward, np.float32)
        if extras is not None:
            changes["extras"] = _owned_extras(extras, self.shape)
        changes = nest.apply(lambda x: arrays.like(x, self.reward), changes)
        return dataclasses.replace(self, **changes)

    def next_value(
        self, value: Any, value_fn: Callable[..., Any], *, next_state: Nest = None
    ) -> Any:
        """Return `V(next_obs)` as `[T, N]`, with 0 where a row is terminated or invalid.

        Args:
            value: `[T, N]`, `V(obs)`. It is reused wherever the successor is the next row.
            value_fn: Called at most once, for the other rows: truncations and each lane's last
                valid row. It gets a batch of `K` observations and returns `[K]` values. If the
                chunk has `state`, or is a slice of one that has, it also gets the state that
                followed each of those rows.
            next_state: Any nest of `[T, N, ...]`: the state that followed every row, in place of
                the recorded ones. Slices and sampled sequences of a recurrent policy need it.

        A tensor `value` gives a detached tensor on its device.
        """
        known = checks.numeric("value", value, self.shape)
        if not callable(value_fn):
            raise TypeError(f"value_fn must be a function, got {checks.brief(value_fn)}")
        for name, leaf in () if next_state is None else nest.named_leaves(next_state, "next_state"):
            if tuple(getattr(leaf, "shape", ())[:2]) != self.shape:
                raise ValueError(
                    f"{name} must be an array whose shape begins with {self.shape}, "
                    f"got {getattr(leaf, 'shape', type(leaf))}"
                )
        valid, terminated = as_numpy(self.valid), as_numpy(self.terminated)
        reuse = boundary.links(valid, terminated, as_numpy(self.truncated), as_numpy(self.reset))
        reuse &= self._successors.slot < 0
        result = np.zeros(self.shape, np.float64 if known.dtype == np.float64 else np.float32)
        np.copyto(result[:-1], known[1:], where=reuse[:-1])
        index = np.flatnonzero(valid & ~(terminated | reuse))
        if len(index):
            if next_state is not None:
                states = [nest.take_cells(next_state, index)]
            else:
                states = [self._next_states_at(index)] if self._recurrent else []
            fresh = value_fn(self._next_obs_at(index), *states)
            result.reshape(-1)[index] = checks.numeric("value_fn's result", fresh, index.shape)
        return arrays.like(result, value)

    def __getitem__(self, key: Any) -> "Chunk":
        """Select consecutive rows and any lanes: `chunk[2:6]`, `chunk[:, [0, 3]]`.

        Both axes always stay. A slice that starts after row 0 has no `state`.
        """
        start, stop, lanes = _selection(key, *self.shape)
        rows = nest.apply(lambda x: x[start:stop], self._rows())
        state = self.state if start == 0 else None
        if lanes is None:
            lanes = np.arange(self.shape[1])
        else:
            rows = nest.take(rows, lanes, axis=1)
            state = None if state is None else nest.take(state, lanes)

        source = np.arange(start, stop)[:, None] * self.shape[1] + lanes
        own = self._successors.slot.take(source) >= 0
        own[-1] = True
        next_states = None
        if self._next_states is not None:
            kept = self._next_states.slot.take(source) >= 0
            next_states = Sparse.at(kept, self._next_states_at(source[kept]))
        elif self._recurrent:  # no state is known, but `next_value` must not go on without one
            next_states = Sparse.at(np.zeros(source.shape, bool), ())

        stream, names, position, last = self._origin
        position = position + as_numpy(self.valid)[:start].sum(axis=0)
        origin = Origin(stream, names[lanes], position[lanes], last and stop == self.shape[0])
        return Chunk(
            **rows,
            **nest.take(self._sampled(), lanes),
            state=state,
            _successors=Sparse.at(own, self._next_obs_at(source[own])),
            _next_states=next_states,
            _origin=origin if len(set(lanes.tolist())) == len(lanes) else Origin.alone(len(lanes)),
        )

    __iter__ = None  # otherwise `for chunk in chunks` would accept a lone chunk, row by row

    def __repr__(self) -> str:
        counts = ", ".join(
            f"{name}={int(getattr(self, name).sum())}"
            for name in ("valid", "terminated", "truncated")
        )
        text = f"Chunk(shape={self.shape}, {counts}"
        text += f", obs={nest.describe(self.obs, 2)}, action={nest.describe(self.action, 2)}"
        if self.extras:
            text += f", extras={list(self.extras)}"
        if self.state is not None:
            text += f", state={nest.describe(self.state, 1)}"
        return text + ")"

    def __getstate__(self) -> dict[str, Any]:
        saved = pickling.dump_fields(self)
        for name in ("_successors", "_next_states", "_origin"):  # keep private classes out of it
            saved[name] = saved[name] and tuple(saved[name])
        return saved

    def __setstate__(self, saved: dict[str, Any]) -> None:
        pickling.load_fields(self, saved)
        for name, kind in (("_successors", Sparse), ("_next_states", Sparse), ("_origin", Origin)):
            object.__setattr__(self, name, saved[name] and kind(*saved[name]))

    @property
    def _recurrent(self) -> bool:
        return self.state is not None or self._next_states is not None

    def _rows(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ROW_FIELDS}

    def _sampled(self) -> dict[str, Any]:
        return {} if self.index is None else {"index": self.index, "weight": self.weight}

    def _next_obs_at(self, index: np.ndarray) -> Nest:
        """Build `next_obs` for the cells `index`, numbered `t * N + n`."""
        slot = self._successors.slot
        result = nest.take_cells(self.obs, np.minimum(index + slot.shape[1], slot.size - 1))
        slots = slot.take(index)
        own = (slots >= 0).nonzero()[0]
        nest.put(result, own, nest.take(self._successors.values, slots[own]))
        return result

    def _next_states_at(self, index: np.ndarray) -> Nest:
        kept = self._next_states
        if kept is None or (kept.slot.take(index) < 0).any():
            raise ValueError(
                "this chunk is a recurrent policy's, but lacks the states that followed its last "
                "steps. Pass next_state, or call next_value on a whole recorded chunk and slice "
                "the result; with a wrapper, pass next_state to annotate()"
            )
        return nest.take(kept.values, kept.slot.take(index))

    def _converted(self, fn: Callable[[Any], Any]) -> "Chunk":
        """Return the chunk with `fn` applied to every array of data."""
        changes = nest.apply(fn, {**self._rows(), **self._sampled()})
        if self.state is not None:
            changes["state"] = nest.apply(fn, self.state)
        for name in ("_successors", "_next_states"):
            if (sparse := getattr(self, name)) is not None:
                changes[name] = Sparse(sparse.slot, nest.apply(fn, sparse.values))
        return dataclasses.replace(self, **changes)


def numpy_chunk(name: str, value: Any) -> Chunk:
    """Check that an argument is a chunk, and return it with arrays in place of any tensors."""
    if not isinstance(value, Chunk):
        raise TypeError(f"{name} must be a Chunk, got {checks.brief(value)}")
    return value if type(value.reward) is np.ndarray else value._converted(as_numpy)


def _owned_extras(extras: Any, lead: tuple[int, ...]) -> dict[str, Nest]:
    if extras is not None and not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a dict of arrays, got {checks.brief(extras)}")
    return owned_nest("extras", extras or {}, lead)


def _like_obs(obs: Nest, next_obs: Nest, lead: int) -> Nest:
    """Give `next_obs` the dtypes of `obs`, after checking that they are otherwise alike."""
    if nest.shapes(obs) != nest.shapes(next_obs):
        raise ValueError(
            f"next_obs must look like obs, {nest.describe(obs, lead)}, "
            f"got {nest.describe(next_obs, lead)}"
        )

    def convert(model: np.ndarray, leaf: np.ndarray) -> np.ndarray:
        if not model.dtype.hasobject:
            leaf = checks.numeric("next_obs", leaf)
        return checks.cast("next_obs", leaf, model.dtype)

    return nest.apply(convert, obs, next_obs)


def _selection(key: Any, rows: int, num_lanes: int) -> tuple[int, int, np.ndarray | None]:
    """Turn an index into a range of rows and an array of lanes, or None for all lanes."""
    if not isinstance(key, tuple):
        key = (key, slice(None))
    if len(key) != 2:
        raise IndexError(f"a chunk has two axes, rows and lanes, got the index {key!r}")
    time, lane = key
    if isinstance(time, (int, np.integer)):
        time = slice(time, time + 1 or None)
    if not isinstance(time, slice) or time.step not in (None, 1):
        raise IndexError(
            f"rows must be consecutive, as in chunk[2:6], got {checks.brief(time)}; "
            "for scattered rows, index the arrays of chunk.flatten()"
        )
    start, stop, _ = time.indices(rows)
    lanes = None
    if not (isinstance(lane, slice) and lane == slice(None)):
        lanes = np.atleast_1d(
            np.arange(num_lanes)[as_numpy(lane) if arrays.is_tensor(lane) else lane]
        )
    if stop <= start or (lanes is not None and (lanes.size == 0 or lanes.ndim != 1)):
        raise IndexError(
            f"an index must select at least one row and one lane of {(rows, num_lanes)}, "
            f"got {checks.brief(key)}"
        )
    return start, stop, lanes
