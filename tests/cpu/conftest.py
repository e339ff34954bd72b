import pytest
import torch

from hjtorch._ops.backends import cpp


@pytest.fixture(params=cpp.instruction_sets())
def instruction_set(request):
    with cpp.using(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def set_threads():
    """Sets the number of torch's threads, on which the choice of method depends. A test starts with one."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=[None, 0.3], ids=["max_plus", "log_sum_exp"])
def eps(request):
    return request.param
