"""Images stored a frame at a time: shared between stacks, and optionally compressed."""

from __future__ import annotations

import math

import numpy as np

from envtools.buffers import _frame_codec
from envtools.buffers._row_store import RowStore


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
