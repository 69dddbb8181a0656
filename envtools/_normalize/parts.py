"""Which parts of an observation are normalised, and the arithmetic on one of them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from envtools._data import arrays, checks, nest
from envtools._normalize.moments import Moments

Key: TypeAlias = str | int
Path: TypeAlias = tuple[Key, ...]  # the keys and indices that lead to a part
Choice: TypeAlias = bool | str | list[Path]  # a switch, "all", or the parts that were asked for

_IMAGE_SIDE = 32  # a smaller matrix is more likely a stack of vectors than a grey picture


def checked_choice(obs: object) -> Choice:
    """Read the `obs` argument of `Normalizer`."""
    if isinstance(obs, str):
        return "all" if obs == "all" else [(obs,)]
    if not isinstance(obs, Iterable) or getattr(obs, "ndim", None) == 0:
        return checks.flag("obs", obs)
    paths = [tuple(key) if isinstance(key, (tuple, list)) else (key,) for key in obs]
    # A dict or a list of switches would be read as keys, and so pick the parts that are off too.
    if isinstance(obs, Mapping) or not all(_is_key(key) for path in paths for key in path):
        raise TypeError(
            f"obs must be True, False, 'all' or a list of keys, got {checks.brief(obs)}"
        )
    return sorted(set(map(plain_path, paths)), key=repr)


def _is_key(key: object) -> bool:
    return isinstance(key, (str, int, np.integer)) and not isinstance(key, bool)


def plain_path(path: Iterable[Key | np.integer]) -> Path:
    """Convert NumPy's text and integers, which a state must not hold."""
    return tuple(map(nest.plain_key, path))


def map_parts(fn: Callable[[Path, Any], object], obs: object, path: Path = ()) -> Any:
    """Do `nest.apply`, and tell `fn` the path to each leaf."""
    if isinstance(obs, dict):
        return {key: map_parts(fn, item, (*path, key)) for key, item in obs.items()}
    if isinstance(obs, tuple):
        items = [map_parts(fn, item, (*path, i)) for i, item in enumerate(obs)]
        return nest.retuple(type(obs), items)
    return fn(path, obs)


def by_path(obs: object) -> dict[Path, Any]:
    """Return the leaves of an observation."""
    found: dict[Path, Any] = {}
    map_parts(found.__setitem__, obs)
    return found


def name_of(path: Path) -> str:
    return "obs" + "".join(f"[{key!r}]" for key in path)


def is_asked_for(path: Path, choice: Choice) -> bool:
    if isinstance(choice, list):
        return any(path[: len(asked)] == asked for asked in choice)
    return choice == "all"


def chosen(leaves: dict[Path, np.ndarray], choice: Choice) -> list[Path]:
    """Pick from the `[T, N, ...]` leaves of a chunk's observations."""
    if choice is True:
        return [path for path, leaf in leaves.items() if _is_measurement(path, leaf)]
    numeric = [path for path, leaf in leaves.items() if is_numeric(leaf)]
    if isinstance(choice, list):
        for asked in choice:
            if not any(is_asked_for(path, [asked]) for path in numeric):
                raise ValueError(
                    f"obs names {name_of(asked)}, but the parts that hold numbers are "
                    f"{', '.join(map(name_of, numeric)) or 'none'}"
                )
    return [path for path in numeric if is_asked_for(path, choice)]


def _is_measurement(path: Path, leaf: np.ndarray) -> bool:
    item = [size for size in leaf.shape[2:] if size > 1]
    is_image = len(item) > 2 or (len(item) == 2 and min(item) >= _IMAGE_SIDE)
    is_mask = any("mask" in str(key).lower() for key in path)
    return leaf.dtype.kind == "f" and not (is_image or is_mask)


def is_numeric(leaf: object) -> bool:
    return arrays.is_tensor(leaf) or arrays.as_numpy(leaf).dtype.kind in "fiub"


def as_floats(leaf: Any) -> Any:
    """Return floats as they are, and other numbers as float32."""
    if arrays.is_tensor(leaf):
        return leaf if leaf.is_floating_point() else leaf.float()
    leaf = arrays.as_numpy(leaf)
    return leaf.astype(np.float32) if leaf.dtype.kind in "iub" else leaf


def standardized(leaf: Any, moments: Moments, clip: float) -> Any:
    """Return `(leaf - mean) / std` within `clip`, in the dtype of `leaf`, which holds floats."""
    if arrays.is_tensor(leaf):
        torch = sys.modules["torch"]
        dtype = torch.promote_types(leaf.dtype, torch.float32)  # not every device has float64
        mean = torch.as_tensor(moments.mean, dtype=dtype, device=leaf.device)
        std = torch.as_tensor(moments.std, dtype=dtype, device=leaf.device)
        return ((leaf - mean) / std).clamp(-clip, clip).to(leaf.dtype)
    scaled = (leaf - moments.mean) / moments.std
    clipped = np.minimum(np.maximum(scaled, -clip), clip)  # np.clip takes twice as long
    return clipped.astype(leaf.dtype, copy=False)
