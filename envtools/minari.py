"""Episodes to and from Minari datasets. It is young, and needs the `minari` extra.

Minari needs Python 3.11 or later.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from envtools import batching
from envtools._data import checks, nest, spec
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._envs.info import parse_info_keys

__all__ = ["from_dataset", "to_dataset"]

checks.require("minari", "minari")

import minari  # noqa: E402
from minari.data_collector import EpisodeBuffer  # noqa: E402


def from_dataset(
    dataset: minari.MinariDataset | str, *, info_keys: Iterable[str] | None = None
) -> Iterator[Chunk]:
    """Read a dataset's episodes, one at a time.

    Args:
        dataset: A `MinariDataset`, or the id of a local one.
        info_keys: The infos to put into `extras`; by default all that have a row for each step
            of every episode, which takes one more pass over a dataset that has any. The reset's
            info is left out, so row `t` describes the outcome of step `t`.

    Returns:
        An iterator of `[L, 1]` chunks. An episode that has no ending is marked as truncated.
    """
    if isinstance(dataset, str):
        dataset = minari.load_dataset(dataset)
    checks.instance("dataset", dataset, minari.MinariDataset, "a MinariDataset or its id")
    keys = None if info_keys is None else parse_info_keys(info_keys)[0]
    return _episodes(dataset, keys)


def _episodes(dataset: minari.MinariDataset, keys: list[str] | None) -> Iterator[Chunk]:
    dtypes = _common_infos(dataset) if keys is None else {}
    for data in filter(len, dataset.iterate_episodes()):
        infos = _step_infos(data)
        if keys is None:
            extras = nest.apply(lambda dtype, x: np.asarray(x, dtype), dtypes, infos)
        elif missing := [key for key in keys if key not in infos]:
            raise KeyError(f"info_keys has {missing}, but episode {data.id} has only {list(infos)}")
        else:
            extras = {key: infos[key] for key in keys}
        try:
            episode = _as_chunk(data, extras)
        except ValueError as error:
            raise ValueError(
                f"episode {data.id} cannot be read: {error}. To leave it out, pass "
                f"dataset.filter_episodes(lambda episode: episode.id != {data.id})"
            ) from error
        yield episode


def _step_infos(data: minari.EpisodeData) -> dict[str, Nest]:
    """Pick the infos that have `L` rows, or `L + 1` with the reset's."""
    return {
        key: _restored(value)
        for key, value in _nested(data.infos or {}).items()
        if all(np.shape(x)[:1] in ((len(data),), (len(data) + 1,)) for x in nest.leaves(value))
    }


def _common_infos(dataset: minari.MinariDataset) -> dict[str, Any]:
    """Find the infos that follow the steps in all episodes alike, with dtypes that hold them all.

    One episode cannot show that, as any other array may happen to be about as long as it is.
    """
    shapes: dict[str, Any] | None = None  # of the first episode's infos, less its steps
    dtypes: dict[str, Any] = {}
    for data in filter(len, dataset.iterate_episodes()):
        infos = spec.owned_extras(_step_infos(data), ())
        steps = len(data)
        found = nest.apply(lambda x, steps=steps: [len(x) - steps, *x.shape[1:]], infos)
        if shapes is None:
            shapes = found
            dtypes = nest.apply(np.result_type, infos)
        dtypes = {key: dtypes[key] for key in dtypes if found.get(key) == shapes[key]}
        dtypes = nest.apply(np.result_type, dtypes, infos)
        if not dtypes:
            break
    return dtypes


def _as_chunk(data: minari.EpisodeData, infos: dict[str, Nest]) -> Chunk:
    """Convert an episode, and those of its `_step_infos` that are to be its extras."""
    steps = len(data)
    if any(len(leaf) != steps + 1 for leaf in nest.leaves(data.observations)):
        raise ValueError(f"its {steps} steps need {steps + 1} observations, with the final one")
    terminated = np.asarray(data.terminations, bool)
    truncated = np.array(data.truncations, bool)
    truncated[-1] |= not terminated[-1]
    return Chunk.from_arrays(
        obs=nest.apply(lambda x: x[:-1], data.observations),
        action=data.actions,
        reward=data.rewards,
        next_obs=nest.apply(lambda x: x[1:], data.observations),
        terminated=terminated,
        truncated=truncated,
        extras=nest.apply(lambda x: x[-steps:], infos),
    )


