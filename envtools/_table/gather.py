"""Copying the rows that a plan names out of a table."""

from __future__ import annotations

import numpy as np

from envtools._data import nest
from envtools._data.assembly import assemble
from envtools._data.boundary import Origin, Sparse
from envtools._data.chunk import Chunk
from envtools._data.transitions import Transitions
from envtools._table import plans
from envtools._table.plans import ChunkPlan, WindowPlan
from envtools._table.table import Table, beside


def transitions(
    table: Table,
    plan: WindowPlan,
    index: np.ndarray | None = None,
    weight: np.ndarray | None = None,
) -> Transitions:
    """Copy out n-step windows. Only a sample has an `index` and a `weight`."""
    action, extras = table.take_actions(plan.row)
    observations = table.obs.take(plan.obs_rows)  # in one go, as stacks of frames overlap
    batch = object.__new__(Transitions)
    vars(batch).update(  # a frozen dataclass's own __init__ takes three times as long
        obs=nest.view(observations, slice(len(plan.row))),
        action=action,
        reward=plan.reward,
        discount=plan.discount,
        next_obs=nest.view(observations, slice(len(plan.row), None)),
        num_steps=plan.num_steps,
        extras=extras,
        index=index,
        weight=weight,
    )
    return batch


def chunk(
    table: Table,
    plan: ChunkPlan,
    index: np.ndarray | None = None,
    weight: np.ndarray | None = None,
    *,
    with_obs: bool = True,
    with_state: bool = True,
) -> Chunk:
    """Copy out a chunk. Only a sample has an `index`, a `weight`, and its first steps' states.

    `with_obs=False` leaves `obs` an empty dict, and `with_state=False` leaves out the states.
    """
    shape = plan.row.shape
    cells = plan.row.size
    action, extras = table.take_actions(plan.row)
    observations = table.obs.take(plan.obs_rows) if with_obs else {}
    state = None
    if with_state and index is not None and table.states is not None:
        state = table.states.take(beside(plan.row[0], table.field("state", plan.row[0])))
    return assemble(
        obs=nest.apply(lambda leaf: leaf[:cells].reshape(shape + leaf.shape[1:]), observations),
        action=action,
        reward=plan.reward,
        terminated=plan.terminated,
        truncated=plan.truncated,
        reset=plan.reset,
        valid=plan.valid,
        extras=extras,
        successors=Sparse(plan.slot, nest.view(observations, slice(cells, None))),
        origin=Origin.alone(shape[1]),
        state=state,
        index=index,
        weight=weight,
    )


def one_lane(table: Table, first: np.ndarray, lengths: np.ndarray) -> Chunk:
    """Copy out the `lengths[i]` steps from each `first[i]` on, end to end in a chunk's one lane."""
    rows = plans.end_to_end(table, first, lengths)[:, None]
    valid = np.ones(rows.shape, bool)
    return chunk(table, plans.chunk_of_rows(table, rows, valid, np.zeros(1, np.int64), False))
