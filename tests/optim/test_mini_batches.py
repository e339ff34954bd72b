"""The default schedule of the stochastic regime, whose updates collect the batches of several steps."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hjtorch.optim import HessianFree, _schedule
from tests.optim.problems import assert_identical, closure_for, flat, regression, snapshot, train


@pytest.fixture
def early(monkeypatch):
    """Batches are collected from the third step on."""
    monkeypatch.setattr(_schedule, "SINGLE_STEPS", 2)
    monkeypatch.setattr(_schedule, "NOISE_GROWTH", 0.1)


def until_collected(optimizer, closure, batches):
    for _ in range(100):
        optimizer.step(closure)
        if optimizer.last_step.collected == batches:
            return
    pytest.fail(f"no step collected {batches} batches")


def test_reports_say_which_steps_only_collect():
    model, x, y = regression()
    optimizer, reports = HessianFree(model.parameters(), stochastic=True), []
    for _ in range(520):
        before, rows = flat(model.parameters()), torch.randint(len(x), (8,))
        optimizer.step(closure_for(model, x[rows], y[rows]))
        reports.append(report := optimizer.last_step)
        assert report.status == "ok"
        assert torch.equal(flat(model.parameters()), before) == (report.collected > 0)
        if report.collected:
            assert report.collected == reports[-2].collected + 1
            assert (report.step_size, report.products, report.cg_iterations) == (0, 0, 0)
            assert (report.preconditioner, report.curvature, report.evaluations) == (None, None, 1)
    assert not any(report.collected for report in reports[:100])
    assert max(report.collected for report in reports) > 1
    assert 10 < sum(report.products for report in reports) < 40


@pytest.mark.parametrize("every", [0, 1, 4])
def test_with_curvature_every_each_step_is_an_update(every, early):
    model, x, y = regression()
    optimizer = HessianFree(model.parameters(), 0.1, stochastic=True, curvature_every=every)
    for _ in range(10):
        optimizer.step(closure_for(model, x, y))
        assert optimizer.last_step.collected == 0 and optimizer.last_step.step_size > 0


def test_an_update_follows_the_mean_gradient_of_its_batches(early):
    """The second parameter is in the loss of one batch alone, which is not the update's last."""
    a, b = (torch.ones(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    optimizer = HessianFree([a, b], stochastic=True, preconditioner=None, momentum=0, average=False)
    until_collected(optimizer, lambda: (a - torch.randn(3)).square().sum(), 1)
    until_collected(optimizer, lambda: (a - torch.randn(3)).square().sum(), 0)
    start, targets = flat([a, b]), [torch.randn(3, dtype=torch.float64)]
    optimizer.step(lambda: (a - targets[-1]).square().sum() + b.square().sum())
    while optimizer.last_step.collected:
        targets.append(torch.randn(3, dtype=torch.float64))
        optimizer.step(lambda: (a - targets[-1]).square().sum())
    gradient = 2 * torch.cat([start[:3] - torch.stack(targets).mean(0), start[3:] / len(targets)])
    assert len(targets) > 2
    torch.testing.assert_close(flat([a, b]), start - optimizer.last_step.step_size * gradient)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("every", [None, 3])
def test_resuming_between_the_batches_of_an_update(dtype, every, early, device):
    (model, x, y), (resumed, _, _) = (
        [t.to(device, dtype) for t in regression(nn.BatchNorm1d(6), seed=seed)] for seed in (0, 1)
    )
    optimizer, file = HessianFree(model.parameters(), stochastic=True), io.BytesIO()
    until_collected(optimizer, closure_for(model, x[:16], y[:16]), 2)
    weights, state = copy.deepcopy(model.state_dict()), optimizer.state_dict()
    expected = train(optimizer, closure_for(model, x, y), 25)  # must not change what was saved
    torch.save(state, file)

    second = HessianFree(resumed.parameters(), stochastic=True, curvature_every=every)
    resumed.load_state_dict(weights)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True))
    assert train(second, closure_for(resumed, x, y), 25) == expected
    assert_identical(resumed.state_dict(), model.state_dict())


def test_a_bad_batch_is_left_out_of_its_update(early):
    model, x, y = regression(nn.BatchNorm1d(6))
    optimizer = HessianFree(model.parameters(), stochastic=True)
    until_collected(optimizer, closure_for(model, x, y), 2)
    before = snapshot(model, optimizer)
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.step(closure_for(model, x * torch.nan, y))
    assert_identical(snapshot(model, optimizer), before)


def test_rare_statistics_describe_the_averaged_weights():
    model, x, y = regression(norm := nn.BatchNorm1d(6))
    optimizer, taken = HessianFree(model.parameters(), stochastic=True), 0
    for _ in range(60):
        old, mean = norm.running_mean.clone(), model[0](x).mean(0).detach()
        optimizer.step(closure_for(model, x, y))
        weight = ((norm.running_mean - old) @ (mean - old) / (mean - old).square().sum()).item()
        torch.testing.assert_close(norm.running_mean, old.lerp(mean, weight))
        assert weight == 0 or 0.099 < weight < 0.501
        taken += weight > 0
    assert norm.momentum == 0.1 and norm.num_batches_tracked == taken < 40


