"""What `part.json` says: how much of each column counts, and which steps may yet change."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from envtools._data import checks
from envtools.datasets._layout import STEPS, Layout

RECORD = "part.json"


class Extent(NamedTuple):
    """The rows of a column that count, and their checksum. A file may go on past them."""

    rows: int = 0
    checksum: int = 0

    def extended(self, column: str, values: np.ndarray) -> Extent:
        """Return the extent with some more contiguous rows."""
        if column == STEPS:
            index = np.arange(self.rows, self.rows + len(values))
            checksum = (self.checksum + step_sum(index, values)) % 2**64
        else:
            checksum = zlib.crc32(as_bytes(values), self.checksum)
        return Extent(self.rows + len(values), checksum)


def step_sum(index: np.ndarray, steps: np.ndarray) -> int:
    """Sum the steps' 32-bit words, each times `2 * its place in the file + 1`, modulo `2**64`.

    Unlike a CRC, this is easily brought up to date when an earlier step gets its link.
    """
    per_step = steps.itemsize // 4
    words = steps.view("<u4").reshape(len(steps), per_step)
    places = per_step * index[:, None] + np.arange(per_step)
    return int((words * (2 * places + 1).view(np.uint64)).sum())


def as_bytes(values: np.ndarray) -> memoryview:
    """View a contiguous array of any dtype as bytes."""
    return values.reshape(-1).view(np.uint8).data


class Record(NamedTuple):
    """One state of a part. A step is open while it is the latest of its lane."""

    layout: dict[str, Any]  # as JSON has it
    extents: dict[str, Extent]
    open_steps: list[int]
    running: list[list[int]]  # the first step, last step and length of each unended episode

    @classmethod
    def empty(cls, layout: Layout) -> Record:
        return cls(layout.to_json(), dict.fromkeys(layout.columns, Extent()), [], [])

    def to_text(self, layout: Layout) -> str:
        columns = {
            column: {**_description(layout, column), **self.extents[column]._asdict()}
            for column in layout.columns
        }
        saved = {
            "layout": self.layout,
            "columns": columns,
            "open_steps": self.open_steps,
            "running": self.running,
        }
        return json.dumps({**saved, "checksum": _checksum(saved)}) + "\n"

    @classmethod
    def read(cls, folder: Path) -> Record:
        path = folder / RECORD
        try:
            saved = json.loads(path.read_bytes())
            if saved.pop("checksum") != _checksum(saved):
                raise ValueError("it does not match its checksum")
            extents = {
                column: Extent(checks.integer("rows", entry["rows"], low=0), entry["checksum"])
                for column, entry in saved["columns"].items()
            }
            record = cls(saved["layout"], extents, saved["open_steps"], saved["running"])
            for index in record.open_steps + [run[1] for run in record.running]:
                checks.integer("an open step", index, low=0, high=extents[STEPS].rows - 1)
        except FileNotFoundError:
            raise ValueError(f"{path} is missing, as from an unfinished copy") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is damaged or cut short ({error})") from error
        return record


def column_path(folder: Path, column: str) -> Path:
    return folder / f"{column}.bin"


def _description(layout: Layout, column: str) -> dict[str, object]:
    """Tell NumPy how to open a column."""
    empty = layout.columns[column]
    dtype: object = empty.dtype.str
    if fields := empty.dtype.fields:
        dtype = {
            "names": list(fields),
            "formats": [field[0].str for field in fields.values()],
            "offsets": [field[1] for field in fields.values()],
            "itemsize": empty.itemsize,
        }
    return {"holds": layout.names.get(column, column), "dtype": dtype, "shape": empty.shape[1:]}


def _checksum(saved: object) -> int:
    return zlib.crc32(json.dumps(saved).encode())
