"""Infos, in each of the forms in which they arrive: merging, splitting and reading chosen keys."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from envtools._data import checks
from envtools._data.arrays import as_numpy
from envtools._data.spec import owned

# A vector env's info: a dict of batches, each perhaps with a mask under "_key", or a dict a lane.
Info: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]
InfoSource: TypeAlias = tuple[Info, np.ndarray]  # an info, and the lanes to read from it
InfoKeys: TypeAlias = Iterable[str] | Mapping[str, object]  # keys, or keys and their defaults
Path: TypeAlias = tuple[str, ...]  # a key, and the keys below it where its value is a dict
Found: TypeAlias = tuple[Path, np.ndarray, np.ndarray]  # a path, `[K]` lanes and their values

_NUMBERS = (int, float, np.number, np.bool_)
_DTYPES = {float: np.dtype(float), int: np.dtype(int), bool: np.dtype(bool)}
_ADVICE = "for a key that only some steps have, give a default, as in info_keys={'cost': 0.0}"


def add_info(merged: dict[Any, Any], info: dict[Any, Any], lane: int, num_lanes: int) -> None:
    """Add the `info` of one lane to `merged`, whatever it holds.

    The result is Gymnasium's wherever that keeps the values: a column for each key, with a mask
    under `_key`. A column whose values have no common shape or dtype holds them as objects.
    """
    for key, value in info.items():
        mask_key = f"_{key}"
        if mask_key.startswith("__") and mask_key[2:] in merged:
            continue  # the name is taken by another key's mask
        column: Any = merged.get(key)  # an array, or a dict of columns
        if column is None:
            column = merged[key] = _new_column(key, value, num_lanes)
            # The mask takes its name even from a key `_key` that came first.
            if merged.pop(f"_{mask_key}", None) is not None or mask_key not in merged:
                merged[mask_key] = np.zeros(num_lanes, bool)
        mask = merged[mask_key]
        if type(column) is dict:
            if isinstance(value, dict):
                add_info(column, value, lane, num_lanes)
                mask[lane] = True
                continue
            column = merged[key] = _as_objects(split_infos(column, num_lanes), mask)
        elif column.ndim > 1 or column.dtype is not _DTYPES.get(type(value)):
            column = merged[key] = _widened(column, value, mask)
        try:
            column[lane] = value
        except OverflowError:  # a Python integer beyond 64 bits
            column = merged[key] = _as_objects(column, mask)
            column[lane] = value
        mask[lane] = True


def _new_column(key: object, value: object, num_lanes: int) -> np.ndarray | dict[Any, Any]:
    """Return an empty column for the likes of `value`."""
    if key != "final_obs":  # which Gymnasium never batches
        if isinstance(value, dict):
            return {}
        if type(value) in _DTYPES or isinstance(value, np.number):
            return np.zeros(num_lanes, np.dtype(type(value)))
        if isinstance(value, np.ndarray):
            return np.zeros((num_lanes, *value.shape), value.dtype)
    return np.full(num_lanes, None)


def _widened(column: np.ndarray, value: Any, mask: np.ndarray) -> np.ndarray:
    """Return `column` in a form that holds `value` too, so that 0.7 after 0 is not rounded."""
    if column.ndim == 1 and column.dtype.hasobject:
        return column
    array = value
    if not isinstance(value, (np.ndarray, np.generic)):
        items = value if isinstance(value, (list, tuple)) else [value]
        if not all(isinstance(item, _NUMBERS) for item in items):
            return _as_objects(column, mask)
        array = np.asarray(value)
    if array.shape == column.shape[1:]:
        if array.dtype == column.dtype or array.dtype.kind == column.dtype.kind == "f":
            return column
        if array.dtype.kind in "fiub" and column.dtype.kind in "fiub":
            return column.astype(np.result_type(column.dtype, array.dtype), copy=False)
    return _as_objects(column, mask)


def _as_objects(values: np.ndarray | list[dict[str, Any]], mask: np.ndarray) -> np.ndarray:
    """Return a column of objects, with the `values` of the lanes of `mask` and None elsewhere."""
    column = np.full(len(mask), None)
    for lane in mask.nonzero()[0].tolist():
        column[lane] = values[lane]
    return column


def add_lane_info(
    num_lanes: int, merged: dict[str, Any], info: dict[str, Any], lane: int
) -> dict[str, Any]:
    """Take the place of `_add_info` in Gymnasium's `SyncVectorEnv` and `AsyncVectorEnv`.

    Theirs rounds a value to the type of the first lane's. And a same-step `SyncVectorEnv` calls it
    between an episode's last step and the reset, the one moment to copy the final observation.
    """
    if "final_obs" in info:
        info = {**info, "final_obs": copy.deepcopy(info["final_obs"])}
    add_info(merged, info, lane, num_lanes)
    return merged


def split_infos(info: Info, num_lanes: int, without: Collection[str] = ()) -> list[dict[str, Any]]:
    """Turn a vector env's info into one new dict for each lane, less the keys in `without`."""
    if not isinstance(info, (dict, Mapping)):
        return [{key: item[key] for key in item or () if key not in without} for item in info]
    result: list[dict[str, Any]] = [{} for _ in range(num_lanes)]
    for key, values in info.items():
        if key in without or _is_mask(key, info):
            continue
        if isinstance(values, Mapping):
            values = split_infos(values, num_lanes)
        elif not (isinstance(values, (list, tuple)) or np.ndim(values)) or len(values) != num_lanes:
            values = [values] * num_lanes  # one value for the whole batch
        mask = info.get(f"_{key}")
        lanes = range(num_lanes) if mask is None else np.flatnonzero(as_numpy(mask)).tolist()
        for lane in lanes:
            result[lane][key] = values[lane]
    return result


