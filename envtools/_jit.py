"""How kernels are compiled. Importing this module loads Numba, so callers do it on first use."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, register_jitable

Function = TypeVar("Function", bound=Callable[..., object])

_COMPILING = not numba.config.DISABLE_JIT
_OPTIONS: dict[str, object] = {"error_model": "numpy"}

# Kernels never allocate: their callers pass in all outputs and scratch space. So Numba's runtime
# can be left out, and with it an atomic reference count on every array view. The option is private.
with contextlib.suppress(ImportError):
    from numba.core.cpu import CPUTargetOptions

    if hasattr(CPUTargetOptions, "_nrt"):
        _OPTIONS["_nrt"] = False


def kernel(fn: Function) -> Function:
    """Compile `fn` on first call, and cache it on disk where that is possible."""
    if not _COMPILING:
        return np.errstate(all="ignore")(fn)  # compiled code does not warn of a NaN either
    compiled = numba.njit(**_OPTIONS)(fn)
    with contextlib.suppress(Exception):  # no folder can be written, or Numba's internals changed
        from envtools._jit_cache import KernelCache

        compiled._cache = KernelCache(fn, _OPTIONS)
    return cast(Function, compiled)


def helper(fn: Function) -> Function:
    """Let kernels call `fn`, which is compiled into each of them. To Python it stays as it is."""
    register_jitable(forceinline=True, **_OPTIONS)(fn)  # a call would copy each array's header
    return fn


@intrinsic
def _prefetch(typing_context: object, address: object) -> tuple[object, Callable[..., None]]:
    """In a kernel, start loading the memory at an integer address. Any address is harmless."""

    def generate(context: object, builder: ir.IRBuilder, signature: object, args: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        call = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        # The constants mean: for reading, into every level of cache, as data.
        builder.call(call, [builder.inttoptr(args[0], pointer), word(0), word(3), word(1)])

    return numba.void(numba.intp), generate


@helper
def prefetch_row(address: int | np.integer, size: int | np.integer, row: int | np.integer) -> None:
    """Start loading both ends of a row, as even a small one may lie across two cache lines."""
    if _COMPILING:
        _prefetch(address + row * size)
        _prefetch(address + row * size + size - 1)
