"""A list of closures is the sum of their losses."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hjtorch.optim import HessianFree
from tests.optim.problems import assert_identical, both_curvatures, closure_for, flat, regression, train
from tests.optim.test_curvature import OnceDifferentiable, Residual

SETUPS = {
    "factor": ({}, None),
    "CG": ({"max_memory": 0}, None),
    "Hessian": ({"convexify": False}, None),
    "differences": ({"max_memory": 0}, OnceDifferentiable.apply),
    "stochastic": ({"stochastic": True}, None),
}


def summed(z, y):
    return F.mse_loss(z, y, reduction="sum")


@both_curvatures
@pytest.mark.parametrize("name", SETUPS)
def test_the_steps_are_those_of_the_joined_batch(name, gauss_newton, device):
    def run(pieces):
        options, function = SETUPS[name]
        model, x, y = (t.to(device) for t in regression(Residual(function or torch.sin)))
        pairs = zip(x.tensor_split(pieces), y.tensor_split(pieces), strict=True)
        optimizer = HessianFree(model.parameters(), **options)
        losses = train(optimizer, [closure_for(model, *pair, gauss_newton, summed) for pair in pairs], 5)
        assert optimizer.last_step.differences == (name == "differences")
        return losses, flat(model.parameters())

    torch.testing.assert_close(run(3), run(1), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", SETUPS)
def test_one_graph_is_in_memory_at_a_time(name):
    options, function = SETUPS[name]
    model, x, y = regression(Residual(function or torch.sin))
    alive, most = weakref.WeakSet(), []

    class Marker:
        pass

    def closure():
        most.append(len(alive))
        hidden = model[0](x)
        alive.add(hidden.grad_fn.metadata.setdefault("marker", Marker()))
        return summed(model[1:](hidden), y)

    train(HessianFree(model.parameters(), **options), [closure] * 3, 3)
    assert max(most) == 0


def test_draws_and_statistics_advance_as_in_one_pass_over_the_list():
    (model, x, y), (twin, _, _) = (regression(nn.BatchNorm1d(6), nn.Dropout()) for _ in range(2))
    optimizer, state = HessianFree(model.parameters()), torch.get_rng_state()
    loss = optimizer.step([closure_for(model, x[rows], y[rows]) for rows in (slice(16), slice(16, None))])
    after = torch.get_rng_state()
    torch.set_rng_state(state)
    assert loss == F.mse_loss(twin(x[:16]), y[:16]) + F.mse_loss(twin(x[16:]), y[16:])
    assert_identical([after, *model.buffers()], [torch.get_rng_state(), *twin.buffers()])
    assert optimizer.last_step.status == "ok"


def test_a_closure_may_hold_only_a_penalty():
    (_, x, y), w = regression(), torch.zeros(3, 2, dtype=torch.float64, requires_grad=True)
    train(HessianFree([w]), [lambda: summed(x @ w, y), lambda: 5 * w.square().sum()], 10)
    torch.testing.assert_close(w.detach(), torch.linalg.solve(x.T @ x + 5 * torch.eye(3), x.T @ y))


@pytest.mark.parametrize("closures", [[], [lambda: 0, 3]])
def test_bad_lists_are_explained(closures):
    with pytest.raises(TypeError, match="list of functions"):
        HessianFree(regression()[0].parameters()).step(closures)
