"""Experiments on a vector env, through its public interface alone."""

from __future__ import annotations

import contextlib
import copy
import warnings
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envtools._data import nest
from envtools._data.nest import Nest
from envtools._envs.decoder import Decoder, dialect_of
from envtools._envs.dialect import EnvInputs, GymnasiumDialect, reports_final_obs, without_tensors
from envtools._envs.info import Info
from envtools._envs.spaces import space_spec

_ENDINGS = 30  # a final observation can look wrong by chance, but hardly so often


class Step(NamedTuple):
    """A copy of what one step returned."""

    obs: Nest
    reward: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    info: Info


class Probe:
    """Plays seeded random actions, so that a run can be repeated up to any step.

    Attributes:
        reused: The names of the outputs that a later step was seen to overwrite.
        lane: The first lane in which an episode ended.
    """

    def __init__(self, envs: VectorEnv, seed: int, max_steps: int) -> None:
        self._envs = envs
        self._inputs = EnvInputs(dialect_of(envs))
        self._seed = seed
        self._max_steps = max_steps
        self._obs = space_spec("obs", envs.single_observation_space, (envs.num_envs,))
        self._action = space_spec("action", envs.single_action_space, (envs.num_envs,))
        self._space = copy.deepcopy(envs.action_space)
        self._space.seed(seed)
        self._returned: dict[str, tuple[Any, Any]] = {}
        self.reused: set[str] = set()
        self._actions: list[Any] = []
        self._just_ended = False
        self._replayed: int | None = None  # how far into the first run the env is, if it is
        self._before = self._reset(seed)
        for _ in range(max_steps):
            self._actions.append(self._space.sample())
            self._end = self._step(self._actions[-1])
            if self._end.ended.any():
                self.lane = int(self._end.ended.argmax())
                return
            self._before = self._end.obs
        raise ValueError(
            f"no episode ended within max_steps={max_steps} steps of random actions; "
            "give the envs a short time limit, or raise max_steps"
        )

    @property
    def has_final_obs(self) -> bool:
        """Whether the first ending came with `info["final_obs"]`."""
        return reports_final_obs(self._end.info, self.lane)

    def final_obs(self) -> str:
        """Play on from the first ending, and say what `info["final_obs"]` holds."""
        envs = self._envs
        decoder = Decoder(
            GymnasiumDialect(envs),
            AutoresetMode.SAME_STEP,
            envs.single_observation_space,
            envs.num_envs,
        )
        before = self._before
        action = self._actions[-1]
        step = self._end
        endings = 0
        unlike_before = False  # some final observation differs from the one before it
        unlike_reset = False  # some differs from the first one of the next episode
        moved: list[bool] = []
        last_actions = []
        for count in range(self._max_steps):
            if step.ended.any():
                lanes = np.flatnonzero(step.ended)
                try:
                    final = decoder.read_final_obs(step.obs, step.info, lanes, step.terminated)
                except (TypeError, ValueError):
                    return "unreadable"
                endings += len(lanes)
                unlike_before |= bool(nest.differs(final, nest.take(before, lanes)).any())
                unlike_reset |= bool(nest.differs(final, nest.take(step.obs, lanes)).any())
                last_actions.append(nest.take(self._action.copy(action), lanes[:1]))
            moved += nest.differs(before, step.obs)[~step.ended].tolist()
            enough = count >= 100 or len(last_actions) > 1
            if endings >= _ENDINGS or (enough and unlike_before and unlike_reset):
                break
            before = step.obs
            action = self._space.sample()
            step = self._step(action)
        if unlike_before and not unlike_reset:
            return "overwritten"
        # A right env may stand still in its last step: in a one-step episode, or on a stop action.
        any_action = any(nest.differs(last_actions[0], x).any() for x in last_actions)
        moves = moved and all(moved) and any_action
        return "stale" if moves and unlike_reset and not unlike_before else "right"

    def mode(self) -> AutoresetMode | None:
        """Find out what the step after an ending does, in an env that gives no `final_obs`."""
        action = self._space.sample()
        try:
            after = [self._step(action) for _ in range(3)]
        except Exception:
            return AutoresetMode.DISABLED
        if all(step.ended[self.lane] for step in after):
            return AutoresetMode.DISABLED
        unpaid = after[0].reward[self.lane] == 0
        if not self._replay(len(self._actions)):  # all that is left to go by is the reward
            self._reset(self._seed)
            first_pays = self._step(action).reward[self.lane] != 0
            return AutoresetMode.NEXT_STEP if unpaid and first_pays else None
        if self._heeds_actions(len(self._actions), action, after[0]):
            return AutoresetMode.SAME_STEP
        if unpaid:
            return AutoresetMode.NEXT_STEP
        self._replay(0)
        if self._heeds_actions(0, action, self._step(action)):
            return AutoresetMode.NEXT_STEP
        self._replay(len(self._actions))
        is_reset = not nest.differs(self._reset(None), after[0].obs)[self.lane]
        return AutoresetMode.NEXT_STEP if is_reset else AutoresetMode.SAME_STEP

    def ends_in_a_reset(self) -> bool:
        """Tell whether the first ending showed what a reset in its place would have shown."""
        self._replay(len(self._actions) - 1)
        return not nest.differs(self._reset(None), self._end.obs)[self.lane]

    def reset_mask(self) -> str:
        """Ask for one lane to be reset, and say what happens."""
        if self._envs.num_envs == 1:
            return "unknown"
        first = before = self._reset(self._seed)
        for action in self._actions[:-1][:10]:
            before = self._step(action).obs
        moved = nest.differs(first, before)
        mask = np.arange(len(moved)) == moved.argmax()
        try:
            for _ in range(3):  # a reset may land, by chance, where the lane already was
                changed = nest.differs(before, self._reset(None, dict(self._inputs.masked(mask))))
                if changed.any():
                    break
        except Exception:
            return "refused"
        if changed[~mask].any():
            return "resets every lane"
        if moved.any() and not changed.any():
            return "resets nothing"
        return "honoured" if changed.any() else "unknown"

    def _heeds_actions(self, steps: int, action: Any, outcome: Step) -> bool:
        """Tell whether another action, after so many steps, has another outcome in the lane."""
        spec = self._action
        others = (self._space.sample() for _ in range(50))
        unlike = (x for x in others if nest.differs(spec.copy(x), spec.copy(action))[self.lane])
        for _, other in zip(range(2), unlike, strict=False):
            if self._replayed != steps:
                self._replay(steps)
            step = self._step(other)
            if nest.differs(step[:2], outcome[:2])[self.lane]:
                return True
        return False

    def _replay(self, steps: int) -> bool:
        """Repeat the start of the first run, and tell whether that led to the first ending."""
        obs = self._reset(self._seed)
        for action in self._actions[:steps]:
            step = self._step(action)
            obs = step.obs
            if step.ended.any():
                break
        self._replayed = steps
        return not nest.differs(obs, self._end.obs).any()

    def _reset(self, seed: int | None, options: dict[str, Any] | None = None) -> Nest:
        for _ in range(10):  # some envs keep a pending autoreset across reset(), so use it up
            if self._just_ended and seed is not None:
                with contextlib.suppress(Exception):
                    self._step(self._space.sample())
        self._just_ended = False
        self._replayed = None
        with warnings.catch_warnings():  # the probes allow for an env that ignores its seed
            warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
            obs, _ = self._envs.reset(seed=seed, options=options)
        self._inputs.follow(obs)
        self._returned = {"obs": (obs, copy.deepcopy(obs))}
        return self._obs.copy(obs)

    def _step(self, action: Any) -> Step:
        self._just_ended = False
        self._replayed = None
        result = self._envs.step(self._inputs.actions(copy.deepcopy(action)))
        obs, reward, terminated, truncated, info = without_tensors(result)
        for name, (array, kept) in self._returned.items():
            pairs = zip(nest.leaves(array), nest.leaves(kept), strict=True)
            if any(type(a) is np.ndarray and nest.differs(a, b, 0) for a, b in pairs):
                self.reused.add(name)
        outputs = {"obs": obs, "reward": reward, "terminated": terminated, "truncated": truncated}
        if isinstance(info, dict) and "final_obs" in info:
            outputs["final_obs"] = info["final_obs"]
        self._returned |= {name: (x, copy.deepcopy(x)) for name, x in outputs.items()}
        ended = np.logical_or(terminated, truncated)
        self._just_ended = bool(ended.any())
        reward = np.array(reward, float)
        terminated = np.array(terminated, bool)
        return Step(self._obs.copy(obs), reward, terminated, ended, copy.deepcopy(info))
