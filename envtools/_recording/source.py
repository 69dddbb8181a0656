"""What all recorders share: the id of their stream, and where their finished chunks go."""

from __future__ import annotations

import copy
import os
import warnings
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from envtools._data import checks, nest
from envtools._data.boundary import new_stream
from envtools._data.chunk import Chunk
from envtools._recording.open_chunk import OpenChunk

OnChunk: TypeAlias = Callable[[Chunk], object]

# Waiting chunks bring a warning at so many, or so large in all.
_MANY_CHUNKS = 1024
_MANY_BYTES = 256 * 2**20


class ChunkSource:
    """Hands each finished chunk to `on_chunk`, or keeps it in `chunks`, oldest first."""

    def __init__(self, on_chunk: OnChunk | None) -> None:
        checks.callable_or_none("on_chunk", on_chunk)
        self.chunks: deque[Chunk] = deque()
        self._on_chunk = on_chunk
        self._streams: dict[int, int] = {}  # by process id, as a fork goes its own way

    def __setstate__(self, state: dict[str, object]) -> None:
        # A copy goes its own way, so its chunks must never be joined to the original's.
        vars(self).update(state, _streams={})

    def __deepcopy__(self, memo: dict[int, object]) -> ChunkSource:
        """Leave `on_chunk` behind: a copied env's steps are imagined, as in a tree search."""
        state = copy.deepcopy({**vars(self), "_on_chunk": None, "chunks": None}, memo)
        twin = object.__new__(type(self))
        twin.__setstate__({**state, "chunks": self.chunks.copy()})
        return twin

    def pop_chunks(self) -> list[Chunk]:
        """Take the finished chunks that no `on_chunk` has taken.

        Returns:
            The chunks, oldest first. The recorder forgets them.
        """
        chunks = list(self.chunks)
        self.chunks.clear()
        return chunks

    def _expect(self, first: OpenChunk) -> None:
        """Prepare for chunks of the size of `first`."""
        size = sum(leaf.nbytes for leaf in nest.leaves((first.obs, first.action, first.reward)))
        self._chunk_bytes = size + size // len(first.reward)  # with what follows its last row
        self._warn_at = max(2, min(_MANY_CHUNKS, _MANY_BYTES // self._chunk_bytes))
        # glibc keeps freed memory for reuse only up to twice the largest block yet freed. Without
        # this one, which is never touched, each new chunk would be faulted in page by page.
        np.empty(min(2 * size, 30 * 2**20), np.uint8)

    def _stream(self) -> int:
        process = os.getpid()
        if process not in self._streams:
            self._streams = {process: new_stream()}
        return self._streams[process]

    def _hand_over(self, chunk: Chunk, stacklevel: int) -> None:
        """Pass a chunk on, or keep it. If `on_chunk` raises, it is kept."""
        if self._on_chunk is not None:
            try:
                self._on_chunk(chunk)
            except Exception:
                self.chunks.append(chunk)
                raise
            return
        self.chunks.append(chunk)
        if (count := len(self.chunks)) == self._warn_at:
            self._warn_at *= 2
            warnings.warn(
                f"{count} recorded chunks (about {count * self._chunk_bytes / 2**20:.0f} MiB) are "
                "waiting, and none will be dropped; call pop_chunks() now and then, or pass "
                "on_chunk",
                RuntimeWarning,
                stacklevel=stacklevel,
            )
