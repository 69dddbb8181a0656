"""Numba's disk cache, made safe for processes that start together, and quicker to load.

Numba has no public way to change its cache, so this file alone uses its private names.
"""

from __future__ import annotations

import contextlib
import hashlib
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

_LAST_TRIED = (0, 68)  # the newest Numba on which the tests have loaded kernels without a refresh


def enable(dispatcher: Any) -> None:
    """Cache a function's compiled code on disk, if any of Numba's cache folders can be written."""
    with contextlib.suppress(RuntimeError):  # there is no such folder
        cache = _Cache(dispatcher.py_func)
        cache._cache_file.__class__ = _Files
        dispatcher._cache = cache


class _Files(IndexDataCacheFile):
    def save(self, key: Any, data: Any) -> None:
        """Name the file after its signature.

        Numba takes the first free number, so two processes that compile for different dtypes at
        once can take the same one, and leave one dtype's entry pointing at the other's code.
        """
        name = self._data_name(int(hashlib.sha256(repr(key).encode()).hexdigest()[:16], 16))
        with contextlib.suppress(OSError):  # a full disk only costs the next process a compilation
            self._save_data(name, data)
            self._save_index({**self._load_index(), key: name})


class _Cache(FunctionCache):
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load without first importing all that Numba can compile: over half of a first call."""
        if numba.version_info.short > _LAST_TRIED:
            return super().load_overload(sig, target_context)
        rtsys.initialize(target_context)  # the one part of a refresh that loaded code may link to
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)
