"""Images stored a frame at a time: shared between stacks, and optionally compressed."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from envtools._data import checks
from envtools._lazy import LazyModule
from envtools.buffers._archive import Visitor
from envtools.buffers._pool import Pool

_compiled = LazyModule("envtools.buffers._frame_kernels")


class Frames:
    """Turns stacks of `depth` frames into `depth` handles each, and back.

    A frame is shared only after its bytes have been compared, so nothing is assumed about how a
    stack is padded or cleared. It lives for as long as any stack refers to it.
    """

    def __init__(self, item: tuple[int, ...], dtype: np.dtype, depth: int) -> None:
        self.depth = depth
        self.frame_bytes = math.prod(item) * dtype.itemsize // depth
        self._item, self._dtype = item, dtype
        self._pool = Pool(self._columns(), 1024)

    def _columns(self) -> dict[str, np.ndarray]:
        return {"bytes": np.zeros(0, object), "users": np.zeros(0, np.int32)}

    def store(self, stack: np.ndarray, before: np.ndarray | None, handles: list[int]) -> list[int]:
        """Store `stack`, which follows the stack `before` that is stored as `handles`, if any."""
        size, new = self.frame_bytes, stack.tobytes()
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
            self._pool.data["users"][handle] += 1
            result.append(handle)
        return result

    def _add(self, frame: bytes, near: int | None) -> int:
        handle = self._pool.claim_one()
        self._pool.data["bytes"][handle] = frame
        return handle

    def load(self, handles: np.ndarray) -> np.ndarray:
        """Build the stacks for `[B, depth]` handles."""
        return self._decode(handles.reshape(-1)).view(self._dtype).reshape(-1, *self._item)

    def _decode(self, handles: np.ndarray) -> np.ndarray:
        return np.frombuffer(bytearray().join(self._pool.data["bytes"][handles].tolist()), np.uint8)

    def release(self, handles: list[int]) -> None:
        users = self._pool.data["users"]
        for handle in handles:
            users[handle] -= 1
            if not users[handle]:
                self._drop(handle)

    def _drop(self, handle: int) -> None:
        self._pool.data["bytes"][handle] = b""
        self._pool.release([handle])

    def visit(self, name: str, archive: Visitor) -> None:
        """Save or restore the frames."""
        self._pool.visit(name, archive)


class CompressedFrames(Frames):
    """Stores a frame as LZ4 of its XOR with a key frame, which is itself plain LZ4.

    Decoding never takes more than those two blocks. A new key starts when a difference would
    cost more than the frames of the current key have on average, which keeps that average lowest.
    """

    def __init__(self, item: tuple[int, ...], dtype: np.dtype, depth: int) -> None:
        super().__init__(item, dtype, depth)
        self._lz4: Any = checks.require("lz4.block", "atari")

    def _columns(self) -> dict[str, np.ndarray]:
        # A key frame is its own key. For keys, `mean` and `count` describe their group so far.
        group: dict[str, Any] = {"mean": np.zeros(0, np.float32), "count": np.zeros(0, np.uint16)}
        return {**super()._columns(), "key": np.zeros(0, np.int32), **group}

    def _compress(self, data: Any) -> bytes:
        block = self._lz4.compress(data, mode="high_compression", compression=2, store_size=False)
        return bytes(memoryview(block))  # lz4 shrank a larger block in place; copying packs tighter

    def _add(self, frame: bytes, near: int | None) -> int:
        if near is not None:
            data = self._pool.data
            key = int(data["key"][near])
            base = self._lz4.decompress(data["bytes"][key], self.frame_bytes)
            block = self._compress(np.frombuffer(frame, np.uint8) ^ np.frombuffer(base, np.uint8))
            mean, count = float(data["mean"][key]), int(data["count"][key])
            if len(block) < mean and count < 1024:
                data["mean"][key] = (mean * count + len(block)) / (count + 1)
                data["count"][key] = count + 1
                data["users"][key] += 1
                handle = super()._add(block, None)
                self._pool.data["key"][handle] = key
                return handle
        block = self._compress(frame)
        handle = super()._add(block, None)
        data = self._pool.data
        data["key"][handle], data["mean"][handle], data["count"][handle] = handle, len(block), 1
        return handle

    def _decode(self, handles: np.ndarray) -> np.ndarray:
        data, size, decompress = self._pool.data, self.frame_bytes, self._lz4.decompress
        needed, where = np.unique(np.append(handles, data["key"][handles]), return_inverse=True)
        blocks = b"".join([decompress(block, size) for block in data["bytes"][needed].tolist()])
        result = np.empty((len(handles), size), np.uint8)
        _compiled.undo_xor(np.frombuffer(blocks, np.uint8).reshape(-1, size), where, result)
        return result

    def _drop(self, handle: int) -> None:
        super()._drop(handle)
        key = int(self._pool.data["key"][handle])
        if key != handle:
            self.release([key])
