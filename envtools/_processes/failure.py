"""How an error travels from a worker to its parent."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from typing import NamedTuple

import cloudpickle


class WorkerError(RuntimeError):
    """A worker process raised, exited, was killed or stalled.

    The message says which, and holds the remote traceback if there is one. `__cause__` is the
    original error, if that could be pickled.

    Attributes:
        rank: The number of the worker, or None if the error is about all of them.
    """

    __module__ = "envtools.parallel"  # its public home, as tracebacks and pickles name it

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class Failure(NamedTuple):
    """What became of a worker, in words that follow its name, and the error's pickle if any."""

    what: str
    pickled: bytes = b""

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = b""
        summary = "".join(traceback.format_exception_only(error)).strip()
        remote = "".join(traceback.format_exception(error)).rstrip()
        return cls(f"raised {summary}\n\nRemote {remote}", pickled)

    def error(self, who: str, rank: int) -> WorkerError:
        error = WorkerError(f"{who} {self.what}", rank)
        with contextlib.suppress(Exception):
            error.__cause__ = pickle.loads(self.pickled)
        return error
