"""Drawing sequences from any table, for `ReplayBuffer` and `Dataset`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from envtools._data import checks
from envtools._data.chunk import Chunk
from envtools._table import gather, plans
from envtools._table.table import Table
from envtools.buffers._samplers import Uniform


class Sequences(NamedTuple):
    """The checked arguments of `sample_sequences`."""

    batch_size: int
    rows: int  # the burn-in and the length together
    burn_in: int
    one_episode: bool

    @classmethod
    def checked(
        cls, batch_size: int, length: int, burn_in: int, across_episodes: bool
    ) -> Sequences:
        burn_in = checks.integer("burn_in", burn_in, low=0)
        return cls(
            batch_size=checks.integer("batch_size", batch_size),
            rows=burn_in + checks.integer("length", length),
            burn_in=burn_in,
            one_episode=not checks.flag("across_episodes", across_episodes),
        )

    def draw(
        self, table: Table, sampler: Uniform, rng: np.random.Generator, owner: str
    ) -> np.ndarray:
        """Draw the indices of the first steps. `owner` names the table in an error."""
        has_states = table.states is not None
        if not (self.burn_in or has_states):
            return sampler.draw(rng, self.batch_size)

        def can_start(index: np.ndarray) -> np.ndarray:
            first = table.rows_of(index)
            fit = np.ones(len(first), bool)
            if has_states:
                fit = table.field("state", first) >= 0
            if self.burn_in:
                limit = self.burn_in + 1
                reach = plans.reach(table, first[fit], limit, one_episode=self.one_episode)
                fit[fit] = reach == limit
            return fit

        index = sampler.draw_where(rng, self.batch_size, can_start)
        if index is None:
            lack = f"no sequence with more than burn_in={self.burn_in} steps"
            if has_states:
                lack += " that starts at a recorded state"
            raise ValueError(f"{owner}'s {len(table)} steps hold {lack}; add more first")
        return index

    def read(self, table: Table, index: np.ndarray, weight: np.ndarray) -> Chunk:
        """Copy out the sequences that begin at the steps `index`."""
        first = table.rows_of(index)
        lengths: np.ndarray | int = self.rows
        if self.one_episode:
            lengths = plans.reach(table, first, self.rows, one_episode=True)
        shape = (self.rows, len(first))
        plan = plans.side_by_side(table, first, lengths, shape, pad_with_next_obs=True)
        return gather.chunk(table, plan, index, weight)
