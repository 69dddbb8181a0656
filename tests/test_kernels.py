"""The kernel cache never serves stale code, and kernels need none of Numba's private names."""

import importlib
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core import caching, cpu, runtime

import envtools
from envtools import _jit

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
from typing import NamedTuple
import numpy as np
from envtools._jit import helper

SCALE = 2
OFFSET = 100
TABLE = np.zeros(5000, np.int64)
TABLE[2500] = 1000

class Pair(NamedTuple):
    first: int
    second: int

@helper
def inner(x, shift=10):
    return x * SCALE + shift

@helper
def outer(x):
    return inner(x) + TABLE[2500]
"""
KERNEL = """
from envtools._jit import kernel

@kernel
def total(pair):
    return outer(pair.first) + helpers.OFFSET
"""


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Load a kernel anew, as a new process does. Give its result, and whether it was cached."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    path = tmp_path / "kernels.py"
    path.write_text(KERNEL)

    def run(source=HELPERS):
        helpers = types.ModuleType("envtools._helpers")
        kernels = types.ModuleType("envtools._kernels")
        for module in (helpers, kernels):
            monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(source, vars(helpers))
        vars(kernels).update(helpers=helpers, outer=helpers.outer)
        exec(compile(KERNEL, path, "exec"), vars(kernels))
        result = kernels.total(helpers.Pair(first=1, second=3))
        return result, bool(kernels.total.stats.cache_hits)

    return run


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("x * SCALE", "x - SCALE", 1109),
        ("SCALE = 2", "SCALE = 3", 1113),
        ("shift=10", "shift=20", 1122),
        ("OFFSET = 100", "OFFSET = 200", 1212),
        ("= 1000", "= 2000", 2112),
        ("first: int\n    second: int", "second: int\n    first: int", 1112),
    ],
)
def test_the_cache_is_keyed_on_all_that_a_kernel_holds(run_kernel, old, new, expected):
    assert run_kernel() == (1112, False)
    assert run_kernel(HELPERS.replace(old, new)) == (expected, False)


def test_a_cached_kernel_is_reused_unless_its_file_is_damaged(run_kernel, tmp_path):
    assert [run_kernel(), run_kernel()] == [(1112, False), (1112, True)]
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[:100])
    assert [run_kernel(), run_kernel()] == [(1112, False), (1112, True)]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (caching, "CompileResultCacheImpl"),
        (caching, "IndexDataCacheFile"),
        (caching, "NullCache"),
        (runtime, "rtsys"),
        (caching.CacheImpl, "locator"),
        (caching.CacheImpl, "filename_base"),
        (caching.CompileResultCacheImpl, "rebuild"),
        (caching.CompileResultCacheImpl, "reduce"),
        (caching.IndexDataCacheFile, "load"),
        (caching.IndexDataCacheFile, "save"),
    ],
)
def test_kernels_are_right_without_a_private_name_of_numba(run_kernel, monkeypatch, owner, name):
    run_kernel()
    monkeypatch.delattr(owner, name)
    monkeypatch.delitem(sys.modules, "envtools._jit_cache")
    assert run_kernel(HELPERS.replace("SCALE = 2", "SCALE = 3")) == (1113, False)


def test_kernels_compile_without_the_private_option(run_kernel, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(cpu._options_mixin, "_nrt")
        importlib.reload(_jit)
        result = run_kernel()
    importlib.reload(_jit)
    assert result == (1112, False)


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
