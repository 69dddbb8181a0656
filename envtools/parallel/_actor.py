"""An actor: a collector that answers its pool's requests, in a child process or on Ray."""

from __future__ import annotations

import contextlib
import inspect
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from envtools._data import arrays, checks, nest
from envtools._processes.protocol import Handler
from envtools._processes.serialization import Payload, seed_everything
from envtools._recording.collector import Collector
from envtools.parallel._compression import Collected, Compressor


class ActorSpec(NamedTuple):
    """What each actor is built from."""

    make_env: str | Callable[..., object]
    make_policy: Callable[..., object] | None
    collector_options: dict[str, Any]
    compress: bool


class Actor(Handler):
    """The handler that collects chunks."""

    def build(self, payload: Payload, rank: int, seed: int) -> None:
        """Make the policy and the env."""
        spec: ActorSpec = payload.load()
        seed_everything(seed)
        self._rank = rank
        self._compressor = Compressor() if spec.compress else None
        self._policy: Any = None
        if spec.make_policy is not None:
            self._policy = _make(spec.make_policy, rank)
            checks.function("the result of make_policy", self._policy, "a policy")
        env = spec.make_env if isinstance(spec.make_env, str) else _make(spec.make_env, rank)
        options = spec.collector_options
        if options["initial_state"] is not None:
            options["initial_state"] = nest.apply(_writable, options["initial_state"])
        self._initial_state = options["initial_state"]  # the collector follows edits of it
        self._collector = Collector(env, self._policy, seed=seed, **options)
        self._resources.callback(self._collector.close)

    def collect(self, version: int, params: bytes | None) -> Collected | bytes:
        """Collect a chunk with this version of the policy. `params` come only if it is new."""
        if params is not None:
            if not hasattr(self._policy, "load_state_dict"):
                raise TypeError(
                    "publish needs a policy with a load_state_dict(params) method, as a torch "
                    f"module has, but make_policy returned {checks.brief(self._policy)}"
                )
            weights, initial_state = pickle.loads(params)
            self._policy.load_state_dict(weights)
            if initial_state is not None:
                nest.put(self._initial_state, ..., nest.apply(_writable, initial_state))
        chunk = self._collector.collect()
        if "policy_version" in chunk.extras:
            raise ValueError("extras['policy_version'] is the pool's; give yours another name")
        chunk.extras["policy_version"] = np.full(chunk.shape, version, np.int64)
        first = self._rank * chunk.shape[1]
        episodes = None
        with contextlib.suppress(ValueError):  # the pool raises in its turn, if asked for scores
            episodes = [e._replace(lane=first + e.lane) for e in self._collector.pop_episodes()]
        collected = Collected(chunk, episodes)
        return self._compressor.pack(collected) if self._compressor else collected


def _writable(leaf: Any) -> Any:
    """Copy a leaf of a state, so that it can be written to. A tensor stays a tensor."""
    return leaf.detach().clone() if arrays.is_tensor(leaf) else np.array(leaf)


def _make(factory: Callable[..., object], rank: int) -> Any:
    """Call a user's function, with the actor's rank if it has a parameter of that name."""
    try:
        wants_rank = "rank" in inspect.signature(factory).parameters
    except ValueError:  # a built-in has no signature
        wants_rank = False
    return factory(rank=rank) if wants_rank else factory()
