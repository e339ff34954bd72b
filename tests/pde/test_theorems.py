"""The theorems of the talk by Darbon, Meng and Langlois, each with the counter-examples that bound it."""

import itertools
import math

import pytest
import torch

from hjtorch import pde
from hjtorch.nn import LogSumExpHJ, ViscousHJ
from tests.pde.problems import huber, kinetic, march, net, one_norm, random_net, tensor

GRID = torch.linspace(-5, 5, 4001, dtype=torch.float64)
INSIDE = slice(1200, 2801)


def broken_line(p, theta):
    """The piecewise linear function through (p_i, theta_i), for increasing p."""
    p, theta = tensor(p), tensor(theta)
    bends = torch.cat([theta.diff()[:1] / p.diff()[:1], (theta.diff() / p.diff()).diff()])
    return lambda q: theta[0] + ((q.reshape(len(q), 1) - p[:-1]).relu() * bends).sum(-1)


@torch.no_grad()
def distance_from_viscosity_solution(layer, hamiltonian, t=1.0):
    marched = march(layer(GRID[:, None]), hamiltonian, GRID, t)
    return (marched - layer(GRID[:, None], t))[INSIDE].abs().max()


def test_a_layer_solves_the_equation_of_its_own_hamiltonian():
    """Theorem 1 (i), for a Hamiltonian that is neither convex nor concave."""
    p, theta = [-1, -0.3, 0.4, 1], [0.2, -0.4, 0.6, 0.3]
    layer, hamiltonian = net(p, [0.5, 0, 0.1, 0.6], theta), broken_line(p, theta)
    assert pde.check(layer).ok
    q = 2 * torch.rand(9, 1).double() - 1
    torch.testing.assert_close(pde.hamiltonian(layer, q), hamiltonian(q))
    assert distance_from_viscosity_solution(layer, hamiltonian) < 0.03
    verdict = pde.solves(layer, hamiltonian)
    assert verdict.ok and not verdict.proved and "sampled" in str(verdict)


@torch.no_grad()
def test_the_solution_is_hopfs_formula_and_jointly_convex():
    """Theorem 1 (i) in three dimensions."""
    p = torch.randn(20, 3).double()
    layer = net(p, kinetic(p), torch.randn(20))
    x, t = torch.randn(2, 30, 3).double(), torch.rand(2, 30).double()
    assert (layer(x.mean(0), t.mean(0)) <= layer(x, t).mean(0) + 1e-12).all()
    q = torch.cat([p, (4 * torch.randn(30, 20)).double().softmax(1) @ p])
    hopf = (x @ q.T - pde.conjugate(layer, q) - t[..., None] * pde.hamiltonian(layer, q)).amax(-1)
    torch.testing.assert_close(layer(x, t), hopf)


@pytest.mark.parametrize(
    ("change", "solved"),
    [
        (lambda p: 0.3 * (1 - p**2), True),
        (lambda p: -0.3 * (1 - p**2), False),
        (lambda p: 0.3 + 0 * p, False),
    ],
)
def test_other_hamiltonians_must_touch_at_the_neurons_and_lie_above(change, solved):
    """Theorem 1 (ii), in both directions."""
    layer = net([-1, 1], [0, 0], [0.5, 0.5])

    def hamiltonian(p):
        return 0.5 + change(p.reshape(-1))

    verdict = pde.solves(layer, hamiltonian)
    assert bool(verdict) == solved != verdict.proved
    distance = distance_from_viscosity_solution(layer, hamiltonian)
    assert distance < 0.03 if solved else distance > 0.25


@torch.no_grad()
def test_the_trap_has_no_residual_and_is_wrong():
    naive, x = net([-1, 1], [0, 0], [0.5, 0.5]), GRID[:, None]
    assert (naive.time_derivative(x, 1.0) + kinetic(naive.momentum(x, 1.0)) == 0).all()
    assert (huber(x, 1.0) - naive(x, 1.0)).max() == pytest.approx(0.5)  # t max (H - H~)
    assert not pde.solves(naive, kinetic, convexity="convex")


def test_without_a2_no_hamiltonian_will_do():
    """max(|x|, t - 1): the middle neuron appears from nowhere."""
    layer, hamiltonian = net([-1, 0, 1], [0, 1, 0], [0, -1, 0]), lambda p: p.abs().reshape(-1) - 1
    assert pde.check(layer).a2 == (1,)
    verdict = pde.solves(layer, hamiltonian)
    assert not verdict.ok and verdict.proved and "(A2)" in verdict.reason
    assert distance_from_viscosity_solution(layer, hamiltonian, 2.0) > 0.9
    assert distance_from_viscosity_solution(layer, lambda p: 0 * p.reshape(-1), 2.0) > 0.9


