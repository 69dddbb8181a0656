"""Which faults an agent's values on the probes show.

A name needs two things: values that the fault would give, and a state beside them whose right value
shows that the agent has had time to learn. The letters are the states of `_probes.SCRIPTS`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

Values = Mapping[str, float]  # by state


class Finding(NamedTuple):
    """A fault, and the probe that shows it."""

    probe: str
    name: str
    cure: str
    keeps_starting_values: bool = False  # the fault itself leaves some states untrained


class Evidence(NamedTuple):
    """What an agent learned on each probe."""

    values: Mapping[str, Values]
    failed: list[str]  # the probes with a wrong value
    gamma: float
    tolerance: float

    def near(self, value: float, expected: float, tolerances: float = 1.0) -> bool:
        return abs(value - expected) <= tolerances * self.tolerance


def diagnose(evidence: Evidence) -> list[Finding]:
    """Name the faults. One that would explain another's values too is named in its place."""
    if shifted := _shifted_rewards(evidence):
        return [shifted]  # every probe is then wrong
    if misplaced := _dropped_tail(evidence) or _misplaced_boundary(evidence):
        return [misplaced]  # the other probes rest on the steps that this spoils
    twins = evidence.values["Reward"]
    if not all(evidence.near(twins[a], twins[b], 0.75) for a, b in ("ad", "be", "cf")):
        return []  # the values are still mostly noise
    crossing = _next_episode(evidence)
    spreading = crossing or _reset_observation(evidence)
    # Value that comes in from another episode, or another lane, looks like a larger discount.
    if crossing or (spreading and evidence.values["ResetObservation"]["b"] > evidence.tolerance):
        inside = None
    else:
        inside = _lanes(evidence) or _discount(evidence)
    found = [inside, _time_limit(evidence, inside), _terminal(evidence), spreading]
    return [finding for finding in (*found, _filler(evidence)) if finding]


def _shifted_rewards(evidence: Evidence) -> Finding | None:
    v = evidence.values["Reward"]
    before, paid, after = np.array([[v[state] for state in twins] for twins in ("ad", "be", "cf")])
    only_later = all(abs(after - 1) < 0.25) and all(paid < after + 0.2)
    # If `obs` is overwritten before it is stored, a state feeds on its own value, and exceeds 1.
    overwritten = all(after > 1) and all(paid < after / 4)
    if (only_later or overwritten) and v["z"] < after.min() - 0.35:
        return Finding(
            "Reward",
            "rewards are off by a step: each is credited to the step after its own",
            "Store a reward with the observation that the action was chosen for, and not with the "
            "one that `step` returned.",
        )
    if all(abs(before - 1) < 0.25) and all(paid < before - 0.6) and all(abs(paid - after) < 0.3):
        return Finding(
            "Reward",
            "rewards are off by a step: each is credited to the step before its own",
            "The return of row t begins with reward[t], and not with reward[t + 1].",
        )
    return None


def _dropped_tail(evidence: Evidence) -> Finding | None:
    v = evidence.values["Discount"]
    w = evidence.values["Reward"]
    gamma = evidence.gamma
    # The reward of an episode's last step is learned before any other, unless that step is lost.
    inner_reward = evidence.near(w["b"], 1) and evidence.near(w["e"], 1)
    untouched = v["f"] == v["z"] == 0  # as in a table
    shares = [v[state] / gamma**distance for distance, state in enumerate("edcba", start=1)]
    further_back = any(abs(share - 1) < 0.1 for share in shares)
    if (inner_reward and v["f"] < 0.5) or (untouched and further_back):
        return Finding(
            "Discount",
            "a dropped tail: an episode's last steps are never learned from",
            "Store the step that ends an episode too. At either flag, give out every step that is "
            "still in an n-step queue, with a shorter window, before clearing it.",
            keeps_starting_values=True,
        )
    return None


def _misplaced_boundary(evidence: Evidence) -> Finding | None:
    """Compare two states that are a step before a reward: one begins its episode, one does not."""
    v = evidence.values["Reward"]
    w = evidence.values["Discount"]
    gamma = evidence.gamma
    if not all(evidence.near(paid, 1, 1.5) for paid in (v["b"], v["e"], w["f"])):
        return None
    first_cut = max(v["a"], v["d"]) < 0.25 * gamma and evidence.near(w["e"], gamma)
    last_but_one_cut = w["e"] < 0.25 * gamma and all(evidence.near(v[x], gamma) for x in "ad")
    # This first step pays, which its state learns however the flags fall.
    first_reward = evidence.values["TimeLimit"]["c"] > 0.5
    if first_cut and not first_reward:
        return Finding(
            "Reward",
            "an episode's first step is not learned from its own observation",
            "After an ending, go on from the observation that `reset` returns.",
        )
    if first_cut or last_but_one_cut:
        return Finding(
            "Reward" if first_cut else "Discount",
            f"the flags are read a step too {'late' if first_cut else 'early'}",
            "The bootstrap of step t is cut by the flags that step t returned. In a loop that "
            "stores `done` before it steps, those are in row t + 1.",
        )
    return None


