"""The writer and the reader of a saved `ReplayBuffer`. See `docs/replay-format.md`.

A file and a pickle hold the same header and arrays. In a file the header's `structure` is spelled
out in JSON, and in a pickle it is nests with no rows.

Kernels follow row numbers without looking, so reading checks that each is in range. A
file's checksums would reveal damage by themselves, but a pickle has none.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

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
    _check("its bounds", oldest, max(0, end - table.capacity), min(end + 1, 2**62))
    table.bounds[:] = oldest, end
    for name, array in _step_arrays(table).items():
        source.read_into(name, array)

    for name, store in _stores(ring).items():
        used = header[f"{name}/used"]
        _check(f"{name}/used", used, 0, 2**31)
        store.extend(used)
        for entry, array in _numbered(f"{name}/data", store.data, used).items():
            source.read_into(entry, array)
        free = source.array(f"{name}/free")
        _check(f"{name}/free", free, 0, used)
        _check(f"the counts of rows in {name}/free", np.bincount(free), 0, 2)
        store.release(free)  # their frames were dropped before the save

    steps = table.steps[: _written(table)]
    _check("the links between steps", steps["next"], 0, table.capacity)
    links = np.roll(steps["next"], -(oldest % table.capacity))[: end - oldest]  # oldest first
    _check("the links between steps", links + np.arange(len(links), dtype=np.int32), 0, len(links))
    _check("the steps' padding bytes", steps["blank"], 0, 1)
    _check("the steps' states", steps["state"], -1, ring.states.used)
    _check("the steps' observations", steps["obs"], 0, ring.obs.used)
    _check("the steps' next observations", steps["next_obs"], 0, ring.obs.used)
    for leaf, frames in ring.obs.images.items():
        handles = nest.leaves(ring.obs.data)[leaf][: ring.obs.used]
        # A row that an interrupted add never wrote holds 0, even if there is no frame yet.
        _check("the observations' frames", handles, 0, frames.used or 1)
        if frames.compress:
            _check("the key frames", frames.data["key"][: frames.used], 0, frames.used)

    for stream, saved in header["tails"].items():
        tails = ring.linker.streams[int(stream, 16)] = new_tails(len(saved))
        tails["last"], tails["first"], tails["position"] = np.array(saved, np.int64).T
        _check("the lanes' tails", [tails["first"], tails["last"]], -1, end)

    if ring.priorities is not None:
        mass = np.empty(_written(table))
        source.read_into("priority/0", mass)
        _check("the priorities", mass, 0, np.inf)
        dropped = np.arange(max(0, end - table.capacity), oldest, dtype=np.int64) % table.capacity
        _check("the priorities of dropped steps", mass[dropped] > 0, 0, 1)
        _check("the highest priority", header["highest_priority"], 1, np.inf)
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


def _check(what: str, values: ArrayLike, low: float, high: float) -> None:
    if np.size(values) and not (np.min(values) >= low and np.max(values) < high):
        raise ValueError(f"a number in {what} is out of range")
