"""Training on one chunk: shuffled passes by rows or by lanes, and the masks of a transformer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from envtools._data import arrays, assembly, checks, nest, spec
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
    given = _checked_arrays(chunk, arrays, as_extras=False)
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
    given = _checked_arrays(chunk, arrays, as_extras=True)
    whole = assembly.with_extras(chunk, chunk.extras | given)
    order = _generator(seed).permutation(chunk.shape[1])
    return (whole[:, order[i : i + lanes]] for i in range(0, len(order), lanes))


def _rows(chunk: Chunk[Any], fields: dict[str, Nest], cells: np.ndarray) -> dict[str, Any]:
    """Copy some cells out of `[T, N, ...]` fields, with the `next_obs` of each."""
    return {**nest.take_cells(fields, cells), "next_obs": assembly.next_obs_at(chunk, cells)}


def _generator(seed: Seed) -> np.random.Generator:
    is_generator = isinstance(seed, np.random.Generator)
    return np.random.default_rng(seed if is_generator else checks.seed(seed))


def _checked_arrays(chunk: Chunk[Any], given: dict[str, Any], as_extras: bool) -> dict[str, Nest]:
    """Check a chunk and the further data, and return that as arrays or tensors like the chunk's."""
    checks.instance("chunk", chunk, Chunk, "a Chunk")
    for name in ROW_FIELDS:  # `dataclasses.replace` checks nothing
        spec.check_leading_axes(f"the chunk's {name}", getattr(chunk, name), chunk.shape)
    like = chunk.reward
    result = nest.apply(lambda x: x if is_tensor(x) else spec.beside(as_numpy(x), like), given)
    for name, value in result.items():
        if name in (chunk.extras if as_extras else (*ROW_FIELDS, "next_obs")):
            raise ValueError(f"{name}= would hide the chunk's own {name!r}; give it another name")
        spec.check_leading_axes(name, value, chunk.shape)
    return result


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
    return arrays.like(np.arange(len(first), dtype=np.int64)[:, None] - first, chunk.reward)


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
    rows = np.arange(len(first))
    mask = rows >= np.ascontiguousarray(first.T)[:, :, None]
    mask &= rows <= rows[:, None]
    return arrays.like(mask, chunk.reward)


def _first_rows(chunk: Chunk[Array]) -> np.ndarray:
    """`[T, N]`: the row at which each row's run began. An invalid row is a run by itself."""
    checks.instance("chunk", chunk, Chunk, "a Chunk")
    first = np.zeros(chunk.shape, np.int64)
    first[1:] = np.where(as_numpy(chunk.continues)[:-1], 0, np.arange(1, len(first))[:, None])
    return np.maximum.accumulate(first, axis=0)
