"""Parameter groups, schedulers and checkpoints."""

import copy
import gc
import io

import pytest
import torch
from torch import nn

from hjtorch.optim import HessianFree, _preconditioning
from tests.optim.problems import (
    assert_identical,
    both_regimes,
    closure_for,
    flat,
    regression,
    snapshot,
    train,
)


@both_regimes
def test_frozen_unused_and_empty(stochastic):
    model, x, y = regression()
    model[0].bias.requires_grad_(False)
    unused, empty = nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(0))
    groups = [
        {"params": []},
        {"params": [unused, empty, *model[0].parameters()]},
        {"params": model[2].parameters(), "lr": 0.5},
    ]
    optimizer = HessianFree(groups, stochastic=stochastic, weight_decay=1e-4)
    still = flat([model[0].bias, unused])
    losses = train(optimizer, closure_for(model, x, y), 50 if stochastic else 15)
    assert losses[-1] < losses[0] / 10 and torch.equal(flat([model[0].bias, unused]), still)


@both_regimes
def test_groups_can_be_thawed_and_added(stochastic, monkeypatch):
    monkeypatch.setattr(_preconditioning, "SLOW_SOLVE", 1)
    model, x, y = regression()
    optimizer = HessianFree(
        [{"params": [model[0].weight], "lr": 0}, {"params": model[2].parameters()}], stochastic=stochastic
    )
    before = copy.deepcopy(model[0])
    train(optimizer, closure_for(model, x, y), 4)
    assert_identical(model[0].state_dict(), before.state_dict())
    optimizer.param_groups[0]["lr"] = 1.0
    optimizer.add_param_group({"params": [model[0].bias]})
    losses = train(optimizer, closure_for(model, x, y), 10)
    assert losses[-1] < losses[0] and (flat(model[0].parameters()) != flat(before.parameters())).all()


@both_regimes
def test_lr_scales_each_groups_step(stochastic):
    def moves(*rates):
        a, b = (torch.ones(1, dtype=torch.float64, requires_grad=True) for _ in range(2))
        groups = [{"params": [p], "lr": rate} for p, rate in zip((a, b), rates, strict=True)]
        HessianFree(groups, stochastic=stochastic).step(lambda: a**2 + 3 * b**2)
        return flat([a, b]) - 1

    torch.testing.assert_close(moves(0.5, 0.25), moves(1, 1) * torch.tensor([0.5, 0.25]))


@both_regimes
def test_schedulers(stochastic, recwarn):
    model, x, y = regression()
    optimizer = HessianFree(model.parameters(), stochastic=stochastic)
    scheduler, history = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 5), []
    for _ in range(7):
        history.append(optimizer.step(closure_for(model, x, y)).item())
        scheduler.step()
    assert history[4] < history[0] and history[5] == history[6]
    assert not [w for w in recwarn if "step" in str(w.message)]


@both_regimes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:HessianFree")
def test_resuming_gives_the_same_iterates(stochastic, dtype, device, monkeypatch):
    monkeypatch.setattr(_preconditioning, "SLOW_SOLVE", 1)
    (model, x, y), (resumed, _, _) = ([t.to(device, dtype) for t in regression(seed=s)] for s in (0, 1))
    optimizer, file = HessianFree(model.parameters(), stochastic=stochastic), io.BytesIO()
    train(optimizer, closure_for(model, x, y), 4)
    saved = optimizer.state_dict()
    weights = copy.deepcopy(model.state_dict())
    expected = train(optimizer, closure_for(model, x, y), 7)  # must not change what was saved
    torch.save((weights, saved), file)

    weights, saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    second = HessianFree(resumed.parameters(), stochastic=stochastic)
    resumed.load_state_dict(weights)
    second.load_state_dict(saved)
    assert train(second, closure_for(resumed, x, y), 7) == expected
    assert_identical(snapshot(resumed, second), snapshot(model, optimizer))


@both_regimes
def test_deepcopy_and_a_change_of_dtype(stochastic):
    model, x, y = regression()
    optimizer = HessianFree(model.parameters(), stochastic=stochastic)
    train(optimizer, closure_for(model, x, y), 3)
    twin, second = copy.deepcopy((model, optimizer))
    losses = train(second, closure_for(twin.float(), x.float(), y.float()), 2)
    assert losses == pytest.approx(train(optimizer, closure_for(model, x, y), 2), rel=1e-3)


def test_state_of_another_kind_is_refused():
    params = [torch.ones(1, requires_grad=True)]
    for other, message in (
        (torch.optim.Adam(params), "another"),
        (HessianFree(params, stochastic=True), "True"),
    ):
        with pytest.raises(ValueError, match=message):
            HessianFree(params).load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    "option",
    [
        {"lr": -1},
        {"damping": float("nan")},
        {"max_cg": 0},
        {"momentum": 1},
        {"trust": 0},
        {"curvature_every": 1.5},
        {"preconditioner": "soap"},
    ],
    ids=str,
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        HessianFree([torch.ones(1, requires_grad=True)], **option)


def test_bad_groups_are_refused():
    with pytest.raises(ValueError, match="max_cg applies to all"):
        HessianFree([{"params": [torch.ones(1, requires_grad=True)], "max_cg": 3}])
    with pytest.raises(TypeError, match="real"):
        HessianFree([torch.ones(1, dtype=torch.cfloat, requires_grad=True)])


@both_regimes
@pytest.mark.parametrize(
    ("preconditioner", "message"),
    [(lambda vs: vs[:1], "one tensor for each"), (lambda vs: [-v for v in vs], "positive definite")],
)
def test_bad_preconditioners_are_explained(stochastic, preconditioner, message):
    model, x, y = regression()
    with pytest.raises(ValueError, match=message):
        HessianFree(model.parameters(), stochastic=stochastic, preconditioner=preconditioner).step(
            closure_for(model, x, y)
        )


@both_regimes
def test_memory_is_flat_over_a_thousand_steps(stochastic):
    """With the cycle collector off, so that a step's graphs must be freed when it returns."""
    w = torch.zeros(2, 2, requires_grad=True)
    optimizer = HessianFree([w], stochastic=stochastic, max_cg=1)

    def tensors_after(steps):
        while steps > 0 or optimizer.last_step.collected:  # Between updates the state also holds a gradient.
            x, steps = torch.randn(4, 2), steps - 1
            optimizer.step(closure_for(lambda x: x @ w, x, x.sin()))
        return sum(type(o) is torch.Tensor for o in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        assert tensors_after(20) >= tensors_after(980)
    finally:
        gc.enable()


@both_regimes
@pytest.mark.parametrize("change", ["memory", "strides", "state"])
def test_a_change_between_steps_acts_as_it_would_on_a_copy(stochastic, change):
    """A copy of an optimiser has none of what the original keeps from step to step to save time."""
    model, x, y = regression()
    optimizer = HessianFree(model.parameters(), stochastic=stochastic, max_memory=0)
    train(optimizer, closure_for(model, x, y), 3)
    weight = model[0].weight
    if change == "state":
        state = optimizer.state[weight]
        first, second = ("momentum", "lead") if stochastic else ("last_step", "last_step")
        state[first].neg_()
        state[second] = state[second].flip(0)
    else:
        weight.data = weight.data.clone() if change == "memory" else weight.data.T.contiguous().T
    other, copied = copy.deepcopy((model, optimizer))
    assert train(optimizer, closure_for(model, x, y), 3) == train(copied, closure_for(other, x, y), 3)
    assert_identical(model.state_dict(), other.state_dict())
