"""Making and filling a user's replay buffer, by what the names of its arguments mean."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence, Sized
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from envtools._data import checks
from envtools.testing import _names, _samples
from envtools.testing._conventions import MERGED_FLAG

_ADD = ("add_step", "add", "push", "store", "append", "insert", "store_transition", "put")
_SAMPLE = ("sample", "sample_batch", "sample_buffer")
_STEP = ("obs", "action", "reward", "next_obs", "done", "terminated", "truncated", "mask", "info")
_LARGEST_BATCH = 128


class Step(NamedTuple):
    """One step of the stream. Its action is its number, and no field is ever 0 like a new slot."""

    obs: tuple[int, int]  # episode and step, with episodes counted from 1
    action: int
    reward: float
    next_obs: tuple[int, int]
    terminated: bool
    truncated: bool

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated


class Driver:
    """One new buffer.

    Attributes:
        takes: The roles of the arguments that `make_buffer`, `add` and `sample` take.
        limitation: Why `add` cannot be told of a time limit, or "" if it can.
    """

    def __init__(
        self,
        make_buffer: Callable[..., object],
        convention: set[str],
        *,
        capacity: int,
        n: int,
        gamma: float,
        seed: int,
    ) -> None:
        self._settings = {"n": n, "gamma": gamma}
        offered = {
            "capacity": capacity,
            **self._settings,
            "obs_dim": 2,
            "obs_shape": (2,),
            "action_dim": 1,
            "action_shape": (1,),
            "observation_space": gym.spaces.Box(0, 255, (2,), np.float32),
            "action_space": gym.spaces.Box(0, 255, (1,), np.float32),
            "batch_size": 2,
            "num_envs": 1,
            "device": "cpu",
            "seed": seed,
        }
        maker = _names.Signature(make_buffer)
        found = _bind("make_buffer", maker, list(offered))
        if maker.takes_keywords and not maker.names:
            found = {role: role for role in ("capacity", "n", "gamma")}
        self.buffer = maker.call(found, offered)

        self._add = _method(self.buffer, _ADD)
        self._adder = _names.Signature(self._add)
        # With one parameter, it takes a whole step as a tuple.
        self._packed = len(self._adder.required) == 1 and not self._adder.takes_keywords
        self._by_position = self._packed or (not self._adder.names and self._adder.takes_positions)
        self._add_roles = self._roles_of_add(convention)
        self._sampler = _names.Signature(_method(self.buffer, _SAMPLE))
        self._sample_roles = self._roles_of_sample()
        self.takes = {*found, *self._add_roles, *self._sample_roles}

        flags = self.takes & {"terminated", "truncated", "done", "mask", "info"}
        self.limitation = ""
        if len(flags) < 2:
            self.limitation = MERGED_FLAG
        elif "next_obs" not in self.takes:
            self.limitation = "With no next_obs, add cannot express a time limit"

    def _roles_of_add(self, convention: set[str]) -> dict[str, str]:
        flag = "mask" if "masks" in convention else "done"
        roles = ["obs", "action", "reward", "next_obs", flag]
        if self._by_position:
            return {role: role for role in roles}
        if self._adder.takes_keywords and len(self._adder.names) < 4:
            if not convention:
                roles[-1:] = ["terminated", "truncated"]
            return {role: role for role in roles} | _bind("add", self._adder, roles)
        if convention and len(self._adder.required) == len(roles):
            # The convention says what the last argument means, whatever its name.
            found = _names.match(self._adder.required, roles[:-1])
            left = self._adder.unfilled(found)
            if len(left) == 1:
                return found | {flag: left[0]}
        found = _bind("add", self._adder, _STEP)
        # Many call Gymnasium's two flags `done` and `truncated`. Beside `timeout`, it is merged.
        renamed = "done" in found and "terminated" not in found and not convention
        if renamed and found.get("truncated", "").startswith("trunc"):
            found["terminated"] = found.pop("done")
        return found

    def _roles_of_sample(self) -> dict[str, str]:
        names = self._sampler.names
        found = _names.match(names, ["batch_size"])
        if not found and self._sampler.required:  # as in `sample(n)`
            found = {"batch_size": self._sampler.required[0]}
        rest = [name for name in self._sampler.required if name not in found.values()]
        found |= _names.match(rest, ["n", "gamma", "device"])
        if unfilled := self._sampler.unfilled(found):
            raise TypeError(f"sample needs {unfilled[0]!r}, which is unknown. Give it a default")
        return found

    def add(self, step: Step) -> None:
        cut = step.truncated and not step.terminated
        values: dict[str, object] = {
            **step._asdict(),
            "obs": np.array(step.obs, np.float32),
            "next_obs": np.array(step.next_obs, np.float32),
            "done": step.ended,
            "mask": 1.0 - step.ended,
        }
        if "done" in self._add_roles.values() or "terminated" not in self.takes:
            values["truncated"] = cut  # beside `done`, it has to tell the two endings apart
        info = {"TimeLimit.truncated": cut}
        if "num_envs" in self.takes or self._add_roles.get("info") == "infos":
            values = {role: np.array([value]) for role, value in values.items()}
            values["action"] = np.array([[step.action]], np.float32)
            values["info"] = [info]
        else:
            values["info"] = info
        if self._packed:
            self._add(tuple(values[role] for role in self._add_roles))
        elif self._by_position:
            self._add(*(values[role] for role in self._add_roles))
        else:
            self._adder.call(self._add_roles, values)

    def sampler(self) -> Callable[[], _samples.Columns]:
        """Return a function that draws the largest batch that the buffer now allows."""
        # One that draws without replacement refuses more than it holds, or gives nothing.
        sizes = [_LARGEST_BATCH, 8, 4, 2]
        if isinstance(self.buffer, Sized) and len(self.buffer):
            sizes.insert(1, len(self.buffer))
        for size in sizes:
            try:
                self._sample(size)
            except Exception:
                continue
            return functools.partial(self._sample, size)
        return functools.partial(self._sample, 1)

    def _sample(self, size: int) -> _samples.Columns:
        values = {"batch_size": size, "device": "cpu", **self._settings}
        return _samples.columns(self._sampler.call(self._sample_roles, values))


def _bind(name: str, signature: _names.Signature, roles: Sequence[str]) -> dict[str, str]:
    found = _names.match(signature.names, roles)
    if unfilled := signature.unfilled(found):
        raise TypeError(
            f"{name} needs {unfilled[0]!r}, which check_replay cannot fill. It can pass any of "
            f"{', '.join(roles)}. A lambda or a subclass can rename them, or fill in the rest"
        )
    return found


def _method(buffer: object, names: Sequence[str]) -> Callable[..., object]:
    for name in names:
        if callable(method := getattr(buffer, name, None)):
            return method
    raise TypeError(
        f"make_buffer must return an object with one of the methods {', '.join(names)}, "
        f"got {checks.brief(buffer)}"
    )
