"""What the classes whose pickles must open in every later release have in common."""

from __future__ import annotations

import pkgutil
from typing import Any, TypeVar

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
