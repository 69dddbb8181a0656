"""One-line tests of a user's returns, GAE and streaming buffer."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable

import numpy as np

from envtools._data import checks
from envtools.testing import _cases, _conventions, _message
from envtools.testing._cases import Case, Estimator
from envtools.testing._conventions import Convention, Layout
from envtools.testing._diagnosis import diagnose, lane_findings
from envtools.testing._trials import Subject, guarded, run_buffer, run_function

__tracebackhide__ = __unittest = True  # a failure points at the user's test, not at this file


def check_returns(
    fn: Callable[..., object],
    *,
    convention: Convention = None,
    one_episode: bool = False,
    batched: bool = False,
    seed: int = 0,
) -> None:
    """Test a function for discounted returns. If it is wrong, raise an `AssertionError`.

    Args:
        fn: Called as `fn(reward=, next_value=, terminated=, truncated=, gamma=)`, as in
            `check_nstep`. It returns each step's discounted rewards up to its episode's end, plus
            the discounted value at a time limit or the end of the data. It may take no value.
        convention: Another layout of the arguments, as in `check_gae`.
        one_episode: The data is a single episode, as in `check_gae`.
        batched: The arrays are `[T, N]`, with a column for each env.
        seed: Picks the random cases.

    Examples:
        >>> def rewards_to_go(rewards, last_value, gamma):
        ...     returns = [last_value]
        ...     for reward in rewards[::-1]:
        ...         returns.insert(0, reward + gamma * returns[0])
        ...     return returns[:-1]
        >>> check_returns(rewards_to_go, convention="last_value", one_episode=True)
    """
    _check_function(fn, "returns", convention, one_episode, batched, seed)


def check_nstep(
    fn: Callable[..., object],
    *,
    convention: Convention = None,
    one_episode: bool = False,
    batched: bool = False,
    seed: int = 0,
) -> None:
    """Test a function for n-step targets. If it is wrong, raise an `AssertionError` that says how.

    Args:
        fn: Called as `fn(reward=, next_value=, terminated=, truncated=, gamma=, n=)` with float32
            and bool arrays of shape `[T]`, where `next_value[t]` is the value of what followed
            step `t`. Other usual names work too, such as `rewards` or `n_steps`. It returns a
            target for each step, as a list, an array or a tensor.
        convention: Another layout of the arguments, as in `check_gae`.
        one_episode: The data is a single episode, as in `check_gae`.
        batched: The arrays are `[T, N]` instead, with a column for each env.
        seed: Picks the random cases.

    Examples:
        >>> def one_step(reward, next_value, terminated, truncated, gamma, n):
        ...     return reward + gamma * next_value * ~terminated
        >>> check_nstep(one_step)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: one_step is wrong: ...
    """
    _check_function(fn, "nstep", convention, one_episode, batched, seed)


def check_gae(
    fn: Callable[..., object],
    *,
    convention: Convention = None,
    one_episode: bool = False,
    batched: bool = False,
    seed: int = 0,
) -> None:
    """Test a function for GAE. If it is wrong, raise an `AssertionError` that says how.

    Where a convention cannot express a time limit, the check warns once, and tests the rest.

    Args:
        fn: Called as `fn(reward=, value=, next_value=, terminated=, truncated=, gamma=, lam=)`,
            as in `check_nstep`. It returns the advantages, not normalised, or a pair of
            them and the value targets.
        convention: Another layout of the arguments: one of these words, or a tuple of them.

            - `"done"`: one flag, `done`, for both kinds of ending.
            - `"masks"`: `mask`, which is 1 while an episode lasts and 0 at its last step.
            - `"discounts"`: `discount`, which is `gamma * mask`.
            - `"starts"`: the flag comes a row later, where an episode starts. It has `T + 1` rows,
              or `T` if `fn` takes the last as `last_done`. Alone, it is named `episode_start`.
            - `"T+1"`: `value` has `T + 1` rows, in place of `next_value`.
            - `"last_value"`: the value after the last row, in place of `next_value`.
            - `"torch"`: the arrays are tensors.
        one_episode: The data is a single episode, so only its last row has a flag. `fn` may then
            take no flags, and the last value is 0 after a termination.
        batched: The arrays are `[T, N]`, with a column for each env.
        seed: Picks the random cases.
    """
    _check_function(fn, "gae", convention, one_episode, batched, seed)


def check_nstep_buffer(
    make_buffer: Callable[..., object], *, convention: Convention = None, seed: int = 0
) -> None:
    """Test a streaming n-step buffer. If it is wrong, raise an `AssertionError` that says how.

    Each step must come out once, by the time that its episode has ended and `n` more steps are in.

    Args:
        make_buffer: Called as `make_buffer(n=, gamma=)`. It returns an object with a method
            `add_step(obs, action, reward, next_obs, terminated, truncated)`, or that function
            itself. This returns the transitions now complete: `Transitions`, None, or a list of
            `(obs, action, reward, discount, next_obs)` tuples or of dicts with those keys.
        convention: `"done"` or `"masks"`, if `add_step` takes one flag in place of the two. Its
            transitions may then be `(obs, action, reward, next_obs, flag)` too.
        seed: Picks the random cases.
    """
    cases: Iterable[Case] = _cases.one_lane("nstep", checks.integer("seed", seed, 0), follow=True)
    words = _conventions.parse(convention, _conventions.BUFFER_WORDS)
    _check_signature("make_buffer", make_buffer, ["n", "gamma"])
    limitation = ""
    if words:
        cases = _conventions.distinct(cases, _conventions.without_time_limits)
        limitation = _conventions.MERGED_FLAG
    subject = guarded(functools.partial(run_buffer, make_buffer, words))
    problem = _problem(make_buffer, subject, cases, (), lambda case: case.inputs)
    _message.conclude(problem, limitation, stacklevel=3)


def _check_function(
    fn: Callable[..., object],
    estimator: Estimator,
    convention: Convention,
    one_episode: bool,
    batched: bool,
    seed: int,
) -> None:
    seed = checks.integer("seed", seed, 0)
    batched = checks.flag("batched", batched)
    layout = Layout(fn, estimator, convention, checks.flag("one_episode", one_episode))
    run = guarded(functools.partial(run_function, layout, batched))
    cases = _conventions.distinct(_cases.one_lane(estimator, seed), layout.fit)
    batches = _cases.several_lanes(estimator, seed) if batched else ()
    problem = _problem(fn, lambda case: run(layout.fit(case)), cases, batches, layout.shown)
    _message.conclude(problem, layout.limitation, stacklevel=4)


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


def _problem(
    fn: object,
    subject: Subject,
    cases: Iterable[Case],
    batches: Iterable[Case],
    inputs: Callable[[Case], dict[str, np.ndarray]],
) -> _message.Problem | None:
    trials = [subject(case) for case in cases]
    findings = diagnose(subject, trials)
    wide = [subject(case) for case in batches]
    findings += lane_findings(subject, wide, findings)
    if not findings:
        return None
    text = _message.message(fn, findings, trials + wide, inputs)
    errors = (finding.example.error for finding in findings if finding.example.error)
    return _message.Problem(text, next(errors, None))
