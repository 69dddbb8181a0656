"""Noticing that the copy of an env is not where the original was.

MuJoCo, Box2D and ALE envs pickle only their constructor's arguments, and so come back fresh. A
step of such a copy does not follow from the last observation that was recorded. So whatever takes
charge of its own copying is fingerprinted before and after, and `EzPickle` never matches.
"""

from __future__ import annotations

import hashlib
import io
import os
import pickle
import threading
from collections.abc import Iterator
from typing import TypeAlias

from gymnasium.utils import EzPickle

Fingerprint: TypeAlias = dict[tuple[int, str], bytes]  # by the number of the part, and attribute

_HOOKS = frozenset({"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__deepcopy__"})
# An env must drop these to be pickled at all, and they say nothing about where it is.
_STATELESS = (type(None), type(threading.Lock()), type(threading.RLock()), io.IOBase)


def fingerprint(env: object) -> Fingerprint:
    """Digest the attributes of each part of `env` that is not simply copied as it is."""
    digests = {}
    for number, part in enumerate(filter(_copies_itself, _parts(env, set()))):
        if getattr(type(part), "__getstate__", None) is EzPickle.__getstate__:
            digests[number, ""] = _unmatchable()  # its state need not show in its attributes
            continue
        for name, value in _attributes(part).items():
            if not (isinstance(value, _STATELESS) or callable(value) or _is_wrapped(name, value)):
                digests[number, name] = _digest(value)
    return digests


def kept_its_state(copied_env: object, original: Fingerprint) -> bool:
    """Tell whether a copy is known to carry on from where its original was."""
    return not original or original.items() <= fingerprint(copied_env).items()


def _parts(env: object, seen: set[int]) -> Iterator[object]:
    """Yield an env, and all the envs inside it."""
    if id(env) in seen:
        return
    seen.add(id(env))
    yield env
    for value in _attributes(env).values():
        if isinstance(value, dict):
            value = list(value.values())
        if _is_env(value):
            yield from _parts(value, seen)
        elif isinstance(value, (list, tuple)) and value and _is_env(value[0]):
            for item in value:
                yield from _parts(item, seen)


def _attributes(part: object) -> dict[str, object]:
    try:
        return object.__getattribute__(part, "__dict__")  # past any wrapper's `__getattr__`
    except AttributeError:
        return {}


def _is_env(value: object) -> bool:
    return hasattr(type(value), "step") and hasattr(type(value), "reset")


def _is_wrapped(name: str, value: object) -> bool:
    """Tell whether this is the env inside a wrapper, which is looked at by itself."""
    return name in ("env", "venv") and _is_env(value)


def _copies_itself(part: object) -> bool:
    kinds = type(part).__mro__[:-1]  # all but `object`
    foreign = [kind for kind in kinds if not kind.__module__.startswith("envtools.")]
    return any(not _HOOKS.isdisjoint(vars(kind)) for kind in foreign)


def _digest(value: object) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True  # so that the bytes do not depend on which equal objects are identical
    try:
        pickler.dump(value)
    except Exception:  # such as a simulator's handle, which no copy can be shown to match
        return _unmatchable()
    return hashlib.sha256(file.getbuffer()).digest()


def _unmatchable() -> bytes:
    return os.urandom(16)
