"""Results do not depend on the units of the parameters or of the loss, and "converged" means stationary."""

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import least_squares
from torch import nn

from hjtorch.optim import HessianFree
from tests.optim.problems import closure_for, regression, train

pytestmark = pytest.mark.filterwarnings("error:HessianFree")
F64 = torch.float64


def decays():
    s, true = torch.linspace(0, 4, 50, dtype=F64), torch.tensor([3, 0.4, 1, 3], dtype=F64)

    def law(w):
        return w[0] * (-s / w[1]).exp() + w[2] * (-s / w[3]).exp()

    return lambda w: (law(w) - law(true)).square().sum(), torch.tensor([1, 0.2, 2, 1.5], dtype=F64), true


def gamma_likelihood():
    x = torch.distributions.Gamma(3.0, 2.0).sample((200,)).double()
    shape = torch.tensor(3.0, dtype=F64)
    for _ in range(20):  # Newton's method on the likelihood equation
        excess = shape.log() - shape.digamma() - x.mean().log() + x.log().mean()
        shape = shape - excess / (1 / shape - shape.polygamma(1))
    best = torch.stack([shape, shape / x.mean()])
    return lambda w: -torch.distributions.Gamma(w[0], w[1]).log_prob(x).mean(), torch.ones_like(best), best


def linear(count=50):
    a, b = torch.randn(150, count, dtype=F64) + 1, torch.randn(150, dtype=F64)
    return (
        lambda w: (a @ w - b).square().mean(),
        torch.randn(count, dtype=F64),
        torch.linalg.lstsq(a, b).solution,
    )


def softmax():
    x, best = torch.randn(100, 20, dtype=F64), torch.randn(40, dtype=F64) / 4

    def logits(w):
        return F.pad(x @ w.view(20, 2), (1, 0))

    return lambda w: F.cross_entropy(logits(w), logits(best).softmax(1)), torch.randn(40, dtype=F64) / 4, best


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("make", [decays, gamma_likelihood, linear, softmax])
def test_rescaling_and_shifting_parameters_and_loss(make, seed, device):
    torch.manual_seed(seed)
    loss, start, best = make()
    scale, shift = 10 ** (torch.rand_like(start) * 24 - 12), torch.randn_like(start) * [0, 3, 1000][seed]
    gain, offset = 10 ** (torch.rand(()).item() * 40 - 20), [0, 1e6, -10][seed]
    v = ((start + shift) * scale).to(device).requires_grad_()
    optimizer = HessianFree([v])
    train(optimizer, lambda: (gain * (loss(v.cpu() / scale - shift) + offset)).to(device), 60)
    assert optimizer.last_step.status == "converged"
    torch.testing.assert_close(v.detach().cpu() / scale - shift, best, rtol=0, atol=1e-7)


def test_a_few_parameters_take_the_same_steps_in_any_units():
    (loss, start, _), scale = decays(), torch.tensor([1e5, 1e-7, 1e-19, 1e11], dtype=F64)
    w, v = start.clone().requires_grad_(), (start * scale).requires_grad_()
    expected = train(HessianFree([w]), lambda: loss(w), 6)
    assert train(HessianFree([v]), lambda: loss(v / scale), 6) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("memory", [1e9, 0], ids=["factor", "CG"])
@pytest.mark.parametrize("unit", [1e-9, 1e11])
def test_a_constant_beside_a_network_may_have_any_unit(unit, memory):
    model, x, y = regression()
    k = torch.tensor(unit, dtype=F64, requires_grad=True)
    optimizer = HessianFree([*model.parameters(), k], max_memory=memory)
    steps = 25 if memory else 60  # After 25 steps of CG, k is still off by 1e-4 to 1e-2, in any unit.
    train(optimizer, lambda: F.mse_loss(model(x), y) + F.mse_loss(k / unit * model(x), 3 * y), steps)
    assert k.item() / unit == pytest.approx(3, rel=1e-3) and F.mse_loss(model(x), y) < 1e-3


