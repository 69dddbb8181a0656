"""Off-policy algorithms on the envtools replay buffer. SB3's `learn` and `train` do the rest."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common import buffers
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import VecEnv

from envtools._data import checks
from envtools._data.chunk import Chunk, numpy_chunk
from envtools._data.nest import Nest
from envtools._data.sparse import Sparse
from envtools.sb3._recording import require_vec_env
from envtools.sb3._replay_buffer import NStepReplayBuffer, copy_steps
from envtools.sb3._shortcuts import batched_optimizers, quick_modes, temporarily
from envtools.sb3._spaces import shifted
from envtools.sb3._to_vec_env import GymnasiumVecEnv, to_vec_env

_STOCK = (buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)
_SAVED = "envtools_settings_v1"  # the true values of what a saved model holds stand-ins for
_STAND_IN_SIZE = 10_000


class ReplayMixin(OffPolicyAlgorithm):
    """Puts an off-policy SB3 algorithm on the envtools replay buffer.

    List it first: `class TQC(ReplayMixin, sb3_contrib.TQC): ...`. The buffer follows the model's
    `n_steps` and `gamma`, and takes `frame_stack` and `compress` in `replay_buffer_kwargs`.
    """

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = to_vec_env(env) if isinstance(env, VectorEnv) else env
        env = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        require_vec_env(env)
        return env

    def prefill(self, chunks: Chunk | Iterable[Chunk]) -> None:
        """Add recorded steps to the replay buffer, as if the model had taken them.

        They must be as the env gives them, before any `VecNormalize`. Box actions are clipped and
        scaled to [-1, 1], and channel-last images are transposed, as SB3 does.
        """
        buffer = self.replay_buffer
        if not isinstance(buffer, NStepReplayBuffer):
            raise TypeError(f"prefill needs the envtools buffer, not {type(buffer).__name__}")
        bridge = self.env and self.env.unwrapped
        source = bridge.vector_env if isinstance(bridge, GymnasiumVecEnv) else None

        def seen(obs: Nest) -> Nest:
            obs = obs if source is None else shifted(source.single_observation_space, obs, -1)
            return _channels_first(self.observation_space, obs)

        for item in [chunks] if isinstance(chunks, Chunk) else chunks:
            chunk = numpy_chunk("chunks", item)
            action, space = chunk.action, self.action_space
            if isinstance(space, spaces.Box):
                checks.numeric("the chunk's action", action, chunk.shape + space.shape)
                action = self.policy.scale_action(action.clip(space.low, space.high))
            elif source is not None:
                action = shifted(source.single_action_space, action, -1)
            successors = Sparse(chunk._successors.slot, seen(chunk._successors.values))
            changes = {"obs": seen(chunk.obs), "action": action, "_successors": successors}
            buffer._add_chunk(dataclasses.replace(chunk, **changes))

    def _alpha(self) -> float | None:
        """The exponent of the priorities, if the algorithm uses them."""
        return None

    def _setup_model(self) -> None:
        given = vars(self).pop("_given_to_load", None)
        for name, value in vars(self).pop(_SAVED, {}).items():
            if name not in (given or ()):
                setattr(self, name, value)
        self.n_steps = checks.integer("n_steps", self.n_steps)
        if self.replay_buffer_class in (None, *_STOCK):
            self.replay_buffer_class = NStepReplayBuffer
        kind: Any = self.replay_buffer_class
        if not issubclass(kind, NStepReplayBuffer):
            if self.n_steps > 1 or self._alpha() is not None:
                wanted = f"n_steps={self.n_steps}" if self.n_steps > 1 else "prioritized=True"
                raise ValueError(
                    f"{wanted} cannot work with replay_buffer_class={kind.__name__}; "
                    "drop one of the two"
                )
            super()._setup_model()
            return

        options = dict(self.replay_buffer_kwargs)
        n_steps, gamma = options.pop("n_steps", self.n_steps), options.pop("gamma", self.gamma)
        # On loading, the model's own values win over those in its buffer's keywords.
        if given is None and (gamma != self.gamma or self.n_steps not in (1, n_steps)):
            raise ValueError(
                f"replay_buffer_kwargs has n_steps={n_steps} and gamma={gamma}, but the model "
                f"has {self.n_steps} and {self.gamma}; set them on the model alone"
            )
        if self.n_steps == 1 and "n_steps" not in (given or ()):  # 1 is SB3's default
            self.n_steps = n_steps
        self.replay_buffer_kwargs, self.optimize_memory_usage = options, False
        if self.replay_buffer is None:
            self.replay_buffer = self._new_buffer(self.buffer_size)
        else:  # saved with include=["replay_buffer"]
            self._adopt(self.replay_buffer, "the saved model")
        with temporarily(self, n_steps=1, replay_buffer_class=None):  # SB3 has no buffer to build
            super()._setup_model()

    def _new_buffer(self, size: int) -> NStepReplayBuffer:
        kind: Any = self.replay_buffer_class
        return kind(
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

    def _sync_buffer(self, *, cut: bool = False) -> None:
        if isinstance(self.replay_buffer, NStepReplayBuffer):
            self.replay_buffer.n_steps, self.replay_buffer.gamma = self.n_steps, self.gamma
            if cut:
                self.replay_buffer._cut()

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        self._sync_buffer(cut=reset_num_timesteps or self._last_obs is None)  # SB3 will reset
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Do as SB3 does, and end the buffer's open windows."""
        super().set_env(env, force_reset)
        self._sync_buffer(cut=True)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any
    ) -> RolloutReturn:
        """Do as SB3 does, but keep the step on which a callback stops the run."""
        try:
            result = super().collect_rollouts(env, callback, *args, **kwargs)
        except BaseException:
            self._last_obs = None  # the env may have moved on, so a later learn() must reset it
            raise
        if not result.continue_training:
            # SB3 drops this step, and would resume from the observation before it.
            names = ("replay_buffer", "buffer_actions", "new_obs", "rewards", "dones", "infos")
            self._store_transition(*(callback.locals[name] for name in names))
            self._sync_buffer(cut=True)
        return result

    def train(self, gradient_steps: int, *args: Any, **kwargs: Any) -> None:
        """Do as SB3 does, with the model's present `n_steps` and `gamma`."""
        self._sync_buffer()
        with batched_optimizers(self), quick_modes(self.policy):
            super().train(gradient_steps, *args, **kwargs)

    def _sample_action(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        if self.policy.training:
            return super()._sample_action(*args, **kwargs)
        # SB3's predict() would set the mode of every module once more, on every step.
        with temporarily(self.policy, set_training_mode=_stay_in_eval_mode):
            return super()._sample_action(*args, **kwargs)

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Save as SB3 does, in a file that stock SB3 can load without envtools."""
        stand_ins: dict[str, Any] = {}
        if self.replay_buffer_class is NStepReplayBuffer:
            stand_ins["replay_buffer_kwargs"] = {}
            if isinstance(self.observation_space, spaces.Dict):
                stand_ins["n_steps"] = 1
            if self.replay_buffer_kwargs.keys() & {"frame_stack", "compress"}:
                # Stock SB3 allocates the whole buffer on loading, even to predict.
                stand_ins["buffer_size"] = min(self.buffer_size, _STAND_IN_SIZE)
            stand_ins[_SAVED] = {name: getattr(self, name) for name in stand_ins}
            stand_ins["replay_buffer_class"] = None
        with temporarily(self, **stand_ins):
            super().save(*args, **kwargs)

    @classmethod
    def load(
        cls,
        path: Any,
        env: Any = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Load a model that envtools or stock SB3 saved."""
        given = {*kwargs, *(custom_objects or ())}
        return super().load(
            path, env, device, custom_objects, *args, _given_to_load=given, **kwargs
        )

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Load a buffer that envtools or stock SB3 saved, with this model's `n_steps`."""
        if not isinstance(self.replay_buffer, NStepReplayBuffer):
            return super().load_replay_buffer(path, truncate_last_traj)
        with temporarily(self, replay_buffer=None):  # a refused file leaves the present buffer
            super().load_replay_buffer(path, truncate_last_traj)
            loaded = self.replay_buffer
        self._adopt(loaded, str(path))

    def _adopt(self, loaded: Any, source: str) -> None:
        """Take over a loaded buffer, or the steps in one of SB3's, if it suits this model."""
        stock = type(loaded) in _STOCK
        if not stock and not isinstance(loaded, NStepReplayBuffer):
            raise TypeError(
                f"{source} holds a {type(loaded).__name__}; use that as replay_buffer_class"
            )
        for name in ("observation_space", "action_space"):
            if getattr(loaded, name) != getattr(self, name):
                raise ValueError(
                    f"{source} holds a buffer for the {name} {getattr(loaded, name)}, "
                    f"and this model has {getattr(self, name)}"
                )
        if stock:
            buffer = self._new_buffer(max(self.buffer_size, loaded.buffer_size * loaded.n_envs))
            copy_steps(loaded, buffer)
        elif (alpha := loaded.replay.alpha) != self._alpha():
            raise ValueError(
                f"{source} holds a buffer with priority_alpha={alpha}, and this model has "
                f"{self._alpha()} (None is not prioritized); build the model to match"
            )
        else:
            buffer = loaded
        self.replay_buffer, buffer.device = buffer, self.device
        self._sync_buffer()


def _stay_in_eval_mode(mode: bool) -> None:
    """Stand in for a policy's `set_training_mode(False)` when it is in that mode already."""


def _channels_first(space: spaces.Space[Any], obs: Nest) -> Nest:
    if isinstance(space, spaces.Dict) and isinstance(obs, dict):
        return {
            key: _channels_first(space[key], x) if key in space.spaces else x
            for key, x in obs.items()
        }
    if is_image_space(space) and np.shape(obs)[-3:] != space.shape and np.ndim(obs) > 3:
        return np.moveaxis(obs, -1, -3)
    return obs


class SAC(ReplayMixin, sb3.SAC):
    """SB3's `SAC` on the envtools replay buffer. See `ReplayMixin`."""


class TD3(ReplayMixin, sb3.TD3):
    """SB3's `TD3` on the envtools replay buffer. See `ReplayMixin`."""
