"""Episodes as ranges of a step table, and getting any episodes into one table."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from envtools._data import arrays, assembly, checks, nest
from envtools._data.chunk import MASKS, Chunk
from envtools._table import gather, plans
from envtools._table.link import chained_steps
from envtools._table.table import Column, StepTable, Table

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
