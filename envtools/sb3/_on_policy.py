"""The rollout loop of the on-policy algorithms. SB3's own `learn` and `train` do the rest."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from envtools._data import nest
from envtools._data.arrays import as_numpy
from envtools._data.chunk import Chunk
from envtools._envs.dialect import delivered_space, keeps_filler
from envtools._recording.recorder import VectorRecorder
from envtools.sb3._direct.mixin import DirectMixin
from envtools.sb3._direct.predict import within_bounds
from envtools.sb3._rollout_buffers import FILLER_AWARE, KEEPS_FILLER_IN, FillerAware, rebuilt
from envtools.sb3._steps import chosen_space, convert_inside, vec_env_decoder
from envtools.sb3._to_vec_env import AnyEnv, wrap_for_model

MaskSource: TypeAlias = Callable[[], ArrayLike]  # gives the present masks, `[N, width]`


@dataclasses.dataclass
class RolloutStep:
    """What the policy chose on one step. Callbacks find each field among their locals."""

    actions: np.ndarray  # [N, ...], before any clipping
    values: torch.Tensor  # [N, 1]
    log_probs: torch.Tensor  # [N]
    also_stored: dict[str, Any]  # further keywords for the buffer's `add`


class ChunkMixin(OnPolicyAlgorithm):
    """Gives an on-policy algorithm Gymnasium vector envs, and each rollout as a chunk.

    Put it before the algorithm among the bases. The rollout buffer is filled step by step, as by
    SB3, and the model trains on that buffer. An algorithm that has its own `collect_rollouts`
    keeps it, and then has no chunks and refuses an env with filler steps. If that method only adds
    to `super().collect_rollouts`, subclass the algorithm from envtools instead.

    Callbacks see SB3's locals, and their edits to the buffer count. Unlike on stock, integer
    rewards keep the time-out bonus, and integer observations the fractions from `VecNormalize`. A
    `learn` that carries on after a callback's stop acts on the current observation, and after an
    exception in a step it resets the env.

    A next-step env whose `reset_mask` is not known to work, such as Gymnasium's native CartPole,
    keeps its filler steps. They stay out of the loss, the advantage normalisation and
    `num_timesteps`, and the real rows are split into equal minibatches of about `batch_size`. A
    `rollout_buffer_class` of your own works on all other envs.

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
    """The latest rollout, with the buffer's values and log-probabilities as the extras `value` and
    `log_prob`. It is set before callbacks get `on_rollout_end`. Its rewards hold neither the
    time-out bonus nor edits to the buffer, and actions from a Box of integers are floats."""

    _stands_in_for: ClassVar[type[OnPolicyAlgorithm]] = OnPolicyAlgorithm  # whose loop ours is
    _recorder: VectorRecorder | None = None
    _recorded: tuple[Any, ...] = ()  # the env, obs and episode starts at which it stands

    if TYPE_CHECKING:  # SB3's own methods, which take a vector env because they call `_wrap_env`

        def __init__(self, policy: Any, env: AnyEnv | str, *args: Any, **kwargs: Any) -> None: ...

        def set_env(self, env: AnyEnv, force_reset: bool = True) -> None: ...

    @staticmethod
    def _wrap_env(env: AnyEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = wrap_for_model(env, verbose, monitor_wrapper, allows_filler=True)
        convert_inside(env)
        return env

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "last_chunk", "_recorder", "_recorded"]

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if self.env is not None:
            self._prepare_buffer(self.env)
        return super()._setup_learn(*args, **kwargs)

    def _prepare_buffer(self, env: VecEnv) -> None:
        """Fit the rollout buffer to the env, which may have changed since the last `learn`."""
        has_filler = keeps_filler(env)
        if has_filler:
            # `rollout_buffer_class` stays SB3's, so a saved model names no class of envtools.
            if kind := FILLER_AWARE.get(type(self.rollout_buffer)):
                self.rollout_buffer = rebuilt(self.rollout_buffer, kind)
            if self._has_other_loop():
                raise ValueError(f"the collect_rollouts of {type(self).__name__} {KEEPS_FILLER_IN}")
            if not isinstance(self.rollout_buffer, FillerAware):
                name = type(self.rollout_buffer).__name__
                raise ValueError(f"rollout_buffer_class={name} {KEEPS_FILLER_IN}")
        if isinstance(self.rollout_buffer, FillerAware):
            self.rollout_buffer.expects_filler = has_filler
        if self._vec_normalize_env is not None:  # normalised integers must keep their fractions
            self.rollout_buffer.observation_space = delivered_space(env)

    def _has_other_loop(self) -> bool:
        """Tell whether the algorithm under this mixin collects rollouts in a way of its own."""
        inherited = super().collect_rollouts.__func__  # type: ignore[attr-defined]
        return inherited is not self._stands_in_for.collect_rollouts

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
        mask_source = self._begin_rollout(env, callback, *args, **kwargs)
        rollout_buffer.reset()
        if self.use_sde:
            self._reset_noise(env.num_envs)
        callback.on_rollout_start()
        recorder = self._recorder_for(env, n_rollout_steps)

        # Callbacks read the variables of SB3's loop by name, so ours are shown under those names.
        shown: dict[str, Any] = {"self": self, "env": env, "callback": callback}
        shown.update(rollout_buffer=rollout_buffer, n_rollout_steps=n_rollout_steps)
        row = 0
        while not recorder.chunks:
            if row == n_rollout_steps:  # rows that are all filler make no chunk
                row = 0
                rollout_buffer.reset()
            if self.use_sde and self.sde_sample_freq > 0 and row % self.sde_sample_freq == 0:
                self._reset_noise(env.num_envs)
            masks = {} if mask_source is None else {"action_masks": np.array(mask_source())}
            self._last_obs = nest.apply(np.copy, self._last_obs)  # the step may reuse its array
            obs_tensor = obs_as_tensor(self._last_obs, self.device)
            step = self._act(obs_tensor, recorder, **masks)
            clipped_actions = within_bounds(self.action_space, self.policy, step.actions)
            recorder.act(step.actions)

            try:
                new_obs, rewards, dones, infos = env.step(clipped_actions)
                filler = recorder.decoder.waiting  # the envs for which this step is filler, or None
                self.num_timesteps += env.num_envs - (0 if filler is None else int(filler.sum()))
                shown.update(vars(step), **masks, n_steps=row, obs_tensor=obs_tensor)
                shown.update(clipped_actions=clipped_actions, new_obs=new_obs, rewards=rewards)
                shown.update(dones=dones, infos=infos)
                callback.update_locals(shown)
                go_on = callback.on_step()
                self._update_info_buffer(infos, dones)
                decoded = recorder.record((new_obs, rewards, dones, infos))  # with callbacks' edits

                # SB3's buffer takes every ending for a termination, so the reward at a time limit
                # gets the bootstrap: reward += gamma * V(final observation).
                if go_on and decoded.ended is not None:
                    if rewards.dtype.kind != "f":  # integers would round it away
                        rewards = shown["rewards"] = rewards.astype(np.float32)
                    for lane in decoded.truncated.nonzero()[0].tolist():
                        final, _ = self.policy.obs_to_tensor(infos[lane]["terminal_observation"])
                        value = self._values(final, step, lane)[0]
                        rewards[lane] += (self.gamma * value).item()
                        shown.update(vars(step), terminal_obs=final, terminal_value=value)
                if isinstance(self.action_space, spaces.Discrete):
                    step.actions = step.actions.reshape(-1, 1)
                if go_on:
                    given = (self._last_obs, step.actions, rewards, self._last_episode_starts)
                    rollout_buffer.add(*given, step.values, step.log_probs, **step.also_stored)  # type: ignore[arg-type]
            except BaseException:
                self._last_obs = None  # the env has moved on, so a later learn() must reset it
                raise
            # A filler row and the row after it both count as starts, which isolates the filler.
            self._advance(step, new_obs, dones if filler is None else dones | filler)
            if not go_on:
                return False
            # SB3's inner loop over the envs leaves these behind, and callbacks do read them.
            shown.update(idx=len(dones) - 1, done=dones[-1], done_=dones[-1])
            row += 1

        self._recorded = (env, self._last_obs, self._last_episode_starts)
        chunk = self.last_chunk = recorder.chunks.popleft()
        chunk.extras["value"] = as_numpy(rollout_buffer.values[:row]).copy()
        chunk.extras["log_prob"] = as_numpy(rollout_buffer.log_probs[:row]).copy()
        if masks:
            chunk.extras["action_mask"] = as_numpy(rollout_buffer.action_masks[:row]) != 0  # type: ignore[attr-defined]
        if isinstance(rollout_buffer, FillerAware):
            rollout_buffer.valid = chunk.valid
        values = self._values(obs_as_tensor(new_obs, self.device), step)  # type: ignore[arg-type]
        rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        if self._stands_in_for is OnPolicyAlgorithm:  # sb3-contrib's loops do not renew the locals
            shown.update(actions=step.actions, n_steps=n_rollout_steps, values=values)
            callback.update_locals(shown)
        callback.update_locals({"chunk": chunk})
        callback.on_rollout_end()
        return True

    def _recorder_for(self, env: VecEnv, length: int) -> VectorRecorder:
        """Return the recorder, or begin a new stream if the env has been reset or replaced."""
        # VecFrameStack resets into the array that it last returned, but SB3 renews the starts.
        position = (env, self._last_obs, self._last_episode_starts)
        unmoved = self._recorded and all(map(operator.is_, self._recorded, position))
        self._recorded = ()  # a rollout that is left unfinished is not carried on
        if self._recorder and self._recorder.length == length and unmoved:
            return self._recorder
        decoder = vec_env_decoder(env)
        self._recorder = VectorRecorder(decoder, chosen_space(env), length)
        starts = np.asarray(self._last_episode_starts, bool)
        self._recorder.restart(self._last_obs, starts, filler=decoder.waiting)
        return self._recorder

    def _direct_learner(self) -> Any:
        """Return the learner that runs the networks, if the model is on the direct path."""
        return self._learner() if isinstance(self, DirectMixin) else None

    def _reset_noise(self, num_envs: int) -> None:
        """Draw new matrices for gSDE."""
        if learner := self._direct_learner():
            learner.distribution.sde.resample(num_envs)
        else:
            self.policy.reset_noise(num_envs)

    # The rest is what masks and memory change in the loop.

    def _begin_rollout(self, env: VecEnv, callback: BaseCallback) -> MaskSource | None:
        """Ready the policy to act, and return the source of masks, if the algorithm uses them.

        An override also gets any further arguments of `collect_rollouts`.
        """
        (self._direct_learner() or self.policy).set_training_mode(False)
        return None

    def _act(self, obs: Any, recorder: VectorRecorder, **masks: np.ndarray) -> RolloutStep:
        """Run the policy on `_last_obs`, which `obs` holds as tensors."""
        if learner := self._direct_learner():
            actions, values, log_probs = learner.step(self._last_obs, *masks.values())
            values, log_probs = torch.from_numpy(values), torch.from_numpy(log_probs)
            return RolloutStep(actions, values, log_probs, masks)
        with torch.no_grad():
            actions, values, log_probs = self.policy(obs, **masks)
        return RolloutStep(as_numpy(actions), values, log_probs, masks)

    def _values(self, obs: Any, step: RolloutStep, lane: int | None = None) -> torch.Tensor:
        """Value what follows `step`: all envs' observations, or the final one of `lane` alone."""
        if learner := self._direct_learner():
            return torch.from_numpy(learner.values(nest.apply(as_numpy, obs)))
        with torch.no_grad():
            return self.policy.predict_values(obs)

    def _advance(self, step: RolloutStep, obs: Any, starts: np.ndarray) -> None:
        """Make the step's outcome the start of the next."""
        self._last_obs = obs
        self._last_episode_starts = starts


class A2C(ChunkMixin, DirectMixin, sb3.A2C):
    """SB3's `A2C`, which also takes Gymnasium vector envs, and has `last_chunk`.

    It takes all the arguments of SB3's, and this keyword.

    Keyword Args:
        direct (bool): False always acts and trains through SB3's own code. See `update_path`.
    """


class PPO(ChunkMixin, DirectMixin, sb3.PPO):
    """SB3's `PPO`, which also takes Gymnasium vector envs, and has `last_chunk`.

    It takes all the arguments of SB3's, and this keyword.

    Keyword Args:
        direct (bool): False always acts and trains through SB3's own code. See `update_path`.
    """


class TRPO(ChunkMixin, DirectMixin, sb3_contrib.TRPO):
    """sb3-contrib's `TRPO`, which also takes Gymnasium vector envs, and has `last_chunk`.

    Besides the usual arguments, it takes this keyword.

    Keyword Args:
        direct (bool): It has no effect, since this algorithm has no direct path.
    """
