"""`ActorPool`: actors that stream chunks to one learner."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import cloudpickle
import numpy as np

from envtools._data import checks
from envtools._data.arrays import is_tensor
from envtools._data.chunk import Chunk
from envtools._envs.info import parse_info_keys
from envtools._processes.child import ABORT_SECONDS, CLOSE_SECONDS, MAX_CHILDREN, StallTimer
from envtools._processes.failure import Failure, WorkerError
from envtools._processes.protocol import Reply, Worker, encode_request
from envtools._processes.serialization import Payload, refuse_while_loading, seed_for, serialize
from envtools._recording.policy import Arrays, RecurrentState
from envtools._recording.scores import EpisodeScore, ScoreBoard
from envtools.parallel import _actor
from envtools.parallel._actor import Collected
from envtools.parallel._compression import Packed, Received, Receiver
from envtools.parallel._setup import ONE_THREAD
from envtools.vector._env import make_vec

# The threads that keep a pool's actors busy, and the queue that they fill.
#
# Each actor has a thread of its own, so that it goes on collecting while the learner computes.


_MAX_FALSE_STARTS = 3  # so many actors in a row that fail before their first chunk are not bad luck


class ActorHandle(Protocol):
    """What a backend gives for one actor: a `Worker`, or its like on Ray."""

    def call(self, request: bytes, timer: StallTimer, on_check: Callable[[], object]) -> Reply:
        """Send a request and wait for its reply. Meanwhile call `on_check`, which may raise."""

    def stop(self, seconds: float) -> None:
        """Give the actor so long to close its env, and end it."""


class Published(NamedTuple):
    """A version of the policy, and its pickled parameters."""

    version: int
    params: bytes | None


class ActorFailure(NamedTuple):
    error: WorkerError
    replaced: bool  # a new actor is taking its place


class _Closed(Exception):
    """The pool was closed during a call."""


class _CallFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class ActorSupervisor:
    """Starts actors, asks them for chunks, and replaces those that fail.

    Args:
        start_actor: Starts a process for the actor of a given rank.
        payload: The serialized `ActorSpec`.
        queue_size: As for `ActorPool`, like `seed` and `timeout`.
        replace: Whether to start a new actor in place of one that fails.
    """

    def __init__(
        self,
        start_actor: Callable[[int], ActorHandle],
        payload: Payload,
        *,
        queue_size: int,
        seed: int | None,
        timeout: float | None,
        replace: bool,
    ) -> None:
        self.published = Published(version=0, params=None)
        self._start_actor = start_actor
        self._payload = payload
        self._queue_size = queue_size
        self._seed = seed
        self._timeout = timeout
        self._replace = replace
        self._threads: list[threading.Thread] = []
        self._changed = threading.Condition()  # guards all that follows
        self._queue: deque[Collected | Received] = deque()  # beyond `queue_size`, their actors wait
        self._failures: deque[ActorFailure] = deque()
        self._taken = 0
        self._begun = False
        self._closed = False

    def start(self, actors: int) -> None:
        for rank in range(actors):
            thread = threading.Thread(target=self._supervise, args=(rank,), daemon=True)
            thread.start()
            self._threads.append(thread)

    def take(self) -> Collected | Received | ActorFailure:
        """Wait for the next chunk. Failures go ahead of the chunks in the queue."""
        with self._changed:
            self._begun = True
            self._changed.notify_all()
            if not self._wait(lambda: self._queue or self._failures):
                raise RuntimeError("this ActorPool is closed")
            if self._failures:
                return self._failures.popleft()
            self._taken += 1
            self._changed.notify_all()
            return self._queue.popleft()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._queue.clear()
            self._changed.notify_all()
        # The garbage collector may call this in one of the threads, even while that holds the lock.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()

    def _supervise(self, rank: int) -> None:
        """Run the actor of one rank, and each replacement for it, until the pool closes."""
        false_starts = 0
        for generation in itertools.count():
            actor = None
            grace = ABORT_SECONDS
            false_starts += 1
            try:
                actor = self._start_actor(rank)
                self._build(actor, rank, generation)
                loaded_version = 0
                receiver = Receiver()
                is_open = self._wait(lambda: self._begun)
                while is_open:
                    published = self.published
                    result = self._collect(actor, published, loaded_version)
                    collected = receiver.receive(result) if isinstance(result, Packed) else result
                    loaded_version = published.version
                    false_starts = 0
                    is_open = self._put(collected)
                grace = CLOSE_SECONDS  # it is idle, so it can close its env at once
                return
            except _Closed:
                return
            except BaseException as error:
                replaced = self._replace and false_starts < _MAX_FALSE_STARTS
                self._report(error, rank, replaced)
            finally:
                if actor is not None:
                    actor.stop(grace)
            if not replaced or self._closed:
                return

    def _build(self, actor: ActorHandle, rank: int, generation: int) -> None:
        seed = seed_for(self._seed, rank, generation)
        request = encode_request("build", self._payload, rank, seed)
        self._call(actor, request, StallTimer.for_start(self._timeout))

    def _collect(
        self, actor: ActorHandle, published: Published, loaded_version: int
    ) -> Collected | Packed:
        params = None if published.version == loaded_version else published.params
        request = encode_request("collect", published.version, params)
        timer = StallTimer(self._timeout, "stalled: it made no chunk for {:g} s")
        return self._call(actor, request, timer)

    def _call(self, actor: ActorHandle, request: bytes, timer: StallTimer) -> Any:
        reply = actor.call(request, timer, on_check=self._check_open)
        if reply.failure:
            raise _CallFailed(reply.failure)
        return reply.result

    def _check_open(self) -> None:
        if self._closed:
            raise _Closed

    def _report(self, error: BaseException, rank: int, replaced: bool) -> None:
        failure = error.failure if isinstance(error, _CallFailed) else Failure.of(error)
        with self._changed:
            self._failures.append(ActorFailure(failure.error(f"actor {rank}", rank), replaced))
            self._changed.notify_all()

    def _put(self, collected: Collected | Received) -> bool:
        """Join the queue at once, which keeps it fair, and wait until the place is within size."""
        with self._changed:
            self._queue.append(collected)
            self._changed.notify_all()
            place = self._taken + len(self._queue)
        return self._wait(lambda: place - self._taken <= self._queue_size)

    def _wait(self, condition: Callable[[], object]) -> bool:
        """Wait for `condition`, and tell whether the pool is still open."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or condition())
            return not self._closed


