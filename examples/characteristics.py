"""Characteristics as a ResNet: one block for one Hamiltonian, and a chain for one that changes."""

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch import pde
from hjtorch.nn import MaxPlusHJ

settings = options(__doc__)


def kinetic(p):
    return p.square().sum(-1) / 2


p, gamma = torch.tensor([[-1.0], [0.2], [1.0]]), torch.tensor([0.6, -0.4, 0.6])
initial = MaxPlusHJ.from_parameters(p=p, gamma=gamma).requires_grad_(False)
x = torch.linspace(-4, 4, 9 if settings.quick else 33)[:, None]

figure = Figure(figsize=(11, 3.8), layout="constrained")
block, deep = figure.subplots(1, 2)
feet = pde.solve(initial, kinetic, convexity="convex").foot(x, 2.0)
block.plot(torch.cat([feet, x], 1).T, [0, 2], "C0", linewidth=0.8)
block.set(title="u = x - t grad H(p) for H = p^2 / 2", xlabel="x", ylabel="t")

stages = [kinetic, lambda p: -kinetic(p) / 2, lambda p: kinetic(p) - p.sum(-1)]
solution = pde.chain(initial, stages, [1.0, 2.0], convexity=["convex", "concave", "convex"])
deep.plot(solution.characteristic(x, 3.0)[..., 0].T, [0, 1, 2, 3], "C1.-", linewidth=0.8, markersize=3)
deep.set(title="H = p^2 / 2, then -p^2 / 4, then p^2 / 2 - p", xlabel="x", ylabel="t")
save(figure, settings)