def test_without_a3_a_hamiltonian_need_not_touch_at_every_neuron():
    """The "only if" of Theorem 1 (ii) fails: the middle neuron never wins, so H~ is free there."""
    layer = net([-1, 0, 1], [0, 0, 0], [0, 1, 0])
    assert pde.check(layer).a3 == (1,)

    def hamiltonian(p):
        return 0.3 * (1 - p.reshape(-1) ** 2)

    assert hamiltonian(torch.zeros(1)) != pde.hamiltonian(layer, tensor([0.0]))
    assert distance_from_viscosity_solution(layer, hamiltonian) < 0.03
    verdict = pde.solves(layer, hamiltonian, convexity="concave")
    assert verdict.ok and verdict.proved


@pytest.mark.parametrize("dim", [1, 3])
def test_a_concave_hamiltonian_gives_the_exact_net(dim):
    solution = pde.solve(random_net(dim, 15), lambda p: -kinetic(p), convexity="concave")
    x, layer = torch.randn(50, dim).double(), solution.as_layer()
    torch.testing.assert_close(layer(x, 0.7), solution(x, 0.7))
    assert pde.solves(layer, lambda p: -kinetic(p))
    u = solution.foot(x, 0.7)
    torch.testing.assert_close(solution(x, 0.7), layer(u) - kinetic(x - u) / 0.7)


def test_a_float32_layer_on_a_level_set_of_its_hamiltonian():
    angles = torch.arange(12) * math.pi / 6
    layer = net(torch.stack([angles.cos(), angles.sin()], 1), torch.zeros(12)).float()
    assert pde.solves(layer, lambda p: 1 - p.norm(dim=-1), convexity="concave")
    assert pde.solves(layer, lambda p: 1 - p.norm(dim=-1))
    assert not pde.solves(layer, lambda p: 1.0001 - p.norm(dim=-1))


def test_verdicts_in_several_dimensions():
    corners = tensor(list(itertools.product([-1, 0, 1], repeat=2)))

    def one(p):
        return p.abs().sum(-1)

    assert pde.solves(net(corners, 0 * one(corners), one(corners)), one)
    assert not pde.solves(net(corners, 0 * one(corners), kinetic(corners)), kinetic)
    verdict = pde.solves(net(torch.eye(3), [0, 1, 2], [1, 1, 1]), one, convexity="convex")
    assert verdict.ok and verdict.proved


@pytest.mark.parametrize("shift", [0.0, 7.0])
@torch.no_grad()
def test_the_gradient_map_is_the_entropy_solution(shift):
    """Theorem 2, against a monotone finite-volume scheme. The flux may be shifted by a constant."""
    p, theta = [-1, -0.3, 0.4, 1], [0.2, -0.4, 0.6, 0.3]
    layer, line = net(p, [0.5, 0, 0.1, 0.6], theta), broken_line(p, theta)
    middles = (GRID[1:] + GRID[:-1])[:, None] / 2
    for dip, solved in (0, True), (0.5, True), (-0.5, False):

        def flux(u, dip=dip):
            return line(u) + shift + dip * ((u.reshape(-1) - 0.4) * (1 - u.reshape(-1))).relu() * 4

        volumes = march(layer(GRID[:, None]), flux, GRID, 1.5).diff() / GRID.diff()
        error = (volumes - layer.momentum(middles, 1.5)[:, 0])[INSIDE].abs().mean()
        assert error < 0.01 if solved else error > 0.02


def viscous_residual(layer, x, t):
    value = layer(x, t)
    momentum, rate = torch.autograd.grad(value.sum(), (x, t), create_graph=True)
    laplacian = sum(
        torch.autograd.grad(momentum[:, k].sum(), x, retain_graph=True)[0][:, k] for k in range(3)
    )
    return (rate - kinetic(momentum) - layer.eps / 2 * laplacian).abs().max()


def test_the_smooth_net_solves_the_viscous_equation_and_tends_to_the_max_plus_net():
    """Theorem 3."""
    p, gamma = torch.randn(10, 3).double(), torch.randn(10).double()
    x, t = torch.randn(20, 3).double().requires_grad_(), torch.rand(20).double().requires_grad_()
    assert viscous_residual(ViscousHJ.from_parameters(p=p, gamma=gamma, eps=0.3), x, t) < 1e-12
    assert (
        viscous_residual(LogSumExpHJ.from_parameters(p=p, gamma=gamma, theta=kinetic(p), eps=0.3), x, t) > 0.1
    )
    for eps in 1.0, 1e-2, 1e-6:
        smooth = ViscousHJ.from_parameters(p=p, gamma=gamma, eps=eps)
        limit = pde.inviscid_limit(smooth)
        excess = smooth(x, t) - limit(x, t)
        assert -1e-12 <= excess.min() <= excess.max() <= eps * math.log(10)
    assert pde.solves(limit, lambda p: -kinetic(p), convexity="concave")


