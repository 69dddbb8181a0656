"""The replay file: a ZIP of one JSON header and NumPy arrays. See `docs/replay-format.md`.

Each part of the buffer has one `visit` method, which shows its data to a `Visitor`. The same
method saves and restores, so the two cannot fall out of step.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from envtools._data import nest
from envtools._data.nest import Nest

VERSION = 1
_HEADER = "envtools-replay.json"
_BLOCK = 2**20


class Visitor:
    """Collects what it is shown, without copying it."""

    restoring = False

    def __init__(self) -> None:
        self.values: dict[str, Any] = {"version": VERSION}
        self.arrays: dict[str, np.ndarray] = {}

    def value(self, name: str, value: Any) -> Any:
        """Visit something that JSON can hold, and return what it should now be."""
        self.values[name] = value
        return value

    def array(self, name: str, array: np.ndarray) -> np.ndarray:
        """Visit an array of any length, and return what it should now be."""
        self.arrays[name] = array
        return array

    def rows(self, name: str, data: Nest, count: int) -> None:
        """Visit the first `count` rows of a nest, which are restored in place."""
        for i, leaf in enumerate(nest.leaves(data)):
            self._fill(f"{name}/{i}", leaf[:count])

    def _fill(self, name: str, array: np.ndarray) -> None:
        self.arrays[name] = array


class Restorer(Visitor):
    """Gives back what a `Visitor` collected."""

    restoring = True

    def __init__(self, values: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        if values["version"] > VERSION:
            raise NewerFormatError(
                f"it is in format {values['version']}, and this envtools reads formats up to "
                f"{VERSION}: upgrade envtools"
            )
        self.values, self.arrays = values, arrays

    def value(self, name: str, value: Any) -> Any:
        return self.values[name]

    def array(self, name: str, array: np.ndarray) -> np.ndarray:
        return self.arrays[name]

    def _fill(self, name: str, array: np.ndarray) -> None:
        array[...] = self.arrays[name]


class NewerFormatError(ValueError):
    """The data was saved by a later release."""


class _FileRestorer(Restorer):
    """Reads each array straight into its place, so that loading does not double memory."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        super().__init__(json.loads(file.read(_HEADER)), {})
        self._file = file

    def array(self, name: str, array: np.ndarray) -> np.ndarray:
        with self._file.open(f"{name}.npy") as entry:
            result = np.empty(_read_header(entry, array.dtype), array.dtype)
            _read_into(entry, result)
        return result

    def _fill(self, name: str, array: np.ndarray) -> None:
        if array.dtype.hasobject:
            sizes = self.array(name, np.zeros(0, np.int32))
            with self._file.open(f"{name}.bin") as entry:
                for i, size in zip(range(len(array)), sizes, strict=True):
                    array[i] = entry.read(size)
                _expect_end(entry)
            return
        with self._file.open(f"{name}.npy") as entry:
            if _read_header(entry, array.dtype) != array.shape:
                raise ValueError(f"{name} does not have the shape {array.shape}")
            _read_into(entry, array)


def _read_header(entry: IO[bytes], expected: np.dtype) -> tuple[int, ...]:
    np.lib.format.read_magic(entry)
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(entry)
    if fortran_order or dtype != expected:
        raise ValueError(f"{entry.name} does not hold {expected}")
    return shape


def _read_into(entry: IO[bytes], array: np.ndarray) -> None:
    flat = array.reshape(-1).view(np.uint8)
    for start in range(0, len(flat), _BLOCK):
        block = flat[start : start + _BLOCK]
        block[:] = np.frombuffer(entry.read(len(block)), np.uint8, len(block))
    _expect_end(entry)


def _expect_end(entry: IO[bytes]) -> None:
    if entry.read(1):  # reaching the end is also what makes zipfile compare the checksum
        raise ValueError(f"{entry.name} is too long")


