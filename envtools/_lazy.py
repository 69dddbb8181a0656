"""Modules that load on first use, so that `import envtools` does not pay for Numba."""

from __future__ import annotations

import contextlib
import gc
import importlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Numba makes many objects and little garbage, so collecting meanwhile only costs time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class LazyModule:
    """Stands in for a module. After the first look-up, a name costs no more than an attribute."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools probe for names such as __wrapped__
            raise AttributeError(name)
        with gc_paused():
            value = getattr(importlib.import_module(self._name), name)
        setattr(self, name, value)
        return value
