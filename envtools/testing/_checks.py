"""One-line tests of a user's n-step returns, GAE and streaming buffer."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable

from envtools._data import checks
from envtools.testing import _cases
from envtools.testing._cases import Case
from envtools.testing._diagnosis import diagnose
from envtools.testing._message import message
from envtools.testing._trials import Subject, Trial, guarded, run_buffer, run_function

__tracebackhide__ = __unittest = True  # a failure points at the user's test, not at this file


def check_nstep(fn: Callable[..., object], *, batched: bool = False, seed: int = 0) -> None:
    """Test a function for n-step targets. If it is wrong, raise an `AssertionError` that says how.

    Args:
        fn: Called as `fn(reward=, next_value=, terminated=, truncated=, gamma=, n=)` with float32
            and bool arrays of shape `[T]`, where `next_value[t]` is the value of what followed
            step `t`. It returns a target for each step, as a list, an array or a tensor.
        batched: The arrays are `[T, N]` instead, with a column for each env.
        seed: Picks the random cases.

    Examples:
        >>> def one_step(reward, next_value, terminated, truncated, gamma, n):
        ...     return reward + gamma * next_value * ~terminated
        >>> check_nstep(one_step)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: one_step is wrong: ...
    """
    _check_function(fn, gae=False, batched=batched, seed=seed)


def check_gae(fn: Callable[..., object], *, batched: bool = False, seed: int = 0) -> None:
    """Test a function for GAE. If it is wrong, raise an `AssertionError` that says how.

    Args:
        fn: Called as `fn(reward=, value=, next_value=, terminated=, truncated=, gamma=, lam=)`,
            as in `check_nstep`. It returns the advantages, not normalised.
        batched: The arrays are `[T, N]`, with a column for each env.
        seed: Picks the random cases.
    """
    _check_function(fn, gae=True, batched=batched, seed=seed)


def check_nstep_buffer(make_buffer: Callable[..., object], *, seed: int = 0) -> None:
    """Test a streaming n-step buffer. If it is wrong, raise an `AssertionError` that says how.

    Each step must come out once, by the time that its episode has ended and `n` more steps are in.

    Args:
        make_buffer: Called as `make_buffer(n=, gamma=)`. It returns an object with a method
            `add_step(obs, action, reward, next_obs, terminated, truncated)`, or that function
            itself. This returns the transitions now complete: `Transitions`, None, or a list of
            `(obs, action, reward, discount, next_obs)` tuples or of dicts with those keys.
        seed: Picks the random cases.
    """
    cases = _cases.one_lane(False, checks.integer("seed", seed, 0), follow=True)
    _check_signature("make_buffer", make_buffer, ["n", "gamma"])
    _check(make_buffer, guarded(functools.partial(run_buffer, make_buffer)), cases, ())


def _check_function(fn: Callable[..., object], gae: bool, batched: bool, seed: int) -> None:
    seed = checks.integer("seed", seed, 0)
    batched = checks.flag("batched", batched)
    sample = _cases.spelled(["."], 1, gae)
    _check_signature("fn", fn, [*sample.inputs, *sample.settings])
    subject = guarded(functools.partial(run_function, fn, batched))
    batches = _cases.several_lanes(gae, seed) if batched else ()
    _check(fn, subject, _cases.one_lane(gae, seed), batches)


def _check_signature(name: str, fn: object, keywords: list[str]) -> None:
    wanted = f"{name} must be a function that takes the keywords {', '.join(keywords)}"
    if not callable(fn):
        raise TypeError(f"{wanted}, got {checks.brief(fn)}")
    try:
        inspect.signature(fn).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise TypeError(f"{wanted}, but: {error}. A lambda can rename them") from None
    except ValueError:  # a built-in has no signature
        pass


def _check(fn: object, subject: Subject, cases: Iterable[Case], batches: Iterable[Case]) -> None:
    trials = [subject(case) for case in cases]
    if not any(trial.failed for trial in trials):
        trials += map(subject, batches)
    if failures := [trial for trial in trials if trial.failed]:
        worst = _shrunk(subject, min(failures, key=_size))
        name = getattr(fn, "__name__", "<")
        if name.startswith("<"):  # a lambda, or no name at all
            name = "The function"
        text = message(name, worst, diagnose(subject, worst, trials), trials)
        raise AssertionError(text) from worst.error


def _size(trial: Trial) -> tuple[int, int]:
    return trial.case.reward.size, int(trial.case.terminated.sum() + trial.case.truncated.sum())


def _shrunk(subject: Subject, trial: Trial) -> Trial:
    while True:
        smaller = map(subject, trial.case.smaller())
        found = next((t for t in smaller if t.failed and t.kind == trial.kind), None)
        if found is None:
            return trial
        trial = found
