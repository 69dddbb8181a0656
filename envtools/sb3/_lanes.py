"""Reaching single envs inside a Gymnasium vector env."""

from __future__ import annotations

from typing import Any

from gymnasium.vector import SyncVectorEnv

from envtools.vector._env import BlockVectorEnv


def call(base: Any, lanes: list[int], name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Call a method of the envs in `lanes`, and of no others."""
    if isinstance(base, SyncVectorEnv):
        return [base.envs[lane].get_wrapper_attr(name)(*args, **kwargs) for lane in lanes]
    if isinstance(base, BlockVectorEnv):
        return base._call_some(lanes, name, args, kwargs)
    if not hasattr(base, "call"):
        raise AttributeError(f"{base} has no separate envs on which to call {name!r}")
    if sorted(lanes) != list(range(base.num_envs)):
        raise NotImplementedError(
            f"{base} can call {name!r} only on all of its envs, not on {lanes}; use make_vec"
        )
    results = base.call(name, *args, **kwargs)
    return [results[lane] for lane in lanes]
