"""Each lane's discounted sum of its episode's rewards so far, whose spread scales the rewards."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from envtools._data.assembly import origin_of
from envtools._data.chunk import Chunk
from envtools._table import plans
from envtools._table.link import Linker
from envtools._table.table import STEP, Column, StepTable

# A loaded state cannot tell a stream that ended with its run from one that will carry on, as after
# a pickle. So a stream is forgotten once it has sent nothing through this many resumptions.
_MAX_SILENCE = 10


class RunningReturns(NamedTuple):
    """The return at each step of a table that holds only flags and links. It is never changed.

    Attributes:
        silence: For a stream, how often the run has been resumed since its latest chunk.
        just_loaded: The next chunk is the first of a resumed run.
    """

    linker: Linker
    returns: np.ndarray
    silence: dict[int, int]
    just_loaded: bool = False

    @classmethod
    def empty(cls) -> RunningReturns:
        return cls(Linker(_table(0, 0)), np.zeros(0), {})

    def after(self, chunk: Chunk, gamma: float) -> tuple[RunningReturns, np.ndarray]:
        """Take in a checked chunk. Return the new state, and the returns at the valid rows."""
        latest = np.sort(self.linker.open_runs()["last"])
        rewards = chunk.reward[chunk.valid]
        linker = self.linker.moved(_table(len(latest), len(rewards)), latest)
        silence = self._silence_after(origin_of(chunk).stream)
        for stream, resumptions in silence.items():
            if resumptions > _MAX_SILENCE:
                linker.streams.pop(stream, None)
        no_obs = np.zeros(chunk.valid.size, np.int32)
        linker.link_chunk(chunk, no_obs, no_obs)
        if origin_of(chunk).last:
            linker.end_lanes(origin_of(chunk))
        returns = np.concatenate([self.returns[latest], rewards], dtype=np.float64)
        plans.add_earlier_returns(linker.table, gamma, returns)
        return RunningReturns(linker, returns, silence), returns[len(latest) :]

    def _silence_after(self, heard: int) -> dict[int, int]:
        return {
            stream: self.silence.get(stream, 0) + self.just_loaded
            for stream in self.linker.streams
            if stream != heard
        }

    def to_plain(self) -> list[dict[str, object]]:
        """List the lanes that are in mid-episode."""
        return [
            {
                "stream": hex(stream),
                "lane": lane,
                "position": int(tail.position),
                "return": float(self.returns[tail.last]),
                "silence": self.silence.get(stream, 0),
            }
            for stream, tails in self.linker.streams.items()
            for lane, tail in enumerate(tails)
            if tail.length
        ]

    @classmethod
    def from_plain(cls, saved: list[dict[str, Any]]) -> RunningReturns:
        linker = Linker(_table(len(saved), 0))
        silence = {}
        for row, entry in enumerate(saved):
            stream = int(entry["stream"], 16)
            linker.resume_lane(stream, entry["lane"], entry["position"], row)
            silence[stream] = int(entry.get("silence", 0))
        returns = np.array([float(entry["return"]) for entry in saved])
        return cls(linker, returns, silence, just_loaded=True)


def _table(open_steps: int, room: int) -> StepTable:
    """Make a table that begins with steps which have no flag, and so can be carried on."""
    table = StepTable(np.zeros(open_steps + room + 1, STEP), Column(()), (), {})
    table.bounds[1] = open_steps
    return table
