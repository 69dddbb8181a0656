"""Reading what a user's replay buffer returns from `sample`, in whatever form."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from envtools._data import checks
from envtools._data.arrays import as_numpy
from envtools.testing import _names

Columns = dict[str, np.ndarray]  # [B, 2] observations, and [B] numbers

_BASIC = ("obs", "action", "reward", "next_obs")
_ENDINGS = ("done", "terminated", "truncated", "mask", "discount", "n")


class UnreadableError(Exception):
    """A sample is in no known form."""


class Sampled(NamedTuple):
    """One sampled transition, whose target is `reward + discount * V(next_obs)`."""

    obs: tuple[float, ...]
    action: float
    reward: float
    discount: float
    next_obs: tuple[float, ...]


def columns(batch: object) -> Columns:
    """Return a batch's columns by role. Further ones without a name are "0", "1" and so on."""
    try:
        found = _columns(batch)
        if len({len(x) for x in found.values()}) > 1 or not len(found["obs"]):
            raise ValueError("the columns are empty or unequal")
    except (IndexError, KeyError, TypeError, ValueError):
        raise UnreadableError(
            f"sample returned {checks.brief(batch)}. It must give obs, action, reward, next_obs "
            "and a done, mask or discount: as a tuple, dict or object of batches, or as rows."
        ) from None
    return found


def _columns(batch: Any) -> Columns:
    named = _named(batch)
    if named:
        return {role: _column(role, x) for role, x in named.items()}
    items = list(batch.values() if isinstance(batch, Mapping) else batch)
    if _is_record(items[0]):
        if not all(map(_is_record, items)):  # a batch, and then its indices or weights
            return _columns(items[0])
        rows = [_named(item) or {str(i): x for i, x in enumerate(item)} for item in items]
        joined = {key: [row[key] for row in rows] for key in rows[0]}
        return _columns(joined)
    if isinstance(items[0], (list, tuple)) and _is_record(items[0][0]):
        return _columns(items[0])

    # Without names, observations are known by their width, and the rest by the usual order.
    arrays = [_array(item) for item in items if item is not None]
    wide = [x for x in arrays if x.size == 2 * len(x)]
    narrow = [x.ravel() for x in arrays if x.size == len(x)]
    found: Columns = {"obs": wide[0].reshape(-1, 2), "next_obs": wide[1].reshape(-1, 2)}
    found |= {"action": narrow[0], "reward": narrow[1]}
    return found | {str(place): x for place, x in enumerate(narrow[2:])}


def _named(item: Any) -> dict[str, object]:
    """Return the fields by role, or {} if their names do not cover a transition."""
    if isinstance(item, np.ndarray) and item.dtype.names:
        item = {name: item[name] for name in item.dtype.names}
    if isinstance(item, np.ndarray) or type(item) in (list, tuple):
        return {}
    keyed = hasattr(item, "keys")
    found = _roles(tuple(item.keys() if keyed else getattr(item, "_fields", None) or dir(item)))
    if not all(role in found for role in _BASIC):
        return {}
    fields = {role: item[name] if keyed else getattr(item, name) for role, name in found.items()}
    return {role: x for role, x in fields.items() if x is not None or role == "next_obs"}


@functools.lru_cache(maxsize=16)  # every row of every sample asks
def _roles(names: tuple[object, ...]) -> dict[str, str]:
    public = [name for name in names if isinstance(name, str) and not name.startswith("_")]
    return _names.match(public, _BASIC + _ENDINGS)


def _is_record(item: object) -> bool:
    """Say whether this holds a transition's several fields, and not one field of many."""
    if isinstance(item, (list, tuple)) and not _named(item):
        if any(isinstance(x, (list, tuple)) and _is_record(x) for x in item):
            return False
        return len({_array(x).size for x in item if x is not None}) > 1
    return not hasattr(item, "shape") and bool(_named(item))


def _array(value: object) -> np.ndarray:
    if isinstance(value, (list, tuple)):
        # None may stand for the observation after a termination.
        rows = [np.full(2, np.nan) if x is None else _array(x).ravel() for x in value]
        return np.array(rows)
    return np.atleast_1d(as_numpy(value)).astype(np.float64)


def _column(role: str, value: object) -> np.ndarray:
    array = _array(value)
    return array.reshape(-1, 2) if role.endswith("obs") else array.ravel()


def meanings(sample: Columns) -> dict[str, str]:
    """Map each role to the column that has it, judging by a sample in which no episode ends."""
    for role, ended in (("done", 1), ("terminated", 1), ("mask", 0)):
        if role in sample and (sample[role] == ended).all():
            raise UnreadableError(
                f"The sampled {role} is {ended} in mid-episode, so it looks inverted. A done is 1 "
                "where an episode ends, and a mask is 0 there."
            )
    steps = sample["next_obs"][:, 1] - sample["obs"][:, 1]
    roles = {role: role for role in _ENDINGS if role in sample and role not in ("mask", "discount")}
    for name, column in sample.items():
        if name in _BASIC or name in roles:
            continue
        # Most rows decide, since a faulty buffer spoils some.
        usual = np.median(column)
        first = not roles.keys() & {"done", "terminated", "mask", "discount"}
        if usual == 0 and name.isdigit():
            roles.setdefault("truncated" if "done" in roles else "done", name)
        elif usual == 1 and (first or not name.isdigit()):
            roles.setdefault("mask", name)
        elif 0 < usual < 1 and (first or not name.isdigit() or _is_a_power(column, steps)):
            roles.setdefault("discount", name)
        elif name.isdigit() and usual > 1 and np.array_equal(column, steps):
            roles.setdefault("n", name)
    return roles


def _is_a_power(column: np.ndarray, steps: np.ndarray) -> bool:
    """Tell discounts from importance weights, which differ among windows of one length."""
    usual = np.sort(steps)[len(steps) // 2]
    return len(set(column[steps == usual])) == 1


def rows(
    sample: Columns, roles: Mapping[str, str], gamma: float, n: int, keeps_both_flags: bool
) -> Iterator[Sampled]:
    """Yield each row, with the discount that a learner would make of its columns."""
    given = {role: sample[name] for role, name in roles.items()}
    discount = given.get("discount", gamma ** given.get("n", np.full(len(sample["obs"]), n)))
    if "terminated" in given:
        discount = discount * (1 - given["terminated"])
    elif "mask" in given:
        discount = discount * given["mask"]
    elif "done" in given:
        ended = given["done"]
        # Two flags without names are as `add` took them.
        if "truncated" in given and not (keeps_both_flags and roles["done"].isdigit()):
            ended = ended * (1 - given["truncated"])
        discount = discount * (1 - ended)
    elif "discount" not in given:  # a next_obs of None is the only mark of a termination
        discount = discount * ~np.isnan(sample["next_obs"][:, 0])
    arrays = (sample["obs"], sample["action"], sample["reward"], discount, sample["next_obs"])
    lists = (np.nan_to_num(x, nan=-1).tolist() for x in arrays)
    for obs, action, reward, weight, next_obs in zip(*lists, strict=True):
        yield Sampled(tuple(obs), action, reward, weight, tuple(next_obs))
