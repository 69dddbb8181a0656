"""Cutting a stream of chunks into episodes, and getting any episodes into one step table.

Every batch is gathered from a table. An episode that `episodes` or a `Dataset` gives out is unread:
it is only a `Range` of a table, until one of its fields is used. So it can go into a batch with one
copy, and is never an array of its own. Other episodes are first joined into a new table.

    chunks --episodes--> ranges of a table --------------> plan, gather --> batch
                         separate arrays --join--> table /
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from envtools._data import arrays, assembly, checks, nest
from envtools._data.assembly import countable_chunk, origin_of, unread_chunk
from envtools._data.chunk import MASKS, Chunk
from envtools._table import gather, plans
from envtools._table.backlog import Backlog, Size
from envtools._table.schema import Schema
from envtools._table.table import STEP, Column, StepTable, Table, locate

_STEP_FIELDS = [operator.attrgetter(name) for name in ("action", "extras", "reward", *MASKS)]
_TABLE_BYTES = 8 << 20  # tables grow to about this, as a batch from one table is copied only once
_FEW = 0.1  # episodes that hold on to less than this share of a full table are read, to free it


class Range(NamedTuple):
    """The `length` linked steps of a table from step `first` on."""

    table: Table
    first: int
    length: int
    unfinished: bool = False  # it was still running, and ends as truncated whatever the table says

    def read(self) -> Chunk:
        chunk = _read_together([self])
        return assembly.as_unfinished(chunk) if self.unfinished else chunk


def _read_together(ranges: Sequence[Range]) -> Chunk:
    """Copy ranges of one table end to end, into a chunk of one lane."""
    lengths = np.array([found.length for found in ranges], np.int64)
    first = np.array([found.first for found in ranges], np.int64)
    chunk = gather.one_lane(ranges[0].table, first, lengths)
    unfinished = [found.unfinished for found in ranges]
    if any(unfinished):
        chunk.truncated[lengths.cumsum()[unfinished] - 1] = True
    return chunk


def each_chunk(name: str, chunks: Any) -> Iterator[object]:
    """Check at once that an argument can be iterated. A lone chunk counts as a list of one."""
    if isinstance(chunks, Chunk):
        return iter([chunks])
    if not isinstance(chunks, Iterable) and not hasattr(chunks, "__getitem__"):
        advice = "; pass its episodes()" if hasattr(chunks, "episodes") else ""
        raise TypeError(f"{name} must be an iterable of Chunk, got {checks.brief(chunks)}{advice}")
    return iter(chunks)


def with_length(item: Any) -> tuple[int, Chunk]:
    """Check that an item of `episodes` is an `[L, 1]` chunk, and pair it with `L`."""
    checks.instance("each of episodes", item, Chunk, "a Chunk")
    source = assembly.unread_source(item)
    if source is not None:  # a range has one lane, and no step twice
        return source.length, item
    length, lanes = item.shape
    if lanes != 1:
        raise ValueError(
            f"each of episodes must have shape [L, 1], got {item.shape}; "
            "cut rollouts into episodes with batching.episodes(chunks)"
        )
    assembly.check_no_overlap("each of episodes", item)  # a batch made of it would not show that
    return length, item


def pieces(episode: Chunk, stride: int, length: int) -> Iterator[Chunk]:
    """Give up to `length` rows from every `stride`-th on. An unread episode stays unread."""
    starts = range(0, episode.shape[0], stride)
    source: Any = assembly.unread_source(episode)
    if source is None:
        yield from (episode[start : start + length] for start in starts)
        return
    first = np.array([source.first], np.int64)
    rows = plans.end_to_end(source.table, first, np.array([source.length], np.int64))
    for start in starts:
        left = source.length - start
        unfinished = source.unfinished and left <= length
        yield unread_chunk(Range(source.table, rows.item(start), min(left, length), unfinished))


def as_ranges(episodes: Sequence[Chunk], lengths: np.ndarray) -> tuple[Table, np.ndarray]:
    """Return a table that holds the episodes, and each one's first step. Copy only if need be."""
    ranges: list[Any] = list(map(assembly.unread_source, episodes))
    if all(ranges) and all(r.table is ranges[0].table and not r.unfinished for r in ranges):
        return ranges[0].table, np.array([found.first for found in ranges], np.int64)
    return join(episodes), lengths.cumsum() - lengths


