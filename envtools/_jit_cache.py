"""A disk cache for kernels, in place of Numba's own, which falls short in three ways.

- It misses a change to a helper or a constant in another file, and goes on running the old code.
- It numbers a function's files in turn, so two processes that compile for different dtypes at once
  can leave one dtype's entry pointing at the other's code.
- It imports all that Numba can compile before it loads anything: over half of a first call.

Numba has no public way to change its cache, so this file uses private names. Whatever goes wrong
here, a renamed one included, counts as a miss, and the kernel is compiled afresh.
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, IndexDataCacheFile, NullCache
from numba.core.runtime import rtsys

_LAST_TRIED = (0, 68)  # the newest Numba on which the tests have loaded kernels without a refresh


class KernelCache(NullCache):
    """Keeps each compiled version of a function in files named after all that went into it."""

    def __init__(self, fn: Callable[..., object], options: Mapping[str, object]) -> None:
        self._fn = fn
        self._options = options
        self._storage = CompileResultCacheImpl(fn)

    def load_overload(self, signature: object, context: Any) -> object:
        with contextlib.suppress(Exception):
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

    def _files(self, signature: object, context: Any) -> IndexDataCacheFile:
        processor = context.codegen().magic_tuple()
        inputs = (self._fn, signature, self._options, processor, numba.__version__)
        digest = hashlib.sha256("\n".join(_describe(inputs, set())).encode()).hexdigest()
        name = f"{self._storage.filename_base}.{digest[:20]}"
        return IndexDataCacheFile(self._storage.locator.get_cache_path(), name, digest)


def _describe(value: Any, seen: set[object]) -> Iterator[str]:
    """Spell out a value as the compiler sees it, and for a function, all that it refers to.

    This reads the loaded code and not its files, which an upgrade may have replaced since.
    """
    if isinstance(value, ModuleType):
        yield f"{value.__name__} {vars(value).get('__version__')}"
    elif isinstance(value, CodeType):
        yield repr((value.co_code, value.co_names, value.co_varnames))
        yield from _describe(value.co_consts, seen)
    elif isinstance(value, (tuple, numba.types.BaseTuple)):
        yield repr((len(value), getattr(value, "_fields", None), getattr(value, "fields", None)))
        for item in value:
            yield from _describe(item, seen)
    elif isinstance(value, type):
        yield repr(
            (value, getattr(value, "_fields", None), getattr(value, "_field_defaults", None))
        )
    elif isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape, value.tobytes()))
    elif isinstance(fn := inspect.unwrap(value), FunctionType):
        yield fn.__qualname__
        if fn not in seen:
            seen.add(fn)
            closure = tuple(cell.cell_contents for cell in fn.__closure__ or ())
            used = tuple(_look_up(_names(fn.__code__), fn.__globals__, set()))
            yield from _describe((fn.__code__, fn.__defaults__, closure, used), seen)
    else:
        yield repr(value)


def _names(code: CodeType) -> list[str]:
    """List the globals and attributes that some code names, in its inner functions too."""
    inner = [item for item in code.co_consts if isinstance(item, CodeType)]
    return [*code.co_names, *(name for item in inner for name in _names(item))]


def _look_up(names: list[str], scope: dict[str, Any], seen: set[object]) -> Iterator[object]:
    """Yield what the names mean in a scope, and in those of our modules that they lead to."""
    for value in [scope[name] for name in names if name in scope]:
        yield value
        is_ours = isinstance(value, ModuleType) and value.__name__.startswith(__package__)
        if is_ours and value not in seen:
            seen.add(value)
            yield from _look_up(names, vars(value), seen)
