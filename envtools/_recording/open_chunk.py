"""The arrays of the chunk that is being recorded."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from envtools._data import assembly, checks, nest
from envtools._data.arrays import as_numpy
from envtools._data.boundary import Origin, SparseBuilder
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.spec import Shape, Spec, spec_of
from envtools._envs.info import InfoColumns

# What the policy adds to a step: extras and recurrent state.


class AnnotationSpec(NamedTuple):
    """What the annotation of every step looks like. A part that steps do not have is None."""

    extras: Spec | None = None
    state: Spec | None = None
    next_state: Spec | None = None

    def copy(self, extras: object, state: object, next_state: object) -> Annotation:
        """Check the policy's outputs for one step, and copy them."""
        if isinstance(extras, (dict, Mapping)) and not extras:
            extras = None
        return Annotation(
            _copy("extras", self.extras, extras),
            _copy("state", self.state, state),
            _copy("next_state", self.next_state, next_state),
            self,
        )


class Annotation(NamedTuple):
    """The policy's outputs for one step, checked against `spec`."""

    extras: Nest | None
    state: Nest | None
    next_state: Nest | None
    spec: AnnotationSpec


def annotation_spec(
    extras: object, state: object, next_state: object, lead: Shape, info_keys: Collection[str]
) -> AnnotationSpec:
    """Take from the first annotation the spec that all later ones must match."""
    if extras is not None and not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a dict, got {checks.brief(extras)}")
    if shared := [key for key in extras or () if key in info_keys]:
        raise ValueError(f"extras and info_keys both have {shared}; give the extras other names")
    if state is None and next_state is not None:
        raise ValueError("next_state was given without state; pass both, or state alone")
    lanes = lead or (1,)  # a state has a lane axis even in a single env
    return AnnotationSpec(
        spec_of("extras", extras, lead) if extras else None,
        None if state is None else spec_of("state", state, lanes),
        None if next_state is None else spec_of("next_state", state, lanes),
    )


def _copy(name: str, spec: Spec | None, value: object) -> Nest | None:
    if spec is None and value is None:
        return None
    if spec is None:
        raise ValueError(
            f"{name} must be given on every step or on none: earlier steps had none, "
            f"got {checks.brief(value)}"
        )
    if value is None:
        raise ValueError(
            f"{name} must be given on every step or on none: earlier steps had "
            f"{nest.describe(spec.zeros(), 0)}, and this one has none"
        )
    return spec.copy(value)


def with_lane_axis(state: object) -> Nest | None:
    """Give a single env's state its lane axis of 1, unless every array in it has one."""
    if state is None:
        return None
    converted = nest.apply(as_numpy, state)
    if all(leaf.shape[:1] == (1,) for leaf in nest.leaves(converted)):
        return converted
    return nest.apply(lambda leaf: leaf[None], converted)


