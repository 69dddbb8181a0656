"""How a chunk travels with `compress=True`.

Large observations go through replay's frame codec, which numbers their frames and makes a block of
each. A message is the compressed pickle of a `Collected` that has those in place of the arrays.

    actor               the actor's thread in the learner        the reader of the pool
    Compressor.pack ──► Receiver.receive ──────────────────────► Collected.expand

A message leaves out the blocks that the one before it had, which is what keeps short chunks small.
The receiver sees every message of its actor, and puts those blocks back. So what waits in the queue
is complete by itself, and losing it harms no other chunk.

The reader expands the frames, because LZ4 gives up the GIL for each block. A thread would have to
win it back from a busy learner every time.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Sequence
from typing import NamedTuple

import cloudpickle
import numpy as np

from envtools._data import assembly, checks, nest
from envtools._data.chunk import Chunk
from envtools._recording.scores import EpisodeScore
from envtools.buffers import _frame_codec
from envtools.buffers._frame_codec import FrameWriter, Stack

SMALLEST_FRAME = 256  # bytes; a smaller one is not worth a block of its own
_LONGEST_AXIS = 64  # a longer one is a side of an image, and not a stack
_MOST_FRAMES = 2**30  # they are numbered in int32, so a long run begins afresh now and then
_STEPS_TO_SEARCH = 8  # of one chunk, for signs of stacked frames


class Stacking(NamedTuple):
    """An observation's bytes, seen as `[pieces, depth]` items of `piece_bytes`.

    Each column is a frame. It is one piece if the first axis is the stack, and has a piece for
    each pixel if the last axis is. An observation that is no stack has one piece and depth 1.
    """

    pieces: int
    depth: int
    piece_bytes: int

    def split(self, batch: np.ndarray) -> np.ndarray:
        """Turn `[B, ...]` observations into `[B, depth]` frames of `pieces * piece_bytes` bytes."""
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
    """Return a stacking whose frames move up by one in most of these steps that change anything.

    Each even split of the first or last axis is tried, since 12 channels may be 4 frames in colour.
    """
    changed = [a.tobytes() != b.tobytes() for a, b in zip(obs, next_obs, strict=True)]
    if not any(changed):
        return None
    shape = obs.shape[1:]
    size = obs[0].nbytes
    for pieces, length in ((1, shape[0]), (math.prod(shape[:-1]), shape[-1])):
        if length > _LONGEST_AXIS:
            continue
        for depth in range(length, 1, -1):
            if length % depth or size < depth * SMALLEST_FRAME:
                continue
            stacking = Stacking(pieces, depth, size // (pieces * depth))
            before = stacking.split(obs[changed])
            after = stacking.split(next_obs[changed])
            if (before[:, 1:] == after[:, :-1]).all(axis=(1, 2)).mean() > 0.5:
                return stacking
    return None


class _Leaf(NamedTuple):
    """An array of observations, and its successors, as numbered frames."""

    dtype: np.dtype
    shape: tuple[int, ...]  # [T, N, ...]
    stacking: Stacking
    frames: np.ndarray  # [T * N + K, depth]: the number of each frame of each observation
    keys: dict[int, int]  # for each of those numbers, that of its key frame
    blocks: dict[int, bytes]  # by number; a message has only the new ones

    def expand(self) -> tuple[np.ndarray, np.ndarray]:
        numbers = self.frames.reshape(-1)
        frames = _frame_codec.expand(
            numbers,
            np.array([self.keys[number] for number in numbers.tolist()], np.int64),
            lambda needed: [self.blocks[number] for number in needed.tolist()],
            self.stacking.pieces * self.stacking.piece_bytes,
        )
        batch = self.stacking.join(frames).view(self.dtype).reshape(-1, *self.shape[2:])
        cells = self.shape[0] * self.shape[1]
        return batch[:cells].reshape(self.shape), batch[cells:]


class Collected(NamedTuple):
    """A chunk, and the episodes that ended in it. Every actor sends these, compressed or not."""

    chunk: Chunk  # in place of the two arrays of each of `leaves`, it has integers from 0 on
    episodes: list[EpisodeScore] | None  # None if a wrapper hides their scores
    leaves: Sequence[_Leaf] = ()

    def expand(self) -> Chunk:
        """Return the chunk with all its arrays."""
        if not self.leaves:
            return self.chunk
        arrays = [array for leaf in self.leaves for array in leaf.expand()]
        return assembly.map_arrays(self.chunk, lambda x: arrays[x] if isinstance(x, int) else x)


class Receiver:
    """The learner's end of one actor's messages. A new actor needs a new one."""

    def __init__(self) -> None:
        self._previous: Sequence[_Leaf] = ()

    def receive(self, message: bytes) -> Collected:
        import lz4.frame

        collected: Collected = pickle.loads(lz4.frame.decompress(message))
        for i, leaf in enumerate(collected.leaves):
            needed = {*leaf.keys, *leaf.keys.values()}
            for number in needed - leaf.blocks.keys():
                leaf.blocks[number] = self._previous[i].blocks[number]
        self._previous = collected.leaves
        return collected


class Compressor:
    """The actor's end."""

    def __init__(self) -> None:
        self._lz4 = checks.require("lz4.frame", "atari")  # on Ray, this may be another machine
        self._streams: dict[int, _FrameStream] = {}  # by the leaf's place in the observation
        self._chunks = 0

    def pack(self, collected: Collected) -> bytes:
        """Encode the large leaves of the observations, and return the message for the chunk."""
        chunk = collected.chunk
        self._chunks += 1
        numbered = assembly.numbered_observations(chunk)
        # The codec takes the numbered observations in the order of time, each with its lane.
        cells = np.arange(assembly.count_observations(chunk))
        apart = np.flatnonzero(numbered.next_obs >= len(numbered.next_obs))
        cells[numbered.next_obs[apart]] = apart
        order = np.argsort(cells, kind="stable")  # which puts a successor just after its cell
        lanes = cells % chunk.shape[1]

        pairs = zip(nest.leaves(chunk.obs), nest.leaves(numbered.others), strict=True)
        leaves: list[_Leaf] = []
        stand_ins = {}
        for place, (obs, others) in enumerate(pairs):
            if obs.dtype.hasobject or obs.ndim < 3 or obs[0, 0].nbytes < SMALLEST_FRAME:
                continue
            batch = np.concatenate([obs.reshape(-1, *obs.shape[2:]), others], dtype=obs.dtype)
            stream = self._stream_for(place, batch, numbered.next_obs)
            frames, keys, blocks = stream.add(batch, order, lanes)
            stand_ins[id(obs)] = 2 * len(leaves)
            stand_ins[id(others)] = 2 * len(leaves) + 1
            leaves.append(_Leaf(obs.dtype, obs.shape, stream.stacking, frames, keys, blocks))
        hollow = assembly.map_arrays(chunk, lambda array: stand_ins.get(id(array), array))
        return self._lz4.compress(cloudpickle.dumps(Collected(hollow, collected.episodes, leaves)))

    def _stream_for(self, place: int, batch: np.ndarray, next_obs: np.ndarray) -> _FrameStream:
        """Return a leaf's stream. It is a new one if a stack has come to light."""
        stream = self._streams.get(place) or _FrameStream(Stacking(1, 1, batch[0].nbytes))
        # A still screen hides that it is a stack, so look again in chunks 2, 4, 8 and so on.
        if stream.stacking.depth == 1 and self._chunks.bit_count() == 1:
            cells = np.arange(0, len(next_obs), math.ceil(len(next_obs) / _STEPS_TO_SEARCH))
            if stacking := find_stacking(batch[cells], batch[next_obs[cells]]):
                stream = _FrameStream(stacking)
        if stream.count > _MOST_FRAMES:
            stream = _FrameStream(stream.stacking)
        self._streams[place] = stream
        return stream


class _FrameStream:
    """Encodes one leaf of the observations, chunk after chunk."""

    def __init__(self, stacking: Stacking) -> None:
        self.stacking = stacking
        self.count = 0
        self._latest: dict[int, Stack] = {}
        self._keys: dict[int, int] = {}  # those of the last message

    def add(
        self, batch: np.ndarray, order: np.ndarray, lanes: np.ndarray
    ) -> tuple[np.ndarray, dict[int, int], dict[int, bytes]]:
        """Return the `frames`, `keys` and new `blocks` of a `_Leaf`."""
        stacks = self.stacking.split(batch)
        writer = FrameWriter(self.count, self.stacking.depth, compress=True)
        numbers = np.empty(stacks.shape[:2], np.int32)
        numbers[order] = writer.add([stacks[i] for i in order], lanes[order], self._latest)
        keys = self._keys | dict(enumerate(writer.keys, self.count))
        blocks = dict(enumerate(writer.blocks, self.count))
        self.count += len(blocks)
        self._keys = {number: keys[number] for number in numbers.reshape(-1).tolist()}
        return numbers, self._keys, blocks
