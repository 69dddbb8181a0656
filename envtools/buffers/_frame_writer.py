"""Numbering and encoding frames in the order in which they come, for a file or a message."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from envtools.buffers import _frame_codec


@dataclasses.dataclass
class _Key:
    """A key frame, and the mean size and number of the blocks in its group."""

    number: int
    block: bytes
    mean: float
    count: int


class _Frame(NamedTuple):
    number: int
    key: _Key | None  # None without compression


class Stack(NamedTuple):
    """A lane's latest stack, with which its next one may share frames."""

    pixels: bytes = b""
    frames: tuple[_Frame, ...] = ()


class FrameWriter:
    """Collects the frames that are new in some stacks, and numbers them from `first` on.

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
                frames = _frame_codec.share(pixels, before.pixels, before.frames, size, self._add)
                latest[lane] = Stack(pixels, tuple(frames))
            numbers[i] = [frame.number for frame in latest[lane].frames]
        return numbers

    def _add(self, pixels: bytes, near: _Frame | None) -> _Frame:
        number = self._first + len(self.blocks)
        if not self._compress:
            self.blocks.append(pixels)
            return _Frame(number, None)
        key = near.key if near else None
        block = None
        if key is not None:
            block = _frame_codec.difference(pixels, key.block, key.mean, key.count)
        if key is None or block is None:
            block = _frame_codec.compress(pixels)
            key = _Key(number, block, mean=0.0, count=0)
        key.count += 1
        key.mean += (len(block) - key.mean) / key.count
        self.blocks.append(block)
        self.keys.append(key.number)
        return _Frame(number, key)
