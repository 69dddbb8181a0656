"""Writing to a part's columns, in such a way that a failed add leaves no trace."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from envtools._data import nest
from envtools.datasets._lanes import Edits
from envtools.datasets._layout import STEPS, Layout
from envtools.datasets._part import Extent, as_bytes, column_path, step_sum


class Files:
    """A part's open files. They have no buffers, which a forked child could write a second time."""

    def __init__(self, part: Path, layout: Layout) -> None:
        self.empty = layout.columns
        self._row_bytes = {column: nest.row_bytes(rows) for column, rows in self.empty.items()}
        with contextlib.ExitStack() as stack:
            self._files = {
                column: stack.enter_context(open(column_path(part, column), "r+b", buffering=0))
                for column in layout.columns
            }
            self.close = stack.pop_all().close

    @property
    def in_place(self) -> bool:
        """The files are still at their paths, where another dataset might have been made since."""
        file = self._files[STEPS]
        try:
            return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
        except FileNotFoundError:
            return False

    def write(self, column: str, row: int, values: np.ndarray) -> None:
        """Write contiguous rows from `row` on."""
        file = self._files[column]
        data = as_bytes(values)
        with _naming(file.name):
            file.seek(row * self._row_bytes[column])
            while data:  # a write may stop short
                data = data[file.write(data) :]

    def trim(self, extents: dict[str, Extent]) -> None:
        """Give back the room of all rows that do not count, if that is possible."""
        for column, file in self._files.items():
            with contextlib.suppress(OSError):
                file.truncate(extents[column].rows * self._row_bytes[column])

    def sync(self) -> None:
        """Return once all that was written is on the disk."""
        for file in self._files.values():
            with _naming(file.name):
                os.fsync(file.fileno())


class Draft:
    """Rows that are written past the end of the columns, and count only once `extents` is kept."""

    def __init__(self, files: Files, extents: dict[str, Extent]) -> None:
        self._files = files
        self.extents = dict(extents)

    def rows(self, column: str) -> int:
        return self.extents[column].rows

    def append(self, column: str, values: np.ndarray) -> None:
        if len(values):
            values = np.ascontiguousarray(values, self._files.empty[column].dtype)
            self._files.write(column, self.rows(column), values)
            self.extents[column] = self.extents[column].extended(column, values)

    def edit(self, edits: Edits) -> None:
        """Rewrite open steps. A reader does not trust the file for those, so this does no harm."""
        where, old, new = edits
        if not len(where):
            return
        order = where.argsort()
        for group in np.split(order, np.flatnonzero(np.diff(where[order]) != 1) + 1):
            self._files.write(STEPS, where.item(group[0]), new.take(group))
        rows, checksum = self.extents[STEPS]
        checksum += step_sum(where, new) - step_sum(where, old)
        self.extents[STEPS] = Extent(rows, checksum % 2**64)


@contextlib.contextmanager
def _naming(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise
