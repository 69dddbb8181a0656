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
from envtools.testing import _faults, _names
from envtools.testing._cases import Case
from envtools.testing._conventions import Layout
from envtools.testing._faults import Fault

_FIELDS = ("obs", "action", "reward", "discount", "next_obs")


@dataclasses.dataclass(eq=False)
class Trial:
    """What came of a case: `[T, N]` numbers, a complaint about something else, or both."""

    case: Case
    actual: np.ndarray | None = None
    missing: np.ndarray | bool = False  # marks the rows that got no result
    excused: np.ndarray | bool = False  # marks those of them that a buffer may still hold
    complaint: str = ""
    fault: Fault | None = None
    error: Exception | None = None
    streamed: bool = False  # the numbers were worked out from a buffer's transitions

    @functools.cached_property
    def wrong(self) -> np.ndarray:
        return self.case.differs(self.actual, self.case.expected) & np.logical_not(self.excused)

    @property
    def failed(self) -> bool:
        return bool(self.complaint or self.wrong.any())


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


def run_function(layout: Layout, batched: bool, case: Case) -> Trial:
    result, changed = layout.call(case, batched)
    shape = case.reward.shape if batched else case.reward.shape[:1]
    try:
        actual = _numbers(result)
    except (TypeError, ValueError):
        raise _Complaint(f"It returned {checks.brief(result)}, not numbers.", None) from None
    short = actual.ndim > 0 and len(actual) < shape[0]
    if short and (actual.shape[1:] == shape[1:] or not len(actual)):
        return _too_few_rows(case, actual)
    if actual.shape == (2, *shape) and case.estimator == "gae":
        actual = _advantage_of_pair(case, actual)
    elif actual.shape != shape:
        raise _Complaint(f"It returned the shape {actual.shape}, not {shape}.", None)
    fault = _faults.IN_PLACE if changed else None
    return Trial(case, actual.reshape(case.reward.shape), complaint=changed, fault=fault)


def _advantage_of_pair(case: Case, pair: np.ndarray) -> np.ndarray:
    """Pick the advantages out of advantages and targets, which come in either order."""
    first, second = pair.reshape(2, *case.reward.shape)
    for advantage, target in ((first, second), (second, first)):
        if not case.differs(target, advantage + case.value).any():
            return advantage
    for advantage in (first, second):
        if not abs(advantage.mean()) > case.tolerance:  # it is normalised, which for one row is NaN
            return advantage
    raise _Complaint(
        "It returned two arrays, but neither is the other plus value. Return the advantage alone.",
        None,
    )


def _too_few_rows(case: Case, actual: np.ndarray) -> Trial:
    rows, lanes = case.reward.shape
    lost = rows - len(actual)
    n = case.n or 1
    complaint = f"It returned {len(actual)} of {rows} rows."
    if lost > n * (1 + case.ended.sum()):
        return Trial(case, complaint=complaint)
    if lost > n or (lost != n - 1 and case.ended[:-1].any()):  # which rows are left is unknown
        return Trial(case, complaint=complaint, fault=_faults.TAIL)
    padded = np.concatenate([actual.reshape(-1, lanes), np.full((lost, lanes), np.nan)])
    missing = np.indices(padded.shape)[0] >= len(actual)
    return Trial(case, padded, missing, complaint=complaint, fault=_faults.TAIL)


def _numbers(result: object) -> np.ndarray:
    if isinstance(result, (list, tuple)):  # whose items may be tensors that need gradients
        return np.array([_numbers(item) for item in result], np.float64)
    return checks.numeric("result", result).astype(np.float64)


def run_buffer(make_buffer: Callable[..., Any], convention: set[str], case: Case) -> Trial:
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
    trial = Trial(case, streamed=True)
    episode = step = 0
    for t in range(rows):
        obs = (episode, step)
        next_obs = (episode, step + 1)
        row_of[obs] = t
        value_of[obs] = case.value.item(t)
        value_of[next_obs] = case.next_value.item(t)
        flags = [case.terminated.item(t), case.truncated.item(t)]
        if "done" in convention:
            flags = [ended.item(t)]
        elif "masks" in convention:
            flags = [1.0 - ended.item(t)]
        obs_array = np.array(obs, np.float32)
        next_array = np.array(next_obs, np.float32)
        given = add(obs_array, t, case.reward.item(t), next_array, *flags)
        done = list(_transitions(given, convention, case.gamma ** (case.n or 1)))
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
                trial.complaint = f"At row {t} it gave out row {row} again."
                trial.fault = _faults.TWICE
                continue
            missing[row] = False
            actual[row] = reward + (discount * value_of[_key(last)] if discount else 0.0)
        step += 1
        if ended[t]:
            episode += 1
            step = 0
        # A buffer may wait for the episode's end, and may then give out just one step at a time.
        due[: t + 1] |= ended[t]
    due[max(0, rows - (case.n or 0)) :] = False
    trial.actual = actual[:, None]
    trial.missing = missing[:, None]
    trial.excused = (missing & ~due)[:, None]
    return trial


def _key(value: object) -> tuple[float, ...]:
    return () if value is None else tuple(as_numpy(value).ravel().tolist())


def _transitions(
    done: Any, convention: set[str], full_discount: float
) -> Iterator[tuple[object, object, float, float, object]]:
    if isinstance(done, Transitions):
        done = zip(*(getattr(done, name) for name in _FIELDS), strict=True)
    items = [] if done is None else list(done)  # outside `try`, as a generator runs here
    try:
        for item in items:
            fields = _fields(item, convention)
            if "discount" in fields:
                discount = as_numpy(fields["discount"]).item()
            elif "masks" in convention:
                discount = full_discount * as_numpy(fields["mask"]).item()
            else:
                discount = full_discount * (1 - as_numpy(fields["done"]).item())
            reward = as_numpy(fields["reward"]).item()
            yield fields["obs"], fields["action"], reward, discount, fields["next_obs"]
    except (KeyError, TypeError, ValueError):
        wanted = f"a list of ({', '.join(_FIELDS)})"
        raise _Complaint(f"It returned {checks.brief(done)}, not {wanted}.", None) from None


def _fields(item: Any, convention: set[str]) -> Mapping[str, object]:
    """Return the fields of one transition, by role."""
    flag = "mask" if "masks" in convention else "done"
    roles = (*_FIELDS, flag) if convention else _FIELDS
    if isinstance(item, Mapping):
        return {role: item[name] for role, name in _names.match(item, roles).items()}
    if all(hasattr(item, name) for name in _FIELDS):
        return {name: getattr(item, name) for name in _FIELDS}
    values = list(item)
    if convention and len(values) == len(_FIELDS) and len(_key(values[3])) != 1:
        return dict(zip(("obs", "action", "reward", "next_obs", flag), values, strict=True))
    return dict(zip(_FIELDS, values, strict=True))
