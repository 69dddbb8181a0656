"""Hypothesis strategies for `Steps` and `Chunk`. They need the `testing` extra."""

from __future__ import annotations

import numpy as np

from envtools._data import boundary, checks
from envtools._data.chunk import Chunk
from envtools.returns._steps import Steps

checks.require("hypothesis", "testing")

from hypothesis import strategies as st  # noqa: E402

__all__ = ["chunks", "steps"]

_Cell = tuple[int, ...]  # the reward in eighths, and then the flags
# Each row's terminated, truncated, valid and reset. Hypothesis shrinks towards the first.
_ORDINARY = [(0, 0, 1, 0)] * 5 + [(1, 0, 1, 0), (0, 1, 1, 0), (1, 1, 1, 0)]
_IRREGULAR = [(0, 0, 0, 0), (0, 0, 1, 1)]


def steps(
    *, max_rows: int = 12, max_lanes: int = 3, flags_only: bool = False
) -> st.SearchStrategy[Steps]:
    """Draw `[T, N]` steps with every kind of boundary, and float32 rewards of both signs.

    Args:
        max_rows: The largest `T`.
        max_lanes: The largest `N`.
        flags_only: Leave out invalid rows and resets that no flag precedes, for code that knows
            only `terminated` and `truncated`.

    Returns:
        A strategy, for `hypothesis.given`.
    """
    max_rows = checks.integer("max_rows", max_rows)
    flags_only = checks.flag("flags_only", flags_only)
    cell = st.tuples(
        st.integers(-80, 80), st.sampled_from(_ORDINARY + _IRREGULAR * (not flags_only))
    ).map(lambda drawn: (drawn[0], *drawn[1]))

    def with_filler(cells: list[_Cell], next_step: bool) -> list[_Cell]:
        filler = [(0, 0, 0, 0, 0)] * (next_step and not flags_only)
        return [x for cell in cells for x in [cell, *filler * any(cell[1:3])]][:max_rows]

    lane = st.builds(with_filler, st.lists(cell, min_size=1, max_size=max_rows), st.booleans())
    return st.lists(lane, min_size=1, max_size=checks.integer("max_lanes", max_lanes)).map(_steps)


def chunks(
    *, max_rows: int = 12, max_lanes: int = 3, flags_only: bool = False
) -> st.SearchStrategy[Chunk]:
    """Draw chunks that obey the rules.

    An observation is `[lane, episode, step]` as float32, and an action is the number of its row.

    Args:
        max_rows: The largest `T`.
        max_lanes: The largest `N`.
        flags_only: Leave out invalid rows, and resets that no flag precedes.

    Returns:
        A strategy, for `hypothesis.given`.
    """
    return steps(max_rows=max_rows, max_lanes=max_lanes, flags_only=flags_only).map(_chunk)


def _steps(lanes: list[list[_Cell]]) -> Steps:
    # Lanes are drawn apart, so that shrinking can drop any of them. A short one is repeated.
    rows = max(map(len, lanes))
    eighths, *flags = np.array([(lane * rows)[:rows] for lane in lanes]).T
    terminated, truncated, valid, reset = (np.ascontiguousarray(x, bool) for x in flags)
    valid[0, 0] |= not valid.any()
    reset = boundary.starts(valid, boundary.links(valid, terminated, truncated, reset))
    reward = np.ascontiguousarray(eighths * valid / 8, np.float32)
    return Steps(reward, terminated=terminated, truncated=truncated, valid=valid, reset=reset)


def _chunk(rows: Steps) -> Chunk:
    reset = rows.reset
    row, lane = np.indices(reset.shape)
    step = row - np.maximum.accumulate(np.where(reset, row, 0))
    obs = np.stack([lane, np.maximum(reset.cumsum(0) - 1, 0), step], -1).astype(np.float32)
    return Chunk.from_arrays(obs=obs, action=row, next_obs=obs + np.array([0, 0, 1]), **vars(rows))