def _next_episode(evidence: Evidence) -> Finding | None:
    v = evidence.values["NextEpisode"]
    gap = 2 * evidence.tolerance
    after_termination = v["a"] - v["b"] > gap
    after_time_limit = v["c"] - v["d"] > gap
    if not _learned_a_reward(evidence) or not (after_termination or after_time_limit):
        return None
    where = ""
    if after_termination != after_time_limit:
        where = " after a termination" if after_termination else " after a time limit"
    return Finding(
        "NextEpisode",
        f"returns run into the next episode{where}",
        "Stop a return, a window or a GAE trace wherever `terminated | truncated` is set.",
    )


def _reset_observation(evidence: Evidence) -> Finding | None:
    v = evidence.values["ResetObservation"]
    if not (_learned_a_reward(evidence) and v["c"] > 1 - 2 * evidence.tolerance):
        return None

    def from_reset(value: float) -> bool:
        from_final = evidence.gamma * max(v["z"], 0)
        faulty = evidence.gamma * v["c"]
        large = value > faulty - 1.5 * evidence.tolerance
        return large and abs(value - faulty) < abs(value - from_final)

    if from_reset(v["b"]):
        return Finding(
            "ResetObservation",
            "a bootstrap from the reset observation, so returns run into the next episode",
            "Multiply the bootstrap by `1 - terminated`. At a time limit, take it from the final "
            "observation.",
        )
    if from_reset(v["a"]):
        return Finding(
            "ResetObservation",
            "a time limit bootstraps from the reset observation",
            "At a time limit, use the episode's final observation, such as info['final_obs'], and "
            "not the one that the next episode begins with.",
        )
    return None


def _lanes(evidence: Evidence) -> Finding | None:
    v = evidence.values["Lanes"]
    gamma = evidence.gamma
    beside_rewards = v["e"] - v["f"] > 2.5 * evidence.tolerance
    beside_values = v["d"] - gamma * max(v["z"], 0) > 2.5 * evidence.tolerance
    # `d` is at a time limit, so its value is only a guess if those steps are not learned from.
    unearned = beside_rewards or (beside_values and "TimeLimit" not in evidence.failed)
    last_step_right = evidence.near(v["c"], 1)
    # In the other probes, all lanes play the same step at once, so mixing them changes nothing.
    cut_short = evidence.failed == ["Lanes"] and v["b"] < 0.55 * gamma
    others_right = "Reward" not in evidence.failed
    if (cut_short and last_step_right) or (unearned and (last_step_right or others_right)):
        return Finding(
            "Lanes",
            "lanes leak: one env's rewards, values or flags reach another's returns",
            "Compute returns along the time axis, for each env apart, and flatten only afterwards. "
            "Keep an n-step queue for each env.",
        )
    return None


def _discount(evidence: Evidence) -> Finding | None:
    v = evidence.values["Discount"]
    gamma = evidence.gamma
    noise = abs(v["f"] - 1)
    if "Discount" not in evidence.failed or noise > evidence.tolerance:
        return None
    learned = np.array([v[state] for state in "edcba"])
    distance = np.arange(1, 6)
    candidates = np.linspace(0.8 * gamma**2, 1, 1000)
    misfit = np.abs(candidates[:, None] ** distance - learned).max(axis=1)
    used = candidates[misfit.argmin()]
    # Values that are still spreading backwards are too low as well, but fall off ever faster.
    allowed = evidence.tolerance if used > gamma else 0.01 + noise
    shift = np.abs(used**distance - gamma**distance).max()
    if misfit.min() <= allowed and shift > evidence.tolerance + 2 * noise:
        return Finding(
            "Discount",
            f"a wrong discount: the values fall by about {used:.2f} a step, and gamma is {gamma:g}",
            "Use the gamma that `train` is given, once for each step.",
        )
    if (learned - gamma**distance).max() > 2 * (evidence.tolerance + noise + abs(v["z"])):
        return Finding(
            "Discount",
            "a wrong discount: distant rewards count for too much",
            "Discount a window's k-th reward by gamma**k, and the value that follows n rewards "
            "by gamma**n.",
        )
    return None


