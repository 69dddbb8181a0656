"""The recorders of envs, which turn resets and steps of all lanes at once into chunks."""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.utils import EzPickle
from gymnasium.vector import AutoresetMode, VectorEnv

from envtools._data import checks, nest
from envtools._data.assembly import origin_of
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.spec import Shape, Spec, owned, spec_of
from envtools._envs.conversion import Converter, reset_result
from envtools._envs.decoder import Decoder
from envtools._envs.dialect import StepResult, VectorStep
from envtools._envs.info import InfoColumns, InfoKeys
from envtools._recording.open_chunk import ONLY_LANE, OpenChunk
from envtools._recording.policy import Arrays
from envtools._recording.source import ChunkSource, OnChunk


class LockstepRecorder(ChunkSource):
    """Fills one chunk at a time. A subclass adds `record`, and its owner calls the env:

        recorder.in_sync = False
        recorder.restart(env.reset()[0])
        while ...:
            recorder.annotate(extras, state, next_state)  # on every step, or on none
            recorder.act(action)
            recorder.record(env.step(action))
            while recorder.chunks:
                learn(recorder.chunks.popleft())

    An error or Ctrl-C may strike anywhere in that loop. Two rules keep every row right:

    - `in_sync` is False from before the env is called until its result has been recorded. Until a
      reset sets it again no step is accepted, so no episode runs across a step that was missed.
    - One assignment makes a step count: to `OpenChunk.rows`, or to `_open` if it fills the chunk.
      A finished chunk leaves only after that, so Ctrl-C may lose it, but cannot give it twice.

    Args:
        converter: Brings observations to their space.
        action_space: The space of one lane's action.
        length: The rows in each chunk.
        lead: The batch shape in which values arrive: `(N,)`, or `()` from a single env.
        info_keys: What to record of each step's info.
        on_chunk: Takes each finished chunk.
        env: Looked at only to learn whether its copies keep their state.

    Attributes:
        in_sync: The recorder knows where every lane is, and the env can be stepped.
        env_was_rebuilt: This is a copy, whose env came back fresh and has not been reset since.
    """

    def __init__(
        self,
        converter: Converter,
        action_space: spaces.Space[Any],
        length: int,
        lead: Shape,
        info_keys: InfoKeys,
        on_chunk: OnChunk | None,
        env: object,
    ) -> None:
        super().__init__(on_chunk)
        self.length = length = checks.integer("length", length)
        self.num_lanes = lead[0] if lead else 1
        self.converter = converter
        self.obs_spec = converter.spec(lead)
        self.action_spec = spec_of("action", action_space, lead)
        self.in_sync = False
        self.env_was_rebuilt = False
        self._open = OpenChunk(
            position=np.zeros(self.num_lanes, np.int64),
            obs=self.obs_spec.zeros(length, self.num_lanes),
            action=self.action_spec.zeros(length, self.num_lanes),
            reward=np.zeros((length, self.num_lanes), np.float32),
            info=InfoColumns(info_keys, length, self.num_lanes),
        )
        self.info_keys = self._open.info.keys
        self._lead = lead
        self._copies_rebuild_env = _holds_ezpickle(env)
        self._annotation_specs: dict[str, Spec] = {}  # of the parts that the first step had
        self._annotation: dict[str, Nest] | None = None  # for the open row

        self._expect(self._open)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if self._copies_rebuild_env:
            self.in_sync = False
            self.env_was_rebuilt = True

    @property
    def row(self) -> int:
        """The open row, which is also the number of complete rows in the open chunk."""
        return self._open.rows

    @property
    def steps(self) -> int:
        """The valid steps recorded so far, over all lanes."""
        chunk = self._open
        return int(chunk.position.sum() + np.count_nonzero(chunk.valid[: chunk.rows]))

    @property
    def episode_starts(self) -> np.ndarray:
        """A view of the mask of the lanes in which the coming step is an episode's first."""
        return self._open.reset[self._open.rows]

    def annotate(self, extras: Any, state: object, next_state: object) -> None:
        """Check and copy the policy's outputs for the coming step.

        The first step's annotation fixes the parts, shapes and dtypes of all later ones.
        """
        if isinstance(extras, (dict, Mapping)) and not extras:
            extras = None
        given = {"extras": extras, "state": state, "next_state": next_state}
        given = {name: value for name, value in given.items() if value is not None}
        specs = self._annotation_specs
        if self._open.rows == 0 and not self._open.position.any():  # the first step
            checks.instance("extras", extras, Mapping | None, "a dict")
            if shared := [key for key in extras or () if key in self.info_keys]:
                raise ValueError(f"extras and info_keys both have {shared}; rename the extras")
            if state is None and next_state is not None:
                raise ValueError("next_state was given without state; pass both, or state alone")
            specs = {} if extras is None else {"extras": spec_of("extras", extras, self._lead)}
            for name in given.keys() - {"extras"}:  # two alike, with a lane axis in any env
                specs[name] = spec_of(name, state, (self.num_lanes,))
        if given.keys() != specs.keys():
            raise ValueError(
                f"{min(given.keys() ^ specs.keys())} must be given on every step or on none: "
                f"earlier steps had {list(specs)}, and this one has {list(given)}"
            )
        self._annotation = {name: specs[name].copy(value) for name, value in given.items()}
        self._annotation_specs = specs

    def act(self, action: object) -> None:
        """Check and copy the action, just before the env gets it and may change it."""
        if not self.in_sync:
            raise ResetNeeded(
                "call reset() before the first step, after a single env's episode has ended, after "
                "a call that raised, and on a copy whose env has lost its state, as those of "
                "MuJoCo, Box2D and ALE do"
            )
        if self._annotation is None and self._annotation_specs:
            self.annotate(None, None, None)  # this raises, and names what was forgotten
        chunk = self._open
        self.action_spec.write(chunk.action, chunk.rows, action)
        self.in_sync = False

    def restart(
        self, obs: object, mask: np.ndarray | None = None, filler: np.ndarray | None = None
    ) -> None:
        """Begin new episodes, and truncate those still running.

        Args:
            obs: The observations of all lanes.
            mask: The lanes that have been reset, or None for all.
            filler: The lanes that will spend the coming step on a reset all the same.
        """
        chunk = self._open
        row = chunk.rows
        chunk.clear_open_row()
        some_running = np.count_nonzero(chunk.reset[row]) < self.num_lanes
        if some_running and row > 0:
            chunk.truncate(mask)
        self.obs_spec.write(chunk.obs, row, obs)
        if some_running:
            lanes = slice(None) if mask is None else mask
            chunk.valid[row, lanes] = True
            chunk.reset[row, lanes] = True
        if filler is not None:
            chunk.reset[row, filler] = False
            chunk.valid[row, filler] = False
        self._annotation = None  # it was made for observations that are now gone
        self.env_was_rebuilt = False
        self.in_sync = True

    def flush(self) -> None:
        """Finish the open chunk early, if it has any rows. Its open row moves to the next one."""
        chunk = self._open
        rows = chunk.rows
        if rows == 0:
            return
        chunk.clear_open_row()
        # Between SB3's `step_async` and `step_wait`, the open row has its action already.
        self._finish(rows, chunk.from_open_row(), in_sync=self.in_sync)

    def held_chunks(self) -> list[Chunk]:
        """Return all rows that nobody has taken, as if the stream ended here.

        This changes nothing, so a signal handler may call it in the middle of any other method.
        """
        chunks = list(self.chunks)
        if self._open.rows > 0:
            rest = copy.deepcopy(self._open)
            rest.clear_open_row()
            chunk = rest.to_chunk(rest.rows, nest.view(rest.obs, rest.rows), self._stream())
            if chunk is not None:
                chunks.append(chunk)
        if chunks:
            chunks[-1] = chunks[-1]._with(_origin=origin_of(chunks[-1])._replace(last=True))
        return chunks

    def resume(self, held: list[Chunk]) -> None:
        """Forget all that was recorded, and begin a new stream behind an earlier `held_chunks`."""
        self.in_sync = False
        self._open = self._open.following(0)
        self._open.position[:] = 0
        self._streams = {}
        self.chunks = deque(held)

    def _commit(self, next_obs: object, *, any_ended: bool, in_sync: bool) -> None:
        """Complete the open row, whose reward and flags have been written."""
        chunk = self._open
        rows = chunk.rows + 1
        if self._annotation is not None:
            chunk.annotate(self._annotation, self._annotation_specs, any_ended=any_ended)
            self._annotation = None
        if rows < self.length:
            self.obs_spec.write(chunk.obs, rows, next_obs)
            chunk.rows = rows
            self.in_sync = in_sync
        else:
            following = chunk.following(rows)
            self.obs_spec.write(following.obs, 0, next_obs)
            self._finish(rows, following, in_sync=in_sync)

    def _finish(self, rows: int, following: OpenChunk, *, in_sync: bool) -> None:
        """Close the open chunk after so many rows, go on with `following`, and hand it over."""
        # Out of sync, as `to_chunk` pads over the action of a step that may be under way.
        self.in_sync = False
        chunk = self._open.to_chunk(rows, nest.view(following.obs, 0), self._stream())
        self._open = following
        self.in_sync = in_sync
        if chunk is not None:
            self._hand_over(chunk, stacklevel=6)