def _nested(infos: dict[str, Any]) -> dict[str, Any]:
    """Turn keys such as `"outer/inner"` into nested dicts, as HDF5 does by itself."""
    result: dict[str, Any] = {}
    for path, value in infos.items():
        *outer_keys, key = path.split("/")
        parent = result
        for outer_key in outer_keys:
            parent = parent.setdefault(outer_key, {})
        parent[key] = value
    return result


def _restored(info: Nest) -> Nest:
    """Undo what storage does to an info: a tuple becomes a dict, and text changes its type."""
    if isinstance(info, dict):
        items = {key: _restored(value) for key, value in info.items()}
        places = [f"_index_{i}" for i in range(len(items))]
        if items and items.keys() == set(places):
            return tuple(items[place] for place in places)
        return items
    if isinstance(info, np.ndarray) and info.dtype.hasobject:
        return np.frompyfunc(lambda x: x.decode() if isinstance(x, bytes) else x, 1, 1)(info)
    if isinstance(info, np.ndarray) and info.dtype.kind == "U":
        return info.astype(object)
    return info


def to_dataset(
    episodes: Chunk[Any] | Iterable[Chunk[Any]], dataset_id: str, **kwargs: Any
) -> minari.MinariDataset:
    """Write a new local dataset.

    Extras become infos, with zeros in the reset's row. Images are stored exactly, unless you pass
    `jpeg_encoding=True`. A call that fails leaves no dataset behind. All the episodes are held in
    memory, and they are not checked against the spaces.

    Args:
        episodes: Episodes, or any chunks, which are first cut into episodes.
        dataset_id: Such as `"cartpole/random-v0"`.
        **kwargs: Passed to `minari.create_dataset_from_buffers`. Give `env`, or both
            `observation_space` and `action_space`.

    Returns:
        The new dataset.
    """
    if kwargs.get("env") is None and not {"observation_space", "action_space"} <= kwargs.keys():
        raise TypeError("to_dataset needs env=, or both observation_space= and action_space=")
    is_arrow = kwargs.get("data_format") in ("arrow", "parquet")
    buffers = [_as_buffer(episode, is_arrow) for episode in batching.episodes(episodes)]
    if not buffers:
        raise ValueError("episodes is empty; a dataset needs at least one")
    kwargs.setdefault("jpeg_encoding", False)
    path = minari.storage.get_dataset_path(dataset_id)
    existed = path.exists()
    try:
        return minari.create_dataset_from_buffers(dataset_id, buffers, **kwargs)
    except BaseException:
        if not existed:  # half a dataset would block its id
            shutil.rmtree(path, ignore_errors=True)
        raise


def _as_buffer(episode: Chunk, is_arrow: bool) -> EpisodeBuffer:
    """Convert an episode, giving its observations and infos the extra row that Minari wants."""
    rows = episode.flatten()
    obs = nest.concatenate([rows["obs"], nest.view(rows["next_obs"], slice(-1, None))])
    if nest.differs(nest.view(obs, slice(1, None)), rows["next_obs"]).any():
        raise ValueError("Minari cannot hold an episode whose next_obs is not the next row's obs")
    infos = _storable("extras", nest.apply(_with_reset_row, rows["extras"]))
    return EpisodeBuffer(
        observations=_storable("obs", obs),
        actions=_storable("action", rows["action"]),
        rewards=rows["reward"],
        terminations=rows["terminated"],
        truncations=rows["truncated"],
        infos=dict(_arrow_columns(infos)) if is_arrow else infos,
    )


def _arrow_columns(info: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield infos in a form that Minari reads back from Arrow: not nested, and no 1-D arrays."""
    if isinstance(info, tuple):
        info = {f"_index_{i}": item for i, item in enumerate(info)}
    if isinstance(info, dict):
        for key, item in info.items():
            yield from _arrow_columns(item, (*path, key))
    elif isinstance(info, np.ndarray) and info.ndim == 1:
        yield "/".join(path), list(info)  # NumPy's scalars keep the dtype
    else:
        yield "/".join(path), info


def _with_reset_row(column: np.ndarray) -> np.ndarray:
    return np.concatenate([np.full_like(column[:1], "" if column.dtype.hasobject else 0), column])


def _storable(name: str, data: Nest) -> Nest:
    """Turn arrays of text into the lists that Minari takes, and refuse any other objects."""
    for path, leaf in nest.named_leaves(data, name):
        if leaf.dtype.hasobject and not all(isinstance(item, str) for item in leaf.flat):
            raise TypeError(f"Minari holds numbers and text, but {path} has other objects")
    return nest.apply(lambda leaf: leaf.tolist() if leaf.dtype.hasobject else leaf, data)
