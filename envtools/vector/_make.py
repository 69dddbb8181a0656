"""`make_vec`: from an env id or factories to a vector env."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from envtools._data import checks
from envtools._processes.child import MAX_CHILDREN
from envtools._recording.modes import parse_mode
from envtools.vector._base import MAX_ENVS
from envtools.vector._block import Block
from envtools.vector._env import BlockVectorEnv
from envtools.vector._worker_group import WorkerGroup

Factory = Callable[..., gymnasium.Env[Any, Any]]


def make_vec(
    env: str | Factory | Sequence[Factory],
    num_envs: int,
    *,
    workers: int = 0,
    autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
    step_timeout: float | None = None,
    **env_kwargs: object,
) -> BlockVectorEnv:
    """Make a `gymnasium.vector.VectorEnv` that gives the data and infos of `SyncVectorEnv`.

    Args:
        env: An env id, a function that returns a new env, or a list of one function for each env.
        num_envs: How many envs to make, up to 100,000.
        workers: 0 steps the envs in this process. Otherwise they are shared out over this many
            processes, up to 4,096, and a failure there raises `envtools.parallel.WorkerError`.
        autoreset_mode: Same-step by default, so that every step is a real one. Gymnasium's vector
            `NormalizeObservation` refuses that mode; `envtools.Normalizer` takes any.
        step_timeout: The seconds that a `step` or `reset` may take. It needs `workers`.
        **env_kwargs: Passed to `gymnasium.make`, or to the function.

    Returns:
        A vector env that is also a context manager.

    Examples:
        >>> with make_vec("CartPole-v1", 4) as envs:
        ...     envs.reset(seed=0)[0].shape
        (4, 4)
    """
    num_envs = checks.integer("num_envs", num_envs, 1, MAX_ENVS)
    workers = checks.integer("workers", workers, 0, min(num_envs, MAX_CHILDREN))
    mode = parse_mode(autoreset_mode)
    step_timeout = checks.seconds("step_timeout", step_timeout)
    if step_timeout is not None and not workers:
        raise ValueError(
            f"step_timeout={step_timeout} needs workers of 1 or more: an env in this process "
            "cannot be stopped"
        )
    factories = [functools.partial(make, **env_kwargs) for make in _factories(env, num_envs)]
    if workers:
        return BlockVectorEnv(WorkerGroup(factories, mode, workers, step_timeout), mode)
    return BlockVectorEnv(Block(factories, mode), mode)


def _factories(env: object, num_envs: int) -> Sequence[Factory]:
    if isinstance(env, str):
        return [functools.partial(make_env, env)] * num_envs
    if callable(env):
        return [env] * num_envs
    if isinstance(env, (list, tuple)) and len(env) == num_envs and all(map(callable, env)):
        return env
    raise TypeError(
        f"env must be an env id, a function that returns a new env, or a list of {num_envs} such "
        f"functions, got {checks.brief(env)}"
    )


def make_env(env_id: str, /, **kwargs: Any) -> gymnasium.Env[Any, Any]:
    """Do `gymnasium.make`, having registered the Atari ids if one of them is asked for."""
    if env_id.startswith("ALE/"):
        checks.require("ale_py", "atari")
    return gymnasium.make(env_id, **kwargs)
