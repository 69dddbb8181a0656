"""Conversion to tensors, and the masked mean."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
import torch

from envtools._data import checks, nest
from envtools._data.chunk import Chunk
from envtools._data.transitions import Transitions

Data = TypeVar("Data")


def to_torch(data: Data, device: torch.device | str | None = None) -> Data:
    """Return a `Chunk`, `Transitions` or nest of arrays with tensors in place of the arrays.

    Dtypes are kept, and on the CPU so is the memory: changing a tensor in place changes its
    source. Object arrays, as from a Text space, stay as they are. A converted chunk still has all
    its methods, and works with `envtools.returns`.
    """

    def convert(leaf: Any) -> Any:
        if leaf is None:
            return None
        if not isinstance(leaf, torch.Tensor):
            leaf = np.asarray(leaf)
            if leaf.dtype.hasobject and leaf.ndim:
                return leaf
            if leaf.dtype.kind not in "fiub":
                raise TypeError(
                    "data must be a Chunk, Transitions, or a dict or tuple of arrays, "
                    f"got {checks.brief(data)}"
                )
            if not _shareable(leaf):
                leaf = leaf.astype(leaf.dtype.newbyteorder("="), order="C")
            leaf = torch.from_numpy(leaf)
        return leaf if device is None else leaf.to(device)

    if isinstance(data, list) and data and isinstance(data[0], (Chunk, Transitions)):
        return [to_torch(item, device) for item in data]  # type: ignore[return-value]
    if isinstance(data, Chunk):
        return data._converted(convert)  # type: ignore[return-value]
    if isinstance(data, Transitions):
        return Transitions(**nest.apply(convert, data.as_dict()))  # type: ignore[return-value]
    return nest.apply(convert, data)


def _shareable(array: np.ndarray) -> bool:
    """Tell whether a tensor can use the array's memory."""
    plain = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return plain and array.flags.writeable and array.dtype.isnative


def masked_mean(x: torch.Tensor, valid: Any) -> torch.Tensor:
    """Return the mean of `x` over the valid rows, or 0 if there are none.

    `valid` is shaped like `x` or like its leading axes. Whatever the other rows hold, NaN
    included, reaches neither the result nor the gradient with respect to `x`.

    Examples:
        >>> masked_mean(torch.tensor([2.0, 4.0, torch.nan]), [1, 1, 0])
        tensor(3.)
    """
    x = torch.as_tensor(x)
    if not (isinstance(valid, torch.Tensor) and valid.dtype == torch.bool):
        valid = checks.numeric("valid", valid)
        valid = torch.from_numpy(checks.flags("valid", valid, valid.shape).copy())
    if x.shape[: valid.ndim] != valid.shape:
        raise ValueError(
            f"valid must be shaped like x, {tuple(x.shape)}, or like its leading axes, "
            f"got {tuple(valid.shape)}"
        )
    valid = valid.to(x.device)
    if x.ndim > valid.ndim:
        valid = valid.reshape(valid.shape + (1,) * (x.ndim - valid.ndim)).expand_as(x)
    if x.dtype in (torch.float16, torch.bfloat16):  # the sum would overflow or lose digits
        return masked_mean(x.float(), valid).to(x.dtype)
    return torch.where(valid, x, 0).sum() / valid.sum().clamp(min=1)
