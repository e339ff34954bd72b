"""The Riccati net's values, against its authors', closed forms and scipy."""

import math

import pytest
import torch
from scipy.linalg import solve_continuous_are
from torch.testing import assert_close

from hjtorch.nn import RiccatiHJ
from tests.riccati.problems import MOTOR, ONE, TURN, assert_hessians, eye, radau, regulator, tensor, tracker


def test_the_authors_values(device):
    unit = eye(16)
    net = RiccatiHJ.from_parameters(
        G=tensor([1, 1, 0.5, 0.5])[:, None, None] * unit,
        a=0.9 * torch.stack([-unit[0], unit[0], -unit[1], unit[1]]),
        b=tensor([0.405] * 4),
        M=lambda t: t.exp() * unit / 4,
        A=unit / 4,
        C=lambda t: (-t).exp() * unit / 4,
        horizon=1,
    )
    x = torch.nn.functional.pad(tensor([[-2, -2], [-1, -1], [0, 0]]), (0, 14)).to(device)
    assert_close(net.to(device)(x, 0).cpu(), tensor([1.70478675, 0.15787581, 0.23626445]), atol=1e-8, rtol=0)


@pytest.mark.parametrize(
    "G, A, M, C, horizon, exact",
    [
        (1e12, 0, 1, 0, 1, lambda s: 1 / (1e-12 + s)),
        (0, 0, 1e18, 1, 5, lambda s: 1e-9 * math.tanh(1e9 * s)),
        (1, -1, 0, 0, 100, lambda s: math.exp(-2 * s)),
        (1, 1, 0, 0, 100, lambda s: math.exp(2 * s)),
        (1, 1, 1, 0, 1e7, lambda s: 2 / (1 + math.exp(-2 * s))),
        (0, 1, 1, 0, 400, lambda s: 0),
        (-1, 0, 1, 0, 0.99, lambda s: 1 / (s - 1)),
        (0, 0, 1, -1, 1.5, lambda s: -math.tan(s)),
    ],
    ids=["hard", "cheap", "decay", "uncontrollable", "unstable", "free", "concave", "reward"],
)
def test_closed_forms_in_one_dimension(G, A, M, C, horizon, exact):
    net = regulator(G * ONE, A=A * ONE, M=M * ONE, C=C * ONE, horizon=horizon)
    t = horizon * (1 - tensor([1, 0.6, 1e-3, 1e-7, 1e-11, 0]))
    expected = tensor([exact(horizon - each) / 2 for each in t.tolist()])
    for found in torch.stack([net(ONE[0], each) for each in t]), net(ONE, t), net.integrated()(ONE, t):
        assert_close(found, expected, atol=0, rtol=1e-8)


@pytest.mark.parametrize("weight", [0, 1e-9, 1])
def test_a_long_horizon_gives_the_algebraic_solution(weight):
    A, B, C = torch.randn(5, 5), torch.randn(5, 2), weight * eye(5)
    assert torch.linalg.eigvals(A).real.max() > 0
    P = torch.from_numpy(solve_continuous_are(A, B, C, eye(2)))
    assert_hessians(regulator(eye(5), A=A, B=B, C=C, horizon=1e6), [0, 7e5], P.expand(2, 5, 5))


@pytest.mark.parametrize(
    "problem",
    [
        MOTOR,
        MOTOR | {"A": lambda t: MOTOR["A"] * (1 + torch.sin(6 * t) / 2), "B": lambda t: MOTOR["B"] * (1 + t)},
        {"A": tensor([[-1e-3, 1], [1e9, -1e12]]), "B": tensor([[0], [1e12]]), "C": tensor([1, 0]).diag()},
    ],
    ids=["motor", "varying motor", "twelve orders"],
)
def test_stiff_problems_agree_with_radau(problem):
    G, times = 0 * problem["C"], [0.999, 0.7, 0.0]
    assert_hessians(regulator(G, horizon=1, **problem), times, radau(G, times, horizon=1, **problem))


def test_fast_and_slow_directions_that_rotate():
    """In coordinates that turn with them, the coefficients are constant."""
    rates = tensor([-1e5, -1]).diag()

    def turn(t):
        return torch.cos(3 * t) * eye(2) + torch.sin(3 * t) * TURN

    net = regulator(eye(2), A=lambda t: turn(t) @ rates @ turn(t).T, B=eye(2), C=eye(2), horizon=1)
    times = [0.9999, 0.0]
    turns = torch.stack([turn(tensor(t)) for t in times])
    fixed = radau(eye(2), times, horizon=1, A=rates - 3 * TURN, B=eye(2), C=eye(2))
    assert_hessians(net, times, turns @ fixed @ turns.mT)


