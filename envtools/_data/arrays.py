"""Operations that work on NumPy arrays and torch tensors alike, without importing torch."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

# What the arrays of a `Chunk` or `Transitions` are: NumPy's, or tensors after `to_torch`.
if TYPE_CHECKING:
    import typing_extensions

    Array = typing_extensions.TypeVar("Array", default=np.ndarray)
else:
    Array = TypeVar("Array")


def is_tensor(value: object) -> bool:
    """Tell whether `value` is a torch tensor. If torch was never imported, it cannot be one."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_numpy(value: Any) -> np.ndarray:
    """Return `value` as an array, sharing its memory where possible.

    NumPy has no bfloat16, so that of torch or JAX becomes float32, which holds it exactly.
    """
    if type(value) is not np.ndarray:
        if is_tensor(value):
            if value.dtype is sys.modules["torch"].bfloat16:
                value = value.float()
            return value.numpy(force=True)
        value = np.asarray(value)
    if value.dtype.kind == "V" and value.dtype.name == "bfloat16":  # `name` alone is slow
        return value.astype(np.float32)
    return value


def like(array: np.ndarray, model: Any) -> Any:
    """Return `array` as a tensor on `model`'s device if `model` is a tensor. Objects stay."""
    if type(model) is not np.ndarray and is_tensor(model) and not array.dtype.hasobject:
        return sys.modules["torch"].from_numpy(array).to(model.device)
    return array


def take(array: Any, index: int | np.ndarray, axis: int = 0) -> Any:
    """Copy the entries at `index` along `axis` into a contiguous array or tensor."""
    if isinstance(array, np.ndarray):
        return array.take(index, axis)
    taken = _indexable(array)[(slice(None),) * axis + (index,)]
    if taken.dtype != array.dtype:
        return taken.view(array.dtype)
    return taken


def put(array: Any, index: object, values: object) -> None:
    """Do `array[index] = values`, in an array or a tensor."""
    if not isinstance(array, np.ndarray):
        array = _indexable(array)
        values = _indexable(values)
    array[index] = values


def _indexable(value: Any) -> Any:
    """View wide unsigned integers as signed ones, as torch cannot index them in every way."""
    if not is_tensor(value):
        return value
    torch = sys.modules["torch"]
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    if value.dtype in signed:
        return value.view(signed[value.dtype])
    return value


def concatenate(parts: Sequence[Any]) -> Any:
    """Join arrays, or tensors, along their first axis."""
    if is_tensor(parts[0]):
        return sys.modules["torch"].cat(parts)
    return np.concatenate(parts)


def join_small(parts: Iterable[np.ndarray], dtype: type) -> np.ndarray:
    """Join many small arrays of `dtype` into a flat one, in a third of `np.concatenate`'s time."""
    return np.frombuffer(bytearray().join(map(np.ndarray.tobytes, parts)), dtype)


def cells(array: Any) -> Any:
    """Merge the time and lane axes: `[T, N, ...]` becomes `[T * N, ...]`."""
    shape = array.shape
    return array.reshape(shape[0] * shape[1], *shape[2:])


def differs(a: np.ndarray, b: np.ndarray, lead: int) -> np.ndarray:
    """Mark the items that are not identical, where the first `lead` axes count items.

    Numbers are compared by their bytes, so NaN equals itself and 0.0 is not -0.0.
    """
    shape = a.shape[:lead]
    if a.size == 0:
        return np.zeros(shape, bool)
    if a.dtype == object:
        unequal = np.array([not _same(x, y) for x, y in zip(a.flat, b.flat, strict=True)])
    else:
        unequal = np.ascontiguousarray(a).view(np.uint8) != np.ascontiguousarray(b).view(np.uint8)
    return np.asarray(unequal.reshape(*shape, -1).any(axis=-1))


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and a.dtype == b.dtype and not differs(a[None], b[None], 1)[0]
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b)


# Trailing axes: several values for each step, as from quantiles, an ensemble or many rewards.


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
