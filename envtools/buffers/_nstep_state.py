"""The writer and the reader of `NStepBuffer.state_dict`.

Version 1 has the held steps, one run after another, each run ending in a flag:

    structure   that of `Chunk.from_arrays`' arguments, as in a replay file; None before any data
    rows        how many steps there are
    leaves      each array, as base64 of its bytes, or as a list if it holds objects
"""

from __future__ import annotations

import base64
from typing import Any

import numpy as np

from envtools._data import nest
from envtools._data.chunk import Chunk
from envtools._data.spec import owned
from envtools._data.state import StateDict, new_state, reading
from envtools._table import plans
from envtools._table.schema import Schema
from envtools._table.table import StepTable
from envtools.buffers import _archive

_KIND = "NStepBuffer"
_VERSION = 1


def write(table: StepTable | None) -> StateDict:
    """Describe all the steps of a table that begins at row 0."""
    if table is None:
        return new_state(_KIND, _VERSION, structure=None)
    rows = _run_by_run(table)
    steps = table.steps[rows]
    arrays = {
        "obs": table.obs.take(steps["obs"]),
        "action": nest.take(table.action, rows),
        "reward": steps["reward"],
        "next_obs": table.obs.take(steps["next_obs"]),
        "terminated": steps["terminated"],
        "truncated": steps["truncated"] | ((steps["next"] == 0) & ~steps["terminated"]),
        "extras": nest.take(table.extras, rows),
    }
    leaves = [_encode(leaf) for leaf in nest.leaves(arrays)]
    return new_state(
        _KIND, _VERSION, structure=_archive.encode(arrays), rows=len(rows), leaves=leaves
    )


def read(state: object) -> tuple[Schema | None, Chunk | None]:
    """Return what the buffer's data looked like, if it had any, and its steps, if it held any."""
    with reading(state, _KIND, _VERSION) as saved:
        if saved["structure"] is None:
            return None, None
        empty: Any = _archive.decode(saved["structure"])
        schema = Schema(empty["obs"], empty["action"], empty["extras"])
        if not saved["rows"]:
            return schema, None
        leaves = list(saved["leaves"])
        arrays = nest.apply(lambda model: _decode(leaves.pop(0), saved["rows"], model), empty)
        return schema, Chunk.from_arrays(**arrays)


def _run_by_run(table: StepTable) -> np.ndarray:
    rows = np.arange(table.end)
    links = table.field("next", rows)
    first = np.setdiff1d(rows, (rows + links)[links > 0])
    return plans.end_to_end(table, first, plans.reach(table, first, len(rows), one_episode=False))


def _encode(leaf: np.ndarray) -> str | list[object]:
    if leaf.dtype.hasobject:
        return owned(leaf).ravel().tolist()
    return base64.b64encode(leaf.tobytes()).decode()


def _decode(saved: Any, rows: int, model: np.ndarray) -> np.ndarray:
    if model.dtype.hasobject:
        flat = np.fromiter(saved, object)
    else:
        flat = np.frombuffer(base64.b64decode(saved, validate=True), model.dtype)
    return flat.reshape(rows, *model.shape[1:])
