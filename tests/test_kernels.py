"""The kernel cache never serves stale code, and kernels need none of Numba's private names."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import envtools

PACKAGE = Path(envtools.__file__).parent


def python(code, cwd=PACKAGE.parent, **env):
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=cwd, env=os.environ | env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_an_upgrade_of_a_helper_in_another_file_reaches_a_cached_kernel(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "envtools", ignore=shutil.ignore_patterns("__pycache__"))
    code = """
from envtools import Steps, returns
steps = Steps([1, 4], terminated=[0, 1], truncated=[0, 0])
print(returns.td_lambda(steps, next_value=[0, 0], gamma=0.5, lam=1).tolist())
"""
    assert python(code, tmp_path) == "[3.0, 4.0]"
    with (tmp_path / "envtools" / "_data" / "boundary.py").open("a") as file:
        file.write("\ndef continues(valid, b, c, d, e):\n    return valid & ~valid\n")
    assert python(code, tmp_path) == "[1.0, 4.0]"


HELPERS = """
from envtools._jit import helper

SCALE = 2

@helper
def scaled(x):
    return x * SCALE
"""
KERNEL = """
from envtools._jit import kernel
from helpers import scaled

@kernel
def total(x):
    return scaled(x) + 100
"""
WITHOUT_PRIVATE_NAMES = """
from numba.core import caching, cpu
del caching.CompileResultCacheImpl.rebuild, caching.IndexDataCacheFile.save, cpu._options_mixin._nrt
"""


@pytest.fixture
def run_kernel(tmp_path):
    """Call a kernel in a new process. Give its result, and whether it came from the cache."""

    def run(helpers=HELPERS, kernels=KERNEL, before=""):
        (tmp_path / "helpers.py").write_text(helpers)
        (tmp_path / "kernels.py").write_text(kernels)
        output = python(
            f"{before}\nimport kernels\nprint(kernels.total(1))",
            PYTHONPATH=str(tmp_path),
            PYTHONDONTWRITEBYTECODE="1",
            NUMBA_CACHE_DIR=str(tmp_path),
            NUMBA_DEBUG_CACHE="1",
        )
        return int(output.split()[-1]), "data loaded" in output

    return run


def test_the_cache_is_keyed_on_the_source_of_a_kernel_and_its_helpers(run_kernel):
    assert run_kernel() == (102, False)
    assert run_kernel(helpers=HELPERS.replace("2", "3")) == (103, False)
    assert run_kernel(kernels=KERNEL.replace("100", "200")) == (202, False)
    assert run_kernel() == (102, True)


def test_a_cached_kernel_is_compiled_again_if_its_file_is_damaged(run_kernel, tmp_path):
    run_kernel()
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[:100])
    assert [run_kernel(), run_kernel()] == [(102, False), (102, True)]


@pytest.mark.parametrize(
    "removal",
    [WITHOUT_PRIVATE_NAMES, "import numba; del numba.core.caching.CompileResultCacheImpl"],
)
def test_kernels_work_without_the_private_names_of_numba(run_kernel, removal):
    run_kernel()
    assert run_kernel(before=removal)[0] == 102
    assert run_kernel(helpers=HELPERS.replace("2", "3"), before=removal) == (103, False)


EVERY_KERNEL = """

import numpy as np
from envtools import Collector, NStepBuffer, ReplayBuffer, batching, returns
import gymnasium as gym

with Collector("CartPole-v1", length=40, seed=0) as collector:
    chunks = [collector.collect() for _ in range(3)]
chunk, results = chunks[0], []
value = chunk.obs[..., 0]
given = {"next_value": np.where(chunk.terminated, np.inf, value), "gamma": 0.9}
huge = np.full(chunk.shape, 1e4)
results += [returns.nstep(chunk, **given, n=3), returns.td_lambda(chunk, **given, lam=0.5)]
results += returns.gae(chunk, **given, value=value, lam=0.5)
results += returns.vtrace(chunk, **given, value=value, log_rho=huge)
results += [returns.retrace(chunk, **given, q=value, log_rho=huge)]
results += [NStepBuffer(n=3, gamma=0.9).add(chunk).reward]
for alpha in (None, 0.5):
    replay = ReplayBuffer(100, gamma=0.9, alpha=alpha, seed=0)
    for item in chunks:
        replay.add(item)
    batch = replay.sample(8, gamma=0.9, n=3)
    if alpha:
        replay.update_priorities(batch.index, np.arange(8.0))
    results += [batch.reward, batch.next_obs, replay.sample_sequences(4, length=5).obs]
results += [x.obs for x in batching.pack(batching.episodes(chunks), length=120, batch_size=2)]

env = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 4)
replay = ReplayBuffer(100, gamma=0.9, frame_stack=4, seed=0)
with Collector(env, length=40, seed=0) as collector:
    replay.add(collector.collect())
results += [replay.sample(8, gamma=0.9, n=3).next_obs]
flat = np.concatenate([np.ravel(result) for result in results])
"""


def test_everything_gives_the_same_results_with_the_compiler_off(tmp_path):
    path = tmp_path / "plain.npy"
    python(
        f"{EVERY_KERNEL}np.save({str(path)!r}, flat)",
        NUMBA_DISABLE_JIT="1",
        PYTHONWARNINGS="error::RuntimeWarning",
    )
    compiled = {}
    exec(EVERY_KERNEL, compiled)
    np.testing.assert_allclose(np.load(path), compiled["flat"], rtol=1e-5, atol=1e-6)
