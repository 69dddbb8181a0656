"""The recorder: it turns resets and steps into chunks, and knows nothing of environments."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from envtools._data import checks, nest
from envtools._data.boundary import Origin, new_stream
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.sparse import SparseBuilder
from envtools._data.spec import ArraySpec
from envtools._recording.info import InfoColumns
from envtools._recording.notes import NO_NOTE, Note, checked_note, note_specs
from envtools._recording.spaces import space_spec

ONLY_LANE = np.arange(1)


class Recorder:
    """Fills one chunk at a time, straight into the arrays that the chunk will own.

    A step is `act`, then `record`. Row `row` is the open one: its `obs`, `reset` and `valid` are
    known, and whatever else is written to it counts only once `record` moves on. So a step that
    fails half-way leaves all earlier rows as they were.

    `num_lanes` is None for a single env, whose values come without a lane axis.
    """

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        length: int,
        num_lanes: int | None,
        info_keys: Any,
    ) -> None:
        self.length = checks.integer("length", length)
        self.num_lanes = num_lanes or 1
        self._lead = () if num_lanes is None else (num_lanes,)
        self.obs_spec = space_spec("the env's observation", observation_space, self._lead)
        self.action_spec = space_spec("action", action_space, self._lead)
        self._reward_spec = ArraySpec("the env's reward", self._lead, (), np.float32)
        self.info = InfoColumns(info_keys, self.length, self.num_lanes)
        self.finished: list[Chunk] = []

        self._stream = new_stream()
        self._position = np.zeros(self.num_lanes, np.int64)
        self._specs = NO_NOTE
        self._note = NO_NOTE  # for the open row
        self._last_state: Nest = None  # the state that followed the last recorded row
        self._open(self.obs_spec.zeros(self.length, self.num_lanes))
        # glibc keeps freed memory for reuse only up to twice the largest block yet freed. Without
        # this one, which is never touched, each new chunk would be faulted in page by page.
        size = sum(leaf.nbytes for leaf in nest.leaves((self._obs, self._action, self._reward)))
        np.empty(min(2 * size, 30 * 2**20), np.uint8)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copied env goes its own way, so its chunks must never be joined to the original's.
        self.__dict__.update(state, _stream=new_stream())
        self._aim()

    def _open(self, obs: Nest) -> None:
        shape = (self.length, self.num_lanes)
        self.row = 0
        self._obs = obs
        self._action = self.action_spec.zeros(*shape)
        self._reward = np.zeros(shape, np.float32)
        self._terminated = np.zeros(shape, bool)
        self._truncated = np.zeros(shape, bool)
        # An ending decides these for up to two rows ahead: a filler, and then a first step.
        self.reset = np.zeros((self.length + 2, self.num_lanes), bool)
        self.valid = ~self.reset
        self._successors = SparseBuilder(*shape, self.obs_spec.zeros(0))
        self._open_notes()
        self._aim()

    def _aim(self) -> None:
        """View the arrays in the shape in which values arrive, as writing scalars is quicker."""
        self._into_obs = self._as_arriving(self._obs)
        self._into_action = self._as_arriving(self._action)
        self._into_reward = self._as_arriving(self._reward)

    def _as_arriving(self, rows: Nest) -> Nest:
        return rows if self._lead else nest.apply(lambda leaf: leaf[:, 0], rows)

    def _open_notes(self) -> None:
        extras, _, next_state = self._specs
        shape = (self.length, self.num_lanes)
        self._extras = {} if extras is None else extras.zeros(*shape)
        self._state: Nest = None
        self._next_states = next_state and SparseBuilder(*shape, next_state.zeros(0))

    def obs(self, row: int) -> Nest:
        """Return a view of one row's observations."""
        return nest.apply(lambda leaf: leaf[row], self._obs)

    def annotate(self, note: Note) -> None:
        """Check and copy the policy's outputs for the coming step."""
        if self.row or self._position.any():
            self._note = checked_note(self._specs, note)
        else:
            self._expect(note)

    def _expect(self, note: Note) -> None:
        """Make `note` the first one, and the model for all that follow."""
        specs = note_specs(note, self._lead, self.num_lanes, self.info.keys)
        self._note, self._specs = checked_note(specs, note), specs
        self._open_notes()

    def act(self, action: Any) -> None:
        """Check and copy the action. Call it before the env, which may change or reject it."""
        if self._note is NO_NOTE and self._specs is not NO_NOTE:
            checked_note(self._specs, NO_NOTE)  # raises if the annotation was forgotten
        self.action_spec.write(self._into_action, self.row, action)

    def record(
        self,
        next_obs: Any,
        reward: Any,
        flags: tuple[Any, Any] | None = None,
        restarted: tuple[Any, np.ndarray, Nest] | None = None,
        filler: np.ndarray | None = None,
    ) -> None:
        """Complete the open row.

        Args:
            next_obs: What the env returned, which is the next row's `obs`.
            reward: What the env paid.
            flags: Checked `(terminated, truncated)`, or None if no episode ended. `truncated`
                may be None if it is clear in all lanes.
            restarted: The lanes that the env has already reset, as a mask and as an index, and
                their final observations.
            filler: A mask of the lanes that will spend the next step on their reset.
        """
        row = self.row
        full = row + 1 == self.length
        if full:
            obs = nest.apply(np.empty_like, self._obs)  # every row is written before it leaves
            self.obs_spec.write(self._as_arriving(obs), 0, next_obs)
        else:
            self.obs_spec.write(self._into_obs, row + 1, next_obs)
        if type(reward) is float and not self._lead:
            self._into_reward[row] = reward
        else:
            self._reward_spec.write(self._into_reward, row, reward)
        if flags is not None:
            self._terminated[row] = flags[0]
            if flags[1] is not None:
                self._truncated[row] = flags[1]
            if restarted is not None:
                self.reset[row + 1], lanes, final = restarted
                self._successors.keep(row, lanes, final)
            elif filler is not None:
                self.valid[row + 1] = ~filler
                self.reset[row + 2] = filler
        if self._note is not NO_NOTE:
            self._record_note(row, flags is not None)
        self.row = row + 1
        if full:
            self._successors.keep_missing(row, nest.apply(lambda leaf: leaf[0], obs))
            self._finish(obs)

    def record_ending(self, final: Any, reward: Any, terminated: bool, truncated: bool) -> None:
        """Complete the open row of a single env whose episode ended, ready for its `restart`."""
        kept = self.obs_spec.zeros(1)
        self.obs_spec.write(kept, 0, final)
        self.record(final, reward, (terminated, truncated), restarted=(True, ONLY_LANE, kept))

    def _record_note(self, row: int, ended: bool) -> None:
        (extras, state, self._last_state), self._note = self._note, NO_NOTE
        if extras is not None:
            nest.put(self._extras, (row, ...), extras)
        if row == 0:
            self._state = state
        if ended:
            self._keep_state(row, self._truncated[row].nonzero()[0])

    def _keep_state(self, row: int, lanes: np.ndarray) -> None:
        if self._next_states is not None and len(lanes):
            self._next_states.keep(row, lanes, nest.take(self._last_state, lanes))

    def restart(
        self, obs: Any, mask: np.ndarray | None = None, *, filler: np.ndarray | None = None
    ) -> None:
        """Begin new episodes in the lanes of `mask`, or in all, truncating those still running.

        `filler` marks the lanes among them that will reset once more on the next step.
        """
        row = self.row
        marked = np.count_nonzero(self.reset[row]) == self.num_lanes  # all have just ended
        if row and not marked:
            self._cut(row - 1, mask)
        self.obs_spec.write(self._into_obs, row, obs)
        if not marked:
            lanes: Any = ... if mask is None else mask
            self.valid[row, lanes] = self.reset[row, lanes] = True
            self.reset[row + 1, lanes] = False
        if filler is not None:
            self.valid[row, filler] = self.reset[row, filler] = False
            self.reset[row + 1, filler] = True
        self._note = NO_NOTE  # it was made for observations that are now gone

    def _cut(self, last: int, mask: np.ndarray | None) -> None:
        """Keep the successors of row `last` before a reset overwrites them, and end it there."""
        cut = self.valid[last] & (self._successors.slot[last] < 0)
        lanes = (cut if mask is None else cut & mask).nonzero()[0]
        self._successors.keep(last, lanes, nest.take(self.obs(last + 1), lanes))
        running = lanes[~(self._terminated[last] | self._truncated[last])[lanes]]
        if len(running):
            self._truncated[last, running] = True
            self._keep_state(last, running)

    def flush(self) -> None:
        """Finish the open chunk early, if it has any rows."""
        row = self.row
        if row == 0:
            return
        obs = self.obs_spec.zeros(self.length, self.num_lanes)
        nest.put(obs, 0, self.obs(row))
        # Zeros may lie outside a space, so the padding repeats real observations and actions.
        nest.put(self._obs, slice(row + 1, None), nest.apply(lambda leaf: leaf[0], obs))
        nest.apply(lambda leaf: np.copyto(leaf[row:], leaf[row - 1]), self._action)
        self._finish(obs)

    def _finish(self, next_obs: Nest) -> None:
        rows, length = self.row, self.length
        ahead = self.reset[rows : rows + 2].copy(), self.valid[rows : rows + 2].copy()
        valid, reset = self.valid[:length], self.reset[:length]
        valid[rows:] = False
        extras = {**self._extras, **self.info.take()}
        total = np.count_nonzero(valid)
        counts: Any = length
        if total < valid.size:
            counts = valid.sum(axis=0, dtype=np.int32)
            np.copyto(self._reward, 0, where=~valid)
            for flag in (self._terminated, self._truncated, reset):
                flag &= valid
        if total:
            next_states = None
            if self._next_states is not None:
                self._next_states.keep_missing(rows - 1, self._last_state)
                next_states = self._next_states.build()
            origin = Origin(self._stream, np.arange(self.num_lanes), self._position, False)
            self.finished.append(
                Chunk(
                    obs=self._obs,
                    action=self._action,
                    reward=self._reward,
                    terminated=self._terminated,
                    truncated=self._truncated,
                    reset=reset,
                    valid=valid,
                    extras=extras,
                    state=self._state,
                    _successors=self._successors.build(),
                    _next_states=next_states,
                    _origin=origin,
                )
            )
            self._position = self._position + counts
        self._open(next_obs)
        self.reset[:2], self.valid[:2] = ahead
