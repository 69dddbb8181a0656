"""Kernels: functions that Numba compiles on their first call, and that are then cached on disk.

Numba is imported on that first call too, so `import envtools` does not pay for it.

Kernels check nothing and never allocate: a caller checks the shapes, and passes in all outputs and
scratch space. A kernel may call helpers, but no other kernel.

The cache is keyed on the source of the files that define a kernel or a helper. So keep a constant
or a named tuple that a kernel uses in such a file, or a change to it will go unseen.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

Function = TypeVar("Function", bound=Callable[..., object])

_LAST_TRIED = (0, 68)  # the newest Numba on which the tests have loaded kernels without a refresh

_helpers: list[Callable[..., object]] = []
_source_so_far = hashlib.sha256()


def kernel(fn: Function, **options: object) -> Function:
    """Compile `fn` on its first call, with Numba's `options`. It takes arguments by position."""
    _hash_source(fn.__module__)
    source_hash = _source_so_far.hexdigest()  # all that `fn` can use has been imported by now
    compiled: Callable[..., object] | None = None

    @functools.wraps(fn)
    def call(*args: object) -> object:
        nonlocal compiled
        if compiled is None:
            compiled = _compile(fn, source_hash, **options)
        return compiled(*args)

    return cast(Function, call)


def helper(fn: Function) -> Function:
    """Let kernels call `fn`, which is compiled into each of them. To Python it stays as it is."""
    _hash_source(fn.__module__)
    _helpers.append(fn)
    return fn


@functools.cache
def _hash_source(name: str) -> None:
    """Add a module's file to the hash as it loads, since an upgrade may replace the file later."""
    module: Any = sys.modules[name]
    try:
        source = module.__loader__.get_data(module.__file__)  # this also reads from a ZIP
    except OSError:  # a frozen program has no source, so nothing in a cache can be trusted
        source = os.urandom(16)
    _source_so_far.update(source)


# Access to memory by address. These bodies run under NUMBA_DISABLE_JIT=1, and kernels get the
# instructions in `_load_numba` in their place.


def prefetch(address: int | np.integer) -> None:
    """Start loading the memory at an address. Any address is harmless."""


def record_at(address: int, dtype: np.dtype) -> np.record:
    """Return the record that lies at an address, for reading."""
    return np.frombuffer(ctypes.string_at(int(address), dtype.itemsize), dtype)[0]


def floats_at(address: int | np.integer, size: int | np.integer) -> np.ndarray:
    """Return a view of the `size` float32 numbers that lie at an address."""
    return np.ctypeslib.as_array((ctypes.c_float * int(size)).from_address(int(address)))


def copy_bytes(target: int | np.integer, source: int | np.integer, size: int | np.integer) -> None:
    """Copy from one address to another."""
    ctypes.memmove(int(target), int(source), int(size))


@helper
def prefetch_row(address: int | np.integer, size: int | np.integer, row: int | np.integer) -> None:
    """Start loading both ends of a row, as even a small one may lie across two cache lines."""
    prefetch(address + row * size)
    prefetch(address + row * size + size - 1)


def _compile(fn: Callable[..., object], source_hash: str, **options: Any) -> Callable[..., Any]:
    import numba

    if numba.config.DISABLE_JIT:
        return np.errstate(all="ignore")(fn)  # compiled code does not warn of a NaN either
    for function in _helpers:
        _register(function)
    compiled = numba.njit(**_load_numba(), **options)(fn)
    with contextlib.suppress(Exception):  # no folder can be written, or Numba's internals changed
        compiled._cache = _DiskCache(fn, source_hash)
    return compiled


@functools.cache
def _register(fn: Callable[..., object]) -> None:
    from numba.extending import register_jitable

    register_jitable(forceinline=True, **_load_numba())(fn)  # a call would copy array headers


@functools.cache
def _load_numba() -> dict[str, object]:
    """Import Numba, teach it the functions on addresses, and return the compiler's options."""
    from llvmlite import ir
    from numba import intp, void
    from numba.core import cgutils, cpu
    from numba.extending import lower_builtin, type_callable, types

    type_callable(prefetch)(lambda context: lambda address: void(intp))
    type_callable(record_at)(lambda context: lambda address, dtype: dtype.dtype(intp, dtype))
    floats = types.float32[::1]
    type_callable(floats_at)(lambda context: lambda address, size: floats(intp, intp))
    type_callable(copy_bytes)(lambda context: lambda target, source, size: void(intp, intp, intp))

    @lower_builtin(prefetch, intp)
    def emit_prefetch(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = cgutils.voidptr_t
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        # The constants mean: for reading, into every level of cache, as data.
        builder.call(function, [builder.inttoptr(args[0], pointer), word(0), word(3), word(1)])

    @lower_builtin(record_at, intp, types.DType)
    def emit_record_at(context: Any, builder: Any, signature: Any, args: Any) -> object:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    @lower_builtin(floats_at, intp, intp)
    def emit_floats_at(context: Any, builder: Any, signature: Any, args: Any) -> object:
        array = context.make_array(floats)(context, builder)
        data, width = builder.inttoptr(args[0], array.data.type), context.get_constant(intp, 4)
        context.populate_array(
            array, data=data, shape=[args[1]], strides=[width], itemsize=width, meminfo=None
        )
        return array._getvalue()

    @lower_builtin(copy_bytes, intp, intp, intp)
    def emit_copy_bytes(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)

    options: dict[str, object] = {"error_model": "numpy"}
    # As kernels never allocate, Numba's runtime can be left out, and with it an atomic reference
    # count on every array view. The option is private.
    if hasattr(cpu.CPUTargetOptions, "_nrt"):
        options["_nrt"] = False
    return options


class _DiskCache:
    """Keeps each compiled version of a kernel in files named after all that went into it.

    It stands in for Numba's own cache, which falls short in three ways:

    - It misses a change to a helper or a constant in another file, and goes on running old code.
    - It numbers a function's files in turn, so two processes that compile for different dtypes at
      once can leave one dtype's entry pointing at the other's code.
    - It imports all that Numba can compile before it loads anything: over half of a first call.

    Numba has no public way to change its cache, so this class uses private names. Whatever goes
    wrong here, a renamed one included, counts as a miss, and the kernel is compiled afresh.
    """

    def __init__(self, fn: Callable[..., object], source_hash: str) -> None:
        from numba.core.caching import CompileResultCacheImpl

        self._storage = CompileResultCacheImpl(fn)
        self._source_hash = source_hash
        self.cache_path = self._storage.locator.get_cache_path()

    def load_overload(self, signature: object, context: Any) -> object:
        with contextlib.suppress(Exception):
            import numba
            from numba.core.runtime import rtsys

            saved = self._files(signature, context).load(signature)
            if saved is not None:
                if numba.version_info.short > _LAST_TRIED:
                    context.refresh()
                rtsys.initialize(context)  # the one part of a refresh that loaded code may link to
                return self._storage.rebuild(context, saved)
        return None

    def save_overload(self, signature: object, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            if self._storage.check_cachable(compiled):
                files = self._files(signature, compiled.target_context)
                files.save(signature, self._storage.reduce(compiled))

    def _files(self, signature: object, context: Any) -> Any:
        import numba
        from numba.core.caching import IndexDataCacheFile

        processor = context.codegen().magic_tuple()
        inputs = (self._source_hash, signature, processor, numba.__version__, np.__version__)
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
        name = f"{self._storage.filename_base}.{digest[:20]}"
        return IndexDataCacheFile(self.cache_path, name, digest)
