"""What the policy adds to a step: extras and recurrent state."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from envtools._data import checks, nest
from envtools._data.arrays import as_numpy
from envtools._data.nest import Nest
from envtools._data.spec import Shape, Spec, spec_of


class Note(NamedTuple):
    """One step's annotation, or the specs of all of them. Any part may be None."""

    extras: Any = None
    state: Any = None
    next_state: Any = None


NO_NOTE = Note()


def note_specs(note: Note, lead: Shape, num_lanes: int, info_keys: Collection[str]) -> Note:
    """Take from the first note the specs that all later ones must match."""
    extras, state, next_state = note
    if extras is not None and not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a dict, got {checks.brief(extras)}")
    if shared := [key for key in extras or () if key in info_keys]:
        raise ValueError(f"extras and info_keys both have {shared}; give the extras other names")
    if state is None and next_state is not None:
        raise ValueError("next_state was given without state; pass both, or state alone")
    return Note(
        spec_of("extras", extras, lead) if extras else None,
        None if state is None else spec_of("state", state, (num_lanes,)),
        None if next_state is None else spec_of("next_state", state, (num_lanes,)),
    )


def checked_note(specs: Note, note: Note) -> Note:
    """Return a copy of `note` that fits `specs`."""
    extras = note.extras
    if isinstance(extras, (dict, Mapping)) and not extras:
        extras = None
    return Note(
        _checked("extras", specs.extras, extras),
        _checked("state", specs.state, note.state),
        _checked("next_state", specs.next_state, note.next_state),
    )


def _checked(name: str, spec: Spec | None, value: Any) -> Nest:
    if spec is None and value is None:
        return None
    if spec is None:
        raise ValueError(
            f"{name} must be given on every step or on none: earlier steps had none, "
            f"got {checks.brief(value)}"
        )
    if value is None:
        raise ValueError(
            f"{name} must be given on every step or on none: earlier steps had "
            f"{nest.describe(spec.zeros(), 0)}, and this one has none"
        )
    return spec.copy(value)


def with_lane_axis(state: Any) -> Any:
    """Give a single env's state its lane axis of 1, unless every array in it has one."""
    if state is None:
        return None
    state = nest.apply(as_numpy, state)
    if all(leaf.shape[:1] == (1,) for leaf in nest.leaves(state)):
        return state
    return nest.apply(lambda leaf: leaf[None], state)
