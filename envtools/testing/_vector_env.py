"""`check_vector_env`: what a vector env does at a boundary, beside what it declares."""

from __future__ import annotations

import dataclasses

from gymnasium.vector import AutoresetMode, VectorEnv

from envtools._data import checks
from envtools._envs import modes
from envtools._envs.decoder import dialect_of
from envtools.testing._vector_probes import Probe
from envtools.vector._adapters import as_vector_env, is_foreign

__tracebackhide__ = __unittest = True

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
    envs: object, *, strict: bool = True, max_steps: int = 2000, seed: int = 0
) -> VectorEnvReport:
    """Play random actions up to an episode's end, and report what the env does there.

    The first episode is replayed a few times, so short ones make this quick. Afterwards the env
    is still open, and must be reset.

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
    if not isinstance(envs, VectorEnv):
        raise TypeError(f"envs must be a gymnasium.vector.VectorEnv, got {checks.brief(envs)}")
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

    probe = Probe(envs, dialect.seed(seed), max_steps)
    observed: AutoresetMode | None = AutoresetMode.SAME_STEP
    if probe.has_final_obs:
        final_obs = probe.final_obs()
    else:
        observed = probe.mode()
        # A lane that is stepped past its end may play on, just as one that has been reset does.
        plays_on = declared is AutoresetMode.DISABLED and observed is AutoresetMode.SAME_STEP
        if plays_on and not probe.ends_in_a_reset():
            observed = None
        final_obs = "missing" if (observed or declared) is AutoresetMode.SAME_STEP else "right"
    try:
        reset_mask = probe.reset_mask()
    except Exception:  # a step that it had to refuse has left it unusable
        reset_mask = "unknown"

    mode = observed or declared
    if declared and mode and mode is not declared:
        problems.append(f"it declares {declared.name}, but behaves as {mode.name}")
    if final_obs != "right":
        problems.append(_FINAL_OBS_PROBLEMS[final_obs])
    reused = tuple(sorted(probe.reused))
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
