"""A dataset's folder: its manifest, its parts, and each part's record.

Writers need no lock. Each has a part to itself, which it wins by a step that only one can take.
A part's columns only grow, and its record, `part.json`, says how much of each has been synced.
Its journal tells of the rest.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from envtools._data import checks, nest
from envtools._data.saving import check_version
from envtools._system import patiently, sync_folder
from envtools.buffers._archive import replacing
from envtools.datasets._layout import STEPS, FileLayout

VERSION = 1
RECORD = "part.json"
FREE = "free"  # an empty file in a part that its writer has closed, so that a later one may go on
_MANIFEST = "manifest.json"
_FORMAT = "envtools.dataset"
_MISSING = "is missing, as from an unfinished copy"
# What systems put in a new volume or an empty folder, besides hidden files.
_SYSTEM_NAMES = {"lost+found", "System Volume Information", "$RECYCLE.BIN", "desktop.ini"}


class Extent(NamedTuple):
    """The rows of a column that count, and their checksum. A file may go on past them."""

    rows: int = 0
    checksum: int = 0

    def extended(self, column: str, values: np.ndarray) -> Extent:
        """Return the extent with some more contiguous rows."""
        if column == STEPS:
            index = np.arange(self.rows, self.rows + len(values), dtype=np.int64)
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
    places = per_step * index[:, None] + np.arange(per_step, dtype=np.int64)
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
    def of_tails(
        cls, layout: dict[str, Any], extents: dict[str, Extent], tails: list[list[int]]
    ) -> Record:
        """Make a record from the `OpenLanes.open_tails` of all streams."""
        running = [[first, last, length] for first, last, length in tails if length]
        return cls(layout, extents, [last for _, last, _ in tails], running)

    def checksum(self) -> int:
        """Return the number from which the checksums of this record's journal start."""
        return _checksum([list(self.extents.values()), self.open_steps, self.running])

    def write(self, part: Path, layout: FileLayout) -> None:
        """Replace a part's record, and return once that is on the disk."""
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
        _write_json(part / RECORD, {**saved, "checksum": _checksum(saved)})

    @classmethod
    def read(cls, part: Path) -> Record:
        path = part / RECORD
        try:
            saved = json.loads(patiently(path.read_bytes))
            if saved.pop("checksum") != _checksum(saved):
                raise ValueError("it does not match its checksum")
            columns = saved["columns"].items()
            extents = {name: Extent(entry["rows"], entry["checksum"]) for name, entry in columns}
            return cls(saved["layout"], extents, saved["open_steps"], saved["running"])
        except FileNotFoundError:
            raise ValueError(f"{path} {_MISSING}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is damaged or cut short ({error})") from error


def column_path(folder: Path, column: str) -> Path:
    return folder / f"{column}.bin"


def _description(layout: FileLayout, column: str) -> dict[str, object]:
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


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # the program may change its directory later


def part_folder(folder: Path, number: int) -> Path:
    return folder / f"part-{number:05}"


def create(folder: Path) -> None:
    """Make a new or empty folder a dataset, and leave any other as it is."""
    if folder.is_file():
        return
    folder.mkdir(parents=True, exist_ok=True)
    if all(name.startswith(".") or name in _SYSTEM_NAMES for name in os.listdir(folder)):
        _write_manifest(folder)
        sync_folder(folder.parent)


def read(folder: Path) -> list[Record]:
    """Return each part's record, having checked that no part is missing."""
    promised = _read_manifest(folder)
    # Parts appear in order, so one that was listed a moment ago cannot lie past a true gap.
    listed = {path for path in folder.glob("part-*") if path.name[5:].isdigit()}
    parts = [part_folder(folder, number) for number in range(_count_parts(folder))]
    if len(parts) < promised or listed - set(parts):
        raise ValueError(
            f"{part_folder(folder, len(parts))} {_MISSING}. "
            f'If you removed it, number the rest without gaps, and lower "parts" in {_MANIFEST}'
        )
    return [Record.read(part) for part in parts]


