"""Kronecker factors that are read from the graph of a model of dense layers."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hjtorch.optim import HessianFree, _dense_layers, _kronecker, _preconditioning
from hjtorch.optim._dense_layers import DenseLayers
from tests.optim.problems import (
    assert_identical,
    both_curvatures,
    classification,
    closure_for,
    flat,
    objective_for,
    train,
)

# The shapes of the parameters, and a way to compute one logit for each row of x from them.
SPELLINGS = {
    "linear": ([(1, 5), (1,)], F.linear),
    "bias first": ([(1,), (1, 5)], lambda x, b, w: F.linear(x, w, b)),
    "addmm": ([(5, 1), (1,)], lambda x, w, b: torch.addmm(b, x, w)),
    "on the right": ([(5, 1)], lambda x, w: x @ w),
    "on the left": ([(1, 5)], lambda x, w: w @ x.T),
    "transposed on the left": ([(5, 1)], lambda x, w: w.mT @ x.T),
    "vector": ([(5,)], lambda x, w: x @ w),
    "sequences": ([(1, 5), (1,)], lambda x, w, b: F.linear(x.view(4, 10, 5), w, b)),
}


def layers_of(params, closure):
    return DenseLayers(objective_for(params, closure, "products", "least squares")[0])


@both_curvatures
@pytest.mark.parametrize("name", SPELLINGS)
def test_they_are_exact_for_one_logit(name, gauss_newton, monkeypatch):
    monkeypatch.setattr(_dense_layers, "FLOOR", 0)
    torch.manual_seed(0)
    (shapes, logits), x, y = SPELLINGS[name], torch.randn(40, 5).double() + 1, torch.rand(40).double()
    params = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def evaluate(*weights):
        z = logits(x, *weights).flatten()
        return F.binary_cross_entropy_with_logits(z, y) + 0.1 * sum(w.square().sum() for w in weights), z

    dense = layers_of(params, lambda: evaluate(*params) if gauss_newton else evaluate(*params)[0])
    space, (layer,) = dense.objective.space, dense.layers
    states, biases = [{}] * len(params), [-1] * len(params)
    (states[layer.weight],), biases[layer.weight] = (
        dense.factors(1.0, torch.full((space.size,), 0.03)),
        layer.bias,
    )
    inverse = _kronecker.inverse(space, states, biases, 0.01, torch.ones(space.size).double())
    hessian = torch.autograd.functional.hessian(lambda w: evaluate(*space.split(w))[0], flat(params))
    eye = torch.eye(space.size).double()
    torch.testing.assert_close(
        torch.stack([inverse(v) for v in hessian + 0.04 * eye]), eye, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("kind", ["shared weight", "layer norm", "sparse input", "scaled weight"])
def test_other_models_have_none(kind):
    torch.manual_seed(0)
    first, norm, x = nn.Linear(4, 4), nn.LayerNorm(4), torch.randn(20, 4)
    forward, params = {
        "shared weight": (lambda: first(first(x).tanh()), [*first.parameters()]),
        "layer norm": (lambda: norm(first(x)), [*first.parameters(), *norm.parameters()]),
        "sparse input": (lambda: x.to_sparse() @ first.weight, [first.weight]),
        "scaled weight": (lambda: x @ (3 * first.weight), [first.weight]),
    }[kind]
    assert layers_of(params, lambda: F.cross_entropy(forward(), x.argmax(1))).layers == []


@both_curvatures
def test_they_need_fewer_products_than_learnt_factors(gauss_newton, device, monkeypatch):
    def solve():
        torch.manual_seed(0)
        z, model = torch.randn(600, 40).double(), nn.Linear(40, 5).double().to(device)
        mix = torch.linalg.qr(torch.randn(40, 40)).Q * torch.logspace(0, -2, 40)[:, None]
        x, y = (z @ mix.double()).to(device), z[:, :5].softmax(1).to(device)
        optimizer, products = HessianFree(model.parameters()), Counter()
        while (model(x).softmax(1) - y).abs().max() > 1e-4:
            optimizer.step(closure_for(model, x, y, gauss_newton, F.cross_entropy))
            products[optimizer.last_step.preconditioner] += optimizer.last_step.products
            assert products.total() < 1000 and optimizer.last_step.status == "ok"
        assert optimizer.last_step.preconditioner == "kronecker"
        return products["kronecker"]

    products = solve()
    monkeypatch.setattr(_dense_layers, "_find", lambda head: {})
    assert products < solve() / 2


def test_a_softmax_gets_no_curvature_for_shifting_all_logits():
    torch.manual_seed(0)
    model, x, y = nn.Linear(6, 5).double(), torch.randn(200, 6).double(), torch.randint(5, (200,))
    (state,) = layers_of([*model.parameters()], lambda: F.cross_entropy(model(x), y)).factors(1.0, None)
    values = state["eigenvalues"].sum(1)
    assert values[0] < 1e-5 * values[1]
    torch.testing.assert_close(state["left"][:, 0].abs(), torch.full((5,), 5**-0.5, dtype=torch.float64))


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(_preconditioning, "SLOW_SOLVE", 1)


def uses_layers(optimizer):
    return "biases" in optimizer.state_dict()["state"][0]["shared"]


def test_the_steps_depend_neither_on_the_order_of_the_batch_nor_on_its_parts(at_once):
    def iterate(parts):
        model, x, y = classification()
        optimizer = HessianFree(model.parameters())
        closures = [lambda p=p: F.cross_entropy(model(x[p]), y[p], reduction="sum") for p in parts]
        train(optimizer, closures, 8)
        assert uses_layers(optimizer)
        return flat(model.parameters())

    torch.testing.assert_close(iterate(torch.randperm(96).split(40)), iterate([slice(None)]))


def test_a_saved_state_continues_with_the_same_steps(at_once, tmp_path):
    model, x, y = classification()
    optimizer = HessianFree(model.parameters())
    train(optimizer, closure_for(model, x, y, loss=F.cross_entropy), 5)
    assert uses_layers(optimizer)
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    resumed = HessianFree((twin := copy.deepcopy(model)).parameters())
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for net, opt in (model, optimizer), (twin, resumed):
        train(opt, closure_for(net, x, y, loss=F.cross_entropy), 5)
    assert_identical(model.state_dict(), twin.state_dict())


def test_a_frozen_weight_may_be_released_after_the_factors_have_changed_in_kind(at_once):
    model, x, y = classification()
    optimizer = HessianFree(model.parameters(), weight_decay=1e-3)
    for trained in True, False, True:
        model[0].weight.requires_grad_(trained)
        losses = train(optimizer, closure_for(model, x, y, loss=F.cross_entropy), 7)
        assert losses[-1] < losses[0]


def test_the_trained_parameters_may_change(at_once):
    model, x, y = classification()
    optimizer, scale = HessianFree(model.parameters()), torch.ones((), dtype=torch.float64)

    def steps():
        losses = train(optimizer, lambda: F.cross_entropy(scale * model(x), y), 4)
        assert losses[-1] < losses[0] and optimizer.last_step.preconditioner == "kronecker"
        return uses_layers(optimizer)

    assert steps()
    for frozen in model[0].bias, model[2].bias:
        frozen.requires_grad_(False)
        assert steps()
        frozen.requires_grad_()
    optimizer.add_param_group({"params": [scale.requires_grad_()]})
    assert not steps()
