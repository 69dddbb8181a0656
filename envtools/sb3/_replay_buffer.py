"""The envtools replay buffer, behind SB3's interface."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from envtools._data import checks, nest
from envtools._data.boundary import Origin, new_stream
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.sparse import Sparse
from envtools._data.transitions import Transitions
from envtools.buffers import ReplayBuffer
from envtools.sb3._dialect import Infos, flags

_VERSION = 1
_FEW_ENVS = 16  # up to this many, adding the envs' steps one by one is quicker than as a chunk


class NStepReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for any off-policy SB3 algorithm, set by `replay_buffer_kwargs`.

    Where an observation is not its env's last `next_obs`, the env was reset, and windows end there.

    Args:
        gamma: The model's gamma. SB3 does not pass it on, so it has no default.
        n_steps: The most rewards to sum.
        frame_stack: The frames along an image's first axis, each of which is then stored once.
        compress: Store images losslessly compressed.
        seed: Seeds the sampling. By default it follows from the model's seed.
        handle_timeout_termination: False treats a time limit as a termination, as in SB3.
        optimize_memory_usage: Changes nothing, as observations are always stored once.

    Attributes:
        replay: The `envtools.ReplayBuffer` that holds the steps, in SB3's shapes and scaling.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        gamma: float | None = None,
        n_steps: int = 3,
        frame_stack: int | None = None,
        compress: bool = False,
        seed: int | None = None,
        _alpha: float | None = None,
    ) -> None:
        if gamma is None:
            raise TypeError(
                "NStepReplayBuffer needs the model's gamma, which SB3 does not pass on: "
                "use replay_buffer_kwargs={'n_steps': 3, 'gamma': 0.99}"
            )
        self.n_steps, self.gamma = checks.integer("n_steps", n_steps), checks.real("gamma", gamma)
        capacity = max(checks.integer("buffer_size", buffer_size), n_envs)
        # SB3's own ReplayBuffer.__init__ would allocate its arrays.
        buffers.BaseBuffer.__init__(
            self, capacity // n_envs, observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        seed = int(np.random.randint(2**31)) if seed is None else seed
        options: dict[str, Any] = {"frame_stack": frame_stack, "compress": compress, "seed": seed}
        self.replay = ReplayBuffer(capacity, gamma=gamma, n=n_steps, alpha=_alpha, **options)
        self._beta = 0.4
        self._last_sample: Transitions | None = None
        self._stream, self._rows = new_stream(), 0
        self._cut()

    def _cut(self) -> None:
        """End every env's open window, for when steps were missed and the buffer cannot tell."""
        self._last: tuple[Nest, np.ndarray] | None = None  # the last next_obs, and which ended

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Infos
    ) -> None:
        """Store one step of every env."""
        count = len(infos)
        obs, next_obs = self._as_stored(obs, (count,)), self._as_stored(next_obs, (count,))
        action = self._stored_actions(action, (count,))
        terminated, truncated = flags(done if count > 1 else np.asarray(done).ravel(), infos)
        if not self.handle_timeout_termination:
            terminated |= truncated
        reward = np.asarray(reward, np.float32).reshape(count)
        fields = obs, action, reward, terminated, truncated, self._starts(obs, count)
        if count <= _FEW_ENVS:
            self._add_steps(next_obs, *fields)
        else:
            self._add_row(next_obs, fields)
        self._last = nest.apply(np.copy, next_obs), terminated | truncated

    def _starts(self, obs: Nest, count: int) -> np.ndarray:
        """Mark the envs whose last step ended an episode, or did not lead to `obs`."""
        last, self._last = self._last, None
        if last is None or len(last[1]) != count:
            return np.ones(count, bool)
        expected, ended = last
        if type(obs) is np.ndarray and obs.tobytes() == expected.tobytes():
            return ended
        return ended | nest.differs(obs, expected)

    def _add_steps(self, next_obs: Nest, obs: Nest, action: np.ndarray, *outcome: Any) -> None:
        outcomes = list(zip(*[array.tolist() for array in outcome], strict=True))
        rows = _each(obs, len(action)), action, _each(next_obs, len(action))
        self.replay._add_steps(zip(*rows, itertools.repeat(None), outcomes, strict=False))

    def _add_row(self, next_obs: Nest, fields: tuple[Nest, ...]) -> None:
        obs, action, reward, terminated, truncated, reset = nest.apply(lambda x: x[None], fields)
        lanes = np.arange(reward.size)
        self._rows += 1
        chunk = Chunk(
            obs, action, reward, terminated, truncated, reset, np.ones(reward.shape, bool),
            extras={},
            state=None,
            _successors=Sparse(lanes.astype(np.int32)[None], next_obs),
            _next_states=None,
            _origin=Origin(self._stream, lanes, np.full(len(lanes), self._rows), False),
        )  # fmt: skip
        self.replay.add(chunk)

    def _add_chunk(self, chunk: Chunk) -> None:
        """Store a chunk whose observations and actions are as SB3 would pass them to `add`."""
        slot, successors = chunk._successors
        count = len(nest.leaves(successors)[0])
        if not self.handle_timeout_termination:
            chunk = dataclasses.replace(chunk, terminated=chunk.terminated | chunk.truncated)
        self.replay.add(
            dataclasses.replace(
                chunk,
                obs=self._as_stored(chunk.obs, chunk.shape),
                action=self._stored_actions(chunk.action, chunk.shape),
                extras={},
                state=None,
                _successors=Sparse(slot, self._as_stored(successors, (count,))),
                _paired_obs=None,
            )
        )

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw n-step transitions. `VecNormalize` scales and clips their rewards one by one."""
        each_reward = env.normalize_reward if env is not None and env.norm_reward else None
        batch = self.replay._sample(batch_size, self.n_steps, self.gamma, self._beta, each_reward)
        self._last_sample = batch
        fields = (
            self._normalize_obs(batch.obs, env),
            batch.action,
            self._normalize_obs(batch.next_obs, env),
            (batch.discount == 0).astype(np.float32)[:, None],
            batch.reward[:, None],
            (self.gamma**batch.num_steps).astype(np.float32)[:, None],
        )
        kind = DictReplayBufferSamples if isinstance(batch.obs, dict) else ReplayBufferSamples
        return kind(*nest.apply(lambda x: torch.from_numpy(x).to(self.device), fields))

    def reset(self) -> None:
        """Empty the buffer."""
        seed = int(np.random.randint(2**31))
        self.replay = ReplayBuffer(**self.replay._settings(), seed=seed)
        self._cut()

    def size(self) -> int:
        """The steps held for each env."""
        return min(-(-len(self.replay) // self.n_envs), self.buffer_size)

    # SB3's base class assigns these two. Here they follow from the steps that are held.
    pos = property(lambda self: self.size() % self.buffer_size, lambda self, value: None)
    full = property(lambda self: self.size() == self.buffer_size, lambda self, value: None)

    @property
    def dones(self) -> Any:  # type: ignore[override]
        """Takes the flag that SB3 writes under `optimize_memory_usage`; resets are seen anyway."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last_sample": None, "_last": None, "version": _VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _VERSION:
            raise ValueError(
                f"this replay buffer was saved in format {state['version']}, and this envtools "
                f"reads formats up to {_VERSION}: upgrade envtools"
            )
        vars(self).update(state)

    def _as_stored(self, obs: Any, lead: tuple[int, ...]) -> Nest:
        space = self.observation_space
        shape: Any = self.obs_shape
        if not isinstance(space, spaces.Dict):
            return _shaped("obs", obs, lead, shape, space.dtype)
        if not isinstance(obs, dict) or obs.keys() != space.keys():
            raise ValueError(f"obs must be a dict of {list(space)}, got {checks.brief(obs)}")
        return {
            k: _shaped(f"obs[{k!r}]", obs[k], lead, shape[k], s.dtype) for k, s in space.items()
        }

    def _stored_actions(self, action: Any, lead: tuple[int, ...]) -> np.ndarray:
        dtype = self._maybe_cast_dtype(self.action_space.dtype)
        stored = _shaped("action", action, lead, self.action_space.shape or (1,), dtype)
        return stored.reshape(*lead, self.action_dim)


