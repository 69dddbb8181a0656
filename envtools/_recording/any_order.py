"""`Recorder`: chunks from lanes that come and go, and move in any order."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any, SupportsFloat

import numpy as np

from envtools._data import arrays, checks, nest
from envtools._data.chunk import Chunk
from envtools._data.spec import ArraySpec, Spec, spec_of
from envtools._envs.info import InfoColumns
from envtools._recording.open_chunk import ONLY_LANE, OpenChunk
from envtools._recording.source import ChunkSource, OnChunk

_REWARD = ArraySpec("reward", (), (), np.float32)


@dataclasses.dataclass
class _Track:
    """A stream of `[length, 1]` chunks, which serves one episode after another, of any lane.

    Until a chunk is finished, its `action` is the pair `(action, extras)`: the two arrive together,
    and wait together in the open row for their outcome.
    """

    number: int
    open: OpenChunk
    specs: tuple[Spec, Spec, Spec]  # of obs, action and extras; all tracks have the same


class Recorder(ChunkSource):
    """Record steps that do not come from a lockstep env: turns, deaths, async pools, robots, logs.

    One call of `add` says: this lane was paid `reward`, now sees `obs`, and does `action`. So each
    call completes the step that the lane's call before it began:

        call     obs   reward    ending   action        step
        1        s0    ignored   -        a0
        2        s1    r0        -        a1            s0, a0, r0, s1
        3        s2    r1        yes      not needed    s1, a1, r1, s2, which ends the episode

    Chunks are `[length, 1]`, and run across episodes. An episode that begins takes over the open
    chunk of one that has ended, whatever its lane, so a lane that never returns holds no memory.
    To know whose step a row is, pass that in `extras`.

    Only an ending ends an episode. So before you reset a lane in mid-episode, pass `truncated=True`
    with its last observation and reward. Call a recorder from one thread at a time. Its copies and
    forks are streams of their own, as those of `RecordChunks` are.

    Args:
        length: The rows in each chunk.
        on_chunk: Called with each chunk, during the call that fills it. Without it, chunks wait
            for `pop_chunks`, as do those of a deep copy of the recorder.

    Examples:
        >>> recorder = Recorder(2)
        >>> recorder.add("x", 10, 0.0, False, False, action=1)
        >>> recorder.add("o", 20, 0.0, False, False, action=0)
        >>> recorder.add("x", 11, 0.5, False, False, action=1)
        >>> recorder.add("x", 12, 1.0, True, False)
        >>> (chunk,) = recorder.pop_chunks()
        >>> chunk.obs[:, 0].tolist(), chunk.reward[:, 0].tolist(), chunk.next_obs[:, 0].tolist()
        ([10, 11], [0.5, 1.0], [11, 12])
    """

    def __init__(self, length: int, *, on_chunk: OnChunk | None = None) -> None:
        super().__init__(on_chunk)
        self._length = checks.integer("length", length)
        self._tracks: list[_Track] = []
        self._running: dict[Hashable, _Track] = {}  # by lane
        self._free: deque[_Track] = deque()  # taken in turn, so that no steps are left waiting

    def __copy__(self) -> Recorder:
        return self  # two that shared their open chunks would have to be one stream

    def add(
        self,
        lane: Hashable,
        obs: object,
        reward: SupportsFloat | None,
        terminated: bool | int | np.bool_,
        truncated: bool | int | np.bool_,
        action: object = None,
        *,
        extras: Mapping[str, object] | None = None,
    ) -> None:
        """Copy in what one lane was paid, sees and does. No argument has a batch axis.

        The first action's call fixes the structure, shapes and dtypes of `obs`, `action` and
        `extras`, so where floats follow, begin with `0.0` and not `0`. A call that is refused
        changes nothing. Mend it and make it again, as skipping it would skip a step.

        Args:
            lane: Any hashable, such as an agent's name. Its first call, or its first after an
                ending, begins an episode. If that call is an ending too, nothing is recorded.
            obs: What the lane sees now. At a termination, None or one that is not finite is
                stored as zeros. A truncation needs the real one.
            reward: All that it was paid since its last call. Ignored where an episode begins.
            terminated: The episode has ended for good.
            truncated: The episode is cut here.
            action: What the lane does on seeing `obs`. Ignored at an ending.
            extras: Values to keep with that action, such as its log-probability. Likewise.
        """
        try:
            track = self._running.get(lane)
            terminated = checks.flag("terminated", terminated)
            truncated = checks.flag("truncated", truncated)
            ended = terminated or truncated
            if obs is None and not terminated and (track is not None or not ended):
                raise TypeError("obs may be None only at a termination, as a learner would read it")
            if action is None and not ended:
                raise TypeError("action may be None only at an ending")
            extras = {} if extras is None else extras
            if track is None:
                if not ended:
                    self._begin(lane, obs, action, extras)
                return

            # Nothing that is written here counts until `rows` goes up.
            chunk = track.open
            row = chunk.rows
            _REWARD.write(chunk.reward[:, 0], row, reward)
            is_full = row + 1 == self._length
            following = chunk.following(row + 1) if is_full else chunk
            next_row = 0 if is_full else row + 1
            if not ended:
                _write(track.specs, following, next_row, obs, action, extras)
            else:
                spec = track.specs[0]
                final = spec.zeros() if obs is None else spec.copy(obs)
                final = nest.view(nest.finite_finals(final, terminated), None)
        except (TypeError, ValueError, OverflowError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"lane {checks.brief(lane)}: {error}") from None

        if ended:
            del self._running[lane]
            chunk.terminated[row, 0] = terminated
            chunk.truncated[row, 0] = truncated
            chunk.successors.keep(row, ONLY_LANE, final)
            nest.put(following.obs, next_row, final)  # for any padding
        if is_full:
            finished = self._finish(track, row + 1, following)
        else:
            chunk.rows = next_row
        if ended:
            self._free.append(track)
        if is_full:  # last, so that all is in order if `on_chunk` raises
            self._hand_over(finished, stacklevel=3)

    def flush(self) -> None:
        """Finish every open chunk now, padded to `length`. Episodes carry on in the next ones.

        A running lane's latest action is no step yet, and waits for the lane's next call.
        """
        for track in (*self._free, *self._running.values()):
            if rows := track.open.rows:
                finished = self._finish(track, rows, track.open.from_open_row())
                self._hand_over(finished, stacklevel=3)

    def _begin(self, lane: Hashable, obs: object, action: object, extras: object) -> None:
        """Open an episode's first row, on a free track or a new one."""
        if arrays.is_tensor(lane):
            raise TypeError("a tensor is hashed by its identity; pass lane.item()")
        track = self._free[0] if self._free else self._new_track(obs, action, extras)
        chunk = track.open
        _write(track.specs, chunk, chunk.rows, obs, action, extras)
        chunk.reset[chunk.rows] = True
        if self._free:
            self._free.popleft()
        else:
            self._tracks.append(track)
        self._running[lane] = track

    def _new_track(self, obs: object, action: object, extras: object) -> _Track:
        """Make a track like the others, or the first one for the likes of these values."""
        if self._tracks:
            specs = self._tracks[0].specs
        else:
            checks.instance("extras", extras, Mapping, "a dict")
            specs = (
                spec_of("obs", obs, ()),
                spec_of("action", action, ()),
                spec_of("extras", extras, ()),
            )
        length = self._length
        chunk = OpenChunk(
            position=np.zeros(1, np.int64),
            obs=specs[0].zeros(length, 1),
            action=(specs[1].zeros(length, 1), specs[2].zeros(length, 1)),
            reward=np.zeros((length, 1), np.float32),
            info=InfoColumns((), length, 1),
        )
        if not self._tracks:
            self._expect(chunk)
        return _Track(len(self._tracks), chunk, specs)

    def _finish(self, track: _Track, rows: int, following: OpenChunk) -> Chunk:
        """Return a track's open chunk, closed after so many rows, and go on with `following`."""
        closed, track.open = track.open, following
        # A stream's id is 128 random bits, so the ids next to it are nobody else's either.
        chunk = closed.to_chunk(rows, nest.view(following.obs, 0), self._stream() ^ track.number)
        assert chunk is not None
        action, extras = chunk.action
        return chunk._with(action=action, extras=extras)


def _write(
    specs: tuple[Spec, ...], chunk: Any, row: int, obs: object, action: object, extras: object
) -> None:
    """Check what a lane sees and does, and copy it to a row of an open chunk."""
    try:
        specs[0].write(chunk.obs, row, obs)
        specs[1].write(chunk.action[0], row, action)
        specs[2].write(chunk.action[1], row, extras)
    except ValueError as error:
        raise ValueError(
            f"{error}. The recorder's first step fixed the keys, shapes and dtypes, so use "
            "one recorder for each kind of agent, and where floats follow, begin with 0.0, not 0"
        ) from None
