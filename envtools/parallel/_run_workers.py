"""`run_workers`: processes that share a step budget.

The budget lives in the parent, and a claim is a message. So there is no lock that a worker could
hold when it dies or stalls.

The parent sends `build`, and `run` once every worker is built. A claim answers the open request
early, and the parent's grant is the next one. So the function's result answers the last grant:

    run -> claim, grant -> claim, ..., grant -> Finished
"""

from __future__ import annotations

import pickle
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from envtools._data import checks
from envtools._processes import child
from envtools._processes.channel import Channel
from envtools._processes.child import Worker, replies
from envtools._processes.failure import Failure
from envtools._processes.protocol import Handler, StallTimer, encode_request
from envtools._processes.serialization import Payload, seed_everything, seed_for, serialize
from envtools._system import MAX_CHILDREN

Result = TypeVar("Result")


class Finished(NamedTuple):
    """A worker's last reply. All earlier ones are claims, which are plain numbers of steps."""

    result: Any


class WorkerContext:
    """The first argument of a function that `run_workers` runs.

    Attributes:
        rank: This worker's number, from 0.
        seed: This worker's own seed. Python's and NumPy's global generators have it, and so has
            torch's, unless torch is first imported inside the function.
        steps: The steps granted to all workers, as of this worker's latest claim.
    """

    def __init__(self, channel: Channel, rank: int, seed: int) -> None:
        self.rank = rank
        self.seed = seed
        self.steps = 0
        self._channel = channel
        self._lock = threading.Lock()
        self._finished = False

    def claim(self, k: int) -> int:
        """Ask for steps of the shared budget.

        A claim is a round trip to the parent, so claim a chunk at a time.

        Args:
            k: How many steps this worker would take next.

        Returns:
            How many are granted: fewer at the end, and 0 once the budget is spent or the run is
            being stopped.
        """
        claim = pickle.dumps((checks.integer("k", k), None))  # the fields of a `Reply`
        with self._lock:
            if self._finished:
                return 0
            try:
                self._channel.send(claim)
                granted, self.steps = pickle.loads(self._channel.receive())
            except (EOFError, OSError):
                return 0
        return granted


class FunctionRunner(Handler):
    """The handler that runs the user's function."""

    def build(self, payload: Payload, rank: int, seed: int) -> None:
        self._fn, self._args = payload.load()
        self._context = WorkerContext(self._channel, rank, seed)
        seed_everything(seed)

    def run(self) -> Finished:
        try:
            return Finished(self._fn(self._context, *self._args))
        finally:
            # Take the channel back, even if the function has left a thread that still claims.
            with self._context._lock:
                self._context._finished = True


def run_workers(
    fn: Callable[..., Result],
    *,
    workers: int,
    total_steps: int,
    args: Sequence[object] = (),
    seed: int | None = None,
    timeout: float | None = None,
    on_failure: Literal["raise", "continue"] = "raise",
    progress: bool = False,
) -> list[Result | Any]:
    """Run `fn(ctx, *args)` in new processes that share a step budget.

    The workers begin together, each with its own seed and one compute thread. However this call
    ends, Ctrl-C and the death of this process included, none of them is left.

    If a worker's failure ends the run, the others get 0 from `claim`, and are killed after 1 s.

    Args:
        fn: It gets a `WorkerContext`, and should loop `while steps := ctx.claim(k)`.
        workers: How many processes to run, up to 4,096, or 512 on Windows.
        total_steps: The budget. The grants add up to exactly this.
        args: Each worker gets a copy, except that torch tensors are shared, as are the queues,
            locks and values of `multiprocessing.get_context("spawn")`. On Linux, shared tensors
            must fit into `/dev/shm`, which has 64 MB in Docker unless you pass `--shm-size`.
        seed: The workers' seeds derive from it.
        timeout: A worker has stalled if it neither claims nor returns for this many seconds.
            Starting up may take 60 s longer.
        on_failure: With `"continue"`, a failure gives a warning and the result None, and the
            other workers finish the budget. The failed worker's grants count as spent.
        progress: Show one progress bar for all workers.

    Returns:
        What `fn` returned in each worker, by rank, and None for any worker that failed.

    Raises:
        WorkerError: A worker raised, exited, was killed or stalled. With `"continue"`: all did.
    """
    checks.function("fn", fn)
    checks.instance("args", args, tuple | list, "a tuple, such as (model,)")
    workers = checks.integer("workers", workers, 1, MAX_CHILDREN)
    total_steps = checks.integer("total_steps", total_steps)
    seed = checks.seed(seed)
    timeout = checks.seconds("timeout", timeout)
    progress = checks.flag("progress", progress)
    checks.choice("on_failure", on_failure, ("raise", "continue"))

    from tqdm.auto import tqdm

    started: list[Worker] = []
    failed: set[Worker] = set()
    results: list[Any] = [None] * workers
    granted = 0

    def drop(worker: Worker, failure: Failure) -> None:
        """End a worker that has failed, and the whole run unless it may go on without."""
        error = failure.error(f"worker {worker.rank}", worker.rank)
        worker.kill()
        failed.add(worker)
        if on_failure == "raise" or len(failed) == workers:
            raise error
        warnings.warn(f"going on without a worker: {error}", RuntimeWarning, stacklevel=3)

    grace = child.ABORT_SECONDS
    try:
        for rank in range(workers):
            # Each needs its own payload: a shared tensor's handle can be used only once.
            payload = serialize("fn and args", (fn, args), share_tensors=True)
            started.append(Worker(FunctionRunner, rank, payload.handles, child.ONE_THREAD))
            request = encode_request("build", payload, rank, seed_for(seed, rank))
            started[rank].send(request, StallTimer.for_start(timeout))
        for worker, reply in replies(started):  # none runs until all have loaded the function
            if reply.failure:
                drop(worker, reply.failure)

        stalled = "stalled: it made no claim for {:g} s"
        running = [worker for worker in started if worker not in failed]
        for worker in running:
            worker.send(encode_request("run"), StallTimer(timeout, stalled))
        with tqdm(total=total_steps, unit="step", unit_scale=True, disable=not progress) as bar:
            for worker, reply in replies(running):
                if reply.failure:
                    drop(worker, reply.failure)
                elif isinstance(reply.result, Finished):
                    results[worker.rank] = reply.result.result
                    worker.channel.hang_up()  # so that it exits, and frees its memory
                else:
                    steps = min(reply.result, total_steps - granted)
                    granted += steps
                    worker.send(pickle.dumps((steps, granted)), StallTimer(timeout, stalled))
                    bar.update(steps)
        grace = child.CLOSE_SECONDS
        return results
    finally:
        child.stop_all(started, grace)
