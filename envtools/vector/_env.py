"""`make_vec`, and the vector env that it returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from envtools._data import arrays, checks, nest
from envtools._data.spec import ARRAY_SPACES
from envtools._envs.modes import parse_mode, reset_needed
from envtools._envs.spaces import widened
from envtools._system import MAX_CHILDREN
from envtools.vector._base import MAX_ENVS, BaseVectorEnv, Seeds
from envtools.vector._block import Actions, Block
from envtools.vector._worker_group import WorkerGroup

Factory = Callable[..., gymnasium.Env[Any, Any]]


class BlockVectorEnv(BaseVectorEnv):
    """Envs stepped in blocks, here or in worker processes. It is also a context manager."""

    def __init__(self, envs: Block | WorkerGroup, mode: AutoresetMode) -> None:
        self._envs = envs
        try:
            first = envs.descriptions[0]
            space = first.observation_space
            for lane, other in enumerate(envs.descriptions[1:], 1):
                space = widened(space, other.observation_space)
                fits = widened(other.observation_space, space) == space
                if not fits or other.action_space != first.action_space:
                    raise ValueError(
                        "all envs must have one observation_space, up to its bounds, and one "
                        f"action_space, but env 0 has {first.observation_space} and "
                        f"{first.action_space}, and env {lane} has {other.observation_space} and "
                        f"{other.action_space}"
                    )
            count = len(envs.descriptions)
            super().__init__(count, space, first.action_space, first.metadata, mode)
        except BaseException:
            envs.close()
            raise
        self.render_mode = first.render_mode
        self._array_actions = isinstance(first.action_space, ARRAY_SPACES)
        self._manual = mode is AutoresetMode.DISABLED
        self._ended = np.zeros(self.num_envs, bool)  # kept only if autoreset is disabled

    def reset(
        self, *, seed: Seeds = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or some of them.

        Args:
            seed: One integer, of which env `i` gets `seed + i`, or one for each env.
            options: Passed to each env, except for `"reset_mask"`: `[N]` flags of those to reset.

        Returns:
            The `[N, ...]` observations of all envs, and the merged infos of those that were reset.
        """
        seeds, options = self._reset_arguments(seed, options)
        self._ready = False
        obs, infos = self._envs.reset(seeds, options)
        self._ended[list(seeds)] = False
        self._ready = True
        return obs, self._merged(infos)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Step every env.

        Args:
            actions: `[N, ...]`, a batch from the action space. Lists and tensors work too.

        Returns:
            The `[N, ...]` observations, the `[N]` rewards, terminations and truncations, and the
            merged infos. All of it is the caller's to keep.
        """
        if not self._ready:
            if isinstance(self._envs, WorkerGroup) and not self.closed:
                self._envs.check_usable()  # if the workers have stopped, a reset would not help
            self._check_ready()
        if self._manual and self._ended.any():
            raise reset_needed(self._ended)
        actions = self._split_actions(actions)

        self._ready = False
        obs, reward, terminated, truncated, lane_infos, finals = self._envs.step(actions)
        infos = self._merged(lane_infos)
        if finals:
            self._add_finals(infos, finals)
        if self._manual:
            self._ended = terminated | truncated
        self._ready = True
        return obs, reward, terminated, truncated, infos

    def call(self, name: str, /, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute that is not one.

        Args:
            name: The method, on the env or any of its wrappers.
            *args: Passed to the method.
            **kwargs: Passed to the method.

        Returns:
            One result for each env.
        """
        call = functools.partial(_call, name, args, kwargs)
        return tuple(self._apply(range(self.num_envs), call))

    def _apply(self, lanes: Sequence[int], function: Callable[[Any], object]) -> list[Any]:
        """Call a function with each of some envs, wherever they live."""
        self._check_open()
        results = self._envs.apply(dict.fromkeys(lanes, function))
        return [results[lane] for lane in lanes]

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Read an attribute of every env.

        Args:
            name: The attribute, on the env or any of its wrappers.

        Returns:
            One value for each env.
        """
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute of every env.

        Args:
            name: The attribute, on the env or any of its wrappers.
            values: One value for all, or a list or tuple of one for each env.
        """
        self._check_open()
        setters = [methodcaller("set_wrapper_attr", name, v) for v in self._one_each(values)]
        self._envs.apply(dict(enumerate(setters)))

    def render(self) -> tuple[Any, ...]:
        """Render every env.

        Returns:
            One frame for each env.
        """
        return self.call("render")

    @property
    def np_random_seed(self) -> Any:
        """Every env's seed."""
        return self.call("np_random_seed")

    @property
    def np_random(self) -> Any:
        """Every env's random generator; a copy of it, if the env is in a worker."""
        return self.call("np_random")

    @np_random.setter
    def np_random(self, value: object) -> None:
        self.set_attr("np_random", value)

    def close_extras(self, **kwargs: object) -> None:
        """Close the envs, and end any workers."""
        self._ready = False
        self.closed = True
        self._envs.close()

    def _split_actions(self, actions: Any) -> Actions:
        """Return a batch of actions as something that gives env `i` its action at index `i`."""
        if not (self._array_actions and type(actions) is np.ndarray and actions.ndim):
            # NumPy, torch and JAX arrays all have `__dlpack__`. Lists and text stay as they are.
            actions = nest.apply(
                lambda leaf: arrays.as_numpy(leaf) if hasattr(leaf, "__dlpack__") else leaf, actions
            )
            try:
                actions = list(iterate(self.action_space, actions))
            except (TypeError, KeyError, ValueError) as error:
                raise self._wrong_actions(actions) from error
        if len(actions) != self.num_envs:
            raise self._wrong_actions(actions)
        return actions

    def _wrong_actions(self, actions: object) -> ValueError:
        return ValueError(
            f"actions must be a batch from {self.action_space}, with one action for each of "
            f"{self.num_envs} envs, got {checks.brief(actions)}"
        )


