"""Every solver gives the same answer in other units, and from another origin."""

import random

import pytest
import torch

from hjtorch import pde
from hjtorch.nn import ConcaveLaxOleinikHJ, LaxOleinikHJ
from tests.pde.problems import huber, kinetic, net, one_norm, random_net, tensor


class Units:
    """X = length (x + origin + drift t), T = time t, and S' = value (S + <tilt, x + drift t> + level)."""

    def __init__(self, seed, dim, shift=10.0):
        draw = random.Random(seed)
        self.value, self.time = 10 ** ((-1) ** seed * draw.uniform(6, 14)), 10 ** draw.uniform(-8, 8)
        self.length = tensor([10 ** draw.uniform(-8, 8) for _ in range(dim)])
        self.origin, self.drift, self.tilt = tensor(
            [[draw.gauss(0, shift) for _ in range(dim)] for _ in range(3)]
        )
        self.level = draw.gauss(0, shift)

    def p(self, p):
        return self.value * (p + self.tilt) / self.length

    def gamma(self, p, gamma):
        return self.value * (gamma + (p + self.tilt) @ self.origin - self.level)

    def theta(self, p, theta):
        return self.value / self.time * (theta + p @ self.drift)

    def layer(self, f):
        p, gamma, theta = (part.detach() for part in (f.p, f.gamma, f.theta))
        return net(self.p(p), self.gamma(p, gamma), self.theta(p, theta))

    def hamiltonian(self, function):
        def moved(momentum):
            p = momentum * self.length / self.value - self.tilt
            return self.theta(p, function(p))

        return moved

    def points(self, x, t):
        return self.length * (x + self.origin + self.drift * t[:, None]), self.time * t

    def old_value(self, value, x, t):
        return value / self.value - (x + self.drift * t[:, None]) @ self.tilt - self.level

    def old_momentum(self, momentum):
        return momentum * self.length / self.value - self.tilt


def norm(p):
    return p.norm(dim=-1)


def wavy(p):
    return (3 * p).sin().sum(-1)


def cap(p):
    return -kinetic(p)


SEEDS = pytest.mark.parametrize("seed", range(2))


