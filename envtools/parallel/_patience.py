"""Deciding that a worker has stalled."""

from __future__ import annotations

import math
import time

CHECK_SECONDS = 0.05
_START_SECONDS = 60.0  # added to a timeout while a new interpreter imports its modules
_GAP_SECONDS = 0.5


class Patience:
    """Times one wait. Ask `spent` about every `CHECK_SECONDS`.

    A long gap between two questions hardly counts: this process was suspended, as by Ctrl-Z, and
    could not have heard from the worker.
    """

    def __init__(self, timeout: float | None, *, starting: bool = False) -> None:
        self._limit = math.inf if timeout is None else timeout + starting * _START_SECONDS
        self._starting, self._waited, self._clock = starting, 0.0, time.monotonic()

    def spent(self) -> bool:
        before, self._clock = self._clock, time.monotonic()
        self._waited += min(self._clock - before, _GAP_SECONDS)
        return self._waited >= self._limit

    def complaint(self, awaited: str) -> str:
        if self._starting:
            return f"stalled: it took over {self._limit:g} s to start"
        return f"stalled: it made no {awaited} for {self._limit:g} s"
