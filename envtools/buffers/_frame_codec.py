"""How stacks share their frames, and how a frame is compressed, wherever they are then kept.

A frame is stored as LZ4 of its XOR with a key frame, which is itself plain LZ4. So decoding never
takes more than two blocks. In a game, most of that XOR is zeros.

    stack 1   [f0 f1 f2 f3]          frame   f0    f1      f2      f3      f4
    stack 2      [f1 f2 f3 f4]       block   f0    f1^f0   f2^f0   f3      f4^f3
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from envtools._data import checks, nest
from envtools._data.nest import Nest
from envtools._jit import kernel

Handle = TypeVar("Handle")  # whatever a store knows a frame by

_SMALLEST_FRAME = 32  # bytes; below this, sharing frames takes more room than it saves
_LARGEST_GROUP = 1024  # frames that share a key frame


class ImageOptions(NamedTuple):
    """How images are stored."""

    frame_stack: int | None
    compress: bool

    @classmethod
    def checked(cls, frame_stack: int | None, compress: bool) -> ImageOptions:
        if frame_stack is not None:
            frame_stack = checks.integer("frame_stack", frame_stack)
        compress = checks.flag("compress", compress)
        if compress:
            checks.require("lz4.block", "atari")
        return cls(frame_stack, compress)


def depth_of(leaf: np.ndarray, frame_stack: int | None, compress: bool) -> int:
    """Return how many frames each row of a leaf is stored as, or 0 if it is stored as it is."""
    depth = leaf.shape[1] if leaf.shape[1:2] == (frame_stack,) else 1
    wanted = depth > 1 or (compress and leaf.ndim > 2)
    if not wanted or leaf.dtype.hasobject or nest.row_bytes(leaf) < depth * _SMALLEST_FRAME:
        return 0
    return depth


def check_options(empty: Nest, frame_stack: int | None, compress: bool) -> None:
    """Refuse an option that would do nothing for these observations."""
    shapes = [leaf.shape[1:] for leaf in nest.leaves(empty) if not leaf.dtype.hasobject]
    found = nest.describe(empty, 1)
    if frame_stack is not None and not any(shape[:1] == (frame_stack,) for shape in shapes):
        raise ValueError(
            f"frame_stack={frame_stack} needs an observation array whose first axis has "
            f"{frame_stack} frames, got {found}"
        )
    if compress and not any(len(shape) > 1 for shape in shapes):
        raise ValueError(
            f"compress=True needs an image, an observation array of two or more axes, got {found}"
        )


def share(
    stack: bytes,
    before: bytes,
    handles: Sequence[Handle],
    frame_bytes: int,
    add: Callable[[bytes, Handle | None], Handle],
) -> list[Handle]:
    """Return the handles of a stack's frames, and `add(frame, a like one)` for each that is new.

    `before` is the stack that it follows, stored as `handles`, or is empty. A frame is shared only
    after its bytes have been compared, so a stack may be padded or cleared in any way.
    """
    result: list[Handle] = []
    for i in range(len(stack) // frame_bytes):
        frame = stack[i * frame_bytes : (i + 1) * frame_bytes]
        if before.startswith(frame, (i + 1) * frame_bytes):
            result.append(handles[i + 1])
        elif i and stack.startswith(frame, (i - 1) * frame_bytes):
            result.append(result[-1])
        else:
            near = result or handles
            result.append(add(frame, near[-1] if near else None))
    return result


def compress(data: bytes | np.ndarray) -> bytes:
    """Make a key frame's block."""
    import lz4.block

    block = lz4.block.compress(data, mode="high_compression", compression=2, store_size=False)
    return bytes(memoryview(block))  # lz4 shrank a larger block in place; copying packs tighter


def decompress(block: bytes, size: int) -> bytes:
    """Undo `compress`, for data of `size` bytes."""
    import lz4.block

    return lz4.block.decompress(block, size)


@dataclasses.dataclass
class KeyFrame:
    """A key frame, and the mean size and number of the blocks in its group, its own included."""

    number: int
    block: bytes
    mean: float = 0.0
    count: int = 0


