"""The functions in the examples on distances, against dense formulas in float64."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal


@pytest.fixture
def example(monkeypatch):
    folder = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(folder)
    return lambda name: runpy.run_path(str(folder / f"{name}.py"))


@pytest.mark.parametrize(("dim", "eps"), [(1, 0.05), (2, 0.01), (40, 0.5)])
def test_sinkhorn_balances_both_marginals(example, dim, eps):
    x, y = torch.randn(200, dim), 0.5 * torch.randn(150, dim) + 1
    f, g = example("sinkhorn")["sinkhorn"](x, y, eps)
    plan = ((x.double() @ y.double().T - f[:, None] - g) / eps).exp()
    assert (plan.mean(1) - 1).abs().max() < 2e-4
    assert (plan.mean(0) - 1).square().mean().sqrt() < 1.1e-3


@pytest.mark.parametrize("offset", [0, 1000])
def test_kmeans_takes_lloyds_steps(example, offset):
    x = offset + torch.randn(300, 3)
    start = torch.cat([x[:5], x[:1] + 50])  # The last centre wins no point.
    expected = start.double()
    for _ in range(4):
        labels = (x[:, None] - expected).square().sum(2).argmin(1)
        expected[:5] = torch.stack([x[labels == i].double().mean(0) for i in range(5)])
    found = example("kmeans")["kmeans"](x, start, 4)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-4)


def test_the_mixtures_score(example):
    x, means, weights = 100 + torch.randn(50, 3), 100 + torch.randn(20, 3), torch.rand(20)
    components = Independent(Normal(means.double(), 0.5), 1)
    mixture, points = (
        MixtureSameFamily(Categorical(weights.double()), components),
        x.double().requires_grad_(),
    )
    (expected,) = torch.autograd.grad(mixture.log_prob(points).sum(), points)
    torch.testing.assert_close(example("mixture_score")["score"](x, means, weights, 0.25), expected.float())
