"""An actor: a collector that answers its pool's requests, in a child process or on Ray."""

from __future__ import annotations

import contextlib
import inspect
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from envtools._data import arrays, checks, nest
from envtools._data.chunk import Chunk
from envtools._processes.channel import Channel
from envtools._processes.serialization import Payload, seed_everything
from envtools._recording.collector import Collector
from envtools._recording.scores import EpisodeScore
from envtools.parallel._compression import Compressor, Packed


class ActorSpec(NamedTuple):
    """What each actor is built from."""

    make_env: str | Callable[..., object]
    make_policy: Callable[..., object] | None
    collector_options: dict[str, Any]
    compress: bool


class Collected(NamedTuple):
    """A chunk, and the episodes that ended in it."""

    chunk: Chunk
    episodes: list[EpisodeScore] | None  # None if a wrapper hides their scores


class Actor:
    """The handler that collects chunks. It only answers, so it never uses its `channel`."""

    def __init__(self, channel: Channel | None = None) -> None:
        self._policy: Any = None
        self._collector: Collector | None = None
        self._compressor: Compressor | None = None

    def build(self, payload: Payload, rank: int, seed: int) -> None:
        """Make the policy and the env. This is the first request, so its errors reach the pool."""
        spec: ActorSpec = payload.load()
        seed_everything(seed)
        self._rank = rank
        if spec.compress:
            checks.require("lz4.block", "atari")  # on Ray, this may be another machine
            self._compressor = Compressor()
        if spec.make_policy is not None:
            self._policy = _make(spec.make_policy, rank)
            if not callable(self._policy):
                raise TypeError(
                    f"make_policy must return a policy, got {checks.brief(self._policy)}"
                )
        env = spec.make_env if isinstance(spec.make_env, str) else _make(spec.make_env, rank)
        options = spec.collector_options
        if options["initial_state"] is not None:
            options["initial_state"] = nest.apply(_writable, options["initial_state"])
        self._initial_state = options["initial_state"]  # the collector follows edits of it
        self._collector = Collector(env, self._policy, seed=seed, **options)

    def collect(self, version: int, params: bytes | None) -> Collected | Packed:
        """Collect a chunk with this version of the policy. `params` come only if it is new."""
        assert self._collector is not None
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
        if self._compressor is not None:
            return self._compressor.pack(chunk, episodes)
        return Collected(chunk, episodes)

    def close(self) -> None:
        if self._collector is not None:
            self._collector.close()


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
