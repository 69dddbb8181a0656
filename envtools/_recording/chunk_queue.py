"""Where finished chunks wait. Whenever Ctrl-C strikes, each one leaves exactly once."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

from envtools._data import assembly, checks
from envtools._data.chunk import Chunk

OnChunk: TypeAlias = Callable[[Chunk], object]
Method = TypeVar("Method", bound=Callable[..., object])

_MANY_CHUNKS = 1024
_MANY_BYTES = 256 * 2**20


class ChunkQueue:
    """Hands chunks to a callback, or keeps them and warns when they pile up.

    Attributes:
        has_news: A chunk has arrived since `deliver` last ran to its end.
    """

    def __init__(self, on_chunk: OnChunk | None = None) -> None:
        checks.callable_or_none("on_chunk", on_chunk)
        self.has_news = False
        self._on_chunk = on_chunk
        self._waiting: dict[int, _Delivery] = {}
        self._warn_at = _MANY_CHUNKS

    def __len__(self) -> int:
        return len(self._waiting)

    def __deepcopy__(self, memo: dict[int, object]) -> ChunkQueue:
        """Leave the callback behind: a copied env's steps are imagined, as in a tree search."""
        copied = ChunkQueue()
        if self._on_chunk is None:
            copied._waiting = dict(self._waiting)
        return copied

    def put(self, number: int, chunk: Chunk) -> None:
        """Add the recorder's chunk of this number. Putting it again replaces it."""
        self.has_news = True
        self._waiting[number] = _Delivery(chunk)

    def deliver(self) -> None:
        """Offer the new chunks to the callback. One on which it raises stays for `pop_all`."""
        if self._on_chunk is None:
            self._warn_if_many()
        else:
            for number, delivery in list(self._waiting.items()):
                if delivery.offer(self._on_chunk):
                    self._waiting.pop(number, None)
        self.has_news = False

    def peek(self) -> list[Chunk]:
        """Return the chunks that no callback has taken, oldest first."""
        return [delivery.chunk for delivery in self._waiting.values() if not delivery.returned]

    def pop_oldest(self) -> Chunk:
        """Return the oldest chunk, and forget it."""
        oldest, *later = self._waiting
        chunk = self._waiting[oldest].chunk
        self._waiting = {number: self._waiting[number] for number in later}
        return chunk

    popleft = pop_oldest

    def pop_all(self) -> list[Chunk]:
        """Return the chunks that no callback has taken, oldest first, and forget them."""
        chunks = self.peek()
        self._waiting = {}
        return chunks

    def _warn_if_many(self) -> None:
        count = len(self._waiting)
        if count not in (2, self._warn_at):
            return
        size = assembly.nbytes(next(iter(self._waiting.values())).chunk)
        if count == 2:
            self._warn_at = max(2, min(_MANY_CHUNKS, _MANY_BYTES // size))
        if count == self._warn_at:
            self._warn_at *= 2
            warnings.warn(
                f"{count} recorded chunks (about {count * size / 2**20:.0f} MiB) are waiting, and "
                "none will be dropped; call pop_chunks() now and then, or pass on_chunk",
                RuntimeWarning,
                stacklevel=4,
            )


def hands_over_chunks(method: Method) -> Method:
    """Decorate a public method that pops chunks from `self._recorder`, to undo that if it raises.

    Ctrl-C may strike after the pop and before the return. A pop replaces the queue's dict and
    leaves the old one as it was, so putting that back is enough.
    """

    @functools.wraps(method)
    def guarded(self: Any, *args: object, **kwargs: object) -> object:
        queue = self._recorder.chunks
        waiting = queue._waiting
        try:
            return method(self, *args, **kwargs)
        except BaseException:
            queue._waiting = waiting
            raise

    return cast(Method, guarded)


class _Delivery:
    """A chunk, which knows whether a callback was called with it, and whether that returned."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.returned: list[object] = []
        self._unsent = iter([chunk])

    def offer(self, on_chunk: OnChunk) -> bool:
        """Call `on_chunk` unless that has been done. Tell whether it has taken the chunk."""
        if operator.length_hint(self._unsent):
            # Taking the chunk, calling and noting the return all happen inside one C call. Flags
            # set before and after the call would leave two gaps for Ctrl-C.
            self.returned.extend(map(on_chunk, self._unsent))
            if not self.returned:
                raise RuntimeError("on_chunk raised StopIteration")
        return bool(self.returned)
