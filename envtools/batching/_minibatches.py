"""Training batches: passes through a chunk, a transformer's masks, and joining batches."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from envtools._data import arrays, assembly, checks, nest, spec
from envtools._data.arrays import Array, as_numpy, is_tensor
from envtools._data.chunk import ROW_FIELDS, Chunk
from envtools._data.nest import Nest
from envtools._data.transitions import Transitions

Seed: TypeAlias = int | np.random.Generator | None
Batch = TypeVar("Batch", bound=Chunk[Any] | Transitions[Any])

_WINDOW_FIELDS = ("obs", "action", "reward", "discount", "next_obs", "num_steps", "extras")


def minibatches(
    chunk: Chunk[Any], size: int, *, seed: Seed = None, **arrays: object
) -> Iterator[dict[str, Any]]:
    """Go through a chunk's valid rows once, in random order.

    Args:
        chunk: `[T, N]`, of arrays or of tensors.
        size: The rows in a minibatch. The last one has those that are left. That may be one row,
            whose standard deviation is no use for scaling.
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


def concatenate(parts: Iterable[Batch]) -> Batch:
    """Join `Transitions` along the batch, or chunks along their lanes. Call it before `to_torch`.

    Args:
        parts: All `Transitions`, or all chunks of one length, of NumPy arrays. Their data must
            have the same structure and item shapes. Floats are cast to the first part's dtype, and
            so are integers that fit it. Either all chunks have a `state`, or none has.

    Returns:
        A copy, with the extras that all parts have. A part without `weight` gets ones, unless
        it was read from a prioritized buffer, which is refused. There is no `index`, as each
        part's belongs to its own store: give `update_priorities` the part's `index`, and that
        part's slice of the errors. A chunk is a stream of its own, which buffers join to no other.

    Examples:
        >>> chunk = Chunk.from_episode([0, 1, 2], [0, 0], [1, 4], terminated=True)
        >>> concatenate([chunk, chunk.map_obs(np.negative)]).next_obs
        array([[ 1, -1],
               [ 2, -2]])
    """
    checks.instance("parts", parts, Iterable, "a list of Transitions or of chunks")
    parts = list(parts)
    checks.holds("parts", parts, parts, "a list of at least one batch")
    kind = Chunk if isinstance(parts[0], Chunk) else Transitions
    for i, part in enumerate(parts):
        checks.instance(f"parts[{i}]", part, kind, f"{kind.__name__}, as all parts have one type")
        checks.instance(f"parts[{i}].reward", part.reward, np.ndarray, "NumPy's, before to_torch")
        if part.index is not None and part.weight is None:
            raise ValueError(
                f"parts[{i}] was read from a prioritized buffer, so ones would be wrong weights; "
                "fold it, and give it dataclasses.replace(batch, weight=sample.weight)"
            )
        if kind is Chunk and len(part.reward) != len(parts[0].reward):
            rows = len(parts[0].reward)
            raise ValueError(f"parts[{i}] must have {rows} rows, got {len(part.reward)}")

    names, axis = (ROW_FIELDS, 1) if kind is Chunk else (_WINDOW_FIELDS, 0)
    columns = {name: [getattr(part, name) for part in parts] for name in names}
    shared = [key for key in parts[0].extras if all(key in part.extras for part in parts)]
    columns["extras"] = [{key: part.extras[key] for key in shared} for part in parts]
    fields: dict[str, Any] = {name: _join(name, columns[name], axis) for name in names}
    weights = [np.ones(p.reward.shape[axis]) if p.weight is None else p.weight for p in parts]
    fields["weight"] = np.concatenate(weights, dtype=np.float32)
    if kind is Chunk:
        return cast(Batch, assembly.side_by_side(cast("list[Chunk]", parts), fields, _join))
    return cast(Batch, Transitions(**fields))


def _join(name: str, nests: Sequence[Nest], axis: int = 0) -> Nest:
    """Join one field of all the parts, in the dtypes of the first."""

    def form(leaf: np.ndarray) -> list[object]:
        # Pixels as integers beside pixels as floats are on different scales, so kinds must agree.
        return [leaf.dtype.kind.replace("u", "i"), leaf.shape[axis + 1 :]]

    def join(*leaves: np.ndarray) -> np.ndarray:
        cast = functools.partial(checks.cast, f"each part's {name}", dtype=leaves[0].dtype)
        return np.concatenate([cast(leaf) for leaf in leaves], axis)

    for i, other in enumerate(nests[1:], 1):
        if nest.apply(form, other) != nest.apply(form, nests[0]):
            raise ValueError(
                f"parts[{i}].{name} must look like the first part's, "
                f"{nest.describe(nests[0], axis + 1)}, got {nest.describe(other, axis + 1)}"
            )
    return nest.apply(join, *nests)
