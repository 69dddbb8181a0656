"""What the buffers check before they take anything in."""

from __future__ import annotations

from typing import Any

import numpy as np

from envtools._data import checks, nest
from envtools._data.chunk import Chunk
from envtools._data.nest import Nest
from envtools._data.spec import ArraySpec, DictSpec, ObjectSpec, Spec, TupleSpec, spec_of

Outcome = tuple[float, bool, bool, bool]  # reward, terminated, truncated, reset

_FLAGS = (bool, np.bool_)
_REWARDS = (float, np.float64, np.float32, int)


def stored_fields(chunk: Chunk) -> dict[str, Nest]:
    """Return the fields whose layout is up to the user."""
    return {"obs": chunk.obs, "action": chunk.action, "extras": chunk.extras}


class Layout:
    """The structure, shapes and dtypes of a buffer's first step, which all others must have.

    Attributes:
        empty: `obs`, `action` and `extras`, with no rows.
    """

    def __init__(self, empty: dict[str, Nest]) -> None:
        self.empty = empty
        self._layout = nest.layout(empty, 1)
        self.obs = _step_spec("obs", empty["obs"])
        self.next_obs = _step_spec("next_obs", empty["obs"])
        self.action = _step_spec("action", empty["action"])
        self.extras = _step_spec("extras", empty["extras"])

    @classmethod
    def of_chunk(cls, chunk: Chunk) -> Layout:
        return cls(nest.take_cells(stored_fields(chunk), np.arange(0)))

    @classmethod
    def of_step(cls, obs: Any, action: Any, extras: Any) -> Layout:
        if extras is not None and not hasattr(extras, "keys"):
            raise TypeError(f"extras must be a dict, got {checks.brief(extras)}")
        step = {"obs": obs, "action": action, "extras": extras or {}}
        return cls({name: spec_of(name, value, ()).zeros(0) for name, value in step.items()})

    def check(self, chunk: Chunk) -> None:
        fields = stored_fields(chunk)
        found = nest.layout(fields, 2)
        if found != self._layout:
            name = next(name for name in fields if found[name] != self._layout[name])
            raise ValueError(
                f"the chunk's {name} must be like the buffer's earlier data, "
                f"{nest.describe(self.empty[name], 1)}, got {nest.describe(fields[name], 2)}"
            )


def _step_spec(name: str, empty: Nest) -> Spec:
    if isinstance(empty, dict):
        return DictSpec(name, {k: _step_spec(f"{name}[{k!r}]", v) for k, v in empty.items()})
    if isinstance(empty, tuple):
        items = [_step_spec(f"{name}[{i}]", item) for i, item in enumerate(empty)]
        return TupleSpec(name, items, type(empty))
    if empty.dtype.hasobject:
        return ObjectSpec(name, ())
    return ArraySpec(name, (), empty.shape[1:], empty.dtype)


def one_outcome(reward: Any, terminated: Any, truncated: Any, reset: Any) -> Outcome:
    """Check the scalars that `add_step` takes, and refuse a vector env's batch."""
    if not (
        type(reward) in _REWARDS
        and type(terminated) in _FLAGS
        and type(truncated) in _FLAGS
        and type(reset) in _FLAGS
    ):
        given = {"reward": reward, "terminated": terminated, "truncated": truncated, "reset": reset}
        for name, value in given.items():
            array = checks.numeric(name, value)
            if array.ndim:
                raise ValueError(
                    f"add_step takes one environment's step, but {name} has shape {array.shape}. "
                    "A batch could hold autoreset filler, so record a vector env with "
                    "VectorRecordChunks(envs, 1, on_chunk=buffer.add)"
                )
            given[name] = array if name == "reward" else checks.flags(name, array, ())
        reward, terminated, truncated, reset = given.values()
    return float(reward), bool(terminated), bool(truncated), bool(reset)
