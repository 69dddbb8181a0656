"""`ActorPool`: actors that stream chunks to one learner.

    actor (a process) <──► its thread ──┐
    actor (a process) <──► its thread ──┼──► one queue ──► next(pool)
    actor (a process) <──► its thread ──┘

Each actor has a thread of its own here, so that it goes on collecting while the learner computes.
The threads know only the `Supervisor`. So a pool that is forgotten can be freed, which ends them.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import cloudpickle
import numpy as np

from envtools._data import checks
from envtools._data.arrays import is_tensor
from envtools._data.chunk import Chunk
from envtools._data.closing import Closing
from envtools._envs.info import parse_info_keys
from envtools._processes.child import ABORT_SECONDS, CLOSE_SECONDS, ONE_THREAD, Worker
from envtools._processes.failure import Failure, WorkerError
from envtools._processes.protocol import CHECK_SECONDS, StallTimer, encode_request
from envtools._processes.serialization import Payload, seed_for, serialize
from envtools._recording.policy import Arrays, RecurrentState
from envtools._recording.scores import EpisodeScore, ScoreBoard
from envtools._system import MAX_CHILDREN
from envtools.parallel import _actor
from envtools.parallel._compression import Collected, Receiver
from envtools.vector._env import make_vec

_MAX_ACTORS = {"process": MAX_CHILDREN, "ray": 32_768}  # even on Ray, each has a thread here
_MAX_FALSE_STARTS = 3  # so many actors in a row that fail before their first chunk are not bad luck


class ActorFailure(NamedTuple):
    error: WorkerError
    replaced: bool  # a new actor is taking its place


class _Closed(Exception):
    """Ends an actor's thread, if the pool is closed while that waits for a reply."""


class Supervisor:
    """Starts actors, asks them for chunks, and replaces those that fail.

    Args:
        start_actor: Starts the actor of a given rank, and returns a `Worker` or a `RayHandle`.
        payload: The serialized `ActorSpec`.
        queue_size: As for `ActorPool`, like `seed` and `timeout`.
        replace: Whether to start a new actor in place of one that fails.

    Attributes:
        published: The policy's newest version and its pickled parameters. They are one tuple, so
            that no thread sees one without the other.
    """

    def __init__(
        self,
        start_actor: Callable[[int], Any],
        payload: Payload,
        queue_size: int,
        seed: int | None,
        timeout: float | None,
        replace: bool,
    ) -> None:
        self.published: tuple[int, bytes | None] = (0, None)
        self._start_actor = start_actor
        self._payload = payload
        self._queue_size = queue_size
        self._seed = seed
        self._timeout = timeout
        self._replace = replace
        self._threads: list[threading.Thread] = []
        self._changed = threading.Condition()  # guards all that follows
        self._queue: deque[Collected] = deque()  # beyond `queue_size`, their actors wait
        self._failures: deque[ActorFailure] = deque()
        self._taken = 0
        self._begun = False
        self._closed = False

    def start(self, actors: int) -> None:
        for rank in range(actors):
            thread = threading.Thread(target=self._supervise, args=(rank,), daemon=True)
            thread.start()
            self._threads.append(thread)

    def take(self) -> Collected | ActorFailure:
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
                seed = seed_for(self._seed, rank, generation)
                for collected in self._chunks(actor, seed):
                    false_starts = 0
                    self._put(collected)
                grace = CLOSE_SECONDS  # it is idle, so it can close its env at once
                return
            except _Closed:
                return
            except BaseException as error:
                if not isinstance(error, WorkerError):  # as when no process can be started
                    error = Failure.of(error).error(f"actor {rank}", rank)
                replaced = self._replace and false_starts < _MAX_FALSE_STARTS
                with self._changed:
                    self._failures.append(ActorFailure(error, replaced))
                    self._changed.notify_all()
            finally:
                if actor is not None:
                    actor.stop(grace)
            if not replaced or self._closed:
                return

    def _chunks(self, actor: Any, seed: int) -> Iterator[Collected]:
        """Build a new actor, and yield its chunks from the pool's first read until it closes."""
        request = encode_request("build", self._payload, actor.rank, seed)
        self._call(actor, request, StallTimer.for_start(self._timeout))
        receiver = Receiver()
        loaded_version = 0
        while self._wait(lambda: self._begun):
            version, params = self.published
            is_new = version != loaded_version
            request = encode_request("collect", version, params if is_new else None)
            timer = StallTimer(self._timeout, "stalled: it made no chunk for {:g} s")
            result = self._call(actor, request, timer)
            loaded_version = version
            yield receiver.receive(result) if isinstance(result, bytes) else result

    def _call(self, actor: Any, request: bytes, timer: StallTimer) -> Any:
        reply = actor.call(request, timer, on_check=self._check_open)
        if reply.failure:
            raise reply.failure.error(f"actor {actor.rank}", actor.rank)
        return reply.result

    def _check_open(self) -> None:
        if self._closed:
            raise _Closed

    def _put(self, collected: Collected) -> None:
        """Join the queue at once, which keeps it fair, and wait until the place is within size."""
        with self._changed:
            self._queue.append(collected)
            self._changed.notify_all()
            place = self._taken + len(self._queue)
        self._wait(lambda: place - self._taken <= self._queue_size)

    def _wait(self, condition: Callable[[], object]) -> bool:
        """Wait for `condition`, and tell whether the pool is still open."""
        with self._changed:
            # On Windows, Ctrl-C is noticed only between two waits.
            while not (self._closed or condition()):
                self._changed.wait(CHECK_SECONDS)
            return not self._closed


