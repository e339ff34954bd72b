"""Training code that could mislead a step either works or is refused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import lsq_linear
from torch import nn
from torch.utils.checkpoint import checkpoint

from hjtorch.optim import HessianFree
from tests.optim.problems import assert_identical, both_regimes, closure_for, flat, regression, train


@both_regimes
@pytest.mark.parametrize("early", ["loss", "outputs", "penalty", "copy of a weight"])
def test_tensors_computed_before_the_step_are_refused(stochastic, early):
    model, x, y = regression()
    optimizer, before = HessianFree(model.parameters(), stochastic=stochastic), flat(model.parameters())
    outputs, weight = model(x), model[0].weight.clone()
    loss, penalty = F.mse_loss(outputs, y), model[0].weight.square().sum()
    closure = {
        "loss": lambda: loss,
        "outputs": lambda: F.mse_loss(outputs, y),
        "penalty": lambda: F.mse_loss(model(x), y) + penalty,
        "copy of a weight": lambda: F.mse_loss(model[1:](x @ weight.T), y),
    }[early]
    with pytest.raises(ValueError, match="(?s)before the step.*def closure"):
        optimizer.step(closure)
    assert torch.equal(flat(model.parameters()), before)


def test_a_view_made_before_the_step_works():
    w = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    first, rest = w[0], w[1:]
    train(HessianFree([w]), lambda: (first - 1) ** 2 + (rest - first).square().sum(), 10)
    torch.testing.assert_close(w.detach(), torch.ones_like(w))


@both_regimes
@pytest.mark.parametrize("layout", ["first", "last", "also used outside"])
def test_reentrant_checkpoints_are_refused(stochastic, layout):
    model, x, y = regression()
    x.requires_grad_()

    def closure():
        if layout == "last":
            return F.mse_loss(checkpoint(model[1:], model[0](x), use_reentrant=True), y)
        loss = F.mse_loss(model[2](checkpoint(model[:2], x, use_reentrant=True)), y)
        return loss + (1e-3 * model[0].weight.sum() + 1e-3 * model[0].bias.sum()) * (layout != "first")

    with pytest.raises(ValueError, match="use_reentrant=False"):
        HessianFree(model.parameters(), stochastic=stochastic).step(closure)
    assert x.grad is None and all(p.grad is None for p in model.parameters())


@both_regimes
def test_gradients_accumulated_outside_the_closure_are_refused(stochastic):
    model, x, y = regression()
    optimizer = HessianFree(model.parameters(), stochastic=stochastic)
    with pytest.raises(RuntimeError, match=r"step\(\[closure_1, closure_2\]\)"):
        for _ in range(2):
            optimizer.zero_grad()
            F.mse_loss(model(x[:16]), y[:16]).backward()
            optimizer.step(closure_for(model, x[16:], y[16:]))


@both_regimes
def test_gradients_left_by_adam_or_by_one_diagnosis_are_harmless(stochastic):
    (model, x, y), (twin, _, _) = regression(), regression()
    optimizer, losses = HessianFree(model.parameters(), stochastic=stochastic), []
    for _ in range(2):
        F.mse_loss(model(x), y).backward()
        losses += train(optimizer, closure_for(model, x, y), 3)
    assert losses == train(HessianFree(twin.parameters(), stochastic=stochastic), closure_for(twin, x, y), 6)


@pytest.mark.parametrize(
    "options", [{}, {"stochastic": True}, {"stochastic": True, "average": False, "lr": 0.2}]
)
@pytest.mark.parametrize("edit", ["clamp", "mask"])
def test_clamping_between_steps_finds_the_constrained_minimum(options, edit):
    a = torch.randn(100, 6, dtype=torch.float64) + torch.randn(100, 1, dtype=torch.float64)
    b = a @ torch.tensor([3, -2, 0.5, -1, 0.3, 1]).double()
    w = torch.zeros(6, dtype=torch.float64, requires_grad=True)
    optimizer, mask = HessianFree([w], **options), torch.tensor([1, 0, 1, 0, 1, 1])
    for _ in range(300 if options else 20):
        optimizer.step(lambda: F.mse_loss(a @ w, b))
        w.data.clamp_(0, 2) if edit == "clamp" else w.data.mul_(mask)
    best = lsq_linear(a, b, (0, 2)) if edit == "clamp" else lsq_linear(a * mask, b)
    assert F.mse_loss(a @ w, b).item() == pytest.approx(np.mean(best.fun**2), rel=2e-2 if options else 1e-9)


def test_a_bound_shown_by_clamping_ends_with_the_clamping():
    w = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = HessianFree([w])
    for step in range(20):
        optimizer.step(lambda: (w[0] + 1) ** 2 + (w[1] + w[0] - 2) ** 2)
        w.data.clamp_(min=0 if step < 10 else -torch.inf)
    assert w.tolist() == pytest.approx([-1, 3])


def test_a_projection_that_cancels_the_steps_is_refused():
    _, x, y = regression()
    w = torch.ones(3, dtype=torch.float64, requires_grad=True)
    optimizer = HessianFree([w])
    with pytest.raises(RuntimeError, match="v / v.norm"):
        for _ in range(20):
            optimizer.step(lambda: F.mse_loss(x @ w, 5 * y[:, 0]))
            w.data /= w.data.norm()


@both_regimes
def test_weights_may_be_put_back_to_repeat_a_step(stochastic):
    model, x, y = regression()
    optimizer, start = HessianFree(model.parameters(), stochastic=stochastic), flat(model.parameters())
    for _ in range(5):
        optimizer.step(closure_for(model, x, y))
        assert optimizer.last_step.status == "ok" and (flat(model.parameters()) != start).all()
        nn.utils.vector_to_parameters(start.clone(), model.parameters())


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_parameters_are_refused(convert):
    optimizer = HessianFree([torch.ones(1, requires_grad=True)])
    with pytest.raises(TypeError, match="sparse_coo_tensor"):
        optimizer.add_param_group({"params": [nn.Parameter(convert(torch.eye(2)))]})
    assert len(optimizer.param_groups) == 1


@both_regimes
def test_hooks_on_loading_a_state_have_the_last_word(stochastic):
    model, x, y = regression()
    optimizer = HessianFree(model.parameters(), stochastic=stochastic)
    train(optimizer, closure_for(model, x, y), 2)
    key, saved = "momentum" if stochastic else "last_step", optimizer.state_dict()

    def unwrap(_, wrapped):
        state = {i: s | {key: 2 * s[key]} for i, s in wrapped["inner"]["state"].items()}
        return wrapped["inner"] | {"state": state}

    second = HessianFree(model.parameters(), stochastic=stochastic)
    second.register_load_state_dict_pre_hook(unwrap)
    second.register_load_state_dict_post_hook(lambda o: o.state[model[0].bias][key].neg_())
    second.load_state_dict({"inner": saved})
    assert_identical(second.state[model[0].weight][key], 2 * saved["state"][0][key])
    assert_identical(second.state[model[0].bias][key], -2 * saved["state"][1][key])


@pytest.mark.parametrize("clear", [True, False])
def test_the_gradient_may_be_logged_before_each_step(clear):
    (model, x, y), (twin, _, _) = regression(), regression()
    optimizer, closure, losses = HessianFree(model.parameters()), closure_for(model, x, y, False), []
    for _ in range(5):
        if clear:
            optimizer.zero_grad()
        closure().backward()
        losses += train(optimizer, closure, 1)
    assert losses == train(HessianFree(twin.parameters()), closure_for(twin, x, y, False), 5)


@both_regimes
@pytest.mark.parametrize("shared", [True, False], ids=["same parameters", "adaptive weights"])
def test_another_optimiser_may_take_turns(stochastic, shared):
    (model, x, y), weights = regression(), torch.ones(32, 1, dtype=torch.float64, requires_grad=True)
    optimizer = HessianFree(model.parameters(), stochastic=stochastic)
    other = torch.optim.Adam(model.parameters() if shared else [weights], 1e-2, maximize=not shared)

    def closure():
        return (weights * (model(x) - y) ** 2).mean()

    first = closure().item()
    for _ in range(20):
        other.zero_grad()
        closure().backward()
        other.step()
        optimizer.step(closure)
    assert closure() < first / 4