class OpenChunk:
    """A chunk in the making. Steps are written straight into the arrays that it will own.

    Only the first `rows` rows count. Row `rows` is the open one: its `obs`, `reset` and `valid`
    are known, and anything else in it may be left from a step that failed. Every method can be
    run again after it was interrupted.

    `obs`, `action` and `reward` are shaped as values arrive, so a single env's have no lane axis.

    Attributes:
        number: How many chunks the recorder opened before this one.
        position: `[N]`, each lane's valid steps in those chunks.
        rows: The rows that are complete.
        touched: The last row in which a step was begun.
        limit: The rows at which the chunk is finished: its length, or less after a flush.
        following_obs: The next chunk's `obs`, with row 0 written, once the limit is reached.
    """

    following_obs: Nest

    def __init__(
        self,
        number: int,
        position: np.ndarray,
        obs: Nest,
        action: Nest,
        reward: np.ndarray,
        info: InfoColumns,
    ) -> None:
        length = len(reward)
        num_lanes = len(position)
        self.number = number
        self.position = position
        self.rows = 0
        self.touched = -1
        self.limit = length
        self.obs = obs
        self.action = action
        self.reward = reward
        self.info = info
        self.terminated = np.zeros((length, num_lanes), bool)
        self.truncated = np.zeros((length, num_lanes), bool)
        # A step decides these for the row after it, which may be the next chunk's first.
        self.reset = np.zeros((length + 1, num_lanes), bool)
        self.valid = ~self.reset
        self.successors = SparseBuilder(length, num_lanes)
        self._extras: Any = {}
        self._state: Nest | None = None
        self._next_states = SparseBuilder(length, num_lanes)
        # The states after the last complete row and after the open one, each at `row % 2`.
        self._latest_states: list[Nest | None] = [None, None]

    def __deepcopy__(self, memo: dict[int, object]) -> OpenChunk:
        """Copy only the observations that are written, as a tree search copies very often."""
        written = slice(self.rows + 1)
        obs = nest.apply(np.empty_like, self.obs)
        nest.put(obs, written, nest.view(self.obs, written))
        result = copy.copy(self)
        vars(result).update(copy.deepcopy({**vars(self), "obs": None}, memo), obs=obs)
        return result

    def obs_at(self, row: int) -> Nest:
        """Return a view of one row's observations, `[N, ...]`."""
        return nest.view(self._with_lanes(self.obs), row)

    def annotate(self, annotation: Annotation, *, any_ended: bool) -> None:
        """Write the policy's outputs to the open row, after its flags."""
        row = self.rows
        if row == 0:
            spec = annotation.spec.extras
            self._extras = {} if spec is None else spec.zeros(*self.terminated.shape)
            self._state = annotation.state
        if annotation.extras is not None:
            nest.put(self._extras, (row, ...), annotation.extras)
        self._latest_states[row % 2] = annotation.next_state
        if any_ended:
            self._keep_next_state(row, self.truncated[row].nonzero()[0])

    def clear_open_row(self) -> None:
        """Undo whatever a failed step wrote that the next step might not overwrite."""
        row = self.rows
        if self.touched < row:
            return
        self.terminated[row] = False
        self.truncated[row] = False
        self.reset[row + 1] = False
        self.valid[row + 1] = True
        self.successors.slot[row] = -1
        self._next_states.slot[row] = -1

    def truncate(self, mask: np.ndarray | None) -> None:
        """End the episodes of `mask`, or all, before a reset overwrites the open row's `obs`."""
        last = self.rows - 1
        cut = self.valid[last] if mask is None else self.valid[last] & mask
        lanes = (cut & (self.successors.slot[last] < 0)).nonzero()[0]
        self.successors.keep(last, lanes, nest.take(self.obs_at(last + 1), lanes))
        running = (cut & ~(self.terminated[last] | self.truncated[last])).nonzero()[0]
        self._keep_next_state(last, running)
        self.truncated[last, running] = True

    def end_early(self) -> None:
        """Make the rows so far the whole chunk."""
        self.clear_open_row()
        self.following_obs = nest.apply(np.empty_like, self.obs)
        nest.put(self.following_obs, (0, ...), nest.view(self.obs, (self.rows, ...)))
        self.limit = self.rows

    def to_chunk(self, stream: int) -> Chunk | None:
        """Return the finished chunk, padded to its length, or None if all of it is filler."""
        rows = self.rows
        length, num_lanes = self.terminated.shape
        valid = self.valid[:length].copy()
        valid[rows:] = False
        num_valid = np.count_nonzero(valid)
        if num_valid == 0:
            return None
        reward = self.reward.reshape(valid.shape)
        if num_valid < valid.size:
            np.copyto(reward, 0, where=~valid)
        if rows < length:
            # Zeros may lie outside a space, so the padding repeats real observations and actions.
            nest.put(self.obs, slice(rows, None), nest.view(self.following_obs, slice(1)))
            nest.put(self.action, slice(rows, None), nest.view(self.action, slice(rows - 1, rows)))
        self.successors.keep_missing(rows - 1, nest.view(self._with_lanes(self.following_obs), 0))
        next_states = None
        if (last_state := self._latest_states[(rows - 1) % 2]) is not None:
            self._next_states.keep_missing(rows - 1, last_state)
            next_states = self._next_states.build()
        return assembly.assemble(
            obs=self._with_lanes(self.obs),
            action=self._with_lanes(self.action),
            reward=reward,
            terminated=self.terminated,
            truncated=self.truncated,
            reset=self.reset[:length] & valid,
            valid=valid,
            extras={**self._extras, **self.info.as_extras()},
            state=self._state,
            successors=self.successors.build(),
            next_states=next_states,
            origin=Origin(stream, np.arange(num_lanes), self.position, False),
        )

    def following(self) -> OpenChunk:
        """Return the chunk that carries on where this finished one stops."""
        valid = self.valid[: self.rows]
        counts = self.rows if valid.all() else valid.sum(axis=0, dtype=np.int32)
        result = OpenChunk(
            number=self.number + 1,
            position=self.position + counts,
            obs=self.following_obs,
            action=nest.apply(np.empty_like, self.action),
            reward=np.empty_like(self.reward),
            info=self.info.renewed(),
        )
        result.reset[0] = self.reset[self.rows]
        result.valid[0] = self.valid[self.rows]
        return result

    def _keep_next_state(self, row: int, lanes: np.ndarray) -> None:
        state = self._latest_states[row % 2]
        if state is not None and len(lanes):
            self._next_states.keep(row, lanes, nest.take(state, lanes))

    def _with_lanes(self, rows: Nest) -> Nest:
        if self.reward.ndim == 2:
            return rows
        return nest.apply(lambda leaf: leaf.reshape(len(leaf), 1, *leaf.shape[1:]), rows)
