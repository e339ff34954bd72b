"""A state dict loads into the function that was saved, however that is written, and into no other."""

import math

import pytest
import torch
from torch.nn import functional

from hjtorch import convex, nn, pde
from tests.pde.problems import kinetic


def solve(initial, hamiltonian=kinetic):
    return pde.solve(initial, hamiltonian, convexity="convex")


def huber(delta):
    return lambda x: functional.huber_loss(x, torch.zeros_like(x), delta=delta, reduction="none").sum(-1)


def ball(radius, order=2):
    radius = torch.tensor(radius, requires_grad=True)
    return lambda x: x.norm(order, dim=-1) - radius


class Distance(torch.nn.Module):
    def __init__(self, order):
        super().__init__()
        self.center, self.order = torch.nn.Parameter(torch.randn(3)), order

    def forward(self, x):
        return (x - self.center).norm(self.order, dim=-1)


FAR = torch.tensor([6.4e6, 0, 0])
DIFFERENT = {
    "huber data": (lambda a: solve(huber(a)), 5.0, 20.0),
    "huber hamiltonian": (lambda a: solve(convex.SquaredNorm(), huber(a)), 5e5, 6e5),
    "huber lagrangian": (lambda a: nn.LaxOleinikHJ(1, 2, lagrangian=huber(a)), 6.0, 20.0),
    "distance to a ball": (lambda a: solve(lambda x: (x.norm(dim=-1) - a).relu()), 10, 20),
    "far ball": (lambda a: solve(lambda x: (x - FAR).norm(dim=-1) - a), 1, 5),
    "some coordinates": (lambda a: solve(lambda x: x[..., :a].norm(dim=-1)), 3, None),
    "captured weight": (lambda a: solve(ball(1.0, a)), 1, 2),
    "module": (lambda a: solve(Distance(a)), 1, 2),
    "well": (lambda a: pde.cole_hopf(lambda x: -(-kinetic(x - a)).exp(), eps=1.0), 30, 40),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_another_function_is_refused(name):
    build, first, second = DIFFERENT[name]
    state = build(first).state_dict()
    build(first).double().load_state_dict(state)
    with pytest.raises(RuntimeError, match="different function"):
        build(second).load_state_dict(state)


WIDE = torch.tensor([[0.1, -0.7, 0.3], [1.1, 0.2, -0.9], [0.6, 0.4, 1.3]], dtype=torch.float64)
NARROW = WIDE.float()


@pytest.mark.parametrize(
    "first, second",
    [
        (lambda x: kinetic(x @ WIDE) - 1, lambda x: kinetic(x @ NARROW) - 1),
        (lambda x: (x @ WIDE[0]).sin(), lambda x: (x * NARROW[0]).sum(-1).sin()),
        (lambda x: (0.1 * x).cos().sum(-1), lambda x: (torch.tensor(0.1) * x).cos().sum(-1)),
        (lambda x: kinetic(x - WIDE[0]), lambda x: kinetic(x) - (x * WIDE[0]).sum(-1) + kinetic(WIDE[0])),
        (lambda x: x.logsumexp(-1), lambda x: x.exp().sum(-1).log()),
        (lambda x: x.cosh().log().sum(-1), lambda x: (x.logaddexp(-x) - math.log(2)).sum(-1)),
        (lambda x: functional.softplus(x).sum(-1), lambda x: (1 + x.exp()).log().sum(-1)),
        (lambda x: (1 + kinetic(x)).sqrt() - 1, lambda x: kinetic(x) / ((1 + kinetic(x)).sqrt() + 1)),
    ],
)
def test_the_same_function_loads_in_any_spelling(first, second):
    first, second = (pde.cole_hopf(f, eps=1.0) for f in (first, second))
    first.load_state_dict(second.state_dict())
    second.load_state_dict(first.state_dict())


def test_captured_weights_are_restored_and_can_be_averaged():
    first, second, loaded = solve(ball(1.0)).state_dict(), solve(ball(3.0)).state_dict(), solve(ball(9.0))
    loaded.load_state_dict({key: (first[key] + second[key]) / 2 for key in first})
    assert loaded(torch.tensor([30.0, 40.0]), 0.0).item() == pytest.approx(48)


def test_trained_weights_load_wherever_the_model_keeps_them():
    def build():
        net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
        net(torch.randn(8, 2))
        net.eval()
        solutions = pde.cole_hopf(lambda x: net(x), eps=1.0), pde.cole_hopf(net, eps=1.0)
        return torch.nn.ModuleList([*solutions, net])

    saved, loaded, x = build(), build().requires_grad_(False), torch.randn(3, 2)
    loaded.load_state_dict(saved.state_dict())
    for solution in loaded[:2]:
        torch.testing.assert_close(solution(x, 0.0), saved[2](x)[:, 0])
