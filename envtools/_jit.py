"""How kernels are compiled. Importing this module loads Numba, so callers do it on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core.registry import cpu_target
from numba.extending import intrinsic

cpu_target.target_context.refresh()  # the rest of Numba's imports, while `_lazy` has collection off

# Kernels never allocate: their callers pass in all outputs and scratch space. So Numba's runtime
# can be left out, and with it an atomic reference count on every array view.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(fn: Callable[..., Any]) -> Any:
    """Compile `fn` on first call, and cache it on disk if any cache folder can be written."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(fn)
    except RuntimeError:  # Numba found no such folder
        return numba.njit(**_OPTIONS)(fn)


def helper(fn: Callable[..., Any]) -> Any:
    """Make `fn` callable from kernels. It is cached as a part of each kernel that calls it."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(fn)


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """In a kernel, start loading the memory at an integer address. Any address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        call = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(call, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return numba.void(numba.intp), generate
