"""Saves results of `fit` from hjtorch 0.1 with their outputs. Run it with that version installed."""

from pathlib import Path

import torch

import hjtorch

OPTIONS = {
    "max-plus": {"neurons": 5},
    "auto": {"neurons": "auto", "enforce_assumptions": True},
    "log-sum-exp": {"neurons": 3, "eps": "learn"},
    "viscous": {"neurons": 3, "eps": 0.3, "viscous": True},
}

if __name__ == "__main__":
    torch.manual_seed(0)
    x, t = torch.randn(200, 2, dtype=torch.float64), torch.rand(200, dtype=torch.float64)
    values = x[:, 0].abs() + x[:, 1] + t / 2 + 0.05 * torch.randn(200)
    saved = {}
    for name, options in OPTIONS.items():
        result = hjtorch.fit(x, values, t=t, **options)
        points = x[:4].clone(), t[:4].clone()
        fields = {key: value for key, value in vars(result).items() if key != "layer"}
        saved[name] = result, fields, result.layer.state_dict(), points, result.layer(*points).detach()
    torch.save(saved, Path(__file__).with_name("fits.pt"))
