"""`Snapshot`: a dataset's files, mapped as they were at one moment."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np

from envtools._data import nest
from envtools._table.mapped import PART_BITS, Columns, MappedTable, Parts
from envtools._table.table import Rows
from envtools.datasets import _folder, _lanes
from envtools.datasets._layout import EPISODE, EPISODES, STEPS, Layout
from envtools.datasets._mapping import map_file
from envtools.datasets._part import Extent, Record, column_path

_CHECKED_AT_ONCE = 2**20  # bytes

Mapped = dict[str, np.ndarray]  # a part's columns


class Snapshot:
    """It never changes, whatever writers do later.

    Args:
        earlier: A snapshot of the same folder. Parts that have not changed keep its mappings.
    """

    def __init__(
        self, folder: Path, layout: Layout, records: list[Record], earlier: Snapshot | None
    ) -> None:
        self._folder = folder
        self.layout = layout
        self.records = records
        self._mapped: list[Mapped] = []
        for number, record in enumerate(records):
            if earlier is not None and earlier.records[number : number + 1] == [record]:
                self._mapped.append(earlier._mapped[number])
                continue
            mapped = {}
            for column in layout.columns:
                mapped[column] = self._map(number, column, scattered=column != EPISODES)
            self._mapped.append(mapped)
        self.table = self._table()

    @functools.cached_property
    def episodes(self) -> np.ndarray:
        """Every episode of every part, with `first` as a row of the table."""
        found = []
        for number, record in enumerate(self.records):
            stored = self._mapped[number][EPISODES]
            episodes = np.concatenate([stored, _lanes.unfinished(record.running)], dtype=EPISODE)
            steps = record.extents[STEPS].rows
            first = episodes["first"]
            lengths = episodes["length"]
            fit = (first >= 0) & (first < steps) & (lengths > 0) & (lengths <= steps)
            if not fit.all() or lengths.sum() != steps:
                raise ValueError(
                    f"{self._path(number, EPISODES)} is damaged: a number is out of range"
                )
            first += number << PART_BITS
            found.append(episodes)
        return np.concatenate(found)

    @functools.cached_property
    def whole_episodes(self) -> np.ndarray:
        """The places in `episodes` of those that have their start and their end."""
        return np.flatnonzero(self.episodes["whole"])

    def verify(self) -> None:
        """Read every column through, and raise if any does not match its checksum."""
        _folder.layout_of(self._folder, self.records)  # a file may have been cut since
        damaged = []
        for number, record in enumerate(self.records):
            for column in self.layout.columns:
                values = self._map(number, column, scattered=False)
                rows = max(1, _CHECKED_AT_ONCE // max(1, nest.row_bytes(values)))
                extent = Extent()
                for start in range(0, len(values), rows):
                    extent = extent.extended(column, values[start : start + rows])
                if extent != record.extents[column]:
                    damaged.append(str(self._path(number, column)))
        if damaged:
            raise ValueError(
                f"these files are damaged, as their checksums show: {', '.join(damaged)}"
            )

    def _table(self) -> MappedTable:
        columns = {name: Parts([part[name] for part in self._mapped]) for name in self._mapped[0]}

        def reader(encodings: object) -> Rows:
            readers = nest.apply(lambda encoding: encoding.reader(columns), encodings)
            return Columns(readers) if isinstance(readers, (dict, tuple)) else readers

        fields = {field: reader(each) for field, each in self.layout.encodings.items()}
        return MappedTable(
            columns[STEPS], fields["obs"], fields["action"], fields["extras"], fields.get("state")
        )

    def _path(self, number: int, column: str) -> Path:
        return column_path(_folder.part_folder(self._folder, number), column)

    def _map(self, number: int, column: str, *, scattered: bool) -> np.ndarray:
        """Map the rows of a column that count, to be read in order or at `scattered` places."""
        record = self.records[number]
        empty = self.layout.columns[column]
        shape = (record.extents[column].rows, *empty.shape[1:])
        size = shape[0] * nest.row_bytes(empty)
        if not size:
            return np.zeros(shape, empty.dtype)
        has_open_steps = column == STEPS and bool(record.open_steps)
        path = self._path(number, column)
        memory = map_file(path, size, private=has_open_steps, scattered=scattered)
        values = np.ndarray(shape, empty.dtype, memory)
        if has_open_steps:
            # Their writer may have edited these since. Writing to a page also makes it our own.
            values["next"][record.open_steps] = 0
            values["truncated"][[last for _, last, _ in record.running]] = False
        return values
