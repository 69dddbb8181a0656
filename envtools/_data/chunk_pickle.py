"""The pickle of a `Chunk`: a dict of arrays, tuples and numbers, which names no private class.

Version 1 has the public fields under their names, and:

    _successors    (slot [T, N] int32, values [K, ...]): `next_obs`, where its slot is not -1
    _next_states   the same for the states that followed, or None
    _origin        (stream, lanes [N], position [N], last)
    after_hole     [N] bool. It is optional, like `index` and `weight`
    overlapping    True on overlapping windows, and otherwise left out
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from envtools._data.boundary import Origin
from envtools._data.pickling import check_version
from envtools._data.sparse import Sparse

if TYPE_CHECKING:
    from envtools._data.chunk import Chunk

_VERSION = 1
_AS_THEY_ARE = (
    "obs", "action", "reward", "terminated", "truncated", "reset", "valid", "extras", "state"
)  # fmt: skip


def write(chunk: Chunk[Any]) -> dict[str, Any]:
    """Return what is pickled for a chunk."""
    saved: dict[str, Any] = {"version": _VERSION}
    for name in (*_AS_THEY_ARE, "index", "weight"):
        saved[name] = getattr(chunk, name)
    saved["_successors"] = (chunk._successors.slot, chunk._successors.values)
    saved["_next_states"] = None
    if chunk._next_states is not None:
        saved["_next_states"] = (chunk._next_states.slot, chunk._next_states.values)
    origin = chunk._origin
    saved["_origin"] = (origin.stream, origin.lanes, origin.position, origin.last)
    if origin.after_hole is not None:
        saved["after_hole"] = origin.after_hole
    if origin.overlapping:
        saved["overlapping"] = True
    return saved


def read(saved: dict[str, Any]) -> dict[str, Any]:
    """Return a chunk's fields, from the result of `write` in this release or an earlier one."""
    check_version("this pickle of a Chunk", saved["version"], _VERSION)
    fields = {name: saved[name] for name in _AS_THEY_ARE}
    fields["index"] = saved.get("index")
    fields["weight"] = saved.get("weight")
    fields["_successors"] = Sparse(*saved["_successors"])
    fields["_next_states"] = None
    if saved["_next_states"] is not None:
        fields["_next_states"] = Sparse(*saved["_next_states"])
    stream, lanes, position, last = saved["_origin"]
    fields["_origin"] = Origin(
        stream, lanes, position, last, saved.get("after_hole"), saved.get("overlapping", False)
    )
    return fields
