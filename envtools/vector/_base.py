"""What the vector envs share: the arguments of `reset`, and the merging of infos."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from envtools._data import checks
from envtools._data.closing import Closing
from envtools._envs.dialect import GymnasiumDialect, TrustedDialect
from envtools._envs.info import add_info

MAX_ENVS = 100_000  # more would take minutes to make, and is surely a mistake

Seeds = int | np.integer | Sequence[int | None] | np.ndarray | None  # one for all envs, or one each
Final = tuple[int, Any, dict[str, Any]]  # a lane that was reset, its final observation and info


class BaseVectorEnv(VectorEnv, Closing):
    """A `VectorEnv` with a metadata dict of its own, which therefore tells the truth."""

    _step_dialect: type[GymnasiumDialect] = TrustedDialect  # how recorders read its steps

    def __init__(
        self,
        num_envs: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        metadata: dict[str, Any],
        autoreset_mode: AutoresetMode,
    ) -> None:
        self.num_envs = num_envs
        self.autoreset_mode = autoreset_mode
        self.metadata = {**metadata, "autoreset_mode": autoreset_mode}
        self.single_observation_space = observation_space
        self.single_action_space = action_space
        self.observation_space = batch_space(observation_space, num_envs)
        self.action_space = batch_space(action_space, num_envs)
        self._ready = False  # every lane has been reset, and no call has failed since

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError(f"{self} is closed")

    def _check_ready(self) -> None:
        self._check_open()
        if not self._ready:
            raise ResetNeeded("call reset() on all envs first, and again after a call that raised")

    def _reset_arguments(
        self, seed: Any, options: dict[str, Any] | None
    ) -> tuple[dict[int, int | None], dict[str, Any] | None]:
        """Return the lanes to reset with their seeds, and the options without the mask.

        The caller's dict keeps its mask, so that it can be used again and wrappers still see it.
        """
        self._check_open()
        seeds: list[int | None] = [None] * self.num_envs
        if isinstance(seed, (list, tuple)) or np.ndim(seed):
            wanted = f"one integer, or one for each of {self.num_envs} envs"
            checks.holds("seed", seed, len(seed) == self.num_envs, wanted)
            seeds = [checks.seed(item) for item in seed]
        elif (first := checks.seed(seed)) is not None:
            seeds = list(range(first, first + self.num_envs))
        lanes = list(range(self.num_envs))
        if options is not None and "reset_mask" in options:
            mask = checks.flags("reset_mask", options["reset_mask"], (self.num_envs,))
            if not mask.all():
                self._check_ready()
            lanes = mask.nonzero()[0].tolist()
            options = {key: value for key, value in options.items() if key != "reset_mask"}
        return {lane: seeds[lane] for lane in lanes}, options

    def _one_each(self, values: object) -> Sequence[object]:
        """Return the argument of `set_attr` as one value for each env."""
        if not isinstance(values, (list, tuple)):
            values = [values] * self.num_envs
        wanted = f"one value, or a list of {self.num_envs}"
        checks.holds("values", values, len(values) == self.num_envs, wanted)
        return values

    def _merged(self, lane_infos: list[tuple[int, dict[str, Any]]]) -> dict[str, Any]:
        """Merge infos. Gymnasium's `_add_info` would round a value to the first lane's type."""
        infos: dict[str, Any] = {}
        for lane, info in lane_infos:
            add_info(infos, info, lane, self.num_envs)
        return infos

    def _add_finals(self, infos: dict[str, Any], finals: list[Final]) -> None:
        """Add the four keys that same-step mode has on a step that ends an episode."""
        final_obs = np.empty(self.num_envs, object)
        ended = np.zeros(self.num_envs, bool)
        final_info: dict[str, Any] = {}
        for lane, obs, info in finals:
            final_obs[lane] = obs
            ended[lane] = True
            if info:
                add_info(final_info, info, lane, self.num_envs)
        infos["final_obs"] = final_obs
        infos["_final_obs"] = ended
        infos["final_info"] = final_info
        infos["_final_info"] = ended.copy()
