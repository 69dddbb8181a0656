"""Cutting a stream of chunks into episodes."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from envtools._data import arrays, assembly, checks, nest
from envtools._data.assembly import countable_chunk, origin_of, unread_chunk
from envtools._data.chunk import MASKS, Chunk
from envtools._table import gather, plans
from envtools._table.backlog import Backlog, Size
from envtools._table.link import chained_steps
from envtools._table.schema import Schema
from envtools._table.table import STEP, Column, StepTable, Table, locate

# Episodes as ranges of a step table, and getting any episodes into one table.


AnyChunks: TypeAlias = Chunk[Any] | Iterable[Chunk[Any]]

_STEP_FIELDS = [operator.attrgetter(name) for name in ("action", "extras", "reward", *MASKS)]


class Range(NamedTuple):
    """The `length` linked steps of a table from step `first` on."""

    table: Table
    first: int
    length: int

    def read(self) -> Chunk:
        return read_ranges(self.table, np.array([self.first]), np.array([self.length]))


def read_ranges(table: Table, first: np.ndarray, lengths: np.ndarray) -> Chunk:
    """Copy ranges of a table end to end, into a chunk of one lane."""
    return gather.chunk(table, plans.one_lane(table, first, lengths))


def each_chunk(name: str, chunks: Any) -> Iterator[object]:
    """Check at once that an argument can be iterated. A lone chunk counts as a list of one."""
    if isinstance(chunks, Chunk):
        return iter([chunks])
    if not isinstance(chunks, Iterable) and not hasattr(chunks, "__getitem__"):
        advice = ""
        if hasattr(chunks, "episodes"):
            advice = "; pass its episodes()"
        elif hasattr(chunks, "sample_episodes"):
            advice = "; pass its sample_episodes(count)"
        raise TypeError(f"{name} must be an iterable of Chunk, got {checks.brief(chunks)}{advice}")
    return iter(chunks)


def with_length(item: object) -> tuple[int, Chunk]:
    """Check that an item of `episodes` is an `[L, 1]` chunk, and pair it with `L`."""
    if not isinstance(item, Chunk):
        raise TypeError(f"each of episodes must be a Chunk, got {checks.brief(item)}")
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


def as_ranges(episodes: Sequence[Chunk], lengths: np.ndarray) -> tuple[Table, np.ndarray]:
    """Return a table that holds the episodes, and each one's first step. Copy only if need be."""
    ranges = _ranges(episodes)
    if ranges[0]:
        table = ranges[0].table
        first = [found.first for found in ranges if found and found.table is table]
        if len(first) == len(ranges):
            return table, np.array(first)
    return join(episodes), lengths.cumsum() - lengths


def join(episodes: Sequence[Chunk]) -> StepTable:
    """Copy `[L, 1]` chunks into a new table, in which each row is linked to the next."""
    columns = episodes
    ranges = _ranges(episodes)
    if any(ranges):
        columns = list(_read_together(episodes, ranges))
    try:
        return _new_table(columns)
    except (ValueError, TypeError, LookupError, RuntimeError):
        # Checking each episode would double the time, so that waits until something is amiss.
        columns = [assembly.checked_chunk("each of episodes", column) for column in columns]
    _check_alike(columns)
    return _new_table(columns)


def is_range(episode: Chunk) -> bool:
    """Tell whether an episode is still a range of a table, and so is one run of valid steps."""
    return assembly.unread_source(episode) is not None


def _ranges(episodes: Sequence[Chunk]) -> list[Range | None]:
    """Return each episode's range, or None for one that has arrays of its own."""
    return cast("list[Range | None]", list(map(assembly.unread_source, episodes)))


def _read_together(episodes: Sequence[Chunk], ranges: list[Range | None]) -> Iterator[Chunk]:
    """Read neighbours that are ranges of one table as one chunk, and pass the others on."""
    start = 0
    for table, group in itertools.groupby(ranges, _table_of):
        alike = list(group)
        if table is None:
            yield from episodes[start : start + len(alike)]
        else:
            first = [found.first for found in alike if found]
            lengths = [found.length for found in alike if found]
            yield read_ranges(table, np.array(first), np.array(lengths))
        start += len(alike)


