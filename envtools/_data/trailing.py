"""Trailing axes: several values for each step, as from quantiles, an ensemble or many rewards."""

from __future__ import annotations

import numpy as np

Shape = tuple[int, ...]


def check(name: str, shape: Shape, lead: Shape) -> None:
    """Refuse values unless they are `[*lead, ...]`.

    One trailing axis of size 1 is refused too. It is what a critic's last layer leaves, and a
    result of that shape would broadcast against `[*lead]` arrays in a loss, with no error.
    """
    if shape == (*lead, 1):
        raise ValueError(
            f"{name} must have shape {lead}, got {shape}; drop the last axis with .squeeze(-1)"
        )
    if shape[: len(lead)] != lead:
        raise ValueError(f"{name} must have shape {lead}, got {shape}; further axes may follow")


def spread(array: np.ndarray, shape: Shape) -> np.ndarray:
    """View `array` as `shape`, by repeating it along the axes that it lacks at the end."""
    missing = len(shape) - array.ndim
    return np.broadcast_to(array.reshape(array.shape + (1,) * missing), shape)


def matched(name: str, array: np.ndarray, lead: Shape, shape: Shape) -> np.ndarray:
    """Spread rewards or discounts over values of `shape`, if that can mean only one thing."""
    if array.shape == shape:
        return array
    if shape == lead or array.shape[: len(lead)] != lead:
        hint = ""
        if array.shape == (*lead, 1):
            hint = "; drop the last axis with .squeeze(-1)"
        elif array.shape[: len(lead)] == lead:
            hint = "; the values must have each of its trailing axes"
        raise ValueError(f"{name} must have shape {lead}, got {array.shape}{hint}")

    own = array.shape[len(lead) :]
    theirs = shape[len(lead) :]
    places = [
        start
        for start in range(len(theirs) - len(own) + 1)
        if all(size in (1, theirs[start + i]) for i, size in enumerate(own))
    ]
    if 0 not in places:
        raise ValueError(
            f"{name} must have shape {lead}, or go on with the axes of the values, {shape}, "
            f"got {array.shape}; give it size 1 on each axis that it is the same along"
        )
    if len(places) > 1 and any(size > 1 for size in own):
        first = array.shape + (1,) * (len(theirs) - len(own))
        last = lead + (1,) * places[-1] + own
        last += (1,) * (len(shape) - len(last))
        raise ValueError(
            f"{name} of shape {array.shape} fits values of shape {shape} in more than one way; "
            f"reshape it to say which, such as {first} or {last}"
        )
    return spread(array, shape)
