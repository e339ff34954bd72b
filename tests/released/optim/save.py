"""Saves optimiser states of hjtorch 0.1 in mid-training. Run it with that version installed."""

import copy
from pathlib import Path

import torch
from torch import nn

from hjtorch.optim import HessianFree

OPTIONS = {
    "full": {},
    "stochastic": {"stochastic": True},
    "unaveraged": {"stochastic": True, "average": False},
}


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    x = torch.randn(64, 2, dtype=torch.float64)
    return model, lambda: (nn.functional.mse_loss(z := model(x), (x[:, :1] * x[:, 1:]).sin()), z)


if __name__ == "__main__":
    saved = {}
    for name, options in OPTIONS.items():
        model, closure = problem()
        optimizer = HessianFree(model.parameters(), **options)
        for _ in range(16):
            optimizer.step(closure)
        saved[name] = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        if name == "full":
            torch.save((model, optimizer), Path(__file__).with_name("whole.pt"))
        saved[name]["losses"] = [optimizer.step(closure).item() for _ in range(8)]
    torch.save(saved, Path(__file__).with_name("states.pt"))
