import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny networks are quicker on one thread, and their sums come out in a fixed order."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def restore_distribution_checks():
    """The first `torch.compile` of a process turns them off, and later tests rely on them."""
    yield
    torch.distributions.Distribution.set_default_validate_args(True)
