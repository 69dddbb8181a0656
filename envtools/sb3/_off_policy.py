"""Off-policy algorithms on the envtools replay buffer. SB3's `learn` and `train` do the rest."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn
from stable_baselines3.common.vec_env import VecEnv

from envtools._data import checks
from envtools._data.assembly import numpy_chunk
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools.sb3._constructors import (
    Env,
    File,
    StockCrossQ,
    StockDDPG,
    StockSAC,
    StockTD3,
    StockTQC,
)
from envtools.sb3._direct.methods import is_original
from envtools.sb3._shortcuts import batched_optimizers, lean_actor_loss, temporarily
from envtools.sb3._steps import convert_inside, require_vec_env, shifted
from envtools.sb3._to_vec_env import GymnasiumVecEnv, needs_bridge, to_vec_env
from envtools.sb3.buffers import NStepReplayBuffer

# The settings that a saved off-policy model hides from stock SB3, so that it too can load it.
#
# SB3 saves a model's attributes. Those that only the envtools buffer can honour are saved as
# stand-ins, and one more attribute, `envtools_settings_v1`, holds a dict of their true values.


_KEY = "envtools_settings_v1"
_STAND_IN_SIZE = 10_000


class SettingsV1(TypedDict, total=False):
    """The saved format. A key is present only where the file has a stand-in for it."""

    replay_buffer_kwargs: dict[str, Any]
    n_steps: int
    buffer_size: int
    optimize_memory_usage: bool


def write_settings(model: OffPolicyAlgorithm) -> dict[str, object]:
    """Return the attributes to save in place of, and beside, the model's own."""
    settings = SettingsV1(replay_buffer_kwargs=model.replay_buffer_kwargs)
    stand_ins: dict[str, object] = {"replay_buffer_class": None, "replay_buffer_kwargs": {}}
    if isinstance(model.observation_space, spaces.Dict):  # stock SB3 has no n-step Dict buffer
        settings["n_steps"] = model.n_steps
        stand_ins["n_steps"] = 1
    if model.optimize_memory_usage:  # stock SB3 refuses it with most settings
        settings["optimize_memory_usage"] = True
        stand_ins["optimize_memory_usage"] = False
    if model.replay_buffer_kwargs.keys() & {"frame_stack", "compress"}:
        # Stock SB3 allocates the whole buffer on loading, even to predict.
        settings["buffer_size"] = model.buffer_size
        stand_ins["buffer_size"] = min(model.buffer_size, _STAND_IN_SIZE)
    return {**stand_ins, _KEY: settings}


def read_settings(model: OffPolicyAlgorithm, overridden: Collection[str]) -> None:
    """Give a model that was just loaded its true settings, except those passed to `load`."""
    settings = vars(model).pop(_KEY, {})
    for name in SettingsV1.__annotations__:
        if name in settings and name not in overridden:
            setattr(model, name, settings[name])


_STOCK = (buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)

Model = TypeVar("Model", bound="ReplayMixin")


