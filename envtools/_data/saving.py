"""What the classes whose pickles must open in every later release have in common."""

from __future__ import annotations

import contextlib
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

from envtools._data import checks

Self = TypeVar("Self", bound="StablePickle")


class StablePickle:
    """Pickles under the public name `envtools.<class>`, so that private modules are free to move.

    A subclass writes its format in `__getstate__`, and reads every version in `__setstate__`.
    """

    def __getstate__(self) -> object:
        raise NotImplementedError

    def __setstate__(self, saved: Any) -> None:
        raise NotImplementedError

    def __reduce__(self) -> tuple[object, ...]:
        kind = type(self)
        if not kind.__module__.startswith("envtools."):  # a user's subclass keeps its own name
            return object.__new__, (kind,), self.__getstate__()
        return object.__new__, (_ByName(f"envtools:{kind.__name__}"),), self.__getstate__()

    def __copy__(self: Self) -> Self:
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin


class _ByName:
    """Unpickles as whatever is found at an import path."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __reduce__(self) -> tuple[object, ...]:
        return pkgutil.resolve_name, (self._path,)


class NewerFormatError(ValueError):
    """The data was saved by a later release."""


def check_version(what: str, found: int, newest: int) -> None:
    """Refuse data in a format that this release does not know yet."""
    if found > newest:
        raise NewerFormatError(
            f"{what} is in format {found}, and this envtools reads formats up to {newest}: "
            "upgrade envtools"
        )


# What `state_dict` gives: dicts, lists, numbers and text, which `torch.load` and JSON both take.
#
# By default `torch.load` refuses NumPy's arrays and numbers, so a state holds none.


StateDict: TypeAlias = dict[str, Any]


def new_state(kind: str, version: int, **fields: object) -> StateDict:
    """Label the fields of a state with the name of its class, and its version."""
    return {"format": f"envtools.{kind}", "version": version, **fields}


@contextlib.contextmanager
def reading(state: object, kind: str, newest: int) -> Iterator[StateDict]:
    """Check a state's label, and turn whatever goes wrong while it is read into one error."""
    label = state.get("format") if isinstance(state, Mapping) else None
    if not isinstance(state, Mapping) or label != f"envtools.{kind}":
        found = checks.brief(state) if label is None else f"that of {label}"
        raise ValueError(f"state must come from {kind}.state_dict(), got {found}")
    check_version(
        f"this state of a {kind}", checks.integer("version", state.get("version")), newest
    )
    try:
        yield dict(state)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"this state of a {kind} is damaged ({error!r})") from error
