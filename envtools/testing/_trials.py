"""Running a user's function or buffer on one case."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from envtools._data import checks
from envtools._data.arrays import as_numpy
from envtools._data.transitions import Transitions
from envtools.testing import _faults
from envtools.testing._cases import Case
from envtools.testing._faults import Fault

_FIELDS = ("obs", "action", "reward", "discount", "next_obs")


@dataclasses.dataclass
class Trial:
    """What came of a case: `[T, N]` numbers, or a complaint about something else."""

    case: Case
    actual: np.ndarray | None = None
    missing: np.ndarray | bool = False  # marks the rows that got no result
    excused: np.ndarray | bool = False  # marks those of them that a buffer may still hold
    complaint: str = ""
    fault: Fault | None = None
    error: Exception | None = None

    @functools.cached_property
    def wrong(self) -> np.ndarray:
        return self.case.differs(self.actual, self.case.expected) & np.logical_not(self.excused)

    @property
    def failed(self) -> bool:
        return bool(self.complaint or self.wrong.any())

    @property
    def kind(self) -> tuple[bool, bool, Fault | None]:
        return self.actual is None, self.error is None, self.fault


Subject = Callable[[Case], Trial]


class _Complaint(Exception):
    pass


def guarded(run: Callable[[Case], Trial]) -> Subject:
    def subject(case: Case) -> Trial:
        try:
            return run(case)
        except _Complaint as complaint:
            text, fault = complaint.args
            return Trial(case, complaint=text, fault=fault)
        except Exception as error:
            return Trial(case, complaint=f"It raised {error!r}.", error=error)

    return subject


def run_function(fn: Callable[..., object], batched: bool, case: Case) -> Trial:
    originals = {name: x if batched else x[:, 0] for name, x in case.inputs.items()}
    given = {name: x.copy() for name, x in originals.items()}
    result = fn(**given, **case.settings)
    for name, x in given.items():
        if not np.array_equal(x, originals[name]):
            raise _Complaint(f"It changed {name} to {x.tolist()}.", _faults.IN_PLACE)
    shape = originals["reward"].shape
    try:
        actual = _numbers(result)
    except (TypeError, ValueError):
        raise _Complaint(f"It returned {checks.brief(result)}, not numbers.", None) from None
    short = actual.ndim > 0 and len(actual) < shape[0]
    if short and (actual.shape[1:] == shape[1:] or not len(actual)):
        tails = (case.n or 1) * (1 + case.ended.sum())
        fault = _faults.TAIL if shape[0] - len(actual) <= tails else None
        raise _Complaint(f"It returned {len(actual)} of {shape[0]} rows.", fault)
    if actual.shape != shape:
        hint = " Return the advantage alone." if actual.shape == (2, *shape) and not case.n else ""
        raise _Complaint(f"It returned the shape {actual.shape}, not {shape}.{hint}", None)
    return Trial(case, actual.reshape(case.reward.shape))


def _numbers(result: object) -> np.ndarray:
    if isinstance(result, (list, tuple)):  # whose items may be tensors that need gradients
        return np.array([_numbers(item) for item in result], np.float64)
    return checks.numeric("result", result).astype(np.float64)


def run_buffer(make_buffer: Callable[..., Any], case: Case) -> Trial:
    """Stream the case through a new buffer, and work out the target of each transition."""
    buffer = make_buffer(**case.settings)
    add = getattr(buffer, "add_step", buffer)
    ended = case.ended[:, 0]
    rows = len(case.reward)
    actual = np.full(rows, np.nan)
    missing = np.ones(rows, bool)
    due = np.zeros(rows, bool)
    row_of: dict[tuple[float, ...], int] = {}
    value_of: dict[tuple[float, ...], float] = {}
    episode = step = 0
    for t in range(rows):
        obs = (episode, step)
        next_obs = (episode, step + 1)
        row_of[obs] = t
        value_of[obs] = case.value.item(t)
        value_of[next_obs] = case.next_value.item(t)
        flags = case.terminated.item(t), case.truncated.item(t)
        obs_array = np.array(obs, np.float32)
        next_array = np.array(next_obs, np.float32)
        done = list(_transitions(add(obs_array, t, case.reward.item(t), next_array, *flags)))
        if (_key(obs_array), _key(next_array)) != (obs, next_obs):
            raise _Complaint(f"At row {t} it changed obs or next_obs.", _faults.IN_PLACE)
        for first, action, reward, discount, last in done:
            row = row_of.get(_key(first))
            if row is None or _key(action) != (row,) or (discount and _key(last) not in value_of):
                raise _Complaint(
                    f"At row {t} it gave obs={first}, action={action}, next_obs={last}. But an "
                    "observation is [episode, step], and an action is the number of its row.",
                    None,
                )
            if not missing[row]:
                raise _Complaint(f"At row {t} it gave out row {row} again.", _faults.TWICE)
            missing[row] = False
            actual[row] = reward + (discount * value_of[_key(last)] if discount else 0.0)
        step += 1
        if ended[t]:
            episode += 1
            step = 0
        # A buffer may wait for the episode's end, and may then give out just one step at a time.
        due[: t + 1] |= ended[t]
    due[max(0, rows - (case.n or 0)) :] = False
    return Trial(case, actual[:, None], missing[:, None], (missing & ~due)[:, None])


def _key(value: object) -> tuple[float, ...]:
    return () if value is None else tuple(as_numpy(value).ravel().tolist())


def _transitions(done: Any) -> Iterator[tuple[object, object, float, float, object]]:
    if isinstance(done, Transitions):
        done = zip(*(getattr(done, name) for name in _FIELDS), strict=True)
    items = [] if done is None else list(done)  # outside `try`, as a generator runs here
    try:
        for item in items:
            if isinstance(item, Mapping):
                item = [item[name] for name in _FIELDS]
            elif all(hasattr(item, name) for name in _FIELDS):
                item = [getattr(item, name) for name in _FIELDS]
            obs, action, reward, discount, next_obs = item
            yield obs, action, as_numpy(reward).item(), as_numpy(discount).item(), next_obs
    except (KeyError, TypeError, ValueError):
        wanted = f"a list of ({', '.join(_FIELDS)})"
        raise _Complaint(f"It returned {checks.brief(done)}, not {wanted}.", None) from None
