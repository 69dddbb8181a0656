"""The arrays of the chunk that is being recorded."""

from __future__ import annotations

from typing import Any

import numpy as np

from envtools._data import assembly, nest
from envtools._data.boundary import Origin, SparseBuilder
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.spec import Spec
from envtools._envs.info import InfoColumns

ONLY_LANE = np.arange(1, dtype=np.int64)  # the lanes of a chunk that has just one


class OpenChunk:
    """A chunk in the making. Steps are written straight into the arrays that it will own.

        row       0 ... rows - 1    rows                     rows + 1 ...
                  complete          open: its obs, reset     not yet written
                                    and valid are known

    A step fills in the open row, and then `obs`, `reset` and `valid` of the row after it. It counts
    only once `rows` has gone up, so a step that fails half-way leaves the complete rows as they
    were. The chunk is never full: the step that fills it also opens the `following` one.

    `obs`, `action` and `reward` are `[length, N, ...]`. A single env's values have no lane axis,
    and are broadcast into their row.

    Attributes:
        position: `[N]`, each lane's valid steps in the chunks before this one.
        rows: How many rows are complete, which is also the index of the open row.
        successors: The `next_obs` of the cells where that is not the next row's `obs`.
    """

    def __init__(
        self, position: np.ndarray, obs: Nest, action: Nest, reward: np.ndarray, info: InfoColumns
    ) -> None:
        length, num_lanes = reward.shape
        self.position = position
        self.rows = 0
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
        self._state: Nest | None = None  # the recurrent state that enters row 0
        self._next_states = SparseBuilder(length, num_lanes)  # for the cells that bootstrap
        # The states after the last complete row and after the open one, each at `row % 2`.
        self._latest_states: list[Nest | None] = [None, None]

    def annotate(self, parts: dict[str, Nest], specs: dict[str, Spec], *, any_ended: bool) -> None:
        """Write the policy's outputs to the open row, after its flags.

        Args:
            parts: Copies of whichever of `extras`, `state` and `next_state` the steps have.
            specs: The spec of each part.
            any_ended: The open row has a flag.
        """
        row = self.rows
        if row == 0:
            self._extras = specs["extras"].zeros(*self.reward.shape) if "extras" in specs else {}
            self._state = parts.get("state")
        if "extras" in parts:
            nest.put(self._extras, row, parts["extras"])
        self._latest_states[row % 2] = parts.get("next_state")
        if any_ended:
            self._keep_next_state(row, self.truncated[row].nonzero()[0])

    def clear_open_row(self) -> None:
        """Undo whatever a failed step wrote that the next step might not overwrite."""
        row = self.rows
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
        self.successors.keep(last, lanes, nest.take(nest.view(self.obs, last + 1), lanes))
        running = (cut & ~(self.terminated[last] | self.truncated[last])).nonzero()[0]
        self._keep_next_state(last, running)
        self.truncated[last, running] = True

    def following(self, rows: int) -> OpenChunk:
        """Return the chunk that carries on after so many rows. Its first `obs` is yet to come."""
        valid = self.valid[:rows]
        steps = rows if valid.all() else valid.sum(axis=0, dtype=np.int32)
        result = OpenChunk(
            position=self.position + steps,
            obs=nest.apply(np.empty_like, self.obs),
            action=nest.apply(np.empty_like, self.action),
            reward=np.empty_like(self.reward),
            info=self.info.renewed(),
        )
        result.reset[0] = self.reset[rows]
        result.valid[0] = self.valid[rows]
        return result

    def from_open_row(self) -> OpenChunk:
        """Return the chunk that carries on from the open row, with its `obs` and `action`."""
        result = self.following(self.rows)
        nest.put(result.obs, 0, nest.view(self.obs, self.rows))
        nest.put(result.action, 0, nest.view(self.action, self.rows))
        return result

    def to_chunk(self, rows: int, next_obs: Nest, stream: int) -> Chunk | None:
        """Give the arrays away as a finished chunk.

        Args:
            rows: The rows to keep. The rest becomes padding.
            next_obs: `[N, ...]`, the observations that follow the last of them.
            stream: The id of the stream that the chunk belongs to.

        Returns:
            The chunk, or None if all of it is filler.
        """
        length, num_lanes = self.terminated.shape
        valid = self.valid[:length].copy()
        valid[rows:] = False
        if not valid.any():
            return None
        self.reward[~valid] = 0
        if rows < length:
            # Zeros may lie outside a space, so the padding repeats real observations and actions.
            nest.put(self.obs, slice(rows, None), next_obs)
            nest.put(self.action, slice(rows, None), nest.view(self.action, rows - 1))

        # No row follows the last, so each of its lanes needs what a bootstrap reads.
        successors = self.successors.build(rows - 1, next_obs)
        next_states = None
        if (last_state := self._latest_states[(rows - 1) % 2]) is not None:
            next_states = self._next_states.build(rows - 1, last_state)
        return assembly.assemble(
            obs=self.obs,
            action=self.action,
            reward=self.reward,
            terminated=self.terminated,
            truncated=self.truncated,
            reset=self.reset[:length] & valid,
            valid=valid,
            extras={**self._extras, **self.info.as_extras()},
            state=self._state,
            successors=successors,
            next_states=next_states,
            origin=Origin(stream, np.arange(num_lanes, dtype=np.int64), self.position, False),
        )

    def _keep_next_state(self, row: int, lanes: np.ndarray) -> None:
        state = self._latest_states[row % 2]
        if state is not None and len(lanes):
            self._next_states.keep(row, lanes, nest.take(state, lanes))
