"""`NStepBuffer`: a stream of steps in, one n-step transition for each of them out."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from envtools._data import checks, nest
from envtools._data.assembly import countable_chunk, origin_of
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.saving import StateDict, new_state, reading
from envtools._data.spec import owned
from envtools._data.transitions import Transitions
from envtools._table import gather, plans
from envtools._table.backlog import ONE_STEP, Backlog, Size
from envtools._table.schema import Flag, Schema
from envtools.buffers import _archive
from envtools.buffers._threads import Locked

_KIND = "NStepBuffer"
_VERSION = 1
_NO_STEPS = np.zeros(0, np.int64)


class _Waiting(NamedTuple):
    """The steps whose windows have not come out. It is replaced whole, in case of Ctrl-C."""

    backlog: Backlog
    held: np.ndarray = _NO_STEPS  # the indices of those that were found incomplete, rising
    unseen: int = 0  # from this index on, steps have not been looked at

    def steps(self) -> np.ndarray:
        unseen = np.arange(self.unseen, self.backlog.table.end, dtype=np.int64)
        return np.concatenate([self.held, unseen])

    def copy(self, room: Size = ONE_STEP) -> _Waiting:
        """Move the steps to the first rows of a new backlog, which has `room` for more."""
        steps = self.steps()
        rows = np.arange(len(steps), dtype=np.int64)
        return _Waiting(self.backlog.keeping(steps, room), rows, len(steps))


class NStepBuffer(Locked):
    """Turns steps into n-step transitions as they arrive: exactly one for each real step.

    A step is held back only until its window is complete, which is after `n` steps or at its
    episode's end. Chunks of several streams may be interleaved, and a gap in a stream counts as
    a truncation. Threads may share a buffer, and a copy goes on by itself.

    The first data fixes the structure, shapes and dtypes. Until `flush`, a stream that stops in
    mid-episode leaves up to `n - 1` steps of each lane in the buffer, and the buffer keeps room for
    about twice its largest chunk.

    Args:
        n: The most rewards that one transition sums.
        gamma: The discount for each step.

    Examples:
        >>> buffer = NStepBuffer(n=5, gamma=0.5)
        >>> episode = Chunk.from_episode([0, 1, 2, 3], [0, 0, 0], [1, 2, 4], terminated=True)
        >>> buffer.add(episode).reward
        array([3., 4., 4.], dtype=float32)
    """

    def __init__(self, n: int, gamma: float) -> None:
        super().__init__()
        self._n = min(checks.integer("n", n), 2**62)  # the kernels count in 64 bits
        self._gamma = checks.real("gamma", gamma)
        self._waiting: _Waiting | None = None  # the first data decides what it looks like
        self._step_lost = False  # an `add_step` was interrupted
        self._expected: Nest | None = None  # the last `add_step`'s `next_obs`, unless it ended

    @property
    def n(self) -> int:
        """The most rewards that one transition sums."""
        return self._n

    @property
    def gamma(self) -> float:
        """The discount for each step."""
        return self._gamma

    def __repr__(self) -> str:
        held = 0 if self._waiting is None else len(self._waiting.steps())
        return f"NStepBuffer(n={self._n}, gamma={self._gamma}, held={held})"

    def add(self, chunk: Chunk[Any]) -> Transitions:
        """Take in a chunk's valid rows.

        Args:
            chunk: `[T, N]`, with the structure, shapes and dtypes of the first data.

        Returns:
            The transitions that are now complete, of which there may be none. Within a lane they
            are in the order of their first steps.
        """
        chunk = countable_chunk("chunk", chunk)
        with self._lock:
            schema = self._waiting.backlog.schema if self._waiting else Schema.of_chunk(chunk)
            schema.check(chunk)
            waiting = self._with_room(schema, Size.of(chunk))
            waiting.backlog.add_chunk(chunk)
            if origin_of(chunk).last:  # the stream's end cuts its episodes, as a time limit would
                table = waiting.backlog.table
                last = waiting.backlog.linker.end_lanes(origin_of(chunk))["last"]
                table.steps["truncated"][last[last >= table.oldest] % table.capacity] = True
            return self._take(waiting, self._n)

    def add_step(
        self,
        obs: object,
        action: object,
        reward: SupportsFloat,
        next_obs: object,
        terminated: Flag,
        truncated: Flag,
        *,
        reset: Flag | None = None,
        extras: Mapping[str, object] | None = None,
    ) -> Transitions:
        """Take in one step of one environment. No argument has a batch axis.

        Args:
            obs: What the policy saw.
            action: What it did.
            reward: What that paid.
            next_obs: What `step` returned. At a termination, None or one that is not finite
                is stored as zeros.
            terminated: The episode ended here for good.
            truncated: The episode was cut here.
            reset: Whether a `reset()` in mid-episode came just before this step. By default, an
                `obs` that is not the last `next_obs` marks a gap, which no window crosses. False
                joins the two steps all the same, as for observations that are rescaled as you go.
                Rounding an observation to float32 makes no gap.
            extras: Other values to keep with the step.

        Returns:
            The transitions that are now complete, of which there may be none.
        """
        with self._lock:
            waiting = self._waiting
            schema = waiting.backlog.schema if waiting else Schema.of_step(obs, action, extras)
            step = schema.checked_step(
                obs, action, reward, next_obs, terminated, truncated, reset, extras
            )
            follows = not self._step_lost
            if follows and step.reset is None and self._expected is not None:
                pair = self._expected, step.obs
                follows = nest.identical(*pair) or not nest.jumps(*pair, lead=0)
            self._step_lost = True
            ended = step.terminated or step.truncated
            self._expected = None if ended else nest.apply(np.ndarray.copy, step.next_obs)
            waiting = self._with_room(schema, ONE_STEP)
            waiting.backlog.add_step(step, follows)
            result = self._take(waiting, self._n)
            self._step_lost = False
            return result

    def flush(self) -> Transitions:
        """Give up every step that is still held.

        Returns:
            Those steps, as shorter windows that bootstrap.
        """
        with self._lock:
            if self._waiting is None:  # with no data to go by, any kind of empty batch will do
                table = Backlog(Schema.of_step(0.0, 0, None)).table
                return gather.transitions(table, plans.windows(table, _NO_STEPS, 1, 1.0))
            result = self._take(self._waiting, 1)
            self._waiting = self._waiting.copy()  # which frees a large backlog
            return result

    def state_dict(self) -> StateDict:
        """Describe the steps that are held, for a checkpoint. The buffer stays as it is.

        Returns:
            Plain data, which `torch.save`, `pickle` and `json` take.
        """
        # Version 1 has the held steps, one run after another, each run ending in a flag:
        #
        #     structure   of `Chunk.from_arrays`' arguments, as in a replay file; None without data
        #     rows        how many steps there are
        #     leaves      each array, as base64 of its bytes, or as a list if it holds objects
        with self._lock:
            if self._waiting is None:
                return new_state(_KIND, _VERSION, structure=None)
            table = self._waiting.copy().backlog.table
        rows = np.arange(table.end, dtype=np.int64)
        links = table.field("next", rows)
        first = np.setdiff1d(rows, (rows + links)[links > 0])  # no link leads to these
        lengths = plans.reach(table, first, len(rows), one_episode=False)
        rows = plans.end_to_end(table, first, lengths)
        steps = table.steps[rows]
        arrays = {
            "obs": table.obs.take(steps["obs"]),
            "action": nest.take(table.action, rows),
            "reward": steps["reward"],
            "next_obs": table.obs.take(steps["next_obs"]),
            "terminated": steps["terminated"],
            "truncated": steps["truncated"] | ((steps["next"] == 0) & ~steps["terminated"]),
            "extras": nest.take(table.extras, rows),
        }
        structure = _archive.encode(arrays)
        leaves = [_encode(leaf) for leaf in nest.leaves(arrays)]
        return new_state(_KIND, _VERSION, structure=structure, rows=len(rows), leaves=leaves)

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Hold a checkpoint's steps, in place of any that are held now.

        Their episodes count as cut at the checkpoint, so no later step joins them. The next `add`,
        `add_step` or `flush` gives them out, as shorter windows that bootstrap.

        Args:
            state: The result of `state_dict`, in this release or an earlier one.
        """
        waiting = None
        with reading(state, _KIND, _VERSION) as saved:
            if saved["structure"] is not None:
                empty: Any = _archive.decode(saved["structure"])
                waiting = _Waiting(Backlog(Schema(empty["obs"], empty["action"], empty["extras"])))
            if waiting is not None and saved["rows"]:
                leaves = list(saved["leaves"])
                arrays = nest.apply(lambda like: _decode(leaves.pop(0), saved["rows"], like), empty)
                # Only the flags end a run: steps may have been joined with `reset=False`.
                reset = np.roll(arrays["terminated"] | arrays["truncated"], 1)
                chunk = Chunk.from_arrays(**arrays, reset=reset)
                waiting = waiting.copy(Size.of(chunk))
                waiting.backlog.add_chunk(chunk)
        with self._lock:
            self._waiting = waiting

    def __getstate__(self) -> dict[str, object]:
        with self._lock:
            waiting = self._waiting and self._waiting.copy()
            return {**vars(self), "_locks": None, "_waiting": waiting}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        super().__init__()

    def _with_room(self, schema: Schema, size: Size) -> _Waiting:
        waiting = self._waiting or _Waiting(Backlog(schema))
        if not waiting.backlog.has_room(size):
            waiting = waiting.copy(size)
        self._waiting = waiting
        return waiting

    def _take(self, waiting: _Waiting, least: int) -> Transitions:
        """Give out the windows that have ended, or that have `least` steps."""
        table = waiting.backlog.table
        complete, held = plans.split_windows(table, waiting.held, waiting.unseen, least)
        result = gather.transitions(table, plans.windows(table, complete, self._n, self._gamma))
        self._waiting = _Waiting(waiting.backlog, held, table.end)
        table.bounds[0] = held[0] if len(held) else table.end  # the rows before may be used again
        return result


def _encode(leaf: np.ndarray) -> str | list[object]:
    if leaf.dtype.hasobject:
        return owned(leaf).ravel().tolist()
    return base64.b64encode(leaf.tobytes()).decode()


def _decode(saved: Any, rows: int, model: np.ndarray) -> np.ndarray:
    if model.dtype.hasobject:
        flat = np.fromiter(saved, object)
    else:
        flat = np.frombuffer(base64.b64decode(saved, validate=True), model.dtype)
    return flat.reshape(rows, *model.shape[1:])
