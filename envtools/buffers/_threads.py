"""One lock for each object that threads may share, and a new one in each forked child."""

from __future__ import annotations

import os
import threading

# How many forks each ancestor of this process had made when it forked the next, and last how many
# this one has made. Its length tells a child from its parent, at less cost than `os.getpid`, and
# its numbers tell one child from another in a way that repeats from run to run.
_forks = [0]


def _count_fork() -> None:
    _forks[-1] += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=lambda: _forks.append(0))


class Locked:
    """A base class whose methods hold `self._lock` while they use the object.

    The lock is re-entrant, so that a signal handler can save in the middle of a call. A fork does
    not wait for it. Either of them sees the object as Ctrl-C would have left it, so a subclass has
    one thing to ensure: its data is right between any two statements.
    """

    def __init__(self) -> None:
        self._locks = {len(_forks): threading.RLock()}  # by the depth of the process
        self._forks_at_start = _forks.copy()

    @property
    def _lock(self) -> threading.RLock:
        """This process's lock. The parent's may be held by a thread that the child lacks."""
        depth = len(_forks)
        if depth not in self._locks:
            lock = threading.RLock()
            with lock:
                if self._locks.setdefault(depth, lock) is lock:  # of two threads, one comes first
                    *ancestors, start = self._forks_at_start
                    first, *later = _forks[len(ancestors) : -1]
                    self._after_fork((first - start, *later))
        return self._locks[depth]

    def _after_fork(self, child: tuple[int, ...]) -> None:
        """Run before the object's first use in a forked child.

        `child` is `(2,)` in the second child since the object was made, and `(2, 1)` in its first.
        """
