"""Workers that share a step budget, and actors that stream chunks to one learner."""

from envtools._processes.failure import WorkerError
from envtools.parallel._pool import ActorPool
from envtools.parallel._run_workers import WorkerContext, run_workers

__all__ = ["ActorPool", "WorkerContext", "WorkerError", "run_workers"]
