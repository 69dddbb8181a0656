"""SB3's classes, with the constructors that type checkers should see on ours.

Those also take a Gymnasium vector env, and a type cannot say "the parent's parameters, but for
one". So the names are listed here, and a test holds them against the installed SB3. When a program
runs, these are SB3's classes themselves, with SB3's parameters and defaults.
"""

from __future__ import annotations

import inspect
import io
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import gymnasium
import sb3_contrib
import stable_baselines3 as sb3
from stable_baselines3.common.vec_env import VecEnv

Env: TypeAlias = gymnasium.Env | gymnasium.vector.VectorEnv | VecEnv
File: TypeAlias = str | Path | io.BufferedIOBase


def constructor(stock: type, *mixins: type) -> Callable[..., None]:
    """Return the `__init__` of a class whose first bases are `mixins`, which add keywords.

    Its signature is that of `stock`, followed by the keywords of the mixins, the last one's first.
    """
    first = vars(mixins[0])["__init__"]

    def __init__(self: object, *args: object, **kwargs: object) -> None:
        first(self, *args, **kwargs)

    signature = inspect.signature(stock.__init__)  # type: ignore[misc]
    parameters = list(signature.parameters.values())
    for mixin in reversed(mixins):
        own = inspect.signature(vars(mixin)["__init__"]).parameters.values()
        parameters += [parameter for parameter in own if parameter.kind is parameter.KEYWORD_ONLY]
    vars(__init__)["__signature__"] = signature.replace(parameters=parameters)
    return __init__


if not TYPE_CHECKING:
    StockA2C = sb3.A2C
    StockPPO = sb3.PPO
    StockRecurrentPPO = sb3_contrib.RecurrentPPO
    StockTRPO = sb3_contrib.TRPO
    StockMaskablePPO = sb3_contrib.MaskablePPO
    StockDQN = sb3.DQN
    StockSAC = sb3.SAC
    StockTD3 = sb3.TD3
    StockDDPG = sb3.DDPG
    StockTQC = sb3_contrib.TQC
    StockQRDQN = sb3_contrib.QRDQN
    StockCrossQ = sb3_contrib.CrossQ