class ReplayMixin(OffPolicyAlgorithm):
    """Puts an off-policy SB3 algorithm on the envtools replay buffer.

    List it first: `class Mine(ReplayMixin, MyAlgorithm): ...`. The buffer follows the model's
    `n_steps` and `gamma`, and takes `frame_stack` and `compress` in `replay_buffer_kwargs`.
    """

    @staticmethod
    def _wrap_env(env: Env, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if needs_bridge(env):
            env = to_vec_env(env)
        env = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        require_vec_env(env)
        convert_inside(env, allow_loss=True)
        return env

    def prefill(self, chunks: Chunk[Any] | Iterable[Chunk[Any]]) -> None:
        """Add recorded steps to the replay buffer, as if the model had taken them.

        Box actions are clipped and scaled to [-1, 1], and channel-last images are transposed,
        as SB3 does.

        Args:
            chunks: One chunk or several, as the env gave them, before any `VecNormalize`.
        """
        buffer = self.replay_buffer
        if not isinstance(buffer, NStepReplayBuffer):
            raise TypeError(f"prefill needs the envtools buffer, not {type(buffer).__name__}")
        # The spaces of a Gymnasium vector env need not count from 0, as the model's do.
        source = None
        if self.env is not None and isinstance(self.env.unwrapped, GymnasiumVecEnv):
            source = self.env.unwrapped.vector_env

        def as_the_model_sees(obs: Nest) -> Nest:
            if source is not None:
                obs = shifted(source.single_observation_space, obs, -1)
            return _channels_first(self.observation_space, obs)

        if isinstance(chunks, Chunk):
            chunks = [chunks]
        space = self.action_space
        for item in chunks:
            chunk = numpy_chunk("chunks", item).map_obs(as_the_model_sees)
            action = chunk.action
            if isinstance(space, spaces.Box):
                checks.numeric("the chunk's action", action, chunk.shape + space.shape)
                action = self.policy.scale_action(action.clip(space.low, space.high))
            elif source is not None:
                action = shifted(source.single_action_space, action, -1)
            buffer._add_chunk(chunk.replace(action=action))

    def _alpha(self) -> float | None:
        """The exponent of the priorities, if the algorithm uses them."""
        return None

    def _setup_model(self) -> None:
        given = vars(self).pop("_given_to_load", None)
        read_settings(self, overridden=given or ())
        self.n_steps = checks.integer("n_steps", self.n_steps)
        asked = "prioritized" in (given or ()) and vars(self).get("prioritized")
        if asked and self._alpha() is None:
            raise ValueError(f"{type(self).__name__} has no prioritized=True; DQN and QRDQN do")
        class_given = self.replay_buffer_class is not None
        if self._can_stand_in(given or ()):
            self.replay_buffer_class = NStepReplayBuffer
        kind = cast(type, self.replay_buffer_class)
        if not issubclass(kind, NStepReplayBuffer):
            if self._alpha() is not None:
                raise ValueError(
                    f"prioritized=True cannot work with replay_buffer_class={kind.__name__}; "
                    "drop one of the two"
                )
            super()._setup_model()
            return

        options = dict(self.replay_buffer_kwargs)
        n_steps = options.pop("n_steps", self.n_steps)
        gamma = options.pop("gamma", self.gamma)
        # On loading, the model's own values win over those in its buffer's keywords.
        if given is None and (gamma != self.gamma or self.n_steps not in (1, n_steps)):
            self._settle_contradiction(n_steps, gamma, class_given=class_given)
        if self.n_steps == 1 and "n_steps" not in (given or ()):  # 1 is SB3's default
            self.n_steps = n_steps
        self.replay_buffer_kwargs = options
        if self.replay_buffer is None:
            self.replay_buffer = self._new_buffer(self.buffer_size)
        else:  # saved with include=["replay_buffer"]
            self._adopt(self.replay_buffer, "the saved model")
        with temporarily(self, n_steps=1, replay_buffer_class=None):  # SB3 has no buffer to build
            super()._setup_model()

    def _settle_contradiction(self, n_steps: int, gamma: float, *, class_given: bool) -> None:
        """Choose as SB3 does between the model's settings and these, of its buffer's keywords."""
        problem = (
            f"replay_buffer_kwargs has n_steps={n_steps} and gamma={gamma}, but the model "
            f"has {self.n_steps} and {self.gamma}; set them on the model alone"
        )
        if class_given:
            self.n_steps = n_steps
            self.gamma = gamma
        elif self.n_steps == 1:  # SB3 refuses this too
            raise ValueError(problem)
        outcome = f"As in SB3, targets use n_steps={self.n_steps} and gamma={self.gamma}"
        warnings.warn(f"{problem}. {outcome}", stacklevel=2)

    def _can_stand_in(self, given_to_load: Collection[str]) -> bool:
        """Tell whether to use our buffer, which follows the model, for `replay_buffer_class`."""
        kind = self.replay_buffer_class
        options = self.replay_buffer_kwargs
        if kind not in _STOCK:
            return kind is None
        if self._alpha() is not None or options.keys() & {"frame_stack", "compress", "seed"}:
            return True
        if "n_steps" in given_to_load or "gamma" in given_to_load:
            return True
        # A class of SB3's that is given by name follows its keywords, whatever the model has.
        if kind is not buffers.NStepReplayBuffer:
            return self.n_steps == 1
        same_steps = "n_steps" in options and self.n_steps in (1, options["n_steps"])
        return same_steps and options.get("gamma") == self.gamma

    def _new_buffer(self, size: int) -> NStepReplayBuffer:
        kind = cast("type[NStepReplayBuffer]", self.replay_buffer_class)
        buffer = kind(
            size,
            self.observation_space,
            self.action_space,
            self.device,
            self.n_envs,
            **{"seed": self.seed, **self.replay_buffer_kwargs},
            gamma=self.gamma,
            n_steps=self.n_steps,
            _alpha=self._alpha(),
        )
        buffer.optimize_memory_usage |= self.optimize_memory_usage
        # The model's seed is for priorities and `buffer.replay`. It is not one of the buffer's own.
        own_seed = self.replay_buffer_kwargs.get("seed")
        buffer._draws_as_stock = own_seed is None and self._alpha() is None
        return buffer

    def _our_buffer(self) -> NStepReplayBuffer | None:
        buffer = getattr(self, "replay_buffer", None)  # scripts delete it to free its memory
        return buffer if isinstance(buffer, NStepReplayBuffer) else None

    def _sync_buffer(self, *, cut: bool = False) -> None:
        if buffer := self._our_buffer():
            if buffer.n_steps != self.n_steps or (self.n_steps > 1 and buffer.gamma != self.gamma):
                warnings.warn(
                    "the replay buffer's n_steps or gamma was not the model's. It now follows the "
                    "model, where SB3 would keep the buffer's; set them on the model",
                    stacklevel=2,
                )
            buffer.n_steps = self.n_steps
            buffer.gamma = self.gamma
            if cut:
                buffer._cut()

    def _forget_sampling(self) -> None:
        if buffer := self._our_buffer():
            buffer._sampled = False
            buffer._updated = False

    def _warn_of_unused_priorities(self) -> None:
        """Check on the `train` that ran since the last rollout, which a subclass may override."""
        buffer = self._our_buffer()
        if self._alpha() is not None and buffer and buffer._sampled and not buffer._updated:
            warnings.warn(
                f"prioritized=True has no effect, as {type(self).__name__}.train never updates the "
                "priorities. Multiply each row's loss by batch.weights, and call "
                "self.replay_buffer.update_priorities(batch.indices, td_error.abs())",
                stacklevel=2,
            )

    if not TYPE_CHECKING:  # which sees the algorithm's own

        @functools.wraps(OffPolicyAlgorithm.learn)
        def learn(self, *args, **kwargs):
            model = super().learn(*args, **kwargs)
            self._warn_of_unused_priorities()  # no rollout follows the last `train`
            return model

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        self._sync_buffer(cut=reset_num_timesteps or self._last_obs is None)  # SB3 will reset
        if buffer := self._our_buffer():
            _warn_of_patched_buffers()
            buffer._updated = True  # whoever samples before the first rollout is not `train`
        # SB3 would mark the newest steps as done, to protect a `next_obs` that we keep anyway.
        saving = self.optimize_memory_usage and not self._our_buffer()
        with temporarily(self, optimize_memory_usage=saving):
            return super()._setup_learn(
                total_timesteps, callback, reset_num_timesteps, *args, **kwargs
            )

    def set_env(self, env: Env, force_reset: bool = True) -> None:
        """Do as SB3 does, and end the buffer's open windows."""
        super().set_env(cast(VecEnv, env), force_reset)  # it calls _wrap_env
        self._sync_buffer(cut=True)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any
    ) -> RolloutReturn:
        """Do as SB3 does, but keep the step on which a callback stops the run."""
        self._warn_of_unused_priorities()
        try:
            result = super().collect_rollouts(env, callback, *args, **kwargs)
        except BaseException:
            self._last_obs = None  # the env may have moved on, so a later learn() must reset it
            raise
        if not result.continue_training:
            # SB3 drops this step, and would resume from the observation before it.
            names = ("replay_buffer", "buffer_actions", "new_obs", "rewards", "dones", "infos")
            self._store_transition(*(callback.locals[name] for name in names))
        self._sync_buffer(cut=not result.continue_training)  # also for a subclass's own `train`
        self._forget_sampling()
        return result

    def train(self, gradient_steps: int, *args: Any, **kwargs: Any) -> None:
        """Do as SB3 does, with the model's present `n_steps` and `gamma`."""
        self._sync_buffer()
        with batched_optimizers(self), lean_actor_loss(self, super().train):
            super().train(gradient_steps, *args, **kwargs)

    def save(
        self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save as SB3 does, in a file that stock SB3 can load without envtools."""
        stand_ins = {}
        if self.replay_buffer_class is NStepReplayBuffer:
            stand_ins = write_settings(self)
        with temporarily(self, **stand_ins):
            super().save(path, exclude, include)

    @classmethod
    def load(
        cls: type[Model],
        path: File,
        env: Env | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: object,
    ) -> Model:
        """Load a model that envtools or stock SB3 saved, with SB3's arguments."""
        kwargs["_given_to_load"] = {*kwargs, *(custom_objects or ())}
        env = cast("VecEnv | None", env)  # SB3 calls _wrap_env
        return super().load(
            path, env, device, custom_objects, print_system_info, force_reset, **kwargs
        )

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Load a buffer that envtools or stock SB3 saved, with this model's `n_steps`."""
        present = getattr(self, "replay_buffer", None)
        kind = self.replay_buffer_class if present is None else type(present)
        if kind is None or not issubclass(kind, NStepReplayBuffer):
            return super().load_replay_buffer(path, truncate_last_traj)
        with temporarily(self, replay_buffer=None):  # a refused file leaves the present buffer
            super().load_replay_buffer(path, truncate_last_traj)
            loaded = self.replay_buffer
        self._adopt(loaded, str(path))

    def _adopt(self, loaded: Any, source: str) -> None:
        """Take over a loaded buffer, or the steps in a plain one of SB3's, if it suits us."""
        stock = type(loaded) in _STOCK
        for name in ("observation_space", "action_space"):
            if getattr(loaded, name) != getattr(self, name):
                raise ValueError(
                    f"{source} holds a buffer for the {name} {getattr(loaded, name)}, "
                    f"and this model has {getattr(self, name)}"
                )
        if stock:
            rows = math.ceil(loaded.buffer_size * loaded.n_envs / self.n_envs)
            buffer = self._new_buffer(max(self.buffer_size, rows * self.n_envs))
            buffer.optimize_memory_usage = loaded.optimize_memory_usage
            buffer.handle_timeout_termination = loaded.handle_timeout_termination
            buffer._copy_steps(loaded)
            buffer.n_steps = getattr(loaded, "n_steps", 1)  # so that a change is warned of
            buffer.gamma = getattr(loaded, "gamma", self.gamma)
        elif not isinstance(loaded, NStepReplayBuffer):
            holds = f"{source} holds a {type(loaded).__name__}"
            if self._alpha() is not None:
                raise TypeError(f"{holds}, which cannot work with prioritized=True")
            if self.n_steps > 1:
                warnings.warn(f"{holds}, which ignores n_steps={self.n_steps}", stacklevel=2)
            buffer = loaded
        elif (alpha := loaded.replay.alpha) != self._alpha():
            raise ValueError(
                f"{source} holds a buffer with priority_alpha={alpha}, and this model has "
                f"{self._alpha()} (None is not prioritized); build the model to match"
            )
        else:
            buffer = loaded
        self.replay_buffer = buffer
        buffer.device = self.device
        self._sync_buffer()


def _warn_of_patched_buffers() -> None:
    """Point out a patch of SB3's buffer classes, whose methods ours never calls."""
    for kind in _STOCK:
        for name in ("add", "sample", "_get_samples"):
            if not is_original(getattr(kind, name), name):
                warnings.warn(
                    f"SB3's {kind.__name__}.{name} is patched, which has no effect on the envtools "
                    "buffer; put the change in a subclass, and pass that as replay_buffer_class",
                    stacklevel=2,
                )
                return


def _channels_first(space: spaces.Space[Any], obs: Nest) -> Nest:
    if isinstance(space, spaces.Dict) and isinstance(obs, dict):
        return {
            key: _channels_first(space[key], x) if key in space.spaces else x
            for key, x in obs.items()
        }
    if isinstance(obs, np.ndarray) and obs.ndim == 4 and is_image_space(space):
        return obs if obs.shape[1:] == space.shape else np.moveaxis(obs, -1, 1)
    return obs


class SAC(ReplayMixin, StockSAC):
    """SB3's `SAC` on the envtools replay buffer. See `ReplayMixin`."""


class TD3(ReplayMixin, StockTD3):
    """SB3's `TD3` on the envtools replay buffer. See `ReplayMixin`."""


class DDPG(ReplayMixin, StockDDPG):
    """SB3's `DDPG` on the envtools replay buffer. See `ReplayMixin`."""


class TQC(ReplayMixin, StockTQC):
    """sb3-contrib's `TQC` on the envtools replay buffer. See `ReplayMixin`."""


class CrossQ(ReplayMixin, StockCrossQ):
    """sb3-contrib's `CrossQ` on the envtools replay buffer. See `ReplayMixin`."""
