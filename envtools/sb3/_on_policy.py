"""A2C and PPO, fed by chunks. SB3's own `learn` and `train` do the rest."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from envtools._data import nest
from envtools._data.arrays import as_numpy
from envtools._data.chunk import Chunk
from envtools._recording.vector_recorder import VectorRecorder
from envtools.sb3._constructors import Env, File, StockA2C, StockPPO
from envtools.sb3._dialect import keeps_filler, vec_env_decoder
from envtools.sb3._dummy_vec_env import convert_inside
from envtools.sb3._rollout_buffers import (
    ChunkBuffer,
    DictChunkBuffer,
    FromChunk,
    with_time_out_bonus,
)
from envtools.sb3._shortcuts import batched_optimizers
from envtools.sb3._spaces import chosen_space
from envtools.sb3._to_vec_env import needs_bridge, to_vec_env_with_filler

_OURS = {RolloutBuffer: ChunkBuffer, DictRolloutBuffer: DictChunkBuffer}

Model = TypeVar("Model", bound="ChunkMixin")


class ChunkMixin(OnPolicyAlgorithm):
    """Collects each rollout as a chunk, and fills the rollout buffer from it."""

    last_chunk: Chunk | None = None
    """The latest rollout, with the extras `value` and `log_prob`. It is set before callbacks get
    `on_rollout_end`."""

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

    def _setup_model(self) -> None:
        super()._setup_model()
        # Only the instance changes, so a saved model names no class of envtools.
        self.rollout_buffer.__class__ = self._buffer_class(type(self.rollout_buffer))

    def _buffer_class(self, stock: type[RolloutBuffer]) -> type[RolloutBuffer]:
        return _OURS.get(stock, stock)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "last_chunk", "_recorder", "_recorded"]

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        has_filler = self.env is not None and keeps_filler(self.env)
        if has_filler and not isinstance(self.rollout_buffer, FromChunk):
            raise ValueError(
                f"{self._custom_part()} cannot leave out the filler steps of this next-step env; "
                "drop it, or use envtools.make_vec"
            )
        return super()._setup_learn(*args, **kwargs)

    def _custom_part(self) -> str:
        """Name the user's choice that keeps the buffer from being filled from a chunk."""
        return f"rollout_buffer_class={type(self.rollout_buffer).__name__}"

    def train(self) -> None:
        """Do as SB3 does."""
        with batched_optimizers(self):
            super().train()

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
    ) -> bool:
        """Record one chunk, and fill the buffer from it.

        Args:
            env: The envs to step.
            callback: Told of every step, as by SB3.
            rollout_buffer: The buffer to fill.
            n_rollout_steps: The rows of the chunk.

        Returns:
            False if a callback stopped the run.
        """
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        recorder = self._recorder_for(env, n_rollout_steps)
        # Callbacks know these by the names that they have in SB3's loop.
        names: dict[str, Any] = {
            "self": self,
            "env": env,
            "callback": callback,
            "rollout_buffer": rollout_buffer,
            "n_rollout_steps": n_rollout_steps,
        }
        self._recorded = ()  # a rollout that is left unfinished is not carried on
        # By row, since rows that are all filler make no chunk, and are then recorded again.
        row_values: dict[int, torch.Tensor] = {}
        row_log_probs: dict[int, torch.Tensor] = {}
        while not recorder.chunks:
            row = recorder.row
            if not self._step(env, recorder, callback, names):
                return False
            row_values[row] = names["values"]
            row_log_probs[row] = names["log_probs"]
        self._recorded = self._position(env)

        chunk = self.last_chunk = recorder.chunks.pop_oldest()
        for key, rows in (("value", row_values), ("log_prob", row_log_probs)):
            chunk.extras[key] = as_numpy(torch.stack(list(rows.values()))).reshape(chunk.shape)
        with torch.no_grad():
            next_value = chunk.next_value(chunk.extras["value"], self._value)
        self._fill(rollout_buffer, chunk, next_value)
        last_values = np.where(chunk.truncated[-1], 0, next_value[-1])[:, None]
        values = torch.as_tensor(last_values, device=self.device)
        callback.update_locals({"chunk": chunk, "n_steps": n_rollout_steps, "values": values})
        callback.on_rollout_end()
        return True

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
        self, env: VecEnv, recorder: VectorRecorder, callback: BaseCallback, names: dict[str, Any]
    ) -> bool:
        row = recorder.row
        if self.use_sde and self.sde_sample_freq > 0 and row % self.sde_sample_freq == 0:
            self.policy.reset_noise(env.num_envs)
        with torch.no_grad():
            obs_tensor = obs_as_tensor(self._last_obs, self.device)  # type: ignore[arg-type]
            chosen, values, log_probs = self._act(obs_tensor, recorder)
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
            recorder.record((new_obs, rewards, dones, infos))  # callbacks may have edited them
        except BaseException:
            self._last_obs = None  # the env has moved on, so a later learn() must reset it
            raise
        self._last_obs = new_obs  # type: ignore[assignment]
        self._last_episode_starts = recorder.episode_starts.copy()
        return go_on

    def _bounded(self, actions: np.ndarray) -> np.ndarray:
        """Return the actions as the env gets them, which for a Box is within its bounds."""
        if not isinstance(self.action_space, spaces.Box):
            return actions
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        return actions.clip(self.action_space.low, self.action_space.high)

    def _act(self, obs: PyTorchObs, recorder: VectorRecorder) -> tuple[torch.Tensor, ...]:
        """Return actions, values and log-probabilities. A subclass may annotate the step too."""
        return self.policy(obs)

    def _value(self, obs: Any, state: Any = None) -> torch.Tensor:
        return self.policy.predict_values(obs_as_tensor(obs, self.device)).flatten()

    def _fill(self, buffer: RolloutBuffer, chunk: Chunk, next_value: np.ndarray) -> None:
        if isinstance(buffer, FromChunk):
            buffer.fill(chunk, next_value)
            return
        # A user's own buffer class gets the calls that it would get from SB3.
        rewards = with_time_out_bonus(chunk, next_value, self.gamma)
        value = torch.tensor(chunk.extras["value"])
        log_prob = torch.tensor(chunk.extras["log_prob"])
        for t, reward in enumerate(rewards):
            obs = nest.take(chunk.obs, t)
            buffer.add(obs, chunk.action[t].copy(), reward, chunk.reset[t], value[t], log_prob[t])
        dones = chunk.terminated[-1] | chunk.truncated[-1]
        buffer.compute_returns_and_advantage(torch.tensor(next_value[-1]), dones)


class A2C(ChunkMixin, StockA2C):
    """SB3's `A2C`, which also takes Gymnasium vector envs, and has `last_chunk`."""


class PPO(ChunkMixin, StockPPO):
    """SB3's `PPO`, which also takes Gymnasium vector envs, and has `last_chunk`."""
