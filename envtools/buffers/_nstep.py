"""`NStepBuffer`: a stream of steps in, one n-step transition for each of them out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from envtools._data import arrays, checks, nest
from envtools._data.boundary import Origin, new_stream
from envtools._data.chunk import Chunk, numpy_chunk
from envtools._data.nest import Nest
from envtools._data.sparse import Sparse
from envtools._data.transitions import Transitions
from envtools._lazy import LazyModule
from envtools.buffers._intake import Layout, one_outcome, stored_fields

_returns = LazyModule("envtools.returns._kernels")
_compiled = LazyModule("envtools.buffers._nstep_kernels")

# A batch of windows is a dict of the fields of `Transitions`. Those that are still open hold what
# they would be if cut off now, with sums in float64, and have a "lane" and its next "position".
Windows = dict[str, Nest]
_FIELDS = ("obs", "action", "reward", "discount", "next_obs", "num_steps", "extras")


class NStepBuffer:
    """Turns steps into n-step transitions as they arrive: exactly one for each real step.

    A step is held back only until its window is complete, which is after `n` steps or at its
    episode's end. Chunks of several streams may be interleaved, and a gap in a stream counts as
    a truncation.

    Examples:
        >>> buffer = NStepBuffer(n=5, gamma=0.5)
        >>> episode = Chunk.from_episode([0, 1, 2, 3], [0, 0, 0], [1, 2, 4], terminated=True)
        >>> buffer.add(episode).reward
        array([3., 4., 4.], dtype=float32)
    """

    def __init__(self, n: int, gamma: float) -> None:
        self._n = min(checks.integer("n", n), 2**62)  # the kernels count in 64 bits
        self._gamma = checks.real("gamma", gamma)
        self._layout: Layout | None = None
        self._open: dict[int, Windows] = {}  # by stream
        self._step_stream = new_stream()
        self._steps_added = 0

    @property
    def n(self) -> int:
        """The most rewards that one transition sums."""
        return self._n

    @property
    def gamma(self) -> float:
        """The discount for each step."""
        return self._gamma

    def __repr__(self) -> str:
        held = sum(len(windows["lane"]) for windows in self._open.values())
        return f"NStepBuffer(n={self._n}, gamma={self._gamma}, held={held})"

    def add(self, chunk: Chunk) -> Transitions:
        """Take in a chunk, and return the transitions that are now complete. There may be none.

        Within a lane, transitions come out in the order of their first steps.
        """
        chunk = numpy_chunk("chunk", chunk)
        layout = self._layout or Layout.of_chunk(chunk)
        layout.check(chunk)
        stream = chunk._origin.stream
        held, column, cut, untouched = _sort_out(self._open.get(stream), chunk)
        done, still_open = self._advance(chunk, layout, held, column)

        self._layout = layout
        self._open.pop(stream, None)
        if remaining := [part for part in (untouched, still_open) if part is not None]:
            self._open[stream] = _joined(remaining)
        return Transitions(**(done if cut is None else _joined([_closed(cut), done])))

    def add_step(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        reset: bool = False,
        extras: Mapping[str, Any] | None = None,
    ) -> Transitions:
        """Take in one step of one environment, and return the transitions now complete.

        Pass `reset=True` with the first step after a `reset()` in mid-episode, so that no window
        runs from the abandoned episode into the new one.
        """
        reward, terminated, truncated, reset = one_outcome(reward, terminated, truncated, reset)
        layout = self._layout or Layout.of_step(obs, action, extras)
        step = {
            "obs": layout.obs.copy(obs),
            "action": layout.action.copy(action),
            "reward": np.array(reward, np.float32),
            "terminated": np.array(terminated),
            "truncated": np.array(truncated),
            "reset": np.array(reset),
            "valid": np.array(True),
            "extras": layout.extras.copy({} if extras is None else extras),
        }
        successor = nest.apply(lambda x: x[None], layout.next_obs.copy(next_obs))
        origin = Origin(self._step_stream, np.arange(1), np.array([self._steps_added]), False)
        chunk = Chunk(
            **nest.apply(lambda x: x[None, None], step),
            state=None,
            _successors=Sparse(np.zeros((1, 1), np.int32), successor),
            _next_states=None,
            _origin=origin,
        )
        result = self.add(chunk)
        self._steps_added += 1
        return result

    def flush(self) -> Transitions:
        """Return every step that is still held, as a shorter window that bootstraps."""
        empty = self._layout.empty if self._layout else Layout.of_step(0.0, 0, None).empty
        sums = np.zeros(0, np.float32)
        nothing = {**empty, "next_obs": empty["obs"], "reward": sums, "discount": sums}
        nothing["num_steps"] = np.zeros(0, np.int64)
        result = nest.concatenate([_closed(part) for part in (nothing, *self._open.values())])
        self._open = {}
        return Transitions(**result)

    def _advance(
        self, chunk: Chunk, layout: Layout, held: Windows | None, column: np.ndarray
    ) -> tuple[Windows, Windows | None]:
        """Return the windows that `chunk` completes, and those that it leaves open."""
        shape, origin = chunk.shape, chunk._origin
        window = np.empty(shape), np.empty(shape), np.empty(shape, np.int64)
        steps = chunk.reward, chunk.terminated, chunk.truncated
        _returns.windows(*steps, chunk.reset, chunk.valid, self._gamma, None, self._n, *window)

        most = len(column) + chunk.reward.size
        places, sums = np.empty((4, most), np.int64), np.empty((2, most))
        if held is None:
            carried = np.zeros(0), np.zeros(0), column
        else:
            carried = held["reward"], held["discount"], held["num_steps"]
        own, kept = chunk._successors
        num_done, num_open = _compiled.advance(
            *steps, chunk.valid, origin.last, self._gamma, self._n, *window, column, *carried,
            own, len(nest.leaves(kept)[0]), places, sums, np.empty(shape[1], np.int64),
        )  # fmt: skip

        data = {**stored_fields(chunk), "next_obs": chunk.obs}
        other = {**(held or layout.empty), "next_obs": kept}
        done = _gather(data, other, places[:, :num_done], sums[:, :num_done].astype(np.float32))
        if not num_open:
            return done, None
        places, sums = places[:, : -num_open - 1 : -1].copy(), sums[:, : -num_open - 1 : -1].copy()
        waiting = _gather(data, other, places, sums)
        waiting["lane"] = origin.lanes[places[3]]
        waiting["position"] = (origin.position + chunk.valid.sum(axis=0))[places[3]]
        return done, waiting


def _sort_out(
    held: Windows | None, chunk: Chunk
) -> tuple[Windows | None, np.ndarray, Windows | None, Windows | None]:
    """Split a stream's open windows by what `chunk` means for them.

    Returns those that carry on in it, their columns there, those that it cuts off, and those
    whose lane it says nothing about.
    """
    if held is None:
        return None, np.arange(0), None, None
    origin, lane = chunk._origin, held["lane"]
    column_of = np.full(max(lane.max(), origin.lanes.max()) + 1, -1)
    column_of[origin.lanes] = np.arange(len(origin.lanes))
    column = column_of[lane]
    present = column >= 0
    expected = np.full(len(origin.lanes), -1)
    expected[column[present]] = held["position"][present]
    carries_on = present & origin.follows(expected, chunk.valid, chunk.reset)[column]
    if carries_on.all():
        return held, column, None, None
    cut = present & ~carries_on & (chunk.valid.any(axis=0)[column] | origin.last)

    def part(mask: np.ndarray) -> Windows | None:
        return nest.take(held, mask.nonzero()[0]) if mask.any() else None

    return part(carries_on), column[carries_on], part(cut), part(~(carries_on | cut))


def _gather(data: Windows, other: Windows, places: np.ndarray, sums: np.ndarray) -> Windows:
    """Copy out some windows' data, from the chunk's `data` or, at negative places, from `other`."""
    result = {"reward": sums[0], "discount": sums[1], "num_steps": places[2].copy()}
    sources, successors = _copier(places[0]), _copier(places[1])
    for name, field in data.items():
        result[name] = nest.apply(successors if name == "next_obs" else sources, field, other[name])
    return result


def _copier(index: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    outside = (index < 0).nonzero()[0]
    rows = index[outside]

    def copy(grid: np.ndarray, other: np.ndarray) -> np.ndarray:
        out = arrays.cells(grid).take(index, 0, mode="clip")
        if len(rows):
            out[outside] = other.take(rows, 0)
        return out

    return copy


def _closed(windows: Windows) -> Windows:
    sums = {name: windows[name].astype(np.float32) for name in ("reward", "discount")}
    return {**{name: windows[name] for name in _FIELDS}, **sums}


def _joined(parts: list[Windows]) -> Windows:
    return parts[0] if len(parts) == 1 else nest.concatenate(parts)