def _each(obs: Nest, count: int) -> Any:
    """Split a batch of observations by env."""
    if isinstance(obs, dict):
        return [{key: x[env] for key, x in obs.items()} for env in range(count)]
    return obs


def _shaped(name: str, value: Any, lead: tuple[int, ...], item: Any, dtype: Any) -> np.ndarray:
    """Check a batch, and give a Discrete the axis of 1 that it has in SB3's buffers."""
    array = np.asarray(value, dtype)
    if array.shape == lead + item:
        return array
    if array.shape == lead and item == (1,):
        return array[..., None]
    if lead == (1,) and array.shape in (item, ()) and array.size == np.prod(item):
        return array.reshape(lead + item)  # SB3 takes a single env's step without its batch axis
    raise ValueError(f"{name} must have shape {lead + item} for this model, got {array.shape}")


def copy_steps(stock: buffers.ReplayBuffer, target: NStepReplayBuffer) -> None:
    """Add all that one of SB3's own buffers holds, oldest first."""
    size, saving = stock.buffer_size, stock.optimize_memory_usage
    # When saving memory, the oldest row's observation has been overwritten by the newest next_obs.
    first = stock.pos - size + saving if stock.full else 0
    for row in (np.arange(first, stock.pos) % size).tolist():
        following = stock.observations if saving else stock.next_observations
        target.add(
            nest.take(stock.observations, row),
            nest.take(following, (row + saving) % size),
            stock.actions[row].reshape(stock.n_envs, *(target.action_space.shape or (1,))),
            stock.rewards[row],
            stock.dones[row],
            [{"TimeLimit.truncated": timeout} for timeout in stock.timeouts[row]],
        )
    target._cut()
