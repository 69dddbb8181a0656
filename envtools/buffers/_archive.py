"""The replay file's container: a ZIP of one JSON header and NumPy arrays."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import json
import os
import secrets
import shutil
import time
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from envtools import _system
from envtools._data import nest
from envtools._data.nest import Nest
from envtools._data.saving import NewerFormatError

_HEADER = "envtools-replay.json"
_BLOCK = 2**20
_OBJECTS_AT_ONCE = 256
_UNWRITTEN = -1  # in place of a size: a cell for text that still holds the 0 it began with

Header = dict[str, Any]  # as JSON has it


class Contents:
    """What is saved: a header, and arrays by name."""

    def __init__(self, header: Header, arrays: dict[str, np.ndarray]) -> None:
        self.header = header
        self.arrays = arrays

    def array(self, name: str) -> np.ndarray:
        """Return a small array of any length."""
        return self.arrays[name]

    def read_into(self, name: str, out: np.ndarray) -> None:
        """Fill `out` from an array of just that shape."""
        out[...] = self.arrays[name]


class _File(Contents):
    """Each array is read straight into its place, so that loading does not double memory."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        super().__init__(json.loads(file.read(_HEADER)), {})
        self._file = file

    def array(self, name: str) -> np.ndarray:
        return np.load(io.BytesIO(self._file.read(f"{name}.npy")), allow_pickle=False)

    def read_into(self, name: str, out: np.ndarray) -> None:
        if out.dtype.hasobject:
            self._read_objects(name, out.reshape(-1))
            return
        with self._file.open(f"{name}.npy") as entry:
            np.lib.format.read_magic(entry)
            if np.lib.format.read_array_header_1_0(entry) != (out.shape, False, out.dtype):
                raise ValueError(f"{name} does not hold {out.dtype} of the shape {out.shape}")
            for block in _blocks(out):
                block[:] = np.frombuffer(entry.read(len(block)), np.uint8, len(block))
            _expect_end(entry)

    def _read_objects(self, name: str, out: np.ndarray) -> None:
        is_text = name in self.header.get("text", ())
        sizes = self.array(name).tolist()
        with self._file.open(f"{name}.bin") as entry:
            for i, size in zip(range(len(out)), sizes, strict=True):
                if not is_text:
                    out[i] = entry.read(size)
                elif size != _UNWRITTEN:
                    out[i] = entry.read(size).decode(errors="surrogatepass")
            _expect_end(entry)


def _blocks(array: np.ndarray) -> list[np.ndarray]:
    """View a contiguous array's bytes in pieces, as zipfile copies what it reads and writes."""
    flat = array.reshape(-1).view(np.uint8)
    return [flat[start : start + _BLOCK] for start in range(0, len(flat), _BLOCK)]


def _expect_end(entry: IO[bytes]) -> None:
    if entry.read(1):  # reaching the end is also what makes zipfile compare the checksum
        raise ValueError(f"{entry.name} is too long")


def _refuse_special_file(path: Path) -> None:
    """Saving would replace a pipe or a device, and loading would wait on it."""
    if path.is_dir():
        raise IsADirectoryError(f"path must be a file, but {path} is a folder")
    if path.exists() and not path.is_file():
        raise ValueError(f"path must be a regular file, but {path} is a pipe, socket or device")


