"""One shuffled pass over a rollout: by rows, or for a recurrent policy by lanes."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from envtools._data import arrays, assembly, checks, nest
from envtools._data import spec as arguments
from envtools._data.arrays import Array, as_numpy, is_tensor
from envtools._data.chunk import ROW_FIELDS, Chunk
from envtools._data.nest import Nest

Seed: TypeAlias = int | np.random.Generator | None


def minibatches(
    chunk: Chunk[Any], size: int, *, seed: Seed = None, **arrays: object
) -> Iterator[dict[str, Any]]:
    """Go through a chunk's valid rows once, in random order.

    Args:
        chunk: `[T, N]`, of arrays or of tensors.
        size: The rows in a minibatch. The last one has those that are left.
        seed: Fixes the order. For another order in each epoch of a repeatable run, pass the same
            `np.random.Generator` every time.
        **arrays: Further `[T, N, ...]` data, such as advantages. Beside a chunk of tensors,
            arrays become tensors.

    Returns:
        An iterator of dicts of `[size, ...]`, with the keys of `chunk.flatten()` and of `arrays`.
        What the policy recorded is one level down, as in `batch["extras"]["log_prob"]`.

    Examples:
        >>> chunk = Chunk.from_episode([0, 1, 2, 3], [0, 0, 0], [1, 2, 4], terminated=True)
        >>> for batch in minibatches(chunk, 2, seed=0, target=10 * chunk.reward):
        ...     print(batch["obs"], batch["target"])
        [2 0] [40. 10.]
        [1] [20.]
    """
    size = checks.integer("size", size)
    _check_chunk(chunk)
    given = _checked_arrays(chunk, arrays, (*ROW_FIELDS, "next_obs"))
    cells = _generator(seed).permutation(np.flatnonzero(as_numpy(chunk.valid)))
    fields = {name: getattr(chunk, name) for name in ROW_FIELDS} | given
    if any(getattr(leaf, "requires_grad", False) for leaf in nest.leaves(fields)):
        # Slices of one copy would share a node of the graph, which the first backward pass frees.
        return (_rows(chunk, fields, cells[i : i + size]) for i in range(0, len(cells), size))
    shuffled = _rows(chunk, fields, cells)
    return (nest.view(shuffled, slice(i, i + size)) for i in range(0, len(cells), size))


def lane_batches(
    chunk: Chunk[Array], lanes: int, *, seed: Seed = None, **arrays: object
) -> Iterator[Chunk[Array]]:
    """Go through a chunk's lanes once, in random order, each with its recurrent state.

    Args:
        chunk: `[T, N]`, of arrays or of tensors.
        lanes: The lanes in a batch. The last one has those that are left.
        seed: As for `minibatches`.
        **arrays: Further `[T, N, ...]` data, such as advantages, which joins the `extras`.

    Returns:
        An iterator of `[T, lanes]` chunks. They keep their invalid rows, so mask the loss.

    Examples:
        >>> from envtools import Collector, make_vec
        >>> with Collector(make_vec("CartPole-v1", 3), length=8) as collector:
        ...     chunk = collector.collect()
        >>> [batch.extras["target"].shape for batch in lane_batches(chunk, 2, target=chunk.reward)]
        [(8, 2), (8, 1)]
    """
    lanes = checks.integer("lanes", lanes)
    _check_chunk(chunk)
    given = _checked_arrays(chunk, arrays, chunk.extras)
    whole = assembly.with_extras(chunk, chunk.extras | given)
    order = _generator(seed).permutation(chunk.shape[1])
    return (whole[:, order[i : i + lanes]] for i in range(0, len(order), lanes))


def _rows(chunk: Chunk[Any], fields: dict[str, Nest], cells: np.ndarray) -> dict[str, Any]:
    return {**nest.take_cells(fields, cells), "next_obs": assembly.next_obs_at(chunk, cells)}


def _generator(seed: Seed) -> np.random.Generator:
    if isinstance(seed, np.random.Generator):
        return seed
    return np.random.default_rng(checks.seed(seed))


def _check_chunk(chunk: object) -> None:
    if not isinstance(chunk, Chunk):
        raise TypeError(f"chunk must be a Chunk, got {checks.brief(chunk)}")
    for name in ROW_FIELDS:  # `dataclasses.replace` checks nothing
        arguments.check_leading_axes(f"the chunk's {name}", getattr(chunk, name), chunk.shape)


def _checked_arrays(
    chunk: Chunk[Any], arrays: Mapping[str, object], taken: Container[str]
) -> dict[str, Nest]:
    """Return the further data as arrays or tensors of the chunk's shape."""

    def convert(leaf: object) -> object:
        if is_tensor(leaf):
            return leaf
        return arguments.beside(as_numpy(leaf), chunk.reward)

    result = {}
    for name, value in arrays.items():
        if name in taken:
            raise ValueError(
                f"{name}= would hide the chunk's own {name!r}; give it another name, "
                f"such as new_{name}"
            )
        result[name] = nest.apply(convert, value)
        arguments.check_leading_axes(name, result[name], chunk.shape)
    return result


# What a transformer needs to keep the episodes of a lane apart.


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