def test_float32_constants_whose_squares_overflow():
    s, w = torch.linspace(0, 1, 30), torch.tensor([1e-23, 3e22], requires_grad=True)
    train(HessianFree([w]), lambda: F.mse_loss(w[0] * 1e23 * (-s * w[1] / 1e22).exp(), 2 * (-s).exp()), 30)
    assert w.tolist() == pytest.approx([2e-23, 1e22], rel=1e-5, abs=0)


def test_a_minimum_where_gauss_newton_has_no_curvature_is_converged():
    w = torch.tensor([1.0, 2.0], dtype=F64, requires_grad=True)
    optimizer = HessianFree([w])
    train(optimizer, lambda: (w[0] ** 2 + 1) ** 2 + (w[1] - w[0] - 1) ** 2, 60)
    assert optimizer.last_step.status == "converged" and w.tolist() == pytest.approx([0, 1], abs=1e-6)


def test_a_wrong_gradient_is_not_called_converged():
    w = torch.ones(3, dtype=F64, requires_grad=True)
    optimizer = HessianFree([w])
    with pytest.warns(RuntimeWarning, match="gradient is wrong"):
        optimizer.step(lambda: (w - 2 * w.detach() + 3).square().sum())
    assert optimizer.last_step.status == "line search failed"


def test_a_converged_step_is_cheap_and_ends_when_the_data_change():
    model, (_, x, y) = nn.Linear(3, 2).double(), regression()
    optimizer = HessianFree(model.parameters())
    train(optimizer, closure_for(model, x, y), 20)
    assert (optimizer.last_step.status, optimizer.last_step.evaluations) == ("converged", 1)
    optimizer.step(closure_for(model, x, y + 1e-3))
    assert optimizer.last_step.status == "ok"


@pytest.mark.parametrize(("origin", "degree"), [(1.7e9, 1), (2000, 4)], ids=["Unix time", "years"])
def test_a_polynomial_far_from_the_origin(origin, degree):
    s = torch.linspace(-15, 15, 50, dtype=F64)
    y, w = (s / 10).exp(), torch.zeros(degree + 1, dtype=F64, requires_grad=True)
    centred = torch.linalg.vander(s, N=degree + 1)
    least = (centred @ torch.linalg.lstsq(centred, y).solution - y).square().sum()
    optimizer, powers = HessianFree([w]), torch.linalg.vander(s + origin, N=degree + 1)
    losses = train(optimizer, lambda: (powers @ w - y).square().sum(), 25)
    assert optimizer.last_step.status == "converged" and losses[-1] == pytest.approx(least.item(), rel=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(F64, 1e-9), (torch.float32, 1e-4)])
def test_redundant_parameters_stay_near_their_start(dtype, tolerance):
    s, w = torch.linspace(0, 1, 40, dtype=dtype), torch.ones(3, dtype=dtype, requires_grad=True)
    y, optimizer = 3 * s + torch.randn_like(s), HessianFree([w])
    train(optimizer, lambda: ((w[0] * s * w[1] + w[2] * s) - y).square().sum(), 30)
    assert optimizer.last_step.status == "converged" and w.abs().max() < 5
    assert (w[0] * w[1] + w[2]).item() == pytest.approx((s @ y / (s @ s)).item(), rel=tolerance)


@pytest.mark.parametrize("amplitude", [2e4, 2e9])
def test_a_guess_of_one_does_not_throw_a_rate_to_where_it_has_no_effect(amplitude):
    s, w = torch.linspace(0, 1, 50, dtype=F64), torch.ones(2, dtype=F64, requires_grad=True)
    train(HessianFree([w]), lambda: F.mse_loss(w[0] * (-w[1] * s).exp(), amplitude * (-3 * s).exp()), 80)
    assert w.tolist() == pytest.approx([amplitude, 3])


def test_a_rate_that_has_decayed_to_nothing_is_not_convergence():
    model, x, y = regression()
    optimizer = HessianFree(model.parameters(), lr=1e-20)
    train(optimizer, closure_for(model, x, y), 2)
    assert optimizer.last_step.status == "ok"


