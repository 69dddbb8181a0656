"""Off-policy algorithms on the envtools replay buffer. SB3's `learn` and `train` do the rest."""

from __future__ import annotations

import copy
import inspect
import io
import math
import warnings
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn
from stable_baselines3.common.vec_env import VecEnv

from envtools._data import checks, nest
from envtools._data.assembly import numpy_chunk
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.spec import Spec
from envtools._envs.conversion import Converter
from envtools._envs.decoder import Decoder
from envtools.sb3._direct.mixin import DirectMixin
from envtools.sb3._direct.watch import is_original
from envtools.sb3._raw_steps import (
    keeping_raw_finals,
    raw_obs,
    refuse_reshaping,
    with_raw_final,
)
from envtools.sb3._steps import (
    convert_inside,
    require_vec_env,
    shifted,
    temporarily,
    vec_env_decoder,
)
from envtools.sb3._to_vec_env import AnyEnv, GymnasiumVecEnv, wrap_for_model
from envtools.sb3.buffers import NStepReplayBuffer

Model = TypeVar("Model", bound="ReplayMixin")
File: TypeAlias = str | Path | io.BufferedIOBase

_STOCK = (buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)
_IMAGE_OPTIONS = {"frame_stack", "compress"}

# SB3 saves a model's attributes. So that stock SB3 can load the file too, those that only our
# buffer can honour are saved as stand-ins, and this attribute holds a dict of their true values.
# Its keys are `replay_buffer_kwargs`, and any of `n_steps`, `optimize_memory_usage`, `buffer_size`.
# A model on one of SB3's buffers has `replay_buffer_class` there instead, which tells its file from
# a stock model's, as that names a class even if its user did not.
_TRUE_SETTINGS = "envtools_settings_v1"
_STAND_IN_SIZE = 10_000


