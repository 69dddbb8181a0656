"""Pickling the user's functions and objects for a new interpreter, and seeding that interpreter.

Gymnasium finds envs and wrappers by name: an id in its registry, or an entry point such as
`"__main__:Maze"`. A pickle holds only the name, and a child never runs the script that gave the
name its meaning. So the registry, and the script's definitions that such names may refer to,
travel too. Each is pickled apart, as most will never be asked for. One that cannot travel becomes
a function that says why, and stops no other.
"""

from __future__ import annotations

import functools
import io
import multiprocessing
import os
import pickle
import random
import re
import shutil
import sys
import warnings
from collections import ChainMap
from multiprocessing import context, reduction, resource_tracker
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from envtools._system import PIPE_TYPES

# Text is stored as it is in a pickle, whether it was in a spec or in a function's code.
_SCRIPT_ENTRY_POINT = re.compile(rb"__main__:(\w+)")
_NO_SHARED_MEMORY = re.compile("No space left on device|</torch_")  # torch's names for its blocks
_loading = False  # this process is a child, in `Payload.load`


class Payload(NamedTuple):
    """An object for a child, with what else it takes for that to work there."""

    pickled: bytes
    handles: list[int]  # which the child must inherit
    specs: dict[str, bytes]  # Gymnasium's registry, by id
    definitions: dict[str, bytes]  # of the user's script, by name
    authkey: bytes  # so that the child may use the parent's managers and queues
    tracker: int | None  # the one of `handles` that leads to the parent's resource tracker

    def load(self) -> Any:
        """Return the object. Call this once, in the child."""
        global _loading
        if self.authkey:
            multiprocessing.current_process().authkey = self.authkey
        if self.tracker is not None:  # `multiprocessing` has no public way to join a tracker
            resource_tracker._resource_tracker._fd = self.tracker  # type: ignore[attr-defined]
        # A package that is imported later on registers the parent's ids a second time.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
        stock_ids = set(gymnasium.registry)
        _loading = True
        try:
            for name, pickled in self.definitions.items():
                setattr(sys.modules["__main__"], name, _load(f"__main__:{name}", pickled))
            # All are loaded first, since that imports modules which register ids of their own.
            loaded = {env_id: _load(env_id, pickled) for env_id, pickled in self.specs.items()}
            specs = {}
            for env_id, spec in loaded.items():
                if isinstance(spec, EnvSpec):
                    gymnasium.registry[env_id] = specs[env_id] = spec
                elif env_id in stock_ids or env_id not in gymnasium.registry:
                    # A stock env must not pass for the one that the script put in its place.
                    gymnasium.registry[env_id] = EnvSpec(env_id, entry_point=spec)
            # Last, since a script's class is defined anew by each pickle that holds it, and this
            # one shares its globals with the user's functions.
            content = pickle.loads(self.pickled)
            gymnasium.registry.update(specs)  # the script's spec wins over that of a module
            return content
        finally:
            _loading = False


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
    if _loading:  # each new worker would import that module too, without end
        raise RuntimeError(
            "a worker imported a module that starts workers as it is imported; "
            "move that call into a function"
        )
    spawner = _Spawner()
    reducers = {}
    if local:
        for kind, reducer in reduction.ForkingPickler(io.BytesIO()).dispatch_table.items():
            if share_tensors or not kind.__module__.startswith("torch"):
                reducers[kind] = reducer
        reducers |= dict.fromkeys(PIPE_TYPES, spawner.reduce_pipe)
    table = ChainMap(cloudpickle.Pickler.dispatch_table, reducers)

    class Pickler(cloudpickle.Pickler):
        dispatch_table = table

    file = io.BytesIO()
    context.set_spawning_popen(spawner if local else None)  # type: ignore[arg-type]
    try:
        Pickler(file).dump(content)
    except Exception as error:
        if _NO_SHARED_MEMORY.search(str(error)):
            raise OSError(f"{name} could not be shared: {error}.{_shared_memory_size()}") from error
        raise TypeError(
            f"{name} must be picklable to reach a worker, but: {error}. "
            "Create such things inside the function"
        ) from error
    finally:
        context.set_spawning_popen(None)
    authkey = bytes(multiprocessing.current_process().authkey) if local else b""
    # A tracker of the child's own would delete each `SharedMemory` that the child had attached to.
    # A tracker is a process that stays, so none is started for a program without such memory.
    tracker = None
    if local and os.name == "posix" and "multiprocessing.shared_memory" in sys.modules:
        tracker = spawner.duplicate_for_child(resource_tracker.getfd())  # type: ignore[arg-type]
    pickled = file.getvalue()
    specs = {env_id: _dump(env_id, spec) for env_id, spec in gymnasium.registry.items()}
    definitions = _script_definitions([pickled, *specs.values()])
    return Payload(pickled, spawner.handles, specs, definitions, authkey, tracker)


def _shared_memory_size() -> str:
    """Say how much shared memory there is and how to get more, where the system shows that."""
    if not os.path.isdir("/dev/shm"):
        return ""
    total, _, free = shutil.disk_usage("/dev/shm")
    return (
        f" Shared tensors lie in /dev/shm, whose size is {total / 2**20:.0f} MiB, with "
        f"{free / 2**20:.0f} MiB free. If that is too little, enlarge it, as with Docker's "
        "--shm-size"
    )


def _script_definitions(pickles: list[bytes]) -> dict[str, bytes]:
    """Pickle whatever an entry point in `pickles` may ask of the user's script, by its name."""
    script = dict(vars(sys.modules["__main__"]))
    definitions = {}
    # An env's own spec names its wrappers, so any of the script's env classes may be asked for.
    for name, value in script.items():
        is_env = isinstance(value, type) and gymnasium.Env in getattr(value, "__mro__", ())
        if is_env and value.__module__ == "__main__":
            definitions[name] = _dump(f"__main__:{name}", value)
    unsearched = [*pickles, *definitions.values()]
    while unsearched:
        for name in map(bytes.decode, _SCRIPT_ENTRY_POINT.findall(unsearched.pop())):
            if name in script and name not in definitions:
                definitions[name] = _dump(f"__main__:{name}", script[name])
                unsearched.append(definitions[name])
    return definitions


def _dump(name: str, value: object) -> bytes:
    """Pickle `value`, or else a function that says why it could not come."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        return pickle.dumps(functools.partial(_refuse, name, repr(error)))


def _load(name: str, pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        return functools.partial(_refuse, name, repr(error))


def _refuse(name: str, reason: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError(
        f"{name} must be picklable to reach a worker, but: {reason}. Create such things inside "
        "the env, or define it in a module that the worker can import"
    )


class _Inherited(int):
    """A descriptor that has the same number in the child."""

    def detach(self) -> int:
        return int(self)


class _Spawner:
    """What `multiprocessing`'s reducers ask for while the arguments of a process are pickled."""

    DupFd = _Inherited

    def __init__(self) -> None:
        self.handles: list[int] = []

    def duplicate_for_child(self, handle: int) -> int:
        self.handles.append(handle)
        return handle

    def reduce_pipe(self, pipe: Any) -> tuple[type, tuple[int, bool, bool]]:
        return type(pipe), (self.duplicate_for_child(pipe.fileno()), pipe.readable, pipe.writable)


def seed_for(seed: int | None, *key: int) -> int:
    """Derive a 31-bit seed. Vector envs add the lane to it, so `seed + rank` would repeat."""
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 1)


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and, if it is loaded, torch."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
