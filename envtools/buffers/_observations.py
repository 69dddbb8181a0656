"""The replay buffer's observations, each stored once however many steps refer to it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from envtools._data import nest
from envtools._data.assembly import NumberedObservations
from envtools._data.nest import Nest
from envtools._lazy import LazyModule
from envtools.buffers import _frame_codec
from envtools.buffers._frames import CompressedFrames, Frames
from envtools.buffers._row_store import RowStore

if TYPE_CHECKING:
    from envtools.buffers import _kernels
else:
    _kernels = LazyModule("envtools.buffers._kernels")

_FRAME_OVERHEAD = 64  # bytes that Python and the bookkeeping add to each frame


class Earlier(NamedTuple):
    """The stored observations that new ones follow, and may share frames with."""

    rows: np.ndarray
    values: Nest


class Observations(RowStore):
    """A row holds an image as the handles of its frames, and all else as it is.

    Attributes:
        images: For each leaf that is stored frame by frame, its number and its frames.
        step_bytes: About the least memory that one step needs.
    """

    def __init__(self, empty: Nest, frame_stack: int | None, compress: bool) -> None:
        _frame_codec.check_options(empty, frame_stack, compress)
        self._frames = nest.apply(lambda leaf: _frames_for(leaf, frame_stack, compress), empty)
        leaves = enumerate(nest.leaves(self._frames))
        self.images = {i: frames for i, frames in leaves if isinstance(frames, Frames)}
        super().__init__(nest.apply(_as_stored, empty, self._frames), 0)
        self._plain = type(empty) is np.ndarray and not (self.images or empty.dtype.hasobject)
        self.step_bytes = nest.row_bytes(self.data)
        for frames in self.images.values():
            self.step_bytes += _FRAME_OVERHEAD + (0 if compress else frames.frame_bytes)

    def reserve(self, capacity: int) -> None:
        """Make room for a full ring. Each episode needs a row more than it has steps."""
        super().__init__(self.data, capacity + capacity // 8 + 16)

    def write(self, rows: np.ndarray, values: Nest, earlier: Earlier | None = None) -> None:
        """Fill `rows` in order."""
        if not self.images:
            nest.put(self.data, rows, values)
            return

        def write_leaf(
            data: np.ndarray, frames: Frames | None, new: np.ndarray, old: np.ndarray
        ) -> None:
            if frames is None:
                data[rows] = new
            elif earlier is None:
                for row, stack in zip(rows, new, strict=True):
                    data[row] = frames.store(stack, None, [])
            else:
                for i, row in enumerate(rows):
                    data[row] = frames.store(new[i], old[i], data[earlier.rows[i]].tolist())

        before = values if earlier is None else earlier.values
        nest.apply(write_leaf, self.data, self._frames, values, before)

    def copy_in(self, rows: np.ndarray, source: NumberedObservations, numbers: np.ndarray) -> None:
        """Fill `rows` with some of a checked chunk's observations, if there are no `images`."""

        def copy_leaf(data: np.ndarray, obs: np.ndarray, others: np.ndarray) -> None:
            alike = others.dtype == data.dtype and others.shape[1:] == data.shape[1:]
            if data.dtype.hasobject or not alike:
                data[rows] = np.concatenate([obs, others])[numbers]
            elif data.size:
                size = data.nbytes // len(data)
                target = _bytes(data)
                _kernels.copy_numbered(target, rows, _bytes(obs), _bytes(others), numbers, size)

        nest.apply(copy_leaf, self.data, source.obs, source.others)

    def add_one(self, value: Nest, before: Nest | None = None, before_row: int = -1) -> int:
        """Store one observation, which may follow the stored one `before`. Return its row."""
        row = self.claim_one()
        if self._plain:
            self.data[row] = value  # type: ignore[index]
            return row
        if not self.images:
            nest.put(self.data, (row, ...), value)
            return row
        earlier = None
        if before is not None:
            earlier = Earlier(np.array([before_row]), nest.view(before, None))
        self.write(np.array([row]), nest.view(value, None), earlier)
        return row

    def holds(self, row: int, value: Nest) -> bool:
        """Tell whether a row is identical to one observation."""
        if self._plain:
            return self.data[row].tobytes() == value.tobytes()  # type: ignore[union-attr]
        return not nest.differs(self.take(np.array([row])), nest.view(value, None))[0]

    def take(self, rows: np.ndarray) -> Nest:
        stored = nest.take(self.data, rows)
        if not self.images:
            return stored
        return nest.apply(_as_given, stored, self._frames)

    def release_pushed(self, spare: int) -> None:
        """Take back the rows pushed onto `stack` up to `spare`, and their frames."""
        for leaf in self.images:
            rows = self.stack[self.spare : spare]
            self.images[leaf].release(nest.leaves(self.data)[leaf][rows].ravel().tolist())
        self.spare = spare


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


def _as_stored(empty: np.ndarray, frames: Frames | None) -> np.ndarray:
    return empty if frames is None else np.zeros((0, frames.depth), np.int32)


def _as_given(stored: np.ndarray, frames: Frames | None) -> np.ndarray:
    return stored if frames is None else frames.load(stored)


def _frames_for(leaf: np.ndarray, frame_stack: int | None, compress: bool) -> Frames | None:
    depth = _frame_codec.depth_of(leaf, frame_stack, compress)
    if not depth:
        return None
    kind = CompressedFrames if compress else Frames
    return kind(leaf.shape[1:], leaf.dtype, depth)
