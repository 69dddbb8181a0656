"""Merging streams, and reading one ahead in the background."""

from __future__ import annotations

import queue
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from envtools._data import checks

Item = TypeVar("Item")


def interleave(*streams: Iterable[Item]) -> Iterator[Item]:
    """Take an item from each stream in turn, until all have run out.

    A lone list of iterators or lists is taken as the streams.

    Examples:
        >>> list(interleave([1, 2, 3], "ab"))
        [1, 'a', 2, 'b', 3]
    """
    if len(streams) == 1 and isinstance(streams[0], (list, tuple)):
        given = streams[0]
        if given and all(isinstance(item, (Iterator, list)) for item in given):
            streams = tuple(given)
    return _in_turn(deque(_iterator("each of streams", stream) for stream in streams))


def _in_turn(turns: deque[Iterator[Item]]) -> Iterator[Item]:
    while turns:
        try:
            item = next(turns[0])
        except StopIteration:
            turns.popleft()
        else:
            turns.rotate(-1)
            yield item


def prefetch(stream: Iterable[Item], queue_size: int = 2) -> Prefetch[Item]:
    """Read up to `queue_size` items ahead in a thread. An error is raised in its item's place.

    The result is an iterator and a context manager. Closing or dropping it ends the thread, once
    that has finished the item that it is working on.
    """
    return Prefetch(_iterator("stream", stream), checks.integer("queue_size", queue_size))


def _iterator(name: str, stream: Any) -> Iterator[Any]:
    if not isinstance(stream, Iterable):
        raise TypeError(f"{name} must be an iterable, got {checks.brief(stream)}")
    return iter(stream)


class Prefetch(Generic[Item]):
    """The result of `prefetch`."""

    def __init__(self, source: Iterator[Item], size: int) -> None:
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        # The thread reads one item for each True that it takes from here, and ends at a False.
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._stopped = threading.Event()
        for _ in range(size):
            self._orders.put(True)
        shared = self._ready, self._orders, self._stopped
        self._stop = weakref.finalize(self, _stop, *shared)  # the thread must not refer to self
        self._thread = threading.Thread(target=_read, args=(source, *shared), daemon=True)
        self._thread.start()

    def __iter__(self) -> Prefetch[Item]:
        return self

    def __next__(self) -> Item:
        if self._stopped.is_set():
            raise StopIteration
        item, error = self._ready.get()
        if error is not None:
            self.close()
            raise error
        self._orders.put(True)
        return item

    def close(self) -> None:
        """Stop reading, and wait for the thread, after which the stream is safe to close."""
        self._stop()
        self._thread.join()

    def __enter__(self) -> Prefetch[Item]:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _read(source: Iterator[Any], ready: Any, orders: Any, stopped: threading.Event) -> None:
    try:
        while orders.get() and not stopped.is_set():
            ready.put((next(source), None))
    except BaseException as error:  # StopIteration too
        ready.put((None, error))


def _stop(ready: Any, orders: Any, stopped: threading.Event) -> None:
    stopped.set()
    orders.put(False)
    ready.put((None, StopIteration()))  # for a reader in another thread
