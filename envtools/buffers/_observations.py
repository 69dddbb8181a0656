"""The replay buffer's observations, each stored once however many steps refer to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from envtools._data import nest
from envtools._data.assembly import NumberedObservations
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._jit import copy_bytes, kernel
from envtools._table.table import Column, locate
from envtools.buffers import _frame_codec

_FRAME_OVERHEAD = 64  # bytes that Python and the bookkeeping add to each frame


def share_rows(
    chunk: Chunk, cells: np.ndarray, claimed: np.ndarray, carried: np.ndarray, apart: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Choose the rows for a chunk's observations, in a replay buffer or a dataset.

    Every `next_obs` gets a new row. A step's `obs` shares the row of the `next_obs` before it in
    its lane, and needs a new one only if that step is missing, or ended on another observation.

    Args:
        chunk: `[T, N]`.
        cells: Those that will be stored, rising.
        claimed: A new row for the `next_obs` of each of those.
        carried: `[N]`: the row that already holds each lane's first `obs`, or -1.
        apart: The cells above the last row whose `next_obs` is not the next row's `obs`.

    Returns:
        The rows of `obs` and of `next_obs`, both by cell, and the cells whose `obs` has no row yet.
    """
    next_obs_rows = np.full(chunk.valid.size, -1, np.int32)
    next_obs_rows[cells] = claimed
    obs_rows = np.concatenate([carried, next_obs_rows], dtype=np.int32)  # moved down by one row
    obs_rows[apart + len(carried)] = -1
    return obs_rows, next_obs_rows, cells[obs_rows.take(cells) < 0]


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

    def claim(self, count: int) -> np.ndarray:
        """Hand out `count` rows."""
        keep = max(0, self.spare - count)
        reused = self.stack[keep : self.spare].astype(np.int64)
        first = self.extend(count - len(reused))
        self.spare = keep
        if len(reused) == count:
            return reused
        return np.concatenate([reused, np.arange(first, self.used, dtype=np.int64)])

    def claim_one(self) -> int:
        """Do `claim(1)`, several times quicker."""
        if not self.spare:
            return self.extend(1)
        self.spare -= 1
        return self.stack.item(self.spare)

    def release(self, rows: list[int] | np.ndarray) -> None:
        """Take rows back."""
        self.stack[self.spare : self.spare + len(rows)] = rows
        self.spare += len(rows)

    def extend(self, count: int) -> int:
        """Hand out `count` rows that were never used, and return the first."""
        first = self.used
        if first + count > len(self.stack):
            rows = max(first + count, len(self.stack) * 5 // 4)
            data = nest.allocate(self.data, rows)
            nest.put(data, slice(first), nest.view(self.data, slice(first)))
            self.data = data
            self.location = locate(data)
            self.stack = np.resize(self.stack, rows)
        self.used += count
        return first


class FrameStore(RowStore):
    """Turns one array's stacks of `depth` frames into `depth` handles each, and back.

    A handle is a row. Its frame lives for as long as a stack refers to it, or another frame has it
    as its key. `data` has these columns, and is replaced when it grows:

        bytes         The frame, or with `compress` its block.
        users         How many stacks and frames refer to it.
        key           With `compress`: its key frame. A key frame is its own.
        mean, count   With `compress`: those of a `KeyFrame`.
    """

    data: dict[str, np.ndarray]

    def __init__(self, empty: np.ndarray, depth: int, compress: bool) -> None:
        dtypes = {"bytes": "O", "users": "int32"}
        if compress:
            dtypes.update(key="int32", mean="float32", count="uint16")
        super().__init__({name: np.zeros(0, dtype) for name, dtype in dtypes.items()}, 1024)
        self._empty = empty
        self.depth = depth
        self.compress = compress
        self.frame_bytes = nest.row_bytes(empty) // depth

    def store(self, stack: np.ndarray, before: bytes, handles: list[int]) -> list[int]:
        """Store `stack`. It follows the stack `before`, if any, which is stored as `handles`."""
        result = _frame_codec.share(stack.tobytes(), before, handles, self.frame_bytes, self._add)
        users = self.data["users"]
        for handle in result:
            users[handle] += 1
        return result

    def _add(self, frame: bytes, near: int | None) -> int:
        """Store a new frame, which is likely to resemble the frame `near`."""
        handle = self.claim_one()
        data = self.data
        if self.compress:
            key = None
            if near is not None:
                row = data["key"].item(near)
                group = data["mean"].item(row), data["count"].item(row)
                key = _frame_codec.KeyFrame(row, data["bytes"][row], *group)
            frame, key = _frame_codec.encode(frame, handle, key)
            data["key"][handle] = key.number
            data["mean"][key.number] = key.mean
            data["count"][key.number] = key.count
            if key.number != handle:
                data["users"][key.number] += 1
        data["bytes"][handle] = frame
        return handle

    def load(self, handles: np.ndarray) -> np.ndarray:
        """Build the stacks for `[B, depth]` handles."""
        flat = handles.reshape(-1)
        blocks = self.data["bytes"]
        if self.compress:
            keys = self.data["key"][flat]
            frames = _frame_codec.expand(flat, keys, lambda i: blocks[i].tolist(), self.frame_bytes)
        else:
            frames = np.frombuffer(bytearray().join(blocks[flat].tolist()), np.uint8)
        return frames.view(self._empty.dtype).reshape(len(handles), *self._empty.shape[1:])

    def drop(self, handles: list[int]) -> None:
        """Count one user less for each handle, and free the frames that have none left."""
        users = self.data["users"]
        for handle in handles:
            users[handle] -= 1
            if not users[handle]:
                self.data["bytes"][handle] = b""
                self.release([handle])
                if self.compress and (key := self.data["key"].item(handle)) != handle:
                    self.drop([key])


class Observations(RowStore):
    """A row holds an image as the handles of its frames, and all else as it is.

    Attributes:
        images: For each leaf that is stored frame by frame, its number and its frames.
        step_bytes: About the least memory that one step needs.
    """

    def __init__(self, empty: Nest, frame_stack: int | None, compress: bool) -> None:
        _frame_codec.check_options(empty, frame_stack, compress)

        def frames_for(leaf: np.ndarray) -> FrameStore | None:
            depth = _frame_codec.depth_of(leaf, frame_stack, compress)
            return FrameStore(leaf, depth, compress) if depth else None

        def as_stored(leaf: np.ndarray, frames: FrameStore | None) -> np.ndarray:
            return leaf if frames is None else np.zeros((0, frames.depth), np.int32)

        self._frames = nest.apply(frames_for, empty)
        stores: list[Any] = nest.leaves(self._frames)
        self.images: dict[int, FrameStore] = {i: each for i, each in enumerate(stores) if each}
        super().__init__(nest.apply(as_stored, empty, self._frames), 0)
        self.step_bytes = nest.row_bytes(self.data)
        for frames in self.images.values():
            self.step_bytes += _FRAME_OVERHEAD + (0 if compress else frames.frame_bytes)

    def reserve(self, capacity: int) -> None:
        """Make room for a full ring. Each episode needs a row more than it has steps."""
        super().__init__(self.data, capacity + capacity // 8 + 16)

    def write(
        self, rows: np.ndarray, values: Nest, before: Nest = (), before_rows: Sequence[int] = ()
    ) -> None:
        """Fill `rows` in order. Each value may share frames with the stored one `before` it."""
        if not self.images:
            nest.put(self.data, rows, values)
            return

        def write_leaf(
            data: np.ndarray, frames: FrameStore | None, new: np.ndarray, old: np.ndarray
        ) -> None:
            if frames is None:
                data[rows] = new
            elif not before_rows:
                for row, stack in zip(rows, new, strict=True):
                    data[row] = frames.store(stack, b"", [])
            else:
                for i, row in enumerate(rows):
                    handles = data[before_rows[i]].tolist()
                    data[row] = frames.store(new[i], old[i].tobytes(), handles)

        nest.apply(write_leaf, self.data, self._frames, values, before if before_rows else values)

    def copy_in(self, rows: np.ndarray, source: NumberedObservations, numbers: np.ndarray) -> None:
        """Fill `rows` with some of a checked chunk's observations, if there are no `images`."""

        def copy_leaf(data: np.ndarray, obs: np.ndarray, others: np.ndarray) -> None:
            alike = others.dtype == data.dtype and others.shape[1:] == data.shape[1:]
            if data.dtype.hasobject or not alike:
                data[rows] = np.concatenate([obs, others])[numbers]
            elif data.size:
                size = data.nbytes // len(data)
                target, first, rest = (x.ravel().view(np.uint8) for x in (data, obs, others))
                copy_numbered(target, rows, first, rest, numbers, size)

        nest.apply(copy_leaf, self.data, source.obs, source.others)

    def add(self, values: Nest, count: int) -> np.ndarray:
        """Store `count` observations in new rows, and return those."""
        rows = self.claim(count)
        self.write(rows, values)
        return rows

    def add_one(self, value: Nest, before: Nest = (), before_rows: Sequence[int] = ()) -> int:
        """Do `write` for one observation, with no batch axis, in a new row. Return that row."""
        row = self.claim_one()
        if not self.images:
            nest.put(self.data, (row, ...), value)  # the ellipsis unboxes an object
        else:
            value, before = nest.view((value, before), None)
            self.write(np.array([row], np.int64), value, before, before_rows)
        return row

    def one(self, row: int) -> Nest:
        """Return the observation in a row. It may be a view."""
        if not self.images:
            return nest.view(self.data, (row, ...))
        return nest.view(self.take(np.array([row])), (0, ...))

    def take(self, rows: np.ndarray) -> Nest:
        stored = nest.take(self.data, rows)
        if not self.images:
            return stored
        return nest.apply(lambda x, frames: frames.load(x) if frames else x, stored, self._frames)

    def release_pushed(self, spare: int) -> None:
        """Take back the rows pushed onto `stack` up to `spare`, and their frames."""
        for leaf in self.images:
            rows = self.stack[self.spare : spare]
            self.images[leaf].drop(nest.leaves(self.data)[leaf][rows].ravel().tolist())
        self.spare = spare


@kernel
def copy_numbered(
    target: np.ndarray, rows: np.ndarray, first: np.ndarray, rest: np.ndarray,
    numbers: np.ndarray, size: int,
) -> None:  # fmt: skip
    """Do `target[rows] = concatenate([first, rest])[numbers]` on bytes, in rows of `size`."""
    for i in range(len(rows)):
        start = numbers[i] * size
        if start + size > len(first) + len(rest):
            raise ValueError("the chunk is damaged: it lacks a final observation")
        source = np.intp(first.ctypes.data) + start
        if start >= len(first):
            source = np.intp(rest.ctypes.data) + start - len(first)
        copy_bytes(np.intp(target.ctypes.data) + rows[i] * size, source, size)
