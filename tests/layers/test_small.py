"""Small problems take a path of their own, which must give what the general one gives."""

import math

import pytest
import torch

from hjtorch._ops import small
from hjtorch.nn import LogSumExpHJ, MaxPlusHJ
from tests.layers.oracle import assert_close, problem


def derivatives(layer, method, x, t):
    """The result without autograd and with it, then its derivatives of three orders in everything."""
    inputs = [a.requires_grad_() for a in (x, t, *layer.parameters()) if torch.is_tensor(a)]
    with torch.no_grad():
        found = [getattr(layer, method)(x, t)]
    results = [getattr(layer, method)(x, t).mul_(1)]
    for _ in range(3):
        found += results
        loss = sum(result.sin().sum() for result in results)
        results = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
    return [*found, *results]


def assert_same_as_the_general_path(monkeypatch, *arguments):
    short = derivatives(*arguments)
    with monkeypatch.context() as patch:
        patch.setattr(small, "SCORES", 0)
        for ours, general in zip(short, derivatives(*arguments), strict=True):
            assert_close(ours, general)


def layer_of(eps, p, gamma, theta, **_):
    options = {"p": p, "gamma": gamma, "theta": theta}
    return LogSumExpHJ.from_parameters(**options, eps=eps) if eps else MaxPlusHJ.from_parameters(**options)


@pytest.mark.parametrize("leading", [(), (6,), (2, 3)], ids=str)
@pytest.mark.parametrize("heads", [None, 2])
def test_every_quantity_and_order(eps, heads, leading, monkeypatch):
    arguments = problem(math.prod(leading), 5, 3, heads=heads, time="each", dtype=torch.float64)
    layer, x = layer_of(eps, **arguments), arguments["x"].view(*leading, 3)
    for method in ["forward", "momentum", "time_derivative", "laplacian"][: 4 if eps else 3]:
        for t in 0.5, arguments["t"].view(leading):
            assert_same_as_the_general_path(monkeypatch, layer, method, x, t)


@pytest.mark.parametrize("case", ["twins", "one ignored", "all ignored", "nan point"])
def test_edges(eps, case, monkeypatch):
    arguments = problem(6, 5, 3, time="each", dtype=torch.float64)
    if case == "twins":
        for name in "p", "gamma", "theta":
            arguments[name][1:] = arguments[name][0]
    elif case == "nan point":
        arguments["x"][2, 1] = math.nan
    else:
        arguments["gamma"][: 1 if case == "one ignored" else 5] = math.inf
    for method in "forward", "momentum":
        assert_same_as_the_general_path(monkeypatch, layer_of(eps, **arguments), method, arguments["x"], 0.5)


def test_tiny_eps_shares_a_tie_of_large_scores():
    p, gamma = torch.tensor([[3.0], [7.0], [1.0]]), torch.tensor([-1e5, 4 - 1e5, 0.0])
    for eps in 1e-8, 1e-37:
        layer, x = LogSumExpHJ.from_parameters(p=p, gamma=gamma, eps=eps), torch.ones(1, requires_grad=True)
        assert layer.momentum(x) == 5 == torch.autograd.grad(layer(x), x, create_graph=True)[0]


def test_results_share_no_memory_with_the_parameters():
    layer = MaxPlusHJ(3, 4).requires_grad_(False)
    before = layer.p.clone()
    layer.momentum(torch.ones(3)).zero_()
    assert torch.equal(layer.p, before)


def test_a_frozen_layer_stays_in_the_graph_of_x(eps):
    layer = layer_of(eps, **problem(6, 5, 3, time="each")).requires_grad_(False)
    assert layer.momentum(torch.ones(3, requires_grad=True)).requires_grad


def test_batched_gradients_that_are_recorded(eps):
    layer, x = layer_of(eps, **problem(6, 5, 3, time="each")), torch.randn(6, 3)
    jacobian = torch.autograd.functional.jacobian(layer, x, create_graph=True, vectorize=True)
    assert_close(jacobian.sum(0), layer.momentum(x))
