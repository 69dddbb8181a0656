"""Driving a vector env and telling a recorder what happened, in each autoreset mode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from envtools._data import checks, nest
from envtools._data.nest import Nest
from envtools._data.spec import ArraySpec
from envtools._recording import ale, modes, resets
from envtools._recording.finals import FinalObservations, OverwriteWatch
from envtools._recording.info import only
from envtools._recording.recorder import Recorder

_NO_LANES = np.arange(0)


class VectorTap:
    """Passes calls on to a vector env, and records their results.

    Attributes:
        in_sync: The recorder knows where every lane is. It does not before the first reset, nor
            after a call that raised, since some lanes may have moved and others not.
        ended: A mask of the lanes whose episode ended on the last step, or None.
        waiting: A mask of the lanes that have ended and not yet been reset, or None.
    """

    def __init__(self, env: VectorEnv, length: int, info_keys: Any, autoreset_mode: Any) -> None:
        self.env = env
        self.base = modes.layers(env)[-1]
        self.mode = modes.find_mode(env, autoreset_mode)
        modes.refuse_wrong_data(env, self.mode)
        lanes, space = int(env.num_envs), env.single_observation_space
        self.recorder = Recorder(space, env.single_action_space, length, lanes, info_keys)
        self._added_keys = modes.keys_from_wrappers(env, self.recorder.info.keys)
        self._ale = None
        if ale.is_ale(self.base):
            self._ale = ale.AleGuard(self.base, self.mode, self.recorder.info.keys)
        self._terminated = ArraySpec("the env's terminated", (lanes,), (), bool)
        self._truncated = ArraySpec("the env's truncated", (lanes,), (), bool)
        self._clear = bytes(lanes)
        self._finals = FinalObservations(space, lanes)
        self._watch = OverwriteWatch(self.recorder.obs(0))
        if not isinstance(self.base, (SyncVectorEnv, AsyncVectorEnv)):
            self._watch.suspects.clear()
        self._same_step = self.mode is AutoresetMode.SAME_STEP
        self._next_step = self.mode is AutoresetMode.NEXT_STEP
        self.in_sync = False
        self.ended: np.ndarray | None = None
        self.waiting: np.ndarray | None = None

    def reset(self, seed: Any, options: dict[str, Any] | None) -> Any:
        recorder = self.recorder
        mask = None
        if options is not None and "reset_mask" in options:  # read now: the env pops it
            mask = checks.flags("reset_mask", options["reset_mask"], (recorder.num_lanes,)).copy()
            if not self.in_sync and not mask.all():
                raise ResetNeeded("call reset() on all lanes before resetting some of them")
        was_in_sync, self.in_sync = self.in_sync, False
        try:
            result = self.env.reset(seed=seed, options=options)
        except (TypeError, ValueError, AssertionError):
            # A mask with no lane in it cannot have moved one.
            self.in_sync = was_in_sync and mask is not None and not mask.any()
            raise
        obs = recorder.obs_spec.convert(result[0])
        if mask is not None and not modes.is_stock(self.base):
            # Gymnasium's native CartPole, for one, ignores the mask and resets every lane.
            mask |= nest.differs(obs, recorder.obs(recorder.row))
        filler = None
        if self.waiting is not None:
            if self._next_step and resets.keeps_pending_autoreset(self.base):
                filler = self.waiting
            else:
                left = None if mask is None else self.waiting & ~mask
                self.waiting = left if left is not None and left.any() else None
        recorder.restart(obs, mask, filler=filler)
        if self._ale is not None:
            self._ale.after_reset(result[1])
        self.in_sync = True
        return result

    def step(self, action: Any, env_action: Any) -> Any:
        """Step the env with `env_action`, and record `action` as its cause."""
        recorder, filler = self.recorder, self.waiting
        if not self.in_sync:
            raise ResetNeeded("call reset() before the first step, and after a call that raised")
        if filler is not None and not self._next_step:
            raise resets.reset_needed(filler)
        recorder.act(action)
        if self._ale is not None and self.env.single_action_space is self.base.single_action_space:
            ale.check_actions(self.base, env_action)

        self.in_sync = False
        result = self.env.step(env_action)
        obs, reward, terminated, truncated, info = result
        flags: Any = self._terminated.convert(terminated), self._truncated.convert(truncated)
        ended: Any = None
        lanes = _NO_LANES
        # Comparing bytes costs a fraction of any NumPy call, and most steps set few flags or none.
        if flags[1].tobytes() != self._clear:
            ended = flags[0] | flags[1]
        elif flags[0].tobytes() != self._clear:
            ended, flags = flags[0].copy(), (flags[0], None)
        if ended is not None:
            if filler is not None:
                ended = ended > filler  # a filler's flags mean nothing
            lanes = ended.nonzero()[0]
            if not len(lanes):
                ended = None
        if self._ale is not None:
            self._ale.after_step(info, ended, filler)
        if recorder.info.keys:
            self._record_info(info, lanes)

        if ended is None:
            recorder.record(obs, reward)
        elif self._same_step:
            final = self._final(obs, info, lanes)
            recorder.record(obs, reward, flags, restarted=(ended, lanes, final))
        elif "final_obs" in (info[lanes[0]] if isinstance(info, list) else info):
            raise ValueError(
                f"{self.env} reports info['final_obs'], as same-step envs do, but its mode is "
                f"given as {self.mode}; pass autoreset_mode=AutoresetMode.SAME_STEP"
            )
        else:
            recorder.record(obs, reward, flags, filler=ended if self._next_step else None)
        self.ended = ended
        self.waiting = None if self._same_step else ended
        self.in_sync = True
        return result

    def _final(self, obs: Any, info: Any, lanes: np.ndarray) -> Nest:
        final = self._finals.read(info, lanes)
        if self._watch.suspects:
            before, after = (
                self.recorder.obs(self.recorder.row),
                self.recorder.obs_spec.convert(obs),
            )
            self._watch.check(nest.take(before, lanes), final, nest.take(after, lanes))
        return final

    def _record_info(self, info: Any, ended: np.ndarray) -> None:
        recorder = self.recorder
        valid = recorder.valid[recorder.row]
        sources = [(info, valid.nonzero()[0])]
        if self._same_step and len(ended):
            if isinstance(info, Mapping):
                final = info.get("final_info")
                if isinstance(final, np.ndarray):  # one dict for each lane
                    final = list(final)
            else:
                final = [item.get("final_info", item) for item in info]
            if final is not None:
                # For these lanes the top level describes the reset, apart from any keys that a
                # vector wrapper has added.
                sources = [(info, np.setdiff1d(sources[0][1], ended))]
                if self._added_keys:
                    sources.append((only(info, self._added_keys), ended))
                sources.append((final, ended))
        recorder.info.write(recorder.row, valid, sources)
