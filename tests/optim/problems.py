"""Small problems, and ways to look at an optimiser, that the tests share."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

both_regimes = pytest.mark.parametrize("stochastic", [False, True], ids=["full", "stochastic"])
both_curvatures = pytest.mark.parametrize("gauss_newton", [False, True], ids=["loss", "outputs"])


def regression(*middle, seed=0, points=32):
    """A float64 tanh net with `middle` inside it, and data for it."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 6), *middle, nn.Tanh(), nn.Linear(6, 2)).double()
    x = torch.randn(points, 3, dtype=torch.float64)
    return model, x, torch.sin(x[:, :2] + x[:, 2:] / 2)


def closure_for(model, x, y, gauss_newton=True, loss=F.mse_loss):
    def closure():
        outputs = model(x)
        return (loss(outputs, y), outputs) if gauss_newton else loss(outputs, y)

    return closure


def train(optimizer, closure, steps, curvature_closure=None):
    return [optimizer.step(closure, curvature_closure).item() for _ in range(steps)]


def flat(tensors):
    return torch.cat([t.detach().flatten() for t in tensors])


def snapshot(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()))


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
