"""Images stored a frame at a time: shared between stacks, and optionally compressed."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from envtools._data import checks
from envtools._lazy import LazyModule
from envtools.buffers._row_store import RowStore

if TYPE_CHECKING:
    from envtools.buffers import _kernels
else:
    _kernels = LazyModule("envtools.buffers._kernels")

_LARGEST_GROUP = 1024  # frames that share a key frame


class Frames:
    """Turns stacks of `depth` frames into `depth` handles each, and back.

    A frame is shared only after its bytes have been compared, so nothing is assumed about how a
    stack is padded or cleared. It lives for as long as any stack refers to it.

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
        size = self.frame_bytes
        new = stack.tobytes()
        old = b"" if before is None else before.tobytes()
        result: list[int] = []
        for i in range(self.depth):
            frame = new[i * size : (i + 1) * size]
            if old.startswith(frame, (i + 1) * size):
                handle = handles[i + 1]
            elif i and new.startswith(frame, (i - 1) * size):
                handle = result[-1]
            else:
                near = result or handles
                handle = self._add(frame, near[-1] if near else None)
            self.column("users")[handle] += 1
            result.append(handle)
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
    """Stores a frame as LZ4 of its XOR with a key frame, which is itself plain LZ4.

    Decoding never takes more than those two blocks. A new key starts when a difference would
    cost more than the frames of the current key have on average, which keeps that average lowest.
    """

    def __init__(self, item: tuple[int, ...], dtype: np.dtype, depth: int) -> None:
        super().__init__(item, dtype, depth)
        self._lz4 = checks.require("lz4.block", "atari")

    def _no_rows(self) -> dict[str, np.ndarray]:
        return {
            **super()._no_rows(),
            "key": np.zeros(0, np.int32),  # a key frame is its own key
            "mean": np.zeros(0, np.float32),  # for a key: the mean size of its group's frames
            "count": np.zeros(0, np.uint16),  # and how many they are
        }

    def _compress(self, data: bytes | np.ndarray) -> bytes:
        block = self._lz4.compress(data, mode="high_compression", compression=2, store_size=False)
        return bytes(memoryview(block))  # lz4 shrank a larger block in place; copying packs tighter

    def _add(self, frame: bytes, near: int | None) -> int:
        if near is not None:
            key = int(self.column("key")[near])
            base = self._lz4.decompress(self.column("bytes")[key], self.frame_bytes)
            block = self._compress(np.frombuffer(frame, np.uint8) ^ np.frombuffer(base, np.uint8))
            mean = float(self.column("mean")[key])
            count = int(self.column("count")[key])
            if len(block) < mean and count < _LARGEST_GROUP:
                self.column("mean")[key] = (mean * count + len(block)) / (count + 1)
                self.column("count")[key] = count + 1
                self.column("users")[key] += 1
                handle = super()._add(block, None)
                self.column("key")[handle] = key
                return handle
        block = self._compress(frame)
        handle = super()._add(block, None)
        self.column("key")[handle] = handle
        self.column("mean")[handle] = len(block)
        self.column("count")[handle] = 1
        return handle

    def _decode(self, handles: np.ndarray) -> np.ndarray:
        size = self.frame_bytes
        keys = self.column("key")[handles]
        needed, where = np.unique(np.append(handles, keys), return_inverse=True)
        blocks = self.column("bytes")[needed].tolist()
        joined = b"".join([self._lz4.decompress(block, size) for block in blocks])
        result = np.empty((len(handles), size), np.uint8)
        _kernels.undo_xor(np.frombuffer(joined, np.uint8).reshape(len(blocks), size), where, result)
        return result

    def _drop(self, handle: int) -> None:
        super()._drop(handle)
        key = int(self.column("key")[handle])
        if key != handle:
            self.release([key])
