"""Reading an SB3 `VecEnv`: as chunks, or as a Gymnasium vector env."""

from __future__ import annotations

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from envtools._envs.dialect import SB3Dialect
from envtools._envs.info import InfoKeys
from envtools._recording.recorder import RecordingMethods, VectorRecorder
from envtools._recording.source import OnChunk
from envtools.sb3._steps import chosen_space, convert_inside, require_vec_env, vec_env_decoder
from envtools.vector._adapters import VecEnvAdapter


class VecRecordChunks(RecordingMethods, VecEnvWrapper):
    """Record an SB3 `VecEnv` as `[length, num_envs]` chunks, under any training run.

    Rewards are copied before SB3 adds its time-out bonus to them. It records what passes through
    it, so put it inside `VecNormalize` for raw data.

    What an env returns is converted inside a `DummyVecEnv`, as for `RecordChunks`, but not inside
    the workers of a `SubprocVecEnv`.

    Args:
        venv: The `VecEnv`.
        length: The rows in each chunk.
        on_chunk: Called with each chunk. Without it, chunks wait for `pop_chunks`, as do those
            of a deep copy of the wrapper.
        info_keys: Keys of the infos to record in `extras`, or a dict of keys and their defaults.

    Examples:
        >>> from stable_baselines3 import A2C
        >>> from stable_baselines3.common.env_util import make_vec_env
        >>> venv = VecRecordChunks(make_vec_env("CartPole-v1", 2), length=5)
        >>> model = A2C("MlpPolicy", venv, device="cpu").learn(20)
        >>> [chunk.shape for chunk in venv.pop_chunks()]
        [(5, 2), (5, 2)]
    """

    _recorder: VectorRecorder

    def __init__(
        self,
        venv: VecEnv,
        length: int,
        *,
        on_chunk: OnChunk | None = None,
        info_keys: InfoKeys = (),
    ) -> None:
        require_vec_env(venv)
        VecEnvWrapper.__init__(self, venv)
        convert_inside(venv)
        decoder = vec_env_decoder(venv)
        self._recorder = VectorRecorder(
            decoder, chosen_space(venv), length, info_keys, on_chunk, venv
        )
        self._awaited = False  # `step_async` has begun a step for which nobody has waited yet
        # SB3 reads only the names in this table of the class's members, which cannot be copied.
        self.class_attributes = dict.fromkeys(self.class_attributes)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self._recorder.env_was_rebuilt:  # a step under way would not follow from its action
            self._awaited = False

    def reset(self) -> VecEnvObs:
        """Reset all envs. Episodes that were still running are recorded as truncated.

        Returns:
            What the `VecEnv` returned.
        """
        self._awaited = False
        self._recorder.in_sync = False
        obs = self.venv.reset()
        self._recorder.restart(obs)
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        """Record the actions, and pass them on.

        Args:
            actions: `[N, ...]`, one for each env.
        """
        self._recorder.act(actions)
        self.venv.step_async(actions)
        self._awaited = True

    def step_wait(self) -> VecEnvStepReturn:
        """Record the step's outcome.

        Returns:
            What the `VecEnv` returned.
        """
        if not self._awaited:  # a DummyVecEnv would take another step
            raise ResetNeeded("call step_async() first, and reset() after a call that raised")
        self._awaited = False
        result = self.venv.step_wait()
        self._recorder.record(result)
        return result


def from_vec_env(venv: VecEnv) -> VectorEnv:
    """Present an SB3 `VecEnv` as a same-step `gymnasium.vector.VectorEnv`.

    This is `envtools.as_vector_env`, except that a termination with no `terminal_observation` gets
    zeros for it. A time limit with none raises, as a learner bootstraps from it. SB3 does not keep
    both flags, so a step that had both comes out as terminated.

    Args:
        venv: The `VecEnv`, with any wrappers.

    Returns:
        The vector env. It cannot reset only some of its envs, and closing it closes `venv`.
    """
    require_vec_env(venv)
    return VecEnvAdapter(venv, SB3Dialect(venv), stand_in=False)
