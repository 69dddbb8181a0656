"""Recording decoded vector steps."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv

from envtools._data import checks, nest
from envtools._data.nest import Nest
from envtools._data.spec import owned
from envtools._recording import conversion
from envtools._recording.chunk_queue import OnChunk
from envtools._recording.decoder import Decoder, VectorStep
from envtools._recording.dialect import StepResult
from envtools._recording.info import InfoKeys
from envtools._recording.overwrites import OverwriteWatch
from envtools._recording.recorder import Recorder
from envtools._recording.resets import probe_pending_autoreset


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
