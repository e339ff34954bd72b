"""Bounds, against scipy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import lsq_linear

from hjtorch.optim import HessianFree
from tests.optim.problems import both_regimes, closure_for, flat, regression, train


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((40, 8), {}),
        ((150, 60), {}),
        ((45, 60), {}),
        ((150, 60), {"max_memory": 0}),
        ((40, 8), {"damping": 0}),
    ],
    ids=["few", "primal", "dual", "CG", "undamped"],
)
def test_linear_least_squares(shape, options, seed, device):
    rng = np.random.default_rng(seed)
    a = rng.standard_normal(shape) + 3 * rng.standard_normal((shape[0], 1))
    a, b = a * 10 ** rng.uniform(-1, 1, shape[1]), 30 * rng.standard_normal(shape[0])
    lower, upper = np.where(rng.random(shape[1]) < 0.2, -np.inf, -0.1), rng.random(shape[1])
    expected = lsq_linear(a, b, (lower, upper), method="bvls", tol=1e-14).x
    a, b, lower, upper = (torch.tensor(x, device=device) for x in (a, b, lower, upper))
    w = torch.ones_like(lower, requires_grad=True)
    optimizer = HessianFree([{"params": [w], "bounds": (lower, upper)}], **options)

    def closure():
        assert ((lower <= w) & (w <= upper)).all()
        return (a @ w - b).square().sum()

    train(optimizer, closure, 25)
    assert optimizer.last_step.status == "converged"
    np.testing.assert_allclose(w.detach().cpu(), expected, atol=1e-9)
    assert ((w == lower).cpu().numpy() == np.isclose(expected, -0.1, atol=1e-12)).all()


@pytest.mark.parametrize("squares", [True, False])
def test_rosenbrock_at_a_bound(squares):
    x, y = (torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (-1.2, 1.0))
    optimizer = HessianFree([{"params": [x], "bounds": (None, 0.5)}, {"params": [y]}], convexify=squares)
    train(optimizer, lambda: 100 * (y - x**2) ** 2 + (1 - x) ** 2, 40)
    assert (x.item(), optimizer.last_step.status) == (0.5, "converged") and y.item() == pytest.approx(0.25)


@both_regimes
def test_a_network_with_bounded_weights(stochastic):
    model, x, y = regression()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "bounds": (0, 0.5)}]
    losses = train(
        HessianFree(groups, stochastic=stochastic), closure_for(model, x, y), 100 if stochastic else 20
    )
    last = flat(model[2].parameters())
    assert last.min() >= 0 and last.max() <= 0.5 and losses[-1] < losses[0] / 20


def test_mini_batches_find_the_constrained_minimum_of_a_matrix():
    a = torch.randn(200, 4, dtype=torch.float64) + torch.randn(200, 1, dtype=torch.float64)
    b, w = a @ torch.randn(4, 3, dtype=a.dtype), torch.zeros(4, 3, dtype=a.dtype, requires_grad=True)
    train(HessianFree([w], stochastic=True, bounds=(0, None)), lambda: F.mse_loss(a @ w, b), 300)
    expected = np.stack([lsq_linear(a, column, (0, np.inf)).x for column in b.T], 1)
    np.testing.assert_allclose(w.detach(), expected, atol=1e-3)


@pytest.mark.parametrize(
    "bounds", [3, (1, 2, 3), (1, 0), (torch.zeros(2), None), (float("nan"), 1), ("a", 1)]
)
def test_bad_bounds_are_named(bounds):
    with pytest.raises((TypeError, ValueError), match="bounds must"):
        HessianFree([{"params": [torch.ones(3, requires_grad=True)], "bounds": bounds}])
