import os
import signal

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from envtools.testing import ScriptedEnv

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