_MAX_ACTORS = {"process": MAX_CHILDREN, "ray": 32_768}  # even on Ray, each has a thread here

_Pool = TypeVar("_Pool", bound="ActorPool")


class ActorPool:
    """An iterator of chunks from several actors, each with a `Collector` and a stream of its own.

    It is a context manager, which ends the actors. They begin to collect when you first ask for a
    chunk, so whatever you publish before that is in every chunk.

    Args:
        make_env: An env id, or a function that returns whatever `Collector` takes. An id is
            made once in this process too, to check it.
        make_policy: A function that returns a policy as for `Collector`, or None for random
            actions. Either function gets the actor's number if it has a parameter named `rank`.
        actors: How many actors to run, each in a process with one compute thread. The limit is
            4,096, or 32,768 on Ray.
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
        compress: Send chunks compressed, without loss: an Atari step takes under 1 kB in place of
            28 kB. Stacked frames are found without being named. It needs lz4.

    Attributes:
        steps: The valid steps in the chunks that have been read.

    Examples:
        >>> with ActorPool("CartPole-v1", None, actors=1, length=8, total_steps=16) as pool:
        ...     [chunk.shape for chunk in pool]
        [(8, 1), (8, 1)]
    """

    def __init__(
        self,
        make_env: str | Callable[..., object],
        make_policy: Callable[..., object] | None,
        *,
        actors: int,
        length: int,
        backend: Literal["process", "ray"] = "process",
        seed: int | None = None,
        initial_state: Arrays | None = None,
        info_keys: Iterable[str] | Mapping[str, Any] = (),
        total_steps: int | None = None,
        progress: bool = False,
        queue_size: int | None = None,
        timeout: float | None = None,
        on_failure: Literal["raise", "replace"] = "raise",
        ray_options: Mapping[str, Any] | None = None,
        compress: bool = False,
    ) -> None:
        refuse_while_loading()
        if not (callable(make_env) or isinstance(make_env, str)):
            raise TypeError(
                "make_env must be an env id or a function that makes an env, "
                f"got {checks.brief(make_env)}"
            )
        checks.callable_or_none("make_policy", make_policy)
        checks.choice("backend", backend, ("process", "ray"))
        checks.choice("on_failure", on_failure, ("raise", "replace"))
        progress = checks.flag("progress", progress)
        compress = checks.flag("compress", compress)
        if compress:
            checks.require("lz4.block", "atari")
        if ray_options is not None and backend != "ray":
            raise ValueError(f"ray_options={ray_options!r} needs backend='ray'")
        if not isinstance(ray_options, Mapping | None):
            raise TypeError(f"ray_options must be a dict or None, got {checks.brief(ray_options)}")
        actors = checks.integer("actors", actors, 1, _MAX_ACTORS[backend])
        length = checks.integer("length", length)
        queue_size = checks.integer("queue_size", actors if queue_size is None else queue_size, 0)
        seed = checks.seed(seed)
        timeout = checks.seconds("timeout", timeout)
        if total_steps is not None:
            total_steps = checks.integer("total_steps", total_steps)
        keys, defaults = parse_info_keys(info_keys)
        if "policy_version" in keys:
            raise ValueError(f"info_keys must not hold the pool's 'policy_version', got {keys}")
        if initial_state is not None:
            if make_policy is None:
                raise ValueError("initial_state was given without a make_policy to use it")
            RecurrentState(initial_state, 1)  # to check it
        if isinstance(make_env, str):
            make_vec(make_env, 1).close()
        options = {"length": length, "initial_state": initial_state, "info_keys": defaults or keys}
        # Keeping the spec keeps the payload's descriptors open, for actors that start later.
        self._spec = _actor.ActorSpec(make_env, make_policy, options, compress)
        payload = serialize("make_env and make_policy", self._spec, local=backend == "process")

        self.steps = 0
        self._total_steps = total_steps
        with contextlib.ExitStack() as resources:
            if backend == "ray":
                start_actor = _ray_backend(ray_options or {}, resources)
            else:
                start_actor = _process_backend(payload)
            self._scores = ScoreBoard(total_steps, progress)
            resources.callback(self._scores.close)
            self._supervisor = ActorSupervisor(
                start_actor,
                payload,
                queue_size=queue_size,
                seed=seed,
                timeout=timeout,
                replace=on_failure == "replace",
            )
            resources.callback(self._supervisor.close)
            self._supervisor.start(actors)
            self._close = weakref.finalize(self, _release, resources.pop_all(), os.getpid())

    def publish(self, params: object) -> int:
        """Send the actors a copy of the policy's parameters. This call waits for nobody.

        Before its next chunk, each actor calls `policy.load_state_dict(params)` with the newest
        ones. `extras["policy_version"]` records which those were, or 0 for none.

        Args:
            params: Anything that can be pickled, such as a `state_dict`. Tensors travel on the CPU.

        Returns:
            The version of these parameters: 1, 2 and so on.
        """
        if not self._close.alive:
            raise RuntimeError("this ActorPool is closed")
        if self._spec.make_policy is None:
            raise ValueError("params were published, but make_policy is None")
        file = io.BytesIO()
        _ParamsPickler(file).dump(params)
        version = self._supervisor.published.version + 1
        self._supervisor.published = Published(version, file.getvalue())
        return version

    def pop_episodes(self) -> list[EpisodeScore]:
        """Take the episodes that ended in the chunks read since the last call.

        Returns:
            `(lane, score, length)` for each. Lanes are numbered through the actors: with `N` each,
            `lane // N` is the actor's rank.
        """
        return self._scores.pop()

    def close(self) -> None:
        """End the actors, and the local Ray cluster if the pool started one."""
        self._close()

    def __iter__(self: _Pool) -> _Pool:
        return self

    def __next__(self) -> Chunk:
        """Wait for a chunk from whichever actor is ready.

        Returns:
            A `[length, N]` chunk, where `N` is the number of envs in one actor.

        Raises:
            WorkerError: An actor failed and is not being replaced. The pool is now closed.
        """
        if self._total_steps is not None and self.steps >= self._total_steps:
            raise StopIteration
        while isinstance(taken := self._supervisor.take(), ActorFailure):
            if not taken.replaced:
                self.close()
                raise taken.error
            warnings.warn(f"replacing an actor: {taken.error}", RuntimeWarning, stacklevel=2)
        chunk = taken.expand() if isinstance(taken, Received) else taken.chunk
        self.steps += int(np.count_nonzero(chunk.valid))
        self._scores.make_room(chunk.valid.size)
        for episode in taken.episodes:
            self._scores.add(*episode)
        self._scores.show(self.steps)
        return chunk

    def __enter__(self: _Pool) -> _Pool:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _process_backend(payload: Payload) -> Callable[[int], ActorHandle]:
    return lambda rank: Worker(_actor.main, rank, payload.descriptors, ONE_THREAD)


def _ray_backend(
    ray_options: Mapping[str, Any], resources: contextlib.ExitStack
) -> Callable[[int], ActorHandle]:
    from envtools.parallel import _ray

    options = _ray.actor_options(ray_options)
    resources.enter_context(_ray.connection())
    return lambda rank: _ray.RayHandle(options)


def _release(resources: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a fork has a copy of the pool, but must not end its actors
        resources.close()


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
