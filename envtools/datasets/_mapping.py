"""Mapping a file without keeping it open.

Python's `mmap` holds a descriptor for each mapping, and a process often gets only 1,024. A dataset
of 64 parts with 16 arrays in a step has more files than that, so this calls the C library.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from pathlib import Path

import numpy as np

_MAP_FAILED = ctypes.c_void_p(-1).value


def map_file(path: Path, size: int, *, private: bool, scattered: bool) -> np.ndarray:
    """View a file's first `size` bytes, which it must have, until the last view is dropped.

    Args:
        private: The view can be written to, which leaves the file as it is.
        scattered: It will be read at random places.
    """
    with open(path, "rb") as file:
        if sys.platform == "win32":  # which has no such limit, and no such library
            access = mmap.ACCESS_COPY if private else mmap.ACCESS_READ
            return np.frombuffer(mmap.mmap(file.fileno(), size, access=access), np.uint8)
        protection = mmap.PROT_READ
        sharing = mmap.MAP_SHARED
        if private:
            protection |= mmap.PROT_WRITE
            sharing = mmap.MAP_PRIVATE
        address = _libc().mmap(None, size, protection, sharing, file.fileno(), 0)
        if address == _MAP_FAILED:
            number = ctypes.get_errno()
            raise OSError(number, f"cannot map the file: {os.strerror(number)}", str(path))
    if scattered:  # reading ahead would fetch 128 kB for each row
        _libc().madvise(address, size, mmap.MADV_RANDOM)
    return np.asarray(_Mapping(address, size, writeable=private))


class _Mapping:
    """The owner of mapped memory. Every array that views the memory refers to it."""

    def __init__(self, address: int, size: int, *, writeable: bool) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, not writeable),
        }
        unmap = weakref.finalize(self, _libc().munmap, address, size)
        unmap.atexit = False  # a daemon thread may still be reading


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span = (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.madvise.argtypes = [*span, ctypes.c_int]
    libc.munmap.argtypes = span
    return libc
