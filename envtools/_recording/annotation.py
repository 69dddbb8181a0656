"""What the policy adds to a step: extras and recurrent state."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from envtools._data import checks, nest
from envtools._data.arrays import as_numpy
from envtools._data.nest import Nest
from envtools._data.spec import Shape, Spec, spec_of


class AnnotationSpec(NamedTuple):
    """What the annotation of every step looks like. A part that steps do not have is None."""

    extras: Spec | None = None
    state: Spec | None = None
    next_state: Spec | None = None

    def copy(self, extras: object, state: object, next_state: object) -> Annotation:
        """Check the policy's outputs for one step, and copy them."""
        if isinstance(extras, (dict, Mapping)) and not extras:
            extras = None
        return Annotation(
            _copy("extras", self.extras, extras),
            _copy("state", self.state, state),
            _copy("next_state", self.next_state, next_state),
            self,
        )


class Annotation(NamedTuple):
    """The policy's outputs for one step, checked against `spec`."""

    extras: Nest | None
    state: Nest | None
    next_state: Nest | None
    spec: AnnotationSpec


def annotation_spec(
    extras: object, state: object, next_state: object, lead: Shape, info_keys: Collection[str]
) -> AnnotationSpec:
    """Take from the first annotation the spec that all later ones must match."""
    if extras is not None and not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a dict, got {checks.brief(extras)}")
    if shared := [key for key in extras or () if key in info_keys]:
        raise ValueError(f"extras and info_keys both have {shared}; give the extras other names")
    if state is None and next_state is not None:
        raise ValueError("next_state was given without state; pass both, or state alone")
    lanes = lead or (1,)  # a state has a lane axis even in a single env
    return AnnotationSpec(
        spec_of("extras", extras, lead) if extras else None,
        None if state is None else spec_of("state", state, lanes),
        None if next_state is None else spec_of("next_state", state, lanes),
    )


def _copy(name: str, spec: Spec | None, value: object) -> Nest | None:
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


def with_lane_axis(state: object) -> Nest | None:
    """Give a single env's state its lane axis of 1, unless every array in it has one."""
    if state is None:
        return None
    converted = nest.apply(as_numpy, state)
    if all(leaf.shape[:1] == (1,) for leaf in nest.leaves(converted)):
        return converted
    return nest.apply(lambda leaf: leaf[None], converted)
