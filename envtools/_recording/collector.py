"""`Collector`: runs a policy in an environment and yields chunks."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, Literal, Protocol, TypeAlias

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward

from envtools._data import checks, nest
from envtools._data.assembly import checked_chunk
from envtools._data.chunk import Chunk
from envtools._data.closing import Closing
from envtools._data.nest import Nest
from envtools._data.saving import StateDict, new_state, reading
from envtools._envs import modes
from envtools._envs.decoder import Decoder, dialect_of
from envtools._envs.dialect import EnvInputs, GymnasiumDialect, TrustedDialect
from envtools._envs.info import InfoKeys
from envtools._envs.spaces import action_for_env, as_gymnasium
from envtools._recording.policy import (
    Arrays,
    Policy,
    PolicyOutput,
    RandomPolicy,
    RecurrentPolicy,
    RecurrentState,
)
from envtools._recording.recorder import VectorRecorder
from envtools._recording.scores import EpisodeScore, ScoreBoard, ScoreTracker
from envtools.vector._adapters import as_vector_env, needs_adapter
from envtools.vector._env import make_vec

_STATE_VERSION = 1
_TOKEN = "_envtools_token"  # the attribute of an env that holds the token of whoever runs it


class Batched(Protocol):
    """A vector env of any library that `as_vector_env` knows."""

    num_envs: Any


EnvLike: TypeAlias = str | gymnasium.Env[Any, Any] | VectorEnv | Batched


class Collector(Closing):
    """An iterator of `[length, N]` chunks, and a context manager that closes the env.

    It steps only while you wait for a chunk, so each chunk comes from the policy as it is now.
    What an env may return is the same as for `RecordChunks` and `VectorRecordChunks`.

    **Errors.** The rows so far stay for the next `collect` or `flush`. If the policy raised, the
    episodes carry on. If the env raised, or a check of what it returned, it may have moved, so
    every lane is reset and its episode truncated. Ctrl-C may lose the chunk under way and an
    episode's score, but leaves no wrong row. A signal handler may call `state_dict`. For any other
    call from a handler or another thread, set a flag, and act on it between chunks.

    **Copies.** A collector that is forked, pickled or deep-copied becomes a stream of its own. Both
    carry on with the open chunk, so `flush` first if its rows must not reach a learner twice.
    MuJoCo, Box2D and ALE envs lose their state in a pickle or a deep copy, so such a copy resets
    the env and truncates its episodes. It has no progress bar, and an env with workers cannot be
    copied. For a checkpoint, use `state_dict`.

    Args:
        env: An env id, a `gymnasium.Env` or a `VectorEnv` in any autoreset mode, or anything
            that `as_vector_env` takes. An env that gives tensors gets its actions as tensors. For
            a class, or a function that makes an env, use `make_vec(fn, n)`.
        policy: Called as `policy(obs)` on a batch, or as `policy(obs, state)` if `initial_state`
            is given. It returns the actions or a `PolicyOutput`. None means random actions.
            It gets NumPy arrays in the space's dtypes. It may return tensors, which are detached.
            Actions are recorded as given; the env's copy is clipped to a Box's bounds.
        length: The rows in each chunk.
        seed: Seeds the first reset, and the random actions.
        initial_state: One lane's recurrent state. Lanes go back to it when an episode begins, and
            it is read anew each time, so it may be learned.
        info_keys: Keys of `step`'s info to record in `extras`, as for `RecordChunks`.
        total_steps: Stop with the row that brings the valid steps, over all lanes, to this many.
            Every lane moves on each row, so `steps` may pass it by up to `N - 1`.
        progress: Show a progress bar with the mean score of the last 100 episodes.
        autoreset_mode: How a vector env resets, if it does not declare that itself.
        reset_options: The `options` of the reset that begins each episode. A vector env's own
            autoreset takes none, so a finished lane is reset with them through `reset_mask`.
            In same-step mode that is a second reset, which disabled autoreset spares. It works for
            an id, a single env, disabled autoreset, `make_vec`, `SyncVectorEnv` and
            `AsyncVectorEnv`, but not under the vector `NormalizeObservation` or `NormalizeReward`.
            Other envs are refused: set the options in a wrapper of each single env.
        scores: Where episodes' scores come from. `"auto"` goes by `info["episode"]` where the env
            reports it, so that scaled rewards and lost lives make no difference, and otherwise sums
            the rewards. `"reward"` always sums them. With `"info"`, only a report gives a score.
            `EpisodeScore` has the rules.

    Attributes:
        env: The vector env that is being run.
        steps: The valid steps taken so far, over all lanes.

    Examples:
        >>> def policy(obs):
        ...     return (obs[:, 2] > 0).astype(int)  # push the way that the pole leans
        >>> with Collector("CartPole-v1", policy, length=64, seed=0, total_steps=128) as collector:
        ...     [chunk.obs.shape for chunk in collector]
        [(64, 1, 4), (64, 1, 4)]
        >>> collector.pop_episodes()[0]
        EpisodeScore(lane=0, score=41.0, length=41)
    """

    def __init__(
        self,
        env: EnvLike,
        policy: Policy | RecurrentPolicy | None = None,
        *,
        length: int,
        seed: int | None = None,
        initial_state: Arrays | None = None,
        info_keys: InfoKeys = (),
        total_steps: int | None = None,
        progress: bool = False,
        autoreset_mode: AutoresetMode | str | None = None,
        reset_options: Mapping[str, object] | None = None,
        scores: Literal["auto", "info", "reward"] = "auto",
    ) -> None:
        checks.callable_or_none("policy", policy)
        length = checks.integer("length", length)
        seed = checks.seed(seed)
        progress = checks.flag("progress", progress)
        checks.choice("scores", scores, ("auto", "info", "reward"))
        self._total = None if total_steps is None else checks.integer("total_steps", total_steps)
        if policy is None and initial_state is not None:
            raise ValueError("initial_state was given without a policy to use it")
        checks.instance("reset_options", reset_options, Mapping | None, "a dict or None")
        self._reset_options = None if reset_options is None else dict(reset_options)
        if reset_options and "reset_mask" in reset_options:
            raise ValueError("reset_options must not hold 'reset_mask': the Collector picks lanes")

        given = env
        if needs_adapter(env, autoreset_mode):
            env = as_vector_env(env, autoreset_mode=autoreset_mode)
            autoreset_mode = None
        self.env = _vectorized(env)
        decoder = Decoder.for_env(self.env, autoreset_mode)
        self._inputs = EnvInputs(dialect_of(self.env))
        self._resets_lanes = decoder.mode is AutoresetMode.DISABLED
        if self._reset_options and not self._resets_lanes:
            self._resets_lanes = _must_replace_autoreset(self.env, decoder)
        self._action_space = self.env.single_action_space
        self._recorder = VectorRecorder(
            decoder, self._action_space, length, info_keys, env=self.env
        )

        # The token is `intact` while the env, the recorder, the recurrent state and the scores
        # agree. A step that raises leaves it broken, and so does another collector that takes over
        # the env, as `evaluate` may. The next step then begins with a reset of all lanes.
        self._token = SimpleNamespace(intact=False)
        self._token_holders = [self.env.unwrapped, getattr(given, "unwrapped", given)]
        self._ended: np.ndarray | None = None  # the lanes whose episode the last step ended
        self._closed = False

        if policy is None:
            policy = RandomPolicy(self.env, seed)
        self._policy: Callable[..., Arrays | PolicyOutput] = policy
        lanes = decoder.num_lanes
        self._state = None if initial_state is None else RecurrentState(initial_state, lanes)
        self._given_seed = seed
        self._run_seed = seed  # or that of a loaded state, if none was given
        self._reset_seed = None if seed is None else decoder.dialect.seed(seed)

        self._earlier_steps = 0
        self._board = ScoreBoard(self._total, progress)
        source = "reports" if scores == "info" else scores
        self._tracker = ScoreTracker(self.env, decoder, source)

    @property
    def steps(self) -> int:
        """The valid steps taken so far, over all lanes. Set it to resume an earlier run's count."""
        return self._earlier_steps + self._recorder.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._earlier_steps = steps - self._recorder.steps

    def collect(self, rows: int | None = None) -> Chunk:
        """Run the policy for one chunk.

        Args:
            rows: Stop after so many rows, and pad the rest.

        Returns:
            A `[length, N]` chunk.
        """
        recorder = self._recorder
        rows = recorder.length if rows is None else checks.integer("rows", rows, 1, recorder.length)
        if self._closed:
            raise RuntimeError("this Collector is closed")
        if self._exhausted():
            raise RuntimeError(f"this Collector has taken its total_steps of {self._total}")
        while not recorder.chunks:  # rows that are all filler make no chunk
            count = rows - recorder.row
            if self._total is not None:  # without filler, so many rows would reach the total
                count = min(count, math.ceil((self._total - self.steps) / recorder.num_lanes))
            if count <= 0:
                recorder.flush()
            for _ in range(count):
                for episode in self._step():
                    self._board.add(*episode)
        if self._tracker.hidden_by:  # such scores must reach neither the bar nor a checkpoint
            self._board.pop()
            self._board.recent.clear()
        self._board.show(self.steps)
        return recorder.chunks.popleft()

    def flush(self) -> Chunk | None:
        """Take the rows that an error or Ctrl-C left behind.

        Returns:
            A `[length, N]` chunk, padded if need be, or None if there are no such rows.
        """
        self._recorder.flush()
        return self._recorder.chunks.popleft() if self._recorder.chunks else None

    def pop_episodes(self) -> list[EpisodeScore]:
        """Take the episodes that have finished since the last call. They wait in 16 bytes each.

        Returns:
            `(lane, score, length)` for each, oldest first. On `make_atari`, these are whole games
            with their unclipped scores.

        Raises:
            ValueError: If a stock wrapper changes the rewards, and nothing inside it reports.
        """
        self._tracker.check()
        return self._board.pop()

    def state_dict(self) -> StateDict:
        """Describe the run so far, for a checkpoint. The collector stays as it is.

        The state has the count of steps, the seed, the scores that have not been popped, and any
        rows that an error or Ctrl-C left behind. It has nothing of the env or the policy. A signal
        handler may call this at any time. A chunk that has just been finished then counts among the
        steps, even if your loop has not received it yet.

        Returns:
            Plain data, which `torch.save`, `pickle` and `json` take.
        """
        held = []
        retake = 0
        for chunk in self._recorder.held_chunks():
            try:
                held.append(_encode(chunk.__getstate__()))
            except TypeError:  # it holds a class that `torch.load` would refuse
                retake += int(chunk.valid.sum())
        finished = [list(episode) for episode in self._board.finished()]
        return new_state(
            "Collector",
            _STATE_VERSION,
            steps=int(self.steps),  # with those of `held` and `retake`
            seed=self._run_seed,
            finished=finished,
            unread=len(finished),  # the format has it
            recent=list(self._board.recent),
            held=held,  # the chunks that were not given out, each as the fields of its pickle
            retake=retake,  # the valid steps of such chunks as are not plain data
        )

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Carry on from a checkpoint, with new episodes in a new stream.

        The checkpoint's counts, scores and rows replace this collector's own, and its steps count
        towards this collector's `total_steps`. A seeded run goes on with a seed made from its seed
        and its steps, so it does not replay its start, and resuming twice gives the same data.
        An episode that was running at the checkpoint has no score, and the recurrent state starts
        afresh. A damaged or newer state raises a `ValueError`, and leaves the collector as it was.

        EnvPool ignores the seed of a reset, so it would repeat its first episodes. Make the pool
        with `seed=int(np.random.default_rng([seed, state["steps"]]).integers(2**30))`.

        Args:
            state: The result of `state_dict`, in this release or an earlier one. Its rows come
                out first. If they are not `[length, N]`, as many steps are taken again instead.

        Examples:
            >>> with Collector("CartPole-v1", length=8, seed=0, total_steps=24) as collector:
            ...     chunk = collector.collect()
            ...     state = collector.state_dict()
            >>> with Collector("CartPole-v1", length=8, seed=0, total_steps=24) as collector:
            ...     collector.load_state_dict(state)
            ...     [collector.steps for chunk in collector]
            [16, 24]
        """
        recorder = self._recorder
        # All is read before anything changes, so that a damaged state leaves no trace.
        with reading(state, "Collector", _STATE_VERSION) as saved:
            steps = checks.integer("steps", saved["steps"], 0) - int(saved["retake"])
            seed = checks.seed(saved["seed"])
            finished = [(int(lane), float(score), int(n)) for lane, score, n in saved["finished"]]
            recent = [float(score) for score in saved["recent"]]
            held = []
            for fields in saved["held"]:
                chunk = object.__new__(Chunk)
                chunk.__setstate__(_decode(fields))
                chunk = checked_chunk("held", chunk)
                if chunk.shape == (recorder.length, recorder.num_lanes):
                    held.append(chunk)
                else:
                    steps -= int(chunk.valid.sum())
            self._board.restore(finished, recent, max(steps, 0))  # last, as it checks `finished`
        recorder.resume(held)
        self.steps = max(steps, 0)
        self._run_seed = seed if self._given_seed is None else self._given_seed
        self._reseed()

    def close(self) -> None:
        """Close the env and the progress bar."""
        if not self._closed:
            self._closed = True
            self._board.close()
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

    def _reseed(self) -> None:
        """Give a seeded run random numbers that it has not used, from the coming reset on."""
        if self._run_seed is None:
            return
        seeds = np.random.SeedSequence(self._run_seed, spawn_key=(2, max(self.steps, 0)))
        seed = int(seeds.generate_state(1)[0]) % 2**30  # lanes add to it, and some take 31 bits
        self._reset_seed = self._recorder.decoder.dialect.seed(seed)
        if isinstance(self._policy, RandomPolicy):
            self._policy = RandomPolicy(self.env, seed)

    def _exhausted(self) -> bool:
        """Tell whether `total_steps` have been taken, and all of them given out."""
        if self._total is None or self.steps < self._total:
            return False
        return self._recorder.row == 0 and not self._recorder.chunks

    def _step(self) -> list[EpisodeScore]:
        """Record one row, after any reset that it needs. Return the episodes that it finished."""
        recorder = self._recorder
        token = self._token
        if not (recorder.in_sync and token.intact):
            self._reset(None)
        elif self._resets_lanes and self._ended is not None:
            self._reset(self._ended)

        action, next_state = self._ask_policy()
        if not token.intact:
            raise RuntimeError("the policy ran this Collector's env; give it an env of its own")
        env_action = action_for_env(self._action_space, action)
        recorder.act(action, env_action)
        token.intact = False
        step = recorder.record(self.env.step(self._inputs.actions(env_action)))
        self._ended = step.ended
        if self._state is not None and next_state is not None:
            self._state.current = next_state
        episodes = self._tracker.step(step)
        token.intact = True
        return episodes

    def _ask_policy(self) -> tuple[Nest, Nest | None]:
        """Annotate the coming step, and return its action and the state that follows it."""
        recorder = self._recorder
        obs = recorder.copy_obs()  # the policy may change it in place
        state = extras = returned_state = next_state = None
        if self._state is None:
            output = self._policy(obs)
        else:
            output = self._policy(obs, self._state.for_policy(recorder.episode_starts))
        if isinstance(output, PolicyOutput):
            extras = output.extras
            returned_state = output.state
            output = output.action
        if (returned_state is None) != (self._state is None):
            raise ValueError(
                "a recurrent policy must return PolicyOutput(action, state=...), and you must "
                "pass initial_state to the Collector; do both or neither"
            )
        if self._state is not None:
            state = self._state.current
            next_state = self._state.spec.copy(returned_state)
        try:
            action = recorder.action_spec.copy(output)
        except (ValueError, RuntimeError) as error:  # the latter for a tensor with a gradient
            if not isinstance(output, tuple):
                raise
            raise ValueError(
                f"the policy returned a tuple of {len(output)} that is not a batch of actions "
                f"({error}); return the actions alone, or to record more than those, "
                "PolicyOutput(action, extras={'log_prob': log_prob})"
            ) from None
        if extras is not None or state is not None:
            recorder.annotate(extras, state, next_state)
        return action, next_state

    def _reset(self, mask: np.ndarray | None) -> None:
        """Reset the lanes of `mask`. With None, take the env over and reset them all."""
        if mask is None:
            for env in self._token_holders:
                attributes = getattr(env, "__dict__", {})  # past any wrapper's `__getattr__`
                attributes.get(_TOKEN, self._token).intact = False  # of whoever ran it before
                attributes[_TOKEN] = self._token
            if self._recorder.env_was_rebuilt and self._reset_seed is None:
                self._reseed()  # such a copy has lost its random numbers too
        # The options reach the sub-envs, and many take any dict to mean more than None does.
        options = None if self._reset_options is None else dict(self._reset_options)
        if mask is not None and not mask.all():
            options = self._inputs.masked(mask, options)
        self._token.intact = False
        obs, _ = self._recorder.reset(self.env, self._reset_seed, options)
        self._inputs.follow(obs)
        self._ended = None
        self._reset_seed = None
        self._tracker.restart(self._recorder.episode_starts)
        self._token.intact = True


def _must_replace_autoreset(env: VectorEnv, decoder: Decoder) -> bool:
    """Tell whether it takes masked resets to give each episode options. Raise if they may fail."""
    dialect = decoder.dialect
    *wrappers, base = modes.layers(env)
    if type(base).__module__ == "gymnasium.envs.classic_control.cartpole":
        return False  # it keeps its options for its autoresets
    # These two cannot reset only some lanes.
    normalizes = any(isinstance(w, (NormalizeObservation, NormalizeReward)) for w in wrappers)
    wrappers_allow = modes.has_only_stock_wrappers(env) and not (normalizes and env.num_envs > 1)
    is_plain = type(dialect) in (GymnasiumDialect, TrustedDialect) and dialect.is_trusted
    if is_plain and wrappers_allow and not decoder.keeps_pending:
        return True
    raise ValueError(
        f"only the first episodes would get reset_options, since {env} begins later ones by "
        "itself; set the options in a wrapper of each single env, or use envtools.make_vec with "
        "no vector wrapper"
    )


def _vectorized(env: object) -> VectorEnv:
    """Make an id or a single env into one lane, which the collector resets by itself."""
    if isinstance(env, VectorEnv):
        return env
    if isinstance(env, str):
        return make_vec(env, 1, autoreset_mode=AutoresetMode.DISABLED)
    kinds = "an env id, a gymnasium.Env or a VectorEnv (for a class or function, use make_vec)"
    single = as_gymnasium(env, kinds)
    return make_vec(lambda: single, 1, autoreset_mode=AutoresetMode.DISABLED)


def _encode(value: Any) -> object:
    """Write a held chunk's fields as plain data. States are saved, so the format must stay.

    A container is `[kind, contents]`, and an array `["array", dtype, shape, items]`. Its items are
    base64 of its bytes, or a list if they are objects, such as text.
    """
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is dict:
        pairs = [[_encode(nest.plain_key(key)), _encode(item)] for key, item in value.items()]
        return ["dict", pairs]
    if type(value) is tuple:
        return ["tuple", [_encode(item) for item in value]]
    if type(value) is not np.ndarray:
        raise TypeError(f"{type(value)} is not plain data")
    if value.dtype.hasobject:
        items: object = [_encode(item) for item in value.flat]
    else:
        items = base64.b64encode(value.tobytes()).decode()
    return ["array", value.dtype.str, list(value.shape), items]


def _decode(saved: Any) -> Any:
    """Undo `_encode`."""
    if not isinstance(saved, list):
        return saved
    if saved[0] == "dict":
        return {_decode(key): _decode(item) for key, item in saved[1]}
    if saved[0] == "tuple":
        return tuple(map(_decode, saved[1]))
    _, dtype, shape, items = saved
    if np.dtype(dtype).hasobject:
        return np.fromiter(map(_decode, items), object).reshape(shape)
    return np.frombuffer(base64.b64decode(items, validate=True), dtype).reshape(shape).copy()
