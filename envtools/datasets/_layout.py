"""What a dataset's steps look like, and so which columns each of its parts has.

Each array of a step has an encoding, which keeps it in one or more columns: as it is, as text, or
as frames. `docs/dataset-format.md` lists the columns.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from envtools._data import assembly, checks, nest
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._table.schema import Schema
from envtools._table.table import STEP, Parts, beside
from envtools.buffers import _archive, _frame_codec
from envtools.buffers._frame_codec import FrameWriter, ImageOptions, Stack

STEPS = "steps"
EPISODES = "episodes"
EPISODE = np.dtype([("first", "<i8"), ("length", "<i8"), ("ended", "<i4"), ("whole", "<i4")])

NewRows = dict[str, np.ndarray]  # by column
RowCount = Callable[[str], int]  # how many rows a column has so far


class Neighbours(NamedTuple):
    """What new observations may share frames with."""

    order: np.ndarray  # it puts them in the order of time
    lanes: np.ndarray  # of each one
    latest: dict[str, dict[int, Stack]]  # by column and lane; encoding brings it up to date


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """How one array is stored. This base class stores its rows as they are.

    Attributes:
        column: The name of its file, such as `obs.0`.
        empty: Its dtype and item shape, with no rows.
    """

    column: str
    empty: np.ndarray

    def columns(self) -> dict[str, np.ndarray]:
        """Return each column that it needs, with no rows."""
        return {self.column: self.empty}

    def encode(self, values: np.ndarray, count: RowCount, near: Neighbours | None) -> NewRows:
        """Return the rows to append to each column, so as to store `values`."""
        return {self.column: values}

    def take(self, files: Mapping[str, Parts], rows: np.ndarray) -> np.ndarray:
        """Copy some values back out."""
        return files[self.column].take(rows)


class TextEncoding(Encoding):
    """Strings. Each is the start and size of its UTF-8 in a column of bytes."""

    def columns(self) -> dict[str, np.ndarray]:
        spans = np.zeros((*self.empty.shape, 2), "<i8")
        return {self.column: spans, f"{self.column}.bytes": np.zeros(0, "u1")}

    def encode(self, values: np.ndarray, count: RowCount, near: Neighbours | None) -> NewRows:
        # A mission is repeated in each step of its episode, so equal strings share their bytes.
        numbers: dict[str, int] = {}
        which = [numbers.setdefault(text, len(numbers)) for text in values.flat]
        encoded = [text.encode(errors="surrogatepass") for text in numbers]
        data, spans = _end_to_end(encoded, count(f"{self.column}.bytes"))
        return {self.column: spans[which].reshape(*values.shape, 2), f"{self.column}.bytes": data}

    def take(self, files: Mapping[str, Parts], rows: np.ndarray) -> np.ndarray:
        spans = files[self.column].take(rows)
        pieces = _pieces(files[f"{self.column}.bytes"], rows, spans)
        try:
            texts = [str(piece.data, "utf-8", "surrogatepass") for piece in pieces]
        except UnicodeDecodeError as error:
            raise ValueError(f"the dataset's text is damaged ({error})") from None
        return np.array(texts, object).reshape(spans.shape[:-1])


@dataclasses.dataclass(frozen=True, eq=False)
class FrameEncoding(Encoding):
    """An image or a stack of them, as the numbers of its `depth` frames.

    A row of the frames' column has a frame's bytes. With `compress` it has the start and size of
    its block in a column of bytes, and the number of its key frame.
    """

    depth: int
    frame_bytes: int
    compress: bool

    def columns(self) -> dict[str, np.ndarray]:
        result: NewRows = {self.column: np.zeros((0, self.depth), "<i4")}
        if self.compress:
            result[f"{self.column}.frames"] = np.zeros((0, 3), "<i8")
            result[f"{self.column}.bytes"] = np.zeros(0, "u1")
        else:
            result[f"{self.column}.frames"] = np.zeros((0, self.frame_bytes), "u1")
        return result

    def encode(self, values: np.ndarray, count: RowCount, near: Neighbours | None) -> NewRows:
        assert near is not None  # only observations are stored as frames
        frames = f"{self.column}.frames"
        blocks = f"{self.column}.bytes"
        writer = FrameWriter(count(frames), self.depth, self.compress)
        latest = near.latest[self.column] = dict(near.latest.get(self.column, {}))
        numbers = np.empty((len(values), self.depth), np.int32)
        stacks = [values[i] for i in near.order.tolist()]
        numbers[near.order] = writer.add(stacks, near.lanes[near.order], latest)
        if not self.compress:
            pixels = np.frombuffer(b"".join(writer.blocks), np.uint8)
            return {self.column: numbers, frames: pixels.reshape(-1, self.frame_bytes)}
        data, spans = _end_to_end(writer.blocks, count(blocks))
        return {self.column: numbers, frames: np.column_stack([spans, writer.keys]), blocks: data}

    def take(self, files: Mapping[str, Parts], rows: np.ndarray) -> np.ndarray:
        frames = files[f"{self.column}.frames"]

        def blocks_of(needed: np.ndarray) -> list[np.ndarray]:
            return _pieces(files[f"{self.column}.bytes"], needed, frames.take(needed))

        numbers = beside(rows, files[self.column].take(rows)).ravel()
        found = frames.take(numbers)
        if self.compress:
            keys = beside(numbers, found[:, 2])
            found = _frame_codec.expand(numbers, keys, blocks_of, self.frame_bytes)
        return np.ndarray(rows.shape + self.empty.shape[1:], self.empty.dtype, found)


def _end_to_end(pieces: list[bytes], start: int) -> tuple[np.ndarray, np.ndarray]:
    """Join pieces that will lie from `start` on. Also return each one's start and size."""
    sizes = np.array([len(piece) for piece in pieces], np.int64)
    starts = start + sizes.cumsum() - sizes
    return np.frombuffer(b"".join(pieces), np.uint8), np.column_stack([starts, sizes])


