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

    **What an env may return.** The recording wrappers, `Collector`, `make_vec` and `envtools.sb3`
    share one rule. Whatever can be brought to its space without loss is accepted. The rest raises a
    `ValueError` on that very step, with the lane, the value, the space and the remedy. The bounds
    of a space are not checked.

    | The env returns | What is recorded |
    |---|---|
    | A bare number, a list or a tensor; more or fewer axes of 1 | An array of the space's shape |
    | Floats of another width; whole floats for an integer space | The space's dtype |
    | A key that its `Dict` space lacks | The key is left out |
    | A reward of shape `(1,)` | A number |
    | None, NaN or infinity as a terminal observation | The point of the space nearest to zero |
    | None as any other observation, even at a time limit | Refused, as a learner would read it |
    | 0.5 or 300 for `uint8`; another shape; a missing key | Refused |
    | A reward of None; four values from `step`; no info from `reset` | Refused |
    | A flag such as `[False]` or `{"agent": False}` | Refused, as Python takes it for True |
    | A vector reward | Refused: scalarise it, and record the vector with `info_keys` |

    **Errors.** An error loses no recorded row, and no episode runs across a step that was missed.
    If an action or an annotation is refused, nothing has changed, so call again. If the env raises,
    or its result is refused, call `reset`, which truncates the running episodes. Ctrl-C may also
    call for a `reset`. It leaves no wrong row, but may lose the chunk under way, and any that
    `pop_chunks` was returning. Do not call a wrapper from a signal handler or a second thread.

    **Copies.** A wrapper that is forked, pickled or deep-copied becomes a stream of its own. Both
    carry on with the open chunk, so `flush` first if its rows must not reach a learner twice.
    A deep copy leaves `on_chunk` behind, so the imagined steps of a tree search never reach your
    buffer. An env that Gymnasium makes from `env.spec` does feed the same `on_chunk`, and
    `copy.copy` gives a second name for the same recording. MuJoCo, Box2D and ALE envs use
    Gymnasium's `EzPickle`, which saves only the constructor's arguments, so their copies raise
    until you call `reset`. Any other env is taken to keep its state in a copy.

    Args:
        env: A `gymnasium.Env`, or an old `gym.Env` with the `gym` extra. With NumPy 2, Gym's own
            checker crashes, so pass `disable_env_checker=True` to its `make`.
        length: The rows in each chunk.
        on_chunk: Called with each chunk, during the step that fills it. Without it, or if it
            raises, chunks wait for `pop_chunks`. A warning comes at 1,024 of them, or 256 MiB.
        info_keys: Keys of `step`'s info to record in `extras`. They describe `next_obs`: for what a
            policy must see, such as an action mask, use `ObserveInfo`. A key that is missing on a
            step is an error, unless you pass a dict of keys and their defaults. A dict as a
            default, as in `{"episode": {"r": 0.0}}`, picks inner keys. A key that starts as an
            integer is widened when a float arrives, and a buffer then refuses the change of dtype.
            A float default avoids that.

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

    `step` and `reset` pass through unchanged. What an env may return, and what errors and copies
    do, is as for `RecordChunks`. Rewards and flags may also have the shape `(N, 1)`.

    A vector env batches its results before envtools sees them. Gymnasium's own raise for a bare
    number or a wrong dtype, so use `make_vec` for such an env. They also turn a reward of None into
    NaN, so NaN from them is refused. These set-ups need care, here and in a `Collector`:

    - A same-step env loses its final observations if it reuses its observation array. For a
      `SyncVectorEnv` they are copied in time. An `AsyncVectorEnv` is refused: once a final
      observation equals the next first one, one more env is made, to be sure. Where that cannot be
      done, as in other libraries' workers, you get a warning.
    - A next-step `AsyncVectorEnv` with `shared_memory=False` resets a finished lane again after a
      `reset`. That step is recorded as filler. To find such lanes, an env that has run before is
      reset and stepped once.
    - Gymnasium's native CartPole ignores `reset_mask`, so all its lanes are recorded as reset.
    - Gymnasium rounds an info's value to the type of the first lane's. To keep the values, a Sync
      or Async env is given another `_add_info`.
    - ale-py's vector env is refused with `batch_size < num_envs`, and in same-step mode with
      `"lives"` among the `info_keys`. With `life_loss_info=True` it is refused at once if
      `gymnasium.make_vec` built it, and otherwise at the first lost life. An action that is out of
      range raises, where ALE would hang.

    Args:
        env: A `gymnasium.vector.VectorEnv`.
        length: The rows in each chunk.
        on_chunk: As for `RecordChunks`.
        info_keys: As for `RecordChunks`. Where an episode ends in same-step mode, they are read
            from `final_info`.
        autoreset_mode: How the env resets, if it has neither an `autoreset_mode` attribute nor a
            `metadata` dict of its own that says so. The dict that envs inherit from `VectorEnv` is
            not trusted, because ale-py writes into it. Pass the mode that `check_vector_env`
            observes, or use `as_vector_env`.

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
