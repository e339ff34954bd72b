import pytest
import torch

from hjtorch._ops import cpp


@pytest.fixture(params=cpp.instruction_sets())
def instruction_set(request):
    with cpp.using(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    """Sets the number of torch's threads for this test. The work is split by it, whatever the cores."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=[None, 0.3], ids=["max_plus", "log_sum_exp"])
def eps(request):
    return request.param
