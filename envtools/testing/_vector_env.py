"""`check_vector_env`: what a vector env does at a boundary, beside what it declares."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envtools._data import checks, nest
from envtools._data.nest import Nest
from envtools._data.spec import spec_of
from envtools._envs import modes
from envtools._envs.decoder import Decoder, dialect_of
from envtools._envs.dialect import (
    EnvInputs,
    GymnasiumDialect,
    probe_reset_mask,
    reports_final_obs,
    without_tensors,
)
from envtools._envs.info import Info
from envtools.vector._adapters import as_vector_env, is_foreign

__tracebackhide__ = __unittest = True

_ENDINGS = 30  # a final observation can look wrong by chance, but hardly so often

_FINAL_OBS_PROBLEMS = {
    "missing": "it resets in the step that ends an episode, but gives no info['final_obs']",
    "unreadable": "info['final_obs'] lacks an observation of the right form for a lane that ended",
    "overwritten": "info['final_obs'] equals the next episode's first observation; an env that "
    "reuses its array must be copied before the reset",
    "stale": "info['final_obs'] is the observation before the final one",
}


@dataclasses.dataclass(frozen=True)
class VectorEnvReport:
    """What `check_vector_env` saw. Print it for a summary.

    Attributes:
        declared_mode: The autoreset mode that the env declares, or None if it declares none.
        observed_mode: The one that it showed, or None if its behaviour fits more than one.
        final_obs: `"right"`, `"missing"`, `"unreadable"`, `"overwritten"` or `"stale"`.
        reused: The outputs of `step` that a later step overwrote, such as `"obs"`.
        reset_mask: `"honoured"`, `"refused"` (it raised), `"resets every lane"`,
            `"resets nothing"`, or `"unknown"`.
        problems: A sentence for each thing that would silently spoil training data.
    """

    declared_mode: AutoresetMode | None
    observed_mode: AutoresetMode | None
    final_obs: str
    reused: tuple[str, ...]
    reset_mask: str
    problems: tuple[str, ...]

    def __str__(self) -> str:
        declared = self.declared_mode.name if self.declared_mode else "none"
        observed = self.observed_mode.name if self.observed_mode else "unknown"
        lines = [
            f"autoreset mode:      declared {declared}, observed {observed}",
            f"final observations:  {self.final_obs}",
            f"reused arrays:       {', '.join(self.reused) or 'none'}",
            f"reset_mask:          {self.reset_mask}",
        ]
        return "\n".join(lines + [f"Problem: {problem}." for problem in self.problems])


def check_vector_env(
    envs: Any, *, strict: bool = True, max_steps: int = 2000, seed: int = 0
) -> VectorEnvReport:
    """Play random actions up to an episode's end, and report what the env does there.

    The first episode is replayed a few times, so short ones make this quick. Afterwards the env
    is still open, and must be reset. On Atari, shorten episodes with `max_num_frames_per_episode`.

    Filler is told from a real step by trying other actions, so the observed mode may be unknown if
    the env does not repeat under a seed. Final observations are judged by up to 30 endings, and an
    env whose episodes always end on their first observation looks like one that overwrites them.
    Gymnasium's native `CartPoleVectorEnv` fails, as it ignores `reset_mask`.

    Args:
        envs: A vector env. Give it two or more lanes, or `reset_mask` cannot be tried.
            One of SB3, SuperSuit or EnvPool is checked as `as_vector_env` presents it.
        strict: Raise an `AssertionError` that holds the report, if there is any problem.
        max_steps: How long to wait for an episode's end.
        seed: Seeds the resets and the actions.

    Returns:
        What was seen, with a sentence for each problem.
    """
    if is_foreign(envs):
        envs = as_vector_env(envs)
    checks.instance("envs", envs, VectorEnv, "a gymnasium.vector.VectorEnv")
    max_steps = checks.integer("max_steps", max_steps)
    seed = checks.integer("seed", seed, 0)
    strict = checks.flag("strict", strict)
    dialect = dialect_of(envs)
    problems = []
    try:
        declared = dialect.mode()
    except ValueError:
        declared = None
        problems.append("it declares no autoreset mode in a metadata dict of its own")

    with warnings.catch_warnings():  # the experiments allow for an env that ignores its seed
        warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
        player = _Player(envs, dialect.seed(seed), max_steps)
        observed: AutoresetMode | None = AutoresetMode.SAME_STEP
        if reports_final_obs(player.end.info, player.lane):
            final_obs = player.final_obs()
        else:
            observed = player.mode(declared)
            final_obs = "missing" if (observed or declared) is AutoresetMode.SAME_STEP else "right"
        reset_mask = player.reset_mask()

    mode = observed or declared
    if declared and mode and mode is not declared:
        problems.append(f"it declares {declared.name}, but behaves as {mode.name}")
    if final_obs != "right":
        problems.append(_FINAL_OBS_PROBLEMS[final_obs])
    reused = tuple(sorted(player.reused))
    asked_for = {"obs"} if getattr(dialect.base, "copy", True) is False else set()
    if set(reused) - asked_for:
        problems.append(f"a later step overwrites what it returned as {', '.join(reused)}")
    if reset_mask.startswith("resets"):
        problems.append(f"asked to reset one lane with reset_mask, it {reset_mask}")
    elif reset_mask == "refused" and mode is AutoresetMode.DISABLED:
        problems.append("it resets no lane by itself, and refuses reset_mask")
    if mode is AutoresetMode.NEXT_STEP and dialect.keeps_pending_autoreset():
        problems.append("after reset(), a lane that had just ended is reset again by the next step")
    try:
        modes.refuse_wrong_data(envs, mode or AutoresetMode.NEXT_STEP)
    except ValueError as error:
        problems.append(str(error))

    report = VectorEnvReport(declared, observed, final_obs, reused, reset_mask, tuple(problems))
    if strict and problems:
        raise AssertionError(f"{envs} would spoil training data:\n{report}")
    return report


class _Outcome(NamedTuple):
    """A copy of what one step returned."""

    obs: Nest
    reward: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    info: Info


class _Player:
    """Plays seeded random actions, so that a run can be repeated up to any step.

    Attributes:
        reused: The names of the outputs that a later step was seen to overwrite.
        end: The first step in which an episode ended.
        lane: The first lane in which it did.
    """

    def __init__(self, envs: VectorEnv, seed: int, max_steps: int) -> None:
        self._envs = envs
        self._inputs = EnvInputs(dialect_of(envs))
        self._seed = seed
        self._max_steps = max_steps
        self._obs = spec_of("obs", envs.single_observation_space, (envs.num_envs,))
        self._action = spec_of("action", envs.single_action_space, (envs.num_envs,))
        self._space = copy.deepcopy(envs.action_space)
        self._space.seed(seed)
        self._returned: dict[str, tuple[Any, Any]] = {}
        self.reused: set[str] = set()
        self._actions: list[Any] = []
        self._just_ended = False
        self._before = self._reset(seed)
        for _ in range(max_steps):
            self._actions.append(self._space.sample())
            self.end = self._step(self._actions[-1])
            if self.end.ended.any():
                self.lane = int(self.end.ended.argmax())
                return
            self._before = self.end.obs
        raise ValueError(
            f"no episode ended within max_steps={max_steps} steps of random actions; "
            "give the envs a short time limit, or raise max_steps"
        )

    def final_obs(self) -> str:
        """Play on from the first ending, and say what `info["final_obs"]` holds.

        One that always equals the next episode's first observation has been overwritten, and one
        that always equals the observation before its step is stale.
        """
        envs = self._envs
        space = envs.single_observation_space
        decoder = Decoder(GymnasiumDialect(envs), AutoresetMode.SAME_STEP, space, envs.num_envs)
        before = self._before
        action = self._actions[-1]
        step = self.end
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

    def mode(self, declared: AutoresetMode | None) -> AutoresetMode | None:
        """Find out what the step after an ending does, in an env that gives no `final_obs`.

        Without autoreset, that step raises or repeats the ending. Filler pays nothing and ignores
        its action. If other steps ignore theirs too, the last sign is that filler shows what a
        reset would have shown.
        """
        action = self._space.sample()
        try:
            after = [self._step(action) for _ in range(3)]
        except Exception:
            return AutoresetMode.DISABLED
        if all(step.ended[self.lane] for step in after):
            return AutoresetMode.DISABLED
        unpaid = after[0].reward[self.lane] == 0
        steps = len(self._actions)  # up to the ending
        if not self._replay(steps):  # all that is left to go by is the reward
            self._reset(self._seed)
            first_pays = self._step(action).reward[self.lane] != 0
            return AutoresetMode.NEXT_STEP if unpaid and first_pays else None
        if not self._heeds_actions(steps, action, after[0]):
            if unpaid:
                return AutoresetMode.NEXT_STEP
            self._replay(0)
            others_heed = self._heeds_actions(0, action, self._step(action))
            if others_heed or self._is_reset(steps, after[0]):
                return AutoresetMode.NEXT_STEP
        # A lane that is stepped past its end may play on, just as one that has been reset does.
        if declared is AutoresetMode.DISABLED and not self._is_reset(steps - 1, self.end):
            return None
        return AutoresetMode.SAME_STEP

    def reset_mask(self) -> str:
        """Ask for one lane to be reset in mid-episode, and say what happens."""
        actions = self._actions[:-1][:10]
        try:
            self._reset(self._seed)  # which uses up any pending autoreset
            return probe_reset_mask(dialect_of(self._envs), self._obs, actions, self._seed)
        except Exception:  # a step that it had to refuse has left it unusable
            return "unknown"

    def _is_reset(self, steps: int, outcome: _Outcome) -> bool:
        """Tell whether the lane showed what a reset, after so many steps, would have shown."""
        self._replay(steps)
        return not nest.differs(self._reset(None), outcome.obs)[self.lane]

    def _heeds_actions(self, steps: int, action: Any, outcome: _Outcome) -> bool:
        """Tell whether another action, after so many steps, has another outcome in the lane."""
        spec = self._action
        others = (self._space.sample() for _ in range(50))
        unlike = (x for x in others if nest.differs(spec.copy(x), spec.copy(action))[self.lane])
        for _, other in zip(range(2), unlike, strict=False):
            self._replay(steps)
            if nest.differs(self._step(other)[:2], outcome[:2])[self.lane]:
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
        return not nest.differs(obs, self.end.obs).any()

    def _reset(self, seed: int | None) -> Nest:
        """Reset, and return a copy of the observations."""
        for _ in range(10):  # some envs keep a pending autoreset across reset(), so use it up
            if self._just_ended and seed is not None:
                with contextlib.suppress(Exception):
                    self._step(self._space.sample())
        self._just_ended = False
        obs, _ = self._envs.reset(seed=seed)
        self._inputs.follow(obs)
        self._returned = {"obs": (obs, copy.deepcopy(obs))}
        return self._obs.copy(obs)

    def _step(self, action: Any) -> _Outcome:
        """Step, and note whether that overwrote anything which the step before returned."""
        self._just_ended = False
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
        copies = self._obs.copy(obs), np.array(reward, float), np.array(terminated, bool)
        return _Outcome(*copies, ended, copy.deepcopy(info))
