"""The tests of Stable-Baselines3 and sb3-contrib pass with the classes of envtools swapped in."""

from pathlib import Path

import pytest
import tomllib

from conformance.sb3_suite.outcomes import run_tests
from conformance.sb3_suite.sources import unpack_tests

EXCEPTIONS = tomllib.loads((Path(__file__).parent / "sb3_suite" / "exceptions.toml").read_text())


def listed(kind, package):
    return [entry for entry in EXCEPTIONS.get(kind, []) if entry["package"] == package]


def excuse_for(test, package):
    """Return the error that a test is allowed to end with, or None."""
    for entry in listed("excused", package):
        if test.startswith(entry["test"]):
            return entry["error"]
    return None


@pytest.mark.timeout(0)  # each of their tests has a limit of its own
@pytest.mark.parametrize("package", ["stable_baselines3", "sb3_contrib"])
def test_nothing_fails_that_passes_on_stock(package, pytestconfig, tmp_path, capsys):
    root = unpack_tests(package, pytestconfig.cache.mkdir("sources"), tmp_path)
    arguments = ["-p", "conformance.sb3_suite.swap", "-k", pytestconfig.getoption("sb3_tests")]
    arguments += [f"--deselect={entry['test']}" for entry in listed("left_out", package)]
    ours = run_tests(root, arguments)

    excused = []
    faults = {}
    for test, message in ours.failed.items():
        error = excuse_for(test, package)
        if error is not None and error in message:
            excused.append(test)
        else:
            faults[test] = message

    failed_on_stock = {}
    if faults:
        failed_on_stock = run_tests(root, list(faults)).failed
    faults = {test: message for test, message in faults.items() if test not in failed_on_stock}

    with capsys.disabled():
        print(
            f"\n{root.name}: {len(ours.passed)} passed, {len(faults)} failed, "
            f"{len(excused)} excused, {len(ours.skipped)} skipped themselves, "
            f"{len(failed_on_stock)} failed on stock too",
            *failed_on_stock,
            sep="\n  ",
        )
    assert not faults, "\n".join(f"{test}: {message}" for test, message in faults.items())
    needless = [test for test in ours.passed if excuse_for(test, package) is not None]
    assert not needless, "these pass, and need no excuse"
