"""`Dataset`: the public face of reading, with its argument checks and its random generator."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from envtools._data import checks
from envtools._data.assembly import unread_chunk
from envtools._data.chunk import Chunk
from envtools._data.transitions import Transitions
from envtools._table import gather, plans
from envtools._table.mapped import DAMAGED, MappedTable
from envtools.batching._join import Range
from envtools.buffers._memory import check_sample
from envtools.buffers._samplers import Uniform
from envtools.buffers._sequences import Sequences
from envtools.buffers._threads import Locked
from envtools.datasets import _folder
from envtools.datasets._snapshot import Snapshot

_EPISODES_AT_ONCE = 256


class Dataset(Locked):
    """The steps that a `ChunkWriter` has flushed, sampled straight from their mapped files.

    It shows the dataset as it was when opened, until `refresh`. A copy of it, as in a forked or
    spawned `DataLoader` worker, draws samples of its own.

    Args:
        path: The dataset's folder.
        seed: Makes the samples repeat from run to run, those of its copies too.

    Examples:
        >>> import tempfile
        >>> from envtools.datasets import ChunkWriter
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with ChunkWriter(folder) as writer:
        ...         writer.add(Chunk.from_episode([0, 1, 2], [0, 0], [1, 4], terminated=True))
        ...     data = Dataset(folder, seed=0)
        ...     print(data.episode_lengths, data.sample(3, gamma=0.5, n=2).reward)
        [2] [4. 3. 3.]
    """

    _seeds: np.random.SeedSequence  # each copy gets a child of these

    def __init__(self, path: str | os.PathLike[str], *, seed: int | None = None) -> None:
        self._start(_folder.checked_path(path), np.random.SeedSequence(checks.seed(seed)))
        self.refresh()

    @property
    def path(self) -> Path:
        """The dataset's folder."""
        return self._path

    def __len__(self) -> int:
        """The number of steps."""
        return 0 if self._snapshot is None else len(self._snapshot.table)

    def __repr__(self) -> str:
        return f"Dataset({str(self._path)!r}, len={len(self)})"

    @property
    def episode_lengths(self) -> np.ndarray:
        """`[E]`: the length of each of `episodes()`, in their order."""
        if self._snapshot is None:
            return np.zeros(0, np.int64)
        return self._snapshot.episodes["length"].copy()

    def refresh(self) -> None:
        """Take in what has been flushed since. Iterators that have begun go on as they were."""
        with self._lock:
            self._show(_folder.read(self._path))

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
        sequences start only where one of them did, and have that state.

        Args:
            batch_size: How many.
            length: The rows after the burn-in, of which at least one is valid.
            burn_in: Rows to put before those, as for warming up a recurrent state.
            across_episodes: False ends each sequence with its episode, and pads the rest.

        Returns:
            A `[burn_in + length, batch_size]` chunk, with the `index` of its row 0.
        """
        wanted = Sequences.checked(batch_size, length, burn_in, across_episodes)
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
        snapshot = self._filled("count", count)
        if not len(snapshot.whole_episodes):
            raise ValueError(
                f"the dataset's {len(self)} steps hold no whole episode; add more first"
            )
        with self._lock:
            chosen = self._rng.choice(snapshot.whole_episodes, count)
        return list(_episodes(snapshot.table, snapshot.episodes[chosen]))

    def episodes(self) -> Iterator[Chunk]:
        """Go through every step exactly once. An episode is read when it is first used.

        Returns:
            An iterator of unpadded `[L, 1]` chunks. One that is unfinished ends as truncated.
        """
        snapshot = self._snapshot
        if snapshot is None:
            return iter(())
        return _episodes(snapshot.table, snapshot.episodes)

    def verify(self) -> None:
        """Read all the data. A `ValueError` names each file whose checksum is wrong."""
        if self._snapshot is not None:
            self._snapshot.verify()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            seeds = self._seeds.spawn(1)[0]
        records = [] if self._snapshot is None else self._snapshot.records
        return {"path": self._path, "seeds": seeds, "records": records}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._start(saved["path"], saved["seeds"])
        records = saved["records"]
        self._show(_folder.Contents(_folder.layout_of(self._path, records), records))

    def _before_fork(self) -> None:
        self._seeds_of_child = self._seeds.spawn(1)[0]

    def _after_fork(self) -> None:
        self._seeds = self._seeds_of_child
        self._rng = np.random.default_rng(self._seeds)

    def _start(self, path: Path, seeds: np.random.SeedSequence) -> None:
        self._path = path
        self._seeds = seeds
        self._rng = np.random.default_rng(seeds)
        self._snapshot: Snapshot | None = None
        self._make_lock()

    def _show(self, contents: _folder.Contents) -> None:
        layout, records = contents
        if layout is None:
            self._snapshot = None
        else:
            self._snapshot = Snapshot(self._path, layout, records, self._snapshot)

    def _filled(self, name: str, steps: int) -> Snapshot:
        """Return the snapshot, if a sample of so many steps can be drawn from it."""
        snapshot = self._snapshot
        if snapshot is None or not len(snapshot.table):
            raise ValueError(
                f"the dataset at {self._path} is empty; flush its writer, and call refresh()"
            )
        check_sample(name, steps, snapshot.layout.schema.step_bytes)
        return snapshot


def _episodes(table: MappedTable, episodes: np.ndarray) -> Iterator[Chunk]:
    for start in range(0, len(episodes), _EPISODES_AT_ONCE):
        some = episodes[start : start + _EPISODES_AT_ONCE]
        linked = plans.reach(table, some["first"].copy(), len(table), one_episode=True)
        if (linked != some["length"]).any():
            raise ValueError(DAMAGED)
        for first, length, ended, _ in some.tolist():
            steps = Range(table, first, length)
            yield unread_chunk(steps) if ended else _cut_short(steps.read())


def _cut_short(episode: Chunk) -> Chunk:
    episode.truncated[-1] = True
    return episode
