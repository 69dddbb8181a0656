"""SB3's off-policy classes, with the constructors that type checkers should see on ours.

Those also take a Gymnasium vector env, and a type cannot say "the parent's parameters, but for
one". So the names are listed here, and a test holds them against the installed SB3. When a program
runs, these are SB3's classes themselves, with SB3's parameters and defaults.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import gymnasium
import stable_baselines3 as sb3
from stable_baselines3.common.vec_env import VecEnv

Env: TypeAlias = gymnasium.Env | gymnasium.vector.VectorEnv | VecEnv

if not TYPE_CHECKING:
    StockDQN = sb3.DQN
    StockSAC = sb3.SAC
    StockTD3 = sb3.TD3
else:
    import torch
    from stable_baselines3.common.buffers import BaseBuffer
    from stable_baselines3.common.noise import ActionNoise
    from stable_baselines3.common.policies import BasePolicy
    from stable_baselines3.common.type_aliases import Schedule

    class StockDQN(sb3.DQN):
        def __init__(
            self, policy: str | type[BasePolicy], env: Env | str,
            learning_rate: float | Schedule = ..., buffer_size: int = ...,
            learning_starts: int = ..., batch_size: int = ..., tau: float = ..., gamma: float = ...,
            train_freq: int | tuple[int, str] = ..., gradient_steps: int = ...,
            replay_buffer_class: type[BaseBuffer] | None = ...,
            replay_buffer_kwargs: dict[str, Any] | None = ..., optimize_memory_usage: bool = ...,
            n_steps: int = ..., target_update_interval: int = ...,
            exploration_fraction: float = ..., exploration_initial_eps: float = ...,
            exploration_final_eps: float = ..., max_grad_norm: float = ...,
            stats_window_size: int = ..., tensorboard_log: str | None = ...,
            policy_kwargs: dict[str, Any] | None = ..., verbose: int = ..., seed: int | None = ...,
            device: torch.device | str = ..., *, prioritized: bool = ...,
            priority_alpha: float = ..., priority_beta: float = ...,
        ) -> None: ...  # fmt: skip

    class StockSAC(sb3.SAC):
        def __init__(
            self, policy: str | type[BasePolicy], env: Env | str,
            learning_rate: float | Schedule = ..., buffer_size: int = ...,
            learning_starts: int = ..., batch_size: int = ..., tau: float = ..., gamma: float = ...,
            train_freq: int | tuple[int, str] = ..., gradient_steps: int = ...,
            action_noise: ActionNoise | None = ...,
            replay_buffer_class: type[BaseBuffer] | None = ...,
            replay_buffer_kwargs: dict[str, Any] | None = ..., optimize_memory_usage: bool = ...,
            n_steps: int = ..., ent_coef: str | float = ..., target_update_interval: int = ...,
            target_entropy: str | float = ..., use_sde: bool = ..., sde_sample_freq: int = ...,
            use_sde_at_warmup: bool = ..., stats_window_size: int = ...,
            tensorboard_log: str | None = ..., policy_kwargs: dict[str, Any] | None = ...,
            verbose: int = ..., seed: int | None = ..., device: torch.device | str = ...,
        ) -> None: ...  # fmt: skip

    class StockTD3(sb3.TD3):
        def __init__(
            self, policy: str | type[BasePolicy], env: Env | str,
            learning_rate: float | Schedule = ..., buffer_size: int = ...,
            learning_starts: int = ..., batch_size: int = ..., tau: float = ..., gamma: float = ...,
            train_freq: int | tuple[int, str] = ..., gradient_steps: int = ...,
            action_noise: ActionNoise | None = ...,
            replay_buffer_class: type[BaseBuffer] | None = ...,
            replay_buffer_kwargs: dict[str, Any] | None = ..., optimize_memory_usage: bool = ...,
            n_steps: int = ..., policy_delay: int = ..., target_policy_noise: float = ...,
            target_noise_clip: float = ..., stats_window_size: int = ...,
            tensorboard_log: str | None = ..., policy_kwargs: dict[str, Any] | None = ...,
            verbose: int = ..., seed: int | None = ..., device: torch.device | str = ...,
        ) -> None: ...  # fmt: skip