class SingleRecorder(LockstepRecorder):
    """Records one env, which never resets by itself."""

    def record(self, result: tuple[Any, ...]) -> None:
        """Record what the env's `step` returned."""
        obs, reward, terminated, truncated, info = self.converter.step(result, 0)
        chunk = self._open
        row = chunk.rows
        chunk.reward[row, 0] = reward
        if self.info_keys:
            chunk.info.write(row, chunk.valid[row], [([info or {}], ONLY_LANE)])
        ended = terminated or truncated
        if ended:
            chunk.terminated[row, 0] = terminated
            chunk.truncated[row, 0] = truncated
            final_obs = self.obs_spec.zeros(1)
            self.obs_spec.write(final_obs, 0, obs)
            chunk.successors.keep(row, ONLY_LANE, final_obs)
            chunk.reset[row + 1] = True
        self._commit(obs, any_ended=ended, in_sync=not ended)


class VectorRecorder(LockstepRecorder):
    """Records a vector env of any dialect, in any autoreset mode, as its decoder reads it."""

    def __init__(
        self,
        decoder: Decoder,
        action_space: spaces.Space[Any],
        length: int,
        info_keys: InfoKeys = (),
        on_chunk: OnChunk | None = None,
        env: object = None,
    ) -> None:
        lead = (decoder.num_lanes,)
        super().__init__(decoder.converter, action_space, length, lead, info_keys, on_chunk, env)
        self.decoder = decoder
        decoder.dialect.check_setup(decoder.mode, self.info_keys)

    def copy_obs(self) -> Nest:
        """Return a copy of the observations that the coming step starts from, `[N, ...]`."""
        return nest.apply(owned, nest.view(self._open.obs, self._open.rows))

    def reset(
        self, env: VectorEnv, seed: Any, options: dict[str, Any] | None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset a Gymnasium vector env, or the lanes of `options["reset_mask"]`, and record it."""
        mask = None
        if options is not None and "reset_mask" in options:  # read now: the env pops it
            mask = checks.flags("reset_mask", options["reset_mask"], (self.num_lanes,)).copy()
            if not self.in_sync and not mask.all():
                raise ResetNeeded("call reset() on all lanes before resetting some of them")
        if not self.in_sync:
            self.decoder.find_pending_autoresets()
        if mask is None or mask.any():  # an env that refuses an empty mask has moved no lane
            self.in_sync = False
        result = env.reset(seed=seed, options=options)
        reset_result(result, None)
        obs = self.obs_spec.convert(result[0])
        if mask is not None and not self.decoder.dialect.is_trusted:
            # Gymnasium's native CartPole, for one, ignores the mask and resets every lane.
            mask |= nest.differs(obs, nest.view(self._open.obs, self.row))
        self.decoder.after_reset(result[1], mask)
        next_step = self.decoder.mode is AutoresetMode.NEXT_STEP
        self.restart(obs, mask, filler=self.decoder.waiting if next_step else None)
        return result

    def act(self, action: object, env_action: object = None) -> None:
        """Check and copy `action`. The env is about to get it, or `env_action` in its place."""
        LockstepRecorder.act(self, action)
        self.in_sync = True  # if the decoder refuses the step, nothing has moved
        self.decoder.before_step(action if env_action is None else env_action)
        self.in_sync = False

    def record(self, result: StepResult) -> VectorStep:
        """Record what the env's `step` returned, and return it decoded."""
        step = self.decoder.decode(result)
        chunk = self._open
        row = chunk.rows
        chunk.reward[row] = step.reward
        if self.info_keys:
            chunk.info.write(row, chunk.valid[row], self.decoder.info_sources(step))
        if step.ended is not None:
            chunk.terminated[row] = step.terminated
            chunk.truncated[row] = step.truncated
        if step.final_obs is not None:
            chunk.successors.keep(row, step.ended_lanes, step.final_obs)
        if step.restarted is not None:
            chunk.reset[row + 1] = step.restarted
        if step.waiting is not None:  # filler follows, unless a reset comes first
            chunk.valid[row + 1] = ~step.waiting
        self._commit(step.obs, any_ended=step.ended is not None, in_sync=True)
        return step


class RecordingMethods:
    """The public methods of every recording wrapper.

    A wrapper keeps all of its state in `_recorder`. So a shallow copy, which steps the same env,
    shares the recording too, and the recorder alone decides what a deep copy keeps.
    """

    _recorder: LockstepRecorder

    def annotate(
        self,
        extras: Mapping[str, object] | None = None,
        state: Arrays | None = None,
        next_state: Arrays | None = None,
    ) -> None:
        """Attach the policy's outputs to the coming step. Do it for every step, or for none.

        Args:
            extras: `[N, ...]` values such as log-probabilities. The keys, shapes and dtypes stay
                those of the first step.
            state: `[N, ...]`, the recurrent state that the policy was given.
            next_state: `[N, ...]`, the state that it returned, which `Chunk.next_value` needs.
        """
        self._recorder.annotate(extras, state, next_state)

    def pop_chunks(self) -> list[Chunk]:
        """Take the finished chunks that no `on_chunk` has taken.

        Returns:
            The `[length, N]` chunks, oldest first. The wrapper forgets them.
        """
        return self._recorder.pop_chunks()

    def flush(self) -> None:
        """Finish the open chunk now, padded to `length`. Episodes carry on in the next one."""
        self._recorder.flush()

    def close(self, **kwargs: Any) -> None:
        """Flush the open chunk and close the env.

        Args:
            **kwargs: Passed to the env.
        """
        try:
            self.flush()
        finally:
            super().close(**kwargs)  # type: ignore[misc]  # the wrapper's other base has it


def _holds_ezpickle(env: object) -> bool:
    """Tell whether this env, or one inside it, is made anew by a copy or a pickle.

    Gymnasium's `EzPickle` saves only the constructor's arguments, so a step of such a copy does not
    follow from the last observation that was recorded.
    """
    parts = [env]
    seen = set()
    while parts:
        part = parts.pop()
        if getattr(type(part), "__getstate__", None) is EzPickle.__getstate__:
            return True
        if id(part) not in seen:
            seen.add(id(part))
            # A wrapper holds an env, and a vector env a list of them. Whatever can step is one.
            for value in getattr(part, "__dict__", {}).values():
                members = value if isinstance(value, (list, tuple)) else [value]
                parts += itertools.takewhile(lambda item: hasattr(type(item), "step"), members)
    return False