def only(info: Info, keys: Collection[str]) -> Info:
    """Return the part of a vector env's info that holds `keys` and their masks."""
    if not isinstance(info, Mapping):
        return [{key: item[key] for key in keys if key in item} for item in info]
    return {name: info[name] for key in keys for name in (key, f"_{key}") if name in info}


def _is_mask(key: object, info: Mapping[str, Any]) -> bool:
    """Tell whether `key` is Gymnasium's `_name`, which says which lanes have reported `name`."""
    return isinstance(key, str) and key.startswith("_") and key[1:] in info


def _find(info: Info, key: str, lanes: np.ndarray, path: Path = ()) -> Iterator[Found]:
    """Yield what `lanes` report under `key`: one item, or one for each leaf of a nested dict."""
    if not isinstance(info, (dict, Mapping)):
        for lane in lanes:
            if key in info[lane]:
                for inner, values in _leaves(info[lane][key], (key,)):
                    yield inner, np.array([lane]), values
        return
    if key not in info:
        return
    if f"_{key}" in info:
        lanes = lanes[as_numpy(info[f"_{key}"])[lanes]]
    value = info[key]
    if isinstance(value, Mapping):
        for inner_key in value:
            if not _is_mask(inner_key, value):
                yield from _find(value, inner_key, lanes, (*path, key))
    elif len(lanes):
        array = as_numpy(value)
        if array.ndim == 0:
            raise ValueError(f"info[{key!r}] must hold a value for each lane, got {value!r}")
        yield ((*path, key), lanes, _typed(array[lanes]))


