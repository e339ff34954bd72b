"""The partial bases that the mini-batch preconditioner gives to long sides."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hjtorch.optim import HessianFree, _soap
from tests.optim.problems import flat

LONG = _soap.MAX_SIDE + 8


def after(gradients):
    state = {}
    for gradient in gradients:
        state = _soap.update(state, gradient, lambda *_: True, partial=True)
    return state


def frame(basis):
    if len(basis) == basis.shape[1]:
        return basis
    return torch.cat([basis, torch.eye(len(basis)).to(basis) - basis @ basis.T], 1)


@pytest.mark.parametrize("shape", [(LONG, 5), (5, LONG), (LONG, LONG + 1)], ids=str)
def test_the_preconditioner_follows_its_formula(shape, device):
    *gradients, vector = torch.randn(_soap.WAIT + 3, *shape, dtype=torch.float64, device=device)
    state = after(gradients)
    u, w, variance = frame(state["left"]), frame(state["right"]), state["variance"]
    expected = u @ (u.T @ vector @ w / (variance + _soap.FLOOR * variance.mean()).sqrt()) @ w.T
    torch.testing.assert_close(_soap.apply(state, vector, None, 1), expected)
    for rows in u, w:
        torch.testing.assert_close(rows @ rows.T, torch.eye(len(rows)).to(rows))


def test_a_partial_basis_finds_the_leading_directions():
    strong = F.pad(torch.linalg.qr(torch.randn(LONG - 100, 6)).Q, (0, 0, 100, 0))  # The first units are dead.
    basis = after(strong @ torch.randn(6, 20) + 0.003 * torch.randn(LONG, 20) for _ in range(30))["left"]
    assert basis.shape == (LONG, _soap.RANK)
    assert (strong - basis @ (basis.T @ strong)).norm(dim=0).max() < 0.05


def wide_regression(steps, model=None, optimizer=None, **options):
    model = model or nn.Sequential(
        nn.Linear(4, LONG), nn.Tanh(), nn.Linear(LONG, 8), nn.Tanh(), nn.Linear(8, 1)
    )
    optimizer = optimizer or HessianFree(model.parameters(), stochastic=True, **options)

    def loss(count):
        x = torch.randn(count, 4)
        return F.mse_loss(model(x)[:, 0], (2 * x[:, 0]).sin() * x[:, 1])

    for _ in range(steps):
        optimizer.step(lambda: loss(64))
    return model, optimizer, loss(2000).item()


def test_a_wide_layer_learns_faster_with_one(monkeypatch):
    losses = []
    for longest in _soap.MAX_PARTIAL_SIDE, _soap.MAX_SIDE:
        monkeypatch.setattr(_soap, "MAX_PARTIAL_SIDE", longest)
        torch.manual_seed(0)
        losses.append(wide_regression(400)[2])
    assert losses[0] < losses[1] / 2


@pytest.mark.parametrize("padding", [0, LONG - 1])
def test_rows_that_never_had_a_gradient_stay(padding):
    table, targets = nn.Embedding(LONG, 8, padding_idx=padding), torch.randn(LONG, 8)
    before, optimizer = table.weight.detach().clone(), HessianFree(table.parameters(), stochastic=True)
    tokens = torch.cat([torch.tensor([padding]), torch.arange(100, 200)])
    for _ in range(30):
        some = tokens[torch.randint(len(tokens), (64,))]
        optimizer.step(lambda some=some: F.mse_loss(table(some), targets[some]))
    assert (table.weight != before).any(1).nonzero()[:, 0].tolist() == [*range(100, 200)]


def test_a_zero_gradient_gives_finite_bases_if_subnormal_numbers_are_flushed():
    torch.set_flush_denormal(True)
    try:
        state = after(torch.zeros(2000, 4, 4))
    finally:
        torch.set_flush_denormal(False)
    assert state["left"].isfinite().all()


def test_a_fixed_schedule_has_none():
    model, optimizer, _ = wide_regression(3, curvature_every=1)
    assert "left" not in optimizer.state[model[0].weight]


@pytest.mark.parametrize("saved_with_one", [True, False])
def test_a_resumed_run_keeps_its_bases(saved_with_one, monkeypatch):
    with monkeypatch.context() as patch:
        if not saved_with_one:
            patch.setattr(_soap, "MAX_PARTIAL_SIDE", _soap.MAX_SIDE)
        model, optimizer, _ = wide_regression(10)
    other = copy.deepcopy(model)
    resumed = HessianFree(other.parameters(), stochastic=True)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for pair in (model, optimizer), (other, resumed):
        torch.manual_seed(1)
        wide_regression(10, *pair)
    assert torch.equal(flat(model.parameters()), flat(other.parameters()))
    assert ("left" in resumed.state[other[0].weight]) == saved_with_one
