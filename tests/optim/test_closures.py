"""Closures as people write them, and steps that go wrong."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hjtorch.optim import HessianFree
from tests.optim.problems import (
    assert_identical,
    both_curvatures,
    both_regimes,
    closure_for,
    flat,
    regression,
    snapshot,
    train,
)


def warmed_up(stochastic):
    model, x, y = regression(nn.BatchNorm1d(6))
    optimizer = HessianFree(model.parameters(), stochastic=stochastic)
    train(optimizer, closure_for(model, x, y), 4)
    return model, x, y, optimizer


@both_regimes
def test_zero_gradient_changes_nothing(stochastic, recwarn):
    w = torch.ones(3, requires_grad=True)
    optimizer = HessianFree([w], stochastic=stochastic)
    assert train(optimizer, lambda: (w - 1).square().sum(), 3) == [0, 0, 0]
    assert torch.equal(w, torch.ones(3)) and optimizer.last_step.status == "converged"
    assert not recwarn


@both_regimes
@pytest.mark.parametrize("where", ["batch", "curvature batch"])
def test_nan_leaves_everything_as_it_was(stochastic, where):
    model, x, y, optimizer = warmed_up(stochastic)
    before, bad = snapshot(model, optimizer), x.clone()
    bad[3, 1] = torch.nan
    closures = [closure_for(model, x, y)] * (where != "batch") + [closure_for(model, bad, y)]
    with pytest.warns(RuntimeWarning, match="not finite") as caught:
        optimizer.step(*closures)
    assert optimizer.last_step.status == "not finite" and caught[-1].filename == __file__
    assert_identical(snapshot(model, optimizer), before)


@both_regimes
@pytest.mark.parametrize("call", [1, 2])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_exception_leaves_everything_as_it_was(stochastic, call, error):
    model, x, y, optimizer = warmed_up(stochastic)
    before, calls = snapshot(model, optimizer), []

    def closure():
        calls.append(closure_for(model, x, y)())
        if len(calls) == call:
            raise error("out of coffee")
        return calls[-1]

    with pytest.raises(error, match="coffee"):
        optimizer.step(closure, (lambda: closure()) if stochastic else None)
    assert_identical(snapshot(model, optimizer), before)
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("through", ["distribution", "cholesky"])
def test_line_search_backs_out_of_a_domain_error(through):
    y, scale = torch.tensor([-0.05, 0.05]).double(), torch.tensor(3.0).double().requires_grad_()

    def closure():
        if through == "distribution":
            return -torch.distributions.Normal(0, scale).log_prob(y).mean()
        root = torch.linalg.cholesky(scale.view(1, 1))
        return (2 * root.log() + (y / root**2).square() / 2).mean()

    train(HessianFree([scale]), closure, 30)
    assert scale.item() == pytest.approx(0.05)


def test_failed_line_search_raises_the_damping():
    model, x, y, optimizer = warmed_up(False)
    before, calls = flat(model.parameters()), []

    def closure():
        calls.append(None)
        return F.mse_loss(model(x), y) + 10 * (len(calls) > 1)

    with pytest.warns(RuntimeWarning, match="line search"):
        optimizer.step(closure)
    failed = optimizer.last_step
    assert failed.status == "line search failed" and torch.equal(flat(model.parameters()), before)
    optimizer.step(closure)
    assert optimizer.last_step.status == "ok" and optimizer.last_step.damping > failed.damping


def test_line_search_backs_out_of_nan():
    w = torch.tensor([8.0], dtype=torch.float64, requires_grad=True)
    train(HessianFree([w], damping=0), lambda: (w - w.log()).sum(), 12)
    assert w.item() == pytest.approx(1)


@pytest.mark.parametrize(("stochastic", "sub_batch"), [(False, False), (False, True), (True, True)])
def test_one_random_draw_a_step(stochastic, sub_batch, device):
    model, x, y = (t.to(device) for t in regression(nn.Dropout()))
    optimizer, private = HessianFree(model.parameters(), stochastic=stochastic), torch.Generator()
    steps = []

    def closure():
        draws = torch.rand((), device=device).item(), torch.rand((), generator=private).item()
        steps[-1].append((*draws, np.random.rand(), random.random()))
        return closure_for(model, x, y)()

    for _ in range(3):
        steps.append([])
        optimizer.step(closure, (lambda: closure()) if sub_batch else None)
    assert all(len(draws) > 1 and len(set(draws)) == 1 for draws in steps)
    assert all(len(set(source)) == 3 for source in zip(*(draws[0] for draws in steps), strict=True))


def test_generator_made_for_each_step():
    model, x, y = regression()
    optimizer, draws = HessianFree(model.parameters()), []

    def closure():
        draws.append(torch.rand((), generator=generator).item())
        return closure_for(model, x, y)()

    for seed in range(3):
        generator = torch.Generator().manual_seed(seed)
        optimizer.step(closure)
    assert len(draws) > len(set(draws)) == 3


@both_regimes
def test_curvature_closure_may_pick_its_own_examples(stochastic):
    model, x, y = regression()
    optimizer, picks = HessianFree(model.parameters(), stochastic=stochastic), set()

    def some():
        rows = torch.randperm(len(x))[:16]
        picks.add(tuple(rows.tolist()))
        return closure_for(model, x[rows], y[rows])()

    losses = train(optimizer, closure_for(model, x, y), 5, some)
    assert len(picks) == 5 and losses[-1] < losses[0]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("expanded", torch.zeros(1).expand(4))

    def forward(self, x):
        self.calls = self.calls + 1
        return x


@both_regimes
@pytest.mark.parametrize("sub_batch", [False, True])
def test_running_statistics_move_once(stochastic, sub_batch):
    (model, x, y), (twin, _, _) = (regression(nn.BatchNorm1d(6), Counter()) for _ in range(2))
    optimizer = HessianFree(model.parameters(), stochastic=stochastic)
    optimizer.step(closure_for(model, x, y), closure_for(model, x[:8], y[:8]) if sub_batch else None)
    twin(x)
    assert_identical(list(model.buffers()), list(twin.buffers()))


def test_running_statistics_describe_the_averaged_weights(device):
    model, x, y = (t.to(device) for t in regression(nn.BatchNorm1d(6, momentum=1)))
    optimizer = HessianFree(model.parameters(), stochastic=True)
    train(optimizer, closure_for(model, x, y), 5)
    expected = model[0](x).mean(0)
    optimizer.step(closure_for(model, x, y))
    torch.testing.assert_close(model[1].running_mean, expected)
    assert model[1].num_batches_tracked == 6


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("table", torch.zeros(0, 1), persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x))[:, None].sin()
        return x + self.table[: len(x)]


@both_regimes
def test_cache_may_grow_during_a_step(stochastic):
    model, x, y = regression(Positions())
    closure = closure_for(model, x, y)
    losses = train(HessianFree(model.parameters(), stochastic=stochastic), closure, 3, lambda: closure())
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("lr", [0, 1])
def test_recurrent_layers_avoid_cudnn_only_during_a_step(lr):
    layer, enabled = nn.GRU(2, 2), []
    layer.register_forward_hook(lambda *_: enabled.append(torch.backends.cudnn.enabled))
    HessianFree(layer.parameters(), lr).step(lambda: layer(torch.ones(3, 2))[0].square().sum())
    assert set(enabled) == {False} and torch.backends.cudnn.enabled


@both_regimes
@both_curvatures
def test_closure_that_differentiates(stochastic, gauss_newton):
    """u′ = −u and u(0) = 1."""
    net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    t = torch.linspace(0, 1, 16, dtype=torch.float64)[:, None].requires_grad_()

    def closure():
        u = net(t)
        outputs = torch.autograd.grad(u.sum(), t, create_graph=True)[0] + u, u[0] - 1
        loss = sum(z.square().mean() for z in outputs)
        return (loss, outputs) if gauss_newton else loss

    train(HessianFree(net.parameters(), stochastic=stochastic), closure, 150 if stochastic else 15)
    torch.testing.assert_close(net(t), torch.exp(-t), rtol=0, atol=1e-2 if stochastic else 1e-4)


@both_regimes
@pytest.mark.parametrize("style", ["returns the loss", "returns a number", "accumulates", "returns outputs"])
def test_closure_that_calls_backward(stochastic, style):
    (model, x, y), (twin, _, _) = regression(), regression()
    optimizer = HessianFree(model.parameters(), stochastic=stochastic)

    def closure():
        optimizer.zero_grad()
        if style == "accumulates":
            for rows in (slice(16), slice(16, None)):
                torch.autograd.backward(F.mse_loss(model(x[rows]), y[rows]) / 2)
            return None
        loss, outputs = closure_for(model, x, y)()
        loss.backward()
        return {"returns the loss": loss, "returns a number": loss.item()}.get(style, (loss, outputs))

    plain = closure_for(twin, x, y, style == "returns outputs")
    expected = train(HessianFree(twin.parameters(), stochastic=stochastic), plain, 4)
    assert train(optimizer, closure, 4) == pytest.approx(expected)


@both_regimes
@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (lambda loss, z, again: (loss, again), ValueError, "not computed from"),
        (lambda loss, z, again: (loss, z.detach()), ValueError, "not computed from"),
        (lambda loss, z, again: (loss, (z, z.softmax(1))), ValueError, r"positions \[1\]"),
        (lambda loss, z, again: loss.detach(), ValueError, "does not depend"),
        (lambda loss, z, again: z, ValueError, "scalar"),
        (lambda loss, z, again: loss.item(), TypeError, "def closure"),
        (lambda loss, z, again: None, TypeError, "def closure"),
    ],
)
def test_wrong_results_are_explained(stochastic, result, error, message):
    model, x, y = regression()
    with pytest.raises(error, match=message):
        HessianFree(model.parameters(), stochastic=stochastic).step(
            lambda: result(*closure_for(model, x, y)(), model(x))
        )


def test_step_without_a_closure_shows_one():
    with pytest.raises(TypeError, match="def closure"):
        HessianFree(regression()[0].parameters()).step()


@both_regimes
def test_loss_of_other_parameters_is_refused(stochastic):
    (model, x, y), (other, _, _) = regression(), regression()
    with pytest.raises(ValueError, match="none of"):
        HessianFree(other.parameters(), stochastic=stochastic).step(closure_for(model, x, y))


@pytest.mark.parametrize("style", ["sum", "gradient", "loss too", "loss only"])
@pytest.mark.filterwarnings("ignore:Using backward")
def test_closure_that_differentiates_by_backward(style):
    (model, x, y), (twin, _, _) = regression(), regression()
    x.requires_grad_()

    def plain(net):
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return F.mse_loss(slope[:, :2], y)

    def closure():
        if style == "loss only":
            return plain(model).backward(create_graph=True)
        x.grad, z = None, model(x)
        z.backward(torch.ones_like(z), create_graph=True) if style == "gradient" else z.sum().backward(
            create_graph=True
        )
        loss = F.mse_loss(x.grad[:, :2], y)
        return loss.backward() if style == "loss too" else loss

    expected = train(HessianFree(twin.parameters()), lambda: plain(twin), 4)
    assert train(HessianFree(model.parameters()), closure, 4) == pytest.approx(expected)
