"""Operations that work on NumPy arrays and torch tensors alike, without importing torch."""

from __future__ import annotations

import functools
import random
import sys
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

# What the arrays of a `Chunk` or `Transitions` are: NumPy's, or tensors after `to_torch`.
if TYPE_CHECKING:
    import typing_extensions

    Array = typing_extensions.TypeVar("Array", default=np.ndarray)
else:
    Array = TypeVar("Array")

_HEAD = 512  # numbers that `checksum` reads one by one, so as to meet every feature
# Where else it reads, as shares of the size. Even steps could all fall on the borders of images.
_SCATTER = np.sort(np.fromiter(iter(random.Random(0).random, None), float, count=64))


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
    if is_tensor(array) and isinstance(index, np.ndarray) and index.ndim == 1:
        # This copies whole rows, and for images is 8 times as quick as brackets are.
        from_start = np.where(index < 0, index + array.shape[axis], index).astype(np.int64)
        taken = _indexable(array).index_select(axis, like(from_start, array))
    else:
        taken = _indexable(array)[(slice(None),) * axis + (index,)]
    return taken if taken.dtype == array.dtype else taken.view(array.dtype)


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
    return value.view(signed[value.dtype]) if value.dtype in signed else value


def concatenate(*parts: Any) -> Any:
    """Join arrays, or tensors, along their first axis."""
    return sys.modules["torch"].cat(parts) if is_tensor(parts[0]) else np.concatenate(parts)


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


def jumps(next_obs: np.ndarray, obs: np.ndarray, lead: int) -> np.ndarray:
    """Do `differs`, but pass float64 items of which one is the other rounded to float32."""
    found = differs(next_obs, obs, lead)
    if obs.dtype == np.float64:
        with np.errstate(over="ignore"):
            for a, b in (next_obs, obs), (obs, next_obs):
                found &= differs(a.astype(np.float32).astype(np.float64), b, lead)
    return found


@functools.lru_cache(maxsize=1024)
def _probes(size: int) -> np.ndarray:
    return np.append(np.arange(_HEAD), (_SCATTER * size).astype(np.intp))


def checksum(array: Any) -> int:
    """Sum up the first numbers of an array or a tensor, and some from all over it."""
    flat = array.ravel()
    if len(flat) > _HEAD:
        flat = take(flat, _probes(len(flat)))
    if type(flat) is not np.ndarray:
        flat = np.ascontiguousarray(as_numpy(flat))
    if not flat.dtype.isnative:  # a tensor made of it has the native order
        flat = flat.byteswap()
    return 0 if flat.dtype.hasobject else zlib.crc32(flat)


def _same(a: Any, b: Any) -> bool:
    """Compare two items of object arrays, which may hold arrays themselves, as a graph does."""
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
