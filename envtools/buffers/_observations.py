"""The replay buffer's observations, each stored once however many steps refer to it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from envtools._data import nest
from envtools._data.assembly import NumberedObservations
from envtools._data.nest import Nest
from envtools._table.table import Column, locate
from envtools.buffers import _frame_codec, _kernels

# Storage for things that the ring's steps refer to, and of which there is no fixed number.


class RowStore(Column):
    """Rows of a nest, handed out and taken back. Freed rows are used again before new ones.

    Attributes:
        used: How many rows have ever been handed out. They are the first ones.
        stack: Its first `spare` entries are the free rows. It has room for all rows.
    """

    def __init__(self, empty: Nest, rows: int) -> None:
        super().__init__(nest.allocate(empty, rows))
        self.location = locate(self.data)
        self.used = 0
        self.stack = np.empty(rows, np.int32)
        self.spare = 0

    @property
    def free(self) -> np.ndarray:
        """The rows that have been taken back."""
        return self.stack[: self.spare]

    def claim(self, count: int) -> np.ndarray:
        if not self.spare:
            first = self.extend(count)
            return np.arange(first, first + count)
        keep = max(0, self.spare - count)
        reused = self.stack[keep : self.spare].astype(np.int64)
        first = self.extend(count - len(reused))
        self.spare = keep
        if len(reused) == count:
            return reused
        return np.concatenate([reused, np.arange(first, self.used)])

    def claim_one(self) -> int:
        if not self.spare:
            return self.extend(1)
        self.spare -= 1
        return self.stack.item(self.spare)

    def release(self, rows: list[int] | np.ndarray) -> None:
        self.stack[self.spare : self.spare + len(rows)] = rows
        self.spare += len(rows)

    def extend(self, count: int) -> int:
        """Hand out `count` rows that were never used, and return the first."""
        first = self.used
        if first + count > len(self.stack):
            rows = max(first + count, len(self.stack) * 5 // 4)
            data = nest.allocate(self.data, rows)
            nest.put(data, slice(first), nest.view(self.data, slice(first)))
            free = np.empty(rows, np.int32)
            free[: self.spare] = self.free
            self.data = data
            self.location = locate(data)
            self.stack = free
        self.used += count
        return first


# Images stored a frame at a time: shared between stacks, and optionally compressed.


class Frames:
    """Turns stacks of `depth` frames into `depth` handles each, and back.

    A frame lives for as long as any stack refers to it.

    Attributes:
        rows: A handle is a row of this.
    """

    def __init__(self, item: tuple[int, ...], dtype: np.dtype, depth: int) -> None:
        self.depth = depth
        self.frame_bytes = math.prod(item) * dtype.itemsize // depth
        self._item = item
        self._dtype = dtype
        self.rows = RowStore(self._no_rows(), 1024)

    def _no_rows(self) -> dict[str, np.ndarray]:
        return {"bytes": np.zeros(0, object), "users": np.zeros(0, np.int32)}

    def column(self, name: str) -> np.ndarray:
        """Return one of the columns of `rows`. Adding a frame may move it."""
        return self.rows.data[name]  # type: ignore[call-overload,return-value]

    def store(self, stack: np.ndarray, before: np.ndarray | None, handles: list[int]) -> list[int]:
        """Store `stack`, which follows the stack `before` that is stored as `handles`, if any."""
        old = b"" if before is None else before.tobytes()
        result = _frame_codec.share(stack.tobytes(), old, handles, self.frame_bytes, self._add)
        users = self.column("users")
        for handle in result:
            users[handle] += 1
        return result

    def _add(self, frame: bytes, near: int | None) -> int:
        """Store a new frame, which is likely to resemble the frame `near`."""
        handle = self.rows.claim_one()
        self.column("bytes")[handle] = frame
        return handle

    def load(self, handles: np.ndarray) -> np.ndarray:
        """Build the stacks for `[B, depth]` handles."""
        frames = self._decode(handles.reshape(-1))
        return frames.view(self._dtype).reshape(len(handles), *self._item)

    def _decode(self, handles: np.ndarray) -> np.ndarray:
        return np.frombuffer(bytearray().join(self.column("bytes")[handles].tolist()), np.uint8)

    def release(self, handles: list[int]) -> None:
        users = self.column("users")
        for handle in handles:
            users[handle] -= 1
            if not users[handle]:
                self._drop(handle)

    def _drop(self, handle: int) -> None:
        self.column("bytes")[handle] = b""
        self.rows.release([handle])


class CompressedFrames(Frames):
    """Keeps each frame as a block of `_frame_codec`."""

    def _no_rows(self) -> dict[str, np.ndarray]:
        return {
            **super()._no_rows(),
            "key": np.zeros(0, np.int32),  # a key frame is its own key
            "mean": np.zeros(0, np.float32),  # for a key: the mean size of its group's frames
            "count": np.zeros(0, np.uint16),  # and how many they are
        }

    def _add(self, frame: bytes, near: int | None) -> int:
        if near is not None:
            key = int(self.column("key")[near])
            mean = float(self.column("mean")[key])
            count = int(self.column("count")[key])
            block = _frame_codec.difference(frame, self.column("bytes")[key], mean, count)
            if block is not None:
                self.column("mean")[key] = (mean * count + len(block)) / (count + 1)
                self.column("count")[key] = count + 1
                self.column("users")[key] += 1
                handle = super()._add(block, None)
                self.column("key")[handle] = key
                return handle
        block = _frame_codec.compress(frame)
        handle = super()._add(block, None)
        self.column("key")[handle] = handle
        self.column("mean")[handle] = len(block)
        self.column("count")[handle] = 1
        return handle

    def _decode(self, handles: np.ndarray) -> np.ndarray:
        keys = self.column("key")[handles]
        blocks = self.column("bytes")
        return _frame_codec.expand(handles, keys, lambda i: blocks[i].tolist(), self.frame_bytes)

    def _drop(self, handle: int) -> None:
        super()._drop(handle)
        key = int(self.column("key")[handle])
        if key != handle:
            self.release([key])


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
