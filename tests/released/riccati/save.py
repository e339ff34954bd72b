"""Saves Riccati nets of hjtorch 0.1 with their outputs. Run it with that version installed."""

from functools import partial
from pathlib import Path

import torch

from hjtorch.nn import RiccatiHJ

SWIRL = torch.tensor([[0.0, -1.0], [1.0, 0.2]])
MODELS = {
    "constant": lambda: RiccatiHJ(
        2, 3, horizon=2.0, A=SWIRL, B=torch.ones(2, 1), R=torch.eye(1) / 2, C=torch.eye(2), reference=SWIRL[1]
    ),
    "varying": lambda: RiccatiHJ(
        2, 2, horizon=1.5, A=partial(torch.mul, SWIRL), M=torch.nn.Parameter(torch.eye(2)), tolerance=1e-8
    ),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    whole, plain = {}, {}
    for name, build in MODELS.items():
        model, x, t = build(), torch.randn(5, 2), torch.rand(5)
        whole[name] = model
        plain[name] = {"state": model.state_dict(), "x": x, "t": t, "y": model(x, t).detach()}
    torch.save(whole, Path(__file__).with_name("models.pt"))
    torch.save(plain, Path(__file__).with_name("state_dicts.pt"))
