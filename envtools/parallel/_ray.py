"""The backend that runs actors on Ray, and the local cluster that it starts if there is none."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from envtools._data import checks
from envtools._processes import protocol
from envtools._processes.child import ONE_THREAD
from envtools._processes.failure import Failure
from envtools._processes.protocol import CHECK_SECONDS, Reply, StallTimer
from envtools.parallel._actor import Actor

ray: Any = checks.require("ray", "ray")
_users = 0  # the open pools on a connection that this module made


class _RayActor:
    """Answers requests as a child process does, but Ray runs the loop and carries the messages."""

    def __init__(self, paths: list[str]) -> None:
        sys.path += [path for path in paths if path not in sys.path]  # the parent's
        self._actor = Actor()

    def answer(self, request: bytes) -> bytes:
        return protocol.answer(self._actor, request)


def actor_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Add the defaults to the user's options, and have Ray check them. This needs no cluster."""
    try:
        runtime = dict(given.get("runtime_env") or {})
        runtime["env_vars"] = {**ONE_THREAD, **runtime.get("env_vars", {})}
        # Without num_cpus, Ray places an actor on a node with a free core, but reserves none.
        options = {"scheduling_strategy": "SPREAD", **given, "runtime_env": runtime}
        ray.remote(**options)(_RayActor)
    except (TypeError, ValueError) as error:
        raise ValueError(f"ray_options={checks.brief(given)} do not suit Ray: {error}") from error
    return options


class RayHandle:
    """Has the `call` and `stop` of a `Worker`, for a Ray actor. The first request starts that."""

    def __init__(self, options: Mapping[str, Any], rank: int) -> None:
        self.rank = rank
        self._options = options
        self._actor: Any = None

    def call(self, request: bytes, timer: StallTimer, on_check: Callable[[], object]) -> Reply:
        pending = None
        while ray.is_initialized():  # otherwise any call to Ray would start a new cluster
            if self._actor is None:
                self._actor = ray.remote(**self._options)(_RayActor).remote(sys.path)
            if pending is None:
                pending = self._actor.answer.remote(request)
            try:
                return protocol.decode_reply(ray.get(pending, timeout=CHECK_SECONDS))
            except ray.exceptions.GetTimeoutError:
                pass
            except ray.exceptions.RayError as error:
                return Reply(failure=Failure(f"was lost by Ray: {error}"))
            on_check()
            if timer.expired():
                return Reply(failure=Failure(timer.message()))
        return Reply(failure=Failure("was lost, as Ray was shut down"))

    def stop(self, seconds: float) -> None:
        if self._actor is None or not ray.is_initialized():
            return
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._actor.answer.remote(protocol.encode_request("close")), timeout=seconds)
        if ray.is_initialized():  # it may have been shut down during that wait
            ray.kill(self._actor)


@contextlib.contextmanager
def connection() -> Iterator[None]:
    """Use the user's connection, or else `RAY_ADDRESS`, or else a local cluster."""
    global _users
    if not ray.is_initialized():
        if os.environ.get("RAY_ADDRESS", "") not in ("", "local"):
            ray.init()
        else:
            with loopback_only():
                ray.init(address="local", include_dashboard=False)
    elif not _users:
        yield
        return
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            ray.shutdown()


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Make the Ray nodes that start in this block neither listen nor call beyond this machine.

    Ray has no option for two parts of this. It reads the switch for loopback when it is imported.
    And with the dashboard and the statistics both off, it still starts the dashboard's process,
    whose one remaining module asks the cloud metadata addresses where it is running.
    """
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        with (
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            mock.patch("ray._private.node.Node.start_api_server"),
        ):
            yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
