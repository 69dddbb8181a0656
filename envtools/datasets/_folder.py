"""A dataset's folder: its manifest, and how writers come by parts of their own without a lock."""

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
from envtools.datasets._layout import STEPS, Layout

# What `part.json` says: how much of each column counts, and which steps may yet change.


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


VERSION = 1
_FORMAT = "envtools.dataset"
_MANIFEST = "manifest.json"
_FREE = "free"  # an empty file in a part whose writer has closed it


class Contents(NamedTuple):
    """All that a dataset held at one moment. Without parts it has no layout yet."""

    layout: Layout | None
    records: list[Record]


def checked_path(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a str or a Path, got {checks.brief(path)}")
    return Path(path).absolute()  # the program may change its directory later


def part_folder(folder: Path, number: int) -> Path:
    return folder / f"part-{number:05}"


def create(folder: Path) -> None:
    """Make a new or empty folder a dataset, and leave any other as it is."""
    if folder.is_file():
        return
    folder.mkdir(parents=True, exist_ok=True)
    if all(name.startswith(".") for name in os.listdir(folder)):
        _write_manifest(folder)
        _sync_folder(folder.parent)


def read(folder: Path) -> Contents:
    """Read the manifest and each part's record, and check that the files are all there."""
    promised = _read_manifest(folder)
    # Parts appear in order, so one that was listed a moment ago cannot lie past a true gap.
    listed = {path for path in folder.glob("part-*") if path.name[5:].isdigit()}
    parts = [part_folder(folder, number) for number in range(_count_parts(folder))]
    if len(parts) < promised or listed - set(parts):
        raise ValueError(
            f"{part_folder(folder, len(parts))} is missing, as from an unfinished copy. "
            f'If you removed it, number the rest without gaps, and lower "parts" in {_MANIFEST}'
        )
    records = [Record.read(part) for part in parts]
    return Contents(layout_of(folder, records), records)


def layout_of(folder: Path, records: list[Record]) -> Layout | None:
    """Return the layout of a dataset's parts, having checked their files against it."""
    if not records:
        return None
    try:
        layout = Layout.from_json(records[0].layout)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{part_folder(folder, 0) / RECORD} is damaged ({error})") from error
    for number, record in enumerate(records):
        part = part_folder(folder, number)
        if record.layout != records[0].layout or record.extents.keys() != layout.columns.keys():
            raise ValueError(f"{part} has another layout than the dataset's first part")
        for column, empty in layout.columns.items():
            _check_size(
                column_path(part, column), record.extents[column].rows * nest.row_bytes(empty)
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
        manifest = {"format": _FORMAT, "version": VERSION, "parts": count}
        write_whole(folder / _MANIFEST, json.dumps(manifest) + "\n")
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
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged or cut short ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise ValueError(
            f"{folder} is not an envtools dataset: its {_MANIFEST} is another program's"
        )
    version = manifest.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} is damaged: its version is {version!r}")
    check_version(f"the dataset {folder}", version, VERSION)
    parts = manifest.get("parts", 0)
    if type(parts) is not int:
        raise ValueError(f"{path} is damaged: its number of parts is {parts!r}")
    return parts


def _check_size(path: Path, needed: int) -> None:
    if not path.is_file():
        raise ValueError(f"{path} is missing, as from an unfinished copy")
    size = path.stat().st_size
    if size < needed:
        raise ValueError(
            f"{path} is cut short, as by an unfinished copy: it has {size:,} of {needed:,} bytes"
        )


def take_free_part(folder: Path, count: int) -> Path | None:
    """Take over one of the first `count` parts that was closed. Only one writer can win each."""
    for number in range(count):
        part = part_folder(folder, number)
        taken = _hidden(part)
        try:
            os.rename(part / _FREE, taken)
        except FileNotFoundError:
            continue
        taken.unlink()
        return part
    return None


def free_part(part: Path) -> None:
    """Let a later writer go on in a part, so that many short runs do not make many files."""
    (part / _FREE).touch()


def add_part(folder: Path, number: int, layout: Layout) -> Path | None:
    """Make an empty part, or return None if another writer has just taken that number."""
    part = part_folder(folder, number)
    draft = _hidden(folder)
    draft.mkdir()
    try:
        for column in layout.columns:
            column_path(draft, column).touch()
        write_whole(draft / RECORD, Record.empty(layout).to_text(layout))
        os.rename(draft, part)  # it cannot replace a folder that has files in it
    except OSError:
        if part.exists():
            return None
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _sync_folder(folder)
    _write_manifest(folder)
    return part


def write_whole(path: Path, text: str) -> None:
    """Replace a file at one stroke, and return once that is on the disk."""
    draft = _hidden(path.parent)
    try:
        with open(draft, "x", encoding="ascii") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _hidden(folder: Path) -> Path:
    return folder / f".{secrets.token_hex(8)}.partial"


def _sync_folder(folder: Path) -> None:
    """Make a new name in a folder survive a power cut. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
