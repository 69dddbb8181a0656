import os
import signal

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from envtools._processes import protocol
from envtools._processes.child import Worker
from envtools.testing import ScriptedEnv
from tests.vector.helpers import runnable, wait_until

os.environ.setdefault("OMP_NUM_THREADS", "1")  # test files run side by side, one to a core
# A job in the background ignores Ctrl-C, and so would the scripts that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def restore_shared_metadata():
    """ALE writes its mode into the dict that all vector envs inherit."""
    saved = dict(VectorEnv.metadata)
    yield
    VectorEnv.metadata.clear()
    VectorEnv.metadata.update(saved)


@pytest.fixture
def working_dict_info_to_list():
    envs = SyncVectorEnv([lambda: ScriptedEnv(1)])
    envs.reset = lambda **_: (None, {"key": np.zeros(1)})
    try:
        DictInfoToList(envs).reset()
    except KeyError:
        pytest.skip("this Gymnasium's DictInfoToList raises on an info key that has no mask")


@pytest.fixture
def only_idle_workers_stall(monkeypatch):
    """Let a short timeout run only while its worker sleeps or is stopped.

    A healthy worker then meets it however long a busy machine keeps it from a core, and a stalled
    one has the time to write out its stack.
    """
    check = Worker.check
    read_stack = Worker._stack

    def patient_check(worker):
        timer = worker._timer
        if runnable(worker.process.pid):
            worker._timer = protocol.StallTimer(None, "")
        reply = check(worker)
        worker._timer = timer
        return reply

    def whole_stack(worker):
        wait_until(lambda: not runnable(worker.process.pid))
        return read_stack(worker)

    monkeypatch.setattr(Worker, "check", patient_check)
    monkeypatch.setattr(Worker, "_stack", whole_stack)
    monkeypatch.setattr(protocol, "_LONGEST_GAP_SECONDS", 2 * protocol.CHECK_SECONDS)
