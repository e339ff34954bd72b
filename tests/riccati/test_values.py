"""The Riccati net, against its authors' values and closed forms."""

import copy
import math
import pickle

import pytest
import torch

from hjtorch.nn import RiccatiHJ


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def kinetic(x):
    return x.square().sum(-1) / 2


def steering(t):
    return t.exp() * torch.eye(16) / 4


def cost(t):
    return (-t).exp() * torch.eye(16) / 4


def riccati_net():
    eye = torch.eye(16, dtype=torch.float64)
    G, a = (
        tensor([1, 1, 0.5, 0.5])[:, None, None] * eye,
        0.9 * torch.stack([-eye[0], eye[0], -eye[1], eye[1]]),
    )
    return RiccatiHJ.from_parameters(
        G=G, a=a, b=tensor([0.405] * 4), M=steering, A=eye / 4, C=cost, horizon=1
    )


def test_the_authors_values(device):
    x = torch.nn.functional.pad(tensor([[-2, -2], [-1, -1], [0, 0]]), (0, 14)).to(device)
    expected = tensor([1.70478675, 0.15787581, 0.23626445])
    torch.testing.assert_close(riccati_net().to(device)(x, 0).cpu(), expected, atol=1e-8, rtol=0)


def test_derivatives_shapes_and_copies():
    net = riccati_net().double()
    x, t = torch.randn(4, 1, net.dim).double().requires_grad_(), tensor([0.1, 0.6, 1]).requires_grad_()
    value = net(x, t)
    grad_x, grad_t = torch.autograd.grad(value.sum(), (x, t))
    torch.testing.assert_close(net.momentum(x, t).sum(1, keepdim=True), grad_x)
    torch.testing.assert_close(net.time_derivative(x, t).sum(0), grad_t)
    torch.testing.assert_close(net(x[2, 0], 0.6), value[2, 1])
    with torch.no_grad():
        torch.testing.assert_close(net(x, 1), value[:, 2:])
        torch.testing.assert_close(net(x[2, 0], 0.6), value[2, 1])
    assert net.active(x, t).shape == (4, 3) and net(x[:0], t).shape == (0, 3)
    other = riccati_net().double()
    other.load_state_dict(net.state_dict())
    for twin in other, copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        torch.testing.assert_close(twin(x, t), value)
    torch.testing.assert_close(net.float()(x.float(), t.float()), value.float())
    with pytest.raises(ValueError, match="t must"):
        net(x, -1.0)


def test_a_concave_hamiltonian_is_refused():
    with pytest.raises(ValueError, match="positive semidefinite"):
        RiccatiHJ(2, 3, M=-torch.eye(2), horizon=1)(torch.zeros(2))


def test_the_optimal_path_pays_the_value_and_obeys_the_dynamics(device):
    A, B, C = tensor([[0, 1], [-1, 0.2]]), tensor([[0], [1]]), tensor([[1, 0.3], [0.3, 0.5]])

    def reference(t):
        return torch.stack([t.sin(), t.cos()], -1)

    net = RiccatiHJ(
        2, 3, A=A, B=B, R=tensor([[0.5]]), C=C, reference=reference, horizon=2, dtype=torch.float64
    )
    x = 2 * torch.randn(6, 2).double()
    value = net.to(device)(x.to(device), 0.5).cpu()
    times, states, controls = (part.cpu() for part in net.trajectory(x.to(device), 0.5, samples=401))
    net.cpu()
    away, end = states - reference(times), states[:, -1]
    running = torch.trapezoid((away @ C * away).sum(-1) / 2 + controls[..., 0] ** 2 / 4, times)
    torch.testing.assert_close(
        running + (kinetic(end)[:, None] + end @ net.a.T + net.b).amin(1), value, atol=1e-3, rtol=0
    )
    moved = torch.cumulative_trapezoid(states @ A.T + controls @ B.T, times, dim=1)
    torch.testing.assert_close(states[:, 1:] - x[:, None], moved, atol=1e-3, rtol=0)


def test_a_large_constant_cost_leaves_riccati_accurate():
    one = torch.ones(1, 1).double()
    net = RiccatiHJ.from_parameters(G=5 * one[None], a=0 * one, b=1e7 * one[0], M=one, horizon=2)
    assert net.momentum(one[0], 0).item() == pytest.approx(5 / 11, abs=1e-8)


def test_riccati_sees_a_running_cost_that_acts_only_briefly():
    one = torch.ones(1, 1).double()
    net = RiccatiHJ.from_parameters(
        G=0 * one[None], a=0 * one, b=0 * one[0], M=one, C=lambda t: one * (0.42 < t < 0.45), horizon=1
    )
    assert net.momentum(one[0], 0).item() == pytest.approx(1 / (1 / math.tanh(0.03) + 0.42), abs=1e-7)


def test_riccati_with_a_stiff_terminal_cost_and_its_gradient():
    one = torch.ones(1, 1).double()
    net = RiccatiHJ.from_parameters(
        G=1e6 * one[None], a=0 * one, b=0 * one[0], M=torch.nn.Parameter(one), horizon=1
    )
    t = tensor([0, 0.9, 1 - 1e-6, 1])
    exact = 2 / (1 / net.G[0, 0, 0] + net.M[0, 0] * (1 - t))
    value = net(tensor([2.0]), t)
    torch.testing.assert_close(value, exact)
    torch.testing.assert_close(
        *(torch.autograd.grad(a.log().sum(), (net.G, net.M)) for a in (value, exact)), atol=0, rtol=1e-6
    )
    net.G.data *= -1
    with pytest.raises(ArithmeticError, match="blows"):
        net(tensor([2.0]), 0.0)