class ActorPool(Closing):
    """An iterator of chunks from several actors, each with a `Collector` and a stream of its own.

    It is a context manager, which ends the actors. They begin to collect when you first ask for a
    chunk, so whatever you publish before that is in every chunk.

    An actor never waits for another, and its chunks arrive in order. It gets copies of whatever the
    two functions capture, so it sees new weights only through `publish`.

    Args:
        make_env: An env id, or a function that returns whatever `Collector` takes. An id is
            made once in this process too, to check it.
        make_policy: A function that returns a policy as for `Collector`, or None for random
            actions. Either function gets the actor's number if it has a parameter named `rank`.
        actors: How many actors to run, each in a process with one compute thread. The limit is
            4,096, or 512 on Windows, or 32,768 on Ray.
        length: The rows in each chunk.
        backend: `"ray"` uses the cluster of `ray.init` or `RAY_ADDRESS`, or starts a local one.
            That listens on loopback only, has no dashboard or usage statistics, and ends with the
            pool. If a node is lost, so are its actors, and their replacements go to other nodes.
        seed: The actors' seeds derive from it.
        initial_state: As for `Collector`. If it is learned, each `publish` sends its new value.
        info_keys: As for `Collector`.
        total_steps: Stop with the chunk that brings the valid steps to this many.
        progress: Show a progress bar with the mean score of the last 100 episodes.
        queue_size: An actor waits if its chunk finds this many others unread. The default is
            `actors`. With 0, it begins a chunk only once its last one has been read.
        timeout: An actor has stalled if one chunk takes it this many seconds.
        on_failure: `"raise"` closes the pool and raises `WorkerError`. `"replace"` warns and
            starts a new actor with a new stream, unless three in a row fail without a chunk.
        ray_options: Passed to `ray.remote` for each actor. Actors are spread over the nodes, and
            reserve no cores unless you pass `{"num_cpus": 1}`. A new actor then waits for a free
            core, for as long as `timeout` allows.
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
        if not isinstance(make_env, str):
            checks.function("make_env", make_env, "an env id or a function that makes an env")
        checks.callable_or_none("make_policy", make_policy)
        checks.choice("backend", backend, ("process", "ray"))
        checks.choice("on_failure", on_failure, ("raise", "replace"))
        progress = checks.flag("progress", progress)
        compress = checks.flag("compress", compress)
        if compress:
            checks.require("lz4.block", "atari")
        if ray_options is not None and backend != "ray":
            raise ValueError(f"ray_options={ray_options!r} needs backend='ray'")
        checks.instance("ray_options", ray_options, Mapping | None, "a dict or None")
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
        # Keeping the spec keeps the payload's handles open, for actors that start later.
        self._spec = _actor.ActorSpec(make_env, make_policy, options, compress)
        payload = serialize("make_env and make_policy", self._spec, local=backend == "process")

        self.steps = 0
        self._scores_hidden = False
        self._total_steps = total_steps
        with contextlib.ExitStack() as resources:
            start_actor: Callable[[int], Any]
            if backend == "ray":
                from envtools.parallel import _ray

                ray_options = _ray.actor_options(ray_options or {})
                resources.enter_context(_ray.connection())
                start_actor = functools.partial(_ray.RayHandle, ray_options)
            else:
                start_actor = functools.partial(
                    Worker, _actor.Actor, handles=payload.handles, environment=ONE_THREAD
                )
            self._scores = ScoreBoard(total_steps, progress)
            resources.callback(self._scores.close)
            replace = on_failure == "replace"
            self._supervisor = Supervisor(start_actor, payload, queue_size, seed, timeout, replace)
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
        _ParamsPickler(file).dump((params, self._spec.collector_options["initial_state"]))
        version = self._supervisor.published[0] + 1
        self._supervisor.published = (version, file.getvalue())
        return version

    def pop_episodes(self) -> list[EpisodeScore]:
        """Take the episodes that ended in the chunks read since the last call.

        Returns:
            `(lane, score, length)` for each. Lanes are numbered through the actors: with `N` each,
            `lane // N` is the actor's rank.

        Raises:
            ValueError: If a stock wrapper changes the rewards, and nothing inside it reports.
        """
        if self._scores_hidden:
            raise ValueError(
                "a reward wrapper hides the game's scores. In make_env, put Gymnasium's "
                "RecordEpisodeStatistics or SB3's Monitor inside it, and neither outside it"
            )
        return self._scores.pop()

    def close(self) -> None:
        """End the actors, and the local Ray cluster if the pool started one."""
        self._close()

    def __iter__(self) -> ActorPool:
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
        chunk = taken.expand()
        self.steps += int(np.count_nonzero(chunk.valid))
        self._scores_hidden |= taken.episodes is None
        for episode in taken.episodes or ():
            self._scores.add(*episode)
        self._scores.show(self.steps)
        return chunk


def _release(resources: contextlib.ExitStack, owner: int) -> None:
    """Close a pool, from the process `owner` that made it."""
    if os.getpid() == owner:  # a fork has a copy of the pool, but must not end its actors
        resources.close()


class _ParamsPickler(cloudpickle.Pickler):
    """Pickles plain tensors as arrays, which is much quicker and leaves the device behind."""

    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value) and type(value).__name__ == "Tensor":
            value = value.detach().cpu()
            try:
                return sys.modules["torch"].from_numpy, (value.numpy(),)
            except (RuntimeError, TypeError):  # bfloat16, for one
                return value.__reduce_ex__(5)
        return super().reducer_override(value)
