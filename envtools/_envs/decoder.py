"""The one decoder of vector steps, for every autoreset mode and dialect.

Where a lane's episode ends on step `t`:

    mode        obs returned by t    step t + 1
    same-step   the next episode's   a real step; the final observation was in t's info
    next-step   the final one        filler: its action is ignored, and it returns a first obs
    disabled    the final one        allowed only after a reset of that lane
"""

from __future__ import annotations

import contextlib
import copy
import operator
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from envtools._data import nest
from envtools._data.nest import Nest
from envtools._envs import ale, conversion, modes
from envtools._envs.dialect import (
    Dialect,
    GymnasiumDialect,
    StepResult,
    VectorStep,
    reports_final_obs,
)
from envtools._envs.info import Info, InfoSource, only, split_infos

_NO_LANES = np.arange(0)


def dialect_of(env: VectorEnv) -> GymnasiumDialect:
    """Return the dialect that a Gymnasium vector env speaks. Its class may name one."""
    base = modes.layers(env)[-1]
    ale_py = sys.modules.get("ale_py.vector_env")  # if it was never imported, this is no env of its
    if ale_py is not None and isinstance(base, ale_py.AtariVectorEnv):
        return ale.AleDialect(env)
    return getattr(type(base), "_step_dialect", GymnasiumDialect)(env)


