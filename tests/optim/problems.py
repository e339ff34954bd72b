"""Small problems, and ways to look at an optimiser, that the tests share."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hjtorch.optim._closure import Cache
from hjtorch.optim._misuse import OutsideGradients
from hjtorch.optim._objective import Objective
from hjtorch.optim._ranks import Ranks
from hjtorch.optim._space import Space

both_regimes = pytest.mark.parametrize("stochastic", [False, True], ids=["full", "stochastic"])
both_curvatures = pytest.mark.parametrize("gauss_newton", [False, True], ids=["loss", "outputs"])


def objective_for(params, closure, need, find="none", differences=False, separate=False):
    """An `Objective` that has been started, and its gradient."""
    space, closures = Space([{"params": list(params), "lr": 1}]), [closure]
    others = [lambda: closure()] if separate else closures
    objective = Objective(closures, others, Ranks(None, space), Cache(), OutsideGradients())
    objective.gauss_newton, objective.differences = find, differences
    with torch.no_grad():
        return objective, objective.start(space.read(), need)[1]


def regression(*middle, seed=0, points=32):
    """A float64 tanh net with `middle` inside it, and data for it."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 6), *middle, nn.Tanh(), nn.Linear(6, 2)).double()
    x = torch.randn(points, 3, dtype=torch.float64)
    return model, x, torch.sin(x[:, :2] + x[:, 2:] / 2)


def classification(*middle):
    """A float64 tanh net with `middle` inside it, and the probabilities of four classes that it can learn."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 12), *middle, nn.Tanh(), nn.Linear(12, 4)).double()
    x = torch.randn(96, 6, dtype=torch.float64)
    return model, x, (3 * torch.sin(x[:, :4] + x[:, 2:])).softmax(1)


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
