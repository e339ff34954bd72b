"""The defaults on problems with known answers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hjtorch.optim import HessianFree, _dense_layers, _preconditioning
from tests.optim.problems import both_curvatures, both_regimes, closure_for, regression, train

pytestmark = pytest.mark.filterwarnings("error:HessianFree")


@both_curvatures
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("start", [(-1.2, 1.0), (3.0, -3.0), (-10.0, 10.0)])
def test_rosenbrock(start, dtype, gauss_newton, device):
    w = torch.tensor(start, dtype=dtype, device=device, requires_grad=True)

    def closure():
        residuals = torch.stack([10 * (w[1] - w[0] ** 2), 1 - w[0]])
        return (residuals.square().sum(), residuals) if gauss_newton else residuals.square().sum()

    losses = train(HessianFree([w]), closure, 60)
    assert losses[-1] < 1e-10
    assert losses == sorted(losses, reverse=True)


@both_curvatures
def test_tanh_fit_beats_lbfgs_given_as_many_passes(gauss_newton):
    def setup():
        torch.manual_seed(0)
        x = torch.linspace(-1, 1, 100)[:, None]
        return (
            nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)),
            x,
            (4 * x).sin(),
        )

    model, x, y = setup()
    optimizer, passes = HessianFree(model.parameters()), 0
    while passes < 500:
        optimizer.step(closure_for(model, x, y, gauss_newton))
        passes += optimizer.last_step.products + optimizer.last_step.evaluations
    model, x, y = setup()
    lbfgs = torch.optim.LBFGS(model.parameters(), 1, passes, passes, 0, 0, 20, "strong_wolfe")

    def closure():
        lbfgs.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    lbfgs.step(closure)
    assert optimizer.last_step.new_loss < closure() / 2


@pytest.mark.parametrize("power", [2, 4])
def test_one_variable_converges_until_underflow(power):
    w = torch.tensor([1.3], requires_grad=True)
    train(HessianFree([w]), lambda: 3 * w * w if power == 2 else w**4, 80)
    assert abs(w.item()) < 1e-9


def test_damping_returns_when_the_problem_changes():
    model, x, y = regression()
    optimizer = HessianFree(model.parameters())
    train(optimizer, closure_for(model, x[:4], y[:4]), 25)
    fresh = copy.deepcopy(model)
    expected = train(HessianFree(fresh.parameters()), closure_for(fresh, x, y), 4)[-1]
    optimizer.step(closure_for(model, x, y))
    assert optimizer.last_step.damping >= 0.01 * optimizer.last_step.gradient_norm
    assert train(optimizer, closure_for(model, x, y), 3)[-1] < 2 * expected


@both_regimes
def test_escapes_negative_curvature(stochastic):
    w = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    train(HessianFree([w], stochastic=stochastic), lambda: w**4 / 4 - w**2 / 2, 300 if stochastic else 15)
    assert w.item() == pytest.approx(1, abs=1e-4 if stochastic else 1e-8)


@both_regimes
@pytest.mark.parametrize("through", ["loss", "weight_decay"])
def test_weight_penalty_gives_ridge_regression(stochastic, through):
    if stochastic and through == "weight_decay":
        pytest.skip("decoupled decay is not a penalty")
    _, x, y = regression()
    w = torch.zeros(3, 2, dtype=torch.float64, requires_grad=True)

    def closure():
        z = x @ w
        return (z - y).square().sum() / 2 + (25 * w.square().sum() if through == "loss" else 0), z

    optimizer = HessianFree([w], stochastic=stochastic, weight_decay=50 * (through == "weight_decay"))
    train(optimizer, closure, 300 if stochastic else 12)
    expected = torch.linalg.solve(x.T @ x + 50 * torch.eye(3), x.T @ y)
    torch.testing.assert_close(w.detach(), expected, rtol=0, atol=1e-4 if stochastic else 1e-8)


@both_regimes
def test_penalty_whose_second_derivative_is_nan_at_the_start(stochastic):
    w = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    optimizer = HessianFree([w], stochastic=stochastic)
    train(
        optimizer, lambda: (w - 1).square().sum() + w.abs().pow(1.5).sum() * 2 / 3, 200 if stochastic else 15
    )
    root = (17**0.5 - 1) / 4  # of 2 (s² − 1) + s
    torch.testing.assert_close(w.detach(), torch.full_like(w, root**2), rtol=0, atol=1e-3)


@both_regimes
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_scale_of_the_loss_does_not_matter(stochastic, scale):
    def run(scale):
        model, x, y = regression()
        closure = closure_for(model, x, y, loss=lambda z, y: scale * F.mse_loss(z, y))
        return train(HessianFree(model.parameters(), stochastic=stochastic), closure, 8)[-1] / scale

    assert run(scale) == pytest.approx(run(scale**0.5 if stochastic else 1), rel=1e-3)


def test_exact_preconditioner_needs_one_iteration():
    _, x, y = regression()
    w = torch.zeros(3, 2, dtype=torch.float64, requires_grad=True)
    optimizer = HessianFree([w], damping=0, preconditioner=lambda vs: [torch.linalg.solve(x.T @ x, vs[0])])
    optimizer.step(lambda: (x @ w - y).square().sum())
    assert (optimizer.last_step.cg_iterations, optimizer.last_step.cg_exit) == (1, "tolerance")
    torch.testing.assert_close(w.detach(), torch.linalg.lstsq(x, y).solution)


def test_plain_newton_cg_converges_superlinearly():
    x, y = torch.randn(200, 20, dtype=torch.float64), torch.rand(200, dtype=torch.float64)
    w = torch.zeros(20, dtype=torch.float64, requires_grad=True)
    optimizer, norms = HessianFree([w], damping=0, preconditioner=None), []
    while not norms or norms[-1] > 1e-9:
        optimizer.step(lambda: F.binary_cross_entropy_with_logits(x @ w, y))
        assert optimizer.last_step.curvature == "hessian"
        norms.append(optimizer.last_step.gradient_norm)
    assert len(norms) <= 9 and norms[-1] / norms[-2] < 0.01 * norms[1] / norms[0]


def test_partial_step_is_used_at_the_iteration_cap():
    model, x, y = regression()
    optimizer = HessianFree(model.parameters(), max_cg=2, damping=1e-3)
    train(optimizer, closure_for(model, x, y), 3)
    report = optimizer.last_step
    assert (report.status, report.cg_exit, report.cg_iterations) == ("ok", "iteration cap", 2)
    assert report.new_loss == pytest.approx(F.mse_loss(model(x), y).item()) and report.new_loss < report.loss


@pytest.mark.parametrize("batch", [16, 256])
@pytest.mark.parametrize("every", [1, 4])
def test_mini_batches_reach_the_noise_floor_with_no_schedule(batch, every, device):
    model = nn.Sequential(nn.Linear(4, 24), nn.Tanh(), nn.Linear(24, 1)).to(device)
    optimizer = HessianFree(model.parameters(), stochastic=True, curvature_every=every)

    def sample(n):
        x = torch.randn(n, 4, device=device)
        return x, torch.sin(x[:, :1] + x[:, 1:2] / 2)

    products = 0
    for _ in range(300):
        x, y = sample(batch)
        y = y + 0.1 * torch.randn_like(y)
        optimizer.step(closure_for(model, x, y), closure_for(model, x[:16], y[:16]))
        products += optimizer.last_step.products
    x, y = sample(2000)
    assert F.mse_loss(model(x), y) < 0.01
    assert products == {1: 300, 4: 81}[every]


def test_without_curvature_lr_is_the_step():
    w = torch.ones(2, requires_grad=True)
    optimizer = HessianFree(
        [w], 0.1, stochastic=True, curvature_every=0, preconditioner=None, momentum=0, weight_decay=0.5
    )
    optimizer.step(lambda: w.square().sum())
    assert optimizer.last_step.products == 0
    torch.testing.assert_close(w.detach(), torch.full((2,), 1 - 0.1 * (2 + 0.5)))


@both_regimes
def test_loss_with_no_curvature(stochastic):
    model, x, y = regression()
    optimizer = HessianFree(model.parameters(), stochastic=stochastic)
    losses = train(optimizer, closure_for(model, x, y, loss=F.l1_loss), 200 if stochastic else 40)
    assert F.l1_loss(model(x), y) < losses[0] / 4


def test_separable_classes_stay_finite_once_memorised():
    model, x, y = (t.float() for t in regression())
    optimizer, labels = HessianFree(model.parameters(), stochastic=True), (x[:, 0] > 0).long()
    for _ in range(400):
        rows = torch.randint(len(x), (8,))
        optimizer.step(closure_for(model, x[rows], labels[rows], loss=F.cross_entropy))
    assert F.cross_entropy(model(x), labels) < 1e-4


def test_weight_decay_cannot_erase_the_weights_on_a_flat_start():
    w = torch.ones(2, requires_grad=True)
    optimizer = HessianFree([w], stochastic=True, weight_decay=1)
    optimizer.step(lambda: (1e-3 * w[0] - 1) ** 2)
    assert optimizer.last_step.step_size > 1 and w[1].item() == pytest.approx(0.95)


def test_directions_of_earlier_steps_save_products_and_resume(monkeypatch):
    monkeypatch.setattr(_dense_layers, "_find", lambda head: {})  # Their factors would be exact here.
    x = torch.randn(400, 100, dtype=torch.float64) @ (torch.eye(100) + 0.3 * torch.randn(100, 100)).double()
    best = torch.randn(100, dtype=torch.float64) / 30

    def products(resume):
        w, count = torch.zeros_like(best, requires_grad=True), 0
        optimizer = HessianFree([w])
        while (w - best).abs().max() > 1e-7:
            optimizer.step(lambda: F.binary_cross_entropy_with_logits(x @ w, (x @ best).sigmoid()))
            count += optimizer.last_step.products
            assert optimizer.last_step.status == "ok"
            if resume:
                state, optimizer = optimizer.state_dict(), HessianFree([w])
                optimizer.load_state_dict(state)
        return count

    recycling = products(False)
    assert products(True) == recycling
    monkeypatch.setattr(_preconditioning, "PAIRS", 0)
    assert recycling < products(False) / 2


def test_steps_are_extended_on_an_exponential():
    w = torch.tensor(40.0, dtype=torch.float64, requires_grad=True)
    train(HessianFree([w]), lambda: w.exp() - 2 * w, 20)  # Newton's steps have a length of 1.
    assert w.exp().item() == pytest.approx(2)


def test_solves_that_stall_do_not_drive_the_damping_to_zero():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 24), nn.SiLU(), nn.Linear(24, 2), nn.Linear(2, 24), nn.SiLU())
    model.append(nn.Linear(24, 10))
    x, dampings = torch.sin(2 * torch.rand(200, 2) @ torch.randn(2, 10)), []
    optimizer = HessianFree(model.parameters(), max_memory=0)
    for _ in range(25):
        optimizer.step(closure_for(model, x, x))
        dampings.append(optimizer.last_step.damping)
    assert min(dampings) > 1e-8 * dampings[0] and optimizer.last_step.new_loss < 2e-3