@SEEDS
@pytest.mark.parametrize(
    ("dim", "stages", "kinds"),
    [
        (3, [kinetic], ["convex"]),
        (9, [lambda p: kinetic(p) ** 2], ["convex"]),
        (2, [lambda p: p.abs().sum(-1)], ["convex"]),
        (3, [cap], ["concave"]),
        (1, [wavy], ["neither"]),
        (2, [cap, norm], ["concave", "convex"]),
        (1, [kinetic, cap], ["convex", "concave"]),
    ],
)
@torch.no_grad()
def test_solve_and_chain(seed, dim, stages, kinds):
    initial, units = random_net(dim, 7), Units(seed, dim)
    x, t = torch.randn(10, dim).double(), torch.logspace(-2, 0.5, 10).double()
    moved = [units.hamiltonian(stage) for stage in stages]
    if len(stages) == 1:
        old = pde.solve(initial, stages[0], convexity=kinds[0], tolerance=1e-8)
        new = pde.solve(units.layer(initial), moved[0], convexity=kinds[0])
    else:
        old = pde.chain(initial, stages, [0.2], convexity=kinds, tolerance=1e-8)
        new = pde.chain(units.layer(initial), moved, [0.2 * units.time], convexity=kinds)
    points = units.points(x, t)
    torch.testing.assert_close(units.old_value(new(*points), x, t), old(x, t), atol=1e-5, rtol=0)
    torch.testing.assert_close(
        units.old_momentum(new.momentum(*points)), old.momentum(x, t), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("convexity", ["convex", "neither"])
@pytest.mark.parametrize(("wall", "t"), [(100, 1.0), (1, 1e4)])
@torch.no_grad()
def test_the_default_tolerance_is_not_set_by_steep_neurons_or_late_times(convexity, wall, t):
    unit, x = 1e-8, tensor([[0.3], [-1.0], [0.7]])
    solution = pde.solve(
        net([-wall * unit, wall * unit], [0, 0]), lambda p: kinetic(p) ** 2 / unit**2, convexity=convexity
    )
    exact = 0.75 * t * (x[:, 0].abs() / t) ** (4 / 3)
    value, gap = solution(unit * x, t) / unit**2, solution.gap(unit * x, t) / unit**2
    torch.testing.assert_close(value, exact, atol=0, rtol=1e-4)
    assert (exact - value <= gap + 1e-12).all()


@pytest.mark.parametrize("seed", range(4))
def test_what_is_said_of_a_layer(seed):
    layer, units = random_net(2, 30), Units(seed, 2, shift=10.0**seed)
    layer.p.data[:12] = layer.p.data[:12].round()
    moved = units.layer(layer)
    assert pde.check(moved) == pde.check(layer)
    assert pde.prune(moved)[1].tolist() == pde.prune(layer)[1].tolist()
    p = torch.randn(8, 2).double()
    for function, change in (pde.conjugate, units.gamma), (pde.hamiltonian, units.theta):
        torch.testing.assert_close(
            function(moved, units.p(p)), change(p, function(layer, p)), atol=0, rtol=1e-7
        )


def test_a_distant_origin_hides_no_neuron():
    p = tensor([-1, -0.5, 0, 0.5, 1])
    layer = net(p, 1e9 * p + 1e-3 * p**2)
    assert pde.check(layer).ok and len(pde.prune(layer)[1]) == 5
    q = tensor([[0.25]]).requires_grad_()
    assert torch.autograd.grad(pde.conjugate(layer, q), q)[0].item() == pytest.approx(1e9 + 5e-4, abs=1e-5)


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
def test_rounded_zeros_and_neurons_that_are_switched_off(unit):
    angles = torch.arange(4).double() * torch.pi / 2
    p = torch.cat([torch.stack([angles.cos(), angles.sin()], 1), 1e-17 * torch.randn(5, 2).double()])
    assert pde.prune(net(unit * p, torch.zeros(9)))[1].tolist() == [0, 1, 2, 3]
    masked = net([-1, 0, 1, 0.5], unit * tensor([0, -1e-3, 0, 1e9])).float()
    assert pde.prune(masked)[1].tolist() == [0, 1, 2]


@SEEDS
def test_verdicts(seed):
    units, line = Units(seed, 1), net([-1, 0.2, 1], [0.3, 0, 0.5], [0.5, 0.02, 0.5])
    assert not pde.solves(units.layer(line), units.hamiltonian(kinetic))
    line.theta.data *= -1
    assert pde.solves(units.layer(line), units.hamiltonian(cap))
    assert not pde.solves(units.layer(line), units.hamiltonian(lambda p: cap(p) + 1e-5))
    for pair, commutes in ([cap, kinetic], False), ([lambda p: p.sum(-1), kinetic], True):
        moved = [units.hamiltonian(function) for function in pair]
        assert pde.commute(units.layer(line), moved, convexity=["concave", "convex"]).ok == commutes


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_multi_time_layer_is_tested_at_its_own_times(unit):
    """The middle neuron starts to win after a while, as under no pair of Hamiltonians."""
    layer = net([-1, 0, 1], [0, -1, 0], unit * tensor([[0, 0], [1, -1], [0, 0]]))
    pair = [lambda p: unit * (1 - p.abs().sum(-1)), lambda p: unit * (p.abs().sum(-1) - 1)]
    assert not pde.solves(layer, pair)


@SEEDS
def test_tangent_planes(seed):
    units, x, t = Units(seed, 3), torch.randn(30, 3).double(), torch.zeros(30).double()

    def moved(sign):
        return lambda y: (
            units.value * (((y / units.length - units.origin) ** 2 * tensor([1, 1, sign])).sum(-1) + 1e4)
        )

    points = units.points(x, t)[0]
    torch.testing.assert_close(
        pde.tangent_planes(moved(1), points)(points), moved(1)(points), atol=0, rtol=1e-12
    )
    with pytest.raises(ValueError, match="must be convex"):
        pde.tangent_planes(moved(-1e-3), points)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("states", "jumps"), [([1, -1], [0]), ([0.1, 1, 0.3], [0, 1])])
