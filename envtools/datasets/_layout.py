"""What a dataset's steps look like, and so which columns each of its parts has."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from envtools._data import assembly, checks, nest
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._table.mapped import Parts, beside
from envtools._table.schema import Schema, check_state
from envtools._table.table import NOWHERE, STEP, Rows
from envtools.buffers import _archive, _frame_codec
from envtools.buffers._frame_codec import FrameWriter, Stack

# How each array of a step's data is kept in columns: as it is, as text, or as frames.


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


STEPS = "steps"
EPISODES = "episodes"
EPISODE = np.dtype([("first", "<i8"), ("length", "<i8"), ("ended", "<i4"), ("whole", "<i4")])


class Options(NamedTuple):
    """How images are stored."""

    frame_stack: int | None
    compress: bool

    @classmethod
    def checked(cls, frame_stack: int | None, compress: bool) -> Options:
        if frame_stack is not None:
            frame_stack = checks.integer("frame_stack", frame_stack)
        compress = checks.flag("compress", compress)
        if compress:
            checks.require("lz4.block", "atari")
        return cls(frame_stack, compress)


class Layout:
    """The structure, shapes and dtypes of the first chunk, and how each array is stored.

    Attributes:
        encodings: For "obs", "action", "extras" and any "state", a nest with one for each array.
        columns: Every column of a part, with no rows.
    """

    def __init__(self, structure: dict[str, Nest], options: Options) -> None:
        _frame_codec.check_options(structure["obs"], *options)
        self._structure = structure
        self.options = options
        self.schema = Schema(structure["obs"], structure["action"], structure["extras"])
        self.encodings = {field: self._encodings(field) for field in structure}
        self.columns = {STEPS: no_rows(STEP), EPISODES: no_rows(EPISODE)}
        self.names: dict[str, str] = {}  # what each column holds, for a reader of the files
        for encoding in self._all_encodings():
            self.columns |= encoding.columns()
            self.names[encoding.column] = encoding.name

    @classmethod
    def of_chunk(cls, chunk: Chunk, options: Options) -> Layout:
        schema = Schema.of_chunk(chunk)
        structure = {"obs": schema.obs, "action": schema.action, "extras": schema.extras}
        if chunk.state is not None:
            structure["state"] = nest.take(chunk.state, np.arange(0))
        for field, empty in structure.items():
            _archive.refuse_unsavable(empty, field)
        return cls(structure, options)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Layout:
        structure: Any = _archive.decode(saved["structure"])
        if not structure.keys() <= {"obs", "action", "extras", "state"}:  # they name the files
            raise ValueError(f"a step has no fields such as {list(structure)}")
        return cls(structure, Options.checked(saved["frame_stack"], saved["compress"]))

    def to_json(self) -> dict[str, object]:
        return {"structure": _archive.encode(self._structure), **self.options._asdict()}

    def check_options(self, asked: Options) -> None:
        """Refuse options that are not this layout's. Those left at their defaults go with any."""
        for name, value, own in zip(Options._fields, asked, self.options, strict=True):
            if value and value != own:
                raise ValueError(
                    f"{name}={value} differs from the dataset's {name}={own}; leave it out, "
                    "or write to a new folder"
                )

    def check(self, chunk: Chunk) -> None:
        """Refuse a chunk that does not fit, and name the field."""
        earlier = "the dataset's earlier data"
        self.schema.check(chunk, earlier)
        check_state(chunk.state, self._structure.get("state"), earlier)
        if self.schema.has_objects:
            cells = np.flatnonzero(chunk.valid)
            _check_text("next_obs", assembly.next_obs_at(chunk, cells))
            for field in ("obs", "action", "extras"):
                _check_text(field, nest.take_cells(getattr(chunk, field), cells))
        if chunk.state is not None:
            _check_text("state", chunk.state)

    def _all_encodings(self) -> list[Plain]:
        return nest.leaves(self.encodings)  # type: ignore[return-value]

    def _encodings(self, field: str) -> object:
        empty = self._structure[field]
        names = enumerate(name for name, _ in nest.named_leaves(empty, field))

        def choose(leaf: np.ndarray) -> Plain:
            number, name = next(names)
            column = f"{field}.{number}"
            if leaf.dtype.hasobject:
                return Text(column, name, leaf)
            if field == "obs" and (depth := _frame_codec.depth_of(leaf, *self.options)):
                return Frames(column, name, leaf, depth, self.options.compress)
            return Plain(column, name, leaf)

        return nest.apply(choose, empty)


def _check_text(field: str, data: Nest) -> None:
    for name, leaf in nest.named_leaves(data, field):
        for item in leaf.flat if leaf.dtype.hasobject else ():
            if not isinstance(item, str):
                raise TypeError(
                    f"a dataset holds numbers and strings, and never uses pickle, but {name} has "
                    f"{checks.brief(item)}; encode it as numbers or text"
                )
