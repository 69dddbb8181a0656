#!/usr/bin/env bash
# Runs Python for Windows under Wine, with this checkout on its path: .ci/wine.sh -m pytest
# With NUMPY=1 it has NumPy 1.26, whose default integer has only 32 bits on Windows.
#
# The first call sets everything up in .venv-wine. It needs Debian or Ubuntu on x86-64, with
# micromamba to fetch Python, and uv to fetch the wheels for Windows.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
home=${WINE_HOME:-$root/.venv-wine}

if ! command -v wine > /dev/null; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    $as_root apt-get install -qq --no-install-recommends wine wine64
fi

if [ ! -f "$home/python/python.exe" ]; then
    # Its last step tries to run the new Python, and cannot. So the next line is the real check.
    micromamba create --quiet --yes --root-prefix "$home/mamba" --prefix "$home/python" \
        --platform win-64 --channel conda-forge python=3.11 || true
    test -f "$home/python/python.exe"
fi

if [ "$root/pyproject.toml" -nt "$home/.ready" ] || [ "$root/constraints.txt" -nt "$home/.ready" ]; then
    install=("$root/.venv-tools/bin/uv" pip install --quiet --python "$root/.venv-tools/bin/python"
        --python-platform windows --python-version 3.11)
    "${install[@]}" --target "$home/python/Lib/site-packages" \
        --constraints "$root/constraints.txt" --requirements "$root/pyproject.toml" --extra dev
    "${install[@]}" --target "$home/numpy1" numpy==1.26.4
    touch "$home/.ready"
fi

export WINEPREFIX=$home/prefix
export WINEDEBUG=-all
# Leave out .NET, the browser, the debugger, and the mount manager, which slows each look at a file.
# Take Python's own C and C++ runtimes. Wine's lack some maths, and crash when torch raises an error.
runtimes=ucrtbase,vcruntime140,vcruntime140_1,msvcp140
export WINEDLLOVERRIDES="mscoree=;mshtml=;winedbg.exe,mountmgr.sys=d;$runtimes=n,b"
export WINEPATH="Z:$home/python;Z:$home/python/Library/bin"
export KMP_AFFINITY=disabled # torch's OpenMP would ask Wine about cores, and abort
export PYTHONPATH=Z:$root
# Compiled files are kept, as tests start many interpreters, but apart from those of Linux.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=Z:$home/bytecode
export NUMBA_CACHE_DIR=Z:$home/kernels
if [ "${NUMPY:-2}" = 1 ]; then
    PYTHONPATH="$PYTHONPATH;Z:$home/numpy1"
    NUMBA_CACHE_DIR=Z:$home/numpy1/kernels
fi

# Under Wine, Python starts only if its three streams are pipes.
: | wine "$home/python/python.exe" "$@" 2>&1 | cat
