"""Recover a Hamiltonian and the initial data from noisy samples of a solution of S_t + H(S_x) = 0."""

import torch
from _common import options, save
from matplotlib.figure import Figure

import hjtorch
from hjtorch import pde

args = options(__doc__)
torch.manual_seed(0)

p = torch.linspace(-2, 2, 13, dtype=torch.float64)[:, None]
truth = hjtorch.nn.MaxPlusHJ.from_parameters(p=p, gamma=p[:, 0] ** 2 / 2, theta=0.4 * (2.2 * p[:, 0]).sin())
truth.requires_grad_(False)

count, noise = 2_000 if args.quick else 20_000, 0.02
x, t = 6 * torch.rand(count, 1, dtype=torch.float64) - 3, torch.rand(count, dtype=torch.float64)
values = truth(x, t) + noise * torch.randn(count)

result = hjtorch.fit(x, values, "auto", t=t, enforce_assumptions=True)
layer = result.layer.requires_grad_(False)
error = (layer(x, t) - truth(x, t)).square().mean().sqrt()
print(
    f"{layer.neurons} neurons chosen, of {truth.neurons}; noise {noise}, error against the truth {error:.4f}"
)
print(pde.check(layer))

figure = Figure(figsize=(12, 3.8), layout="constrained")
cells, *curves = figure.subplots(1, 3)
shown = cells.scatter(x[:4000], t[:4000], c=layer.momentum(x, t)[:4000], s=6, cmap="Spectral", linewidths=0)
cells.set(title="Samples, by the fitted momentum", xlabel="x", ylabel="t")
figure.colorbar(shown)
grid = torch.linspace(-2.1, 2.1, 50 if args.quick else 400, dtype=torch.float64)[:, None]
panels = {"Hamiltonian H": pde.hamiltonian, "Conjugate J* of the initial data": pde.conjugate}
for axes, (title, function) in zip(curves, panels.items(), strict=True):
    axes.plot(p, function(truth, p), color="0.75", linewidth=5, label="true")
    axes.plot(grid, function(layer, grid), color="C3", label="fitted")
    axes.plot(layer.p, function(layer, layer.p), "o", color="C3", markersize=4)
    axes.set(title=title, xlabel="p")
    axes.legend(loc="upper center" if function is pde.conjugate else "lower center")
save(figure, args)
