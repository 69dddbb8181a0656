"""Endless input, `interleave` and `prefetch`."""

import copy
import gc
import itertools
import threading
import time

import pytest

from envtools import Chunk, batching
from tests.batching.helpers import STRATEGIES, numbered

PATIENCE = 30  # seconds; only a failing test waits this long
LAZY = {name: run for name, run in STRATEGIES.items() if not name.startswith("pad")}
LAZY["bucket"] = lambda episodes, n: batching.bucket(episodes, batch_size=n, buffer_size=20)


class Counter:
    """An endless stream that counts what it has given out."""

    def __init__(self, items):
        self.items, self.given = itertools.cycle(items), 0
        self.changed = threading.Condition()

    def __iter__(self):
        return self

    def __next__(self):
        with self.changed:
            self.given += 1
            self.changed.notify_all()
            return copy.copy(next(self.items))

    def wait_for(self, count):
        with self.changed:
            assert self.changed.wait_for(lambda: self.given >= count, PATIENCE)


@pytest.mark.parametrize("run", LAZY.values(), ids=LAZY)
def test_a_strategy_reads_only_a_little_ahead(run):
    source = Counter(numbered([3, 12, 1, 7, 2]))
    batches = run(source, 2)
    assert source.given == 0
    ended = 0
    for batch in itertools.islice(batches, 150):
        ended += (batch.terminated | batch.truncated).sum()
        assert source.given - ended <= 40


@pytest.mark.parametrize("run", LAZY.values(), ids=LAZY)
def test_memory_stays_flat(run):
    batches = run(batching.episodes(Counter(numbered([3, 12, 1, 7, 2]))), 2)

    def held_after(count):
        for _ in itertools.islice(batches, count):
            pass
        return sum(type(x) is Chunk for x in gc.get_objects())

    assert held_after(30) + 40 > held_after(150)


def test_interleave_takes_turns_until_all_have_run_out():
    assert list(batching.interleave([1, 2, 3], [], "ab", [None])) == [1, "a", None, 2, "b", 3]
    assert list(batching.interleave()) == []
    assert list(batching.interleave([1, 2])) == [1, 2]


def test_interleave_is_lazy():
    a, b = Counter("a"), Counter("b")
    assert "".join(itertools.islice(batching.interleave(a, b), 3)) == "aba"
    assert (a.given, b.given) == (2, 1)


def test_interleave_takes_a_list_of_streams():
    assert list(batching.interleave([iter([1, 2]), [3]])) == [1, 3, 2]
    assert list(batching.interleave([[[1, 2], [3]]])) == [[1, 2], [3]]


@pytest.fixture
def new_threads():
    before = set(threading.enumerate())
    return lambda: set(threading.enumerate()) - before


@pytest.mark.parametrize("size", [1, 3, 100])
def test_prefetch_keeps_the_order_and_ends(size, new_threads):
    items = [None, ValueError(), *range(20)]
    ahead = batching.prefetch(items, size)
    assert list(ahead) == items
    assert list(ahead) == []
    assert not new_threads()


@pytest.mark.parametrize("taken", [0, 4])
def test_prefetch_reads_just_size_ahead_until_closed(taken, new_threads):
    source = Counter(range(100))
    with batching.prefetch(source, 3) as ahead:
        assert list(itertools.islice(ahead, taken)) == list(range(taken))
        source.wait_for(taken + 3)
    assert source.given == taken + 3
    assert not new_threads()
    assert list(ahead) == []
    ahead.close()


@pytest.mark.parametrize("kind", [KeyError, SystemExit])
def test_prefetch_raises_an_error_in_its_place(kind, new_threads):
    def failing():
        yield from (1, 2)
        raise kind("broken")

    ahead = batching.prefetch(failing(), 5)
    assert [next(ahead), next(ahead)] == [1, 2]
    with pytest.raises(kind, match="broken") as caught:
        next(ahead)
    assert caught.traceback[-1].name == "failing"
    assert not new_threads()
    assert list(ahead) == []


def test_the_end_of_a_prefetched_stream_reaches_every_consumer():
    def slow():
        time.sleep(0.05)  # so that the consumers are all waiting
        yield 1

    ahead, taken = batching.prefetch(slow()), []
    threads = [threading.Thread(target=taken.extend, args=(ahead,), daemon=True) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
        assert not thread.is_alive()
    assert taken == [1]


def test_dropping_prefetch_ends_its_thread(new_threads):
    ahead = batching.prefetch(itertools.count())
    (thread,) = new_threads()
    next(ahead)
    del ahead
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_prefetch_refuses_a_queue_past_its_limit_before_it_reads():
    stream = iter([1, 2])
    with pytest.raises(ValueError, match=r"queue_size .* 1 to 100000, got 100001"):
        batching.prefetch(stream, queue_size=100_001)
    with batching.prefetch(stream, queue_size=100_000) as ahead:
        assert list(ahead) == [1, 2]