def join(episodes: Sequence[Chunk]) -> StepTable:
    """Copy `[L, 1]` chunks into a new table, in which each row is linked to the next."""
    ranges: list[Any] = list(map(assembly.unread_source, episodes))
    columns: list[Chunk] = []
    start = 0
    # Neighbours that are ranges of one table are read together, as one column.
    for table, group in itertools.groupby(ranges, lambda found: found and found.table):
        alike = list(group)
        if table is None:
            columns += episodes[start : start + len(alike)]
        else:
            columns.append(_read_together(alike))
        start += len(alike)
    try:
        return _new_table(columns)
    except (ValueError, TypeError, LookupError, RuntimeError):
        # Checking each episode would double the time, so that waits until something is amiss.
        # It also converts those that hold tensors, which then pass.
        columns = [assembly.checked_chunk("each of episodes", column) for column in columns]
    schema = Schema.of_chunk(columns[0])
    for column in columns:
        schema.check(column, "the first episode's")
    return _new_table(columns)


def _new_table(columns: Sequence[Chunk]) -> StepTable:
    """Concatenate unchecked `[L, 1]` chunks, and raise if they do not fit together."""
    # A list a field, as a tuple for each episode would keep waking the garbage collector.
    actions, extras, rewards, *masks = (list(map(field, columns)) for field in _STEP_FIELDS)
    obs, next_obs = assembly.joined_observations(columns)
    size = len(next_obs)
    action = nest.concatenate_alike(actions)
    extra = nest.concatenate_alike(extras)
    fits = all(leaf.shape[:2] == (size, 1) for leaf in nest.leaves((action, extra)))
    if not fits or list(map(len, rewards)) != list(map(len, masks[0])):
        raise ValueError("a field does not have its episode's shape")
    reward = np.concatenate(rewards).astype(np.float32, casting="same_kind", copy=False)
    flags = arrays.join_small(itertools.chain(*masks), bool).reshape(len(masks), size)
    steps = np.zeros(size, STEP)
    steps["next"] = 1
    steps["obs"] = np.arange(size, dtype=np.int32)
    steps["next_obs"] = next_obs
    steps["reward"] = reward.reshape(size)
    steps["terminated"], steps["truncated"], steps["reset"], valid = flags
    steps["blank"] = ~valid
    action = nest.apply(arrays.cells, action)
    return StepTable(steps, Column(obs), action, nest.apply(arrays.cells, extra))


def episodes(
    chunks: Chunk[Any] | Iterable[Chunk[Any]], *, drop_unfinished: bool = False
) -> Iterator[Chunk]:
    """Cut a stream of chunks into episodes.

    Chunks of several streams may be interleaved. An episode that a gap or the end of the input
    cuts short comes out too, marked as truncated.

    An episode copies its rows out of a shared table when you first read a field other than `shape`.
    Unread episodes are quicker to batch, so filter by `shape` where you can. But each keeps its
    table in memory, which is about 12 MB, or a few chunks if that is more. If you list all episodes
    and later drop most, read a field of those that stay, such as `reward`.

    Args:
        chunks: A `[T, N]` chunk, or any iterable of them, such as a `Collector`.
        drop_unfinished: Leave out the episodes that are still running when their stream ends.
            That includes the unfinished ones among a `Dataset`'s `episodes()`.

    Returns:
        An iterator that gives each episode as it ends, as an unpadded `[L, 1]` chunk.

    Examples:
        >>> from envtools import Collector
        >>> from envtools.testing import ScriptedEnv
        >>> with Collector(ScriptedEnv([2, 5]), length=3, total_steps=7) as collector:
        ...     [episode.shape for episode in episodes(collector)]
        [(2, 1), (5, 1)]
    """
    drop_unfinished = checks.flag("drop_unfinished", drop_unfinished)
    return _episodes(each_chunk("chunks", chunks), drop_unfinished)


