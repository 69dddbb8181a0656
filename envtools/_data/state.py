"""What `state_dict` gives: dicts, lists, numbers and text, which `torch.load` and JSON both take.

By default `torch.load` refuses NumPy's arrays and numbers, so a state holds none.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from envtools._data import checks
from envtools._data.pickling import check_version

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
