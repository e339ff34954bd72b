"""Derivatives and optimal paths of the Riccati net."""

import math

import pytest
import torch
from torch.testing import assert_close

from hjtorch.nn import RiccatiHJ
from hjtorch.nn._riccati import recompute
from tests.riccati.problems import MOTOR, ONE, TURN, eye, regulator, tensor, tracker


@pytest.mark.parametrize("times", [[0.0], [0.6], [2.0], [0.1, 0.6, 2.0]])
def test_autograd_gives_the_momentum_and_the_time_derivative(device, times):
    net = tracker().to(device)
    x, t = torch.randn(4, 1, 2, device=device, requires_grad=True), tensor(times).to(device).requires_grad_()
    grad_x, grad_t = torch.autograd.grad(net(x, t).sum(), (x, t))
    assert_close(net.momentum(x, t).sum(1, keepdim=True), grad_x)
    assert_close(net.time_derivative(x, t).sum(0), grad_t)


@pytest.mark.parametrize("times", [[0.3], [0, 0.9, 1 - 1e-6, 1]])
@pytest.mark.parametrize("recomputing", [False, True])
def test_two_derivatives_of_a_closed_form(times, recomputing, monkeypatch):
    if recomputing:
        monkeypatch.setattr(recompute, "_LARGE", 0)
    w, t = tensor(0.7).requires_grad_(), tensor(times).requires_grad_()
    net = regulator(1e6 * ONE, M=lambda t: ONE * torch.exp(w * t), horizon=1)
    exact = 2 / (1 / net.G[0, 0, 0] + (w * t).exp() * torch.expm1(w * (1 - t)) / w)
    results = []
    for value in net(2 * ONE, t), exact:
        first = torch.autograd.grad(value.log().sum(), (net.G, w, t), create_graph=True)
        results.append((value, first, torch.autograd.grad(first[1] + first[2].sum(), (net.G, w, t))))
    # A derivative of a polynomial in t is about a hundred times less accurate than the polynomial.
    for found, expected, tolerance in zip(*results, (1e-9, 1e-7, 1e-5), strict=True):
        assert_close(found, expected, atol=1e-12, rtol=tolerance)


@pytest.mark.parametrize("route", ["one time", "many times", "path"])
@pytest.mark.parametrize("horizon", [2.0, 300.0])
def test_gradients_in_every_tensor_match_differences(route, horizon):
    tensors = {
        "A": TURN + eye(2),
        "B": tensor([[0.3], [1]]),
        "R": ONE,
        "C": 1e-7 * eye(2),
        "reference": TURN[0],
    }
    net = RiccatiHJ(
        2, 2, horizon=horizon, **{name: torch.nn.Parameter(a.clone()) for name, a in tensors.items()}
    )
    x, t = torch.randn(3, 2, requires_grad=True), tensor([0.3, 1.1, horizon - 0.5]).requires_grad_()

    def loss():
        if route == "path":
            return sum(part.sum() for part in net.trajectory(x, t[0], samples=int(horizon) // 3 + 3))
        time = t[0] if route == "one time" else t
        return net(x, time).sum() + net.control(x, time).sum()

    variables = [x, t, *net.parameters()]
    directions = [torch.randn_like(a) * a.detach().abs().max() for a in variables]
    slope = sum(
        (a * b).sum() for a, b in zip(torch.autograd.grad(loss(), variables), directions, strict=True)
    )
    ends = []
    with torch.no_grad():
        for step in 1e-6, -2e-6:
            for variable, direction in zip(variables, directions, strict=True):
                variable += step * direction
            ends.append(loss())
    assert_close(slope, (ends[0] - ends[1]) / 2e-6, atol=0, rtol=1e-6)


def test_gradients_that_vary_where_the_value_does_not():
    """At a = 0 and w = 0, neither shows in the value."""
    w, t = tensor(0).requires_grad_(), tensor([0, 0.37])
    net = regulator(0 * eye(2), A=40 * TURN, B=eye(2), horizon=1)
    (gradient,) = torch.autograd.grad(net(eye(2)[0], t).sum(), net.a)
    assert_close(gradient[0], torch.linalg.matrix_exp(net.A * (1 - t[:, None, None]))[:, :, 0].sum(0))
    net = regulator(ONE, A=lambda t: ONE * w * torch.sin(90 * t), M=0 * ONE, horizon=1)
    assert torch.autograd.grad(net(ONE[0]), w)[0].item() == pytest.approx((1 - math.cos(90)) / 90, rel=1e-8)


def test_the_optimal_path_pays_the_value_and_obeys_the_dynamics(device):
    net, x = tracker().to(device), 2 * torch.randn(2, 3, 2, device=device)
    value = net(x, 0.5).cpu()
    times, states, controls = net.trajectory(x, 0.5, samples=401)
    assert_close(controls, net.control(states, times))
    times, states, controls, net = times.cpu(), states.cpu(), controls.cpu(), net.cpu()
    A, B, R, reference = (torch.vmap(f)(times) for f in (net.A, net.B, net.R, net.reference))
    away, end = states - reference, states[..., -1, :]
    running = torch.trapezoid((away @ net.C * away).sum(-1) + R.flatten() * controls[..., 0] ** 2, times) / 2
    terminal = (end.square().sum(-1, keepdim=True) / 2 + end @ net.a.T + net.b).amin(-1)
    assert_close(running + terminal, value, atol=1e-4, rtol=0)
    moved = torch.cumulative_trapezoid(
        (A @ states[..., None] + B @ controls[..., None])[..., 0], times, dim=-2
    )
    assert_close(states[..., 1:, :] - states[..., :1, :], moved, atol=1e-4, rtol=0)


def test_paths_of_a_stiff_system_follow_its_steady_feedback():
    net, x = regulator(0 * eye(3), horizon=10, **MOTOR), tensor([1, 0, 0])
    times, states, _ = net.trajectory(x, samples=201)
    closed = MOTOR["A"] + MOTOR["B"] @ net.control(eye(3)).T
    assert_close(
        states[:9], torch.linalg.matrix_exp(closed * times[:9, None, None]) @ x, atol=1e-9, rtol=1e-7
    )


def test_paths_without_any_cost_and_at_the_horizon():
    net = regulator(0 * eye(2), A=lambda t: 300 * t * t * TURN, B=eye(2), horizon=1)
    times, states, _ = net.trajectory(eye(2)[1], samples=7)
    assert_close(states, torch.stack([(100 * times**3).sin(), (100 * times**3).cos()], 1))
    assert_close(net.trajectory(eye(2), 1.0, samples=3).states, eye(2)[:, None].expand(2, 3, 2))
    assert net.trajectory(eye(2)[:0], samples=3).controls.shape == (0, 3, 2)
    with pytest.raises(ValueError, match="one t"):
        net.trajectory(eye(2), tensor([0, 1]))