else:
    import torch
    from stable_baselines3.common.buffers import BaseBuffer, RolloutBuffer
    from stable_baselines3.common.noise import ActionNoise
    from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
    from stable_baselines3.common.type_aliases import Schedule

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
            device: torch.device | str = ..., *, direct: bool = ...,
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
            device: torch.device | str = ..., *, direct: bool = ...,
        ) -> None: ...  # fmt: skip

    class StockTRPO(sb3_contrib.TRPO):
        def __init__(
            self, policy: str | type[ActorCriticPolicy], env: Env | str,
            learning_rate: float | Schedule = ..., n_steps: int = ..., batch_size: int = ...,
            gamma: float = ..., cg_max_steps: int = ..., cg_damping: float = ...,
            line_search_shrinking_factor: float = ..., line_search_max_iter: int = ...,
            n_critic_updates: int = ..., gae_lambda: float = ..., use_sde: bool = ...,
            sde_sample_freq: int = ..., rollout_buffer_class: type[RolloutBuffer] | None = ...,
            rollout_buffer_kwargs: dict[str, Any] | None = ..., normalize_advantage: bool = ...,
            target_kl: float = ..., sub_sampling_factor: int = ..., stats_window_size: int = ...,
            tensorboard_log: str | None = ..., policy_kwargs: dict[str, Any] | None = ...,
            verbose: int = ..., seed: int | None = ..., device: torch.device | str = ...,
        ) -> None: ...  # fmt: skip

    class StockMaskablePPO(sb3_contrib.MaskablePPO):
        def __init__(
            self, policy: str | type[BasePolicy], env: Env | str,
            learning_rate: float | Schedule = ..., n_steps: int = ..., batch_size: int | None = ...,
            n_epochs: int = ..., gamma: float = ..., gae_lambda: float = ...,
            clip_range: float | Schedule = ..., clip_range_vf: float | Schedule | None = ...,
            normalize_advantage: bool = ..., ent_coef: float = ..., vf_coef: float = ...,
            max_grad_norm: float = ..., rollout_buffer_class: type[RolloutBuffer] | None = ...,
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
            priority_alpha: float = ..., priority_beta: float = ..., direct: bool = ...,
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

    class StockDDPG(sb3.DDPG):
        def __init__(
            self, policy: str | type[BasePolicy], env: Env | str,
            learning_rate: float | Schedule = ..., buffer_size: int = ...,
            learning_starts: int = ..., batch_size: int = ..., tau: float = ..., gamma: float = ...,
            train_freq: int | tuple[int, str] = ..., gradient_steps: int = ...,
            action_noise: ActionNoise | None = ...,
            replay_buffer_class: type[BaseBuffer] | None = ...,
            replay_buffer_kwargs: dict[str, Any] | None = ..., optimize_memory_usage: bool = ...,
            n_steps: int = ..., tensorboard_log: str | None = ...,
            policy_kwargs: dict[str, Any] | None = ..., verbose: int = ..., seed: int | None = ...,
            device: torch.device | str = ...,
        ) -> None: ...  # fmt: skip

    class StockTQC(sb3_contrib.TQC):
        def __init__(
            self, policy: str | type[BasePolicy], env: Env | str,
            learning_rate: float | Schedule = ..., buffer_size: int = ...,
            learning_starts: int = ..., batch_size: int = ..., tau: float = ..., gamma: float = ...,
            train_freq: int | tuple[int, str] = ..., gradient_steps: int = ...,
            action_noise: ActionNoise | None = ...,
            replay_buffer_class: type[BaseBuffer] | None = ...,
            replay_buffer_kwargs: dict[str, Any] | None = ..., optimize_memory_usage: bool = ...,
            n_steps: int = ..., ent_coef: str | float = ..., target_update_interval: int = ...,
            target_entropy: str | float = ..., top_quantiles_to_drop_per_net: int = ...,
            use_sde: bool = ..., sde_sample_freq: int = ..., use_sde_at_warmup: bool = ...,
            stats_window_size: int = ..., tensorboard_log: str | None = ...,
            policy_kwargs: dict[str, Any] | None = ..., verbose: int = ..., seed: int | None = ...,
            device: torch.device | str = ...,
        ) -> None: ...  # fmt: skip

    class StockQRDQN(sb3_contrib.QRDQN):
        def __init__(
            self, policy: str | type[BasePolicy], env: Env | str,
            learning_rate: float | Schedule = ..., buffer_size: int = ...,
            learning_starts: int = ..., batch_size: int = ..., tau: float = ..., gamma: float = ...,
            train_freq: int | tuple[int, str] = ..., gradient_steps: int = ...,
            replay_buffer_class: type[BaseBuffer] | None = ...,
            replay_buffer_kwargs: dict[str, Any] | None = ..., optimize_memory_usage: bool = ...,
            n_steps: int = ..., target_update_interval: int = ...,
            exploration_fraction: float = ..., exploration_initial_eps: float = ...,
            exploration_final_eps: float = ..., max_grad_norm: float | None = ...,
            stats_window_size: int = ..., tensorboard_log: str | None = ...,
            policy_kwargs: dict[str, Any] | None = ..., verbose: int = ..., seed: int | None = ...,
            device: torch.device | str = ..., *, prioritized: bool = ...,
            priority_alpha: float = ..., priority_beta: float = ...,
        ) -> None: ...  # fmt: skip

    class StockCrossQ(sb3_contrib.CrossQ):
        def __init__(
            self, policy: str | type[BasePolicy], env: Env | str,
            learning_rate: float | Schedule = ..., buffer_size: int = ...,
            learning_starts: int = ..., batch_size: int = ..., gamma: float = ...,
            train_freq: int | tuple[int, str] = ..., gradient_steps: int = ...,
            action_noise: ActionNoise | None = ...,
            replay_buffer_class: type[BaseBuffer] | None = ...,
            replay_buffer_kwargs: dict[str, Any] | None = ..., optimize_memory_usage: bool = ...,
            n_steps: int = ..., ent_coef: str | float = ..., target_entropy: str | float = ...,
            policy_delay: int = ..., use_sde: bool = ..., sde_sample_freq: int = ...,
            use_sde_at_warmup: bool = ..., stats_window_size: int = ...,
            tensorboard_log: str | None = ..., policy_kwargs: dict[str, Any] | None = ...,
            verbose: int = ..., seed: int | None = ..., device: torch.device | str = ...,
        ) -> None: ...  # fmt: skip
