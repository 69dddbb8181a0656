"""`check_agent`: train a user's agent on the probes, and read its faults off the values it learns.

The letters in this file are the states of `_scripted.PROBES`, which is best read first.
"""

from __future__ import annotations

import functools
import math
import os
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from envtools._data import checks
from envtools.testing._scripted import PROBES, ProbeEnv, states_of

__tracebackhide__ = __unittest = True  # a failure points at the user's test, not at this file

ValueFn = Callable[[np.ndarray], object]
Train = Callable[[Callable[..., gymnasium.Env[np.ndarray, Any]], float], ValueFn]
Values = dict[str, float]  # by state

# `m` pays after `a` and not after `b`, so the gap between their values is the decay of the agent's
# trace. As that differs among right agents, "Trace" has no true values, and is no public probe.
_SCRIPTS = PROBES | {"Trace": "z0z a0m1z b0m0z"}
# Two more show that an agent computes its targets more than once. In "Drift", the rewards of `a`
# and `b` change over time. In "Hearsay", no reward ever follows `a` or `b`, but `a` leads to `m`,
# which pays in other episodes. Its 29 steps are a prime number, so rollouts end at each in turn.
_SCRIPTS["Drift"] = "z0z a1z z0z b2z"
_SCRIPTS["Hearsay"] = "z0z a0m0m0m0m0m0z z0z b0n0n0n0n0n0z z0z" + " m9z" * 14
_PLAYED = [name for name in PROBES if name != "Endless"]  # which is for logs, and slow to learn

_NOT_CONVERGED = """\
The agent has not converged: its values are not right, and do not prove a known fault.

Train for longer, with a larger learning rate if the values are far off and a smaller one if they
are close. Train over several rollouts, and update any target network often: targets that are
computed only once rest on the starting values. Turn off reward scaling, and entropy bonuses that
enter the values. If the values do not move with more training, there is a fault: check that a time
limit bootstraps, that the last steps of short episodes reach the learner, and that observations and
targets are flattened in the same order."""


def check_agent(train: Train, *, gamma: float = 0.5, continuous: bool = False) -> None:
    """Test a whole agent. If its values are wrong, raise an `AssertionError` that says why.

    An agent passes if each value is within 0.1 of the true one, or a fifth of `gamma` if that is
    less. Besides the faults listed under `ProbeEnv`, the check names flags that are read a step
    early or late, a loop that ignores the observation from `reset`, steps that are never learned
    from, and a trace that decays by `lam` alone, if `lam` is at least 0.3 above `gamma`.

    A fault is named only if the states beside the wrong ones have been learned, and the starting
    values have worn off. Otherwise the message says that the agent has not converged, as it does
    for a fault without a name. A network guesses the values of steps that it never learns from, so
    that fault may get no name.

    Targets that are computed only once look like a time limit taken for an ending, or too small a
    discount. So those two are named only if the agent is seen to renew its targets. SB3's PPO must
    train for more than `n_steps` to show that, and REINFORCE never can.

    Shifted rewards or flags and a dropped tail hide all other faults. Returns that cross episodes
    hide a wrong discount and leaking lanes. The trace is tested only when all else passes. A fault
    in only the last row of each rollout is not seen: use `check_gae` with `batched=True`.

    Args:
        train: Called as `train(make_env, gamma)` for each of nine probe envs, and a few more
            times to confirm a fault. It trains a new agent on one or more envs from `make_env()`,
            for a few thousand steps. It returns a function from `[B, 8]` float32 observations to
            `[B]` values, or `[B, actions]` Q-values, as an array or a tensor. If the agent
            normalises observations, that function must too. Episodes have one to six steps. States
            are valued one at a time, so give a recurrent agent a critic without memory
            (`enable_critic_lstm=False` in SB3).
        gamma: The discount to train with, from 0.3 to 0.999. A small one is learned soonest.
            With a large one, a small error in the discount goes unseen.
        continuous: The envs take `Box` actions, in place of `Discrete(2)`.

    Examples:
        >>> def train(make_env, gamma):
        ...     env = make_env()
        ...     values = np.zeros(8)
        ...     obs, _ = env.reset()
        ...     for _ in range(1000):
        ...         next_obs, reward, terminated, truncated, _ = env.step(0)
        ...         target = reward + gamma * (values @ next_obs) * (not terminated)
        ...         values += 0.1 * (target - values @ obs) * obs
        ...         obs = env.reset()[0] if terminated or truncated else next_obs
        ...     return lambda batch: batch @ values
        >>> check_agent(train)
    """
    checks.function("train", train, "a function of (make_env, gamma)")
    gamma = checks.real("gamma", gamma, low=0.3, high=0.999)
    agent = _Agent(train, gamma, checks.flag("continuous", continuous))
    if not agent.failed:
        agent.check_trace()
        return
    faults = [fault for fault in agent.diagnose() if fault and agent.confirms(fault)]
    if faults:
        lines = [f"The agent is wrong: {'; and '.join(fault.name for fault in faults)}."]
        for fault in faults:
            lines += ["", textwrap.fill(fault.cure, 100), *agent.table(fault.probe)]
    else:
        worst = max(agent.failed, key=lambda name: agent.errors[name])
        count = f"{len(agent.failed)} of {len(_PLAYED)} probes: {', '.join(agent.failed)}"
        lines = [_NOT_CONVERGED, *agent.table(worst)]
        lines += ["", f"It is off by more than {agent.tolerance:g} on {count}."]
    raise AssertionError("\n".join(lines))