def write(path: Path, collected: Visitor) -> None:
    """Write a file whole or not at all: it takes the name `path` only once it is on disk."""
    path = Path(os.path.realpath(path))
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as raw:
            with contextlib.suppress(OSError):  # there may be no earlier file
                shutil.copymode(path, partial)
            with zipfile.ZipFile(raw, "w") as file:
                file.writestr(_HEADER, json.dumps(collected.values))
                for name, array in collected.arrays.items():
                    _write_array(file, name, array)
            raw.flush()
            os.fsync(raw.fileno())
        os.replace(partial, path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None  # name the user's path
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _write_array(file: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    if array.dtype.hasobject:  # frames, as bytes of differing sizes
        sizes = np.empty(len(array), np.int32)
        with file.open(f"{name}.bin", "w", force_zip64=True) as entry:
            for start in range(0, len(array), 256):
                # An interrupted add can leave a row that was claimed but still holds 0.
                frames = [frame or b"" for frame in array[start : start + 256].tolist()]
                sizes[start : start + 256] = list(map(len, frames))
                entry.write(b"".join(frames))
        array = sizes
    with file.open(f"{name}.npy", "w", force_zip64=True) as entry:
        np.lib.format.write_array_header_1_0(entry, np.lib.format.header_data_from_array_1_0(array))
        flat = array.reshape(-1).view(np.uint8)
        for start in range(0, len(flat), _BLOCK):
            entry.write(flat[start : start + _BLOCK].data)


@contextlib.contextmanager
def read(path: Path) -> Iterator[Restorer]:
    """Open a file for restoring, and name the cause of whatever goes wrong with it."""
    with open(path, "rb") as raw:
        start = raw.read(30 + len(_HEADER))  # a ZIP begins with its first entry's name, at byte 30
        if not (b"PK\x03\x04".startswith(start[:4]) and _HEADER.encode().startswith(start[30:])):
            raise ValueError(f"cannot load {path}: it is not an envtools replay file")
        if not zipfile.is_zipfile(raw):
            raise ValueError(f"cannot load {path}: it is cut short, as by an unfinished copy")
        try:
            with zipfile.ZipFile(raw) as file:
                yield _FileRestorer(file)
        except NewerFormatError as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # damaged bytes can trip zipfile and NumPy in many ways
            raise ValueError(f"cannot load {path}: it is corrupt ({error!r})") from error


def refuse_unsavable(empty: Nest, name: str) -> None:
    """Raise for the data that a file could hold only as a pickle."""
    for path, leaf in nest.named_leaves(empty, name):
        if leaf.dtype.hasobject:
            raise TypeError(
                f"cannot save {path}: it holds Python objects, as from a Text, Sequence, Graph or "
                "OneOf space, and a replay file never uses pickle. Encode it as numbers, or "
                "pickle the buffer yourself"
            )
    try:
        savable = nest.layout(decode(json.loads(json.dumps(encode(empty)))), 1)
    except TypeError:
        savable = None
    if savable != nest.layout(empty, 1):
        raise TypeError(f"cannot save {name}: the keys of its dicts must be strings or integers")


def encode(empty: Nest) -> Any:
    """Describe a nest's structure, dtypes and item shapes in JSON's terms."""
    if isinstance(empty, dict):
        return {"dict": [[key, encode(item)] for key, item in empty.items()]}
    if isinstance(empty, tuple):
        names = {"name": type(empty).__name__, "fields": getattr(empty, "_fields", None)}
        return {"tuple": [encode(item) for item in empty], **(names if names["fields"] else {})}
    return {"dtype": empty.dtype.str, "shape": empty.shape[1:]}


def decode(description: Any) -> Nest:
    """Build a nest with no rows from the result of `encode`."""
    if "dict" in description:
        return {key: decode(item) for key, item in description["dict"]}
    if "tuple" in description:
        items = [decode(item) for item in description["tuple"]]
        if "fields" not in description:
            return tuple(items)
        return _named_tuple(description["name"], tuple(description["fields"]), items)
    return np.zeros((0, *description["shape"]), description["dtype"])


def _named_tuple(name: str, fields: tuple[str, ...], items: list[Any]) -> tuple[Any, ...]:
    return _stand_in(name, fields)(*items)


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    """Make a class in place of a saved named tuple's, since loading never imports code."""
    base = collections.namedtuple(name, fields, rename=True)  # type: ignore[misc]

    def reduce(self: Any) -> tuple[Any, ...]:
        return _named_tuple, (name, fields, list(self))

    return type(name, (base,), {"__slots__": (), "__reduce__": reduce})
