"""The preconditioner for the offsets of log-sum-exp layers."""

import pytest
import torch

from hjtorch.functional import lax_oleinik, log_sum_exp
from hjtorch.optim import HessianFree, _offsets
from tests.optim.problems import train

pytestmark = pytest.mark.filterwarnings("error:HessianFree")
F64 = torch.float64


def clouds(points=3000, sites=60, dtype=F64):
    x, p = torch.rand(points, 2, dtype=dtype), torch.rand(sites, 2, dtype=dtype)
    return x, p, p.square().sum(1) / 2


def dense_dual(x, p, gamma, mass, eps):
    return mass @ ((x @ p.T - gamma) / eps).logsumexp(1) * eps + gamma.mean()


@pytest.mark.parametrize(("points", "tolerance"), [(500, 0.02), (5000, 0.3)], ids=["all points", "a sample"])
def test_the_estimate_is_near_the_hessian(points, tolerance):
    x, p, gamma = clouds(points, 40)
    mass = torch.rand(points, dtype=F64) * x[:, 0]
    node = (value := log_sum_exp(x, p, gamma.requires_grad_(), eps=0.01)).grad_fn
    estimate = _offsets.hessian(node.saved_layer(node), mass.view_as(value))
    exact = torch.autograd.functional.hessian(lambda g: dense_dual(x, p, g, mass, 0.01), gamma)
    assert (estimate - exact).norm() < tolerance * exact.norm()


DUALS = {  # each in terms of w = gamma − |p|² / 2, up to a constant
    "offsets": lambda x, p, base, w: log_sum_exp(x, p, base + w, eps=2e-3),
    "with a time": lambda x, p, base, w: log_sum_exp(
        x, p, w, t=torch.ones_like(x[:, 0]), theta=base, eps=2e-3
    ),
    "one head": lambda x, p, base, w: log_sum_exp(x.view(3, -1, 2), p[None], (base + w)[None], eps=2e-3),
    "distances": lambda x, p, base, w: -lax_oleinik(x, p, w, t=1.0, eps=2e-3),
}


@pytest.mark.parametrize("name", DUALS)
@pytest.mark.parametrize("unit", [1, 1e-6])
def test_transport_takes_few_products(name, unit, monkeypatch):
    x, p, base = clouds()

    def solve():
        w, products = torch.zeros_like(base, requires_grad=True), 0
        optimizer = HessianFree([w])
        for _ in range(7):
            optimizer.step(lambda: DUALS[name](x, p, base, unit * w).mean() + unit * w.mean())
            products += optimizer.last_step.products
            used = optimizer.last_step.preconditioner
            shares = ((x @ p.T - base - unit * w) / 2e-3).softmax(1).mean(0)
            if (shares - 1 / len(p)).abs().sum() < 1e-7:
                return products, used
        return 1000, used

    products, used = solve()
    monkeypatch.setattr(_offsets, "MAX_SIZE", 0)
    assert used == "offsets" and products < min(40, solve()[0] * 0.7)


@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_bounds_and_a_resumed_run(dtype):
    x, p, base = clouds(dtype=dtype)

    def solve(resume):
        w = torch.zeros_like(base, requires_grad=True)
        optimizer = HessianFree([{"params": [w], "bounds": (0, 0.01)}])
        for _ in range(3):
            train(optimizer, lambda: log_sum_exp(x, p, base + w, eps=2e-3).mean() + w.mean(), 4)
            if resume:
                state, optimizer = optimizer.state_dict(), HessianFree([w])
                optimizer.load_state_dict(state)
        return w

    w = solve(False)
    assert torch.equal(solve(True), w)
    (slope,) = torch.autograd.grad(dense_dual(x, p, base + w, torch.ones_like(x[:, 0]) / len(x), 2e-3), w)
    assert ((w - slope).clamp(0, 0.01) - w).abs().max() < 100 * torch.finfo(dtype).eps ** 0.75


@pytest.mark.parametrize("trained", ["slopes", "a parameter elsewhere"])
def test_it_is_not_used_where_it_misses_curvature(trained):
    x, p, gamma = clouds()
    other = p.requires_grad_() if trained == "slopes" else torch.ones(3, dtype=F64, requires_grad=True)
    optimizer = HessianFree([gamma.requires_grad_(), other])
    optimizer.step(lambda: log_sum_exp(x, p, gamma, eps=0.01).mean() + gamma.mean() + other.cosh().mean())
    assert optimizer.last_step.status == "ok" and optimizer.last_step.preconditioner is None


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize("seed", range(2))
def test_the_free_constant_does_not_drift(dtype, seed):
    torch.manual_seed(seed)
    (x, p, _), mass = clouds(1000, 40, dtype), (1 + torch.rand(40, dtype=torch.float32))
    mass, w = (mass / mass.sum()).to(dtype), torch.zeros(40, dtype=dtype, requires_grad=True)
    train(HessianFree([w]), lambda: w @ mass - lax_oleinik(x, p, w, t=0.5, eps=2e-3).mean(), 25)
    shares = (-(torch.cdist(x.double(), p.double()) ** 2 + w) / 2e-3).softmax(1).mean(0)
    assert w.abs().max() < 2 and (shares - mass).abs().sum() < (1e-6 if dtype is F64 else 1e-4)


@pytest.mark.parametrize("stochastic", [False, True])
def test_ignored_neurons_stay_ignored(stochastic):
    x, p, gamma = clouds()
    gamma[:5] = torch.inf
    twin = gamma[5:].clone().requires_grad_()
    for w, slopes in (gamma.requires_grad_(), p), (twin, p[5:]):
        optimizer = HessianFree([w], stochastic=stochastic)
        train(optimizer, lambda w=w, p=slopes: log_sum_exp(x, p, w, eps=0.01).mean() + w[-55:].mean(), 10)
    assert gamma[:5].isposinf().all()
    torch.testing.assert_close(
        gamma[5:] - gamma[5], twin - twin[0], rtol=0, atol=1e-2 if stochastic else 1e-9
    )
