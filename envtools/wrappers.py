"""Wrappers that record chunks while your own loop drives the environment."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsFloat

import gymnasium
from gymnasium.error import ResetNeeded
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from envtools._data import checks
from envtools._data.chunk import Chunk
from envtools._recording.legacy import as_gymnasium
from envtools._recording.methods import RecordingMethods
from envtools._recording.notes import with_lane_axis
from envtools._recording.outbox import Outbox
from envtools._recording.recorder import ONLY_LANE, Recorder
from envtools._recording.tap import VectorTap

__all__ = ["RecordChunks", "VectorRecordChunks"]


class RecordChunks(RecordingMethods, gymnasium.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Record one environment as `[length, 1]` chunks. `step` and `reset` pass through unchanged.

    Args:
        env: A `gymnasium.Env`, or an old `gym.Env` with the `gym` extra.
        length: The rows in each chunk.
        on_chunk: Called with each chunk, during the step that fills it. Without it, chunks wait
            for `pop_chunks`.
        info_keys: Keys of `step`'s info to record in `extras`. For keys that only some steps
            have, pass a dict of keys and their defaults.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        length: int,
        *,
        on_chunk: Callable[[Chunk], Any] | None = None,
        info_keys: Iterable[str] | Mapping[str, Any] = (),
    ) -> None:
        env = as_gymnasium(env, "a gymnasium.Env (for a vector env, use VectorRecordChunks)")
        gymnasium.Wrapper.__init__(self, env)
        self._outbox = Outbox(on_chunk)
        self._recorder = Recorder(env.observation_space, env.action_space, length, None, info_keys)
        self._running = False
        RecordConstructorArgs.__init__(
            self,
            length=self._recorder.length,
            on_chunk=None if on_chunk is None else _Uncopied(on_chunk),
            info_keys=dict(info_keys)
            if isinstance(info_keys, Mapping)
            else self._recorder.info.keys,
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the env. An episode that was still running is recorded as truncated."""
        self._running = False
        result = self.env.reset(seed=seed, options=options)
        self._recorder.restart(result[0])
        self._running = True
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the env and record the transition."""
        if not self._running:
            raise ResetNeeded(
                "call reset() before the first step, after an episode's end, and after a step "
                "that raised"
            )
        recorder = self._recorder
        recorder.act(action)
        self._running = False  # an env that raises may have moved
        result = self.env.step(action)
        obs, reward, terminated, truncated, info = result
        if recorder.info.keys:
            recorder.info.write(recorder.row, recorder.valid[recorder.row], [([info], ONLY_LANE)])
        if terminated or truncated:
            recorder.record_ending(obs, reward, bool(terminated), bool(truncated))
        else:
            recorder.record(obs, reward)
            self._running = True
        if recorder.finished:
            self._outbox.deliver(recorder.finished)
        return result

    def annotate(
        self, extras: Mapping[str, Any] | None = None, state: Any = None, next_state: Any = None
    ) -> None:
        """Attach the policy's outputs to the coming step. Do it for every step, or for none.

        `extras` have no lane axis, like the action. States have lanes first, `[1, ...]`; one
        without that axis is given it.
        """
        super().annotate(extras, with_lane_axis(state), with_lane_axis(next_state))

    def close(self) -> None:
        """Flush the open chunk and close the env."""
        try:
            self.flush()
        finally:
            self.env.close()


class VectorRecordChunks(RecordingMethods, VectorWrapper):
    """Record a vector env as `[length, num_envs]` chunks, in any autoreset mode.

    `step` and `reset` pass through unchanged.

    Args:
        env: A `gymnasium.vector.VectorEnv`.
        length: The rows in each chunk.
        on_chunk: Called with each chunk, during the step that fills it. Without it, chunks wait
            for `pop_chunks`.
        info_keys: Keys of `step`'s info to record in `extras`. For keys that only some steps
            have, pass a dict of keys and their defaults.
        autoreset_mode: How the env resets, if it does not declare that itself.
    """

    def __init__(
        self,
        env: VectorEnv,
        length: int,
        *,
        on_chunk: Callable[[Chunk], Any] | None = None,
        info_keys: Iterable[str] | Mapping[str, Any] = (),
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(
                "env must be a gymnasium.vector.VectorEnv (for a single env, use RecordChunks), "
                f"got {checks.brief(env)}"
            )
        VectorWrapper.__init__(self, env)
        self._outbox = Outbox(on_chunk)
        self._tap = VectorTap(env, length, info_keys, autoreset_mode)
        self._recorder = self._tap.recorder
        self.metadata = {**env.metadata, "autoreset_mode": self._tap.mode}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Reset all lanes, or those of `options["reset_mask"]`, truncating running episodes."""
        return self._tap.reset(seed, options)

    def step(self, actions: Any) -> Any:
        """Step the env and record a row."""
        result = self._tap.step(actions, actions)
        if self._recorder.finished:
            self._outbox.deliver(self._recorder.finished)
        return result

    def close(self, **kwargs: Any) -> None:
        """Flush the open chunk and close the env."""
        try:
            self.flush()
        finally:
            self.env.close(**kwargs)


class _Uncopied:
    """A callback that survives Gymnasium's deep copies of a spec.

    Copying `buffer.add` would copy the whole buffer, and then feed the copy.
    """

    def __init__(self, fn: Callable[[Chunk], Any]) -> None:
        self._fn: Callable[[Chunk], Any] = fn._fn if isinstance(fn, _Uncopied) else fn

    def __call__(self, chunk: Chunk) -> Any:
        return self._fn(chunk)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Uncopied:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Uncopied) and self._fn == other._fn

    def __hash__(self) -> int:
        return hash(self._fn)