def layout_of(folder: Path, records: list[Record]) -> FileLayout | None:
    """Return the layout of a dataset's parts, if it has any, and check their files against it."""
    if not records:
        return None
    layout = FileLayout.from_json(records[0].layout)
    for number, record in enumerate(records):
        part = part_folder(folder, number)
        if record.layout != records[0].layout or record.extents.keys() != layout.columns.keys():
            raise ValueError(f"{part} has another layout than the dataset's first part")
        for column, empty in layout.columns.items():
            path = column_path(part, column)
            needed = record.extents[column].rows * nest.row_bytes(empty)
            if not path.is_file():
                raise ValueError(f"{path} {_MISSING}")
            if path.stat().st_size < needed:
                raise ValueError(
                    f"{path} is cut short, as by an unfinished copy: it needs {needed:,} bytes"
                )
    return layout


def _count_parts(folder: Path) -> int:
    count = 0
    while part_folder(folder, count).exists():
        count += 1
    return count


def _write_manifest(folder: Path) -> None:
    """Count the parts in the manifest, so that a copy without the last of them is noticed."""
    written = None
    # This may replace the higher count of another writer, so look again afterwards.
    while (count := _count_parts(folder)) != written:
        _write_json(folder / _MANIFEST, {"format": _FORMAT, "version": VERSION, "parts": count})
        written = count


def _read_manifest(folder: Path) -> int:
    """Check the manifest, and return the number of parts that there must at least be."""
    path = folder / _MANIFEST
    if not folder.exists():
        raise FileNotFoundError(f"there is no dataset at {folder}")
    if not path.is_file():
        hint = "a replay file opens with ReplayBuffer.load"
        if (folder.parent / _MANIFEST).is_file():
            hint = f"did you mean {folder.parent}?"
        elif folder.is_dir():
            hint = "a ChunkWriter makes one in a new or empty folder"
        raise ValueError(f"{folder} is not an envtools dataset, as it has no {_MANIFEST}; {hint}")
    try:
        manifest = json.loads(patiently(path.read_bytes))
    except ValueError as error:
        raise ValueError(f"{path} is damaged or cut short ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise ValueError(
            f"{folder} is not an envtools dataset: its {_MANIFEST} is another program's"
        )
    version = checks.integer(f"the version in {path}", manifest.get("version"))
    check_version(f"the dataset {folder}", version, VERSION)
    return checks.integer(f'"parts" in {path}', manifest.get("parts", 0), low=0)


def take_free_part(folder: Path, count: int) -> Path | None:
    """Take over one of the first `count` parts that was closed. Only one writer can win each."""
    for number in range(count):
        part = part_folder(folder, number)
        if not (part / FREE).exists():
            continue
        # On Windows, two processes can both succeed in deleting or renaming one file.
        taking = part / ".taking"
        try:
            taking.mkdir()
            try:
                (part / FREE).unlink()
            finally:
                taking.rmdir()
        except (FileExistsError, FileNotFoundError, PermissionError):
            continue
        sync_folder(part)  # or a power cut could free the part again, with steps in its journal
        return part
    return None


def add_part(folder: Path, number: int, layout: FileLayout) -> Path | None:
    """Make an empty part, or return None if another writer has just taken that number."""
    part = part_folder(folder, number)
    draft = folder / f".{secrets.token_hex(8)}.partial"
    draft.mkdir()
    try:
        for column in layout.columns:
            column_path(draft, column).touch()
        extents = dict.fromkeys(layout.columns, Extent())
        Record(layout.to_json(), extents, [], []).write(draft, layout)
        patiently(os.rename, draft, part)  # it cannot replace a folder that has files in it
    except OSError:
        if part.exists():
            return None
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    sync_folder(folder)
    _write_manifest(folder)
    return part


def _write_json(path: Path, value: object) -> None:
    """Replace a file at one stroke, and return once that is on the disk."""
    with replacing(path, prefix=".") as file:  # a draft that a kill leaves is hidden
        file.write(json.dumps(value).encode() + b"\n")
