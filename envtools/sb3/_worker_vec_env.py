"""`WorkerVecEnv`: the workers of `make_vec` behind the interface of `SubprocVecEnv`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from envtools._data import checks
from envtools._envs.decoder import Decoder
from envtools._envs.dialect import TrustedDialect
from envtools._system import usable_cores
from envtools.sb3._to_vec_env import GymnasiumVecEnv
from envtools.vector._base import Final
from envtools.vector._block import Actions, Infos
from envtools.vector._env import BlockVectorEnv
from envtools.vector._worker_group import WorkerGroup

# The info keys for the end of an episode. An env's own info may well have Gymnasium's.
_FINAL_OBS = "envtools.final_obs"
_FINAL_INFO = "envtools.final_info"


class WorkerVecEnv(GymnasiumVecEnv):
    """A `VecEnv` that gives what `DummyVecEnv` gives, with its envs in worker processes.

    It takes the place of `SubprocVecEnv`. A worker may hold several envs, observations come through
    shared memory, and an env that fails raises `envtools.parallel.WorkerError`. Envs with unequal
    spaces are refused. A worker's envs share the global generators of `random`, NumPy and torch,
    which a reset with a seed also seeds.

    `set_attr` reaches the attribute that `get_attr` reads, under any wrapper. `has_attr` pickles
    nothing, and `get_attr` of a method returns a function that calls the live env.

    Args:
        env_fns: A function that makes each env.
        workers: How many processes share the envs, with at most one for each env. By default, one
            for each core that this process may use. Give each env its own if they mostly wait, or
            cannot share a process.
        start_method: Accepted as `SubprocVecEnv` accepts it, with no effect. A worker is always a
            new interpreter, which gets the functions by pickle and does not run the script again.

    Examples:
        >>> from stable_baselines3.common.env_util import make_vec_env
        >>> venv = make_vec_env(
        ...     "CartPole-v1", 4, vec_env_cls=WorkerVecEnv, vec_env_kwargs={"workers": 1}
        ... )
        >>> venv.reset().shape
        (4, 4)
        >>> venv.close()
    """

    _acts_as_dummy = True

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env[Any, Any]]],
        workers: int | None = None,
        *,
        start_method: str | None = None,
    ) -> None:
        is_valid = isinstance(env_fns, Sequence) and env_fns and all(map(callable, env_fns))
        checks.holds("env_fns", env_fns, is_valid, "a list of functions that each return a new env")
        if start_method not in (None, "fork", "forkserver", "spawn"):
            raise ValueError(
                f"cannot find context for {start_method!r}: "  # SubprocVecEnv's words
                "start_method must be 'fork', 'forkserver', 'spawn' or None"
            )
        if workers is None:
            workers = usable_cores()
        workers = min(checks.integer("workers", workers), len(env_fns))
        mode = AutoresetMode.SAME_STEP
        group = WorkerGroup(list(env_fns), mode, workers, timeout=None)
        envs = _UnmergedEnv(group, mode)
        try:
            super().__init__(envs, Decoder.for_env(envs), keeps_filler=False)
        except BaseException:
            envs.close()
            raise

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self.vector_env.closed

    def step_async(self, actions: np.ndarray) -> None:
        """Keep the actions for `step_wait`. Env `i` gets `actions[i]`, just as it is."""
        self._actions = actions


class _UnmergedDialect(TrustedDialect):
    boundary_keys = (_FINAL_OBS, _FINAL_INFO)

    def final_obs(self, obs: object, info: Any, lanes: np.ndarray) -> object:
        return [item.get(_FINAL_OBS) for item in info]

    def final_info(self, info: Any) -> list[dict[str, Any]]:
        return [item.get(_FINAL_INFO, item) for item in info]


class _UnmergedEnv(BlockVectorEnv):
    """Takes an action and gives an info for each env. Batching would change their types."""

    _step_dialect = _UnmergedDialect

    def _split_actions(self, actions: Actions) -> Actions:
        if len(actions) != self.num_envs:
            raise self._wrong_actions(actions)
        return actions

    def _merged(self, lane_infos: Infos) -> Any:
        given = dict(lane_infos)
        return [given.get(lane, {}) for lane in range(self.num_envs)]

    def _add_finals(self, infos: Any, finals: list[Final]) -> None:
        for lane, obs, info in finals:
            infos[lane][_FINAL_OBS] = obs
            infos[lane][_FINAL_INFO] = info