def until_it_stops(params, closure, most):
    optimizer = HessianFree(params)
    for _ in range(most):
        optimizer.step(closure)
        if optimizer.last_step.status != "ok":
            break
    return optimizer.last_step


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize("seed", range(3))
def test_redundant_weights_of_a_classifier_do_not_drift(dtype, seed):
    torch.manual_seed(seed)
    x = F.one_hot(torch.randint(20, (600, 4))).flatten(1).to(dtype)
    y, w = torch.rand(600, dtype=dtype).round(), torch.zeros(80, dtype=dtype, requires_grad=True)
    report = until_it_stops([w], lambda: F.binary_cross_entropy_with_logits(x @ w, y), 30)
    assert report.status == "converged" and w.abs().max() < 3
    assert (((x @ w).sigmoid() - y) @ x).abs().max() < 600 * torch.finfo(dtype).eps ** 0.75


@pytest.mark.parametrize("count", [10, 60])
def test_huber_regression_starts_where_its_loss_is_linear(count):
    s, w = torch.rand(400, 1, dtype=F64), torch.zeros(count, dtype=F64, requires_grad=True)
    basis = (-2 * ((s - torch.linspace(0, 1, count)) * (count - 1)) ** 2).exp()
    y = 10 * (6 * s[:, 0]).sin() + 0.3 * torch.randn(400)
    report = until_it_stops([w], lambda: F.huber_loss(basis @ w, y, reduction="sum"), 40)
    peer = least_squares(lambda w: basis.numpy() @ w - y.numpy(), [0.0] * count, loss="huber")
    assert report.status == "converged" and report.loss == pytest.approx(peer.cost, rel=1e-6)


@pytest.mark.parametrize("centre", [16, 25])
def test_parameters_on_a_plateau_are_not_thrown_away_and_do_not_block_the_others(centre):
    s, w = (
        torch.linspace(0, 10, 100, dtype=F64),
        torch.tensor([1, centre, 1, 1], dtype=F64, requires_grad=True),
    )
    y = 3 * (-2 * (s - 5) ** 2).exp() + 2
    with pytest.warns(RuntimeWarning, match="plateau"):
        report = until_it_stops(
            [w], lambda: F.mse_loss(w[0] * (-((s - w[1]) ** 2) / w[2]).exp() + w[3], y), 10
        )
    assert w.abs().max() < 1000 and report.loss < 1.000001 * y.var(correction=0)


@pytest.mark.parametrize("guess", [[1, 1, 0], [1, 2, 0], [1, 1, 1]])
def test_guesses_of_one_and_zero_for_large_constants(guess):
    s, w = torch.linspace(0, 4, 40, dtype=F64), torch.tensor(guess, dtype=F64, requires_grad=True)
    until_it_stops([w], lambda: F.mse_loss(w[0] * (-s / w[1]).exp() + w[2], 3e4 * (-s / 2).exp() + 1e4), 60)
    assert w.tolist() == pytest.approx([3e4, 2, 1e4])


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_fit_is_refined_to_its_minimum_and_needs_no_further_factor(seed):
    torch.manual_seed(seed)
    s = torch.linspace(0, 4e-6, 60, dtype=F64)
    y = 5e3 * (-s / 1e-6).exp() + 5 * torch.randn(60, dtype=F64)
    w = (torch.tensor([5e3, 1e-6], dtype=F64) * (0.5 + torch.rand(2, dtype=F64))).requires_grad_()
    optimizer = HessianFree([w])
    for _ in range(7):
        optimizer.step(lambda: (w[0] * (-s / w[1]).exp() - y).square().sum())
        if optimizer.last_step.status != "ok":
            break
    assert (optimizer.last_step.status, optimizer.last_step.evaluations) == ("converged", 1)
    # At a minimum the residuals are orthogonal to both columns of the Jacobian.
    decay = (-s / w[1]).exp()
    for column in decay, s * decay:
        assert F.cosine_similarity(column, w[0] * decay - y, 0, eps=0).abs() < 1e-10
