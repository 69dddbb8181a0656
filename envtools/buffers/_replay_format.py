"""The writer and the reader of a saved `ReplayBuffer`. See `docs/replay-format.md`.

A file and a pickle hold the same header and arrays. In a file the header's `structure` is spelled
out in JSON, and in a pickle it is nests with no rows.

Kernels follow row numbers without looking, so reading checks that each is in range.
"""

from __future__ import annotations

import numpy as np

from envtools._data import nest
from envtools._data.nest import Nest
from envtools._table.link import new_tails
from envtools._table.schema import Schema
from envtools._table.table import StepTable
from envtools.buffers import _archive
from envtools.buffers._archive import Contents, Header
from envtools.buffers._observations import RowStore
from envtools.buffers._ring import Ring, Settings

VERSION = 2  # the newest. Only a file that holds text needs it, and all else is written as 1
_STEPS_AT_ONCE = 2**16  # checked


def write(
    settings: Settings, rng: np.random.Generator, seeded: bool, ring: Ring | None
) -> Contents:
    """List what is saved, without copying it. The open episode of `add_step` is left out."""
    header: Header = {
        "version": 1,
        "settings": settings._asdict(),
        "structure": None,
        "generator": rng.bit_generator.state,
        "seeded": seeded,
    }
    contents = Contents(header, {})
    if ring is None:
        return contents
    table = ring.table
    header["structure"] = ring.schema.structure
    header["bounds"] = table.bounds.tolist()
    header["tails"] = {
        hex(stream): _saved_tails(table, tails)
        for stream, tails in ring.linker.live_streams().items()
    }
    contents.arrays.update(_step_arrays(table))
    for name, store in _stores(ring).items():
        header[f"{name}/used"] = store.used
        contents.arrays[f"{name}/free"] = store.stack[: store.spare]
        contents.arrays.update(_numbered(f"{name}/data", store.data, store.used))
    if ring.priorities is not None:
        contents.arrays["priority/0"] = ring.priorities.sampler().masses[: _written(table)]
        header["highest_priority"] = ring.priorities.highest
    return contents


def prepare_file(contents: Contents, ring: Ring) -> None:
    """Turn the result of `write` into what a file holds, or refuse data that none can."""
    data = {
        "obs": nest.view(ring.obs.data, slice(ring.obs.used)),
        "action": nest.view(ring.table.action, slice(_written(ring.table))),
        "extras": nest.view(ring.table.extras, slice(_written(ring.table))),
        "state": nest.view(ring.states.data, slice(ring.states.used)),
    }
    for name, rows in data.items():
        _archive.refuse_unsavable(rows, name)
    header = contents.header
    header["structure"] = _archive.encode(header["structure"])
    text = [
        name
        for name, array in contents.arrays.items()
        if array.dtype.hasobject and not name.startswith("frames/")
    ]
    if text:
        header.update(version=2, text=text)


def read(source: Contents, settings: Settings, structure: dict[str, Nest]) -> Ring:
    """Rebuild a buffer's ring, and raise if any row number in it is out of range."""
    header = source.header
    ring = Ring(settings, Schema(**structure), check_memory=False)  # it may never fill
    table = ring.table
    oldest, end = header["bounds"]
    _expect(0 <= oldest <= end <= min(oldest + table.capacity, 2**62), "its bounds")
    table.bounds[:] = oldest, end
    for name, array in _step_arrays(table).items():
        source.read_into(name, array)

    for name, store in _stores(ring).items():
        used = header[f"{name}/used"]
        _expect(0 <= used < 2**31, f"{name}/used")
        store.extend(used)
        for entry, array in _numbered(f"{name}/data", store.data, used).items():
            source.read_into(entry, array)
        free = source.array(f"{name}/free", np.dtype(np.int32))
        _expect(_within(free, 0, used) and len(np.unique(free)) == len(free), f"{name}/free")
        store.release(free)  # their frames were dropped before the save
    for start in range(oldest, end, _STEPS_AT_ONCE):
        _check_steps(ring, np.arange(start, min(start + _STEPS_AT_ONCE, end), dtype=np.int64))

    for stream, saved in header["tails"].items():
        tails = ring.linker.streams[int(stream, 16)] = new_tails(len(saved))
        tails["last"], tails["first"], tails["position"] = np.array(saved, np.int64).T
        _expect(_within(tails["last"], -1, end), "the lanes' last steps")
        _expect(_within(tails["first"], -1, end), "the episodes' first steps")

    if ring.priorities is not None:
        mass = np.empty(_written(table))
        source.read_into("priority/0", mass)
        dropped = np.arange(max(0, end - table.capacity), oldest, dtype=np.int64) % table.capacity
        _expect(_within(mass, 0, np.inf) and not mass[dropped].any(), "the priorities")
        _expect(1 <= header["highest_priority"] < np.inf, "the highest priority")
        ring.priorities.restore(mass, header["highest_priority"])
    return ring


def _written(table: StepTable) -> int:
    """Count the rows that have ever held a step."""
    return min(table.end, table.capacity)


def _numbered(name: str, data: Nest, rows: int) -> dict[str, np.ndarray]:
    """View the first rows of each leaf, under the name of its entry."""
    return {f"{name}/{i}": leaf[:rows] for i, leaf in enumerate(nest.leaves(data))}


def _step_arrays(table: StepTable) -> dict[str, np.ndarray]:
    rows = _written(table)
    steps = _numbered("steps", table.steps.view(np.uint8).reshape(table.capacity, -1), rows)
    return steps | _numbered("action", table.action, rows) | _numbered("extras", table.extras, rows)


def _stores(ring: Ring) -> dict[str, RowStore]:
    frames = {f"frames/{i}": image for i, image in enumerate(ring.obs.images.values())}
    return {"obs": ring.obs, **frames, "state": ring.states}


def _saved_tails(table: StepTable, tails: np.ndarray) -> list[list[int]]:
    """Each lane's last step, its episode's first step or -1 if that was missed, and position."""
    first = tails["first"]
    began = (first >= table.oldest) & table.field("reset", first)
    # No chunk begins at -1, so none is joined to steps that came twice.
    position = np.where(tails["position"] == tails["repeated_to"], -1, tails["position"])
    return np.stack([tails["last"], np.where(began, first, -1), position], 1).tolist()


def _check_steps(ring: Ring, index: np.ndarray) -> None:
    table = ring.table
    steps = table.steps[index % table.capacity]
    _expect(_within(steps["next"], 0, table.end - index), "the links between steps")
    _expect(_within(steps["state"], -1, ring.states.used), "the steps' states")
    _expect(not steps["blank"].any(), "the steps' padding bytes")
    rows = np.concatenate([steps["obs"], steps["next_obs"]])
    _expect(_within(rows, 0, ring.obs.used), "the steps' observations")
    for leaf, frames in ring.obs.images.items():
        handles = nest.leaves(ring.obs.data)[leaf][rows]
        _expect(_within(handles, 0, frames.used), "the observations' frames")
        if frames.compress:
            _expect(_within(frames.data["key"][handles], 0, frames.used), "the key frames")


def _within(values: np.ndarray, low: int, high: float | np.ndarray) -> bool:
    return bool(((values >= low) & (values < high)).all())


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"a number in {what} is out of range")
