"""An actor: a collector that answers its pool's requests, in a child process or on Ray.

A request is a pickled `(method, arguments)`, and a reply a pickled `(failure, result)`.
"""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from envtools._collector import Collector
from envtools._data import checks
from envtools._data.chunk import Chunk
from envtools._processes.channel import Channel
from envtools._processes.failure import Failure
from envtools._processes.shipping import Parcel
from envtools._recording.scores import EpisodeScore
from envtools.parallel._setup import seed_everything


class Actor:
    def __init__(self) -> None:
        self._collector: Any = None

    def answer(self, request: bytes) -> bytes:
        try:
            method, arguments = pickle.loads(request)
            return cloudpickle.dumps((None, getattr(self, method)(*arguments)))
        except BaseException as error:
            return pickle.dumps((Failure.of(error), None))

    def build(self, parcel: Parcel, rank: int, seed: int) -> None:
        make_env, make_policy, options = parcel.open()
        seed_everything(seed)
        self._rank = rank
        self._policy: Any = None if make_policy is None else _make(make_policy, rank)
        if make_policy is not None and not callable(self._policy):
            raise TypeError(f"make_policy must return a policy, got {checks.brief(self._policy)}")
        env = make_env if isinstance(make_env, str) else _make(make_env, rank)
        self._collector = Collector(env, self._policy, seed=seed, **options)

    def collect(self, version: int, params: bytes | None) -> tuple[Chunk, list[EpisodeScore]]:
        if params is not None:
            if not hasattr(self._policy, "load_state_dict"):
                raise TypeError(
                    "publish needs a policy with a load_state_dict(params) method, as a torch "
                    f"module has, but make_policy returned {checks.brief(self._policy)}"
                )
            self._policy.load_state_dict(pickle.loads(params))
        chunk = self._collector.collect()
        if "policy_version" in chunk.extras:
            raise ValueError("extras['policy_version'] is the pool's; give yours another name")
        chunk.extras["policy_version"] = np.full(chunk.shape, version, np.int64)
        first = self._rank * chunk.shape[1]
        return chunk, [e._replace(lane=first + e.lane) for e in self._collector.pop_episodes()]

    def close(self) -> None:
        if self._collector is not None:
            self._collector.close()


def _make(factory: Callable[..., Any], rank: int) -> Any:
    try:
        wants_rank = "rank" in inspect.signature(factory).parameters
    except ValueError:  # a built-in has no signature
        wants_rank = False
    return factory(rank=rank) if wants_rank else factory()


def main(channel: Channel) -> None:
    """Serve in a child process until the pool hangs up."""
    actor = Actor()
    try:
        while True:
            channel.send(actor.answer(channel.receive()))
    finally:
        actor.close()
