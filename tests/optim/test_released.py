"""Optimiser states that hjtorch 0.1 saved load, and training goes on."""

from pathlib import Path

import pytest
import torch

from hjtorch.optim import HessianFree
from tests.optim.problems import closure_for, train
from tests.released.optim import save

FOLDER = Path(save.__file__).parent


@pytest.mark.parametrize("name", save.OPTIONS)
def test_state_dicts(name):
    saved, (model, closure) = torch.load(FOLDER / "states.pt", weights_only=True)[name], save.problem()
    optimizer = HessianFree(model.parameters(), **save.OPTIONS[name])
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    losses = train(optimizer, closure, 8)
    if name == "full":
        assert "eigenvalues" in saved["optimizer"]["state"][0]
        assert losses[0] == pytest.approx(saved["losses"][0]) and losses[-1] < saved["losses"][-1]
    else:
        assert losses == pytest.approx(saved["losses"], rel=1e-8)


def test_a_state_without_bounds_keeps_those_of_the_optimiser():
    saved, (model, closure) = torch.load(FOLDER / "states.pt", weights_only=True)["full"], save.problem()
    optimizer = HessianFree(model.parameters(), bounds=(-0.2, 0.2))
    optimizer.load_state_dict(saved["optimizer"])
    train(optimizer, closure, 3)
    assert max(p.abs().max() for p in model.parameters()) == 0.2


def test_an_optimiser_saved_whole():
    model, optimizer = torch.load(FOLDER / "whole.pt", weights_only=False)
    x = torch.randn(32, 2, dtype=torch.float64)
    losses = train(optimizer, closure_for(model, x, x[:, :1]), 8)
    assert losses[-1] < losses[0] / 100
