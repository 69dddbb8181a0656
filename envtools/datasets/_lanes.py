"""Linking a chunk to the steps of its stream that are on disk already.

The linker edits a lane's latest step and its episode's first. So a writer remembers those two, and
runs the linker on a small table of them and the new steps. For a stream of `W` lanes:

    row     0 to W - 1      W to 2W - 1      2W on
    holds   first steps     latest steps     the chunk's steps

A lane's latest step is open: the file's copy is rewritten once the step after it has come.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from envtools._data.assembly import origin_of
from envtools._data.chunk import Chunk
from envtools._table.link import Linker, new_tails
from envtools._table.table import STEP, Column, StepTable
from envtools.datasets._layout import EPISODE

LATEST = 1  # in arrays of two steps for each lane: its episode's first, and its latest
_STORED_BYTES = STEP.fields["whole"][1]  # type: ignore[index]  # later fields are a ring's affair


class Edits(NamedTuple):
    """Stored steps that are open no longer, as they were and as they are to stay."""

    where: np.ndarray
    old: np.ndarray
    new: np.ndarray


class Linked(NamedTuple):
    """What a chunk adds to the files, and where its stream then stands."""

    steps: np.ndarray
    edits: Edits
    episodes: np.ndarray  # those that will get no more steps
    lanes: OpenLanes


class OpenLanes(NamedTuple):
    """Where each of a stream's `W` lanes stands. It is never changed."""

    tails: np.ndarray = new_tails(0)  # [W], of which all but `first` and `last` count
    steps: np.ndarray = np.zeros((2, 0), STEP)  # [2, W]: its episode's first step, and its latest
    where: np.ndarray = np.zeros((2, 0), np.int64)  # [2, W]: their indices in the part, or -1

    def widened(self, width: int) -> OpenLanes:
        """Add lanes that have had no step, until there are at least `width`."""
        if width <= len(self.tails):
            return self
        where = np.full((2, width), -1, np.int64)
        wider = OpenLanes(new_tails(width), np.zeros((2, width), STEP), where)
        for new, old in zip(wider, self, strict=True):
            new[..., : len(self.tails)] = old
        return wider

    @property
    def is_open(self) -> np.ndarray:
        """`[W]`: the lane has a step to which a later one may be linked."""
        return self.where[LATEST] >= 0

    def open_tails(self) -> list[list[int]]:
        """List each open lane's first step, last step and length, which is 0 after an ending."""
        return np.array([*self.where, self.tails["length"]]).T[self.is_open].tolist()

    def closed(self) -> tuple[Edits, np.ndarray]:
        """Return the edits and the episodes with which the stream stops here."""
        latest = _as_stored(self.steps[LATEST, self.is_open])
        edits = Edits(self.where[LATEST, self.is_open], latest, latest)
        return edits, unfinished([tail for tail in self.open_tails() if tail[-1]])

    def link(
        self,
        chunk: Chunk,
        first_index: int,
        obs_rows: np.ndarray,
        next_obs_rows: np.ndarray,
        state_rows: np.ndarray | None,
    ) -> Linked:
        """Link a checked chunk, whose valid rows are to get the indices from `first_index` on."""
        origin = origin_of(chunk)
        width = len(self.tails)
        kept = 2 * width
        count = int(np.count_nonzero(chunk.valid))
        index = np.concatenate([self.where.ravel(), np.arange(first_index, first_index + count)])
        steps = np.zeros(kept + count + 1, STEP)
        steps[:kept] = self.steps.ravel()
        table = StepTable(steps, Column(()), (), {}, bounds=np.array([0, kept], np.int64))
        latest = np.arange(width, kept)
        tails = self.tails.copy()
        tails["first"] = np.arange(width)
        tails["last"] = np.where(self.is_open, latest, -1)

        linker = Linker(table)
        linker.streams[origin.stream] = tails
        runs = ended = linker.link_chunk(chunk, obs_rows, next_obs_rows, state_rows)
        if origin.last:
            runs = np.concatenate([ended, linker.end_lanes(origin)])
        episodes = np.zeros(len(runs), EPISODE)
        episodes["first"] = index[runs["first"]]
        episodes["length"] = runs["length"]
        episodes["ended"][: len(ended)] = True
        episodes["whole"] = steps["whole"][runs["first"]]

        settled = latest[self.is_open & (tails["last"] != latest)]
        edited = _as_stored(steps.take(settled))
        edited["next"] = index[settled + edited["next"]] - index[settled]
        edits = Edits(index[settled], _as_stored(self.steps.take(settled)), edited)
        rows = np.stack([tails["first"], tails["last"]])
        lanes = OpenLanes(tails, steps.take(rows), np.where(tails["last"] >= 0, index[rows], -1))
        return Linked(_as_stored(steps[kept:-1]), edits, episodes, lanes)


def unfinished(running: list[list[int]]) -> np.ndarray:
    """Turn the tails of running episodes into rows of the episodes' column."""
    return np.array([(first, length, False, False) for first, _, length in running], EPISODE)


def _as_stored(steps: np.ndarray) -> np.ndarray:
    """Copy contiguous steps, with zeros in the bytes that a dataset does not use."""
    stored = steps.view(np.uint8).reshape(len(steps), STEP.itemsize).copy()
    stored[:, _STORED_BYTES:] = 0
    return stored.view(STEP)[:, 0]
