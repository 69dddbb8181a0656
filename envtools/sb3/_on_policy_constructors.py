"""SB3's on-policy classes, with the constructors that type checkers should see on ours.

`_constructors` does the same for the off-policy ones, and says why.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import sb3_contrib
import stable_baselines3 as sb3

if not TYPE_CHECKING:
    StockA2C = sb3.A2C
    StockPPO = sb3.PPO
    StockRecurrentPPO = sb3_contrib.RecurrentPPO
else:
    import torch
    from stable_baselines3.common.buffers import RolloutBuffer
    from stable_baselines3.common.policies import ActorCriticPolicy
    from stable_baselines3.common.type_aliases import Schedule

    from envtools.sb3._constructors import Env

    class StockA2C(sb3.A2C):
        def __init__(
            self, policy: str | type[ActorCriticPolicy], env: Env | str,
            learning_rate: float | Schedule = ..., n_steps: int = ..., gamma: float = ...,
            gae_lambda: float = ..., ent_coef: float = ..., vf_coef: float = ...,
            max_grad_norm: float = ..., rms_prop_eps: float = ..., use_rms_prop: bool = ...,
            use_sde: bool = ..., sde_sample_freq: int = ...,
            rollout_buffer_class: type[RolloutBuffer] | None = ...,
            rollout_buffer_kwargs: dict[str, Any] | None = ..., normalize_advantage: bool = ...,
            stats_window_size: int = ..., tensorboard_log: str | None = ...,
            policy_kwargs: dict[str, Any] | None = ..., verbose: int = ..., seed: int | None = ...,
            device: torch.device | str = ...,
        ) -> None: ...  # fmt: skip

    class StockPPO(sb3.PPO):
        def __init__(
            self, policy: str | type[ActorCriticPolicy], env: Env | str,
            learning_rate: float | Schedule = ..., n_steps: int = ..., batch_size: int = ...,
            n_epochs: int = ..., gamma: float = ..., gae_lambda: float = ...,
            clip_range: float | Schedule = ..., clip_range_vf: float | Schedule | None = ...,
            normalize_advantage: bool = ..., ent_coef: float = ..., vf_coef: float = ...,
            max_grad_norm: float = ..., use_sde: bool = ..., sde_sample_freq: int = ...,
            rollout_buffer_class: type[RolloutBuffer] | None = ...,
            rollout_buffer_kwargs: dict[str, Any] | None = ..., target_kl: float | None = ...,
            stats_window_size: int = ..., tensorboard_log: str | None = ...,
            policy_kwargs: dict[str, Any] | None = ..., verbose: int = ..., seed: int | None = ...,
            device: torch.device | str = ...,
        ) -> None: ...  # fmt: skip

    class StockRecurrentPPO(sb3_contrib.RecurrentPPO):
        def __init__(
            self, policy: str | type[ActorCriticPolicy], env: Env | str,
            learning_rate: float | Schedule = ..., n_steps: int = ..., batch_size: int | None = ...,
            n_epochs: int = ..., gamma: float = ..., gae_lambda: float = ...,
            clip_range: float | Schedule = ..., clip_range_vf: float | Schedule | None = ...,
            normalize_advantage: bool = ..., ent_coef: float = ..., vf_coef: float = ...,
            max_grad_norm: float = ..., use_sde: bool = ..., sde_sample_freq: int = ...,
            target_kl: float | None = ..., stats_window_size: int = ...,
            tensorboard_log: str | None = ..., policy_kwargs: dict[str, Any] | None = ...,
            verbose: int = ..., seed: int | None = ..., device: torch.device | str = ...,
        ) -> None: ...  # fmt: skip