@contextlib.contextmanager
def replacing(path: Path, prefix: str) -> Iterator[IO[bytes]]:
    """Write a file whole or not at all, and return once it is on the disk.

    The bytes go to a draft beside `path`, whose name begins with `prefix`. The rest of that name is
    random, so one writer can never put another's unfinished draft in place.
    """
    draft = path.with_name(f"{prefix}{secrets.token_hex(8)}.partial")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):  # there may be no earlier file
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _system.patiently(os.replace, draft, path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None  # name the user's path
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    _system.sync_folder(path.parent)


def write(path: Path, contents: Contents) -> None:
    """Save a replay file. If that fails, an earlier file at `path` stays whole."""
    _refuse_special_file(path)
    path = Path(os.path.realpath(path))  # a link stays a link
    prefix = f"envtools-{zlib.crc32(os.fsencode(path.name)):08x}-"  # the name may be too long
    for left in path.parent.glob(f"{prefix}*.partial"):  # the drafts of saves that were killed
        with contextlib.suppress(OSError):
            # On Windows, another save may be waiting for a reader to close the file.
            if abs(time.time() - left.stat().st_mtime) < _system.BUSY_FILE_SECONDS:
                with open(left, "rb") as draft:  # this raises while that save tries to rename it
                    if zipfile.is_zipfile(draft):
                        continue
            left.unlink()
    with replacing(path, prefix) as raw, zipfile.ZipFile(raw, "w") as file:
        file.writestr(_HEADER, json.dumps(contents.header))
        for name, array in contents.arrays.items():
            if array.dtype.hasobject:
                is_text = name in contents.header.get("text", ())
                array = _write_objects(file, name, array.reshape(-1), is_text)
            with file.open(f"{name}.npy", "w", force_zip64=True) as entry:
                description = np.lib.format.header_data_from_array_1_0(array)
                np.lib.format.write_array_header_1_0(entry, description)
                for block in _blocks(array):
                    entry.write(block.data)


def _write_objects(
    file: zipfile.ZipFile, name: str, objects: np.ndarray, is_text: bool
) -> np.ndarray:
    """Write frames or strings end to end, and return their sizes in bytes."""
    sizes = np.empty(len(objects), np.int32)
    with file.open(f"{name}.bin", "w", force_zip64=True) as entry:
        for start in range(0, len(objects), _OBJECTS_AT_ONCE):
            part = slice(start, start + _OBJECTS_AT_ONCE)
            items = objects[part].tolist()
            if is_text:
                items = [item and item.encode(errors="surrogatepass") for item in items]
            items = [item or b"" for item in items]  # a cell that was never written holds 0
            sizes[part] = list(map(len, items))
            entry.write(b"".join(items))
    if is_text:
        sizes[objects == 0] = _UNWRITTEN
    return sizes


@contextlib.contextmanager
def read(path: Path) -> Iterator[Contents]:
    """Open a file for reading, and name the cause of whatever goes wrong with it."""
    _refuse_special_file(path)
    with _system.patiently(lambda: open(path, "rb")) as raw:
        start = raw.read(30 + len(_HEADER))  # a ZIP begins with its first entry's name, at byte 30
        if not (b"PK\x03\x04".startswith(start[:4]) and _HEADER.encode().startswith(start[30:])):
            raise ValueError(f"cannot load {path}: it is not an envtools replay file")
        if not zipfile.is_zipfile(raw):
            raise ValueError(f"cannot load {path}: it is cut short, as by an unfinished copy")
        try:
            with zipfile.ZipFile(raw) as file:
                yield _File(file)
        except NewerFormatError as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # damaged bytes can trip zipfile and NumPy in many ways
            raise ValueError(f"cannot load {path}: it is corrupt ({error!r})") from error


def refuse_unsavable(data: Nest, name: str) -> None:
    """Raise for the data that a file could hold only as a pickle."""
    for path, leaf in nest.named_leaves(data, name):
        items = leaf.flat if leaf.dtype.hasobject else ()
        # A cell that was never written holds 0.
        if not all(isinstance(x, str) or (type(x) is int and x == 0) for x in items):
            raise TypeError(
                f"cannot save {path}: it holds Python objects other than strings, as from a "
                "Sequence, Graph or OneOf space, and a replay file never uses pickle. Encode it "
                "as numbers or text, or pickle the buffer yourself"
            )
    try:
        savable = nest.layout(decode(json.loads(json.dumps(encode(data)))), 1)
    except TypeError:
        savable = None
    if savable != nest.layout(data, 1):
        raise TypeError(f"cannot save {name}: the keys of its dicts must be strings or integers")


def encode(empty: Nest) -> Header:
    """Describe a nest's structure, dtypes and item shapes in JSON's terms."""
    if isinstance(empty, Mapping):
        return {"dict": [[nest.plain_key(key), encode(item)] for key, item in empty.items()]}
    if isinstance(empty, tuple):
        description: Header = {"tuple": [encode(item) for item in empty]}
        if fields := getattr(empty, "_fields", None):
            description.update(name=type(empty).__name__, fields=fields)
        return description
    return {"dtype": empty.dtype.str, "shape": empty.shape[1:]}


def decode(description: Header) -> Nest:
    """Build a nest with no rows from the result of `encode`."""
    if "dict" in description:
        return {key: decode(item) for key, item in description["dict"]}
    if "tuple" in description:
        items = [decode(item) for item in description["tuple"]]
        if "fields" not in description:
            return tuple(items)
        return _named_tuple(description["name"], tuple(description["fields"]), items)
    return np.zeros((0, *description["shape"]), description["dtype"])


def _named_tuple(name: str, fields: tuple[str, ...], items: list[Nest]) -> tuple[Nest, ...]:
    """Make a stand-in. Saved pickles name this function, here and in `envtools.buffers`."""
    return _stand_in(name, fields)(*items)


_named_tuple.__module__ = "envtools.buffers"  # the path that a new pickle gives


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> type:
    """Make a class in place of a saved named tuple's, since loading never imports code."""
    base = collections.namedtuple(name, fields, rename=True)  # type: ignore[misc]

    def reduce(self: tuple[Nest, ...]) -> tuple[object, ...]:
        return _named_tuple, (name, fields, list(self))

    return type(name, (base,), {"__slots__": (), "__reduce__": reduce})