class _Lane(ProbeEnv):
    """A probe that plays its whole script, even for a loop that seeds every reset.

    Each takes the next of `numbers`, so that neighbours differ however they are seeded. A worker
    has its own copy of that iterator, so outside process `pid` the seeds must tell lanes apart.
    """

    def __init__(self, name: str, script: str, continuous: bool, numbers: Iterator[int], pid: int):
        self._scripts = {name: script}
        self._number = next(numbers) if os.getpid() == pid else None
        super().__init__(name, continuous=continuous)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        if self._episode is not None:
            return super().reset()
        return super().reset(seed=seed if self._number is None else self._number)


class _DriftingLane(_Lane):
    """Its two rewards are a point that goes round the unit circle, by the angle 2 * log(steps).

    However long the run, their mean over all of it lies 1 / sqrt(5) = 0.45 from the centre, and
    their mean over its last half lies 0.93 from it.
    """

    _steps = 0

    def step(self, action: object) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, digit, terminated, truncated, info = super().step(action)
        self._steps += 1
        angle = 2 * math.log(self._steps)
        reward = (0.0, math.cos(angle), math.sin(angle))[int(digit)]
        return obs, reward, terminated, truncated, info


class _Symptom(NamedTuple):
    """A fault's name and cure, and the probe whose values show it."""

    probe: str
    name: str
    cure: str
    keeps_starting_values: bool = False  # the fault itself leaves some states untrained
    like_stale_targets: bool = False  # a right agent that computes its targets once has it too


