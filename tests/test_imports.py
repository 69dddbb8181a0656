"""What a fresh interpreter loads, and what it can do without."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import envtools
from tests.vector import helpers as h

PACKAGE = Path(envtools.__file__).parent


def python(code, cwd=PACKAGE.parent, **env):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=cwd, env=inherited | env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_import_loads_nothing_heavy():
    loaded = set(python("import sys, envtools; print(*sys.modules)").split())
    assert "envtools" in loaded
    assert not loaded & {"torch", "numba", "ale_py", "ray", "matplotlib", "minari"}


@pytest.mark.parametrize(
    ("extra", "module"), [("torch", "torch"), ("plot", "matplotlib"), ("minari", "minari")]
)
def test_a_missing_extra_is_named(extra, module):
    code = f"""
import sys
sys.modules["{module}"] = None
try:
    import envtools.{extra}
except ImportError as error:
    print(error)
"""
    assert f"'{extra}' extra" in python(code)


@pytest.mark.parametrize("writable", [True, False])
def test_kernels_are_cached_if_possible_and_work_if_not(tmp_path, writable):
    copy = tmp_path / "envtools"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__"))
    home = tmp_path / "home"
    if not writable:  # a file in a folder's place stops even a user whom permissions do not
        for path in (home, copy / "returns" / "__pycache__"):
            path.touch()
    code = """
import envtools
steps = envtools.Steps([1, 4], terminated=[0, 1], truncated=[0, 0])
print(envtools.__file__)
print(envtools.returns.td_lambda(steps, next_value=[0, 0], gamma=0.5, lam=1).tolist())
"""
    output = python(code, tmp_path, HOME=str(home), XDG_CACHE_HOME=str(home))
    assert output.splitlines() == [str(copy / "__init__.py"), "[3.0, 4.0]"]
    assert any(tmp_path.rglob("*.nbi")) == writable


def test_eight_processes_compile_at_once_on_a_cold_cache(tmp_path):
    code = """
from envtools import Steps, returns
from envtools.parallel import run_workers

def target(ctx=None):
    steps = Steps([1, 4], terminated=[0, 1], truncated=[0, 0])
    return returns.td_lambda(steps, next_value=[0, 0], gamma=0.5, lam=1).tolist()

print([*run_workers(target, workers=8, total_steps=1), target()])  # the last reads their cache
"""
    assert python(code, NUMBA_CACHE_DIR=str(tmp_path)) == str([[3.0, 4.0]] * 9)
    assert any(tmp_path.rglob("*.nbi"))


def test_processes_that_cache_different_dtypes_at_once_keep_their_code_apart(tmp_path):
    """Each finds an empty cache, as in a race. Whichever file is written last, the index holds."""
    code = """
import numpy as np
from envtools import Steps, returns
steps = Steps([1, 4], terminated=[0, 1], truncated=[0, 0])
print(returns.td_lambda(steps, next_value=np.zeros(2, "{}"), gamma=0.5, lam=1).tolist())
"""
    for dtype in ("float32", "float64"):
        python(code.format(dtype), NUMBA_CACHE_DIR=str(tmp_path / dtype))
    shared = tmp_path / "float32"
    shutil.copytree(
        tmp_path / "float64", shared, ignore=shutil.ignore_patterns("*.nbi"), dirs_exist_ok=True
    )
    warm = python(code.format("float32"), NUMBA_CACHE_DIR=str(shared), NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in warm
    assert warm.endswith("[3.0, 4.0]")


@h.needs_limits
def test_kernels_work_when_the_cache_cannot_take_them(tmp_path):
    code = """
import resource, signal
from envtools import Steps, returns
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # writes fail, as on a full disk
steps = Steps([1, 4], terminated=[0, 1], truncated=[0, 0])
print(returns.td_lambda(steps, next_value=[0, 0], gamma=0.5, lam=1).tolist())
"""
    assert python(code, NUMBA_CACHE_DIR=str(tmp_path), PYTHONDONTWRITEBYTECODE="1") == "[3.0, 4.0]"


def test_kernels_work_from_a_zip_file(tmp_path):
    shutil.copytree(
        PACKAGE, tmp_path / "source/envtools", ignore=shutil.ignore_patterns("__pycache__")
    )
    archive = shutil.make_archive(tmp_path / "package", "zip", tmp_path / "source")
    code = """
from envtools import Steps, returns
steps = Steps([1], terminated=[1], truncated=[0])
print(".zip" in returns.__file__, returns.td_lambda(steps, next_value=[0], gamma=1, lam=1))
"""
    assert python(code, tmp_path, PYTHONPATH=archive, XDG_CACHE_HOME=str(tmp_path)) == "True [1.]"


def test_loading_kernels_leaves_the_garbage_collector_as_it_was():
    code = """
import gc
from envtools import Steps, returns
gc.{}()
returns.td_lambda(Steps([1], terminated=[1], truncated=[0]), next_value=[0], gamma=1, lam=1)
print(gc.isenabled())
"""
    assert [python(code.format(switch)) for switch in ("enable", "disable")] == ["True", "False"]
