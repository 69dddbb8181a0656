"""How kernels are compiled. Importing this module loads Numba, so callers do it on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba

# Kernels never allocate: their callers pass in all outputs and scratch space. So Numba's runtime
# can be left out, and with it an atomic reference count on every array view.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def kernel(fn: Callable[..., Any]) -> Any:
    """Compile `fn` on first call, and cache it on disk if any cache folder can be written."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(fn)
    except RuntimeError:  # Numba found no such folder
        return numba.njit(**_OPTIONS)(fn)


def helper(fn: Callable[..., Any]) -> Any:
    """Make `fn` callable from kernels. It is cached as a part of each kernel that calls it."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(fn)
