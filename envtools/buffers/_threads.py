"""A lock for each buffer, which a fork cannot leave held."""

from __future__ import annotations

import os
import threading
import weakref


class Locked:
    """A base class for objects that threads may share.

    A fork waits until no other thread is inside one, so that the child's copy is whole.
    """

    def _make_lock(self) -> None:
        self._lock = threading.RLock()  # a signal handler may come in while its thread holds it
        self._change_lock = threading.Lock()
        with _registry_lock:
            _registry[id(self)] = self

    def _changing(self) -> threading.Lock:
        """Return what to hold, inside `_lock`, while steps are added or taken out."""
        if self._change_lock.locked():
            raise RuntimeError(
                "a signal handler cannot change an object that its own thread is changing; "
                "set a flag in the handler, and act on it in the loop"
            )
        return self._change_lock

    def _before_fork(self) -> None:
        """Run in the parent of a fork."""

    def _after_fork(self) -> None:
        """Run in the child of a fork."""


_registry: weakref.WeakValueDictionary[int, Locked] = weakref.WeakValueDictionary()
_registry_lock = threading.RLock()
_held_for_fork: list[Locked] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for item in list(_registry.values()):
        item._lock.acquire()
        _held_for_fork.append(item)
        item._before_fork()


def _in_parent() -> None:
    while _held_for_fork:
        _held_for_fork.pop()._lock.release()
    _registry_lock.release()


def _in_child() -> None:
    global _registry_lock
    _registry_lock = threading.RLock()
    while _held_for_fork:
        item = _held_for_fork.pop()
        item._make_lock()
        item._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
