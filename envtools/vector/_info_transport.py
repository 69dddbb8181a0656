"""Getting infos out of a worker when some of their values do not survive pickling."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle


def pickled_apart(info: dict[Any, Any]) -> dict[Any, Any]:
    """Return a dict that unpickles as `info`, with a note in place of each value that cannot."""
    result: dict[Any, Any] = {}
    for key, value in info.items():
        if isinstance(value, dict):
            result[key] = pickled_apart(value)
        else:
            result[key] = _Parcel(key, value)
    return result


class _Parcel:
    """One value of an info, whose failure to travel stops no other."""

    def __init__(self, key: object, value: object) -> None:
        self._key = key
        self._value = value

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        kind = type(self._value).__name__
        try:
            return _open, (cloudpickle.dumps(self._value), self._key, kind)
        except Exception:
            return _note, (self._key, kind)


def _open(pickled: bytes, key: object, kind: str) -> object:
    try:
        return pickle.loads(pickled)
    except Exception:
        return _note(key, kind)


def _note(key: object, kind: str) -> str:
    note = f"<{kind} left in its worker>"
    warnings.warn(
        f"the info key {key!r} holds a value that does not survive pickling, so {note!r} takes "
        "its place; to read it, make it picklable or pass workers=0",
        RuntimeWarning,
        stacklevel=1,
    )
    return note
