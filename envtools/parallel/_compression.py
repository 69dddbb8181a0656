"""How a chunk travels with `compress=True`.

Large observations go through replay's frame codec, and all the rest is one compressed pickle.

    actor               the actor's thread in the learner        the reader of the pool
    Compressor.pack ──► Receiver.receive ──────────────────────► Received.expand

A message leaves out the blocks that the one before it had, which is what keeps short chunks small.
The receiver sees every message of its actor, and puts those blocks back. So what waits in the queue
is complete by itself, and losing it harms no other chunk.

The reader expands the frames, because LZ4 gives up the GIL for each block. A thread would have to
win it back from a busy learner every time.
"""

from __future__ import annotations

import math
import pickle
from typing import NamedTuple

import cloudpickle
import numpy as np

from envtools._data import assembly, nest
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


class Packed(NamedTuple):
    """The message for one chunk."""

    rest: bytes  # the compressed pickle of a `Received` without its blocks
    rest_bytes: int
    blocks: list[list[bytes | int]]  # for each leaf; an integer is a place in its previous list


class _Leaf(NamedTuple):
    """How to build an array of observations, and its successors, from a list of blocks."""

    dtype: np.dtype
    shape: tuple[int, ...]  # [T, N, ...]
    stacking: Stacking
    frames: np.ndarray  # [T * N + K, depth]: the block of each frame of each observation
    keys: np.ndarray  # [blocks]: the block of each one's key frame

    def expand(self, blocks: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
        numbers = self.frames.reshape(-1)
        frames = _frame_codec.expand(
            numbers,
            self.keys[numbers],
            lambda needed: [blocks[i] for i in needed.tolist()],
            self.stacking.pieces * self.stacking.piece_bytes,
        )
        batch = self.stacking.join(frames).view(self.dtype).reshape(-1, *self.shape[2:])
        cells = self.shape[0] * self.shape[1]
        return batch[:cells].reshape(self.shape), batch[cells:]


class Received(NamedTuple):
    """A chunk whose frames are still compressed, and the episodes that ended in it."""

    hollow: Chunk  # for the two arrays of each leaf, it has integers that count from 0
    episodes: list[EpisodeScore] | None
    leaves: list[_Leaf]
    blocks: list[list[bytes]]

    def expand(self) -> Chunk:
        arrays: list[np.ndarray] = []
        for leaf, blocks in zip(self.leaves, self.blocks, strict=True):
            arrays += leaf.expand(blocks)
        return assembly.map_arrays(self.hollow, lambda x: arrays[x] if isinstance(x, int) else x)


class Receiver:
    """The learner's end of one actor's messages. A new actor needs a new one."""

    def __init__(self) -> None:
        self._previous: list[list[bytes]] = []

    def receive(self, packed: Packed) -> Received:
        rest = _frame_codec.decompress(packed.rest, packed.rest_bytes)
        hollow, episodes, leaves = pickle.loads(rest)
        self._previous = [
            [self._previous[i][block] if isinstance(block, int) else block for block in blocks]
            for i, blocks in enumerate(packed.blocks)
        ]
        return Received(hollow, episodes, leaves, self._previous)


class Compressor:
    """The actor's end."""

    def __init__(self) -> None:
        self._streams: dict[int, _FrameStream] = {}  # by the leaf's place in the observation
        self._chunks = 0

    def pack(self, chunk: Chunk, episodes: list[EpisodeScore] | None) -> Packed:
        """Encode the large leaves of the observations, and pickle the chunk without them."""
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
        blocks = []
        stand_ins = {}
        for place, (obs, others) in enumerate(pairs):
            if obs.dtype.hasobject or obs.ndim < 3 or obs[0, 0].nbytes < SMALLEST_FRAME:
                continue
            batch = np.concatenate([obs.reshape(-1, *obs.shape[2:]), others], dtype=obs.dtype)
            stream = self._stream_for(place, batch, numbered.next_obs)
            frames, keys, new_blocks = stream.add(batch, order, lanes)
            stand_ins[id(obs)] = 2 * len(leaves)
            stand_ins[id(others)] = 2 * len(leaves) + 1
            leaves.append(_Leaf(obs.dtype, obs.shape, stream.stacking, frames, keys))
            blocks.append(new_blocks)
        hollow = assembly.map_arrays(chunk, lambda array: stand_ins.get(id(array), array))
        rest = cloudpickle.dumps((hollow, episodes, leaves))
        return Packed(_frame_codec.compress(rest), len(rest), blocks)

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


class _Block(NamedTuple):
    key: int  # the number of its key frame
    content: bytes | int  # once it has been sent, its place in that message


class _FrameStream:
    """Encodes one leaf of the observations, chunk after chunk."""

    def __init__(self, stacking: Stacking) -> None:
        self.stacking = stacking
        self.count = 0
        self._latest: dict[int, Stack] = {}
        self._sent: dict[int, _Block] = {}  # those of the last message, by frame number

    def add(
        self, batch: np.ndarray, order: np.ndarray, lanes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[bytes | int]]:
        """Return the `frames` and `keys` of a `_Leaf`, and its blocks."""
        stacks = self.stacking.split(batch)
        writer = FrameWriter(self.count, self.stacking.depth, compress=True)
        numbers = np.empty(stacks.shape[:2], np.int32)
        numbers[order] = writer.add([stacks[i] for i in order], lanes[order], self._latest)
        known = self._sent | dict(enumerate(map(_Block, writer.keys, writer.blocks), self.count))
        self.count += len(writer.blocks)

        # The message lists the blocks of this chunk's frames and of their key frames. Those that
        # the last message had are given by their places in it.
        used = set(numbers.reshape(-1).tolist())
        needed = sorted(used | {known[number].key for number in used})
        blocks = [known[number] for number in needed]
        self._sent = {number: _Block(known[number].key, i) for i, number in enumerate(needed)}
        dtype = np.min_scalar_type(len(needed))
        frames = np.searchsorted(needed, numbers).astype(dtype)
        keys = np.searchsorted(needed, [block.key for block in blocks]).astype(dtype)
        return frames, keys, [block.content for block in blocks]