def _pieces(data: Parts, rows: np.ndarray, spans: np.ndarray) -> list[np.ndarray]:
    """View the bytes whose starts and sizes, `spans`, were found in `rows`."""
    starts = beside(rows, spans[..., 0])
    return list(map(data.span, starts.ravel().tolist(), spans[..., 1].ravel().tolist()))


class FileLayout:
    """The structure, shapes and dtypes of the first chunk, and how each array is stored.

    Attributes:
        encodings: For "obs", "action", "extras" and any "state", a nest with one for each array.
        columns: Every column of a part, with no rows.
        names: What a user calls the array that a column holds, such as `obs['speed']`.
    """

    def __init__(self, schema: Schema, options: ImageOptions) -> None:
        _frame_codec.check_options(schema.obs, *options)
        self.schema = schema
        self.options = options
        self.columns = {STEPS: np.zeros(0, STEP), EPISODES: np.zeros(0, EPISODE)}
        self.names: dict[str, str] = {}
        self.encodings: dict[str, object] = {}
        for field, empty in schema.structure.items():
            _archive.refuse_unsavable(empty, field)
            names = enumerate(name for name, _ in nest.named_leaves(empty, field))
            self.encodings[field] = nest.apply(functools.partial(self._add, field, names), empty)

    def _add(self, field: str, names: Iterator[tuple[int, str]], leaf: np.ndarray) -> Encoding:
        """Choose an encoding for a field's next array, and add its columns."""
        number, name = next(names)
        column = f"{field}.{number}"
        encoding = Encoding(column, leaf)
        if leaf.dtype.hasobject:
            encoding = TextEncoding(column, leaf)
        elif field == "obs" and (depth := _frame_codec.depth_of(leaf, *self.options)):
            size = nest.row_bytes(leaf) // depth
            encoding = FrameEncoding(column, leaf, depth, size, self.options.compress)
        self.columns |= encoding.columns()
        self.names[column] = name
        return encoding

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> FileLayout:
        structure: Any = _archive.decode(saved["structure"])
        options = ImageOptions.checked(saved["frame_stack"], saved["compress"])
        return cls(Schema(**structure), options)

    def to_json(self) -> dict[str, object]:
        return {"structure": _archive.encode(self.schema.structure), **self.options._asdict()}

    def check(self, chunk: Chunk) -> None:
        """Refuse a chunk that does not fit, and name the field."""
        self.schema.check(chunk, "the dataset's earlier data", with_state=True)
        if self.schema.has_objects:
            cells = np.flatnonzero(chunk.valid)
            _check_text("next_obs", assembly.next_obs_at(chunk, cells))
            for field in ("obs", "action", "extras"):
                _check_text(field, nest.take_cells(getattr(chunk, field), cells))
        if chunk.state is not None:
            _check_text("state", chunk.state)


def _check_text(field: str, data: Nest) -> None:
    for name, leaf in nest.named_leaves(data, field):
        for item in leaf.flat if leaf.dtype.hasobject else ():
            if not isinstance(item, str):
                raise TypeError(
                    f"a dataset holds numbers and strings, and never uses pickle, but {name} has "
                    f"{checks.brief(item)}; encode it as numbers or text"
                )
