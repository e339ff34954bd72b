"""`conjugate`, `hamiltonian`, `check` and `prune` against closed forms and one dense program each."""

import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

from hjtorch import pde
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ
from tests.pde.problems import net, random_net, tensor


def dense_program(layer, cost, p, bound=None):
    """min <cost, alpha> with alpha @ p_i = p and, if given, alpha @ gamma <= bound."""
    matrix = np.vstack([layer.p.detach().numpy().T, np.ones(len(layer.p))])
    limit = {} if bound is None else {"A_ub": layer.gamma.detach().numpy()[None], "b_ub": [bound + 1e-12]}
    answer = linprog(cost.detach().numpy(), A_eq=matrix, b_eq=[*p.tolist(), 1], **limit)
    return answer.fun if answer.success else np.inf


@pytest.mark.parametrize(("dim", "neurons"), [(1, 9), (3, 40), (6, 120)])
def test_conjugate_and_hamiltonian_match_dense_programs(dim, neurons):
    layer = random_net(dim, neurons)
    layer.gamma.data.clamp_(min=0)  # a flat face, on which theta decides
    p = torch.randn(12, dim).double()
    conjugate = [dense_program(layer, layer.gamma, q) for q in p]
    hamiltonian = [
        dense_program(layer, layer.theta, q, bound) if bound < np.inf else np.inf
        for q, bound in zip(p, conjugate, strict=True)
    ]
    torch.testing.assert_close(pde.conjugate(layer, p), tensor(conjugate))
    torch.testing.assert_close(pde.hamiltonian(layer, p), tensor(hamiltonian), atol=1e-6, rtol=0)


def test_conjugate_in_more_dimensions_than_neurons():
    layer = random_net(3000, 5)
    weights = torch.rand(2, 3, 5).double().softmax(-1)
    p = (weights @ layer.p).detach()
    torch.testing.assert_close(pde.conjugate(layer, p), weights @ layer.gamma)
    torch.testing.assert_close(pde.hamiltonian(layer, p), weights @ layer.theta)
    assert pde.conjugate(layer, p + 1e-4).isposinf().all()
    assert pde.check(layer).ok


@pytest.mark.parametrize("function", [pde.conjugate, pde.hamiltonian])
def test_conjugate_and_hamiltonian_are_differentiable(function):
    layer = random_net(2, 8)
    p = layer.p.detach().mean(0).requires_grad_()
    assert torch.autograd.gradcheck(lambda p, *_: function(layer, p), (p, *layer.parameters()), atol=1e-4)


def test_odd_momenta():
    layer = net([-1, 1], [0, 2])
    values = pde.conjugate(layer, tensor([[torch.nan], [torch.inf], [1], [1 + 1e-7]]))
    torch.testing.assert_close(values, tensor([torch.nan, torch.inf, 2, torch.inf]), equal_nan=True)
    assert pde.hamiltonian(layer, torch.zeros(0, 1)).shape == (0,)
    with pytest.raises(ValueError, match=r"p must have shape \[\.\.\., 1\]"):
        pde.conjugate(layer, torch.zeros(3))


