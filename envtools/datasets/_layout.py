"""What a dataset's steps look like, and so which columns each of its parts has."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from envtools._data import assembly, checks, nest
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._table.schema import Schema, check_state
from envtools._table.table import STEP
from envtools.buffers import _archive, _frame_codec
from envtools.datasets._encodings import Frames, Plain, Text, no_rows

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
