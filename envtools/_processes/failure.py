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

    Args:
        message: What went wrong, and where.
        rank: The worker that it is about, if there is one.

    Attributes:
        rank: The number of the worker, or None if the error is about all of them.
    """

    __module__ = "envtools.parallel"  # for pickles; those of release 0.2.0 name this file

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class Failure(NamedTuple):
    """Why a request has no result."""

    what: str  # words that follow the worker's name, such as "exited with code 3"
    pickled_error: bytes = b""  # what it raised, if that could be pickled
    lost: bool = True  # the worker is dead or stuck, and can take no more requests

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        """Describe an error that a worker raised, and survived."""
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = b""
        summary = "".join(traceback.format_exception_only(error)).strip()
        remote = "".join(traceback.format_exception(error)).rstrip()
        return cls(f"raised {summary}\n\nRemote {remote}", pickled, lost=False)

    def error(self, who: str, rank: int) -> WorkerError:
        """Make the error for the user. `who` is a name such as "actor 3"."""
        error = WorkerError(f"{who} {self.what}", rank)
        with contextlib.suppress(Exception):
            error.__cause__ = pickle.loads(self.pickled_error)
        return error
