import os

import pytest

os.environ.setdefault("MUJOCO_GL", "disable")  # nothing is drawn, and there may be no display
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the networks are tiny, and workers need the cores

pytest.register_assert_rewrite("conformance.reference", "conformance.round_trip")


def pytest_addoption(parser):
    parser.addoption(
        "--sb3-tests",
        default="",
        metavar="EXPRESSION",
        help="choose among the tests of SB3 and sb3-contrib by file or name, as -k does",
    )
