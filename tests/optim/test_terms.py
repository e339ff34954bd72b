"""The terms of a loss are found however they are spelt."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import jacobian

from hjtorch.optim import HessianFree
from tests.optim.problems import closure_for, regression, train
from tests.optim.test_curvature import as_function, check, dense, flat
from tests.optim.test_jacobian import mlp

SQUARES = {  # each is the sum of squares of z − y
    "mse_loss": lambda z, y: F.mse_loss(z, y, reduction="sum"),
    "both arguments computed": lambda z, y: F.mse_loss(2 * z, y + z, reduction="sum"),
    "r * r": lambda z, y: ((r := z - y) * r).sum(),
    "written twice": lambda z, y: ((z - y) * (z - y)).sum(),
    "weighted": lambda z, y: (0.5 * (r := z - y) * r).sum() * 2,
    "r @ r": lambda z, y: (r := z - y).flatten() @ r.flatten(),
    "trace": lambda z, y: ((r := z - y).T @ r).trace(),
    "einsum": lambda z, y: torch.einsum("ij,ij", r := z - y, r),
    "norm": lambda z, y: torch.linalg.norm(z - y) ** 2,
    "scaled norm": lambda z, y: (2 * (z - y).norm()).square() / 4,
    "norms of rows": lambda z, y: (z - y).norm(dim=1).pow(2).sum(),
    "root and back": lambda z, y: (z - y).square().sum().sqrt() ** 2,
    "abs": lambda z, y: (z - y).abs().pow(2.0).sum(),
    "dist": lambda z, y: torch.dist(z, y) ** 2,
    "complex": lambda z, y: (torch.view_as_complex(z - y).abs() ** 2).sum(),
    "column by column": lambda z, y: torch.stack([r.square().sum() for r in (z - y).unbind(1)]).sum(),
    "log_prob": lambda z, y: (
        -2 * (normal := torch.distributions.Normal(z, 1)).log_prob(y).sum()
        + 2 * normal.log_prob(z.detach()).sum().detach()
    ),
}


def losses_of(loss, steps=5, outputs=lambda z, terms: (), seed=0):
    model, x, y = regression(seed=seed)
    optimizer = HessianFree(model.parameters())

    def closure():
        terms = loss(z := model(x), y)
        return sum(terms) if isinstance(terms, list) else terms, outputs(z, terms)

    train(optimizer, closure, steps)
    return F.mse_loss(model(x), y).item(), optimizer.last_step


@pytest.mark.parametrize("name", SQUARES)
def test_every_spelling_of_a_square_gives_the_same_steps(name):
    error, report = losses_of(SQUARES[name])
    assert report.curvature == "gauss-newton" and report.preconditioner == "jacobian"
    assert error == pytest.approx(losses_of(lambda z, y: ((z - y) ** 2).sum())[0], rel=1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: F.mse_loss(z, y).sqrt(),
        lambda z, y: F.mse_loss(z, y).log(),
        lambda z, y: (z - y).norm() / y.norm(),
        lambda z, y: (z - y).square().log1p().mean(),
        lambda z, y: F.huber_loss(z, y),
    ],
    ids=["root", "logarithm", "relative norm", "Cauchy", "Huber"],
)
def test_functions_of_squares_do_as_well(loss):
    errors, reports = zip(*(losses_of(loss, 14, seed=seed) for seed in range(3)), strict=True)
    assert {report.preconditioner for report in reports} == {"jacobian"}
    assert math.prod(errors) < math.prod(losses_of(F.mse_loss, 10, seed=seed)[0] for seed in range(3))


@pytest.mark.parametrize("outputs", [lambda z, t: t, lambda z, t: (z, t[0]), lambda z, t: z], ids=range(3))
@pytest.mark.parametrize("reduce", [True, False])
def test_terms_may_be_returned_as_outputs(outputs, reduce):
    def loss(z, y):
        terms = [F.mse_loss(z[rows], y[rows]) for rows in (slice(16), slice(16, None))]
        return terms if reduce else [term * 1 for term in terms]

    assert losses_of(loss, outputs=outputs)[0] == pytest.approx(losses_of(F.mse_loss)[0], rel=1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: F.binary_cross_entropy(z.sigmoid(), (y > 0).double()),
        lambda z, y: -(z.softmax(1).log() * y.softmax(1)).sum(),
        lambda z, y: (z.logsumexp(1) - z[:, 0]).mean(),
        lambda z, y: F.poisson_nll_loss(z, y.abs()),
    ],
    ids=["sigmoid", "softmax", "logsumexp", "Poisson"],
)
def test_likelihoods_are_cut_at_their_logits(loss):
    model, x, y = regression(points=8)
    matrix = dense(as_function(model, x), lambda z, _: loss(z, y), flat(model.parameters()), True)
    check(model.parameters(), closure_for(model, x, y, False, loss), matrix, find="all")


def test_losses_of_each_example_as_outputs():
    model, x, y = regression(points=8)
    j = jacobian(as_function(model, x), flat(model.parameters())).flatten(0, 1)
    check(model.parameters(), lambda: ((each := (model(x) - y) ** 2).sum(), each), 2 * j.T @ j)


def test_the_loss_may_change_its_form_between_steps():
    model, x, y = regression()
    optimizer = HessianFree(model.parameters())
    for spelling in list(SQUARES.values())[2:] * 2:
        optimizer.step(closure_for(model, x, y, False, spelling))
        assert optimizer.last_step.status == "ok" and optimizer.last_step.preconditioner == "jacobian"


def test_squares_with_several_consumers_are_summed_over_them():
    weights = torch.tensor([0.5, *[1] * 30, 0.5], dtype=torch.float64)[:, None]
    error, report = losses_of(lambda z, y: torch.trapezoid((z - y) ** 2, dim=0).sum())
    assert report.preconditioner == "jacobian"
    assert error == pytest.approx(losses_of(lambda z, y: (weights * (z - y) ** 2).sum())[0], rel=1e-6)


def string(points=100):
    """A network that is 0 at both ends of [0, 1], and a function for its derivatives."""
    net, x = mlp(1, 10, 10, 1).double(), (torch.arange(points).double()[:, None] + 0.5) / points
    x.requires_grad_()
    return (
        net,
        x,
        lambda: net(x) * x * (1 - x),
        lambda u: torch.autograd.grad(u.sum(), x, create_graph=True)[0],
    )


@pytest.mark.parametrize("seed", range(2))
def test_a_quotient_of_squares_finds_an_eigenvalue(seed):
    torch.manual_seed(seed)
    (net, _, u, d), value = string(), torch.tensor(8.0, dtype=torch.float64, requires_grad=True)
    optimizer = HessianFree([*net.parameters(), value])
    train(optimizer, lambda: (d(d(v := u())) + value * v).square().mean() / v.square().mean(), 35)
    assert value.item() == pytest.approx(torch.pi**2, rel=1e-5)


def test_an_energy_with_a_load_gets_the_gauss_newton_matrix_of_its_squares():
    net, x, u, d = string(400)
    optimizer, exact = HessianFree(net.parameters()), (2 * torch.pi * x.detach()).sin()
    train(optimizer, lambda: (d(v := u()) ** 2 / 2 - 4 * torch.pi**2 * exact * v).mean(), 40)
    assert (optimizer.last_step.preconditioner, optimizer.last_step.products) == ("jacobian", 0)
    assert (u() - exact).abs().max() < 3e-3
