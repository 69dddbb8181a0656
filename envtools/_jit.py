"""How kernels are compiled. Importing this module loads Numba, so callers do it on first use."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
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


@intrinsic
def _record(
    typing_context: object, address: object, dtype: Any
) -> tuple[object, Callable[..., object]]:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> object:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return dtype.dtype(numba.intp, dtype), generate


@intrinsic
def _memcpy(
    typing_context: object, target: object, source: object, size: object
) -> tuple[object, Callable[..., None]]:
    def generate(context: object, builder: ir.IRBuilder, signature: object, args: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return numba.void(numba.intp, numba.intp, numba.intp), generate


if _COMPILING:

    @helper
    def record_at(address: int, dtype: np.dtype) -> np.record:
        """Return the record that lies at an address, for reading."""
        return _record(address, dtype)

    @helper
    def copy_bytes(target: int | np.integer, source: int, size: int) -> None:
        """Copy from one address to another."""
        _memcpy(target, source, size)

else:

    def record_at(address: int, dtype: np.dtype) -> np.record:
        return np.frombuffer(ctypes.string_at(int(address), dtype.itemsize), dtype)[0]

    def copy_bytes(target: int | np.integer, source: int, size: int) -> None:
        ctypes.memmove(int(target), int(source), size)
