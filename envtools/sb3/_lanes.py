"""Reaching single envs, and their infos, inside a Gymnasium vector env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv

from envtools.vector._env import BlockVectorEnv


def split_infos(infos: Any, num_envs: int) -> list[dict[str, Any]]:
    """Turn a vector env's info into one new dict for each env."""
    if isinstance(infos, list):
        return [dict(info) for info in infos]
    result: list[dict[str, Any]] = [{} for _ in range(num_envs)]
    for key, values in infos.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue
        if isinstance(values, Mapping):
            values = split_infos(values, num_envs)
        elif not (isinstance(values, (list, tuple)) or np.ndim(values)) or len(values) != num_envs:
            values = [values] * num_envs  # one value for the whole batch
        mask = infos.get(f"_{key}")
        for lane in range(num_envs) if mask is None else np.flatnonzero(mask).tolist():
            result[lane][key] = values[lane]
    return result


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
