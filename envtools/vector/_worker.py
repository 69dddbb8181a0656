"""A worker process: it holds one block of envs, and answers its parent's requests.

A request is a pickled `(method, arguments)`, and a reply a pickled `(failure, result)`. Empty
messages stand for the commonest of each: a step whose actions are in shared memory, and one whose
results all are.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import sys
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.vector import AutoresetMode

from envtools._data import nest
from envtools.vector import _shared
from envtools.vector._block import Block


class Server:
    """The methods that a request can name."""

    def __init__(self, memory: int, rank: int) -> None:
        self._memory, self._cursor = memory, _shared.cursor(memory, rank)
        self.block: Any = None

    def build(
        self, factories: bytes, first: int, mode: AutoresetMode, specs: dict[str, bytes]
    ) -> Any:
        # A package that is imported later on registers the parent's ids a second time.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
        makers = pickle.loads(factories)  # first, as the modules that this imports may register ids
        for env_id, spec in specs.items():
            with contextlib.suppress(Exception):  # most of these ids will never be asked for
                gymnasium.registry[env_id] = pickle.loads(spec)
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


def main() -> None:
    """Serve until the parent asks to close, or is gone."""
    pipe, memory, rank = map(int, sys.argv[1:4])
    for descriptor in (pipe, memory):
        os.set_inheritable(descriptor, False)
    with contextlib.suppress(Exception):  # there may be no stderr
        faulthandler.enable()
    server, connection, method = Server(memory, rank), Connection(pipe), ""
    try:
        while method != "close":
            request = connection.recv_bytes()
            try:
                method, arguments = pickle.loads(request) if request else ("step", ())
                result = getattr(server, method)(*arguments)
                reply = b"" if result is None else cloudpickle.dumps((None, result))
            except BaseException as error:
                reply = pickle.dumps((_describe(error), None))
            connection.send_bytes(reply)
    except (EOFError, OSError):
        server.close()


def _describe(error: BaseException) -> tuple[str, str, bytes]:
    """Return an error's last line, its traceback, and its pickle if it has one."""
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = b""
    summary = "".join(traceback.format_exception_only(error)).strip()
    return summary, "".join(traceback.format_exception(error)), pickled
