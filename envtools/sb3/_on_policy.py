"""A2C and PPO, fed by chunks. SB3's own `learn` and `train` do the rest."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from envtools._data import nest
from envtools._data.arrays import as_numpy
from envtools._data.chunk import Chunk
from envtools._recording.notes import Note
from envtools.sb3._recording import VecRecorder
from envtools.sb3._rollout_buffers import (
    ChunkBuffer,
    DictChunkBuffer,
    FromChunk,
    with_time_out_bonus,
)
from envtools.sb3._shortcuts import batched_optimizers
from envtools.sb3._to_vec_env import to_vec_env_with_filler

_OURS = {RolloutBuffer: ChunkBuffer, DictRolloutBuffer: DictChunkBuffer}


class ChunkMixin(OnPolicyAlgorithm):
    """Collects each rollout as a chunk, and fills the rollout buffer from it."""

    last_chunk: Chunk | None = None
    """The latest rollout, with the extras `value` and `log_prob`. It is set before callbacks get
    `on_rollout_end`."""

    _recorder: VecRecorder | None = None
    _recorded: tuple[Any, ...] = ()  # the `_position` at which the recorder stands

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if isinstance(env, VectorEnv):
            env = to_vec_env_with_filler(env)
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        super()._setup_model()
        # Only the instance changes, so a saved model names no class of envtools.
        self.rollout_buffer.__class__ = self._buffer_class(type(self.rollout_buffer))

    def _buffer_class(self, stock: type[RolloutBuffer]) -> type[RolloutBuffer]:
        return _OURS.get(stock, stock)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "last_chunk", "_recorder", "_recorded"]

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        has_filler = self.env is not None and getattr(self.env.unwrapped, "keeps_filler", False)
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
        """Record one chunk and fill the buffer. Return False if a callback stopped the run."""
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
        outputs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        while not recorder.finished:
            row = recorder.row
            if not self._step(env, recorder, callback, names):
                return False
            outputs[row] = names["values"], names["log_probs"]
        self._recorded = self._position(env)

        chunk = self.last_chunk = recorder.finished.pop()
        for key, rows in zip(
            ("value", "log_prob"), zip(*outputs.values(), strict=True), strict=True
        ):
            chunk.extras[key] = as_numpy(torch.stack(rows)).reshape(chunk.shape)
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

    def _recorder_for(self, env: VecEnv, length: int) -> VecRecorder:
        """Return the recorder, or begin a new stream if the env has been reset or replaced."""
        recorder = self._recorder
        unmoved = self._recorded and all(map(operator.is_, self._recorded, self._position(env)))
        if recorder and recorder.length == length and unmoved:
            return recorder
        recorder = self._recorder = VecRecorder(env, length)
        starts = np.asarray(self._last_episode_starts, bool)
        recorder.restart(self._last_obs, starts, filler=getattr(env.unwrapped, "pending", None))
        return recorder

    def _step(
        self, env: VecEnv, recorder: VecRecorder, callback: BaseCallback, names: dict[str, Any]
    ) -> bool:
        row = recorder.row
        if self.use_sde and self.sde_sample_freq > 0 and row % self.sde_sample_freq == 0:
            self.policy.reset_noise(env.num_envs)
        with torch.no_grad():
            obs_tensor = obs_as_tensor(self._last_obs, self.device)  # type: ignore[arg-type]
            actions, values, log_probs, *states = self._act(obs_tensor, recorder)
        actions = sent = as_numpy(actions)
        space = self.action_space
        if isinstance(space, spaces.Box):
            squashed = self.policy.squash_output
            sent = (
                self.policy.unscale_action(sent) if squashed else sent.clip(space.low, space.high)
            )
        if states:
            recorder.annotate(Note(None, *states))
        recorder.act(actions)

        try:
            new_obs, rewards, dones, infos = env.step(sent)
            self.num_timesteps += int(np.count_nonzero(recorder.valid[row]))
            names.update(n_steps=row, obs_tensor=obs_tensor, actions=actions, clipped_actions=sent)
            names.update(values=values, log_probs=log_probs, new_obs=new_obs, rewards=rewards)
            names.update(dones=dones, infos=infos)
            callback.update_locals(names)
            go_on = callback.on_step()
            self._update_info_buffer(infos, dones)
            recorder.record_step(new_obs, rewards, dones, infos)  # callbacks may have edited them
        except BaseException:
            self._last_obs = None  # the env has moved on, so a later learn() must reset it
            raise
        self._last_obs = new_obs  # type: ignore[assignment]
        self._last_episode_starts = recorder.reset[recorder.row].copy()
        return go_on

    def _act(self, obs: Any, recorder: VecRecorder) -> tuple[Any, ...]:
        """Return actions, values and log-probabilities, and any states to record."""
        return self.policy(obs)

    def _value(self, obs: Any, state: Any = None) -> torch.Tensor:
        return self.policy.predict_values(obs_as_tensor(obs, self.device)).flatten()

    def _fill(self, buffer: RolloutBuffer, chunk: Chunk, next_value: np.ndarray) -> None:
        if isinstance(buffer, FromChunk):
            buffer.fill(chunk, next_value)
            return
        # A user's own buffer class gets the calls that it would get from SB3.
        rewards = with_time_out_bonus(chunk, next_value, self.gamma)
        value, log_prob = (torch.tensor(chunk.extras[key]) for key in ("value", "log_prob"))
        for t, reward in enumerate(rewards):
            obs = nest.take(chunk.obs, t)
            buffer.add(obs, chunk.action[t].copy(), reward, chunk.reset[t], value[t], log_prob[t])
        dones = chunk.terminated[-1] | chunk.truncated[-1]
        buffer.compute_returns_and_advantage(torch.tensor(next_value[-1]), dones)


class A2C(ChunkMixin, sb3.A2C):
    """SB3's `A2C`, which also takes Gymnasium vector envs, and has `last_chunk`."""


class PPO(ChunkMixin, sb3.PPO):
    """SB3's `PPO`, which also takes Gymnasium vector envs, and has `last_chunk`."""
