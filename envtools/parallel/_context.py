"""A worker's side of `run_workers`.

The parent sends `build`, and `run` once every worker is built. A claim answers the open request
early, and the parent's grant is the next one. So the function's result answers the last grant:

    run -> claim, grant -> claim, ..., grant -> Finished
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from envtools._data import checks
from envtools._processes import protocol
from envtools._processes.channel import Channel
from envtools._processes.seeding import seed_everything
from envtools._processes.serialization import Payload


class Finished(NamedTuple):
    """A worker's last reply. All earlier ones are claims, which are plain numbers of steps."""

    result: Any


class WorkerContext:
    """The first argument of a function that `run_workers` runs.

    Attributes:
        rank: This worker's number, from 0.
        seed: This worker's own seed. Python's and NumPy's global generators have it, and so has
            torch's, unless torch is first imported inside the function.
        steps: The steps granted to all workers, as of this worker's latest claim.
    """

    def __init__(self, channel: Channel, rank: int, seed: int) -> None:
        self.rank = rank
        self.seed = seed
        self.steps = 0
        self._channel = channel
        self._lock = threading.Lock()
        self._finished = False

    def claim(self, k: int) -> int:
        """Ask for steps of the shared budget.

        Args:
            k: How many steps this worker would take next.

        Returns:
            How many are granted: fewer at the end, and 0 once the budget is spent or the run is
            being stopped.
        """
        claim = protocol.encode_reply(checks.integer("k", k))
        with self._lock:
            if self._finished:
                return 0
            try:
                self._channel.send(claim)
                _, grant = protocol.decode_request(self._channel.receive())
            except (EOFError, OSError):
                return 0
            granted, self.steps = grant
        return granted

    def _finish(self) -> None:
        """Give the channel back, even if the function has left a thread that still claims."""
        with self._lock:
            self._finished = True


class FunctionRunner:
    """The handler that runs the user's function."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def build(self, payload: Payload, rank: int, seed: int) -> None:
        self._fn, self._args = payload.load()
        self._context = WorkerContext(self._channel, rank, seed)
        seed_everything(seed)

    def run(self) -> Finished:
        try:
            return Finished(self._fn(self._context, *self._args))
        finally:
            self._context._finish()

    def close(self) -> None:
        """Do nothing: the function closes what it opens."""


def main(channel: Channel) -> None:
    protocol.serve(channel, FunctionRunner(channel))
