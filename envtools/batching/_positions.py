"""What a transformer needs to keep the episodes of a lane apart."""

from __future__ import annotations

import numpy as np

from envtools._data import arrays, checks
from envtools._data.arrays import Array
from envtools._data.chunk import Chunk


def positions(chunk: Chunk[Array]) -> Array:
    """Count the rows since each run of steps began in this chunk.

    A run begins at row 0, with each episode, and after an invalid row.

    Args:
        chunk: `[T, N]`, of arrays or of tensors.

    Returns:
        `[T, N]` int64, with 0 on invalid rows. A chunk of tensors gives a tensor.

    Examples:
        >>> from envtools import Collector
        >>> from envtools.testing import ScriptedEnv
        >>> with Collector(ScriptedEnv([2, 3]), length=6) as collector:
        ...     positions(collector.collect())[:, 0]
        array([0, 1, 0, 1, 2, 0])
    """
    first = _first_rows(chunk)
    return arrays.like(_row_numbers(chunk)[:, None] - first, chunk.reward)


def attention_mask(chunk: Chunk[Array]) -> Array:
    """Mark what each row may attend to: itself, and the earlier rows of its own episode.

    An invalid row sees only itself, since a row that sees nothing would make a softmax NaN.

    Args:
        chunk: `[T, N]`, of arrays or of tensors.

    Returns:
        `[N, T, T]` bool: in lane `n`, row `i` may see row `j` where `[n, i, j]` is True. That is
        the sense of torch's `scaled_dot_product_attention`. `nn.Transformer` wants
        `(~mask).repeat_interleave(heads, dim=0)`.

    Examples:
        >>> from envtools import Collector
        >>> from envtools.testing import ScriptedEnv
        >>> with Collector(ScriptedEnv(2), length=3) as collector:
        ...     attention_mask(collector.collect())[0]
        array([[ True, False, False],
               [ True,  True, False],
               [False, False,  True]])
    """
    first = _first_rows(chunk)
    rows = _row_numbers(chunk)
    mask = rows >= np.ascontiguousarray(first.T)[:, :, None]
    mask &= rows <= rows[:, None]
    return arrays.like(mask, chunk.reward)


def _row_numbers(chunk: Chunk[Array]) -> np.ndarray:
    return np.arange(chunk.shape[0], dtype=np.int64)


def _first_rows(chunk: Chunk[Array]) -> np.ndarray:
    """`[T, N]`: the row at which each row's run began. An invalid row is a run by itself."""
    if not isinstance(chunk, Chunk):
        raise TypeError(f"chunk must be a Chunk, got {checks.brief(chunk)}")
    first = np.zeros(chunk.shape, np.int64)
    first[1:] = np.where(arrays.as_numpy(chunk.continues)[:-1], 0, _row_numbers(chunk)[1:, None])
    return np.maximum.accumulate(first, axis=0)
