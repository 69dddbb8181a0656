"""Modules that load on first use, so that `import envtools` does not pay for Numba."""

from __future__ import annotations

import gc
import importlib
from typing import Any


class LazyModule:
    """Stands in for a module. After the first look-up, a name costs no more than an attribute."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools probe for names such as __wrapped__
            raise AttributeError(name)
        # Numba makes many objects and no garbage as it loads, so collecting would only cost time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            value = getattr(importlib.import_module(self._name), name)
        finally:
            if collecting:
                gc.enable()
        setattr(self, name, value)
        return value
