"""`run_workers`: the parent's side.

The budget lives in the parent, and a claim is a message. So there is no lock that a worker could
hold when it dies or stalls.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, overload

from envtools._data import checks
from envtools._processes import child, protocol
from envtools._processes.channel import Channel
from envtools._processes.child import StallTimer
from envtools._processes.failure import Failure
from envtools._processes.protocol import Worker, encode_request, replies
from envtools._processes.serialization import Payload, seed_everything, seed_for, serialize
from envtools.parallel._setup import ONE_THREAD

# A worker's side of `run_workers`.
#
# The parent sends `build`, and `run` once every worker is built. A claim answers the open request
# early, and the parent's grant is the next one. So the function's result answers the last grant:
#
#     run -> claim, grant -> claim, ..., grant -> Finished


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

        Args:
            k: How many steps this worker would take next.

        Returns:
            How many are granted: fewer at the end, and 0 once the budget is spent or the run is
            being stopped.
        """
        claim = protocol.encode_reply(checks.integer("k", k))
        with self._lock:
            if self._finished:
                return 0
            try:
                self._channel.send(claim)
                _, grant = protocol.decode_request(self._channel.receive())
            except (EOFError, OSError):
                return 0
            granted, self.steps = grant
        return granted

    def _finish(self) -> None:
        """Give the channel back, even if the function has left a thread that still claims."""
        with self._lock:
            self._finished = True


class FunctionRunner:
    """The handler that runs the user's function."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def build(self, payload: Payload, rank: int, seed: int) -> None:
        self._fn, self._args = payload.load()
        self._context = WorkerContext(self._channel, rank, seed)
        seed_everything(seed)

    def run(self) -> Finished:
        try:
            return Finished(self._fn(self._context, *self._args))
        finally:
            self._context._finish()

    def close(self) -> None:
        """Do nothing: the function closes what it opens."""


def main(channel: Channel) -> None:
    protocol.serve(channel, FunctionRunner(channel))


Result = TypeVar("Result")


@overload
def run_workers(
    fn: Callable[..., Result],
    *,
    workers: int,
    total_steps: int,
    args: Sequence[object] = (),
    seed: int | None = None,
    timeout: float | None = None,
    on_failure: Literal["raise"] = "raise",
    progress: bool = False,
) -> list[Result]: ...
@overload
def run_workers(
    fn: Callable[..., Result],
    *,
    workers: int,
    total_steps: int,
    args: Sequence[object] = (),
    seed: int | None = None,
    timeout: float | None = None,
    on_failure: Literal["raise", "continue"],
    progress: bool = False,
) -> list[Result | None]: ...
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
) -> list[Result] | list[Result | None]:
    """Run `fn(ctx, *args)` in new processes that share a step budget.

    The workers begin together, each with its own seed and one compute thread. However this call
    ends, Ctrl-C and the death of this process included, none of them is left.

    Args:
        fn: It gets a `WorkerContext`, and should loop `while steps := ctx.claim(k)`.
        workers: How many processes to run, up to 4,096.
        total_steps: The budget. The grants add up to exactly this.
        args: Each worker gets a copy, except that torch tensors are shared, as are the queues,
            locks and values of `multiprocessing.get_context("spawn")`.
        seed: The workers' seeds derive from it.
        timeout: A worker has stalled if it neither claims nor returns for this many seconds.
        on_failure: With `"continue"`, a failure gives a warning and the result None, and the
            other workers finish the budget. The failed worker's grants count as spent.
        progress: Show one progress bar for all workers.

    Returns:
        What `fn` returned in each worker, by rank.

    Raises:
        WorkerError: A worker raised, exited, was killed or stalled. With `"continue"`: all did.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {checks.brief(fn)}")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, such as (model,), got {checks.brief(args)}")
    workers = checks.integer("workers", workers, 1, child.MAX_CHILDREN)
    total_steps = checks.integer("total_steps", total_steps)
    seed = checks.seed(seed)
    timeout = checks.seconds("timeout", timeout)
    progress = checks.flag("progress", progress)
    checks.choice("on_failure", on_failure, ("raise", "continue"))

    from tqdm.auto import tqdm

    run = _Run(total_steps, timeout, carry_on=on_failure == "continue")
    grace = child.ABORT_SECONDS
    try:
        run.build(fn, args, workers, seed)
        with tqdm(total=total_steps, unit="step", unit_scale=True, disable=not progress) as bar:
            results = run.serve_claims(show=lambda steps: bar.update(steps - bar.n))
        grace = child.CLOSE_SECONDS
        return results
    finally:
        child.stop_all(run.workers, grace)


class _Run:
    """The workers of one call, and their budget."""

    def __init__(self, total_steps: int, timeout: float | None, carry_on: bool) -> None:
        self.workers: list[Worker] = []
        self._total_steps = total_steps
        self._timeout = timeout
        self._carry_on = carry_on
        self._granted = 0
        self._failed: set[Worker] = set()

    def build(self, fn: object, args: Sequence[object], count: int, seed: int | None) -> None:
        """Start the workers, and wait until each has loaded the function."""
        for rank in range(count):
            # Each needs its own payload: a shared tensor's handle can be used only once.
            payload = serialize("fn and args", (fn, args), share_tensors=True)
            self.workers.append(Worker(main, rank, payload.descriptors, ONE_THREAD))
            request = encode_request("build", payload, rank, seed_for(seed, rank))
            self.workers[rank].send(request, StallTimer.for_start(self._timeout))
        for worker, reply in replies(self.workers):
            if reply.failure:
                self._fail(worker, reply.failure)

    def serve_claims(self, show: Callable[[int], object]) -> list[Any]:
        """Run the function in every worker, and return the results. `show` gets the steps."""
        results = [None] * len(self.workers)
        running = [worker for worker in self.workers if worker not in self._failed]
        for worker in running:
            self._send(worker, "run")
        for worker, reply in replies(running, on_check=lambda: show(self._granted)):
            if reply.failure:
                self._fail(worker, reply.failure)
            elif isinstance(reply.result, Finished):
                results[worker.rank] = reply.result.result
                worker.channel.hang_up()  # so that it exits, and frees its memory
            else:
                steps = min(reply.result, self._total_steps - self._granted)
                self._granted += steps
                self._send(worker, "grant", steps, self._granted)
        show(self._granted)
        return results

    def _send(self, worker: Worker, method: str, *arguments: int) -> None:
        timer = StallTimer(self._timeout, "stalled: it made no claim for {:g} s")
        worker.send(encode_request(method, *arguments), timer)

    def _fail(self, worker: Worker, failure: Failure) -> None:
        error = failure.error(f"worker {worker.rank}", worker.rank)
        worker.kill()
        self._failed.add(worker)
        if not self._carry_on or len(self._failed) == len(self.workers):
            raise error
        warnings.warn(f"going on without a worker: {error}", RuntimeWarning, stacklevel=4)
