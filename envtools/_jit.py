"""How kernels are compiled. Importing this module loads Numba, so callers do it on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from envtools import _jit_cache
from envtools._lazy import gc_paused

# Kernels never allocate: their callers pass in all outputs and scratch space. So Numba's runtime
# can be left out, and with it an atomic reference count on every array view.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(fn: Callable[..., Any]) -> Any:
    """Compile `fn` on first call, and cache it on disk if any cache folder can be written."""
    compiled = numba.njit(**_OPTIONS)(fn)
    if compiled is not fn:  # as it is under NUMBA_DISABLE_JIT
        _jit_cache.enable(compiled)
        compiled.compile = gc_paused()(compiled.compile)
    return compiled


def helper(fn: Callable[..., Any]) -> Any:
    """Make `fn` callable from kernels. It is cached as a part of each kernel that calls it."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(fn)


@intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    """In a kernel, start loading the memory at an integer address. Any address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        call = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(call, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return numba.void(numba.intp), generate


@helper
def prefetch_row(address: int, size: int, row: int) -> None:
    """Start loading both ends of a row, as even a small one may lie across two cache lines."""
    _prefetch(address + row * size)
    _prefetch(address + row * size + size - 1)
