"""Merging the infos of single envs into a vector env's info, whatever they hold.

The result is Gymnasium's wherever that keeps the values: a column for each key, with a mask under
`_key`. A column whose values have no common shape or dtype holds them as objects.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from envtools._recording.info import split_infos

_NUMBERS = (int, float, np.number, np.bool_)
_DTYPES = {float: np.dtype(float), int: np.dtype(int), bool: np.dtype(bool)}


def add_info(merged: dict[Any, Any], info: dict[Any, Any], lane: int, num_lanes: int) -> None:
    """Add the `info` of one lane to `merged`."""
    for key, value in info.items():
        mask_key = f"_{key}"
        if mask_key.startswith("__") and mask_key[2:] in merged:
            continue  # the name is taken by another key's mask
        column: Any = merged.get(key)  # an array, or a dict of columns
        if column is None:
            column = merged[key] = _new_column(key, value, num_lanes)
            if merged.pop(f"_{mask_key}", None) is not None or mask_key not in merged:
                merged[mask_key] = np.zeros(num_lanes, bool)
        mask = merged[mask_key]
        if type(column) is dict:
            if isinstance(value, dict):
                add_info(column, value, lane, num_lanes)
                mask[lane] = True
                continue
            column = merged[key] = _as_objects(split_infos(column, num_lanes), mask)
        elif column.ndim > 1 or column.dtype is not _DTYPES.get(type(value)):
            column = merged[key] = _widened(column, value, mask)
        try:
            column[lane] = value
        except OverflowError:  # a Python integer beyond 64 bits
            column = merged[key] = _as_objects(column, mask)
            column[lane] = value
        mask[lane] = True


def _new_column(key: object, value: object, num_lanes: int) -> np.ndarray | dict[Any, Any]:
    if key != "final_obs":  # which Gymnasium never batches
        if isinstance(value, dict):
            return {}
        if type(value) in _DTYPES or isinstance(value, np.number):
            return np.zeros(num_lanes, np.dtype(type(value)))
        if isinstance(value, np.ndarray):
            return np.zeros((num_lanes, *value.shape), value.dtype)
    return np.full(num_lanes, None)


def _widened(column: np.ndarray, value: Any, mask: np.ndarray) -> np.ndarray:
    """Return `column` in a form that holds `value` too, so that 0.7 after 0 is not rounded."""
    if column.ndim == 1 and column.dtype.hasobject:
        return column
    array = value
    if not isinstance(value, (np.ndarray, np.generic)):
        items = value if isinstance(value, (list, tuple)) else [value]
        if not all(isinstance(item, _NUMBERS) for item in items):
            return _as_objects(column, mask)
        array = np.asarray(value)
    if array.shape == column.shape[1:]:
        if array.dtype == column.dtype or array.dtype.kind == column.dtype.kind == "f":
            return column
        if array.dtype.kind in "fiub" and column.dtype.kind in "fiub":
            return column.astype(np.result_type(column.dtype, array.dtype), copy=False)
    return _as_objects(column, mask)


def _as_objects(values: np.ndarray | list[dict[str, Any]], mask: np.ndarray) -> np.ndarray:
    column = np.full(len(mask), None)
    for lane in mask.nonzero()[0].tolist():
        column[lane] = values[lane]
    return column