def test_the_heat_equation_and_its_gradient():
    """With B = C = G = I, each eigenvector of A has a scalar Riccati equation."""
    n, diffusion = 50, torch.tensor(1.0, requires_grad=True)
    laplacian = (torch.ones(n - 1).diag(1) + torch.ones(n - 1).diag(-1) - 2 * eye(n)) * (n + 1) ** 2
    net = regulator(eye(n), A=lambda t: diffusion * laplacian, B=eye(n), C=eye(n), horizon=1)
    rates, modes = torch.linalg.eigh(laplacian)
    x = torch.randn(3, n)
    for t in tensor([0.0]), tensor([0.2, 0.9, 0.999]):
        a = diffusion * rates
        root = (a * a + 1).sqrt()
        tanh = torch.tanh(root * (1 - t[:, None]))
        exact = ((x @ modes) ** 2 * (root + (a + 1) * tanh) / (root + (1 - a) * tanh)).sum(1) / 2
        value = net(x, t)
        assert_close(value, exact, atol=0, rtol=1e-9)
        assert_close(*(torch.autograd.grad(v.sum(), diffusion) for v in (value, exact)), atol=0, rtol=1e-7)


def test_an_oscillation_whose_period_divides_the_horizon():
    net = regulator(tensor([1, 0.1]).diag(), A=2 * math.pi * TURN, M=0 * eye(2), horizon=32)
    times = (32 * torch.rand(4)).tolist()
    turns = torch.stack([torch.linalg.matrix_exp(net.A * (32 - t)) for t in times])
    assert_hessians(net, times, turns.mT @ net.G.detach() @ turns)


def test_a_discounted_cost_that_spans_twenty_orders():
    def discount(t):
        return ONE * torch.exp(-t)

    net, times = regulator(0 * ONE, B=ONE, R=discount, C=discount, horizon=50), [0.0]
    assert_hessians(net, times, (5**0.5 - 1) / 2 * discount(tensor(times)[:, None, None]))