@pytest.mark.parametrize("convexity", ["convex", "concave"])
def test_multi_time_solutions_solve_every_equation(convexity):
    sign = 1 if convexity == "convex" else -1
    pair = [lambda p: sign * kinetic(p), lambda p: sign * p.abs().sum(-1)]
    solution = pde.solve(one_norm(2), pair, convexity=convexity)
    x, t = 2 * torch.randn(30, 2).double(), torch.rand(30, 2).double().requires_grad_()
    moved = (x.abs() - sign * t[:, 1:]).relu()
    exact = huber(moved, t[:, :1]) if sign == 1 else (moved + t[:, :1] / 2).sum(1)
    torch.testing.assert_close(solution(x, t), exact, atol=1e-6, rtol=0)
    torch.testing.assert_close(
        solution.time_derivative(x, t), torch.autograd.grad(exact.sum(), t)[0], atol=1e-4, rtol=0
    )
    verdict = pde.commute(one_norm(2), pair, convexity=convexity)
    assert verdict.ok and verdict.proved
    if convexity == "concave":
        assert (
            pde.solves(solution.as_layer(), pair)
            and pde.solves(solution.as_layer(), pair, convexity="concave").proved
        )


@pytest.mark.parametrize("dim", [1, 2])
def test_flows_need_not_commute(dim):
    pair, kinds = [lambda p: 1 - p.abs().sum(-1), lambda p: p.abs().sum(-1) - 1], ["concave", "convex"]
    verdict = pde.commute(one_norm(dim), [lambda p: -kinetic(p), kinetic], convexity=kinds)
    assert not verdict.ok and verdict.proved == (dim == 1)
    origin = torch.zeros(dim).double()
    assert pde.chain(one_norm(dim), pair, [1], convexity=kinds)(origin, 2).item() == pytest.approx(dim)
    assert not pde.commute(one_norm(dim), pair, convexity=kinds)
    verdict = pde.commute(one_norm(dim), [lambda p: p.sum(-1), kinetic], convexity=kinds)
    assert verdict.ok and not verdict.proved
    if dim > 1:
        with pytest.raises(ValueError, match="must not follow"):
            pde.chain(one_norm(dim), pair[::-1], [1], convexity=kinds[::-1])
        return
    assert pde.chain(one_norm(1), pair[::-1], [1], convexity=kinds[::-1])(origin, 2).item() == pytest.approx(
        0, abs=1e-6
    )
    layer = net([-1, 0, 1], [0, 0, 0], [[0, 0], [1, -1], [0, 0]])
    assert layer(origin, tensor([1, 1])) == 0
    assert not pde.solves(layer, pair)


def test_the_resnet_block_is_the_proximal_map():
    """Moreau's identity: for J = |x|_1 and H = |p|^2 / 2, the foot is the soft threshold."""
    x = 2 * torch.randn(40, 3).double()
    foot = pde.solve(one_norm(3), kinetic, convexity="convex").foot(x, 0.8)
    torch.testing.assert_close(foot, torch.nn.functional.softshrink(x, 0.8))


@pytest.mark.parametrize(
    ("dim", "signs"), [(3, (1, 1, 1)), (3, (-1, -1, 1)), (1, (1, -1, 1)), (1, (-1, 1, -1))]
)
@torch.no_grad()
def test_the_deep_chain_follows_characteristics(dim, signs):
    """Along one, S grows by the action of each stage."""
    scales, initial = tensor(signs) * tensor([1, 0.5, 2]), random_net(dim, 8)
    stages = [lambda p, scale=scale: scale * kinetic(p) for scale in scales]
    solution = pde.chain(
        initial, stages, [0.5, 1.2], convexity=["convex" if s > 0 else "concave" for s in signs]
    )
    x, t = 2 * torch.randn(20, dim).double(), 2 * torch.rand(20).double()
    spent = (t[:, None] - tensor([0, 0.5, 1.2])).clamp(tensor(0), tensor([0.5, 0.7, 9]))
    states = solution.characteristic(x, t)
    action = (kinetic(states.diff(dim=1)) / (scales * spent)).nan_to_num(0).sum(1)
    torch.testing.assert_close(states[:, -1], x)
    torch.testing.assert_close(solution(x, t), initial(states[:, 0]) + action, atol=1e-5, rtol=0)


@torch.no_grad()
def test_the_chain_is_the_viscosity_solution_in_one_dimension():
    stages, initial = [lambda p: (3 * p).sin() / 2, lambda p: -kinetic(p), kinetic], one_norm(1)
    marched = initial(GRID[:, None])
    for stage in stages:
        marched = march(marched, stage, GRID, 0.5)
    solution = pde.chain(initial, stages, [0.5, 1.0], convexity="neither")
    assert (solution(GRID[INSIDE, None], 1.5) - marched[INSIDE]).abs().max() < 0.03