def test_conservation_laws(seed, states, jumps):
    units, x, t = Units(seed, 1, shift=100), 4 * torch.rand(200, 1).double() - 1, torch.ones(200).double()
    flux = units.hamiltonian(lambda u: u[..., 0] ** 3)
    old = pde.entropy_solution(lambda u: u**3, states, jumps)
    new = pde.entropy_solution(flux, units.p(tensor(states)), units.length * (tensor(jumps) + units.origin))
    places, times = units.points(x, t)
    torch.testing.assert_close(
        units.old_momentum(new(places[:, 0], times)), old(x[:, 0], t), atol=1e-6, rtol=0
    )


@SEEDS
@pytest.mark.parametrize("data", [lambda x: x.abs().sum(-1), lambda x: x.cos().sum(-1)])
def test_cole_hopf(seed, data):
    units, x = Units(seed, 1), torch.randn(5, 1).double()
    value, length = units.value, float(units.length)
    old = pde.cole_hopf(data, eps=0.1, tolerance=1e-7)
    new = pde.cole_hopf(lambda y: value * (data(y / length - units.origin) + 1e4), eps=0.1 * value)
    points = length * (x + units.origin), length**2 / value
    torch.testing.assert_close(new(*points) / value - 1e4, old(x, 1.0), atol=2e-6, rtol=0)
    torch.testing.assert_close(
        new.momentum(*points) * length / value, old.momentum(x, 1.0), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [3, 17, 70])
@pytest.mark.parametrize("unit", [1e2, 1e4, 1e9])
def test_lax_oleinik_finds_the_lowest_site(device, dtype, dim, unit):
    """One column is in far larger units than the others, so the sites lie in distant clusters."""
    u, a, t = (
        torch.randn(300, dim, dtype=dtype),
        torch.rand(300, dtype=dtype),
        0.5 + torch.rand(100, dtype=dtype),
    )
    u[:, 0] = u[:, 0].round() * unit
    x = u[:100] + 0.3 * torch.randn(100, dim, dtype=dtype) * (torch.arange(100) > 5)[:, None]
    branches = kinetic(x.double()[:, None] - u) / t[:, None] + a
    sharp, smooth = (LaxOleinikHJ.from_parameters(u=u, a=a, eps=eps).to(device) for eps in (0.0, 0.1))
    soft = -0.1 * (-branches / 0.1).logsumexp(1) + 0.05 * dim * t.double().log()
    x, t = x.to(device), t.to(device)
    torch.testing.assert_close(sharp(x, t).cpu(), branches.amin(1).to(dtype), atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(smooth(x, t).cpu(), soft.to(dtype), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("unit", [1e-7, 1.0, 1e7])
def test_lax_oleinik_nets_test_their_functions_in_any_units(unit):
    u, a = unit * torch.randn(9, 4).double(), torch.zeros(9).double()

    def dented(z, depth):
        return kinetic(z / unit) + depth * (-kinetic(z[..., :1] / unit)).exp()

    LaxOleinikHJ.from_parameters(u=u, a=a, lagrangian=lambda z: dented(z, 0.9))
    with pytest.raises(ValueError, match="must be convex"):
        LaxOleinikHJ.from_parameters(u=u, a=a, lagrangian=lambda z: dented(z, 1.2))
    with pytest.raises(ValueError, match="must be concave"):
        ConcaveLaxOleinikHJ.from_parameters(v=u, b=a, initial=lambda z: -dented(z, 1.2))


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_huber_in_float32(unit):
    initial = net(unit * one_norm(3).p, torch.zeros(8)).float()
    x = torch.randn(50, 3)
    value = pde.solve(initial, kinetic, convexity="convex")(unit * x, 1.0)
    torch.testing.assert_close(value / unit**2, huber(x, 1.0))
