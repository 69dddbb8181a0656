"""Spreading workers over the cores, when there is exactly one core for each.

The parent and its workers all stay awake between quick steps. To Linux, two workers on one core
and the waiting parent on another look as well balanced as anything else, so it leaves them there,
and every step takes twice as long. Each worker therefore goes to a core of its own now and then.
It is not pinned: the system may move it again, and whatever an env starts may use every core.
"""

from __future__ import annotations

import contextlib
import os
import time

_RETURN_SECONDS = 0.01


class HomeCore:
    """The core of worker `rank`, out of so many `workers`."""

    def __init__(self, rank: int, workers: int) -> None:
        self._rank = rank
        self._workers = workers
        self._due = 0.0

    def return_if_due(self) -> None:
        """Move the calling thread to the core, unless that was done a moment ago."""
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + _RETURN_SECONDS
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            cores = sorted(os.sched_getaffinity(0))
            if len(cores) == self._workers:
                os.sched_setaffinity(0, [cores[self._rank]])
                os.sched_setaffinity(0, cores)
