import pytest
from gymnasium.vector import VectorEnv


@pytest.fixture(autouse=True)
def restore_shared_metadata():
    """ALE writes its mode into the dict that all vector envs inherit."""
    saved = dict(VectorEnv.metadata)
    yield
    VectorEnv.metadata.clear()
    VectorEnv.metadata.update(saved)
