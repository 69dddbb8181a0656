"""The manual names the versions that these tests run on."""

from importlib.metadata import version

import pytest

from conformance import manual


@pytest.mark.parametrize("family", manual.ROWS)
def test_the_version_tried_is_the_one_installed(family):
    for entry in manual.ROWS[family].versions.split(", "):
        package, tried = entry.split()
        assert version(package) == tried
