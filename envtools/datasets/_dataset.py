"""`Dataset`: the public face of reading, with its argument checks and its random generator."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from envtools._data import checks, nest
from envtools._data.assembly import unread_chunk, unread_source
from envtools._data.chunk import Chunk
from envtools._data.closing import Closing
from envtools._data.transitions import Transitions
from envtools._system import map_file
from envtools._table import gather, plans
from envtools._table.around import Reader
from envtools._table.table import DAMAGED, PART_BITS, MappedField, MappedTable, Parts
from envtools.batching._episodes import Range
from envtools.buffers._ring import check_sample
from envtools.buffers._samplers import Sequences, Uniform
from envtools.buffers._threads import Locked
from envtools.datasets import _folder, _journal, _lanes
from envtools.datasets._folder import Extent, Record, column_path, step_sum
from envtools.datasets._layout import EPISODE, EPISODES, STEPS, FileLayout

_EPISODES_AT_ONCE = 256
_CHECKED_AT_ONCE = 2**20  # bytes
_FORKED = 2**32 - 1  # sets the seeds of forked copies apart from those of pickled ones
_READ_ON_CLOSE = 2**30  # bytes


def map_column(
    part: Path, layout: FileLayout, record: Record, column: str, *, scattered: bool
) -> np.ndarray:
    """Map a column as it was at a record, to be read in order or at `scattered` places."""
    empty = layout.columns[column]
    shape = (record.extents[column].rows, *empty.shape[1:])
    size = shape[0] * nest.row_bytes(empty)
    if not size:
        return np.zeros(shape, empty.dtype)
    has_open_steps = column == STEPS and bool(record.open_steps)
    memory = map_file(column_path(part, column), size, private=has_open_steps, scattered=scattered)
    values = np.ndarray(shape, empty.dtype, memory)
    if has_open_steps:
        # Their writer may have edited these since. Writing to a page also makes it our own.
        values["next"][record.open_steps] = 0
        values["truncated"][[last for _, last, _ in record.running]] = False
    return values


def damaged_files(
    part: Path, layout: FileLayout, record: Record, since: Record | None
) -> list[str]:
    """List the columns that do not match a record. Read only what came `since` an earlier one."""
    damaged = []
    for column, empty in layout.columns.items():
        path = column_path(part, column)
        if path.stat().st_size < record.extents[column].rows * nest.row_bytes(empty):
            damaged.append(str(path))
            continue
        values = map_column(part, layout, record, column, scattered=False)
        extent = since.extents[column] if since else Extent()
        if since and column == STEPS:  # those that were open then may have been rewritten
            where = np.array(since.open_steps, np.int64)
            old = map_column(part, layout, since, column, scattered=True).take(where)
            change = step_sum(where, values.take(where)) - step_sum(where, old)
            extent = Extent(extent.rows, (extent.checksum + change) % 2**64)
        rows = max(1, _CHECKED_AT_ONCE // max(1, nest.row_bytes(empty)))
        for start in range(extent.rows, len(values), rows):
            extent = extent.extended(column, values[start : start + rows])
        if extent != record.extents[column]:
            damaged.append(str(path))
    return damaged


def latest_records(folder: Path, known: list[Record]) -> list[Record]:
    """Return each part's record with its journal, or without if a power cut lost rows of that.

    Args:
        known: An earlier result, whose rows need no second check.
    """
    records = _folder.read(folder)
    layout = _folder.layout_of(folder, records)
    if layout is None:
        return []
    for number in range(len(records)):
        part = _folder.part_folder(folder, number)
        flushed, latest = _journal.read(part)
        records[number] = flushed
        unsynced = range(flushed.extents[STEPS].rows + 1, latest.extents[STEPS].rows + 1)
        seen = [
            record
            for record in known[number : number + 1]
            if record.layout == latest.layout and record.extents[STEPS].rows in unsynced
        ]
        for since in [*seen, flushed]:  # what was seen may be of another dataset at this path
            if unsynced and not damaged_files(part, layout, latest, since):
                records[number] = latest
                break
    return records


class MappedFolder:
    """A dataset's files, mapped as they were at one moment. Later writes never change it.

    Args:
        earlier: One of the same folder. Parts that have not changed keep its mappings.
    """

    def __init__(
        self, folder: Path, layout: FileLayout, records: list[Record], earlier: MappedFolder | None
    ) -> None:
        self._folder = folder
        self.layout = layout
        self.records = records
        self._mapped: list[dict[str, np.ndarray]] = []  # each part's columns
        for number, record in enumerate(records):
            if earlier is not None and earlier.records[number : number + 1] == [record]:
                self._mapped.append(earlier._mapped[number])
                continue
            part = _folder.part_folder(folder, number)
            mapped = {
                column: map_column(part, layout, record, column, scattered=column != EPISODES)
                for column in layout.columns
            }
            self._mapped.append(mapped)
        files = {name: Parts([part[name] for part in self._mapped]) for name in layout.columns}
        fields = {
            field: MappedField(nest.apply(lambda e: functools.partial(e.take, files), encodings))
            for field, encodings in layout.encodings.items()
        }
        self.table = MappedTable(
            files[STEPS], fields["obs"], fields["action"], fields["extras"], fields.get("state")
        )
        self.reader = Reader(self.table, len(self.table))

    @functools.cached_property
    def episodes(self) -> np.ndarray:
        """Every episode of every part, with `first` as a row of the table."""
        found = []
        for number, record in enumerate(self.records):
            stored = self._mapped[number][EPISODES]
            episodes = np.concatenate([stored, _lanes.unfinished(record.running)], dtype=EPISODE)
            steps = record.extents[STEPS].rows
            first = episodes["first"]
            lengths = episodes["length"]
            fit = (first >= 0) & (first < steps) & (lengths > 0) & (lengths <= steps)
            if not fit.all() or lengths.sum() != steps:
                path = column_path(_folder.part_folder(self._folder, number), EPISODES)
                raise ValueError(f"{path} is damaged: a number is out of range")
            first += number << PART_BITS
            found.append(episodes)
        return np.concatenate(found)

    @functools.cached_property
    def whole_episodes(self) -> np.ndarray:
        """The places in `episodes` of those that have their start and their end."""
        return np.flatnonzero(self.episodes["whole"])


class Dataset(Locked, Closing):
    """The steps that a `ChunkWriter` has added, sampled straight from their mapped files.

    It shows the dataset as it was when opened, until `refresh`. A copy of it, as in a forked or
    spawned `DataLoader` worker, draws samples of its own. A `with` block closes it at its end.

    A dataset holds steps alone. It has no priorities, and does not know the env's spaces. Do not
    shorten or overwrite its files while it is open, or the system will kill the process.

    Args:
        path: The dataset's folder.
        seed: Makes the samples repeat from run to run, those of its copies too.

    Examples:
        >>> import tempfile
        >>> from envtools.datasets import ChunkWriter
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with ChunkWriter(folder) as writer:
        ...         writer.add(Chunk.from_episode([0, 1, 2], [0, 0], [1, 4], terminated=True))
        ...     with Dataset(folder, seed=0) as data:
        ...         print(data.episode_lengths, data.sample(3, gamma=0.5, n=2).reward)
        [2] [4. 3. 3.]
    """

    _files: MappedFolder | None  # None until the dataset has a part, and once it is closed

    def __init__(self, path: str | os.PathLike[str], *, seed: int | None = None) -> None:
        path = _folder.absolute(path)
        self._open(path, np.random.SeedSequence(checks.seed(seed)), latest_records(path, []))

    @property
    def path(self) -> Path:
        """The dataset's folder."""
        return self._path

    def __len__(self) -> int:
        """The number of steps."""
        files = self._current()
        return 0 if files is None else len(files.table)

    def __repr__(self) -> str:
        size = "closed" if self._closed else f"len={len(self)}"
        return f"Dataset({str(self._path)!r}, {size})"

    @property
    def episode_lengths(self) -> np.ndarray:
        """`[E]`: the length of each of `episodes()`, in their order."""
        files = self._current()
        return np.zeros(0, np.int64) if files is None else files.episodes["length"].copy()

    def refresh(self) -> None:
        """Take in what has been added since. Iterators that have begun go on as they were."""
        with self._lock:
            files = self._current()
            self._show(latest_records(self._path, files.records if files else []))

    def sample(self, batch_size: int, *, gamma: float, n: int = 1) -> Transitions:
        """Draw n-step transitions, uniformly and with replacement.

        Args:
            batch_size: How many.
            gamma: The discount.
            n: The most rewards to sum. A window that reaches its lane's last step ends there.

        Returns:
            `batch_size` transitions. Their `index` is below `len(self)`, and their `weight` is 1.
        """
        batch_size = checks.integer("batch_size", batch_size)
        gamma = checks.real("gamma", gamma)
        n = checks.integer("n", n)
        table = self._filled("batch_size", batch_size).table
        with self._lock:
            index = Uniform(table).draw(self._rng, batch_size)
        plan = plans.windows(table, table.rows_of(index), min(n, len(table)), gamma)
        return gather.transitions(table, plan, index, np.ones(batch_size, np.float32))

    def sample_sequences(
        self, batch_size: int, length: int, *, burn_in: int = 0, across_episodes: bool = True
    ) -> Chunk:
        """Draw sequences of consecutive steps, uniformly and with replacement.

        Sequences are padded where their lane's steps run out. If the chunks carried `state`,
        sequences start only where one of them did, and have that state. The settings are then
        limited as in `ReplayBuffer.sample_sequences`.

        Args:
            batch_size: How many.
            length: The rows after the burn-in, of which at least one is valid.
            burn_in: Rows to put before those, as for warming up a recurrent state.
            across_episodes: False ends each sequence with its episode, and pads the rest.

        Returns:
            A `[burn_in + length, batch_size]` chunk, with the `index` of its row 0.
        """
        wanted = Sequences(batch_size, length, burn_in, across_episodes)
        table = self._filled("batch_size times length", wanted.batch_size * wanted.rows).table
        with self._lock:
            index = wanted.draw(table, Uniform(table), self._rng, "the dataset")
        return wanted.read(table, index, np.ones(len(index), np.float32))

    def sample_episodes(self, count: int) -> list[Chunk]:
        """Draw episodes that have their start and their end, each as likely as any other.

        Args:
            count: How many, with replacement.

        Returns:
            A list of unpadded `[L, 1]` chunks.
        """
        count = checks.integer("count", count)
        files = self._filled("count", count)
        if not len(files.whole_episodes):
            raise ValueError(
                f"the dataset's {len(self)} steps hold no whole episode; add more first"
            )
        with self._lock:
            chosen = self._rng.choice(files.whole_episodes, count)
        return list(_episodes(files.table, files.episodes[chosen], self._given))

    def read(
        self, index: ArrayLike, length: int = 1, *, start: ArrayLike = 0, obs: bool = True
    ) -> Chunk:
        """Copy out the steps around some steps, within their episodes.

        A row outside the stored part of an episode is invalid. It repeats the nearest stored
        step's observations, action and extras, and has no reward and no flag.

        Args:
            index: `[B]`, from 0 to `len(self) - 1`, as a sample's is. A `refresh` may renumber.
            length: How many rows.
            start: Row 0 lies so many steps after each index. An integer or `[B]`, of either sign.
            obs: False copies no observations: `obs` and `next_obs` are then empty dicts.

        Returns:
            A `[length, B]` chunk with this `index`, a `weight` of 1, and no `state`.
        """
        length = checks.integer("length", length)
        copied = checks.numeric("index", index).size * length if obs else 0
        with self._lock:
            return self._filled("index times length", copied).reader.read(index, length, start, obs)

    def extent(self, index: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Count the stored steps of some steps' episodes. A gap in an episode ends it.

        This, and `read` with a `start` other than 0, hold about 24 bytes for each step in memory.
        The first such call reads every step's links, as does the first after a `refresh` that
        found more. Make one before forking, and the workers share the result.

        Args:
            index: `[B]`, as for `read`.

        Returns:
            `before` and `after`, each `[B]`. Neither counts the step itself.
        """
        with self._lock:
            return self._filled("index", 0).reader.extent(index)

    def episodes(self) -> Iterator[Chunk]:
        """Go through every step exactly once. An episode is read when it is first used.

        So skipping one costs little, and several workers can share a pass with
        `itertools.islice(data.episodes(), worker, None, workers)`. The list of episodes takes about
        30 bytes of memory for each.

        Returns:
            An iterator of unpadded `[L, 1]` chunks. One that is unfinished ends as truncated.
        """
        files = self._current()
        if files is None:
            return iter(())
        return _episodes(files.table, files.episodes, self._given)

    def verify(self) -> None:
        """Read all the data. A `ValueError` names each file whose checksum is wrong."""
        files = self._current()
        if files is None:
            return
        _folder.layout_of(self._path, files.records)  # a file may have been cut since
        damaged = []
        for number, record in enumerate(files.records):
            part = _folder.part_folder(self._path, number)
            damaged += damaged_files(part, files.layout, record, since=None)
        if damaged:
            names = ", ".join(damaged)
            raise ValueError(f"these files are damaged, as their checksums show: {names}")

    def close(self) -> None:
        """Let go of the files, which Windows cannot delete before. Any later use is an error.

        What it has returned stays valid, so episodes that are still unread are read now, up to
        1 GiB of them. Any others, and an iterator that is under way, keep the files until dropped.
        """
        with self._lock:
            room = _READ_ON_CLOSE
            for episode in list(self._given):
                if self._files is not None and unread_source(episode):
                    room -= episode.shape[0] * self._files.layout.schema.step_bytes
                    if room >= 0:
                        episode.valid  # noqa: B018  # using a field reads them all
            self._closed = True
            self._files = None

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            seeds = self._seeds.spawn(1)[0]
        files = self._current()
        records = [] if files is None else files.records
        return {"path": self._path, "seeds": seeds, "records": records}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._open(**saved)

    def _open(self, path: Path, seeds: np.random.SeedSequence, records: list[Record]) -> None:
        super().__init__()
        self._path = path
        self._seeds: np.random.SeedSequence = seeds  # each copy gets a child of these
        self._rng = np.random.default_rng(seeds)
        self._files = None
        self._given: weakref.WeakSet[Chunk] = weakref.WeakSet()  # episodes, which may be unread
        self._closed = False
        self._show(records)

    def _show(self, records: list[Record]) -> None:
        layout = _folder.layout_of(self._path, records)
        if self._files is None or records != self._files.records:  # else keep what was derived
            self._files = MappedFolder(self._path, layout, records, self._files) if layout else None

    def _after_fork(self, child: tuple[int, ...]) -> None:
        key = (*self._seeds.spawn_key, _FORKED, *child)
        self._seeds = np.random.SeedSequence(self._seeds.entropy, spawn_key=key)
        self._rng = np.random.default_rng(self._seeds)

    def _current(self) -> MappedFolder | None:
        """Return the files, or None if the dataset has no part yet."""
        if self._closed:
            raise ValueError(f"the dataset at {self._path} is closed; open it again")
        return self._files

    def _filled(self, name: str, steps: int) -> MappedFolder:
        """Return the files, if a sample of so many steps can be drawn from it."""
        files = self._current()
        if files is None or not len(files.table):
            raise ValueError(
                f"the dataset at {self._path} is empty; add a chunk, and call refresh()"
            )
        check_sample(name, steps, files.layout.schema.step_bytes)
        return files


def _episodes(
    table: MappedTable, episodes: np.ndarray, given: weakref.WeakSet[Chunk]
) -> Iterator[Chunk]:
    for start in range(0, len(episodes), _EPISODES_AT_ONCE):
        some = episodes[start : start + _EPISODES_AT_ONCE]
        linked = plans.reach(table, some["first"].copy(), len(table), one_episode=True)
        if (linked != some["length"]).any():
            raise ValueError(DAMAGED)
        for first, length, ended, _ in some.tolist():
            episode = unread_chunk(Range(table, first, length, unfinished=not ended))
            given.add(episode)
            yield episode
