"""PPO with action masks, without memory and with it."""

from __future__ import annotations

from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np
import sb3_contrib
from numpy.typing import ArrayLike
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from envtools._envs import modes
from envtools._envs.spaces import MaskLayout
from envtools.sb3._direct.mixin import DirectMixin
from envtools.sb3._on_policy import ChunkMixin, MaskSource
from envtools.sb3._recurrent import RecurrentPPO
from envtools.sb3._to_vec_env import GymnasiumVecEnv
from envtools.sb3.policies import (
    MaskableCnnLstmPolicy,
    MaskableLstmPolicy,
    MaskableMultiInputLstmPolicy,
    Masks,
)

Model = TypeVar("Model", bound="MaskableRecurrentPPO")
State: TypeAlias = tuple[np.ndarray, ...]


class _MaskMixin(ChunkMixin):
    """Asks the envs for their masks before each step, for the policy, the buffer and the chunk."""

    def _begin_rollout(
        self, env: VecEnv, callback: BaseCallback, use_masking: bool = True
    ) -> MaskSource | None:
        super()._begin_rollout(env, callback)
        callback.update_locals({"use_masking": use_masking, "action_masks": None})
        if not use_masking:
            return None
        layout = MaskLayout(self.action_space)
        if isinstance(env.unwrapped, GymnasiumVecEnv):
            for layer in modes.layers(env.unwrapped.vector_env):
                if hasattr(layer, "action_masks"):  # a vector env may answer for all its envs
                    return lambda: layout.allowed(list(layer.action_masks()))
        if not is_masking_supported(env):
            raise ValueError(
                "Environment does not support action masking. Give each env an action_masks() "
                "method, as sb3-contrib's ActionMasker does, or pass use_masking=False"
            )
        return lambda: layout.allowed(env.env_method("action_masks"))


class MaskablePPO(_MaskMixin, DirectMixin, sb3_contrib.MaskablePPO):
    """sb3-contrib's `MaskablePPO`, which also takes Gymnasium vector envs, and has `last_chunk`.

    It calls each env's `action_masks()` before every step. A vector env may instead have one such
    method for all its envs. The chunk holds the masks as the extra `action_mask`. A mask that
    allows no action allows them all.

    It takes all the arguments of sb3-contrib's, and this keyword.

    Keyword Args:
        direct (bool): False always acts and trains through SB3's own code. See `update_path`.
    """

    _stands_in_for = sb3_contrib.MaskablePPO


class MaskableRecurrentPPO(_MaskMixin, RecurrentPPO):
    """`RecurrentPPO` that takes only the actions which the env allows.

    It has the arguments of `RecurrentPPO`, and gets masks as `MaskablePPO` does, from each env's
    `action_masks()` method. With every action allowed, it learns what `RecurrentPPO` learns.
    Its policies are in `envtools.sb3.policies`, so a saved model needs envtools to load.

    Examples:
        >>> from sb3_contrib.common.envs import InvalidActionEnvDiscrete
        >>> env = InvalidActionEnvDiscrete(dim=4, n_invalid_actions=2)
        >>> model = MaskableRecurrentPPO("MlpLstmPolicy", env, n_steps=8, n_epochs=1).learn(8)
        >>> obs, _ = env.reset()
        >>> action, state = model.predict(obs, action_masks=[False, False, True, False])
        >>> int(action)
        2

    Besides the usual arguments, it takes this keyword.

    Keyword Args:
        direct (bool): It has no effect, since this algorithm has no direct path.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpLstmPolicy": MaskableLstmPolicy,
        "CnnLstmPolicy": MaskableCnnLstmPolicy,
        "MultiInputLstmPolicy": MaskableMultiInputLstmPolicy,
    }
    policy: MaskableLstmPolicy
    _plain_policy = MaskableLstmPolicy
    # For a loop that passes `predict` no state: its array of episode starts, and its state.
    _evaluation: tuple[object, State | None] = (None, None)

    def _setup_model(self) -> None:
        MaskLayout(self.action_space)  # refuses a space that has no masks
        if not issubclass(self.policy_class, MaskableLstmPolicy):
            raise ValueError(
                f"policy must be one of {list(self.policy_aliases)}, or a subclass of one in "
                f"MaskableRecurrentPPO.policy_aliases, got {self.policy_class.__name__}"
            )
        super()._setup_model()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_evaluation"]

    def learn(
        self: Model,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "MaskableRecurrentPPO",
        *args: Any,
        **kwargs: Any,
    ) -> Model:
        """Train, with the arguments of `MaskablePPO.learn`, which include `use_masking`."""
        learn: Any = sb3_contrib.MaskablePPO.learn
        return learn(self, total_timesteps, callback, log_interval, tb_log_name, *args, **kwargs)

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
        known_starts, carried = self._evaluation
        is_array = isinstance(episode_start, np.ndarray)
        carries = state is None and action_masks is not None and is_array
        if carries and episode_start is known_starts:
            state = carried
        elif carries:
            carries = bool(np.all(episode_start))
        result: tuple[np.ndarray, Any] = self.policy.predict(
            observation, state, episode_start, deterministic, action_masks=action_masks
        )
        if carries:
            self._evaluation = (episode_start, result[1])
        return result
