"""PPO with action masks, without memory and with it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from envtools._envs import modes
from envtools.sb3._constructors import StockMaskablePPO
from envtools.sb3._maskable_policies import (
    MaskableCnnLstmPolicy,
    MaskableLstmPolicy,
    MaskableMultiInputLstmPolicy,
    Masks,
    mask_width,
)
from envtools.sb3._on_policy import ChunkMixin, Locals
from envtools.sb3._recurrent import RecurrentPPO
from envtools.sb3._rollout_buffers import MaskedDictSequenceBuffer, MaskedSequenceBuffer, Unpadded
from envtools.sb3._to_vec_env import GymnasiumVecEnv

Model = TypeVar("Model", bound="MaskableRecurrentPPO")
State: TypeAlias = tuple[np.ndarray, ...]


def _mask_source(env: VecEnv) -> Callable[[], ArrayLike]:
    """Return a function that gives the current masks of all the envs, `[N, width]`."""
    base = env.unwrapped
    if isinstance(base, GymnasiumVecEnv):
        for layer in modes.layers(base.vector_env):
            if hasattr(layer, "action_masks"):  # a vector env may answer for all its envs
                return layer.action_masks
    if not is_masking_supported(env):
        raise ValueError(
            "Environment does not support action masking. Give each env an action_masks() "
            "method, as sb3-contrib's ActionMasker does, or pass use_masking=False"
        )
    return partial(get_action_masks, env)


class _MaskMixin(ChunkMixin):
    """Asks the envs for their masks before each step, for the policy, the buffer and the chunk."""

    def _first_locals(self, env: VecEnv, use_masking: bool = True) -> Locals:
        names = super()._first_locals(env)
        names.update(use_masking=use_masking, action_masks=None)
        if use_masking:
            names["get_action_masks"] = _mask_source(env)
        return names

    def _policy_options(self, names: Locals) -> dict[str, object]:
        if names["use_masking"]:
            names["action_masks"] = np.array(names["get_action_masks"]())
        return {"action_masks": names["action_masks"]}

    def _store(self, names: Locals, **more: object) -> None:
        super()._store(names, action_masks=names["action_masks"], **more)

    def _chunk_extras(self, names: Locals) -> dict[str, torch.Tensor]:
        extras = super()._chunk_extras(names)
        if names["use_masking"]:
            extras["action_mask"] = torch.from_numpy(names["action_masks"].astype(bool))
        return extras


class MaskablePPO(_MaskMixin, StockMaskablePPO):
    """sb3-contrib's `MaskablePPO`, which also takes Gymnasium vector envs, and has `last_chunk`."""

    _stands_in_for = StockMaskablePPO


class _Evaluation(NamedTuple):
    """A loop that calls `predict` with one array of episode starts, and never with a state."""

    episode_start: np.ndarray
    state: State


class MaskableRecurrentPPO(_MaskMixin, RecurrentPPO):
    """`RecurrentPPO` that takes only the actions which the env allows.

    It has the arguments of `RecurrentPPO`, and gets masks as `MaskablePPO` does, from each env's
    `action_masks()` method. With every action allowed, it learns what `RecurrentPPO` learns.

    Examples:
        >>> from sb3_contrib.common.envs import InvalidActionEnvDiscrete
        >>> env = InvalidActionEnvDiscrete(dim=4, n_invalid_actions=2)
        >>> model = MaskableRecurrentPPO("MlpLstmPolicy", env, n_steps=8, n_epochs=1).learn(8)
        >>> obs, _ = env.reset()
        >>> action, state = model.predict(obs, action_masks=[False, False, True, False])
        >>> int(action)
        2
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpLstmPolicy": MaskableLstmPolicy,
        "CnnLstmPolicy": MaskableCnnLstmPolicy,
        "MultiInputLstmPolicy": MaskableMultiInputLstmPolicy,
    }
    policy: MaskableLstmPolicy
    _plain_policy = MaskableLstmPolicy
    _evaluation: _Evaluation | None = None

    def _setup_model(self) -> None:
        mask_width(self.action_space)  # refuses a space that has no masks
        if not issubclass(self.policy_class, MaskableLstmPolicy):
            raise ValueError(
                f"policy must be one of {list(self.policy_aliases)}, or a subclass of one in "
                f"MaskableRecurrentPPO.policy_aliases, got {self.policy_class.__name__}"
            )
        super()._setup_model()
        self.rollout_buffer.reset()  # makes room for the masks

    def _buffer_class(self) -> type[Unpadded]:
        if isinstance(self.observation_space, spaces.Dict):
            return MaskedDictSequenceBuffer
        return MaskedSequenceBuffer

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_evaluation"]

    def learn(  # type: ignore[override]
        self: Model,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "MaskableRecurrentPPO",
        reset_num_timesteps: bool = True,
        use_masking: bool = True,
        progress_bar: bool = False,
    ) -> Model:
        """Train, with the arguments of `MaskablePPO.learn`.

        Args:
            total_timesteps: The env steps to train for.
            callback: SB3 callbacks.
            log_interval: The rollouts between logs.
            tb_log_name: The run's name in TensorBoard.
            reset_num_timesteps: Reset the envs, and count steps from 0.
            use_masking: If False, every action is allowed, and the envs need no masks.
            progress_bar: Show one.

        Returns:
            The model.
        """
        return StockMaskablePPO.learn(  # type: ignore[type-var]
            self,
            total_timesteps,
            callback,
            log_interval,
            tb_log_name,
            reset_num_timesteps,
            use_masking,
            progress_bar,
        )

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: State | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        action_masks: Masks = None,
    ) -> tuple[np.ndarray, State]:
        """Choose an allowed action.

        sb3-contrib's maskable `evaluate_policy` drops the state that this returns. So if a loop
        passes no state, and one `episode_start` array that is all True at first and is then
        changed in place, as that function does, the model carries the state for it.

        Args:
            observation: One observation, or a batch of `N`.
            state: What the previous call returned, or None at first.
            episode_start: `[N]`: these envs have begun a new episode, so their state is cleared.
            deterministic: Take the likeliest allowed action instead of sampling.
            action_masks: `[N, width]` or `[width]`, True where an action is allowed. None allows
                all.

        Returns:
            The actions, and the state for the next call.
        """
        ongoing = self._evaluation
        carries = state is None and action_masks is not None
        if carries and ongoing is not None and ongoing.episode_start is episode_start:
            state = ongoing.state
        elif carries:
            carries = bool(np.all(episode_start))
        result: tuple[np.ndarray, Any] = self.policy.predict(
            observation, state, episode_start, deterministic, action_masks=action_masks
        )
        if carries and isinstance(episode_start, np.ndarray):
            self._evaluation = _Evaluation(episode_start, result[1])
        return result
