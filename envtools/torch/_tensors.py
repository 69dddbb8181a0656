"""Conversion to tensors, and the masked mean."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias, overload

import numpy as np
import torch
from torch import Tensor

from envtools._data import checks, nest
from envtools._data.arrays import as_numpy
from envtools._data.assembly import map_arrays
from envtools._data.checks import Numbers
from envtools._data.chunk import Chunk
from envtools._data.transitions import Transitions

Device: TypeAlias = torch.device | str | None


@overload
def to_torch(data: Chunk[Any], device: Device = None) -> Chunk[Tensor]: ...
@overload
def to_torch(data: Transitions[Any], device: Device = None) -> Transitions[Tensor]: ...
@overload
def to_torch(data: list[Chunk[Any]], device: Device = None) -> list[Chunk[Tensor]]: ...
@overload
def to_torch(data: list[Transitions[Any]], device: Device = None) -> list[Transitions[Tensor]]: ...
@overload
def to_torch(data: Mapping[Any, object], device: Device = None) -> dict[Any, Any]: ...
@overload
def to_torch(data: tuple[object, ...] | None, device: Device = None) -> Any: ...
@overload
def to_torch(data: Numbers | float, device: Device = None) -> Tensor: ...
def to_torch(data: object, device: Device = None) -> object:
    """Put tensors in place of arrays.

    Dtypes are kept, and on the CPU so is the memory: changing a tensor in place changes its
    source. Object arrays, as from a Text space, stay as they are, and JAX's bfloat16 becomes
    float32. A converted chunk still has all its methods, and works with `envtools.returns`.

    Args:
        data: A `Chunk` or `Transitions`, a list of them, an array, or dicts and tuples of arrays.
        device: Where to put the tensors. By default arrays stay on the CPU, and tensors where
            they are.

    Returns:
        Data of the same kind and shapes.

    Examples:
        >>> to_torch({"reward": np.ones(2, np.float32)})
        {'reward': tensor([1., 1.])}
    """

    def convert(leaf: Any) -> Tensor | np.ndarray | None:
        if leaf is None:
            return None
        if not isinstance(leaf, Tensor):
            leaf = as_numpy(leaf)
            if leaf.dtype.hasobject and leaf.ndim:
                return leaf
            if leaf.dtype.kind not in "fiub":
                wanted = "a Chunk, Transitions, or a dict or tuple of arrays"
                raise TypeError(f"data must be {wanted}, got {checks.brief(data)}")
            # A tensor cannot share the memory of every array.
            plain = all(stride >= 0 and stride % leaf.itemsize == 0 for stride in leaf.strides)
            if not (plain and leaf.flags.writeable and leaf.dtype.isnative):
                leaf = leaf.astype(leaf.dtype.newbyteorder("="), order="C")
            leaf = torch.from_numpy(leaf)
        return leaf if device is None else leaf.to(device)

    if isinstance(data, list) and data and isinstance(data[0], (Chunk, Transitions)):
        return [to_torch(item, device) for item in data]
    if isinstance(data, Chunk):
        return map_arrays(data, convert)
    if isinstance(data, Transitions):
        return Transitions(**nest.apply(convert, data.as_dict()))
    return nest.apply(convert, data)


def masked_mean(x: Tensor, valid: Numbers) -> Tensor:
    """Average `x` over the valid rows.

    Whatever the other rows hold, NaN included, reaches neither the result nor the gradient with
    respect to `x`. It cannot undo a NaN that arose earlier in the graph.

    Args:
        x: `[T, N, ...]`, or any other shape.
        valid: Flags shaped like `x` or like its leading axes, such as `chunk.valid`.

    Returns:
        The mean, as a tensor with no axes. It is 0 if no row is valid.

    Examples:
        >>> masked_mean(torch.tensor([2.0, 4.0, torch.nan]), [1, 1, 0])
        tensor(3.)
    """
    x = torch.as_tensor(x)
    if not (isinstance(valid, Tensor) and valid.dtype == torch.bool):
        array = checks.numeric("valid", valid)
        valid = torch.from_numpy(checks.flags("valid", array, array.shape).copy())
    if x.shape[: valid.ndim] != valid.shape:
        wanted = f"like x, {tuple(x.shape)}, or like its leading axes"
        raise ValueError(f"valid must be shaped {wanted}, got {tuple(valid.shape)}")
    valid = valid.to(x.device)
    if x.ndim > valid.ndim:
        valid = valid.reshape(valid.shape + (1,) * (x.ndim - valid.ndim)).expand_as(x)
    if x.dtype in (torch.float16, torch.bfloat16):  # the sum would overflow or lose digits
        return masked_mean(x.float(), valid).to(x.dtype)
    return torch.where(valid, x, 0).sum() / valid.sum().clamp(min=1)
