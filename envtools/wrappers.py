"""Wrappers that record chunks while your own loop drives the environment."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, SupportsFloat, TypeVar

import gymnasium
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from envtools._data import checks, nest
from envtools._data.arrays import as_numpy
from envtools._envs.conversion import Converter, reset_result
from envtools._envs.decoder import Decoder
from envtools._envs.info import InfoKeys
from envtools._envs.spaces import as_gymnasium
from envtools._recording.observe import ObserveInfo, VectorObserveInfo
from envtools._recording.policy import Arrays
from envtools._recording.recorder import RecordingMethods, SingleRecorder, VectorRecorder
from envtools._recording.source import OnChunk

__all__ = ["ObserveInfo", "RecordChunks", "VectorObserveInfo", "VectorRecordChunks"]

Obs = TypeVar("Obs")
Action = TypeVar("Action")


class RecordChunks(
    RecordingMethods, gymnasium.Wrapper[Obs, Action, Obs, Action], RecordConstructorArgs
):
    """Record one environment as `[length, 1]` chunks. `step` and `reset` pass through unchanged.

    Args:
        env: A `gymnasium.Env`, or an old `gym.Env` with the `gym` extra.
        length: The rows in each chunk.
        on_chunk: Called with each chunk, during the step that fills it. Without it, chunks wait
            for `pop_chunks`, as do those of a deep copy of the wrapper.
        info_keys: Keys of `step`'s info to record in `extras`. For keys that only some steps
            have, pass a dict of keys and their defaults. They describe `next_obs`: for what a
            policy must see, such as an action mask, use `ObserveInfo`.

    Examples:
        >>> env = RecordChunks(gymnasium.make("CartPole-v1"), length=4)
        >>> obs, info = env.reset(seed=0)
        >>> for _ in range(6):
        ...     obs, reward, terminated, truncated, info = env.step(0)
        >>> env.close()
        >>> [int(chunk.valid.sum()) for chunk in env.pop_chunks()]
        [4, 2]
    """

    _recorder: SingleRecorder

    def __init__(
        self,
        env: gymnasium.Env[Obs, Action],
        length: int,
        *,
        on_chunk: OnChunk | None = None,
        info_keys: InfoKeys = (),
    ) -> None:
        env = as_gymnasium(env, "a gymnasium.Env (for a vector env, use VectorRecordChunks)")
        gymnasium.Wrapper.__init__(self, env)
        if isinstance(on_chunk, _Uncopied):  # Gymnasium is making this env again from its spec
            on_chunk = on_chunk.fn
        converter = Converter(env.observation_space)
        self._recorder = SingleRecorder(
            converter, env.action_space, length, (), info_keys, on_chunk, env
        )
        # Gymnasium keeps these in `env.spec`, so they must be fit to copy and to write as JSON.
        keys = dict(info_keys) if isinstance(info_keys, Mapping) else self._recorder.info_keys
        RecordConstructorArgs.__init__(
            self,
            length=self._recorder.length,
            on_chunk=None if on_chunk is None else _Uncopied(on_chunk),
            info_keys=keys,
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Obs, dict[str, Any]]:
        """Reset the env. An episode that was still running is recorded as truncated.

        Args:
            seed: Passed to the env.
            options: Passed to the env.

        Returns:
            What the env returned.
        """
        self._recorder.in_sync = False
        result = self.env.reset(seed=seed, options=options)
        self._recorder.restart(reset_result(result, 0)[0])
        return result

    def step(self, action: Action) -> tuple[Obs, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the env and record the transition.

        Args:
            action: Passed to the env, once it has been checked against the action space's shape.

        Returns:
            What the env returned.
        """
        self._recorder.act(action)
        result = self.env.step(action)
        self._recorder.record(result)
        return result

    def annotate(
        self,
        extras: Mapping[str, object] | None = None,
        state: Arrays | None = None,
        next_state: Arrays | None = None,
    ) -> None:
        """Attach the policy's outputs to the coming step. Do it for every step, or for none.

        Args:
            extras: Values such as log-probabilities, with no lane axis, like the action.
            state: `[1, ...]`, the recurrent state that the policy was given. One without the lane
                axis is given it.
            next_state: The state that the policy returned, which `Chunk.next_value` needs.
        """
        super().annotate(extras, _with_lane_axis(state), _with_lane_axis(next_state))


class VectorRecordChunks(RecordingMethods, VectorWrapper):
    """Record a vector env as `[length, num_envs]` chunks, in any autoreset mode.

    `step` and `reset` pass through unchanged.

    Args:
        env: A `gymnasium.vector.VectorEnv`.
        length: The rows in each chunk.
        on_chunk: Called with each chunk, during the step that fills it. Without it, chunks wait
            for `pop_chunks`, as do those of a deep copy of the wrapper.
        info_keys: Keys of `step`'s info to record in `extras`. For keys that only some steps
            have, pass a dict of keys and their defaults. They describe `next_obs`: for what a
            policy must see, such as an action mask, use `ObserveInfo`.
        autoreset_mode: How the env resets, if it does not declare that itself.

    Examples:
        >>> chunks = []
        >>> envs = gymnasium.make_vec("CartPole-v1", 3)
        >>> envs = VectorRecordChunks(envs, length=8, on_chunk=chunks.append)
        >>> obs, info = envs.reset(seed=0)
        >>> for _ in range(16):
        ...     _ = envs.step(envs.action_space.sample())
        >>> [chunk.obs.shape for chunk in chunks]
        [(8, 3, 4), (8, 3, 4)]
    """

    _recorder: VectorRecorder

    def __init__(
        self,
        env: VectorEnv,
        length: int,
        *,
        on_chunk: OnChunk | None = None,
        info_keys: InfoKeys = (),
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        wanted = "a gymnasium.vector.VectorEnv (for a single env, use RecordChunks)"
        checks.instance("env", env, VectorEnv, wanted)
        VectorWrapper.__init__(self, env)
        decoder = Decoder.for_env(env, autoreset_mode)
        self._recorder = VectorRecorder(
            decoder, env.single_action_space, length, info_keys, on_chunk, env
        )
        self.metadata = {**env.metadata, "autoreset_mode": decoder.mode}

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the envs. Episodes that were still running are recorded as truncated.

        Args:
            seed: Passed to the env.
            options: Passed to the env. Its `reset_mask`, `[N]` bool, picks the lanes to reset.

        Returns:
            What the env returned.
        """
        return self._recorder.reset(self.env, seed, options)

    def step(self, actions: Arrays) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the envs and record a row.

        Args:
            actions: `[N, ...]`, passed to the env once their shapes have been checked.

        Returns:
            What the env returned.
        """
        self._recorder.act(actions)
        result: tuple[Any, ...] = self.env.step(actions)
        self._recorder.record(result)
        return result


def _with_lane_axis(state: Arrays | None) -> Any:
    """Give a single env's state its lane axis of 1, unless every array in it has one."""
    if state is None:
        return None
    converted = nest.apply(as_numpy, state)
    if all(leaf.shape[:1] == (1,) for leaf in nest.leaves(converted)):
        return converted
    return nest.apply(lambda leaf: leaf[None], converted)


@dataclasses.dataclass(frozen=True)
class _Uncopied:
    """A callback that survives Gymnasium's deep copies of a spec.

    Copying `buffer.add` would copy the whole buffer, and then feed the copy.
    """

    fn: OnChunk

    def __deepcopy__(self, memo: dict[int, object]) -> _Uncopied:
        return self