class _Agent:
    """A user's agent, trained on each probe in turn, and what its values say about it.

    Naming a fault takes two things: values that the fault would give, and a state beside them whose
    right value shows that the agent has had time to learn. The margins are set so that an agent
    which is merely slow or noisy gets no name.

    Attributes:
        tolerance: How far off a right value may be: a fifth of a reward that is one step away.
        values: What it learned on each probe.
        errors: The largest error of a value on each probe.
        failed: The probes on which a value is wrong.
    """

    def __init__(self, train: Train, gamma: float, continuous: bool) -> None:
        self._train = train
        self._continuous = continuous
        self.gamma = gamma
        self.tolerance = 0.2 * min(gamma, 0.5)
        self.values = {name: self.learn(name) for name in _PLAYED}
        self.errors = {}
        for name, learned in self.values.items():
            errors = [abs(learned[state] - x) for state, x in self.expected(name).items()]
            self.errors[name] = np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max()
        self.failed = [name for name in _PLAYED if self.errors[name] > self.tolerance]

    def learn(self, name: str, rewards: bool = True) -> Values:
        """Train anew on a probe, and return each state's value, or its best Q-value."""
        script = _SCRIPTS[name] if rewards else _SCRIPTS[name].replace("1", "0")
        lane = _DriftingLane if name == "Drift" else _Lane
        numbers = iter(range(1, 2**31))  # unlike `itertools.count`, this can be pickled
        make_env = functools.partial(lane, name, script, self._continuous, numbers, os.getpid())
        value_fn = self._train(make_env, self.gamma)
        if not callable(value_fn):
            raise TypeError(
                "train must return a function from observations to their values, such as "
                f"envtools.sb3.value_function(model), got {checks.brief(value_fn)}"
            )
        states = states_of(script)
        values = checks.numeric("the values", value_fn(make_env().observations))
        if values.ndim not in (1, 2) or len(values) != len(states) or not values.size:
            raise ValueError(
                f"the function that train returns must give [{len(states)}] values, one for each "
                f"observation, or [{len(states)}, actions] Q-values, got {values.shape}"
            )
        best = values.reshape(len(states), -1).max(axis=1)
        return dict(zip(states, best.astype(float).tolist(), strict=True))

    def near(self, value: float, expected: float, tolerances: float = 1.0) -> bool:
        return abs(value - expected) <= tolerances * self.tolerance

    def expected(self, name: str) -> Values:
        """Return a probe's true values, but for `m` and `n`, whose learned ones keep moving."""
        pairs = zip(states_of(PROBES[name]), ProbeEnv(name).values(self.gamma), strict=True)
        return {state: float(value) for state, value in pairs if state not in "mn"}

    def table(self, name: str) -> list[str]:
        """Show a probe's episodes, and the right and the learned value of each state."""
        lines = [*_shown(name), "  state  expected  learned"]
        for state, expected in self.expected(name).items():
            value = self.values[name][state]
            mark = "" if self.near(value, expected) else "  <- wrong"
            lines.append(f"  {state:>5}  {expected:8.2f}  {value:7.2f}{mark}")
        return lines

    def confirms(self, fault: _Symptom) -> bool:
        """Rule out starting values, which can pass for value that has leaked in from elsewhere.

        Without rewards every value is 0, whatever the fault. So what is left has not worn off yet.
        """
        if fault.keeps_starting_values:
            return True
        if fault.like_stale_targets and not self._renews_targets:
            return False
        left = self.learn(fault.probe, rewards=False)
        return all(abs(value) < 1.5 * self.tolerance for value in left.values())

    @functools.cached_property
    def _renews_targets(self) -> bool:
        """Whether it is seen to compute targets again after it has learned something.

        Only then can the value of `m` reach `a`. A long trace passes on so little of it that noise
        could do as much, so there the agent must also favour its latest rewards, as one does that
        learns rollout by rollout.
        """
        v = self.learn("Hearsay")
        passed_on = v["a"] - max(v["b"], 0)
        if passed_on > 2.5 * self.tolerance:
            return True
        v = self.learn("Drift")
        return passed_on > 0.25 * self.tolerance and math.hypot(v["a"], v["b"]) > 0.65

    def check_trace(self) -> None:
        """Raise if a trace decays too slowly, which leaves every other probe's values right."""
        v = self.learn("Trace")
        decay = v["a"] - v["b"]
        if decay > self.gamma + 2.5 * self.tolerance:
            name = f"the trace decays by about {decay:.2f} a step, and gamma is {self.gamma:g}"
            cure = "Decay a trace by gamma * lam, and not by lam alone."
            seen = f"  It learned {v['a']:.2f} for a and {v['b']:.2f} for b: over gamma apart."
            lines = [f"The agent is wrong: {name}.", "", cure, *_shown("Trace"), seen]
            raise AssertionError("\n".join(lines))

    def diagnose(self) -> list[_Symptom | None]:
        """Look for each fault. One that would explain another's values is named in its place."""
        # These three spoil the steps that all the other probes rest on.
        if first := self._shifted_rewards() or self._dropped_tail() or self._misplaced_boundary():
            return [first]
        v = self.values["Reward"]
        if not all(self.near(v[one], v[twin], 0.75) for one, twin in ("ad", "be", "cf")):
            return []  # the values are still mostly noise
        # Most faults are named only once the agent has learned which step pays.
        knows_rewards = v["b"] - self.gamma * v["c"] > 0.7 and v["b"] > v["a"] - self.tolerance
        if not knows_rewards:
            return [self._lanes() or self._discount()]
        crossing = self._next_episode()
        spreading = crossing or self._reset_observation()
        # Value that comes in from another episode, or another lane, looks like a larger discount.
        hidden = crossing or (spreading and self.values["ResetObservation"]["b"] > self.tolerance)
        inside = None if hidden else self._lanes() or self._discount()
        return [inside, self._time_limit(bool(inside)), self._terminal(), spreading, self._filler()]

    def _shifted_rewards(self) -> _Symptom | None:
        """The state after the paying one, or the state before it, has all of the reward."""
        v = self.values["Reward"]
        before, paid, after = np.array([[v[x] for x in twins] for twins in ("ad", "be", "cf")])
        only_later = all(abs(after - 1) < 0.25) and all(paid < after + 0.2)
        # If `obs` is overwritten before it is stored, a state feeds on its own value, and passes 1.
        overwritten = all(after > 1) and all(paid < after / 4)
        late = (only_later or overwritten) and v["z"] < after.min() - 0.35
        early = all((abs(before - 1) < 0.25) & (paid < before - 0.6) & (abs(paid - after) < 0.3))
        if not (late or early):
            return None
        side = "after" if late else "before"
        name = f"rewards are off by a step: each is credited to the step {side} its own"
        cure = "A reward belongs to the observation that its action was chosen for."
        return _Symptom("Reward", name, cure)

    def _dropped_tail(self) -> _Symptom | None:
        """The reward of an episode's last step is learned first, unless that step is lost."""
        v = self.values["Discount"]
        inner_reward = all(self.near(self.values["Reward"][state], 1) for state in "be")
        untouched = v["f"] == v["z"] == 0  # as in a table
        shares = [v[state] / self.gamma**distance for distance, state in enumerate("edcba", 1)]
        further_back = any(abs(share - 1) < 0.1 for share in shares)
        if not ((inner_reward and v["f"] < 0.5) or (untouched and further_back)):
            return None
        name = "a dropped tail: an episode's last steps are never learned from"
        cure = "Store an episode's last step too, and flush an n-step queue before clearing it."
        return _Symptom("Discount", name, cure, keeps_starting_values=True)

    def _misplaced_boundary(self) -> _Symptom | None:
        """Compare two states a step before a reward: one begins its episode, and one does not."""
        v = self.values["Reward"]
        w = self.values["Discount"]
        if not all(self.near(paid, 1, 1.5) for paid in (v["b"], v["e"], w["f"])):
            return None
        cure = "Cut step t by its own flags: in row t + 1, if `done` is stored before each step."
        if max(v["a"], v["d"]) < 0.25 * self.gamma and self.near(w["e"], self.gamma):
            # This first step pays, which its state learns however the flags fall.
            if self.values["TimeLimit"]["c"] > 0.5:
                return _Symptom("Reward", "the flags are read a step too late", cure)
            name = "an episode's first step is not learned from its own observation"
            return _Symptom("Reward", name, "After an ending, go on from what `reset` returns.")
        if w["e"] < 0.25 * self.gamma and all(self.near(v[x], self.gamma) for x in "ad"):
            return _Symptom("Discount", "the flags are read a step too early", cure)
        return None

    def _next_episode(self) -> _Symptom | None:
        """Of two like states, the one that a paying episode follows is worth more."""
        v = self.values["NextEpisode"]
        gaps = {"a termination": v["a"] - v["b"], "a time limit": v["c"] - v["d"]}
        crossed = [ending for ending, gap in gaps.items() if gap > 2 * self.tolerance]
        if not crossed:
            return None
        where = f" after {crossed[0]}" if len(crossed) == 1 else ""
        cure = "Stop a return, a window or a GAE trace wherever `terminated | truncated` is set."
        return _Symptom("NextEpisode", f"returns run into the next episode{where}", cure)

    def _reset_observation(self) -> _Symptom | None:
        """`a` or `b` is worth gamma * V(c), and not gamma * V(z)."""
        v = self.values["ResetObservation"]
        right = self.gamma * max(v["z"], 0)
        faulty = self.gamma * v["c"]
        cure = "Bootstrap only where not `terminated`, and from the episode's final observation."
        for state, name in (
            ("b", "a bootstrap from the reset observation, so returns run into the next episode"),
            ("a", "a time limit bootstraps from the reset observation"),
        ):
            large = v["c"] > 1 - 2 * self.tolerance and v[state] > faulty - 1.5 * self.tolerance
            if large and abs(v[state] - faulty) < abs(v[state] - right):
                return _Symptom("ResetObservation", name, cure)
        return None

    def _lanes(self) -> _Symptom | None:
        """The lane that never pays has value, or the other's returns are cut short."""
        v = self.values["Lanes"]
        beside_rewards = v["e"] - v["f"] > 2.5 * self.tolerance
        beside_values = v["d"] - self.gamma * max(v["z"], 0) > 2.5 * self.tolerance
        # `d` is at a time limit, so its value is only a guess if those steps are not learned from.
        unearned = beside_rewards or (beside_values and "TimeLimit" not in self.failed)
        # In the other probes, all lanes play the same step at once, so mixing them changes nothing.
        cut_short = self.failed == ["Lanes"] and v["b"] < 0.55 * self.gamma
        last_step_right = self.near(v["c"], 1)
        trained = last_step_right or "Reward" not in self.failed
        if (cut_short and last_step_right) or (unearned and trained):
            name = "lanes leak: one env's rewards, values or flags reach another's returns"
            cure = "Compute returns for each env apart, along time, and flatten only afterwards."
            return _Symptom("Lanes", name, cure)
        return None

    def _discount(self) -> _Symptom | None:
        """Fit `used ** distance` to the values on the way to a reward."""
        v = self.values["Discount"]
        gamma = self.gamma
        noise = abs(v["f"] - 1)
        if "Discount" not in self.failed or noise > self.tolerance:
            return None
        learned = np.array([v[state] for state in "edcba"])
        distance = np.arange(1, 6)
        candidates = np.linspace(0.8 * gamma**2, 1, 1000)
        misfit = np.abs(candidates[:, None] ** distance - learned).max(axis=1)
        used = candidates[misfit.argmin()]
        # Values that are still spreading backwards are too low as well, but fall off ever faster.
        allowed = self.tolerance if used > gamma else 0.01 + noise
        shift = np.abs(used**distance - gamma**distance).max()
        if misfit.min() <= allowed and shift > self.tolerance + 2 * noise:
            how = f"the values fall by about {used:.2f} a step, and gamma is {gamma:g}"
        elif (learned - gamma**distance).max() > 2 * (self.tolerance + noise + abs(v["z"])):
            how = "distant rewards count for too much"
        else:
            return None
        cure = "Use the gamma that `train` is given. Whatever comes k steps later counts gamma**k."
        name = f"a wrong discount: {how}"
        # A trace that rests on starting values of 0 falls by gamma * lam a step.
        return _Symptom("Discount", name, cure, like_stale_targets=used < gamma)

    def _time_limit(self, discount_in_doubt: bool) -> _Symptom | None:
        """Compare what `b` adds to its two predecessors, which should be gamma in both."""
        v = self.values["TimeLimit"]
        gamma = self.gamma
        if "TimeLimit" not in self.failed or v["b"] < 0.5:
            return None
        at_limit = v["a"] - 1
        within = v["c"] - 1
        noise = max(abs(within - gamma), abs(v["b"] - 1))
        cure = "At a time limit, keep the step, and add gamma**k * V(final obs) after k rewards."

        # A high power is close to no bootstrap at all, so only very exact values tell them apart.
        margin = 0.1 * min(self.tolerance, at_limit)
        is_power = np.abs(at_limit - gamma ** np.arange(2, 11)).min() < margin
        if is_power and at_limit < gamma - self.tolerance and noise < margin:
            name = "a wrong discount at a time limit: gamma**n where gamma**k belongs"
            return _Symptom("TimeLimit", name, cure, like_stale_targets=True)

        no_bootstrap = -0.75 * self.tolerance < at_limit < 1.5 * self.tolerance
        gap = 2 * self.tolerance if discount_in_doubt else 0.7 * gamma * min(v["b"], 1)
        # Unlike a stale bootstrap, this fault makes the two endings alike on other probes too.
        x = self.values["NextEpisode"]
        y = self.values["ResetObservation"]
        alike = all(map(self.near, (x["a"], x["b"], y["a"]), (x["c"], x["d"], y["b"])))
        if no_bootstrap and within - at_limit > gap and alike:
            return _Symptom(
                "TimeLimit",
                "a time limit is treated as an ending",
                "Keep the two flags apart: only `terminated` removes the bootstrap. At a time "
                "limit, add gamma * V(final observation).",
                like_stale_targets=True,
            )

        if noise <= self.tolerance and v["a"] < 0.25:  # it lacks even its own reward
            name = "the step at a time limit is never learned from"
            return _Symptom("TimeLimit", name, cure, keeps_starting_values=True)
        too_high = at_limit > gamma + 1.5 * self.tolerance
        if noise <= self.tolerance and too_high and not discount_in_doubt:
            name = "a time limit bootstraps from the observation before its step, or undiscounted"
            return _Symptom("TimeLimit", name, cure)
        return None

    def _terminal(self) -> _Symptom | None:
        """`a` has value from `b`. Any from the next episode would come through `z`, and be less."""
        v = self.values["Terminal"]
        from_final = v["a"] - max(v["z"], 0) > 1.5 * self.tolerance * min(v["b"], 1)
        if from_final and v["b"] > 0.5 and v["b"] - v["z"] > 0.3:
            cure = "Multiply the bootstrap by `1 - terminated`: nothing follows a terminal state."
            return _Symptom("Terminal", "a bootstrap from a terminal state", cure)
        return None

    def _filler(self) -> _Symptom | None:
        """`a` is worth less than `b`, as filler that pays nothing starts from it too."""
        v = self.values["Filler"]
        if v["b"] > 1 - self.tolerance and min(v["b"], 1) - v["a"] > 2 * self.tolerance:
            return _Symptom(
                "Filler",
                "autoreset filler is learned from",
                "In Gymnasium's default autoreset mode, the step after an ending only resets the "
                "env. Leave that row out of the loss and the buffer, or use same-step autoreset.",
            )
        return None


def _shown(name: str) -> list[str]:
    """Spell out a probe's script for a message."""
    lines = ["", f"  The probe {name} repeats these episodes, with the rewards in the arrows:"]
    for episode in dict.fromkeys(_SCRIPTS[name].split()):
        path = re.sub(r"(\d)", r" -\1-> ", episode.rstrip("!"))
        lines.append(f"    {path}, {'truncated' if episode.endswith('!') else 'terminated'}")
    return lines
