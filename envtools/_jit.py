"""How kernels are compiled. Importing this module loads Numba, so callers do it on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba


def kernel(fn: Callable[..., Any]) -> Any:
    """Compile `fn` on first call, and cache it on disk if any cache folder can be written."""
    try:
        return numba.njit(cache=True, error_model="numpy")(fn)
    except RuntimeError:  # Numba found no such folder
        return numba.njit(error_model="numpy")(fn)


def helper(fn: Callable[..., Any]) -> Any:
    """Make `fn` callable from kernels. It is cached as a part of each kernel that calls it."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(fn)