def _table_of(found: Range | None) -> Table | None:
    return None if found is None else found.table


def _new_table(columns: Sequence[Chunk]) -> StepTable:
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
    steps = chained_steps(next_obs, reward.reshape(size), *flags)
    action = nest.apply(arrays.cells, action)
    return StepTable(steps, Column(obs), action, nest.apply(arrays.cells, extra))


def _check_alike(columns: Sequence[Chunk]) -> None:
    for column in columns:
        for name in ("obs", "action", "extras"):
            expected = getattr(columns[0], name)
            found = getattr(column, name)
            if nest.layout(found, 2) != nest.layout(expected, 2):
                raise ValueError(
                    f"all episodes must have one kind of {name}: "
                    f"got {nest.describe(expected, 2)} and {nest.describe(found, 2)}"
                )


def separate(table: StepTable, lengths: np.ndarray) -> None:
    """Make sure that nothing crosses between the episodes with which a joined table ends.

    Whole episodes have these flags already. A fragment is made to look like one.
    """
    ends = table.capacity - lengths.sum() + lengths.cumsum()
    table.steps["truncated"][ends - 1] |= ~table.steps["terminated"][ends - 1]
    table.steps["reset"][ends - lengths] = True


_FEW = 0.1  # of a table's steps
_TABLE_BYTES = 8 << 20  # tables grow to about this, as a batch from one table is copied only once


def episodes(chunks: AnyChunks, *, drop_unfinished: bool = False) -> Iterator[Chunk]:
    """Cut a stream of chunks into episodes.

    Chunks of several streams may be interleaved. An episode that a gap or the end of the input
    cuts short comes out too, marked as truncated.

    Args:
        chunks: A `[T, N]` chunk, or any iterable of them, such as a `Collector`.
        drop_unfinished: Leave out the episodes that are still running when their stream ends.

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
    cutters: list[_Cutter] = []  # streams whose data looks different have one each
    for item in chunks:
        chunk = countable_chunk("each of chunks", item)
        cutter = _cutter_for(chunk, cutters)
        yield from cutter.add(chunk)
        if origin_of(chunk).last:
            unfinished = cutter.backlog.linker.end_lanes(origin_of(chunk))
            if not drop_unfinished:
                yield from cutter.cut_short(unfinished)
    if not drop_unfinished:
        for cutter in cutters:
            yield from cutter.cut_short(cutter.backlog.linker.open_runs())


def _cutter_for(chunk: Chunk, cutters: list[_Cutter]) -> _Cutter:
    """Find or make the cutter that a chunk fits."""
    found = next((cutter for cutter in cutters if cutter.backlog.schema.fits(chunk)), None)
    for other in cutters:
        tails = other.backlog.linker.streams.get(origin_of(chunk).stream)
        if other is not found and tails is not None and tails["length"].any():
            other.backlog.schema.check(chunk, "that of the episodes which its stream left open")
    if found is None:
        found = _Cutter(Schema.of_chunk(chunk))
        cutters[:] = [cutter for cutter in cutters if len(cutter.backlog.linker.open_runs())]
        cutters.append(found)
    return found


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
            self._leave_table(self._room_for(size))
        ended = self.backlog.add_chunk(chunk)
        return self._hand_out(ended[ended["last"].argsort()])

    def cut_short(self, runs: np.ndarray) -> Iterator[Chunk]:
        self.backlog.linker.truncate(runs)
        return self._hand_out(runs)

    def _hand_out(self, runs: np.ndarray) -> Iterator[Chunk]:
        table = self.backlog.table
        for first, length in zip(runs["first"].tolist(), runs["length"].tolist(), strict=True):
            episode = unread_chunk(Range(table, first, length))
            self._handed_out.append(weakref.ref(episode))
            yield episode

    def _room_for(self, size: Size) -> Size:
        """Return the room to ask for. A backlog doubles it, so each table is twice the last."""
        most = _TABLE_BYTES // 2 // (self.backlog.schema.step_bytes + STEP.itemsize)
        chunks = max(1, min(self.backlog.table.capacity, most) // size.steps)
        return Size(chunks * size.steps, chunks * size.observations)

    def _leave_table(self, room: Size) -> None:
        table = self.backlog.table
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
