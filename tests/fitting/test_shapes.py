"""Concave fits, and bounds on the slopes."""

import numpy as np
import pytest
import torch
from scipy.optimize import lsq_linear, minimize

from hjtorch import fit, pde
from hjtorch.fitting import Concave
from hjtorch.fitting._bounds import bounded_solve
from tests.fitting.nets import Truth, paraboloid, rand, randn

INF = torch.inf


@pytest.mark.parametrize("d", [1, 3, 12])
def test_bounded_solve_gives_the_minimum(d, device):
    """The minimum of a convex function is the point that a projected gradient step leaves in place."""
    a, b = randn(40, 2 * d, d) + 2 * randn(40, 2 * d, 1), 5 * randn(40, 2 * d)
    ends = torch.tensor([0.0, 0.0, 0.3, 1.0, INF], dtype=torch.float64)
    lower, upper = -ends[torch.randint(5, (40, d))], ends[torch.randint(5, (40, d))]
    arguments = a.mT @ a, (b[:, None] @ a)[:, 0], lower, upper
    found = bounded_solve(*(each.to(device) for each in arguments)).cpu()
    gradient = (a.mT @ (a @ found[..., None] - b[..., None]))[..., 0]
    torch.testing.assert_close((found - gradient).clamp(lower, upper), found, rtol=0, atol=1e-10)


@pytest.mark.parametrize("eps", [None, 0.3])
def test_a_concave_fit_has_the_sign_of_the_values(eps, device):
    truth, x, t = paraboloid(3, 4, eps or 0.0), randn(600, 3), rand(600)
    result = fit(x.to(device), -truth(x, t), 4, t=t, eps=eps, gradients=-truth.gradient(x, t), concave=True)
    assert type(result.layer) is Concave and result.layer.p.device.type == device.type
    layer, x = result.layer.cpu(), randn(100, 3).requires_grad_()
    t = rand(100).requires_grad_()
    torch.testing.assert_close(layer(x, t), -truth(x, t))
    by_x, by_t = torch.autograd.grad(-truth(x, t).sum(), (x, t), create_graph=True)
    torch.testing.assert_close(layer.momentum(x, t), by_x)
    torch.testing.assert_close(layer.time_derivative(x, t), by_t)
    scores = x @ layer.p.T - t[:, None] * layer.theta - layer.gamma
    if eps:
        torch.testing.assert_close(layer(x, t), -layer.eps * (-scores / eps).logsumexp(1))
        second = [torch.autograd.grad(by_x[:, i].sum(), x, retain_graph=True)[0][:, i] for i in range(3)]
        torch.testing.assert_close(layer.laplacian(x, t), sum(second))
    else:
        assert torch.equal(layer.active(x, t), scores.argmin(1))


def test_one_neuron_is_bounded_least_squares():
    """The columns are correlated, so clamping one slope is far from the optimum."""
    x = randn(200, 4) + 2 * randn(200, 1)
    values, weights = x @ x.new_tensor([-1, 2, 0.5, 3]) + randn(200), rand(200)
    lower, upper = [0, None, -5, 0], torch.tensor([INF, 1, 5, INF])
    z = torch.column_stack([x, torch.ones(200)]) * weights.sqrt()[:, None]
    bounds = [0, -INF, -5, 0, -INF], [*upper.tolist(), INF]
    expected = lsq_linear(z.numpy(), (values * weights.sqrt()).numpy(), bounds, "bvls").x
    layer = fit(x, values, 1, weights=weights, slopes=(lower, upper)).layer.requires_grad_(False)
    np.testing.assert_allclose([*layer.p[0], -layer.gamma[0]], expected, atol=1e-7)


def least_loss_nearby(layer, x, values, lower, upper):
    """What L-BFGS-B reaches from the layer's parameters, within the bounds."""

    def loss(flat):
        flat = torch.from_numpy(flat).requires_grad_()
        p, gamma = flat[: layer.p.numel()].view_as(layer.p), flat[layer.p.numel() :]
        value = (Truth(p, 0, gamma, layer.eps)(x) - values).square().mean()
        return value.item(), torch.autograd.grad(value, flat)[0].numpy()

    start = torch.cat([layer.p.flatten(), layer.gamma]).detach().numpy()
    bounds = [(lower, upper)] * layer.p.numel() + [(None, None)] * layer.neurons
    return minimize(loss, start, jac=True, bounds=bounds, options={"maxiter": 150, "ftol": 1e-12}).fun


@pytest.mark.parametrize("eps", [None, 0.2])
@pytest.mark.parametrize(
    ("n", "m", "lower", "upper"), [(2, 4, 0, None), (3, 6, -0.5, 0.7), (14, 8, -0.4, 0.4)]
)
def test_a_bounded_fit_is_the_constrained_optimum(n, m, lower, upper, eps, device):
    truth, x = paraboloid(n, m, eps or 0.0), randn(1200, n) + 0.7 * randn(1200, 1)
    values = truth(x) + 0.05 * randn(1200)
    result = fit(x.to(device), values, m, eps=eps, slopes=(lower, upper))
    layer = result.layer.cpu()
    momenta = layer.momentum(100 * randn(2000, n))
    assert torch.equal(layer.p, layer.p.clamp(lower, upper))
    assert torch.equal(momenta, momenta.clamp(lower, upper))
    assert result.rms_error**2 < 1.005 * least_loss_nearby(layer, x, values, lower, upper)
    clamped = truth._replace(p=truth.p.clamp(lower, upper))(x) - values
    assert result.rms_error < 0.9 * clamped.std()