def _call(name: str, args: tuple[object, ...], kwargs: dict[str, object], env: Any) -> object:
    """Call a method of an env, or read an attribute that is not one."""
    found = env.get_wrapper_attr(name)
    return found(*args, **kwargs) if callable(found) else found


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

    It also has that class's `reset_mask`, `call`, `get_attr`, `set_attr` and `render`. It differs
    in these ways:

    - A final observation and its info are copied before the reset, so an env may reuse its arrays.
    - An info value that is `0` in one env and `0.7` in another is not rounded.
    - The envs' observation Boxes may differ in their bounds. The vector env's space holds them all.
    - Each env gets a shallow copy of a reset's `options`, so it may pop what it reads.
    - `reset_mask` stays in your options, and may be a list or all False.
    - After an env raises in `step` or `reset`, reset all envs. With workers, make a new vector env.

    A worker is a new interpreter. It gets your functions by cloudpickle, together with Gymnasium's
    registry and `sys.path`. Arrays come back through shared memory. Infos are pickled, as are
    observations that are not all arrays. If an info value cannot be pickled, a short string takes
    its place, with a warning.

    A seeded `reset` also seeds a worker's global generators: Python's, NumPy's, and torch's if it
    is loaded. Those of your own process are never touched.

    If an env raises in `call`, `get_attr` or `set_attr`, you get its own error and the workers live
    on. `close` kills a stuck worker after 10 s. If your process dies, its workers end at once on
    Windows, and elsewhere get 2 s to close their envs.

    Args:
        env: An env id, a function that returns a new env, or a list of one function for each env.
        num_envs: How many envs to make, up to 100,000.
        workers: 0 steps the envs in this process. Otherwise they are shared out over this many
            processes, up to 4,096, or 512 on Windows. A failure there ends them all, and raises
            `envtools.parallel.WorkerError`.
        autoreset_mode: Same-step by default, so that every step is a real one. Gymnasium's vector
            `NormalizeObservation` refuses that mode; `envtools.Normalizer` takes any.
        step_timeout: The seconds that a `step` or `reset` may take, messages included. It needs
            `workers`. Time in which your own process is suspended hardly counts.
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
    wanted = "None with workers=0, as an env in this process cannot be stopped"
    checks.holds("step_timeout", step_timeout, workers or step_timeout is None, wanted)
    if isinstance(env, str):
        if env.startswith("ALE/"):
            checks.require("ale_py", "atari")  # which registers the ids, for the workers too
        env = functools.partial(gymnasium.make, env)
    if callable(env):
        env = [env] * num_envs
    if not (isinstance(env, list | tuple) and len(env) == num_envs and all(map(callable, env))):
        raise TypeError(
            f"env must be an env id, a function that returns a new env, or a list of {num_envs} "
            f"such functions, got {checks.brief(env)}"
        )
    factories = [functools.partial(make, **env_kwargs) for make in env]
    if workers:
        return BlockVectorEnv(WorkerGroup(factories, mode, workers, step_timeout), mode)
    return BlockVectorEnv(Block(factories, mode), mode)