def test_a_large_constant_cost_leaves_the_momentum_accurate():
    net = RiccatiHJ.from_parameters(G=5 * ONE[None], a=ONE, b=1e12 * ONE[0], M=ONE, horizon=2)
    t = tensor([0, 0.3, 1.9])
    assert_close(net.momentum(ONE, t)[:, 0], 6 / (11 - 5 * t), atol=0, rtol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_results_do_not_depend_on_units_or_origins(seed):
    torch.manual_seed(seed)
    n = 4
    A, wobble, B, targets, point = (torch.randn(*s) for s in [(n, n), (n, n), (n, 2), (3, n), (n,)])
    A[:, 0] = wobble[:, 0] = 0  # The first state is a position, so its origin may move.
    G, C = (root @ root.mT for root in (torch.randn(3, n, n), torch.randn(n, 1 + seed)))
    x, t = torch.randn(20, n), 2 * torch.rand(20)

    def solve(state, control, cost, time, shift):
        def drift(t):
            return (A + wobble * torch.sin(3 * t / time) * (t > time)) * state[:, None] / state / time

        weights, moved = cost * G / state / state[:, None], (targets + shift) * state
        net = RiccatiHJ.from_parameters(
            G=weights,
            a=-(weights @ moved[:, :, None])[:, :, 0],
            b=(moved[:, None] @ weights @ moved[:, :, None]).flatten() / 2,
            A=drift if seed % 2 else drift(0 * time),
            B=B * state[:, None] / control / time,
            R=(cost / time / control**2).diag(),
            C=cost / time * C / state / state[:, None],
            reference=(point + shift) * state,
            horizon=2 * time.item(),
        ).requires_grad_(False)
        y, table = (x + shift) * state, net.integrated()
        return (
            net(y, 0.0) / cost,
            net.control(y, t * time) / control,
            table.momentum(y, t * time) * state / cost,
            table.time_derivative(y, t * time) * time / cost,
            net.trajectory(y, samples=4).states / state - shift,
        )

    units = (10 ** (16 * torch.rand(size) - 8) for size in [(n,), (2,), (), ()])
    plain = solve(torch.ones(n), torch.ones(2), tensor(1), tensor(1), 0)
    assert_close(solve(*units, 100 * eye(n)[0]), plain, atol=1e-7, rtol=1e-7)


def test_a_reference_far_from_the_origin():
    net = regulator(0 * ONE, B=ONE, C=ONE, reference=5e6 * ONE[0], horizon=1)
    assert net(5e6 + ONE[0], 0.0).item() == pytest.approx(math.tanh(1) / 2, rel=1e-12)


@pytest.mark.parametrize("shared", [False, True])
def test_a_large_batch_gives_what_its_points_give_alone(device, shared):
    net = tracker(A=TURN, B=eye(2), R=None, reference=TURN[0]).to(device).requires_grad_(False)
    x = 2 * torch.randn(20_000, 2, device=device)
    t = 2 * torch.rand(1 if shared else len(x), device=device)
    for method in net, net.momentum, net.control, net.time_derivative, net.active:
        found = method(x, t)
        for k in 0, 12_345:
            assert_close(found[k], method(x[k], t.expand(len(x))[k]))
    assert len(found.unique()) > 1


def test_the_equation_holds():
    net, x, t = tracker(), torch.randn(50, 2), 2 * torch.rand(50)
    A, B, R, reference = (torch.vmap(f)(t) for f in (net.A, net.B, net.R, net.reference))
    p, u, away = net.momentum(x, t), net.control(x, t), x - reference
    assert_close(u, -(p[:, None] @ B / R)[:, 0])
    velocity = (A @ x[:, :, None] + B @ u[:, :, None])[:, :, 0]
    running = (away @ net.C * away).sum(1) / 2 + (R[:, 0] * u * u).sum(1) / 2
    assert_close(net.time_derivative(x, t), -running - (p * velocity).sum(1))


def test_shapes_dtypes_and_nan(device):
    net = tracker().to(device)
    x, t = torch.randn(4, 1, 2, device=device), tensor([0.1, 0.6, 2]).to(device)
    value = net(x, t)
    assert_close(net(x[2, 0], 0.6), value[2, 1])
    assert net.active(x, t).shape == (4, 3) and net.control(x, t).shape == (4, 3, 1)
    assert net(x[:0], t).shape == (0, 3) and net.momentum(x[:0], 0.5).shape == (0, 1, 2)
    x[0], t[1] = math.nan, math.nan
    value[0], value[:, 1] = math.nan, math.nan
    assert_close(net(x, t), value, equal_nan=True)
    assert net(x, math.nan).isnan().all()
    with torch.inference_mode(), torch.autocast(device.type):
        assert_close(net.float()(x.float(), t.float()), value.float(), equal_nan=True)


@pytest.mark.parametrize("horizon", [0.1, 0.7])
def test_the_horizon_in_float32_is_the_horizon(horizon):
    net = regulator(2**40 * ONE.float(), M=ONE.float(), horizon=horizon)
    assert net(ONE.float(), torch.tensor([0, horizon]).float())[1] == 2**39


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"M": tensor([1e6, -1e-6]).diag()}, ValueError, "positive semidefinite"),
        ({"M": None, "B": eye(2), "R": 0 * eye(2)}, ValueError, "R must be positive definite"),
        ({"M": None, "B": eye(2), "R": ONE}, ValueError, r"R must be a tensor of shape \[2, 2\]"),
        ({"B": eye(2)}, ValueError, "given once"),
        ({"A": lambda t: t}, ValueError, r"A must be a tensor of shape \[2, 2\]"),
        ({"A": eye(2).numpy()}, TypeError, "as_tensor"),
        ({"A": eye(2) * math.nan}, ValueError, "A must be finite"),
        ({"C": lambda t: eye(2) * (t - 0.5).sqrt()}, ValueError, "C must be finite"),
        ({"A": lambda t: torch.rand(2, 2)}, ValueError, "t alone"),
        ({"breakpoints": [3]}, ValueError, "breakpoints must lie"),
        ({"breakpoints": 0.5}, TypeError, "list of times"),
        ({"G": -eye(2)}, ArithmeticError, "blows up"),
        ({"G": 0 * eye(2), "C": -9 * eye(2)}, ArithmeticError, "blows up"),
        ({"M": 0 * eye(2), "A": 1000 * eye(2)}, ArithmeticError, "cannot stop"),
    ],
)
def test_bad_problems_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        regulator(**{"G": eye(2), "M": eye(2), "horizon": 2} | changes)(torch.ones(2))


@pytest.mark.parametrize("t, message", [(-1.0, "must lie"), (2.1, "must lie"), (torch.ones(5, 1), "column")])
def test_bad_times_are_refused(t, message):
    net = regulator(ONE, M=ONE, horizon=2)
    for module in net, net.integrated():
        with pytest.raises(ValueError, match=message):
            module(torch.ones(5, 1), t)