def _leaves(value: object, path: Path = ()) -> Iterator[tuple[Path, np.ndarray]]:
    """Yield the leaves of one lane's nested dicts, each with its path and as a batch of one."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    else:
        yield path, _typed(np.fromiter([value], object))


def _typed(values: np.ndarray) -> np.ndarray:
    """Unbox numbers and arrays, as Gymnasium leaves `np.bool_` boxed. Copy all else as objects."""
    if values.dtype.kind in "fiub":
        return values
    if all(isinstance(v, (int, float, np.number, np.bool_, np.ndarray)) for v in values):
        return np.array(values.tolist())
    return owned(values.astype(object))


def parse_info_keys(info_keys: object) -> tuple[list[str], dict[str, Any]]:
    """Return the keys, and the defaults of those that have one."""
    if isinstance(info_keys, Iterable) and not isinstance(info_keys, str):
        keys = list(info_keys)
        if all(isinstance(key, str) for key in keys):
            return keys, dict(info_keys) if isinstance(info_keys, Mapping) else {}
    raise TypeError(
        "info_keys must be a list of keys, such as ['lives'], or a dict of keys and their "
        f"defaults, got {checks.brief(info_keys)}"
    )


class InfoColumns:
    """The `[T, N, ...]` arrays of the chosen info keys, for one chunk.

    The defaults and the first step settle which columns there are. After that, each real step must
    fill every column that has no default. A column's dtype may widen, but its shape is fixed.

    Attributes:
        keys: The chosen keys.
    """

    def __init__(self, info_keys: InfoKeys, length: int, num_lanes: int) -> None:
        self.keys, defaults = parse_info_keys(info_keys)
        self._shape = (length, num_lanes)
        self._defaults = dict(_leaves(defaults))
        self._columns = {path: self._column(values) for path, values in self._defaults.items()}
        # A dict as a key's default names the inner keys to record, and the others are left out.
        self._picked = {path[0] for path in self._defaults if len(path) > 1}
        self._settled = False  # a step has shown which columns there are

    def write(self, row: int, valid: np.ndarray, sources: list[InfoSource]) -> None:
        """Fill `row` for the lanes of the mask `valid`. Of two sources, the later one wins."""
        found = [(path, valid.nonzero()[0], x) for path, x in self._defaults.items()]
        for info, lanes in sources:
            for key in self.keys:
                found += _find(info, key, lanes)
        columns = dict(self._columns)  # a step that is refused must add no column
        missing = {path: valid.copy() for path in columns}
        for path, lanes, values in found:
            if path not in columns:
                if len(path) > 1 and path[0] in self._picked:
                    continue
                if self._settled:
                    raise ValueError(f"{_name(path)} was not there on earlier steps; {_ADVICE}")
                columns[path] = self._column(values)
                missing[path] = valid.copy()
            column = columns[path]
            if values.shape[1:] != column.shape[2:]:
                raise ValueError(
                    f"{_name(path)} must keep its shape {column.shape[2:]}, got {values.shape[1:]}"
                )
            both_floats = values.dtype.kind == column.dtype.kind == "f"
            if not (both_floats or np.can_cast(values.dtype, column.dtype)):  # as 0.7 after 0
                columns[path] = column.astype(np.result_type(values, column))
            columns[path][row, lanes] = values
            missing[path][lanes] = False
        reported = {path[0] for path in columns}
        missing.update({(key,): valid for key in self.keys if key not in reported})
        for path, mask in missing.items():
            if mask.any():
                raise KeyError(f"{_name(path)} is missing in lane {mask.argmax()}; {_ADVICE}")
        self._columns = columns
        self._settled = True

    def as_extras(self) -> dict[str, Any]:
        """Return the columns, nested as they are in the info."""
        extras: dict[str, Any] = {}
        for path, column in self._columns.items():
            parent = extras
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = column
        return extras

    def renewed(self) -> InfoColumns:
        """Return empty columns of the same kinds, for the next chunk."""
        if not self.keys:
            return self
        result = copy.copy(self)
        result._columns = {path: self._column(old[0]) for path, old in self._columns.items()}
        return result

    def _column(self, values: np.ndarray) -> np.ndarray:
        """Return an empty column for the likes of `[K, ...]` values."""
        return np.zeros(self._shape + values.shape[1:], values.dtype)


def _name(path: Path) -> str:
    return "info" + "".join(f"[{key!r}]" for key in path)