class ReplayMixin(OffPolicyAlgorithm):
    """Puts an off-policy SB3 algorithm on the envtools replay buffer.

    List it first: `class Mine(ReplayMixin, MyAlgorithm): ...`. The buffer follows the model's
    `n_steps` and `gamma`, and takes `frame_stack` and `compress` in `replay_buffer_kwargs`. Another
    `n_steps` or `gamma` there raises, as does setting one on the buffer alone.

    No n-step window crosses a reset, `set_env`, a callback's stop or a load. The step on which a
    callback stops the run is kept, and `reset_num_timesteps=False` carries the episodes on. After
    an exception in a step, the next `learn` resets the env. `SAC` adds its entropy bonus only at
    the end of a window, as on stock.

    The buffer draws the rows that stock's would. With priorities, or a `seed` in
    `replay_buffer_kwargs`, it has a generator of its own.

    Under `VecNormalize`, raw steps are stored, and normalised when sampled. A wrapper that reshapes
    observations must go inside, as in `VecNormalize(VecFrameStack(venv, 4))`. So must a
    `VecTransposeImage` for channel-last images that are normalised.

    A `replay_buffer_class` is used as it is, and as on stock it ignores the model's `n_steps`.
    Priorities, `prefill` and the image options need `NStepReplayBuffer` or a subclass. If SB3's
    buffer classes are patched, a model that can do without ours takes SB3's, and any other warns.

    A saved model loads in stock SB3, unless it has `include=["replay_buffer"]`. Stock then gets no
    buffer keywords, no `optimize_memory_usage`, `n_steps=1` for Dict observations, and at most
    10,000 steps of buffer if an image option was set. envtools restores the true values.

    The file of `save_replay_buffer` needs envtools to load. `load_replay_buffer` also takes one of
    stock's, and then keeps the larger of the two sizes. The spaces must be the model's, and in a
    file of envtools so must `prioritized` and `priority_alpha`.
    """

    _alpha: float | None = None  # the exponent of the priorities, if the algorithm uses them
    _inspector: Decoder | None = None  # checks the steps of a VecEnv that envtools cannot see into
    _stored_obs: Spec  # checks their raw observations, which SB3's buffers would cast in silence

    @staticmethod
    def _wrap_env(env: AnyEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = wrap_for_model(env, verbose, monitor_wrapper, allows_filler=False)
        require_vec_env(env)
        refuse_reshaping(env)
        convert_inside(env)
        return env

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_inspector", "_stored_obs"]

    def prefill(self, chunks: Chunk[Any] | Iterable[Chunk[Any]]) -> None:
        """Add recorded steps to the replay buffer, as if the model had taken them.

        Box actions are clipped and scaled to [-1, 1], and channel-last images are transposed,
        as SB3 does. The steps do not count towards `learning_starts`. In SB3's arrays they fill
        rows in order of arrival, and the first row's first cells may stay empty.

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

        if isinstance(chunks, Chunk):
            chunks = [chunks]
        space = self.action_space
        for item in chunks:
            chunk = numpy_chunk("chunks", item)
            action = chunk.action
            if source is not None:
                chunk = chunk.map_obs(partial(shifted, source.single_observation_space, sign=-1))
                action = shifted(source.single_action_space, action, -1)
            chunk = chunk.map_obs(partial(_channels_first, self.observation_space))
            if isinstance(space, spaces.Box):
                checks.numeric("the chunk's action", action, chunk.shape + space.shape)
                action = self.policy.scale_action(action.clip(space.low, space.high))
            buffer._add_chunk(chunk.replace(action=action))

    def _setup_model(self) -> None:
        is_loading = "_given_to_load" in vars(self)
        given = vars(self).pop("_given_to_load", ())  # the names of what `load` overrides
        true_settings = vars(self).pop(_TRUE_SETTINGS, {})
        for name, value in true_settings.items():
            if name not in given:
                setattr(self, name, value)
        self.n_steps = checks.integer("n_steps", self.n_steps)
        if "prioritized" in given and vars(self).get("prioritized") and self._alpha is None:
            raise ValueError(f"{type(self).__name__} has no prioritized=True; DQN and QRDQN do")

        is_chosen = not is_loading or "replay_buffer_class" in {*given, *true_settings}
        if self._can_stand_in(given, is_chosen):
            self.replay_buffer_class = NStepReplayBuffer
        kind = self.replay_buffer_class or buffers.ReplayBuffer
        if not issubclass(kind, NStepReplayBuffer):
            if self._alpha is not None:
                raise ValueError(
                    f"prioritized=True cannot work with replay_buffer_class={kind.__name__}; "
                    "drop one of the two"
                )
            return super()._setup_model()

        # Stock SB3 wants these two among the buffer's keywords, so they may be repeated there.
        options = self.replay_buffer_kwargs = dict(self.replay_buffer_kwargs)
        n_steps = options.pop("n_steps", self.n_steps)
        gamma = options.pop("gamma", self.gamma)
        if self.n_steps == 1 and "n_steps" not in given:  # 1 is SB3's default
            self.n_steps = n_steps
        if not is_loading and (n_steps, gamma) != (self.n_steps, self.gamma):
            raise ValueError(
                f"replay_buffer_kwargs has n_steps={n_steps} and gamma={gamma}, but the model "
                f"has {self.n_steps} and {self.gamma}; set them on the model alone"
            )
        if self.replay_buffer is None:
            self.replay_buffer = self._new_buffer(self.buffer_size)
        else:  # saved with include=["replay_buffer"]
            self._adopt(self.replay_buffer, "the saved model")
        with temporarily(self, n_steps=1, replay_buffer_class=None):  # SB3 has no buffer to build
            super()._setup_model()

    def _can_stand_in(self, given_to_load: Collection[str], is_chosen: bool) -> bool:
        """Tell whether to use our buffer, which follows the model, for `replay_buffer_class`.

        Args:
            given_to_load: The names of the settings that `load` overrides.
            is_chosen: The class is the user's choice, and not just what a stock model saved.
        """
        kind = self.replay_buffer_class
        options = self.replay_buffer_kwargs
        if kind is not None and (is_chosen or kind not in _STOCK):
            return False
        if self._alpha is not None or options.keys() & {*_IMAGE_OPTIONS, "seed"}:
            return True
        if self.n_steps > 1 and isinstance(self.observation_space, spaces.Dict) and kind is None:
            return True
        if _patched_buffer_method():  # the patch must run, as it would on stock
            return False
        if kind is None or "n_steps" in given_to_load or "gamma" in given_to_load:
            return True
        # A stock model's buffer follows its keywords, whatever the model has.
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
            _alpha=self._alpha,
        )
        buffer.optimize_memory_usage |= bool(self.optimize_memory_usage)
        # The model's seed is for priorities and `buffer.replay`. It is not one of the buffer's own.
        own_seed = self.replay_buffer_kwargs.get("seed")
        buffer._draws_as_stock = own_seed is None and self._alpha is None
        buffer._followed = (self.n_steps, self.gamma)
        return buffer

    def _our_buffer(self) -> NStepReplayBuffer | None:
        buffer = getattr(self, "replay_buffer", None)  # scripts delete it to free its memory
        return buffer if isinstance(buffer, NStepReplayBuffer) else None

    def _sync_buffer(self, *, cut: bool = False) -> None:
        """Give the buffer the model's settings, and with `cut` end its open windows."""
        if buffer := self._our_buffer():
            own = (buffer.n_steps, buffer.gamma)
            wanted = (self.n_steps, self.gamma)
            if own != wanted and buffer._followed not in (None, own):
                raise ValueError(
                    f"the replay buffer's n_steps and gamma were set to {own}, but it follows the "
                    f"model, which has {wanted}; set them on the model"
                )
            buffer.n_steps, buffer.gamma = buffer._followed = wanted
            if cut:
                buffer._cut()

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        # Cut before SB3 resets the env, since the rest of its set-up may raise.
        self._sync_buffer(cut=reset_num_timesteps or self._last_obs is None)
        if self._our_buffer() and (method := _patched_buffer_method()):
            warnings.warn(
                f"SB3's {method} is patched, which has no effect on the envtools buffer; if it is "
                "meant for this model, pass SB3's class as replay_buffer_class",
                stacklevel=2,
            )
        # SB3 would mark the newest steps as done, to protect a `next_obs` that we keep anyway.
        saving = self.optimize_memory_usage and not self._our_buffer()
        with temporarily(self, optimize_memory_usage=saving):
            result = super()._setup_learn(
                total_timesteps, callback, reset_num_timesteps, *args, **kwargs
            )
        self._last_obs = nest.apply(np.copy, self._last_obs)  # the next step may reuse its array
        assert self.env is not None
        is_checked = getattr(self.env.unwrapped, "copies_finals", False)
        self._inspector = None if is_checked else vec_env_decoder(self.env)
        self._stored_obs = Converter(self.observation_space).spec((self.env.num_envs,))
        return result

    def _store_transition(
        self,
        replay_buffer: buffers.ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Do as SB3 does, but hand it the raw step, so that it has no normalisation to undo."""
        normalizer = self._vec_normalize_env
        seen = new_obs = nest.apply(np.copy, new_obs)  # the next step may reuse its array
        bootstraps = getattr(replay_buffer, "handle_timeout_termination", True)
        if self._inspector is not None and bootstraps:
            self._inspector.decode((seen, reward, dones, infos))
        if normalizer is not None:
            self._last_obs = raw_obs(normalizer, self._last_original_obs, self._last_obs)
            new_obs = raw_obs(normalizer, normalizer.get_original_obs(), seen)
            reward = normalizer.get_original_reward()
        if self._inspector is not None:
            self._stored_obs.convert(self._last_obs)
            self._stored_obs.convert(new_obs)
        for lane in np.asarray(dones).nonzero()[0].tolist():
            infos = list(infos)  # callbacks keep the list as it was
            infos[lane] = with_raw_final(infos[lane], new_obs, normalizer, bootstraps)
        try:
            self._vec_normalize_env = None
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        finally:
            self._vec_normalize_env = normalizer
        if normalizer is not None:
            self._last_obs, self._last_original_obs = seen, new_obs

    def set_env(self, env: AnyEnv, force_reset: bool = True) -> None:
        """Do as SB3 does, and end the buffer's open windows."""
        super().set_env(cast(VecEnv, env), force_reset)  # it calls _wrap_env
        self._inspector = None
        self._sync_buffer(cut=True)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any
    ) -> RolloutReturn:
        """Do as SB3 does, but keep the step on which a callback stops the run."""
        try:
            with keeping_raw_finals(self._vec_normalize_env):
                result = super().collect_rollouts(env, callback, *args, **kwargs)
        except BaseException:
            self._last_obs = None  # the env may have moved on, so a later learn() must reset it
            raise
        if not result.continue_training:
            # SB3 drops this step, and would resume from the observation before it.
            names = ("replay_buffer", "buffer_actions", "new_obs", "rewards", "dones", "infos")
            self._store_transition(*(callback.locals[name] for name in names))
        self._sync_buffer(cut=not result.continue_training)  # also for a subclass's own `train`
        return result

    def train(self, gradient_steps: int, *args: Any, **kwargs: Any) -> None:
        """Do as SB3 does, with the model's present `n_steps` and `gamma`."""
        self._sync_buffer()
        super().train(gradient_steps, *args, **kwargs)

    def save(
        self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save as SB3 does, in a file that stock SB3 can load without envtools."""
        saved = copy.copy(self)
        if self.replay_buffer_class is NStepReplayBuffer:
            stand_ins: dict[str, object] = {"replay_buffer_kwargs": {}}
            if isinstance(self.observation_space, spaces.Dict):  # SB3 has no n-step Dict buffer
                stand_ins["n_steps"] = 1
            if self.optimize_memory_usage:  # SB3 refuses it with most settings
                stand_ins["optimize_memory_usage"] = False
            if self.replay_buffer_kwargs.keys() & _IMAGE_OPTIONS:
                # SB3 allocates the whole buffer on loading, even to predict.
                stand_ins["buffer_size"] = min(self.buffer_size, _STAND_IN_SIZE)
            stand_ins[_TRUE_SETTINGS] = {name: getattr(self, name) for name in stand_ins}
            vars(saved).update(stand_ins, replay_buffer_class=None)
        elif self.replay_buffer_class in _STOCK:
            vars(saved)[_TRUE_SETTINGS] = {"replay_buffer_class": self.replay_buffer_class}
        super(ReplayMixin, saved).save(path, exclude, include)

    @classmethod
    def load(cls: type[Model], path: File, *args: Any, **kwargs: Any) -> Model:
        """Load a model that envtools or stock SB3 saved, with SB3's arguments."""
        given = inspect.signature(OffPolicyAlgorithm.load).bind(path, *args, **kwargs).arguments
        # SB3 makes each further keyword an attribute, before it calls `_setup_model`.
        kwargs["_given_to_load"] = {*kwargs, *(given.get("custom_objects") or ())}
        return super().load(path, *args, **kwargs)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Load a buffer that envtools or stock SB3 saved, with this model's `n_steps`."""
        present = getattr(self, "replay_buffer", None)
        kind = self.replay_buffer_class if present is None else type(present)
        if kind is None or not issubclass(kind, NStepReplayBuffer):
            return super().load_replay_buffer(path, truncate_last_traj)
        reader = copy.copy(self)  # so that a refused file leaves the present buffer
        super(ReplayMixin, reader).load_replay_buffer(path, truncate_last_traj)
        self._adopt(reader.replay_buffer, str(path))

    def _adopt(self, loaded: Any, source: str) -> None:
        """Take over a loaded buffer, or the steps in a plain one of SB3's, if it suits us."""
        holds = f"{source} holds a {type(loaded).__name__}"
        for name in ("observation_space", "action_space"):
            found, wanted = getattr(loaded, name), getattr(self, name)
            if found != wanted:
                raise ValueError(f"{holds} for the {name} {found}, and this model has {wanted}")
        buffer = loaded
        if type(loaded) in _STOCK:
            rows = math.ceil(loaded.buffer_size * loaded.n_envs / self.n_envs)
            buffer = self._new_buffer(max(self.buffer_size, rows * self.n_envs))
            buffer.optimize_memory_usage = loaded.optimize_memory_usage
            buffer.handle_timeout_termination = loaded.handle_timeout_termination
            buffer._copy_steps(loaded)
        is_ours = isinstance(buffer, NStepReplayBuffer)
        alpha = buffer.replay.alpha if is_ours else None
        if alpha != self._alpha:
            raise ValueError(
                f"{holds} with priority_alpha={alpha}, and this model has {self._alpha} "
                "(None is not prioritized); build the model to match"
            )
        if not is_ours and self.n_steps not in (1, getattr(buffer, "n_steps", 1)):
            raise ValueError(f"{holds}, which ignores n_steps={self.n_steps}; use n_steps=1")
        self.replay_buffer = buffer
        buffer.device = self.device
        self._sync_buffer()


def _patched_buffer_method() -> str | None:
    """Name a patched method of SB3's buffer classes, if there is one. Ours never calls them."""
    for kind in _STOCK:
        for name in ("add", "sample", "_get_samples"):
            if not is_original(getattr(kind, name), name):
                return f"{kind.__name__}.{name}"
    return None


def _channels_first(space: Any, obs: Nest) -> Nest:
    """Transpose a batch's images as `VecTransposeImage` does, where `space` shows that it has."""
    if isinstance(space, spaces.Dict) and isinstance(obs, dict):
        return {key: _channels_first(space.spaces.get(key), x) for key, x in obs.items()}
    if isinstance(obs, np.ndarray) and obs.ndim == 4 and is_image_space(space):
        return obs if obs.shape[1:] == space.shape else np.moveaxis(obs, -1, 1)
    return obs


class SAC(ReplayMixin, DirectMixin, sb3.SAC):
    """SB3's `SAC` on the envtools replay buffer. See `ReplayMixin`.

    Besides the usual arguments, it takes this keyword.

    Keyword Args:
        direct (bool): False always acts and trains through SB3's own code. See `update_path`.
    """


class TD3(ReplayMixin, DirectMixin, sb3.TD3):
    """SB3's `TD3` on the envtools replay buffer. See `ReplayMixin`.

    Besides the usual arguments, it takes this keyword.

    Keyword Args:
        direct (bool): False always acts and trains through SB3's own code. See `update_path`.
    """


class DDPG(ReplayMixin, DirectMixin, sb3.DDPG):
    """SB3's `DDPG` on the envtools replay buffer. See `ReplayMixin`.

    Besides the usual arguments, it takes this keyword.

    Keyword Args:
        direct (bool): False always acts and trains through SB3's own code. See `update_path`.
    """


class TQC(ReplayMixin, DirectMixin, sb3_contrib.TQC):
    """sb3-contrib's `TQC` on the envtools replay buffer. See `ReplayMixin`.

    Besides the usual arguments, it takes this keyword.

    Keyword Args:
        direct (bool): False always acts and trains through SB3's own code. See `update_path`.
    """


class CrossQ(ReplayMixin, DirectMixin, sb3_contrib.CrossQ):
    """sb3-contrib's `CrossQ` on the envtools replay buffer. See `ReplayMixin`.

    Besides the usual arguments, it takes this keyword.

    Keyword Args:
        direct (bool): It has no effect, since this algorithm has no direct path.
    """
