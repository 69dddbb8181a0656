"""Where a wrapper's finished chunks go."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from envtools._data import checks, nest
from envtools._data.chunk import Chunk

_MANY_CHUNKS = 1024
_MANY_BYTES = 256 * 2**20


class Outbox:
    """Hands chunks to a callback, or keeps them and warns when they pile up."""

    def __init__(self, on_chunk: Callable[[Chunk], Any] | None) -> None:
        checks.callable_or_none("on_chunk", on_chunk)
        self._on_chunk = on_chunk
        self._kept: list[Chunk] = []
        self._warn_at = _MANY_CHUNKS

    def deliver(self, finished: list[Chunk]) -> None:
        """Empty `finished`. A chunk on which the callback raises is kept for `pop`."""
        while finished:
            chunk = finished.pop(0)
            if self._on_chunk is None:
                self._kept.append(chunk)
                self._watch_size()
                continue
            try:
                self._on_chunk(chunk)
            except BaseException:
                self._kept.append(chunk)
                raise

    def pop(self) -> list[Chunk]:
        chunks, self._kept = self._kept, []
        return chunks

    def _watch_size(self) -> None:
        count = len(self._kept)
        if count == 2:
            self._warn_at = max(2, min(_MANY_CHUNKS, _MANY_BYTES // _size(self._kept[0])))
        if count == self._warn_at:
            self._warn_at *= 2
            megabytes = count * _size(self._kept[0]) / 2**20
            warnings.warn(
                f"{count} recorded chunks (about {megabytes:.0f} MiB) are waiting, and none will "
                "be dropped; call pop_chunks() now and then, or pass on_chunk",
                RuntimeWarning,
                stacklevel=4,
            )


def _size(chunk: Chunk) -> int:
    return sum(leaf.nbytes for leaf in nest.leaves((chunk._rows(), chunk._successors)))
