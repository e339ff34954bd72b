"""Arithmetic that is coarser than its dtype, by emulation."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hjtorch.optim import HessianFree
from hjtorch.optim._space import wide
from tests.optim.problems import train

pytestmark = pytest.mark.filterwarnings("error:HessianFree")


def to_tf32(x):
    rounded = ((x.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return x + (rounded - x.detach())


def run(rounds, channels, stochastic=False):
    """30 steps on a convolutional net whose products round their operands whenever `rounds()`."""
    torch.manual_seed(0)
    layers, x = nn.ModuleList([nn.Conv1d(2, channels, 3), nn.Conv1d(channels, 1, 1)]), torch.randn(16, 2, 8)
    y = x[:, :1, 1:-1].tanh() + 0.1 * torch.randn(16, 1, 6)

    def apply(layer, h):
        cast = to_tf32 if rounds() else torch.clone
        return F.conv1d(cast(h), cast(layer.weight), layer.bias)

    optimizer = HessianFree(layers.parameters(), stochastic=stochastic)
    return train(optimizer, lambda: F.mse_loss(apply(layers[1], apply(layers[0], x).tanh()), y), 30)


@pytest.fixture
def tf32_products():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "rounds", [lambda: torch.backends.cudnn.allow_tf32, lambda: torch.backends.cuda.matmul.allow_tf32]
)
def test_a_full_batch_step_switches_tf32_off(rounds, tf32_products):
    assert rounds() and run(rounds, 1) == run(lambda: False, 1) and rounds()


def test_a_stochastic_step_leaves_tf32_on():
    assert run(lambda: torch.backends.cudnn.allow_tf32, 1, True) == run(lambda: True, 1, True)


@pytest.mark.parametrize("channels", [1, 5])
def test_rounding_that_cannot_be_switched_off_fails_no_line_search(channels):
    assert run(lambda: True, channels)[-1] < 1.1 * run(lambda: False, channels)[-1]


def test_float64_work_leaves_an_apple_gpu():
    tensor = SimpleNamespace(is_mps=True, cpu=lambda: torch.ones(2))
    assert wide(tensor).dtype == torch.float64
