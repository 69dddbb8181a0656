"""Argument checks. Each message holds the argument's name, its value and what would work.

A check that converts returns the value to use: `length = checks.integer("length", length)`. The
wrong kind of thing is a TypeError, and the right kind with a wrong value a ValueError.
"""

from __future__ import annotations

import importlib
import numbers
import typing
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol, SupportsFloat, TypeAlias

import numpy as np

from envtools._data.arrays import as_numpy


class SupportsArray(Protocol):
    """An array of NumPy, torch or JAX."""

    def __array__(self) -> np.ndarray: ...


# What `numeric` takes as `[T, ...]`. Unlike `ArrayLike`, it leaves out text and scalars.
_Row: TypeAlias = SupportsFloat | Sequence[SupportsFloat] | Sequence[Sequence[SupportsFloat]]
Numbers: TypeAlias = SupportsArray | Sequence[_Row]


def integer(name: str, value: object, low: int = 1, high: int | None = None) -> int:
    """Return `value` as an int in `[low, high]`. A whole float, such as `1e6`, counts as one."""
    number = value if type(value) is int else _number(value)
    if number is None or not (low <= number and (high is None or number <= high)) or number % 1:
        kind = TypeError if number is None else ValueError
        limits = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise kind(f"{name} must be an integer {limits}, got {value!r}")
    return int(number)


def real(name: str, value: object, low: float = 0.0, high: float = 1.0) -> float:
    """Return `value` as a float in `[low, high]`."""
    number = value if type(value) is float else _number(value)
    if number is None or not low <= number <= high:
        kind = TypeError if number is None else ValueError
        raise kind(f"{name} must be a number from {low:g} to {high:g}, got {value!r}")
    return float(number)


def _number(value: Any) -> float | None:
    """Return Python's, NumPy's or torch's real number as Python's, and anything else as None."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return typing.cast(float, value)


def seed(value: object) -> int | None:
    """Return a seed as a Python int, or None."""
    return None if value is None else integer("seed", value, low=0)


def seconds(name: str, value: object) -> float | None:
    """Return a time limit as a positive float, or None for no limit."""
    if value is None:
        return None
    number = _number(value)
    if number is None or not number > 0:
        kind = TypeError if number is None else ValueError
        raise kind(f"{name} must be a positive number of seconds, or None, got {value!r}")
    return float(number)


def instance(name: str, value: object, kind: Any, wanted: str) -> None:
    """Raise "`name` must be `wanted`, got `value`" as a TypeError, unless `value` is a `kind`."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, got {brief(value)}")


def function(name: str, value: object, wanted: str = "a function") -> None:
    """Raise the same unless `value` can be called."""
    instance(name, value, Callable, wanted)


def holds(name: str, value: object, condition: object, wanted: str) -> None:
    """Raise the same as a ValueError, unless `condition` is true."""
    if not condition:
        raise ValueError(f"{name} must be {wanted}, got {brief(value)}")


def choice(name: str, value: object, options: tuple[str | None, ...]) -> None:
    """Refuse anything but one of the `options`."""
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, got {value!r}")


def callable_or_none(name: str, value: object) -> None:
    """Refuse anything but a function or None."""
    if value is not None:
        function(name, value, "a function or None")


def numeric(name: str, value: object, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Return `value` as an array of real numbers, of exactly `shape` if that is given."""
    try:
        array = as_numpy(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array, got {brief(value)}") from error
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, got {brief(value)}")
    if shape is not None and array.shape != shape:
        hint = "; drop the last axis with .squeeze(-1)" if array.shape == (*shape, 1) else ""
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}{hint}")
    return array


def trailing_axes(name: str, shape: tuple[int, ...], lead: tuple[int, ...]) -> None:
    """Refuse values unless they are `[*lead, ...]`, as quantiles or an ensemble's values are.

    One trailing axis of size 1 is refused too. It is what a critic's last layer leaves, and a
    result of that shape would broadcast against `[*lead]` arrays in a loss, with no error.
    """
    if shape == (*lead, 1) or shape[: len(lead)] != lead:
        hint = "drop the last axis with .squeeze(-1)" if shape == (*lead, 1) else "axes may follow"
        raise ValueError(f"{name} must have shape {lead}, got {shape}; {hint}")


def cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert to `dtype`. Floats may be rounded; integers and flags must keep their values."""
    if array.dtype == dtype:
        return array
    if array.dtype.hasobject:  # NumPy would turn None into NaN
        raise TypeError(f"{name} must hold real numbers, got {brief(array)}")
    if dtype.kind == "f" or np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    with np.errstate(invalid="ignore"):
        result = array.astype(dtype)
    changed = result != array
    if changed.any():
        wanted = "True, False, 0 or 1" if dtype.kind == "b" else f"whole numbers that fit {dtype}"
        raise ValueError(f"{name} must hold {wanted}, got {array[changed].flat[0]} ({array.dtype})")
    return result


def flags(name: str, value: object, shape: tuple[int, ...]) -> np.ndarray:
    """Return `value` as a bool array of exactly `shape`."""
    return cast(name, numeric(name, value, shape), np.dtype(bool))


def flag(name: str, value: Any) -> bool:
    """Return a switch as a bool. Text such as "no" is refused, as it would count as true."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, numbers.Real) or number not in (0, 1):
        kind = ValueError if isinstance(number, numbers.Real) else TypeError
        raise kind(f"{name} must be True or False, got {brief(value)}")
    return bool(number)


def brief(value: object) -> str:
    """Show a value on one short line."""
    text = " ".join(repr(value).split())
    return text if len(text) <= 80 else text[:77] + "..."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this part of envtools needs {module}, from the '{extra}' extra: "
            f'run pip install ".[{extra}]" in the envtools checkout'
        ) from error
