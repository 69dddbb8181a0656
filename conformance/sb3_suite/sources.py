"""Fetches the tests of an installed package, which only its source package holds."""

import subprocess
import sys
import tarfile
from importlib.metadata import version


def unpack_tests(package, cache, folder):
    """Unpack a package's tests and pytest settings into `folder`, and return their root."""
    release = f"{package}-{version(package)}"
    archive = cache / f"{release}.tar.gz"
    if not archive.exists():
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--dest", cache]
        subprocess.run([*pip, "--no-binary", package, f"{package}=={version(package)}"], check=True)

    # The package's code stays behind, so that the tests import the installed one.
    wanted = (f"{release}/tests/", f"{release}/pyproject.toml")
    with tarfile.open(archive) as tar:
        members = [member for member in tar if member.name.startswith(wanted)]
        tar.extractall(folder, members, filter="data")
    return folder / release
