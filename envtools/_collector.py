"""`Collector`: runs a policy in an environment and yields chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envtools._data import checks
from envtools._data.arrays import as_numpy
from envtools._data.chunk import Chunk
from envtools._recording import ale
from envtools._recording.legacy import as_gymnasium
from envtools._recording.notes import Note
from envtools._recording.policy import PolicyOutput, RecurrentState, random_policy
from envtools._recording.resets import MaskOptions
from envtools._recording.scores import EpisodeScore, Scores
from envtools._recording.spaces import action_for_env
from envtools._recording.tap import VectorTap
from envtools.vector._atari import scored
from envtools.vector._make import make_vec


class Collector:
    """An iterator of `[length, N]` chunks, and a context manager that closes the env.

    It steps only while you wait for a chunk, so each chunk comes from the policy as it is now.
    If the policy or the env raises, the rows so far stay for the next `collect` or `flush`.

    Args:
        env: An env id, a `gymnasium.Env` or a `VectorEnv` in any autoreset mode.
        policy: Called as `policy(obs)` on a batch, or as `policy(obs, state)` if `initial_state`
            is given. It returns the actions or a `PolicyOutput`. None means random actions.
            Actions are recorded as given; the env's copy is clipped to a Box's bounds.
        length: The rows in each chunk.
        seed: Seeds the first reset, and the random actions.
        initial_state: One lane's recurrent state. Lanes go back to it when an episode begins.
        info_keys: Keys of `step`'s info to record in `extras`. For keys that only some steps
            have, pass a dict of keys and their defaults.
        total_steps: Stop with the row that brings the valid steps, over all lanes, to this many.
        progress: Show a progress bar with the mean score of the last 100 episodes.
        autoreset_mode: How a vector env resets, if it does not declare that itself.

    Attributes:
        env: The vector env that is being run.
        steps: The valid steps taken so far, over all lanes.
    """

    def __init__(
        self,
        env: str | gymnasium.Env[Any, Any] | VectorEnv,
        policy: Callable[..., Any] | None = None,
        *,
        length: int,
        seed: int | None = None,
        initial_state: Any = None,
        info_keys: Iterable[str] | Mapping[str, Any] = (),
        total_steps: int | None = None,
        progress: bool = False,
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        checks.callable_or_none("policy", policy)
        length = checks.integer("length", length)
        self._seed, progress = checks.seed(seed), checks.flag("progress", progress)
        self._total = None if total_steps is None else checks.integer("total_steps", total_steps)
        if policy is None and initial_state is not None:
            raise ValueError("initial_state was given without a policy to use it")

        self.env = _as_vector_env(env)
        self.steps = 0
        lanes = self.env.num_envs
        self._tap = VectorTap(self.env, length, info_keys, autoreset_mode)
        self._recorder = self._tap.recorder
        self._action_space = self.env.single_action_space
        self._policy = random_policy(self.env, self._seed) if policy is None else policy
        self._state = None if initial_state is None else RecurrentState(initial_state, lanes)
        if self._seed is not None and ale.is_ale(self._tap.base):
            self._seed = ale.ale_seed(self._seed, lanes)
        self._obs: Any = None
        self._closed = False
        self._scores = Scores(lanes, self._total, progress)
        self._scores.make_room(length * lanes)

    def collect(self, rows: int | None = None) -> Chunk:
        """Run the policy for one chunk. With `rows`, stop there and pad the rest."""
        recorder = self._recorder
        rows = recorder.length if rows is None else checks.integer("rows", rows, 1, recorder.length)
        if self._closed:
            raise RuntimeError("this Collector is closed")
        if self._exhausted():
            raise RuntimeError(f"this Collector has taken its total_steps of {self._total}")
        while not recorder.finished:
            if recorder.row >= rows or self._spent():
                recorder.flush()  # emits nothing if all rows were filler
            else:
                self._step()
        self._scores.show(self.steps)
        return recorder.finished.pop(0)

    def flush(self) -> Chunk | None:
        """Return the rows that an error or Ctrl-C left unfinished, padded, or None if none."""
        self._recorder.flush()
        return self._recorder.finished.pop(0) if self._recorder.finished else None

    def pop_episodes(self) -> list[EpisodeScore]:
        """Return `(lane, score, length)` for each episode that finished since the last call.

        On `make_atari`, these are whole games with their unclipped scores.
        """
        return self._scores.pop()

    def close(self) -> None:
        """Close the env and the progress bar."""
        if not self._closed:
            self._closed = True
            self._scores.close()
            self.env.close()

    def __iter__(self) -> Collector:
        return self

    def __next__(self) -> Chunk:
        if self._exhausted():
            raise StopIteration
        try:
            return self.collect()
        except StopIteration as error:  # it would end the user's loop as if all were well
            raise RuntimeError("the policy or the env raised StopIteration") from error

    def __enter__(self) -> Collector:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _spent(self) -> bool:
        return self._total is not None and self.steps >= self._total

    def _exhausted(self) -> bool:
        return self._spent() and not self._recorder.row and not self._recorder.finished

    def _step(self) -> None:
        tap, recorder, recurrent = self._tap, self._recorder, self._state
        if not tap.in_sync:
            self._reset(None)
        elif tap.waiting is not None and tap.mode is AutoresetMode.DISABLED:
            # The options reach the sub-envs, and many take any dict to mean more than None does.
            self._reset(None if tap.waiting.all() else MaskOptions(tap.waiting.copy()))

        obs = recorder.obs_spec.convert(self._obs)
        if recurrent is None:
            state, output = None, self._policy(obs)
        else:
            state = recurrent.entering(recorder.reset[recorder.row])
            output = self._policy(obs, recurrent.for_policy())
        extras = next_state = None
        if isinstance(output, PolicyOutput):
            output, extras, next_state = output.action, output.extras, output.state
        if recurrent is not None:
            next_state = recurrent.checked(next_state)
        elif next_state is not None:
            raise ValueError("the policy returned a state; pass initial_state to the Collector")
        action = recorder.action_spec.copy(output)
        if extras is not None or state is not None:
            recorder.annotate(Note(extras, state, next_state))

        filler = tap.waiting
        self._obs, reward, *_ = tap.step(action, action_for_env(self._action_space, action))
        if recurrent is not None:
            recurrent.advance(next_state)
        self._scores.step(*scored(tap.base, as_numpy(reward), tap.ended))
        self.steps += recorder.num_lanes
        if filler is not None:
            self._scores.restart(filler)
            self.steps -= int(np.count_nonzero(filler))

    def _reset(self, options: dict[str, Any] | None) -> None:
        self._obs, _ = self._tap.reset(self._seed, options)
        self._seed = None
        self._scores.restart(self._recorder.reset[self._recorder.row])


def _as_vector_env(env: Any) -> VectorEnv:
    if isinstance(env, VectorEnv):
        return env
    if isinstance(env, str):
        return make_vec(env, 1, autoreset_mode=AutoresetMode.DISABLED)
    single = as_gymnasium(env, "an env id, a gymnasium.Env or a gymnasium.vector.VectorEnv")
    return make_vec(lambda: single, 1, autoreset_mode=AutoresetMode.DISABLED)