class Decoder:
    """Follows an env through its resets and steps, and says what each step means.

    It does not drive the env. Tell it of every reset and every step, in order:

        obs, info = env.reset()
        decoder.after_reset(info)
        while True:
            decoder.before_step(actions)
            step = decoder.decode(env.step(actions))

    Attributes:
        waiting: A mask of the lanes that have ended and not yet been reset, or None.
        keeps_pending: A lane that has ended takes a step of filler even after a reset, as in a
            next-step `AsyncVectorEnv` without shared memory.
        stand_in: `[N, ...]` observations to take for final ones that the env omits, or None.
        previous: The last step's observations, while final ones are in doubt. Set it to a copy if
            the vector env may reuse its batch.
    """

    def __init__(
        self,
        dialect: Dialect,
        mode: AutoresetMode,
        observation_space: spaces.Space[Any],
        num_lanes: int,
    ) -> None:
        self.dialect = dialect
        self.mode = mode
        self.num_lanes = int(num_lanes)
        self.waiting: np.ndarray | None = None
        self.stand_in: Nest | None = None
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._doubts_mode = not self._same_step and not dialect.is_trusted
        self.keeps_pending = mode is AutoresetMode.NEXT_STEP and dialect.keeps_pending_autoreset()
        self._shape = (self.num_lanes,)
        self._no_flags = bytes(self.num_lanes)
        self.converter = conversion.Converter(observation_space)
        self._one_final = self.converter.spec(())
        self._all_finals = self.converter.spec(self._shape)
        leaves = nest.leaves(self._one_final.zeros(0))
        # The leaves that `_check_final_obs` still doubts. A scalar cannot be overwritten.
        self._suspects = {i for i, leaf in enumerate(leaves) if leaf.ndim > 1}
        self.previous: object = None

    @classmethod
    def for_env(cls, env: VectorEnv, autoreset_mode: AutoresetMode | str | None = None) -> Decoder:
        """Return the decoder of a Gymnasium vector env."""
        if not hasattr(env, "single_observation_space"):
            raise TypeError(
                f"{type(env).__name__} has no single_observation_space, so it does not keep "
                "Gymnasium's conventions; wrap it in envtools.as_vector_env"
            )
        dialect = dialect_of(env)
        mode = dialect.mode(autoreset_mode)
        return cls(dialect, mode, env.single_observation_space, env.num_envs)

    def find_pending_autoresets(self) -> None:
        """Call this before a full reset, if the env may have taken steps that were not decoded.

        An env that `keeps_pending` cannot be asked which lanes it will reset again. But one step
        uses up every pending reset, and its flags show the new ones. An env that has never
        been reset is left alone.
        """
        base = self.dialect.base
        if self.keeps_pending and modes.has_been_reset(base):
            actions = copy.deepcopy(base.action_space)
            actions.seed(0)
            base.reset()
            _, _, terminated, truncated, _ = base.step(actions.sample())
            ended = terminated | truncated
            self.waiting = ended if ended.any() else None

    def after_reset(self, info: Info, mask: np.ndarray | None = None) -> None:
        """Take note that the lanes of `mask`, or all lanes, have been reset."""
        self.dialect.check_info(info, None)
        if self.keeps_pending:
            return
        if self.waiting is None or mask is None or mask[self.waiting].all():
            self.waiting = None
        else:
            self.waiting = self.waiting & ~mask

    def before_step(self, actions: object) -> None:
        """Raise if the env must not be stepped now, or not with these actions."""
        if self.waiting is not None and self.mode is AutoresetMode.DISABLED:
            raise modes.reset_needed(self.waiting)
        self.dialect.check_actions(actions)

    def decode(self, result: StepResult) -> VectorStep:
        """Say what the result of a step means."""
        obs, reward, terminated, truncated, info = self.dialect.unpack(result)
        reward = conversion.rewards(reward, self._shape)
        if self.dialect.turns_none_into_nan:
            conversion.refuse_nan_rewards(reward, self.waiting)
        terminated = conversion.flags("the env's terminated", terminated, self._shape)
        truncated = conversion.flags("the env's truncated", truncated, self._shape)
        filler = self.waiting
        step = VectorStep(obs, reward, terminated, truncated, info, filler, filler, None, _NO_LANES)
        # Comparing bytes costs a fraction of any NumPy call, and most steps set no flag.
        if terminated.tobytes() != self._no_flags or truncated.tobytes() != self._no_flags:
            self._find_endings(step)
        self.dialect.check_info(info, step.restarted)
        if self._doubts_mode:
            self._check_mode(step)
        if self.dialect.may_overwrite_final_obs and self._same_step and self._suspects:
            self._check_final_obs(step)
        self.waiting = step.waiting
        return step

    def _find_endings(self, step: VectorStep) -> None:
        """Fill in the fields of `step` that concern the episodes which it has ended."""
        if step.filler is not None:  # its flags mean nothing
            real = ~step.filler
            step.terminated = step.terminated & real
            step.truncated = step.truncated & real
        ended = step.terminated | step.truncated
        lanes = ended.nonzero()[0]
        if len(lanes) == 0:
            return
        step.ended = ended
        step.ended_lanes = lanes
        if self._same_step:
            step.restarted = ended
            step.final_obs = self.read_final_obs(step.obs, step.info, lanes, step.terminated)
        elif reports_final_obs(step.info, lanes[0], ("final_obs",)):
            raise ValueError(
                f"{self.dialect.base} reports info['final_obs'], as same-step envs do, but is "
                "taken to have another mode; pass autoreset_mode=AutoresetMode.SAME_STEP"
            )
        else:
            step.waiting = ended
            obs = self._all_finals.convert(step.obs)
            if (finite := self._finite_finals(obs, step.terminated)) is not obs:
                step.obs = finite

    def _finite_finals(self, obs: Nest, terminated: np.ndarray) -> Nest:
        """Do as `nest.finite_finals`, but with a blank from the space, which may not hold 0."""
        result = nest.finite_finals(obs, terminated)
        if result is not obs:
            for row in np.flatnonzero(terminated & nest.differs(result, obs)).tolist():
                self.converter.write(result, row, self.converter.blank(True, row), row)
        return result

    def _check_mode(self, step: VectorStep) -> None:
        """Raise if an env that should not reset on an episode's last step does."""
        evidence = None
        shows_mode = self.dialect.rewards_show_mode and step.filler is not None
        if shows_mode and np.count_nonzero(step.reward[step.filler]):
            evidence = (
                "it gave a reward on the step after an ending, which should be its reset. If that "
                "step is one, let it pay 0, and shift rewards only in a VectorRewardWrapper"
            )
        lanes = step.ended_lanes
        if step.waiting is not None and reports_final_obs(step.info, lanes[0]):
            returned = nest.take(self._all_finals.convert(step.obs), lanes)
            with contextlib.suppress(TypeError, ValueError):  # the key may mean something else
                reported = self.read_final_obs(step.obs, step.info, lanes, step.terminated)
                if nest.differs(reported, returned).any():
                    evidence = "its info has a final observation other than the one it returned"
        if evidence:
            raise ValueError(
                f"the env is taken to run in {self.mode}, but {evidence}. Pass the autoreset_mode "
                "that envtools.testing.check_vector_env(envs, strict=False) observes"
            )

    def _check_final_obs(self, step: VectorStep) -> None:
        """Look for final observations that the reset overwrote, as the env reuses its array.

        Such a leaf has just changed, to the very value that the next episode begins with. One final
        observation that differs from the next first one clears a leaf for good.
        """
        previous, self.previous = self.previous, step.obs
        if step.final_obs is None or previous is None or self.converter.has_stand_ins:
            return
        before, after = (
            nest.leaves(nest.take(self._all_finals.convert(obs), step.ended_lanes))
            for obs in (previous, step.obs)
        )
        finals = nest.leaves(step.final_obs)
        self._suspects -= {i for i in self._suspects if nest.differs(finals[i], after[i]).any()}
        for i in self._suspects:
            # A vector env that reuses its own batch has left nothing to compare with.
            if previous is step.obs or nest.differs(finals[i], before[i]).any():
                self.dialect.report_overwrite()
                self._suspects = set()
                return

    def read_final_obs(
        self, obs: object, info: Info, lanes: np.ndarray, terminated: np.ndarray
    ) -> Nest:
        """Copy the final observations of the `lanes` that a same-step env has just reset."""
        finals = self.dialect.final_obs(obs, info, lanes)
        if finals is None:
            finals = [None] * self.num_lanes
        is_boxed = isinstance(finals, np.ndarray) and finals.dtype.hasobject
        if not (is_boxed or isinstance(finals, list)):  # a batch of all lanes
            result = nest.take(self._all_finals.convert(finals), lanes)
        else:
            result = self._one_final.zeros(len(lanes))
            for i, lane in enumerate(lanes.tolist()):
                final = finals[lane]
                if final is None:
                    final = self._stand_in_for(lane, info, terminated)
                self.converter.write(result, i, final, lane)
        return self._finite_finals(result, terminated[lanes])

    def _stand_in_for(self, lane: int, info: Info, terminated: np.ndarray) -> object:
        """Return what takes the place of a final observation that is None or missing, or raise."""
        if isinstance(info, Mapping):
            env_returned_none = "_final_obs" in info and info["_final_obs"][lane]
        else:
            env_returned_none = "final_obs" in info[lane]
        if env_returned_none or (terminated[lane] and self.dialect.may_omit_terminal_obs):
            return self.converter.blank(terminated[lane], lane)
        if self.stand_in is None:
            raise ValueError(
                f"an episode ended in lane {lane} of an env that is taken to be same-step, but its "
                "info has no final observation for it, as 'final_obs', 'final_observation' or "
                f"'terminal_observation'. {self.dialect.no_final_obs_advice}"
            )
        return nest.apply(operator.itemgetter(lane), self.stand_in)

    def info_sources(self, step: VectorStep) -> list[InfoSource]:
        """Say where the info describes each real lane's step. Of two sources, the later wins."""
        lanes = np.arange(self.num_lanes)
        if step.filler is not None:
            lanes = lanes[~step.filler]
        final_info = None if step.final_obs is None else self.dialect.final_info(step.info)
        if final_info is None:
            return [(step.info, lanes)]
        added = self.dialect.wrapper_keys
        return [
            (step.info, np.setdiff1d(lanes, step.ended_lanes)),
            (step.info if added is None else only(step.info, added), step.ended_lanes),
            (final_info, step.ended_lanes),
        ]

    def lane_infos(self, step: VectorStep) -> list[dict[str, Any]]:
        """Return a new dict for each lane that describes its step, and not a reset after it."""
        infos = self.split(step.info)
        final_info = None if step.final_obs is None else self.dialect.final_info(step.info)
        if final_info is not None:
            finals = self.split(final_info)
            added = self.dialect.wrapper_keys
            for lane in step.ended_lanes.tolist():
                kept = {
                    key: value
                    for key, value in infos[lane].items()
                    if (added is None or key in added) and key not in self.dialect.miscounted_keys
                }
                infos[lane] = kept | finals[lane]
        return infos

    def split(self, info: Info) -> list[dict[str, Any]]:
        """Return an info as a new dict for each lane, without the dialect's own keys."""
        return split_infos(info, self.num_lanes, self.dialect.boundary_keys)
