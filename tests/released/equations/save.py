"""Saves the layers and solutions of hjtorch 0.1 with their outputs. Run it with that version installed."""

from functools import partial
from pathlib import Path

import torch

from hjtorch import nn, pde

norm = partial(torch.linalg.vector_norm, dim=-1)


def concave(dim):
    return torch.nn.Sequential(torch.nn.Linear(dim, 1), torch.nn.LogSigmoid())


# Each builds a model, with the shape of one point.
MODELS = {
    "max-plus": (lambda: nn.MaxPlusHJ(2, 5, heads=2, times=3), (2,)),
    "log-sum-exp": (lambda: nn.LogSumExpHJ(2, 5, eps=0.3), (2,)),
    "learned-eps": (lambda: nn.LogSumExpHJ(2, 5, eps=0.3, learn_eps=True), (2,)),
    "viscous": (lambda: nn.ViscousHJ(2, 5, eps=0.2), (2,)),
    "lax-oleinik": (lambda: nn.LaxOleinikHJ(2, 5), (2,)),
    "smooth-lax-oleinik": (lambda: nn.LaxOleinikHJ(2, 5, eps=0.4), (2,)),
    "lagrangian": (lambda: nn.LaxOleinikHJ(2, 5, lagrangian=norm), (2,)),
    "concave-lax-oleinik": (lambda: nn.ConcaveLaxOleinikHJ(2, 5, initial=concave(2)), (2,)),
    "convex": (lambda: pde.solve(nn.MaxPlusHJ(2, 5), norm, convexity="convex"), (2,)),
    "concave": (lambda: pde.solve(nn.MaxPlusHJ(2, 5), concave(2), convexity="concave"), (2,)),
    "neither": (lambda: pde.solve(nn.MaxPlusHJ(1, 5), torch.sin, convexity="neither"), (1,)),
    "chain": (
        lambda: pde.chain(nn.MaxPlusHJ(2, 5), [concave(2), norm], [0.3], convexity=["concave", "convex"]),
        (2,),
    ),
    "entropy": (lambda: pde.entropy_solution(torch.square, [0, 1, 0], [0, 1]), ()),
    "cole-hopf": (lambda: pde.cole_hopf(torch.cos, eps=0.2), (1,)),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    whole, plain = {}, {}
    for name, (build, shape) in MODELS.items():
        model, x = build(), torch.randn(6, *shape)
        whole[name], plain[name] = model, {"state": model.state_dict(), "x": x, "y": model(x, 0.7).detach()}
    whole["verdict"], whole["assumptions"] = pde.Verdict(False, True, "why"), pde.Assumptions((), (1,), ())
    torch.save(whole, Path(__file__).with_name("models.pt"))
    torch.save(plain, Path(__file__).with_name("state_dicts.pt"))
