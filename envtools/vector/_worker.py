"""A worker process: it holds one block of envs, and answers its parent's requests.

A request is a pickled `(method, arguments)`, and a reply a pickled `(failure, result)`. Empty
messages stand for the commonest of each: a step whose actions are in shared memory, and one whose
results all are.
"""

from __future__ import annotations

import os
import pickle
from typing import Any

import cloudpickle
from gymnasium.vector import AutoresetMode

from envtools._data import nest
from envtools._processes.channel import Channel
from envtools._processes.failure import Failure
from envtools._processes.shipping import Parcel
from envtools.vector import _shared
from envtools.vector._block import Block


class Server:
    """The methods that a request can name."""

    block: Any = None

    def build(self, parcel: Parcel, first: int, mode: AutoresetMode, memory: int, rank: int) -> Any:
        os.set_inheritable(memory, False)
        self._memory, self._cursor = memory, _shared.cursor(memory, rank)
        makers = parcel.open()
        self.block = Block(makers, first, mode, self._cursor)
        self._lanes = slice(first, first + len(makers))
        return self.block.describe()

    def attach(self, *layout: Any) -> None:
        self._arrays = nest.apply(lambda x: x[self._lanes], _shared.arrays(self._memory, *layout))
        if "obs" not in self._arrays:
            self.block.stack = list  # the parent batches them

    def reset(self, *arguments: Any) -> Any:
        obs, infos = self.block.reset(*arguments)
        return self._share(obs), infos

    def step(self, actions: Any = None) -> Any:
        shared = self._arrays
        obs, *outcome, infos, finals = self.block.step(
            shared["action"].copy() if actions is None else actions
        )
        shared["reward"][:], shared["terminated"][:], shared["truncated"][:] = outcome
        obs = self._share(obs)
        return (obs, infos, finals) if obs or infos or finals else None

    def call(self, *arguments: Any) -> Any:
        return self.block.call(*arguments)

    def set_attr(self, *arguments: Any) -> None:
        self.block.set_attr(*arguments)

    def close(self) -> None:
        if self.block is not None:
            self.block.close()

    def _share(self, obs: Any) -> list[Any]:
        """Put observations into shared memory, and return those that cannot go there."""
        if "obs" not in self._arrays:
            return obs
        nest.put(self._arrays["obs"], ..., obs)
        return []


def main(channel: Channel) -> None:
    """Serve until the parent asks to close, or is gone."""
    server, method = Server(), ""
    try:
        while method != "close":
            request = channel.receive()
            try:
                method, arguments = pickle.loads(request) if request else ("step", ())
                result = getattr(server, method)(*arguments)
                reply = b"" if result is None else cloudpickle.dumps((None, result))
            except BaseException as error:
                reply = pickle.dumps((Failure.of(error), None))
            channel.send(reply)
    except (EOFError, OSError):
        server.close()
