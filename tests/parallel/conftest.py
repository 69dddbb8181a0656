import pytest

from tests.vector import helpers as h


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = h.children()
    yield
    assert h.children() <= before
