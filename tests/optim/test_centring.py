"""With a Jacobian, the steps of a network do not depend on how far away the origin of its inputs lies."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hjtorch.optim import HessianFree
from hjtorch.optim._assembly import jacobian_root
from hjtorch.optim._cost import Costs
from tests.optim.problems import flat, objective_for
from tests.optim.test_jacobian import laplace, mlp

OFFSET = torch.tensor([3e4, -7e4], dtype=torch.float64)


@pytest.fixture(autouse=True)
def always_a_jacobian(monkeypatch):
    monkeypatch.setattr(Costs, "pays", lambda *_: True)


class ByHand(nn.Module):
    """The first layer is a product and a separate sum."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.randn(1, 8))
        self.rest = mlp(8, 4, 1)

    def forward(self, x):
        return self.rest((x @ self.weight + self.bias).tanh())


def moved(net, offset):
    """The same function, of inputs that have this offset."""
    net = copy.deepcopy(net)
    with torch.no_grad():
        if isinstance(net, ByHand):
            net.bias -= offset @ net.weight
        else:
            net[0].bias -= net[0].weight @ offset
    return net


def equation(net, x, y):
    return (laplace(net, x) - y).square().mean() + net(x[:9]).square().mean()


def fit(net, x, y):
    return F.mse_loss(net(x)[..., 0], y)


def sequences(net, x, y):
    return fit(net, x.view(4, -1, 2), y.view(4, -1))


def problem(device="cpu"):
    x = torch.rand(80, 2, dtype=torch.float64, device=device)
    return x, (3 * x).sin().prod(1)


def train(params, closure, steps=5, **options):
    optimizer = HessianFree(params, **options)
    for _ in range(steps):
        optimizer.step(closure)
        assert optimizer.last_step.preconditioner == "jacobian" or optimizer.last_step.status == "converged"


@pytest.mark.parametrize("make", [partial(mlp, 2, 8, 4, 1), ByHand], ids=["linear", "by hand"])
@pytest.mark.parametrize("loss", [equation, fit, sequences])
def test_a_distant_origin_of_the_inputs_does_not_matter(make, loss, device):
    net, (x, y), offset = make().to(device, torch.float64), problem(device), OFFSET.to(device)
    before, results = loss(net, x, y).item(), []
    for inputs, other in (x + offset, moved(net, offset)), (x - offset, moved(net, -offset)):
        train(other.parameters(), partial(loss, other, inputs, y))
        assert loss(other, inputs, y) < before / 2
        results.append(other(inputs))
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)


def test_masked_rows_do_not_move_the_centre():
    net, (x, y) = mlp(2, 8, 4, 1).double(), problem()
    other, padded = copy.deepcopy(net), F.pad(x, (0, 0, 0, 20), value=-999)
    train(net.parameters(), partial(fit, net, x, y))
    train(other.parameters(), lambda: F.mse_loss(other(padded)[:80, 0], y))
    torch.testing.assert_close(flat(other.parameters()), flat(net.parameters()), rtol=0, atol=1e-6)


def test_detail_at_the_origin_of_a_long_interval_is_resolved():
    net, t = mlp(1, 12, 12, 1).double(), torch.linspace(0, 100, 300).double()[:, None].requires_grad_()

    def decay():
        u = net(t)
        (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        return (slope + u).square().mean() + (u[0, 0] - 1).square()

    train(net.parameters(), decay, steps=40)
    assert (net(t) - (-t).exp()).abs().max() < 1e-3


def test_a_weight_with_two_biases_is_left_out():
    (x, y), first, last = problem(), nn.Linear(2, 12).double(), nn.Linear(12, 1).double()
    second = torch.randn(12, dtype=torch.float64, requires_grad=True)
    params = [*first.parameters(), second, *last.parameters()]
    for biases, centred in ([first.bias], True), ([first.bias, second], False):

        def loss(biases=biases):
            return sum(F.mse_loss(last(F.linear(x, first.weight, b).tanh())[:, 0], y) for b in biases)

        objective, count = objective_for(params, loss, "jacobian", "all")[0], len(x) * len(biases)
        with torch.no_grad():
            root = jacobian_root(objective, [count], count, 0, 1, torch.ones(61, dtype=torch.bool))
        assert (root.centring is not None) == centred


def test_the_mean_is_over_all_closures():
    net, (x, y) = mlp(2, 8, 4, 1).double(), problem()
    x, other = x[x[:, 0].argsort()], copy.deepcopy(net)

    def squares(net, some):
        return (net(x[some])[:, 0] - y[some]).square().sum()

    train(net.parameters(), partial(squares, net, slice(None)))
    train(other.parameters(), [partial(squares, other, some) for some in (slice(30), slice(30, None))])
    torch.testing.assert_close(flat(other.parameters()), flat(net.parameters()), rtol=0, atol=1e-6)


def test_a_bounded_constant_leaves_the_network_centred():
    (x, y), net, results = problem(), mlp(2, 8, 4, 1).double(), []
    for offset in -OFFSET, OFFSET:
        other, gain = moved(net, offset), torch.ones((), dtype=torch.float64, requires_grad=True)
        groups = [{"params": other.parameters()}, {"params": [gain], "bounds": (0.9, 1.1)}]
        train(groups, partial(lambda f, c, z: F.mse_loss(c * f(z)[:, 0], y), other, gain, x + offset))
        results.append(other(x + offset))
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)


def linear_problem():
    x = 5 + torch.randn(200, 40, dtype=torch.float64)
    return nn.Linear(40, 1).double(), x, x @ torch.randn(40, dtype=torch.float64) + torch.randn(200) + 9


@pytest.mark.parametrize("penalised", ["weight", "bias"])
@pytest.mark.parametrize("written", [False, True], ids=["weight_decay", "in the loss"])
def test_a_penalty_refers_to_the_parameters_as_they_are(penalised, written):
    layer, x, y = linear_problem()
    named = dict(layer.named_parameters())
    decays = {name: 0.5 * (name == penalised and not written) for name in named}
    groups = [{"params": [p], "weight_decay": decays[name]} for name, p in named.items()]
    train(groups, lambda: fit(layer, x, y) + written * named[penalised].square().sum() / 4, steps=12)
    a, ridge = F.pad(x, (0, 1), value=1), x.new_tensor([penalised == "weight"] * 40 + [penalised == "bias"])
    exact = torch.linalg.solve(a.T @ a + 50 * ridge.diag(), a.T @ y)
    torch.testing.assert_close(flat(layer.parameters()), exact, rtol=0, atol=1e-7)


def test_a_bounded_bias_ends_at_the_constrained_minimum():
    layer, x, y = linear_problem()
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "bounds": (-1, 1)}]
    train(groups, partial(fit, layer, x, y), steps=12)
    assert layer.bias == 1
    exact = torch.linalg.lstsq(x, y[:, None] - 1).solution.T
    torch.testing.assert_close(layer.weight, exact, rtol=0, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_constant_input_does_not_throw_its_weight_away(dtype):
    layer, x, y = (item.to(dtype) for item in linear_problem())
    x[:, 3] = 0.7
    nn.init.zeros_(layer.weight)
    train(layer.parameters(), partial(fit, layer, x, y), steps=12)
    a = F.pad(x, (0, 1), value=1).double()[:, torch.arange(41) != 3]
    best = F.mse_loss(a @ torch.linalg.lstsq(a, y.double()).solution, y.double())
    assert fit(layer, x, y) < best * (1 + 1e-4)
    assert layer.weight.abs().max() < 100