@pytest.mark.parametrize(
    ("p", "gamma", "theta", "failures", "kept"),
    [
        ([-1, 0, 1], [0, -1, 0], [0, 5, 0], ((), (), ()), [0, 1, 2]),
        ([-1, 0, 1], [0, 0, 0], [0, -1, 0], ((), (), ()), [0, 1, 2]),
        ([-1, 0, 1], [0, 1, 0], [0, -1, 0], ((), (1,), ()), [0, 1, 2]),
        ([-1, 0, 1], [0, 1, 0], [0, 0, 0], ((), (1,), ()), [0, 2]),
        ([-1, 0, 1], [0, 0, 0], [0, 0, 0], ((), (), (1,)), [0, 2]),
        ([-1, 1, 1], [0, 0, 0], [0, 0, 0], ((1, 2), (), (1, 2)), [0, 1]),
        ([-1, 1, 1], [0, 0, 0], [0, 1, 0], ((1, 2), (), (1,)), [0, 2]),
        ([0, -1, 1], [torch.inf, 0, 0], [0, 0, 0], ((), (), ()), [1, 2]),
        ([-1, 0, 1, 0.5], [0, -1e-3, 0, 1e30], [0, 0, 0, 0], ((), (3,), ()), [0, 1, 2]),
        ([-1e-12, 0, 1e-12], [1e6, 1e6 - 1e-4, 1e6], [0, 0, 0], ((), (), ()), [0, 1, 2]),
        ([2], [1], [3], ((), (), ()), [0]),
    ],
)
def test_each_assumption_fails_where_it_should(p, gamma, theta, failures, kept):
    layer = net(p, gamma, theta)
    report = pde.check(layer)
    assert (report.a1, report.a2, report.a3) == failures
    assert report.ok == bool(report) == (str(report) == "(A1)-(A3) hold.") == (not any(failures))
    assert pde.prune(layer)[1].tolist() == kept


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_rounded_lattice_on_a_plane_keeps_its_corners(dtype):
    lattice = tensor(list(itertools.product([-1, -0.3, 0.4, 1], repeat=3)))
    p = lattice @ torch.randn(3, 5).double()
    layer = net(p, p @ torch.randn(5).double(), p[:, 0]).to(dtype)
    corners = (lattice.abs() == 1).all(1)
    report = pde.check(layer)
    assert report.a2 == ()
    assert list(report.a3) == (~corners).nonzero()[:, 0].tolist()
    assert pde.prune(layer)[1].tolist() == corners.nonzero()[:, 0].tolist()


@pytest.mark.parametrize(("dim", "noise"), [(1, 0), (2, 1e-13), (4, 1e-11), (4, 1e-3)])
def test_prune_keeps_the_function_and_nothing_else(dim, noise):
    parts = [torch.cat([part, part]).detach() for part in (torch.randn(60, dim), *torch.randn(2, 60))]
    layer = net(*(part + noise * torch.randn(part.shape).double() for part in parts))
    smaller, kept = pde.prune(layer)
    assert torch.equal(smaller.p, layer.p[kept])
    x, t = 5 * torch.randn(5000, dim).double(), torch.randn(5000).double().mul(2).exp()
    torch.testing.assert_close(smaller(x, t), layer(x, t), atol=1e-8, rtol=1e-9)
    assert len(pde.prune(smaller)[1]) == len(kept) < 120
    assert not pde.check(smaller).a3


def test_a2_agrees_with_dense_programs():
    layer = random_net(4, 80)
    above = [j for j, q in enumerate(layer.p) if layer.gamma[j] > dense_program(layer, layer.gamma, q) + 1e-9]
    assert list(pde.check(layer).a2) == above != []


def test_layers_that_the_theorems_do_not_cover_are_refused():
    with pytest.raises(TypeError, match="inviscid_limit"):
        pde.prune(LogSumExpHJ(2, 3, eps=0.1))
    with pytest.raises(ValueError, match="one head at a time"):
        pde.check(MaxPlusHJ(2, 3, heads=2))
    with pytest.raises(ValueError, match="neuron 1 holds NaN"):
        pde.check(net([0, torch.nan], [0, 0]))


def test_prune_thins_neurons_that_float32_cannot_tell_apart():
    """Each neuron is within rounding of its two neighbours' mixture, so not all of those can go."""
    x = torch.linspace(-0.1, 0.1, 300)[:, None] + 1
    layer = pde.tangent_planes(lambda x: x.square().sum(-1) / 2, x)
    smaller, kept = pde.prune(layer)
    assert 20 < len(kept) < 200
    torch.testing.assert_close(smaller(x), layer(x), atol=2e-6, rtol=0)
