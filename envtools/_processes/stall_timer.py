"""Deciding that a child has stalled."""

from __future__ import annotations

import time

CHECK_SECONDS = 0.05  # how often a parent that waits looks for dead and stalled children
_START_SECONDS = 60.0  # added to a timeout while a new interpreter imports its modules
_LONGEST_GAP_SECONDS = 0.5


class StallTimer:
    """Times one request, sending included. Ask `expired` about every `CHECK_SECONDS`.

    A long gap between two questions hardly counts: this process was suspended, as by Ctrl-Z, and
    could not have heard from the child.

    Args:
        timeout: The seconds allowed, or None for no limit.
        wording: What to say of a child that is late, with `{:g}` in place of the seconds.
    """

    def __init__(self, timeout: float | None, wording: str) -> None:
        self._timeout = timeout
        self._wording = wording
        self._waited = 0.0
        self._last_asked = time.monotonic()

    @classmethod
    def for_start(cls, timeout: float | None) -> StallTimer:
        """Time the first request to a child, which also waits for its imports."""
        if timeout is not None:
            timeout += _START_SECONDS
        return cls(timeout, "stalled: it took over {:g} s to start")

    def expired(self) -> bool:
        now = time.monotonic()
        self._waited += min(now - self._last_asked, _LONGEST_GAP_SECONDS)
        self._last_asked = now
        return self._timeout is not None and self._waited >= self._timeout

    def message(self) -> str:
        return self._wording.format(self._timeout)
