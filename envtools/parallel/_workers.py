"""`run_workers`, and the parent's watch over its workers.

The budget lives in the parent, and a claim is a message. So there is no lock that a worker could
hold when it dies or stalls.
"""

from __future__ import annotations

import pickle
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

from envtools._data import checks
from envtools._processes import child, shipping
from envtools._processes.failure import Failure, WorkerError
from envtools.parallel import _context
from envtools.parallel._patience import CHECK_SECONDS, Patience
from envtools.parallel._setup import ONE_THREAD, seed_for


def run_workers(
    fn: Callable[..., Any],
    *,
    workers: int,
    total_steps: int,
    args: Sequence[Any] = (),
    seed: int | None = None,
    timeout: float | None = None,
    on_failure: Literal["raise", "continue"] = "raise",
    progress: bool = False,
) -> list[Any]:
    """Run `fn(ctx, *args)` in new processes that share a step budget. Return the results by rank.

    The workers begin together, each with its own seed and one compute thread. However this call
    ends, Ctrl-C and the death of this process included, none of them is left.

    Args:
        fn: It gets a `WorkerContext`, and should loop `while steps := ctx.claim(k)`.
        workers: How many processes to run.
        total_steps: The budget. The grants add up to exactly this.
        args: Each worker gets a copy, except that torch tensors are shared, as are the queues,
            locks and values of `multiprocessing.get_context("spawn")`.
        seed: The workers' seeds derive from it.
        timeout: A worker has stalled if it neither claims nor returns for this many seconds.
        on_failure: With `"continue"`, a failure gives a warning and the result None, and the
            other workers finish the budget. The failed worker's grants count as spent.
        progress: Show one progress bar for all workers.

    Raises:
        WorkerError: A worker raised, exited, was killed or stalled. With `"continue"`: all did.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {checks.brief(fn)}")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, such as (model,), got {checks.brief(args)}")
    workers, seed = checks.integer("workers", workers), checks.seed(seed)
    timeout, progress = checks.seconds("timeout", timeout), checks.flag("progress", progress)
    checks.choice("on_failure", on_failure, ("raise", "continue"))
    run = _Run(checks.integer("total_steps", total_steps), timeout)

    from tqdm.auto import tqdm

    crew: list[_Worker] = []
    grace = child.ABORT_SECONDS
    try:
        for rank in range(workers):
            parcel = shipping.pack("fn and args", (fn, args), share_tensors=True)
            crew.append(_Worker(run, rank, parcel.descriptors))
            crew[-1].begin(pickle.dumps((parcel, rank, seed_for(seed, rank))))
        with tqdm(total=run.total, unit="step", unit_scale=True, disable=not progress) as bar:
            results = _watch(run, crew, on_failure == "continue", bar)
        grace = child.CLOSE_SECONDS
        return results
    finally:
        try:
            child.stop(crew, grace)
        finally:
            run.begun.set()  # frees the threads; any sooner, it would start the waiting workers


class _Run:
    """What the threads that serve the workers have in common."""

    def __init__(self, total: int, timeout: float | None) -> None:
        self.total, self.timeout, self.steps = total, timeout, 0
        self.begun, self.news = threading.Event(), threading.Event()
        self._lock = threading.Lock()

    def claim(self, wanted: int) -> tuple[int, int]:
        with self._lock:
            granted = min(wanted, self.total - self.steps)
            self.steps += granted
            return granted, self.steps


class _Worker(child.Child):
    """A process, and a thread that serves it, so that one stuck in mid-message blocks nobody."""

    def __init__(self, run: _Run, rank: int, descriptors: list[int]) -> None:
        super().__init__(_context.main, descriptors, ONE_THREAD)
        self.rank, self.ready, self.heard = rank, False, False
        self._run, self._patience = run, Patience(run.timeout, starting=True)
        self._last: tuple[str, Any] | None = None

    def begin(self, request: bytes) -> None:
        self._thread = threading.Thread(target=self._serve, args=(request,), daemon=True)
        self._thread.start()

    def _serve(self, request: bytes) -> None:
        try:
            self.channel.send(request)
            while (message := pickle.loads(self.channel.receive()))[0] in ("ready", "claim"):
                self.heard = True
                if message[0] == "claim":
                    self.channel.send(pickle.dumps(self._run.claim(message[1])))
                else:
                    self.ready = True
                    self._run.news.set()
                    self._run.begun.wait()
                    self.channel.send(b"")
            self._last = message
        except (EOFError, OSError):
            self._last = ("lost", None)
        self._run.news.set()

    def outcome(self) -> tuple[str, Any] | None:
        """Return `("result", pickled)` or `("failure", Failure)`, or None while it is at work."""
        if self._last is None and self.process.poll() is not None:
            self._thread.join(0.5)  # its last words may be on their way; a fork may hold the socket
            self._last = self._last or ("lost", None)
        if self._last is not None:
            return ("failure", self.death()) if self._last[0] == "lost" else self._last
        if self.heard or (self.ready and not self._run.begun.is_set()):
            self.heard, self._patience = False, Patience(self._run.timeout)
        if self._patience.spent():
            self.channel.hang_up()  # `stall` wakes a stopped worker, which must get no more steps
            return "failure", self.stall(self._patience.complaint("claim"))
        return None


def _watch(run: _Run, crew: list[_Worker], carry_on: bool, bar: Any) -> list[Any]:
    results: list[Any] = [None] * len(crew)
    working, failures = list(crew), 0
    while working:
        run.news.wait(CHECK_SECONDS)
        run.news.clear()
        for worker in working.copy():
            if (outcome := worker.outcome()) is None:
                continue
            working.remove(worker)
            kind, value = outcome
            if kind == "result":
                try:
                    results[worker.rank] = pickle.loads(value)
                    continue
                except Exception as error:
                    value = Failure(f"returned a result that could not be unpickled: {error!r}")
            failures += 1
            failure: WorkerError = value.error(f"worker {worker.rank}", worker.rank)
            worker.kill()
            if not carry_on or failures == len(crew):
                raise failure
            warnings.warn(f"going on without a worker: {failure}", RuntimeWarning, stacklevel=3)
        if all(worker.ready for worker in working):
            run.begun.set()
        bar.update(run.steps - bar.n)
    return results
