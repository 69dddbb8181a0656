"""The recorder: it turns resets and steps into chunks, and never calls an environment."""

from __future__ import annotations

import copy
import os
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv

from envtools._data import checks, nest
from envtools._data.assembly import origin_of
from envtools._data.boundary import new_stream
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.spec import Shape, owned
from envtools._envs import conversion
from envtools._envs.conversion import Converter
from envtools._envs.decoder import Decoder, OverwriteWatch, VectorStep
from envtools._envs.dialect import StepResult
from envtools._envs.info import InfoColumns, InfoKeys, InfoSource
from envtools._envs.modes import probe_pending_autoreset
from envtools._envs.spaces import space_spec
from envtools._recording.chunk_queue import ChunkQueue, OnChunk
from envtools._recording.open_chunk import Annotation, AnnotationSpec, OpenChunk, annotation_spec

_ONLY_LANE = np.arange(1)


class Recorder:
    """Fills one chunk at a time. A step is `act`, then the env's step, then a subclass's `record`.

    An exception, Ctrl-C included, may strike between any two statements. Three rules make that
    harmless:

    - `in_sync` is False from before the env is called until its result has been recorded. Until a
      reset sets it again no step is accepted, so no episode runs across a step that was missed.
    - One assignment makes a step count, to `OpenChunk.rows`.
    - One assignment finishes a chunk, to `_open`. All the work before it can be done twice, and
      `finish_if_full` does it again if need be.

    Attributes:
        chunks: The finished chunks. Call `finish_if_full` before taking any.
        in_sync: The recorder knows where every lane is, and the env can be stepped.
        env_was_rebuilt: It is out of sync only because its env was copied without its state.
    """

    def __init__(
        self,
        converter: Converter,
        action_space: spaces.Space[Any],
        length: int,
        lead: Shape,
        info_keys: InfoKeys,
        on_chunk: OnChunk | None,
    ) -> None:
        """`lead` is the batch shape in which values arrive: `(N,)`, or `()` from a single env."""
        self.length = length = checks.integer("length", length)
        self.num_lanes = lead[0] if lead else 1
        self.converter = converter
        self.obs_spec = converter.spec(lead)
        self.action_spec = space_spec("action", action_space, lead)
        self.chunks = ChunkQueue(on_chunk)
        self.in_sync = False
        self.env_was_rebuilt = False
        self._open = OpenChunk(
            number=0,
            position=np.zeros(self.num_lanes, np.int64),
            obs=self.obs_spec.zeros(length, *lead),
            action=self.action_spec.zeros(length, *lead),
            reward=np.zeros((length, *lead), np.float32),
            info=InfoColumns(info_keys, length, self.num_lanes),
        )
        self.info_keys = self._open.info.keys
        self._lead = lead
        self._streams: dict[int, int] = {}  # by process id, as a fork goes its own way
        self._annotation_spec: AnnotationSpec | None = None
        self._annotation: Annotation | None = None  # for the open row
        # glibc keeps freed memory for reuse only up to twice the largest block yet freed. Without
        # this one, which is never touched, each new chunk would be faulted in page by page.
        arrays = nest.leaves((self._open.obs, self._open.action, self._open.reward))
        np.empty(min(2 * sum(leaf.nbytes for leaf in arrays), 30 * 2**20), np.uint8)

    def __setstate__(self, state: dict[str, object]) -> None:
        # A copied env goes its own way, so its chunks must never be joined to the original's.
        self.__dict__.update(state, _streams={})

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
    def obs(self) -> Nest:
        """A view of the observations that the coming step starts from, `[N, ...]`."""
        return self._open.obs_at(self._open.rows)

    @property
    def episode_starts(self) -> np.ndarray:
        """A view of the mask of the lanes in which the coming step is an episode's first."""
        return self._open.reset[self._open.rows]

    def annotate(self, extras: object, state: object, next_state: object) -> None:
        """Check and copy the policy's outputs for the coming step."""
        spec = self._annotation_spec or AnnotationSpec()
        if self._open.rows == 0 and self._open.number == 0:
            spec = annotation_spec(extras, state, next_state, self._lead, self.info_keys)
        annotation = spec.copy(extras, state, next_state)
        self._annotation_spec = spec
        self._annotation = annotation

    def act(self, action: object) -> None:
        """Check and copy the action, just before the env gets it and may change it."""
        if not self.in_sync:
            raise ResetNeeded(
                "call reset() before the first step, after a single env's episode has ended, and "
                "after a call that raised"
            )
        if self._open.rows == self._open.limit:  # a flush was interrupted
            self.finish_if_full()
        if self._annotation is None and self._annotation_spec is not None:
            self._annotation_spec.copy(None, None, None)  # raises if annotate() was forgotten
        chunk = self._open
        self.action_spec.write(chunk.action, chunk.rows, action)
        chunk.touched = chunk.rows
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
        self.finish_if_full()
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

    def lose_env(self) -> None:
        """Take note that the env is a copy which is not where the original was."""
        if self.in_sync:
            self.in_sync = False
            self.env_was_rebuilt = True

    def held_chunks(self) -> list[Chunk]:
        """Return all rows that nobody has taken, as if the stream ended here. They stay, too."""
        self.finish_if_full()
        chunks = self.chunks.peek()
        if self._open.rows > 0:
            rest = copy.deepcopy(self._open)
            rest.end_early()
            if (chunk := rest.to_chunk(self._stream())) is not None:
                chunks.append(chunk)
        if chunks:
            chunks[-1] = chunks[-1]._with(_origin=origin_of(chunks[-1])._replace(last=True))
        return chunks

    def flush(self) -> None:
        """Finish the open chunk early, if it has any rows."""
        if 0 < self._open.rows < self._open.limit:
            self._open.end_early()
        self.finish_if_full()

    def finish_if_full(self) -> None:
        """Queue the open chunk and open the next, if it has reached its limit."""
        full = self._open
        if full.rows == full.limit:
            chunk = full.to_chunk(self._stream())
            if chunk is not None:
                self.chunks.put(full.number, chunk)
            self._open = full.following()

    def _stream(self) -> int:
        process = os.getpid()
        if process not in self._streams:
            self._streams = {process: new_stream()}
        return self._streams[process]

    def _commit(self, next_obs: object, any_ended: bool) -> None:
        """Complete the open row, whose reward and flags have been written."""
        chunk = self._open
        if chunk.touched != chunk.rows:  # the action was written to a chunk that has left since
            chunk.touched = chunk.rows  # so that the next reset clears this row
            raise RuntimeError(
                "flush() was called in the middle of a step, which could not be recorded. Flush "
                "between steps: in a signal handler, set a flag, and act on it in the loop"
            )
        rows = chunk.rows + 1
        if self._annotation is not None:
            chunk.annotate(self._annotation, any_ended=any_ended)
            self._annotation = None
        if rows < chunk.limit:
            self.obs_spec.write(chunk.obs, rows, next_obs)
            chunk.rows = rows
        else:
            chunk.following_obs = nest.apply(np.empty_like, chunk.obs)
            self.obs_spec.write(chunk.following_obs, 0, next_obs)
            chunk.rows = rows
            self.finish_if_full()


