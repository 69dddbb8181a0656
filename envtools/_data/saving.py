"""What lets pickles and state dicts open in every later release: public names, and versions."""

from __future__ import annotations

import contextlib
import pkgutil
import struct
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

from envtools._data import checks

Self = TypeVar("Self", bound="StablePickle")


class PublicName:
    """Stands in a pickle for what lies at a public path, such as `"envtools:EpisodeScore"`.

    Pickle would name the private module that defines a class, which could then never move. Most
    classes inherit `StablePickle`. A named tuple or an exception uses this one itself:

        def __reduce__(self):
            return PublicName("envtools:EpisodeScore"), tuple(self)
    """

    def __init__(self, path: str) -> None:
        self._path = path

    def __reduce__(self) -> tuple[object, ...]:
        return pkgutil.resolve_name, (self._path,)

    def __call__(self, *args: object) -> object:
        return pkgutil.resolve_name(self._path)(*args)


class StablePickle:
    """Pickles under its class's name in `_public_module`, so that private modules are free to move.

    The state is the object's attributes. A class whose files must outlive a release writes a
    format with a version in `__getstate__`, and reads every version in `__setstate__`.
    """

    _public_module = "envtools"

    def __getstate__(self) -> object:
        return vars(self)

    def __setstate__(self, saved: Any) -> None:
        vars(self).update(saved)

    def __reduce__(self) -> tuple[object, ...]:
        kind = type(self)
        if not kind.__module__.startswith("envtools."):  # a user's subclass keeps its own name
            return object.__new__, (kind,), self.__getstate__()
        name = PublicName(f"{self._public_module}:{kind.__name__}")
        return object.__new__, (name,), self.__getstate__()

    def __copy__(self: Self) -> Self:
        # `copy.copy` would pass the `PublicName` to `object.__new__` as it is.
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin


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
    except (LookupError, TypeError, ValueError, AttributeError, struct.error) as error:
        raise ValueError(f"this state of a {kind} is damaged ({error!r})") from error
