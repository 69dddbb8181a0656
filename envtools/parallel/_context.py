"""A worker's side of `run_workers`.

Each message to the parent is a pickled `(kind, value)`. The parent answers a claim, and the first
message, "ready", once every worker has sent it.
"""

from __future__ import annotations

import pickle
import threading

import cloudpickle

from envtools._data import checks
from envtools._processes.channel import Channel
from envtools._processes.failure import Failure
from envtools.parallel._setup import seed_everything


class WorkerContext:
    """The first argument of a function that `run_workers` runs.

    Attributes:
        rank: This worker's number, from 0.
        seed: This worker's own seed. Python's and NumPy's global generators have it, and so has
            torch's, unless torch is first imported inside the function.
        steps: The steps granted to all workers, as of this worker's latest claim.
    """

    def __init__(self, channel: Channel, rank: int, seed: int) -> None:
        self.rank, self.seed, self.steps = rank, seed, 0
        self._channel, self._lock = channel, threading.Lock()

    def claim(self, k: int) -> int:
        """Ask for `k` steps of the shared budget, and return how many are granted.

        That is fewer at the end, and 0 once the budget is spent or the run is being stopped.
        """
        request = pickle.dumps(("claim", checks.integer("k", k)))
        with self._lock:
            try:
                self._channel.send(request)
                granted, self.steps = pickle.loads(self._channel.receive())
            except (EOFError, OSError):
                return 0
        return granted


def main(channel: Channel) -> None:
    """Load the function, wait for the other workers, run it, and send back what came of it."""
    parcel, rank, seed = pickle.loads(channel.receive())
    try:
        fn, args = parcel.open()
        seed_everything(seed)
        channel.send(pickle.dumps(("ready", None)))
        channel.receive()
        result = fn(WorkerContext(channel, rank, seed), *args)
        message = pickle.dumps(("result", cloudpickle.dumps(result)))
    except BaseException as error:
        message = pickle.dumps(("failure", Failure.of(error)))
    channel.send(message)
