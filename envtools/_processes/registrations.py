"""Carrying what a script has registered with Gymnasium into a new interpreter.

Gymnasium finds envs and wrappers by name: an id in its registry, or an entry point such as
`"__main__:Maze"`. A pickle holds only the name, and a child never runs the script that gave the
name its meaning. So the registry, and the script's definitions that such names may refer to, travel
too. Each is pickled apart, as most will never be asked for, and one that fails must stop no other.
"""

from __future__ import annotations

import functools
import pickle
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec

# Text is stored as it is in a pickle, whether it was in a spec or in a function's code.
_SCRIPT_ENTRY_POINT = re.compile(rb"__main__:(\w+)")


class Registrations(NamedTuple):
    """The pickles of the registry's specs by id, and of the script's definitions by name."""

    specs: dict[str, bytes]
    definitions: dict[str, bytes]

    @classmethod
    def collect(cls, pickled_content: bytes) -> Registrations:
        """Gather them in the parent, for a child that is to run `pickled_content`."""
        specs = {env_id: _dump(env_id, spec) for env_id, spec in gymnasium.registry.items()}
        script = vars(sys.modules["__main__"])
        # An env's own spec names its wrappers, so any of the script's may be asked for.
        wanted = {name for name, value in list(script.items()) if _is_script_env_class(value)}
        wanted |= _entry_point_names([pickled_content, *specs.values()])
        definitions: dict[str, bytes] = {}
        while wanted := (wanted & script.keys()) - definitions.keys():
            found = {name: _dump(f"__main__:{name}", script[name]) for name in sorted(wanted)}
            definitions.update(found)
            wanted = _entry_point_names(found.values())
        return cls(specs, definitions)

    def install(self) -> None:
        """Make the names work in the child."""
        stock_ids = set(gymnasium.registry)
        for name, pickled in self.definitions.items():
            setattr(sys.modules["__main__"], name, _load(f"__main__:{name}", pickled))
        # All are loaded first, since that imports modules which register ids of their own.
        specs = {env_id: _load(env_id, pickled) for env_id, pickled in self.specs.items()}
        for env_id, spec in specs.items():
            if isinstance(spec, EnvSpec):
                gymnasium.registry[env_id] = spec
            elif env_id in stock_ids or env_id not in gymnasium.registry:
                # A stock env must not pass for the one that the script put in its place.
                gymnasium.registry[env_id] = EnvSpec(env_id, entry_point=spec)


def is_stand_in(spec: EnvSpec) -> bool:
    """Tell whether `spec` only says why the parent's could not come."""
    return getattr(spec.entry_point, "func", None) is _refuse


def _is_script_env_class(value: object) -> bool:
    if not isinstance(value, type):
        return False
    return gymnasium.Env in getattr(value, "__mro__", ()) and value.__module__ == "__main__"


def _entry_point_names(pickles: Iterable[bytes]) -> set[str]:
    return {name.decode() for pickled in pickles for name in _SCRIPT_ENTRY_POINT.findall(pickled)}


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
