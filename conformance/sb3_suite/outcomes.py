"""Runs a package's tests in a process of their own, and says how each one ended."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

REPOSITORY = Path(__file__).parents[2]
SECONDS_PER_TEST = 600


class Outcomes(NamedTuple):
    """Tests by their pytest ids. `failed` gives each one's error message."""

    passed: list[str]
    skipped: list[str]
    failed: dict[str, str]


def run_tests(root, arguments):
    report = root / "report.xml"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--durations=20"]
    command += ["--disable-warnings", f"--timeout={SECONDS_PER_TEST}", f"--junitxml={report}"]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    status = subprocess.run([*command, *arguments], cwd=root, env=environment).returncode
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        pytest.skip("no test of this package was chosen")
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), "the run broke off"
    return read_report(report)


def read_report(report):
    outcomes = Outcomes(passed=[], skipped=[], failed={})
    for case in ElementTree.parse(report).iter("testcase"):
        _, file, *classes = case.get("classname").split(".")
        test = "::".join([f"tests/{file}.py", *classes, case.get("name")])
        faults = case.findall("failure") + case.findall("error")
        if faults:
            outcomes.failed[test] = faults[0].get("message")
        elif case.find("skipped") is not None:
            outcomes.skipped.append(test)
        else:
            outcomes.passed.append(test)
    return outcomes