def _time_limit(evidence: Evidence, discount: Finding | None) -> Finding | None:
    v = evidence.values["TimeLimit"]
    gamma = evidence.gamma
    at_limit = v["a"] - 1  # what `b` adds to each of its two predecessors
    within = v["c"] - 1
    if "TimeLimit" not in evidence.failed or v["b"] < 0.5 or not _learned_a_reward(evidence):
        return None
    noise = max(abs(within - gamma), abs(v["b"] - 1))
    powers = gamma ** np.arange(2, 11)
    # A high power is close to no bootstrap at all, so only very exact values tell them apart.
    margin = 0.1 * min(evidence.tolerance, at_limit)
    exact = at_limit < gamma - evidence.tolerance and noise < margin
    if exact and np.abs(at_limit - powers).min() < margin:
        return Finding(
            "TimeLimit",
            "a wrong discount at a time limit: gamma**n where gamma**k belongs",
            "A window that a time limit cuts after k rewards discounts its value by gamma**k.",
        )
    no_bootstrap = -0.75 * evidence.tolerance < at_limit < 1.5 * evidence.tolerance
    if discount:
        spread = within - at_limit > 2 * evidence.tolerance
    else:
        spread = within - at_limit > 0.7 * gamma * min(v["b"], 1)
    if no_bootstrap and spread and _both_endings_alike(evidence):
        return Finding(
            "TimeLimit",
            "a time limit is treated as an ending",
            "Keep the two flags apart: only `terminated` removes the bootstrap. At a time limit, "
            "add gamma * V(final observation). (An agent that computed its targets only once can "
            "give these values too, so train for several rollouts or target updates.)",
        )
    controls_right = evidence.near(v["b"], 1) and evidence.near(within, gamma)
    if controls_right and v["a"] < 0.25:  # it lacks even its own reward, and `c` is as rare
        return Finding(
            "TimeLimit",
            "the step at a time limit is never learned from",
            "Some code leaves it out on purpose, and so loses its reward. Keep the step, and add "
            "gamma * V(final observation).",
            keeps_starting_values=True,
        )
    if not discount and controls_right and at_limit > gamma + 1.5 * evidence.tolerance:
        return Finding(
            "TimeLimit",
            "a time limit bootstraps from the observation before its step, or with no discount",
            "At a time limit, add gamma * V(final observation), which is what `step` returned.",
        )
    return None


def _both_endings_alike(evidence: Evidence) -> bool:
    """Tell whether time limits act as terminations elsewhere too, unlike a stale bootstrap."""
    v = evidence.values["NextEpisode"]
    w = evidence.values["ResetObservation"]
    pairs = [(v["a"], v["c"]), (v["b"], v["d"]), (w["a"], w["b"])]
    return all(evidence.near(one, other) for one, other in pairs)


def _terminal(evidence: Evidence) -> Finding | None:
    v = evidence.values["Terminal"]
    # Whatever comes from the next episode reaches `a` through `z`, and so is smaller than that.
    from_final = v["a"] - max(v["z"], 0) > 1.5 * evidence.tolerance * min(v["b"], 1)
    if _learned_a_reward(evidence) and v["b"] > 0.5 and v["b"] - v["z"] > 0.3 and from_final:
        return Finding(
            "Terminal",
            "a bootstrap from a terminal state",
            "Multiply the bootstrap by `1 - terminated`: nothing follows a terminal state.",
        )
    return None


def _filler(evidence: Evidence) -> Finding | None:
    v = evidence.values["Filler"]
    learned = _learned_a_reward(evidence) and v["b"] > 1 - evidence.tolerance
    if learned and min(v["b"], 1) - v["a"] > 2 * evidence.tolerance:
        return Finding(
            "Filler",
            "autoreset filler is learned from",
            "In Gymnasium's default autoreset mode, the step after an ending only resets the env. "
            "Leave that row out of the loss and the buffer, or use same-step autoreset.",
        )
    return None


def _learned_a_reward(evidence: Evidence) -> bool:
    """Tell whether the agent, whatever its faults, has learned which step pays."""
    v = evidence.values["Reward"]
    return v["b"] - evidence.gamma * v["c"] > 0.7 and v["b"] > v["a"] - evidence.tolerance