def _episodes(chunks: Iterable[object], drop_unfinished: bool) -> Iterator[Chunk]:
    cutters: list[_Cutter] = []  # a table holds one kind of data, so each kind has its own cutter
    for item in chunks:
        source = assembly.unread_source(item) if isinstance(item, Chunk) else None
        if isinstance(source, Range):  # one episode already, which need not be read
            if not (drop_unfinished and source.unfinished):
                yield unread_chunk(source)
            continue
        chunk = countable_chunk("each of chunks", item)
        if assembly.is_unfinished(chunk):  # so it is one episode, too
            if not drop_unfinished:
                yield chunk
            continue
        origin = origin_of(chunk)
        cutter = next((cutter for cutter in cutters if cutter.backlog.schema.fits(chunk)), None)
        for other in cutters:  # a stream may change its kind of data only between episodes
            tails = other.backlog.linker.streams.get(origin.stream)
            if other is not cutter and tails is not None and tails["length"].any():
                other.backlog.schema.check(chunk, "that of the episodes which its stream left open")
        if cutter is None:
            cutter = _Cutter(Schema.of_chunk(chunk))
            cutters = [other for other in cutters if len(other.backlog.linker.open_runs())]
            cutters.append(cutter)

        yield from cutter.add(chunk)
        if origin.last:
            open_runs = cutter.backlog.linker.end_lanes(origin)
            if not drop_unfinished:
                yield from cutter.hand_out(open_runs, unfinished=True)
    if not drop_unfinished:
        for cutter in cutters:
            yield from cutter.hand_out(cutter.backlog.linker.open_runs(), unfinished=True)


class _Cutter:
    """Hands out episodes as ranges of a backlog's table, which are copied only when first used.

    So no step is ever released: a full table is left to its episodes.
    """

    def __init__(self, schema: Schema) -> None:
        self.backlog = Backlog(schema)
        self._handed_out: list[weakref.ref[Chunk]] = []  # from the present table

    def add(self, chunk: Chunk) -> Iterator[Chunk]:
        """Take in a chunk, and return the episodes that end in it."""
        size = Size.of(chunk)
        if not self.backlog.has_room(size):
            self._leave_table(size)
        ended = self.backlog.add_chunk(chunk)
        return self.hand_out(ended[ended["last"].argsort()], unfinished=False)

    def hand_out(self, runs: np.ndarray, *, unfinished: bool) -> Iterator[Chunk]:
        """Give out runs as episodes, which end as truncated if they are `unfinished`."""
        table = self.backlog.table
        for first, length in zip(runs["first"].tolist(), runs["length"].tolist(), strict=True):
            episode = unread_chunk(Range(table, first, length, unfinished))
            self._handed_out.append(weakref.ref(episode))
            yield episode

    def _leave_table(self, size: Size) -> None:
        """Move the open episodes to a new table, with room for some chunks of `size`."""
        table = self.backlog.table
        # A backlog doubles the room that it is asked for, so each table is twice the last.
        most = _TABLE_BYTES // 2 // (self.backlog.schema.step_bytes + STEP.itemsize)
        chunks = max(1, min(table.capacity, most) // size.steps)
        room = Size(chunks * size.steps, chunks * size.observations)
        runs = self.backlog.linker.open_runs()
        open_steps = np.sort(plans.end_to_end(table, runs["first"], runs["length"]))
        self.backlog = self.backlog.keeping(open_steps, room)
        # By the time that a table's episodes are batched, it has often left the CPU's cache.
        new = self.backlog.table
        new.obs.location = locate(new.obs.data)
        new.location = locate((new.action, new.extras))
        # A user who picks out a few episodes must not pay for the whole table that they lie in.
        kept = [episode for ref in self._handed_out if (episode := ref()) is not None]
        self._handed_out = []
        if sum(episode.shape[0] for episode in kept) < len(table) * _FEW:
            for episode in kept:
                origin_of(episode)  # any use of a field reads it
