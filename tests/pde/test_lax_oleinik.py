"""The Lax-Oleinik nets, against their authors' values and closed forms."""

import copy
import pickle

import pytest
import torch

from hjtorch import pde
from hjtorch.nn import ConcaveLaxOleinikHJ, LaxOleinikHJ
from tests.pde.problems import huber, kinetic, tensor

POINTS, SITES = tensor([-5, -2.5, 0, 2.5, 4])[:, None], tensor([[-2], [0], [2]])


def truncated(z):
    inside = z[..., 0].clamp(-1, 2)
    return inside * z[..., 0] - inside**2 / 2


def cap(x):
    return -kinetic(x)


def first_net():
    return LaxOleinikHJ.from_parameters(u=SITES, a=tensor([-0.5, 0, -1]), lagrangian=truncated)


def second_net():
    return ConcaveLaxOleinikHJ.from_parameters(v=SITES, b=tensor([0.5, -5, 1]), initial=cap)


def test_the_authors_values(device):
    x = POINTS.to(device)
    torch.testing.assert_close(
        first_net().to(device)(x, 3).cpu(), tensor([1, -11 / 24, -1 / 3, -23 / 24, -1 / 3])
    )
    torch.testing.assert_close(
        second_net().to(device)(x, 3).cpu(), tensor([-57.5, -33.125, -16.5, -34.625, -48.5])
    )


NETS = pytest.mark.parametrize(
    "build",
    [first_net, second_net, lambda: LaxOleinikHJ(3, 9), lambda: LaxOleinikHJ(3, 9, eps=0.3)],
)


@NETS
def test_derivatives_shapes_and_copies(build):
    net = build().double()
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
    other = build().double()
    other.load_state_dict(net.state_dict())
    for twin in other, copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        torch.testing.assert_close(twin(x, t), value)
    torch.testing.assert_close(net.float()(x.float(), t.float()), value.float())
    with pytest.raises(ValueError, match="t must"):
        net(x, -1.0)


def test_lax_oleinik_takes_sampled_data_and_keeps_small_times_in_float32():
    u = torch.linspace(-4, 4, 8001)[:, None]
    net, x = LaxOleinikHJ.from_parameters(u=u + 100, a=u[:, 0].abs()), torch.randn(50, 1).clamp(-3, 3) + 100
    torch.testing.assert_close(net(x, 1.0), huber(x - 100, 1.0), atol=2e-5, rtol=0)
    exact = ((x.double() - net.u.double().T).square() / 2e-5 + net.a).amin(1)
    torch.testing.assert_close(net(x, 1e-5), exact.float())


def test_the_chunked_minimum_agrees_with_the_fused_one():
    fused = LaxOleinikHJ(700, 500).double()
    chunked = LaxOleinikHJ.from_parameters(u=fused.u, a=fused.a, lagrangian=kinetic)
    x, t = torch.randn(5, 700).double(), torch.rand(5).double()
    torch.testing.assert_close(chunked(x, t), fused(x, t))
    x = torch.randn(3, 2, 700).double()
    fewer = LaxOleinikHJ.from_parameters(u=fused.u[:90], a=fused.a[:90], lagrangian=kinetic)
    with torch.no_grad():
        torch.testing.assert_close(fewer(x, 2), kinetic(x[:, :, None] - fewer.u).amin(2) / 2)
    assert pde.inviscid_limit(LaxOleinikHJ(2, 3, eps=0.1)).eps == 0


def test_the_second_net_solves_its_equation_from_the_start():
    net, t = second_net(), torch.zeros(5).double().requires_grad_()
    rate = -(-POINTS * SITES.T - net.b).amax(1)
    torch.testing.assert_close(torch.autograd.grad(net(POINTS, t).sum(), t)[0], rate)


def test_functions_of_the_wrong_convexity_are_refused():
    with pytest.raises(ValueError, match="lagrangian must be convex"):
        LaxOleinikHJ(2, 3, lagrangian=cap)
    with pytest.raises(ValueError, match="initial must be concave"):
        ConcaveLaxOleinikHJ(2, 3, initial=kinetic)
