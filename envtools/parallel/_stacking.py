"""Finding out from the observations themselves whether they are stacks of frames, and which way."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

SMALLEST_FRAME = 256  # bytes; a smaller one is not worth a block of its own
_LONGEST_AXIS = 64  # a longer one is a side of an image, and not a stack


class Stacking(NamedTuple):
    """An observation's bytes, seen as `[pieces, depth]` items of `piece_bytes`.

    Each column is a frame. It is one piece if the first axis is the stack, and has a piece for
    each pixel if the last axis is. An observation that is no stack has one piece and depth 1.
    """

    pieces: int
    depth: int
    piece_bytes: int

    @classmethod
    def whole(cls, batch: np.ndarray) -> Stacking:
        return cls(1, 1, batch[0].nbytes)

    @property
    def frame_bytes(self) -> int:
        return self.pieces * self.piece_bytes

    def split(self, batch: np.ndarray) -> np.ndarray:
        """Turn `[B, ...]` observations into `[B, depth, frame_bytes]` bytes."""
        items = np.ascontiguousarray(batch).reshape(-1).view(f"V{self.piece_bytes}")
        frames = items.reshape(-1, self.pieces, self.depth).swapaxes(1, 2)
        return np.ascontiguousarray(frames).view(np.uint8)

    def join(self, frames: np.ndarray) -> np.ndarray:
        """Undo `split`, into the flat bytes of the observations."""
        if self.pieces == 1:
            return frames.reshape(-1)
        items = frames.view(f"V{self.piece_bytes}").reshape(-1, self.depth, self.pieces)
        result = np.empty((len(items), self.pieces, self.depth), items.dtype)
        for i in range(self.depth):  # several times quicker than one transposed copy
            result[:, :, i] = items[:, i]
        return result.reshape(-1).view(np.uint8)


def find_stacking(obs: np.ndarray, next_obs: np.ndarray) -> Stacking | None:
    """Return a stacking whose frames move up by one in most of these steps that change anything."""
    changed = [a.tobytes() != b.tobytes() for a, b in zip(obs, next_obs, strict=True)]
    if not any(changed):
        return None
    for stacking in _candidates(obs):
        before = stacking.split(obs[changed])
        after = stacking.split(next_obs[changed])
        if (before[:, 1:] == after[:, :-1]).all(axis=(1, 2)).mean() > 0.5:
            return stacking
    return None


def _candidates(batch: np.ndarray) -> Iterator[Stacking]:
    """Yield each even split of the first or last axis. 12 channels may be 4 frames in colour."""
    shape = batch.shape[1:]
    size = batch[0].nbytes
    for pieces, length in ((1, shape[0]), (math.prod(shape[:-1]), shape[-1])):
        if length > _LONGEST_AXIS:
            continue
        for depth in range(length, 1, -1):
            if length % depth == 0 and size >= depth * SMALLEST_FRAME:
                yield Stacking(pieces, depth, size // (pieces * depth))
