"""Reaching single envs inside a Gymnasium vector env.

What runs in a worker is a lambda or an inner function. Those are pickled by value, so the worker
need not import this package, and torch with it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from envtools._recording import modes
from envtools._recording.info import split_infos
from envtools.vector._block import LaneOptions
from envtools.vector._env import BlockVectorEnv

Env = gymnasium.Env[Any, Any]
Result = TypeVar("Result")


def can_apply(base: VectorEnv) -> bool:
    """Tell whether a function can be run on single envs of `base`."""
    return isinstance(base, (SyncVectorEnv, BlockVectorEnv))


def apply(base: Any, lanes: list[int], function: Callable[[Env], Result]) -> list[Result]:
    """Run `function` on the envs in `lanes`, wherever they live."""
    if isinstance(base, SyncVectorEnv):
        return [function(base.envs[lane]) for lane in lanes]
    return base._call_some(lanes, function, (), {})


def call(base: Any, lanes: list[int], name: str, /, *args: object, **kwargs: object) -> list[Any]:
    """Call a method of the envs in `lanes`, and of no others."""
    if can_apply(base):
        return apply(base, lanes, lambda env: env.get_wrapper_attr(name)(*args, **kwargs))
    if not hasattr(base, "call"):
        raise AttributeError(f"{base} has no separate envs on which to call {name!r}")
    if sorted(lanes) != list(range(base.num_envs)):
        raise NotImplementedError(
            f"{base} can call {name!r} only on all of its envs, not on {lanes}; use make_vec"
        )
    results = base.call(name, *args, **kwargs)
    return [results[lane] for lane in lanes]


def get_attr(base: VectorEnv, lanes: list[int], name: str) -> list[Any]:
    """Read an attribute of the envs in `lanes`. A method stays bound to the live env."""

    def read(env: Env) -> list[object]:
        value = env.get_wrapper_attr(name)
        if inspect.ismethod(value) and isinstance(value.__self__, gymnasium.Env):
            return []  # pickling it would ship a copy of the whole env
        return [value]

    def method_of(lane: int, /, *args: object, **kwargs: object) -> object:
        return call(base, [lane], name, *args, **kwargs)[0]

    pairs = zip(lanes, apply(base, lanes, read), strict=True)
    return [found[0] if found else functools.partial(method_of, lane) for lane, found in pairs]


def is_wrapped(base: VectorEnv, lanes: list[int], wrapper_class: type) -> list[bool]:
    """Tell which of the envs in `lanes` have a wrapper of this class, or of a subclass."""
    # The class goes by name, as a script's class would be defined anew in the worker.
    wanted = (wrapper_class.__module__, wrapper_class.__name__)

    def has_wrapper(env: Env) -> bool:
        while isinstance(env, gymnasium.Wrapper):
            if any((kind.__module__, kind.__name__) == wanted for kind in type(env).__mro__):
                return True
            env = env.env
        return False

    return apply(base, lanes, has_wrapper)


def reset_each(
    envs: VectorEnv, seed: int | None, options: Sequence[dict[str, Any]]
) -> tuple[object, object]:
    """Reset every env once, each with options of its own."""
    base = modes.layers(envs)[-1]
    each: Any = LaneOptions(enumerate(options))
    if isinstance(base, BlockVectorEnv):
        return envs.reset(seed=seed, options=each)
    if isinstance(base, SyncVectorEnv):
        singles = base.envs
        base.envs = [_WithOptions(env, each[lane]) for lane, env in enumerate(singles)]
        try:
            return envs.reset(seed=seed)
        finally:
            base.envs = singles
    if all(data_equivalence(other, options[0], exact=True) for other in options):
        return envs.reset(seed=seed, options=options[0])
    # Without shared memory, it has no observations to return for envs that were never reset.
    if isinstance(base, AsyncVectorEnv) and base.shared_memory:
        infos = []
        for lane, mask in enumerate(np.eye(envs.num_envs, dtype=bool)):
            obs, info = envs.reset(seed=seed, options={**options[lane], "reset_mask": mask})
            infos.append(split_infos(info, envs.num_envs)[lane])
        return obs, infos
    raise ValueError(
        f"{base} takes one options dict for all envs, got {options}; use envtools.make_vec"
    )


class _WithOptions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Resets its env with these options, whatever it is given."""

    def __init__(self, env: Env, options: dict[str, Any]) -> None:
        super().__init__(env)
        self._options = options or None

    def reset(self, *, seed: int | None = None, options: object = None) -> Any:
        return self.env.reset(seed=seed, options=self._options)
