"""Reading chosen keys out of infos, in each of the forms in which infos arrive."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from envtools._data import checks
from envtools._data.arrays import as_numpy
from envtools._data.spec import ObjectSpec, owned

Path = tuple[str, ...]  # a key, and the keys below it where its value is a dict
Found = Iterator[tuple[Path, np.ndarray, np.ndarray]]  # a path, some lanes, and their values


def find(info: Any, key: str, lanes: np.ndarray, path: Path = ()) -> Found:
    """Yield what `lanes` report under `key`, from a vector env's dict or a list of dicts."""
    if isinstance(info, (list, tuple)):
        for lane in lanes:
            if key in info[lane]:
                for inner, value in _flattened(info[lane][key], (key,)):
                    yield inner, np.array([lane]), _typed(ObjectSpec(key, (1,)).convert([value]))
        return
    if key not in info:
        return
    if f"_{key}" in info:
        lanes = lanes[as_numpy(info[f"_{key}"])[lanes]]
    value = info[key]
    if isinstance(value, Mapping):
        for inner in value:
            if not (str(inner).startswith("_") and inner[1:] in value):  # not a mask
                yield from find(value, inner, lanes, (*path, key))
    elif len(lanes):
        array = as_numpy(value)
        if array.ndim == 0:
            raise ValueError(f"info[{key!r}] must hold a value for each lane, got {value!r}")
        yield (*path, key), lanes, _typed(array[lanes])


def only(info: Any, keys: Collection[str]) -> Any:
    """Return the part of a vector env's info that holds `keys` and their masks."""
    if isinstance(info, (list, tuple)):
        return [only(item, keys) for item in info]
    return {name: info[name] for key in keys for name in (key, f"_{key}") if name in info}


def _flattened(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(item, (*path, key))
    else:
        yield path, value


def _typed(values: np.ndarray) -> np.ndarray:
    """Unbox numbers and arrays, as Gymnasium leaves `np.bool_` boxed. Copy all else as objects."""
    if values.dtype.kind in "fiub":
        return values
    if all(isinstance(v, (int, float, np.number, np.bool_, np.ndarray)) for v in values):
        return np.array(values.tolist())
    return owned(values.astype(object))


def parse_info_keys(info_keys: Any) -> tuple[list[str], dict[str, Any]]:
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
    """The `[T, N, ...]` arrays of the chosen info keys, for the open chunk."""

    def __init__(self, info_keys: Any, length: int, num_lanes: int) -> None:
        self.keys, defaults = parse_info_keys(info_keys)
        self._shape = (length, num_lanes)
        self._defaults = {
            path: values
            for key in defaults
            for path, _, values in find([defaults], key, np.arange(1))
        }
        self._columns = {path: self._column(values) for path, values in self._defaults.items()}
        self._chosen = {path[0] for path in self._defaults if len(path) > 1}
        self._settled = False

    def write(self, row: int, valid: np.ndarray, sources: list[tuple[Any, np.ndarray]]) -> None:
        """Fill `row` for the `valid` lanes from `(info, lanes)` pairs. Later pairs win."""
        found = [f for info, lanes in sources for key in self.keys for f in find(info, key, lanes)]
        everyone = np.flatnonzero(valid)
        columns = dict(self._columns)
        missing: dict[Path, np.ndarray] = {path: valid.copy() for path in columns}
        for path, lanes, values in [(p, everyone, v) for p, v in self._defaults.items()] + found:
            if path not in columns:
                if len(path) > 1 and path[0] in self._chosen:
                    continue  # a dict as the default names the inner keys to record
                if self._settled:
                    raise ValueError(f"{_name(path)} was not there on earlier steps; {_ADVICE}")
                columns[path], missing[path] = self._column(values), valid.copy()
            column = columns[path]
            if values.shape[1:] != column.shape[2:]:
                raise ValueError(
                    f"{_name(path)} must keep its shape {column.shape[2:]}, got {values.shape[1:]}"
                )
            # A key that starts as 0 and goes on as 0.7 must not be rounded, nor an int8 wrap.
            floats = values.dtype.kind == column.dtype.kind == "f"
            if not floats and not np.can_cast(values.dtype, column.dtype):
                column = columns[path] = column.astype(np.result_type(values, column))
            column[row, lanes] = values
            missing[path][lanes] = False
        missing.update({(k,): valid for k in self.keys if all(k != p[0] for p in columns)})
        for path, lanes in missing.items():
            if lanes.any():
                raise KeyError(f"{_name(path)} is missing in lane {lanes.argmax()}; {_ADVICE}")
        self._columns, self._settled = columns, True

    def take(self) -> dict[str, Any]:
        """Hand over the columns as a nest, and start new ones."""
        extras: dict[str, Any] = {}
        for path, column in self._columns.items():
            parent = extras
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = column
        self._columns = {path: self._column(column[0]) for path, column in self._columns.items()}
        return extras

    def _column(self, values: np.ndarray) -> np.ndarray:
        return np.zeros(self._shape + values.shape[1:], values.dtype)


_ADVICE = "for a key that only some steps have, give a default, as in info_keys={'cost': 0.0}"


def _name(path: Path) -> str:
    return "info" + "".join(f"[{key!r}]" for key in path)
