"""Recording chunks from an SB3 `VecEnv`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from envtools._data import checks, nest
from envtools._data.chunk import Chunk
from envtools._recording.finals import FinalObservations, OverwriteWatch
from envtools._recording.methods import RecordingMethods
from envtools._recording.outbox import Outbox
from envtools._recording.recorder import Recorder
from envtools.sb3._spaces import chosen_space, delivered_space

Infos = Sequence[Mapping[str, Any]]


def flags(dones: Any, infos: Infos) -> tuple[np.ndarray, np.ndarray]:
    """Split SB3's `dones` into `terminated` and `truncated`."""
    terminated, truncated = np.array(dones, bool), np.zeros(len(infos), bool)
    for lane in terminated.nonzero()[0].tolist():
        if infos[lane].get("TimeLimit.truncated", False):
            terminated[lane], truncated[lane] = False, True
    return terminated, truncated


def require_vec_env(venv: Any) -> None:
    """Refuse anything but a `VecEnv` on which every step is a real one."""
    if not isinstance(venv, VecEnv):
        raise TypeError(f"venv must be an SB3 VecEnv, got {checks.brief(venv)}")
    if getattr(venv.unwrapped, "keeps_filler", False):
        raise ValueError(
            "venv has next-step filler, which only its own model can leave out; use the Gymnasium "
            "env itself, or one from envtools.make_vec"
        )


class VecRecorder(Recorder):
    """A recorder that takes steps as a `VecEnv` returns them."""

    def __init__(self, venv: VecEnv, length: int, info_keys: Any = ()) -> None:
        space = delivered_space(venv)
        super().__init__(space, chosen_space(venv), length, venv.num_envs, info_keys)
        self._finals = FinalObservations(space, venv.num_envs)
        self._watch = OverwriteWatch(self.obs(0))
        if getattr(venv.unwrapped, "copies_finals", False):
            self._watch.suspects.clear()
        self._keeps_filler = getattr(venv.unwrapped, "keeps_filler", False)

    def record_step(self, obs: Any, rewards: Any, dones: np.ndarray, infos: Infos) -> None:
        if self.info.keys:
            self.info.write(self.row, self.valid[self.row], [(infos, np.arange(self.num_lanes))])
        if not np.count_nonzero(dones):
            self.record(obs, rewards)
            return
        terminated, truncated = flags(dones, infos)
        ended = terminated | truncated
        if self._keeps_filler:
            self.record(obs, rewards, (terminated, truncated), filler=ended)
            return
        lanes, obs = ended.nonzero()[0], self.obs_spec.convert(obs)
        finals = [info.get("terminal_observation") for info in infos]
        for lane in lanes.tolist():
            if finals[lane] is None:
                warnings.warn(
                    "the VecEnv ended an episode without info['terminal_observation'], so it is "
                    "recorded as terminated, with the next episode's first observation as next_obs",
                    RuntimeWarning,
                    stacklevel=2,
                )
                finals[lane] = nest.apply(lambda x: x[lane], obs)  # noqa: B023
                terminated[lane], truncated[lane] = True, False
                self._watch.suspects.clear()
        final = self._finals.read({"final_obs": finals}, lanes)
        if self._watch.suspects:
            self._watch.check(nest.take(self.obs(self.row), lanes), final, nest.take(obs, lanes))
        self.record(obs, rewards, (terminated, truncated), restarted=(ended, lanes, final))


class VecRecordChunks(RecordingMethods, VecEnvWrapper):
    """Record an SB3 `VecEnv` as `[length, num_envs]` chunks, under any training run.

    Rewards are copied before SB3 adds its time-out bonus to them. It records what passes through
    it, so put it inside `VecNormalize` for raw data.

    Args:
        venv: The `VecEnv`.
        length: The rows in each chunk.
        on_chunk: Called with each chunk. Without it, chunks wait for `pop_chunks`.
        info_keys: Keys of the infos to record in `extras`, or a dict of keys and their defaults.
    """

    def __init__(
        self,
        venv: VecEnv,
        length: int,
        *,
        on_chunk: Callable[[Chunk], Any] | None = None,
        info_keys: Iterable[str] | Mapping[str, Any] = (),
    ) -> None:
        require_vec_env(venv)
        VecEnvWrapper.__init__(self, venv)
        self._outbox = Outbox(on_chunk)
        self._recorder: VecRecorder = VecRecorder(venv, length, info_keys)
        self._in_sync = False

    def reset(self) -> Any:
        """Reset all envs. Episodes that were still running are recorded as truncated."""
        self._in_sync = False
        obs = self.venv.reset()
        self._recorder.restart(obs)
        self._in_sync = True
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        """Record the actions, and pass them on."""
        if not self._in_sync:
            raise ResetNeeded("call reset() before the first step, and after a call that raised")
        self._recorder.act(actions)
        self._in_sync = False
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        """Record the step's outcome, and return it unchanged."""
        result = self.venv.step_wait()
        self._recorder.record_step(*result)
        self._in_sync = True
        if self._recorder.finished:
            self._outbox.deliver(self._recorder.finished)
        return result

    def close(self) -> None:
        """Flush the open chunk and close the envs."""
        try:
            self.flush()
        finally:
            self.venv.close()
