"""Copying the rows that a plan names out of a table."""

from __future__ import annotations

import numpy as np

from envtools._data import nest
from envtools._data.assembly import assemble
from envtools._data.boundary import Origin, Sparse
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.transitions import Transitions
from envtools._table.plans import ChunkPlan, WindowPlan
from envtools._table.table import Table


def transitions(
    table: Table,
    plan: WindowPlan,
    index: np.ndarray | None = None,
    weight: np.ndarray | None = None,
) -> Transitions:
    """Copy out n-step windows. Only a sample has an `index` and a `weight`."""
    obs, next_obs, action, extras = _rows(table, plan.row, plan.obs_rows)
    batch = object.__new__(Transitions)
    vars(batch).update(  # a frozen dataclass's own __init__ takes three times as long
        obs=obs,
        action=action,
        reward=plan.reward,
        discount=plan.discount,
        next_obs=next_obs,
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
    obs, successors, action, extras = _rows(table, plan.row, plan.obs_rows if with_obs else None)
    state = table.take_states(plan.row[0]) if with_state and index is not None else None
    return assemble(
        obs=nest.apply(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), obs),
        action=action,
        reward=plan.reward,
        terminated=plan.terminated,
        truncated=plan.truncated,
        reset=plan.reset,
        valid=plan.valid,
        extras=extras,
        successors=Sparse(plan.slot, successors),
        origin=Origin.alone(shape[1]),
        state=state,
        index=index,
        weight=weight,
    )


def _rows(
    table: Table, rows: np.ndarray, obs_rows: np.ndarray | None
) -> tuple[Nest, Nest, Nest, Nest]:
    """Return the steps' observations, the further ones that follow those, actions and extras."""
    action, extras = table.take_actions(rows)
    if obs_rows is None:
        return {}, {}, action, extras
    observations = table.obs.take(obs_rows)  # in one go, as stacks of frames overlap
    obs = nest.view(observations, slice(rows.size))
    further = nest.view(observations, slice(rows.size, None))
    return obs, further, action, extras