def encode(frame: bytes, number: int, key: KeyFrame | None) -> tuple[bytes, KeyFrame]:
    """Return the block of frame `number`, and its key frame: `key` if that pays, or else itself.

    A new key starts when a difference would cost more than the frames of the present key have on
    average, which keeps that average lowest. The key's `mean` and `count` are brought up to date.
    """
    if key is not None:
        base = decompress(key.block, len(frame))
        block = compress(np.frombuffer(frame, np.uint8) ^ np.frombuffer(base, np.uint8))
    if key is None or len(block) >= key.mean or key.count >= _LARGEST_GROUP:
        block = compress(frame)
        key = KeyFrame(number, block)
    key.count += 1
    key.mean += (len(block) - key.mean) / key.count
    return block, key


def expand(
    numbers: np.ndarray,
    keys: np.ndarray,
    blocks_of: Callable[[np.ndarray], Sequence[bytes | np.ndarray]],
    frame_bytes: int,
) -> np.ndarray:
    """Decode frames into `[len(numbers), frame_bytes]`. A key frame is its own key."""
    import lz4.block

    needed, where = np.unique(np.append(numbers, keys), return_inverse=True)
    try:
        joined = b"".join([lz4.block.decompress(block, frame_bytes) for block in blocks_of(needed)])
    except lz4.block.LZ4BlockError:
        joined = b""
    if len(joined) != len(needed) * frame_bytes:
        raise ValueError("a compressed frame is damaged")
    blocks = np.frombuffer(joined, np.uint8).reshape(len(needed), frame_bytes)
    result = np.empty((len(numbers), frame_bytes), np.uint8)
    undo_xor(blocks, where, result)
    return result


@kernel
def undo_xor(blocks: np.ndarray, where: np.ndarray, out: np.ndarray) -> None:
    """Build frame `i` from `blocks[where[i]]` and its key frame `blocks[where[len(out) + i]]`."""
    for i in range(len(out)):
        own = where[i]
        key = where[len(out) + i]
        frame = out[i]
        block = blocks[own]
        base = blocks[key]
        keep = 0 if own == key else 255
        for j in range(len(frame)):
            frame[j] = block[j] ^ (base[j] & keep)


class _Frame(NamedTuple):
    number: int
    key: KeyFrame | None  # None without compression


class Stack(NamedTuple):
    """A lane's latest stack, with which its next one may share frames."""

    pixels: bytes = b""
    frames: tuple[_Frame, ...] = ()


class FrameWriter:
    """Collects the frames that are new in some stacks, and numbers them from `first` on.

    It serves a file or a message, which only grows. The replay buffer has a `FrameStore`.

    Attributes:
        blocks: Each new frame, compressed or as it is.
        keys: With compression, the number of each one's key frame.
    """

    def __init__(self, first: int, depth: int, compress: bool) -> None:
        self._first = first
        self._depth = depth
        self._compress = compress
        self.blocks: list[bytes] = []
        self.keys: list[int] = []

    def add(
        self, stacks: np.ndarray | Sequence[np.ndarray], lanes: np.ndarray, latest: dict[int, Stack]
    ) -> np.ndarray:
        """Return the `[B, depth]` frame numbers of stacks that are in time order in each lane.

        `latest` has each lane's stack before these, and is brought up to date.
        """
        numbers = np.empty((len(stacks), self._depth), np.int32)
        for i, lane in enumerate(lanes.tolist()):
            before = latest.get(lane, Stack())
            pixels = stacks[i].tobytes()
            if pixels != before.pixels:
                size = len(pixels) // self._depth
                frames = share(pixels, before.pixels, before.frames, size, self._add)
                latest[lane] = Stack(pixels, tuple(frames))
            numbers[i] = [frame.number for frame in latest[lane].frames]
        return numbers

    def _add(self, pixels: bytes, near: _Frame | None) -> _Frame:
        number = self._first + len(self.blocks)
        if not self._compress:
            self.blocks.append(pixels)
            return _Frame(number, None)
        block, key = encode(pixels, number, near.key if near else None)
        self.blocks.append(block)
        self.keys.append(key.number)
        return _Frame(number, key)
