"""How each array of a step's data is kept in columns: as it is, as text, or as frames."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from envtools._data import nest
from envtools._table.mapped import Parts, beside
from envtools._table.table import NOWHERE, Rows
from envtools.buffers import _frame_codec
from envtools.buffers._frame_writer import FrameWriter, Stack


class Appender(Protocol):
    """The columns of a part that is being written."""

    def rows(self, column: str) -> int:
        """Return how many rows a column has."""

    def append(self, column: str, values: np.ndarray) -> None: ...


class Neighbours(NamedTuple):
    """What new observations may share frames with."""

    lanes: np.ndarray  # of each new observation
    latest: dict[str, dict[int, Stack]]  # by column and lane


def no_rows(dtype: object, *item: int) -> np.ndarray:
    return np.zeros((0, *item), dtype)  # type: ignore[call-overload]


@dataclasses.dataclass(frozen=True, eq=False)
class Plain:
    """An array whose rows are stored as they are.

    Attributes:
        column: The name of its file, such as `obs.0`.
        name: What a user calls it, such as `obs['speed']`.
        empty: Its dtype and item shape, with no rows.
    """

    column: str
    name: str
    empty: np.ndarray

    def columns(self) -> dict[str, np.ndarray]:
        """Return each column that it needs, with no rows."""
        return {self.column: self.empty}

    def write(self, out: Appender, values: np.ndarray, neighbours: Neighbours | None) -> None:
        out.append(self.column, values)

    def reader(self, columns: Mapping[str, Parts]) -> Rows:
        return columns[self.column]


class Text(Plain):
    """Strings. Each is the start and size of its UTF-8 in a column of bytes."""

    def columns(self) -> dict[str, np.ndarray]:
        return {
            self.column: no_rows("<i8", *self.empty.shape[1:], 2),
            f"{self.column}.bytes": no_rows("u1"),
        }

    def write(self, out: Appender, values: np.ndarray, neighbours: Neighbours | None) -> None:
        # A mission is repeated in each step of its episode, so equal strings share their bytes.
        numbers: dict[str, int] = {}
        which = [numbers.setdefault(text, len(numbers)) for text in values.flat]
        encoded = [text.encode(errors="surrogatepass") for text in numbers]
        spans = _append_bytes(out, f"{self.column}.bytes", encoded)
        out.append(self.column, spans[which].reshape(*values.shape, 2))

    def reader(self, columns: Mapping[str, Parts]) -> Rows:
        return _TextReader(columns[self.column], columns[f"{self.column}.bytes"])


class _TextReader:
    location = NOWHERE

    def __init__(self, spans: Parts, data: Parts) -> None:
        self._spans = spans
        self._data = data

    def take(self, rows: np.ndarray) -> np.ndarray:
        spans = self._spans.take(rows)
        pieces = _pieces(self._data, rows, spans[..., 0], spans[..., 1])
        try:
            texts = [str(piece.data, "utf-8", "surrogatepass") for piece in pieces]
        except UnicodeDecodeError as error:
            raise ValueError(f"the dataset's text is damaged ({error})") from None
        return np.array(texts, object).reshape(spans.shape[:-1])


@dataclasses.dataclass(frozen=True, eq=False)
class Frames(Plain):
    """An image or a stack of them, as the numbers of its `depth` frames.

    A row of the frames' column has a frame's bytes. With `compress` it has the start and size of
    its block in a column of bytes, and the number of its key frame.
    """

    depth: int
    compress: bool

    @property
    def frame_bytes(self) -> int:
        return nest.row_bytes(self.empty) // self.depth

    def columns(self) -> dict[str, np.ndarray]:
        result = {self.column: no_rows("<i4", self.depth)}
        if self.compress:
            result[f"{self.column}.frames"] = no_rows("<i8", 3)
            result[f"{self.column}.bytes"] = no_rows("u1")
        else:
            result[f"{self.column}.frames"] = no_rows("u1", self.frame_bytes)
        return result

    def write(self, out: Appender, values: np.ndarray, neighbours: Neighbours | None) -> None:
        assert neighbours is not None  # only observations are stored as frames
        frames = f"{self.column}.frames"
        writer = FrameWriter(out.rows(frames), self.depth, self.compress)
        latest = dict(neighbours.latest.get(self.column, {}))
        out.append(self.column, writer.add(values, neighbours.lanes, latest))
        neighbours.latest[self.column] = latest
        if self.compress:
            spans = _append_bytes(out, f"{self.column}.bytes", writer.blocks)
            out.append(frames, np.column_stack([spans, np.array(writer.keys, np.int64)]))
        else:
            pixels = np.frombuffer(b"".join(writer.blocks), np.uint8)
            out.append(frames, pixels.reshape(-1, self.frame_bytes))

    def reader(self, columns: Mapping[str, Parts]) -> Rows:
        return _FrameReader(self, columns)


class _FrameReader:
    location = NOWHERE

    def __init__(self, encoding: Frames, columns: Mapping[str, Parts]) -> None:
        self._empty = encoding.empty
        self._frame_bytes = encoding.frame_bytes
        self._stacks = columns[encoding.column]
        self._frames = columns[f"{encoding.column}.frames"]
        self._blocks = columns.get(f"{encoding.column}.bytes")

    def take(self, rows: np.ndarray) -> np.ndarray:
        numbers = beside(rows, self._stacks.take(rows)).ravel()
        found = self._frames.take(numbers)
        if self._blocks is not None:
            keys = beside(numbers, found[:, 2])
            found = _frame_codec.expand(numbers, keys, self._blocks_of, self._frame_bytes)
        return np.ndarray(rows.shape + self._empty.shape[1:], self._empty.dtype, found)

    def _blocks_of(self, numbers: np.ndarray) -> list[np.ndarray]:
        assert self._blocks is not None
        spans = self._frames.take(numbers)
        return _pieces(self._blocks, numbers, spans[:, 0], spans[:, 1])


def _append_bytes(out: Appender, column: str, pieces: list[bytes]) -> np.ndarray:
    """Write pieces end to end. Return `[len(pieces), 2]`: the start and size of each."""
    sizes = np.array([len(piece) for piece in pieces], np.int64)
    starts = out.rows(column) + sizes.cumsum() - sizes
    out.append(column, np.frombuffer(b"".join(pieces), np.uint8))
    return np.column_stack([starts, sizes])


def _pieces(
    data: Parts, rows: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> list[np.ndarray]:
    """View the bytes that `rows` refer to."""
    return list(map(data.span, beside(rows, starts).ravel().tolist(), sizes.ravel().tolist()))
