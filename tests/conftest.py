import os

import pytest
from gymnasium.vector import VectorEnv

os.environ.setdefault("OMP_NUM_THREADS", "1")  # test files run side by side, one to a core


@pytest.fixture(autouse=True)
def restore_shared_metadata():
    """ALE writes its mode into the dict that all vector envs inherit."""
    saved = dict(VectorEnv.metadata)
    yield
    VectorEnv.metadata.clear()
    VectorEnv.metadata.update(saved)
