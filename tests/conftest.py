import os
import signal

import pytest
from gymnasium.vector import VectorEnv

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
