"""The envtools replay buffer, behind SB3's interface.

SB3 saves a model's `replay_buffer_class` by its module's name, so this module is public.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import VecNormalize

from envtools._data import checks, nest
from envtools._data.boundary import new_stream
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.saving import check_version
from envtools._data.transitions import Transitions
from envtools._envs.dialect import Infos, flags, for_each_lane
from envtools._table.schema import Steps
from envtools.buffers import ReplayBuffer
from envtools.sb3._replay_grid import GridBuffer, Samples, as_samples

__all__ = ["NStepReplayBuffer"]

_PICKLE_VERSION = 1
_OWN_ATTRIBUTES = (
    "replay",
    "n_steps",
    "gamma",
    "_beta",
    "_stream",
    "_rows",
    "_last",
    "_first_row",
    "_goes_on",
    "_draws_as_stock",
    "_sampled",
    "_updated",
)


class NStepReplayBuffer(GridBuffer):
    """A `replay_buffer_class` for any off-policy SB3 algorithm, set by `replay_buffer_kwargs`.

    Where an observation is not its env's last `next_obs`, the env was reset, and windows end there.

    SB3's `observations`, `next_observations`, `actions`, `rewards`, `dones` and `timeouts` are
    built when they are read. A write to one reaches the buffer, or raises.

    Args:
        buffer_size: How many steps to keep, over all envs. SB3 passes this and the next four.
        observation_space: The model's.
        action_space: The model's.
        device: Where samples go.
        n_envs: How many envs each `add` has a step of.
        gamma: The model's gamma. SB3 does not pass it on, so it has no default.
        n_steps: The most rewards to sum.
        frame_stack: The frames along an image's first axis, each of which is then stored once.
        compress: Store images losslessly compressed.
        seed: Gives the buffer a generator of its own. Without one it draws the rows that SB3's
            buffers would, from NumPy's global generator.
        handle_timeout_termination: False treats a time limit as a termination, as in SB3.
        optimize_memory_usage: Pass over the oldest row when drawing, as SB3 then does. Observations
            are always stored once.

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
        self.n_steps = checks.integer("n_steps", n_steps)
        self.gamma = checks.real("gamma", gamma)
        self.n_envs = n_envs
        self.buffer_size = max(checks.integer("buffer_size", buffer_size) // n_envs, 1)
        self._start_with(
            ReplayBuffer(
                self.buffer_size * n_envs,
                gamma=gamma,
                n=n_steps,
                alpha=_alpha,
                frame_stack=frame_stack,
                compress=compress,
                seed=_seed_from_numpy() if seed is None else seed,
            )
        )
        # SB3's own ReplayBuffer.__init__ would allocate its arrays.
        buffers.BaseBuffer.__init__(
            self, self.buffer_size, observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._draws_as_stock = seed is None and _alpha is None
        self._beta = 0.4
        self._stream = new_stream()  # this and the next are only for 0.1.0 to find in a pickle
        self._rows = 0

    def _start_with(self, replay: ReplayBuffer) -> None:
        self.replay = replay
        self._first_row = 0
        self._goes_on = np.zeros(replay.capacity, bool)
        # A model clears these two, to find out whether its `train` uses the priorities.
        self._sampled = False
        self._updated = False
        self._cut()

    def _cut(self) -> None:
        """End every env's open window, for when steps were missed and the buffer cannot tell."""
        self._last: tuple[Nest, np.ndarray] | None = None  # the last next_obs, and which ended

    def add(
        self,
        obs: Nest,
        next_obs: Nest,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Infos,
    ) -> None:
        """Store one step of every env.

        Args:
            obs: `[n_envs, ...]`.
            next_obs: `[n_envs, ...]`, with the final observation where an episode ended.
            action: `[n_envs, ...]`.
            reward: `[n_envs]`.
            done: `[n_envs]` flags.
            infos: A dict for each env, in which `"TimeLimit.truncated"` marks a time limit.
        """
        count = np.size(done)
        infos = for_each_lane(infos, count)
        obs = self._as_stored(obs, count)
        next_obs = self._as_stored(next_obs, count)
        action = self._stored_actions(action, (count,))
        reward = np.asarray(reward, np.float32).reshape(count)
        terminated, truncated = flags(np.asarray(done).ravel(), infos)
        if not self.handle_timeout_termination:
            terminated |= truncated
        reset = self._starts(obs, count)
        self.replay._add_steps(Steps(obs, action, reward, next_obs, terminated, truncated, reset))
        ended = terminated | truncated
        self._note_newest(~ended)
        self._last = nest.apply(np.ndarray.copy, next_obs), ended

    def _note_newest(self, goes_on: np.ndarray) -> None:
        """Record for the steps that were just added whether their episodes go on."""
        table = self.replay._filled().ring.table
        capacity = len(self._goes_on)
        first = (table.end - len(goes_on)) % capacity
        if first + len(goes_on) <= capacity:
            self._goes_on[first : first + len(goes_on)] = goes_on
        else:
            self._goes_on.put(np.arange(first, first + len(goes_on)), goes_on, mode="wrap")

    def _copy_steps(self, stock: buffers.ReplayBuffer) -> None:
        """Add all that one of SB3's own buffers holds, oldest first."""
        size = stock.buffer_size
        saving = stock.optimize_memory_usage
        # When saving memory, the newest next_obs has overwritten the oldest row's observation.
        first = stock.pos - size + saving if stock.full else 0
        if (size, stock.n_envs) == (self.buffer_size, self.n_envs):  # every row keeps its place
            self._first_row = first + size if stock.full else 0
        following = stock.observations if saving else stock.next_observations
        for row in (np.arange(first, stock.pos) % size).tolist():
            self.add(
                nest.take(stock.observations, row),
                nest.take(following, (row + saving) % size),
                stock.actions[row].reshape(stock.n_envs, *(self.action_space.shape or (1,))),
                stock.rewards[row],
                stock.dones[row],
                [{"TimeLimit.truncated": timeout} for timeout in stock.timeouts[row]],
            )
        self._cut()

    def _starts(self, obs: Nest, count: int) -> np.ndarray:
        """Mark the envs whose last step ended an episode, or did not lead to `obs`."""
        last = self._last
        self._last = None  # in case this add is interrupted
        if last is None or len(last[1]) != count:
            return np.ones(count, bool)
        expected, ended = last
        if type(obs) is np.ndarray and type(expected) is np.ndarray:
            for env in ended.nonzero()[0].tolist():  # then, as a rule, one comparison does for all
                expected[env] = obs[env]
            if obs.tobytes() == expected.tobytes():
                return ended
        return ended | nest.differs(obs, expected)

    def _add_chunk(self, chunk: Chunk) -> None:
        """Store a chunk whose observations and actions are as SB3 would pass them to `add`."""
        chunk = chunk.map_obs(lambda obs: self._as_stored(obs, len(nest.leaves(obs)[0])))
        chunk = chunk.replace(action=self._stored_actions(chunk.action, chunk.shape), extras={})
        if not self.handle_timeout_termination:
            chunk = dataclasses.replace(chunk, terminated=chunk.terminated | chunk.truncated)
        self.replay.add(dataclasses.replace(chunk, state=None))
        ended = (chunk.terminated | chunk.truncated)[chunk.valid]
        if len(ended):
            self._note_newest(~ended[-self.replay.capacity :])

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None
    ) -> Samples:
        """Draw n-step transitions.

        Args:
            batch_size: How many.
            env: Normalises the observations, and scales and clips the rewards one by one.

        Returns:
            SB3's samples, with `[batch_size, 1]` `rewards`, `dones` and `discounts`. Those of a
            prioritized model also have `weights`, `[batch_size, 1]`, to multiply each row's loss
            by, and `indices`, `[batch_size]`, for `update_priorities`.
        """
        return self._as_samples(self._sample_arrays(batch_size, env))

    def update_priorities(
        self, indices: ArrayLike | torch.Tensor, priorities: ArrayLike | torch.Tensor
    ) -> None:
        """Set the priorities of sampled steps, in the `train` of a prioritized model.

        Args:
            indices: `[B]`, a sample's `indices`.
            priorities: `[B]` or `[B, 1]` numbers of at least 0, such as `td_error.abs()`.
        """
        if self.replay.alpha is None:
            raise ValueError("update_priorities needs a model made with prioritized=True")
        self.replay.update_priorities(_flat(indices), _flat(priorities))
        self._updated = True

    def _sample_arrays(self, batch_size: int, env: VecNormalize | None = None) -> Transitions:
        """Do `sample`, and leave the result as NumPy arrays."""
        self._sampled = True
        if not self._draws_as_stock:
            return self._windows(batch_size, env, None)
        return self._windows(
            batch_size, env, lambda count: self._draw_steps(self._draw_rows(count))
        )

    def _get_samples(  # type: ignore[override]
        self, batch_inds: np.ndarray, env: VecNormalize | None = None
    ) -> Samples:
        """SB3's way to read given rows, each at a random env."""
        rows = np.arange(self.size())[batch_inds]
        return self._as_samples(self._windows(len(rows), env, lambda _: self._draw_steps(rows)))

    def _windows(
        self, count: int, env: VecNormalize | None, choose: Callable[[int], np.ndarray] | None
    ) -> Transitions:
        each_reward = env.normalize_reward if env is not None and env.norm_reward else None
        batch = self.replay._sample(
            count, self.n_steps, self.gamma, self._beta, each_reward, choose
        )
        if env is None:
            return batch
        return dataclasses.replace(
            batch, obs=env.normalize_obs(batch.obs), next_obs=env.normalize_obs(batch.next_obs)
        )

    def _as_samples(self, batch: Transitions) -> Samples:
        return as_samples(batch, self.gamma, self.device, prioritized=self.replay.alpha is not None)

    def reset(self) -> None:
        """Empty the buffer."""
        self._start_with(ReplayBuffer(**self.replay._settings._asdict(), seed=_seed_from_numpy()))

    def __getstate__(self) -> dict[str, Any]:
        # Version 1 has the attributes of SB3's base class and of any subclass, and these.
        saved = {key: value for key, value in vars(self).items() if key not in _OWN_ATTRIBUTES}
        saved.update(version=_PICKLE_VERSION, replay=self.replay, n_steps=self.n_steps)
        saved.update(gamma=self.gamma, _beta=self._beta, _stream=self._stream, _rows=self._rows)
        # These three are optional: 0.1.0 neither writes nor needs them.
        saved.update(_first_row=self._first_row, _draws_as_stock=self._draws_as_stock)
        saved.update(_goes_on=np.packbits(self._goes_on[: len(self.replay)]))
        return saved

    def __setstate__(self, saved: dict[str, Any]) -> None:
        check_version("this replay buffer", saved["version"], _PICKLE_VERSION)
        for key in saved.keys() - {"version", *_OWN_ATTRIBUTES}:
            setattr(self, key, saved[key])
        self._start_with(saved["replay"])
        self.n_steps = saved["n_steps"]
        self.gamma = saved["gamma"]
        self._beta = saved["_beta"]
        self._stream = saved["_stream"]
        self._rows = saved["_rows"]
        self._first_row = saved.get("_first_row", 0)
        self._draws_as_stock = saved.get("_draws_as_stock", False)
        if "_goes_on" in saved:
            held = len(self.replay)
            self._goes_on[:held] = np.unpackbits(saved["_goes_on"], count=held)
        else:
            self.optimize_memory_usage = None  # 0.1.0 saved False, whatever it was given

    def _as_stored(self, obs: object, count: int) -> Nest:
        space = self.observation_space
        shape: Any = self.obs_shape
        if not isinstance(space, spaces.Dict):
            return _shaped("obs", obs, (count,), shape, space.dtype)
        if not isinstance(obs, dict) or obs.keys() != space.keys():
            raise ValueError(f"obs must be a dict of {list(space)}, got {checks.brief(obs)}")
        return {
            key: _shaped(f"obs[{key!r}]", obs[key], (count,), shape[key], part.dtype)
            for key, part in space.items()
        }

    def _stored_actions(self, action: object, lead: tuple[int, ...]) -> np.ndarray:
        dtype = self._maybe_cast_dtype(self.action_space.dtype)
        stored = _shaped("action", action, lead, self.action_space.shape or (1,), dtype)
        return stored.reshape(*lead, self.action_dim)


def _seed_from_numpy() -> int:
    """Peek at NumPy's global generator, which SB3 seeds. A draw would change the whole run."""
    state = np.random.get_state()
    seed = int(np.random.randint(2**31))
    np.random.set_state(state)
    return seed


def _flat(values: ArrayLike | torch.Tensor) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.numpy(force=True)
    return np.ravel(values)


def _shaped(
    name: str, value: object, lead: tuple[int, ...], item: tuple[int, ...], dtype: DTypeLike | None
) -> np.ndarray:
    """Check a batch, and give a Discrete the axis of 1 that it has in SB3's buffers."""
    array = np.asarray(value, dtype)
    if array.shape == lead + item:
        return array
    if array.shape == lead and item == (1,):
        return array[..., None]
    if lead == (1,) and array.shape in (item, ()) and array.size == np.prod(item):
        return array.reshape(lead + item)  # SB3 takes a single env's step without its batch axis
    raise ValueError(f"{name} must have shape {lead + item} for this model, got {array.shape}")
