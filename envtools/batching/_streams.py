"""Merging streams, and reading one ahead in the background."""

from __future__ import annotations

import queue
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from envtools._data import checks
from envtools._data.closing import Closing

Item = TypeVar("Item")
_Outcome = tuple[Any, BaseException | None]  # an item and None, or None and what was raised


def interleave(*streams: Iterable[Item]) -> Iterator[Item]:
    """Take an item from each stream in turn, until all have run out.

    Args:
        *streams: Any iterables, such as `Collector`s. A lone list of iterators or lists is taken
            as the streams.

    Returns:
        An iterator over all their items. It reads a stream only when that one's turn comes.

    Examples:
        >>> list(interleave([1, 2, 3], "ab"))
        [1, 'a', 2, 'b', 3]
    """
    if len(streams) == 1 and isinstance(streams[0], (list, tuple)):
        given = streams[0]
        if given and all(isinstance(item, (Iterator, list)) for item in given):
            streams = tuple(given)
    for stream in streams:
        checks.instance("each of streams", stream, Iterable, "an iterable")
    return _in_turn(deque(map(iter, streams)))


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
    """Read a stream ahead in a thread. An error is raised in its item's place.

    A prefetched `Collector` runs its policy while you train, so its chunks are slightly off-policy.

    Args:
        stream: Any iterable.
        queue_size: How many items to read ahead, from 1 to 100,000.

    Returns:
        An iterator over the same items, which is also a context manager. Closing or dropping it
        ends the thread, once that has finished the item that it is working on.

    Examples:
        >>> with prefetch(range(3)) as ahead:
        ...     list(ahead)
        [0, 1, 2]
    """
    queue_size = checks.integer("queue_size", queue_size, high=100_000)
    checks.instance("stream", stream, Iterable, "an iterable")
    return Prefetch(iter(stream), queue_size)


class Prefetch(Closing, Generic[Item]):
    """The result of `prefetch`. Each item that is taken orders the thread to read another."""

    def __init__(self, source: Iterator[Item], size: int) -> None:
        self._ready: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(size):
            self._orders.put(True)
        # The thread must not refer to this object, or dropping it would never stop the thread.
        self._stop = weakref.finalize(self, self._orders.put, False)
        args = source, self._orders, self._ready, self._stop
        self._thread = threading.Thread(target=_read_ahead, args=args, daemon=True)
        self._thread.start()

    def __iter__(self) -> Prefetch[Item]:
        return self

    def __next__(self) -> Item:
        if not self._stop.alive:
            raise StopIteration
        item, error = self._ready.get()
        if error is not None:
            self._ready.put((None, StopIteration()))  # for any other thread that waits here
            self.close()
            raise error
        self._orders.put(True)
        return item

    def close(self) -> None:
        """Stop reading, and wait for the thread, after which the stream is safe to close."""
        self._stop()
        self._thread.join()


def _read_ahead(
    source: Iterator[object],
    orders: queue.SimpleQueue[bool],
    ready: queue.SimpleQueue[_Outcome],
    stop: weakref.finalize[Any, Any],
) -> None:
    """Read one item for each order, until `stop` has been called."""
    try:
        while orders.get() and stop.alive:
            ready.put((next(source), None))
        raise StopIteration  # for a consumer that waits in another thread
    except BaseException as error:
        ready.put((None, error))
