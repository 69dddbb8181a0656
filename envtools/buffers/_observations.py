"""The replay buffer's observations, each stored once however many steps refer to it."""

from __future__ import annotations

import math

import numpy as np

from envtools._data import nest
from envtools._data.nest import Nest
from envtools.buffers._archive import Visitor
from envtools.buffers._frames import CompressedFrames, Frames
from envtools.buffers._pool import Pool, row_bytes

_SMALLEST_FRAME = 32  # bytes; below this, sharing frames takes more memory than it saves


class Observations:
    """Numbered records. A record holds an image as handles to its frames, and all else as it is.

    Attributes:
        has_frames: Some leaf is stored frame by frame.
        step_bytes: About the least memory that one step needs.
    """

    def __init__(self, empty: Nest, frame_stack: int | None, compress: bool) -> None:
        _check_options(empty, frame_stack, compress)
        self._frames = nest.apply(lambda leaf: _frames_for(leaf, frame_stack, compress), empty)
        self._stores = [frames for frames in nest.leaves(self._frames) if frames is not None]
        self._empty = nest.apply(
            lambda leaf, frames: leaf if frames is None else np.zeros((0, frames.depth), np.int32),
            empty,
            self._frames,
        )
        self._pool = Pool(self._empty, 0)
        self.has_frames = bool(self._stores)
        self.step_bytes = row_bytes(self._empty)
        self.step_bytes += sum(64 + (0 if compress else f.frame_bytes) for f in self._stores)

    def reserve(self, capacity: int) -> None:
        """Make room for a full ring. Each episode needs a record more than it has steps."""
        self._pool = Pool(self._empty, capacity + capacity // 8 + 16)

    @property
    def location(self) -> np.ndarray:
        """Where the records lie, as from `locate`."""
        return self._pool.location

    def claim(self, count: int) -> np.ndarray:
        return self._pool.claim(count)

    def write(
        self,
        records: np.ndarray,
        values: Nest,
        before: Nest = None,
        earlier: np.ndarray | None = None,
    ) -> None:
        """Fill `records` in order. Value `i` follows `before[i]`, stored as record `earlier[i]`."""
        if not self.has_frames:
            nest.put(self._pool.data, records, values)
            return

        def write_leaf(
            data: np.ndarray, frames: Frames | None, new: Nest, old: Nest = None
        ) -> None:
            if frames is None:
                data[records] = new
            elif earlier is None:
                for record, stack in zip(records, new, strict=True):
                    data[record] = frames.store(stack, None, [])
            else:
                for i, record in enumerate(records):
                    data[record] = frames.store(new[i], old[i], data[earlier[i]].tolist())

        others = (values,) if earlier is None else (values, before)
        nest.apply(write_leaf, self._pool.data, self._frames, *others)

    def add_one(self, value: Nest, before: Nest = None, earlier: int | None = None) -> int:
        """Store one observation in a new record."""
        record = self._pool.claim_one()
        if not self.has_frames:
            nest.put(self._pool.data, (record, ...), value)
        elif earlier is None:
            self.write(np.array([record]), _batched(value))
        else:
            self.write(np.array([record]), _batched(value), _batched(before), np.array([earlier]))
        return record

    def holds(self, record: int, value: Nest) -> bool:
        """Tell whether a record is identical to one observation."""
        data = self._pool.data
        if type(data) is np.ndarray and not (self.has_frames or data.dtype.hasobject):
            return data[record].tobytes() == value.tobytes()
        return not nest.differs(self.read(np.array([record])), _batched(value))[0]

    def read(self, records: np.ndarray) -> Nest:
        values = nest.take(self._pool.data, records)
        if not self.has_frames:
            return values
        return nest.apply(lambda x, f: x if f is None else f.load(x), values, self._frames)

    def release(self, records: np.ndarray) -> None:
        if self.has_frames:
            nest.apply(
                lambda x, frames: frames and frames.release(x[records].ravel().tolist()),
                self._pool.data,
                self._frames,
            )
        self._pool.release(records)

    def visit(self, archive: Visitor) -> None:
        """Save or restore the records and their frames."""
        self._pool.visit("obs", archive)
        for i, frames in enumerate(self._stores):
            frames.visit(f"frames/{i}", archive)


def _batched(value: Nest) -> Nest:
    return nest.apply(lambda leaf: leaf[None], value)


def _is_stack(leaf: np.ndarray, frame_stack: int | None) -> bool:
    return leaf.shape[1:2] == (frame_stack,) and not leaf.dtype.hasobject


def _is_image(leaf: np.ndarray) -> bool:
    return leaf.ndim > 2 and not leaf.dtype.hasobject


def _frames_for(leaf: np.ndarray, frame_stack: int | None, compress: bool) -> Frames | None:
    depth = leaf.shape[1] if _is_stack(leaf, frame_stack) else 1
    wanted = depth > 1 or (compress and _is_image(leaf))
    if not wanted or math.prod(leaf.shape[1:]) * leaf.itemsize < depth * _SMALLEST_FRAME:
        return None
    return (CompressedFrames if compress else Frames)(leaf.shape[1:], leaf.dtype, depth)


def _check_options(empty: Nest, frame_stack: int | None, compress: bool) -> None:
    leaves, found = nest.leaves(empty), nest.describe(empty, 1)
    if frame_stack is not None and not any(_is_stack(leaf, frame_stack) for leaf in leaves):
        raise ValueError(
            f"frame_stack={frame_stack} needs an observation array whose first axis has "
            f"{frame_stack} frames, got {found}"
        )
    if compress and not any(map(_is_image, leaves)):
        raise ValueError(
            f"compress=True needs an image, an observation array of two or more axes, got {found}"
        )