@pytest.mark.parametrize("eps", [None, 0.2, "learn"])
@pytest.mark.parametrize("concave", [False, True])
def test_neurons_on_the_bounds_are_recovered_exactly(eps, concave):
    sign, truth, x = -1 if concave else 1, paraboloid(3, 5, 0.2 if eps else 0.0), randn(1500, 3)
    truth = truth._replace(p=truth.p.clamp(-0.3, 0.9), gamma=truth.p.clamp(-0.3, 0.9).square().sum(1) / 2)
    layer = fit(
        x, sign * truth(x), 5, eps=eps, concave=concave, slopes=sorted([-0.3 * sign, 0.9 * sign])
    ).layer
    assert (layer(x) - sign * truth(x)).abs().max() < 1e-6


@pytest.mark.parametrize("neurons", [9, "auto"])
@pytest.mark.parametrize("eps", [None, "learn"])
def test_bounds_survive_rounding_to_float32(neurons, eps):
    x = torch.randn(300, 2)
    values = torch.maximum(0.15 * x, -0.35 * x).sum(1) + 0.02 * torch.randn(300)
    layer = fit(x, values, neurons, eps=eps, slopes=(-0.3, 0.1)).layer
    assert layer.p.dtype == torch.float32
    for slopes in layer.p, layer.momentum(torch.randn(20_000, 2) * torch.randn(20_000, 1).exp()):
        assert -0.3 <= slopes.min().item() < -0.2999 and 0.0999 < slopes.max().item() <= 0.1


@pytest.mark.parametrize("eps", [None, 0.1])
def test_bounds_that_the_values_contradict(eps):
    x = randn(200, 1)
    result = fit(x, -3 * x[:, 0], 3, eps=eps, slopes=(0, None))
    assert result.rms_error == pytest.approx(3 * x.std(correction=0).item()) and not result.layer.p.any()


def test_a_zero_slope_of_a_concave_fit_is_not_negative_zero():
    x = randn(50, 1)
    layer = fit(x, -x[:, 0], 1, concave=True, slopes=(0, None)).layer
    assert not layer.p.signbit().any() and not layer.momentum(x).signbit().any()


def test_a_pair_for_each_column_is_refused():
    """SciPy writes bounds so. With two columns, they would pass for the lower and the upper bounds."""
    with pytest.raises(TypeError, match="a pair for each column"):
        fit(randn(50, 2), randn(50), 2, slopes=[(-1, 1), (0, 5)])


def test_bounds_on_constant_repeated_and_fixed_columns():
    u, v = randn(2, 300)
    x, values = torch.column_stack([u, u, 0 * u + 7, v]), torch.maximum(1.5 * u, 0.4 * u) + 2 * v
    result = fit(x, values, 2, slopes=np.array([[0.3, 0, 5, 2], [0.5, 1, 6, 2]]))
    p = result.layer.p
    assert result.rms_error < 1e-6 and p[:, 3].tolist() == [2, 2]
    assert ((p[:, 2] >= 5) & (p[:, 2] < 5.001)).all()  # Any slope fits a constant column; the least is kept.
    assert p[:, 0].min() >= 0.3 and p[:, 0].max() <= 0.5 and p[:, 1].min() >= 0 and p[:, 1].max() <= 1


def test_bounds_on_a_viscous_layer():
    p = torch.tensor([[0.0, 1.0], [1.0, 0.0], [0.5, 2.0]], dtype=torch.float64)
    truth, x, t = Truth(p, -p.square().sum(1) / 2, randn(3), 0.3), 2 * randn(800, 2), rand(800)
    layer = fit(x, truth(x, t), 3, t=t, eps=0.3, viscous=True, slopes=(0, 2)).layer
    assert layer.p.min() >= 0 and truth.error(layer, timed=True) < 1e-7


@pytest.mark.parametrize("seed", range(3))
def test_bounds_and_the_assumptions_hold_together(seed):
    torch.manual_seed(seed)
    truth, x, t = Truth(randn(10, 2), 2 * randn(10), randn(10)), randn(1000, 2), 2 * rand(1000)
    layer = fit(x, truth(x, t), 10, t=t, slopes=(-0.8, 0.8), enforce_assumptions=True).layer
    assert pde.check(layer).ok and 0.8 - 1e-9 < layer.p.abs().max() <= 0.8


@pytest.mark.parametrize(
    ("slopes", "error", "message"),
    [
        (1.0, TypeError, "must be a pair"),
        ((0, 1, 2), TypeError, "must be a pair"),
        (({"a": 0}, None), TypeError, "only if x is a pandas frame"),
        (("low", None), TypeError, "numbers or None"),
        (([0, 0], None), ValueError, "each of the 3 columns"),
        ((1, [2, 0, 2]), ValueError, "column 1 has the lower bound 1"),
        ((np.nan, None), ValueError, "some finite slope"),
        ((INF, None), ValueError, "some finite slope"),
    ],
)
def test_bad_bounds_are_named(slopes, error, message):
    with pytest.raises(error, match=message):
        fit(randn(50, 3), randn(50), 2, slopes=slopes)