def test_a_long_run_reaches_the_least_squares_solution_of_noisy_data():
    a = torch.randn(4000, 5, dtype=torch.float64) * torch.logspace(0, -1, 5)
    b = a.sum(1, keepdim=True) + torch.randn(4000, 1, dtype=torch.float64)
    model = nn.Linear(5, 1, bias=False).double()
    optimizer = HessianFree(model.parameters(), stochastic=True)
    for rows in torch.randint(len(a), (1500, 32)):
        optimizer.step(closure_for(model, a[rows], b[rows]))
    least = F.mse_loss(a @ torch.linalg.lstsq(a, b).solution, b)
    assert F.mse_loss(model(a), b) < 1.005 * least


@pytest.mark.parametrize("decay", [0.0, 0.5])
@pytest.mark.parametrize(
    ("options", "factors"),
    [({}, [1, 0.25, 0.2]), ({"average": False}, [1, 1, 1]), ({"curvature_every": 1}, [1, 1, 1])],
)
def test_layers_with_many_inputs_move_and_decay_less(options, factors, decay):
    """Every entry has the same value and gradient. The layout of a loose matrix is unknown."""
    layers = [nn.Linear(*sides, bias=False).double() for sides in ((1, 32), (32, 1), (200, 1))]
    loose = torch.ones(1, 32, dtype=torch.float64, requires_grad=True)
    params = [loose, *(nn.init.ones_(layer.weight) for layer in layers)]

    def closure():
        entries = [loose, *(layer(torch.eye(layer.in_features).double()) for layer in layers)]
        return sum(x.square().sum() for x in entries) / 300

    HessianFree(params, 0.01, stochastic=True, weight_decay=decay, **options).step(closure)
    first, *others = (1 - p.mean().item() for p in params)
    assert [move / first for move in others] == pytest.approx(factors)


def test_work_is_counted_for_matrices_and_kernels():
    model = nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), nn.BatchNorm1d(4), nn.Linear(10, 7))
    with _schedule.counting_work() as work:
        model(torch.randn(5, 2, 10))
    assert work == [5 * 10 * 2 * 4 * 3, 5 * 4 * 10 * 7]


@pytest.mark.parametrize(("width", "collects"), [(8, False), (200, True)])
def test_costly_updates_start_to_collect_sooner(width, collects):
    model = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Tanh(), torch.nn.Linear(width, width))
    optimizer, waiting = HessianFree(model.parameters(), stochastic=True), []
    for x in torch.randn(60, 16, 4):
        optimizer.step(lambda x=x: (model(x) - x[:, :1]).square().mean())
        waiting.append(optimizer.last_step.collected)
    assert not any(waiting[:40]) and any(waiting) == collects


@pytest.mark.parametrize("offset", [0, 100])
def test_fewer_batches_are_collected_while_the_loss_falls_quickly(offset):
    """The gradients are the same in both runs, but with the offset the loss hardly changes."""
    w, waiting = torch.ones(3, requires_grad=True), []
    optimizer = HessianFree([w], stochastic=True)

    def closure(level):
        loss = (w - torch.randn(3)).square().sum()
        return loss - loss.detach() + level

    for step in range(1, 500):
        optimizer.step(partial(closure, offset + 1 / step))
        waiting.append(optimizer.last_step.collected)
    assert max(waiting) >= 5 if offset else max(waiting) <= 2


def test_a_bias_before_batch_norm_does_not_follow_its_rounding_errors():
    model, x, y = (t.float() for t in regression(nn.BatchNorm1d(6)))
    weight, bias = (p.detach().clone() for p in model[0].parameters())
    optimizer = HessianFree(model.parameters(), stochastic=True)
    for rows in torch.randint(len(x), (100, 16)):
        optimizer.step(closure_for(model, x[rows], y[rows]))
    assert (model[0].bias - bias).abs().max() < 0.02 * (model[0].weight - weight).abs().max()


def test_a_network_with_far_smaller_gradients_than_another_is_trained():
    first, second = (regression(nn.BatchNorm1d(6), seed=seed)[0].float() for seed in (0, 1))
    optimizer = HessianFree([*first.parameters(), *second.parameters()], stochastic=True)
    for x in torch.randn(150, 32, 3):
        y = x[:, :2].sin()
        optimizer.step(lambda x=x, y=y: F.mse_loss(first(x), y) + 1e-7 * F.mse_loss(second(x), y))
    assert F.mse_loss(second(x), y) < 0.2 * y.var()


def test_a_closure_may_differentiate_attention_in_steps_with_no_product():
    w, x = torch.randn(4, 4, requires_grad=True), torch.randn(2, 1, 3, 4, requires_grad=True)

    def closure():
        outputs = F.scaled_dot_product_attention(x @ w, x, x)
        return torch.autograd.grad(outputs.sum(), x, create_graph=True)[0].square().mean()

    losses = train(HessianFree([w], 0.01, stochastic=True, curvature_every=0), closure, 5)
    assert losses[-1] < losses[0]