class SingleRecorder(Recorder):
    """Records one env, which never resets by itself."""

    def rejoin(self, result: tuple[Any, ...]) -> None:
        """Begin a new episode from the result of a step that was not recorded."""
        obs, _, terminated, truncated, _ = result
        self.env_was_rebuilt = False
        if not (terminated or truncated):
            self.restart(obs)

    def record(self, result: tuple[Any, ...]) -> None:
        """Record what the env's `step` returned."""
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise conversion.step_error(result, 0) from None
        chunk = self._open
        row = chunk.rows
        if type(reward) is not float and type(reward) not in conversion.PLAIN_REWARDS:
            reward = conversion.reward(reward, 0)
        chunk.reward[row] = reward
        if self.info_keys:
            chunk.info.write(row, chunk.valid[row], [InfoSource([info or {}], _ONLY_LANE)])
        if terminated or truncated:
            conversion.check_ending(terminated, truncated, 0)
            if obs is None:
                obs = self.converter.stand_in(terminated, 0)
            chunk.terminated[row] = bool(terminated)
            chunk.truncated[row] = bool(truncated)
            final_obs = self.obs_spec.zeros(1)
            self.obs_spec.write(final_obs, 0, obs)
            chunk.successors.keep(row, _ONLY_LANE, final_obs)
            chunk.reset[row + 1] = True
            self._commit(obs, True)
        else:
            self._commit(obs, False)
            self.in_sync = True


