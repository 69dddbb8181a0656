"""The rollout loop of the on-policy algorithms. SB3's own `learn` and `train` do the rest."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from envtools._data.arrays import as_numpy
from envtools._data.chunk import Chunk
from envtools._envs.dialect import delivered_space
from envtools._recording.recorder import VectorRecorder
from envtools.sb3._constructors import Env, File, StockA2C, StockPPO, StockTRPO, constructor
from envtools.sb3._direct.eligibility import DirectSwitch
from envtools.sb3._direct.on_policy import DirectOnPolicy
from envtools.sb3._rollout_buffers import FILLER_AWARE, FillerAware
from envtools.sb3._shortcuts import act, batched_optimizers, quick_log_probs
from envtools.sb3._steps import chosen_space, convert_inside, keeps_filler, vec_env_decoder
from envtools.sb3._to_vec_env import needs_bridge, to_vec_env_with_filler

Locals: TypeAlias = dict[str, Any]
"""The variables of the rollout loop. Callbacks know them by the names that SB3 gives them."""

Model = TypeVar("Model", bound="ChunkMixin")


class ChunkMixin(OnPolicyAlgorithm):
    """Gives an on-policy algorithm Gymnasium vector envs, and each rollout as a chunk.

    Put it before the algorithm among the bases. The rollout buffer is filled step by step, as by
    SB3, and the model trains on that buffer. An algorithm that has its own `collect_rollouts`
    keeps it, and then has no chunks and refuses an env with filler steps.

    Examples:
        >>> import gymnasium as gym
        >>> import stable_baselines3 as sb3
        >>> class MyA2C(ChunkMixin, sb3.A2C):
        ...     pass
        >>> model = MyA2C("MlpPolicy", gym.make_vec("CartPole-v1", 2), device="cpu").learn(10)
        >>> model.last_chunk.shape
        (5, 2)
    """

    last_chunk: Chunk | None = None
    """The latest rollout, with the extras `value` and `log_prob`. It is set before callbacks get
    `on_rollout_end`."""

    _stands_in_for: ClassVar[type[OnPolicyAlgorithm]] = OnPolicyAlgorithm  # whose loop ours is
    _recorder: VectorRecorder | None = None
    _recorded: tuple[Any, ...] = ()  # the `_position` at which the recorder stands

    if TYPE_CHECKING:  # SB3's own methods, which take a vector env because they call `_wrap_env`

        def set_env(self, env: Env, force_reset: bool = True) -> None: ...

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
        ) -> Model: ...

    @staticmethod
    def _wrap_env(env: Env, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if needs_bridge(env):
            env = to_vec_env_with_filler(env)
        env = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        convert_inside(env, allow_loss=True)
        return env

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "last_chunk", "_recorder", "_recorded"]

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if self.env is not None:
            self._prepare_buffer(self.env)
        return super()._setup_learn(*args, **kwargs)

    def _prepare_buffer(self, env: VecEnv) -> None:
        """Fit the rollout buffer to the env, which may have changed since the last `learn`."""
        buffer = self.rollout_buffer
        has_filler = keeps_filler(env)
        if has_filler and (obstacle := self._obstacle_to_filler()):
            raise ValueError(
                f"{obstacle} cannot leave out the filler steps of this next-step env; "
                "drop it, or use envtools.make_vec"
            )
        if has_filler:  # only the instance changes, so a saved model names no class of envtools
            buffer.__class__ = FILLER_AWARE.get(type(buffer), type(buffer))
        if isinstance(buffer, FillerAware):
            buffer.expects_filler = has_filler
        if self._vec_normalize_env is not None:  # normalised integers must keep their fractions
            buffer.observation_space = delivered_space(env)

    def _obstacle_to_filler(self) -> str | None:
        """Name the user's choice, if there is one, under which filler would be trained on."""
        if self._has_other_loop():
            return f"the collect_rollouts of {type(self).__name__}"
        kind = type(self.rollout_buffer)
        if kind not in FILLER_AWARE and not issubclass(kind, FillerAware):
            return f"rollout_buffer_class={kind.__name__}"
        return None

    def _has_other_loop(self) -> bool:
        """Tell whether the algorithm under this mixin collects rollouts in a way of its own."""
        inherited = super().collect_rollouts.__func__  # type: ignore[attr-defined]
        return inherited is not self._stands_in_for.collect_rollouts

    def train(self) -> None:
        """Do as SB3 does."""
        with batched_optimizers(self), quick_log_probs(self):
            super().train()

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        *args: Any,
        **kwargs: Any,
    ) -> bool:
        """Fill the buffer as SB3 does, and record the same steps as `last_chunk`.

        Args:
            env: The envs to step.
            callback: Told of every step, as by SB3.
            rollout_buffer: The buffer to fill.
            n_rollout_steps: The rows of the buffer and of the chunk.
            *args: Any further arguments of the algorithm's own, such as `use_masking`.
            **kwargs: The same, by name.

        Returns:
            False if a callback stopped the run.
        """
        if self._has_other_loop():
            return super().collect_rollouts(
                env, callback, rollout_buffer, n_rollout_steps, *args, **kwargs
            )
        assert self._last_obs is not None, "No previous observation was provided"
        names = self._first_locals(env, *args, **kwargs)
        names.update(callback=callback, rollout_buffer=rollout_buffer)
        names.update(n_rollout_steps=n_rollout_steps)
        self._set_acting_mode()
        rollout_buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()

        recorder = self._recorder_for(env, n_rollout_steps)
        self._recorded = ()  # a rollout that is left unfinished is not carried on
        extras: list[dict[str, torch.Tensor]] = []
        while not recorder.chunks:
            if len(extras) == n_rollout_steps:  # rows that are all filler make no chunk
                extras.clear()
                rollout_buffer.reset()
            if not self._step(env, recorder, callback, names):
                return False
            extras.append(self._chunk_extras(names))
        self._recorded = self._position(env)

        chunk = self.last_chunk = recorder.chunks.pop_oldest()
        for key in extras[0]:
            chunk.extras[key] = as_numpy(torch.stack([row[key] for row in extras]))
        for key in ("value", "log_prob"):  # a policy may give them as columns
            chunk.extras[key] = np.reshape(chunk.extras[key], chunk.shape)
        if isinstance(rollout_buffer, FillerAware):
            rollout_buffer.valid = chunk.valid
        values = self._last_values(names)
        rollout_buffer.compute_returns_and_advantage(last_values=values, dones=names["dones"])
        if self._stands_in_for is OnPolicyAlgorithm:  # sb3-contrib's loops do not renew the locals
            callback.update_locals({**names, "n_steps": n_rollout_steps, "values": values})
        callback.update_locals({"chunk": chunk})
        callback.on_rollout_end()
        return True

    def _set_acting_mode(self) -> None:
        self.policy.set_training_mode(False)

    def _first_locals(self, env: VecEnv) -> Locals:
        """Begin the locals of a rollout. This gets the further arguments of `collect_rollouts`."""
        return {"self": self, "env": env}

    def _position(self, env: VecEnv) -> tuple[Any, ...]:
        # VecFrameStack resets into the array that it last returned, but SB3 renews the starts.
        return env, self._last_obs, self._last_episode_starts

    def _recorder_for(self, env: VecEnv, length: int) -> VectorRecorder:
        """Return the recorder, or begin a new stream if the env has been reset or replaced."""
        recorder = self._recorder
        unmoved = self._recorded and all(map(operator.is_, self._recorded, self._position(env)))
        if recorder and recorder.length == length and unmoved:
            return recorder
        decoder = vec_env_decoder(env)
        decoder.converter.allows_loss = True
        recorder = self._recorder = VectorRecorder(decoder, chosen_space(env), length)
        starts = np.asarray(self._last_episode_starts, bool)
        recorder.restart(self._last_obs, starts, filler=decoder.waiting)
        return recorder

    def _step(
        self, env: VecEnv, recorder: VectorRecorder, callback: BaseCallback, names: Locals
    ) -> bool:
        """Take one step in every env. Return False if a callback stopped the run."""
        row = recorder.row
        if self.use_sde and self.sde_sample_freq > 0 and row % self.sde_sample_freq == 0:
            self.policy.reset_noise(env.num_envs)
        obs_tensor = obs_as_tensor(self._last_obs, self.device)  # type: ignore[arg-type]
        chosen, values, log_probs = self._act_without_grad(obs_tensor, recorder, names)
        actions = as_numpy(chosen)
        sent = self._bounded(actions)
        recorder.act(actions)

        try:
            new_obs, rewards, dones, infos = env.step(sent)
            filler = recorder.decoder.waiting
            self.num_timesteps += env.num_envs - (0 if filler is None else int(filler.sum()))
            names.update(n_steps=row, obs_tensor=obs_tensor, actions=actions, clipped_actions=sent)
            names.update(values=values, log_probs=log_probs, new_obs=new_obs, rewards=rewards)
            names.update(dones=dones, infos=infos)
            callback.update_locals(names)
            go_on = callback.on_step()
            self._update_info_buffer(infos, dones)
            step = recorder.record((new_obs, rewards, dones, infos))  # as callbacks left them
            if go_on:
                if step.ended is not None:
                    self._add_time_out_bonus(step.truncated, names)
                self._store(names)
            self._advance(names)
        except BaseException:
            self._last_obs = None  # the env has moved on, so a later learn() must reset it
            raise
        if filler is not None:
            self._last_episode_starts = dones | filler  # a new episode follows filler
        return go_on

    def _act_without_grad(
        self, obs: PyTorchObs, recorder: VectorRecorder, names: Locals
    ) -> tuple[torch.Tensor, ...]:
        with torch.no_grad():
            return self._act(obs, recorder, names)

    def _act(
        self, obs: PyTorchObs, recorder: VectorRecorder, names: Locals
    ) -> tuple[torch.Tensor, ...]:
        """Return actions, values and log-probabilities. A subclass may annotate the step too."""
        return act(self, obs, **self._policy_options(names))

    def _policy_options(self, names: Locals) -> dict[str, object]:
        """Return the keywords that the policy needs to act on the coming step."""
        return {}

    def _bounded(self, actions: np.ndarray) -> np.ndarray:
        """Return the actions as the env gets them, which for a Box is within its bounds."""
        if not isinstance(self.action_space, spaces.Box):
            return actions
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        return actions.clip(self.action_space.low, self.action_space.high)

    def _final_value(self, obs: PyTorchObs, lane: int, names: Locals) -> torch.Tensor:
        """Return the value, `[1, 1]`, of the observation on which one env's episode was cut."""
        with torch.no_grad():
            return self.policy.predict_values(obs)

    def _last_values(self, names: Locals) -> torch.Tensor:
        """Return the values, `[N, 1]`, of the observations that follow the rollout."""
        with torch.no_grad():
            return self.policy.predict_values(obs_as_tensor(names["new_obs"], self.device))

    def _add_time_out_bonus(self, truncated: np.ndarray, names: Locals) -> None:
        """Add a truncated episode's bootstrap to its reward, in place, as SB3 does."""
        if names["rewards"].dtype.kind != "f":  # integers would round the bonus away
            names["rewards"] = names["rewards"].astype(np.float32)
        for lane in truncated.nonzero()[0].tolist():
            obs, _ = self.policy.obs_to_tensor(names["infos"][lane]["terminal_observation"])
            value = self._final_value(obs, lane, names)[0]
            names["rewards"][lane] += (self.gamma * value).item()
            names.update(terminal_obs=obs, terminal_value=value)

    def _store(self, names: Locals, **more: object) -> None:
        """Add the step to the buffer. A subclass passes on what else its buffer takes."""
        if isinstance(self.action_space, spaces.Discrete):
            names["actions"] = names["actions"].reshape(-1, 1)
        add = self._add_method(names["rollout_buffer"])
        add(
            self._last_obs,
            names["actions"],
            names["rewards"],
            self._last_episode_starts,
            names["values"],
            names["log_probs"],
            **more,
        )

    def _add_method(self, buffer: RolloutBuffer) -> Callable[..., None]:
        return buffer.add

    def _advance(self, names: Locals) -> None:
        """Make the step's outcome the start of the next."""
        dones = names["dones"]
        self._last_obs = names["new_obs"]
        self._last_episode_starts = dones
        names.update(idx=len(dones) - 1, done=dones[-1])  # SB3's loop over envs leaves these

    def _chunk_extras(self, names: Locals) -> dict[str, torch.Tensor]:
        """Return the step's row, `[N, ...]`, of each of the chunk's extras."""
        return {"value": names["values"], "log_prob": names["log_probs"]}


class A2C(DirectOnPolicy, ChunkMixin, StockA2C):
    """SB3's `A2C`, which also takes Gymnasium vector envs, and has `last_chunk`.

    It takes all the arguments of SB3's, and this keyword.

    Args:
        direct (bool): False always acts and trains through SB3's own code. See `update_path`.
    """

    if not TYPE_CHECKING:
        __init__ = constructor(StockA2C, DirectSwitch)


class PPO(DirectOnPolicy, ChunkMixin, StockPPO):
    """SB3's `PPO`, which also takes Gymnasium vector envs, and has `last_chunk`.

    It takes all the arguments of SB3's, and this keyword.

    Args:
        direct (bool): False always acts and trains through SB3's own code. See `update_path`.
    """

    if not TYPE_CHECKING:
        __init__ = constructor(StockPPO, DirectSwitch)


class TRPO(ChunkMixin, StockTRPO):
    """sb3-contrib's `TRPO`, which also takes Gymnasium vector envs, and has `last_chunk`."""
