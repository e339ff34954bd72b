"""The equation that a layer solves: its J*, its Hamiltonian, and the neurons that matter."""

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch import pde, plot
from hjtorch.nn import MaxPlusHJ

settings = options(__doc__)
p = torch.tensor([-2.0, -1.4, -0.8, -0.3, 0.2, 0.7, 1.3, 2.0])
gamma = p**2 / 2 + torch.tensor([0, 0, 0.8, 0, 0, 0.6, 0, 0])
theta = torch.tensor([0.6, -0.4, 0.9, 0.5, 0.1, 0.7, -0.6, 0.4])
layer = MaxPlusHJ.from_parameters(p=p[:, None], gamma=gamma, theta=theta).requires_grad_(False)
smaller, kept = pde.prune(layer)
print(pde.check(layer), f"Pruning keeps neurons {kept.tolist()}.", pde.check(smaller), sep="\n")

momenta = torch.linspace(-2, 2, 41 if settings.quick else 401)[:, None]
figure = Figure(figsize=(12, 3.4), layout="constrained")
*panels, last = figure.subplots(1, 3)
curves = ("J*, and gamma", pde.conjugate, gamma), ("H, and theta", pde.hamiltonian, theta)
for axes, (title, function, heights) in zip(panels, curves, strict=True):
    axes.plot(momenta, function(layer, momenta))
    axes.plot(p, heights, "kx", label="neurons")
    axes.plot(p[kept], heights[kept], "ko", label="kept by prune")
    axes.set(title=title, xlabel="p")
panels[0].legend()
plot(layer.active, [0], axes=(0, "t"), limits=((-4, 4), (0, 2)), resolution=300, ax=last, cmap="tab10")
last.set(title="The winning neuron", xlabel="x")
save(figure, settings)