# Recording decoded vector steps.


class VectorRecorder(Recorder):
    """Records a vector env of any dialect, in any autoreset mode."""

    def __init__(
        self,
        decoder: Decoder,
        action_space: spaces.Space[Any],
        length: int,
        info_keys: InfoKeys = (),
        on_chunk: OnChunk | None = None,
    ) -> None:
        lead = (decoder.num_lanes,)
        super().__init__(decoder.converter, action_space, length, lead, info_keys, on_chunk)
        self.decoder = decoder
        self._overwrites = OverwriteWatch(self.obs)
        decoder.dialect.check_setup(decoder.mode, self.info_keys)

    def copy_obs(self) -> Nest:
        """Return a copy of the observations that the coming step starts from, `[N, ...]`."""
        chunk = self._open
        if type(chunk.obs) is np.ndarray:
            return owned(chunk.obs[chunk.rows])
        return nest.apply(owned, self.obs)

    def reset(
        self, env: VectorEnv, seed: Any, options: dict[str, Any] | None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset a Gymnasium vector env, or the lanes of `options["reset_mask"]`, and record it."""
        mask = None
        if options is not None and "reset_mask" in options:  # read now: the env pops it
            mask = checks.flags("reset_mask", options["reset_mask"], (self.num_lanes,)).copy()
            if not self.in_sync and not mask.all():
                raise ResetNeeded("call reset() on all lanes before resetting some of them")
        self.finish_if_full()
        if not self.in_sync and self.decoder.mid_step and self.decoder.waits_despite_reset():
            self.decoder.waiting = probe_pending_autoreset(env)
        was_in_sync = self.in_sync
        self.in_sync = False
        try:
            result = env.reset(seed=seed, options=options)
        except (TypeError, ValueError, AssertionError):
            # A mask with no lane in it cannot have moved one.
            self.in_sync = was_in_sync and mask is not None and not mask.any()
            raise
        conversion.reset_result(result, None)
        obs = self.obs_spec.convert(result[0])
        if mask is not None and not self.decoder.dialect.is_trusted:
            # Gymnasium's native CartPole, for one, ignores the mask and resets every lane.
            mask |= nest.differs(obs, self.obs)
        self.decoder.after_reset(result[1], mask)
        next_step = self.decoder.mode is AutoresetMode.NEXT_STEP
        self.restart(obs, mask, filler=self.decoder.waiting if next_step else None)
        return result

    def act(self, action: object, env_action: object = None) -> None:
        """Check and copy `action`. The env is about to get it, or `env_action` in its place."""
        if self.in_sync:
            self.decoder.before_step(action if env_action is None else env_action)
        Recorder.act(self, action)

    def record(self, result: StepResult) -> VectorStep:
        """Record what the env's `step` returned, and return it decoded."""
        step = self.decoder.decode(result)
        chunk = self._open
        row = chunk.rows
        chunk.reward[row] = step.reward
        if self.info_keys:
            chunk.info.write(row, chunk.valid[row], self.decoder.info_sources(step, self.info_keys))
        if step.ended is not None:
            chunk.terminated[row] = step.terminated
            chunk.truncated[row] = step.truncated
        if step.final_obs is not None:
            if self._overwrites.suspects and self.decoder.dialect.may_overwrite_final_obs:
                self._check_final_obs(step.ended_lanes, step.final_obs, step.obs)
            chunk.successors.keep(row, step.ended_lanes, step.final_obs)
        if step.restarted is not None:
            chunk.reset[row + 1] = step.restarted
        if step.waiting is not None:  # filler follows, unless a reset comes first
            chunk.valid[row + 1] = ~step.waiting
        self._commit(step.obs, step.ended is not None)
        self.in_sync = True
        return step

    def rejoin(self, result: StepResult) -> None:
        """Begin new episodes from the result of a step that was not recorded."""
        self.env_was_rebuilt = False
        step = self.decoder.decode(result)
        next_step = self.decoder.mode is AutoresetMode.NEXT_STEP
        self.restart(step.obs, filler=step.waiting if next_step else None)

    def _check_final_obs(self, lanes: np.ndarray, final_obs: Nest, next_obs: object) -> None:
        after = nest.take(self.obs_spec.convert(next_obs), lanes)
        self._overwrites.check(nest.take(self.obs, lanes), final_obs, after)
