"""Pickling the user's functions and objects for a new interpreter."""

from __future__ import annotations

import io
import multiprocessing
import os
import pickle
import sys
import warnings
from collections import ChainMap
from multiprocessing import context, reduction
from typing import Any, NamedTuple

import cloudpickle
import gymnasium

from envtools._processes.registrations import Registrations, is_stand_in

_loading = False


class Payload(NamedTuple):
    """An object for a child, with what else it takes for that to work there."""

    pickled: bytes
    descriptors: list[int]  # which the child must inherit
    registrations: Registrations  # so that the ids and entry points of the user's script work
    import_paths: list[str]  # the parent's `sys.path`, which a Ray actor does not start with
    authkey: bytes  # so that it may use the parent's managers and queues

    def load(self) -> Any:
        """Return the object. Call this once, in the child."""
        global _loading
        if self.authkey:
            multiprocessing.current_process().authkey = self.authkey
        for descriptor in self.descriptors:
            os.set_inheritable(descriptor, False)
        # A package that is imported later on registers the parent's ids a second time.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
        sys.path += [path for path in self.import_paths if path not in sys.path]
        _loading = True
        try:
            self.registrations.install()
            registered = dict(gymnasium.registry)
            # Last, since a script's class is defined anew by each pickle that holds it, and this
            # one shares its globals with the user's functions.
            content = pickle.loads(self.pickled)
            for env_id, spec in registered.items():
                if not is_stand_in(spec):  # the script's spec wins over that of a module
                    gymnasium.registry[env_id] = spec
        finally:
            _loading = False
        return content


def refuse_while_loading() -> None:
    """Stop a module that starts workers when it is imported from doing so without end."""
    if _loading:
        raise RuntimeError(
            "a worker imported a module that starts workers as it is imported; "
            "move that call into a function"
        )


def serialize(
    name: str, content: object, *, local: bool = True, share_tensors: bool = False
) -> Payload:
    """Pickle `content` for one child. Lambdas, and the classes of a script or notebook, work.

    Args:
        name: What to call `content` in an error.
        content: The object.
        local: The child is on this machine, so `content` may hold the queues, locks and values of
            `multiprocessing`'s spawn context.
        share_tensors: Move torch tensors into shared memory, rather than copy them.
    """
    reducers = {}
    if local:
        for kind, reducer in reduction.ForkingPickler(io.BytesIO()).dispatch_table.items():
            if share_tensors or not kind.__module__.startswith("torch"):
                reducers[kind] = reducer
    table = ChainMap(cloudpickle.Pickler.dispatch_table, reducers)

    class Pickler(cloudpickle.Pickler):
        dispatch_table = table

    file = io.BytesIO()
    spawner = _Spawner()
    context.set_spawning_popen(spawner if local else None)  # type: ignore[arg-type]
    try:
        Pickler(file).dump(content)
    except Exception as error:
        raise TypeError(
            f"{name} must be picklable to reach a worker, but: {error}. "
            "Create such things inside the function"
        ) from error
    finally:
        context.set_spawning_popen(None)
    authkey = bytes(multiprocessing.current_process().authkey) if local else b""
    pickled = file.getvalue()
    registrations = Registrations.collect(pickled)
    return Payload(pickled, spawner.descriptors, registrations, list(map(str, sys.path)), authkey)


class _Inherited(int):
    """A descriptor that has the same number in the child."""

    def detach(self) -> int:
        return int(self)


class _Spawner:
    """What `multiprocessing`'s reducers ask for while the arguments of a process are pickled."""

    DupFd = _Inherited

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(descriptor)
        return descriptor
