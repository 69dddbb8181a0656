"""`ActorPool`: actors that stream chunks to one learner."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import cloudpickle
import numpy as np

from envtools._data import checks
from envtools._data.arrays import is_tensor
from envtools._data.chunk import Chunk
from envtools._processes import shipping
from envtools._recording.info import parse_info_keys
from envtools._recording.policy import RecurrentState
from envtools._recording.scores import EpisodeScore, ScoreBoard
from envtools.parallel._feed import Feed
from envtools.parallel._links import Link, ProcessLink
from envtools.vector._make import make_vec


class ActorPool:
    """An iterator of chunks from several actors, each with a `Collector` and a stream of its own.

    It is a context manager, which ends the actors. They begin to collect when you first ask for a
    chunk, so whatever you publish before that is in every chunk.

    Args:
        make_env: An env id, or a function that returns whatever `Collector` takes. An id is
            made once in this process too, to check it.
        make_policy: A function that returns a policy as for `Collector`, or None for random
            actions. Either function gets the actor's number if it has a parameter named `rank`.
        actors: How many actors to run, each in a process with one compute thread.
        length: The rows in each chunk.
        backend: `"ray"` uses the cluster of `ray.init` or `RAY_ADDRESS`, or starts a local one.
        seed: The actors' seeds derive from it.
        initial_state: As for `Collector`.
        info_keys: As for `Collector`.
        total_steps: Stop with the chunk that brings the valid steps to this many.
        progress: Show a progress bar with the mean score of the last 100 episodes.
        queue_size: An actor waits if its chunk finds this many others unread. The default is
            `actors`. With 0, it begins a chunk only once its last one has been read.
        timeout: An actor has stalled if one chunk takes it this many seconds.
        on_failure: `"raise"` closes the pool and raises `WorkerError`. `"replace"` warns and
            starts a new actor with a new stream, unless three in a row fail without a chunk.
        ray_options: Passed to `ray.remote` for each actor, such as `{"num_cpus": 1}`.

    Attributes:
        steps: The valid steps in the chunks that have been read.
    """

    def __init__(
        self,
        make_env: str | Callable[..., Any],
        make_policy: Callable[..., Any] | None,
        *,
        actors: int,
        length: int,
        backend: Literal["process", "ray"] = "process",
        seed: int | None = None,
        initial_state: Any = None,
        info_keys: Iterable[str] | Mapping[str, Any] = (),
        total_steps: int | None = None,
        progress: bool = False,
        queue_size: int | None = None,
        timeout: float | None = None,
        on_failure: Literal["raise", "replace"] = "raise",
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        shipping.refuse_while_loading()
        if not (callable(make_env) or isinstance(make_env, str)):
            raise TypeError(
                "make_env must be an env id or a function that makes an env, "
                f"got {checks.brief(make_env)}"
            )
        checks.callable_or_none("make_policy", make_policy)
        checks.choice("backend", backend, ("process", "ray"))
        checks.choice("on_failure", on_failure, ("raise", "replace"))
        progress = checks.flag("progress", progress)
        if ray_options is not None and backend != "ray":
            raise ValueError(f"ray_options={ray_options!r} needs backend='ray'")
        if not isinstance(ray_options, Mapping | None):
            raise TypeError(f"ray_options must be a dict or None, got {checks.brief(ray_options)}")
        actors, length = checks.integer("actors", actors), checks.integer("length", length)
        size = actors if queue_size is None else checks.integer("queue_size", queue_size, 0)
        seed, timeout = checks.seed(seed), checks.seconds("timeout", timeout)
        self._total = None if total_steps is None else checks.integer("total_steps", total_steps)
        keys, defaults = parse_info_keys(info_keys)
        if "policy_version" in keys:
            raise ValueError(f"info_keys must not hold the pool's 'policy_version', got {keys}")
        if initial_state is not None:
            if make_policy is None:
                raise ValueError("initial_state was given without a make_policy to use it")
            RecurrentState(initial_state, 1)
        if isinstance(make_env, str):
            make_vec(make_env, 1).close()
        options = {"length": length, "initial_state": initial_state, "info_keys": defaults or keys}
        self._content = make_env, make_policy, options  # it keeps the parcel's descriptors open
        parcel = shipping.pack("make_env and make_policy", self._content, local=backend != "ray")

        self.steps = 0
        with contextlib.ExitStack() as held:
            connect: Callable[[], Link] = functools.partial(ProcessLink, parcel.descriptors)
            if backend == "ray":
                from envtools.parallel import _ray

                connect = functools.partial(_ray.RayLink, _ray.actor_options(ray_options or {}))
                held.enter_context(_ray.connection())
            self._scores = ScoreBoard(self._total, progress)
            held.callback(self._scores.close)
            replace = on_failure == "replace"
            self._feed = Feed(
                connect, parcel, size=size, seed=seed, timeout=timeout, replace=replace
            )
            held.callback(self._feed.close)
            self._feed.start(actors)
            self._close = weakref.finalize(self, _release, held.pop_all(), os.getpid())

    def publish(self, params: Any) -> int:
        """Send a copy of `params` to the actors, and return its version: 1, 2 and so on.

        Before its next chunk, each actor calls `policy.load_state_dict(params)` with the newest
        ones. `extras["policy_version"]` records which those were, or 0 for none. Tensors travel
        on the CPU. This call waits for nobody.
        """
        if not self._close.alive:
            raise RuntimeError("this ActorPool is closed")
        if self._content[1] is None:
            raise ValueError("params were published, but make_policy is None")
        file = io.BytesIO()
        _ParamsPickler(file).dump(params)
        self._feed.published = self._feed.published[0] + 1, file.getvalue()
        return self._feed.published[0]

    def pop_episodes(self) -> list[EpisodeScore]:
        """Return `(lane, score, length)` for each episode that ended in the chunks just read.

        Lanes are numbered through the actors: with `N` each, `lane // N` is the actor's rank.
        """
        return self._scores.pop()

    def close(self) -> None:
        """End the actors, and the local Ray cluster if the pool started one."""
        self._close()

    def __iter__(self) -> ActorPool:
        return self

    def __next__(self) -> Chunk:
        if self._total is not None and self.steps >= self._total:
            raise StopIteration
        while True:
            error, result = self._feed.take()
            if error is None:
                break
            if not result:
                self.close()
                raise error
            warnings.warn(f"replacing an actor: {error}", RuntimeWarning, stacklevel=2)
        chunk, episodes = result
        self.steps += int(np.count_nonzero(chunk.valid))
        self._scores.make_room(chunk.valid.size)
        for episode in episodes:
            self._scores.add(*episode)
        self._scores.show(self.steps)
        return chunk

    def __enter__(self) -> ActorPool:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _release(held: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a fork has a copy of the pool, but no say
        held.close()


class _ParamsPickler(cloudpickle.Pickler):
    """Pickles plain tensors as arrays, which is much quicker and leaves the device behind."""

    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value) and type(value).__name__ == "Tensor":
            value = value.detach().cpu()
            try:
                return _tensor, (value.numpy(),)
            except (RuntimeError, TypeError):  # bfloat16, for one
                return value.__reduce_ex__(5)
        return super().reducer_override(value)


def _tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)
