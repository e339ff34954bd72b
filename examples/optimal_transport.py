"""Semi-discrete optimal transport: cut a square into cells of equal area, one for each target point.

By Brenier's theorem the map of least squared distance is the gradient of a convex potential. For targets p_i
that is a max-plus layer, so its `momentum` is the map. The best gamma minimises the convex function
mean f(x) + mean gamma. A smooth layer with a falling eps gives Newton's method the curvature to find it.
"""

import math

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch.nn import LogSumExpHJ, MaxPlusHJ
from hjtorch.optim import HessianFree

args = options(__doc__)
targets, pixels = (30, 100) if args.quick else (150, 500)

turn = torch.linspace(0.1, 1, targets, dtype=torch.float64).sqrt()
angle = 5 * math.pi * turn
p = 0.95 * turn[:, None] ** 1.5 * torch.stack([angle.cos(), angle.sin()], 1)
side = (torch.arange(pixels, dtype=torch.float64) + 0.5) * 2 / pixels - 1
x = torch.cartesian_prod(side, side)

smooth = LogSumExpHJ.from_parameters(p=p, gamma=p.square().sum(1) / 2, eps=1.0).requires_grad_(False)
smooth.gamma.requires_grad_()
for eps, points in (0.05, 2**11), (0.01, 2**12), (0.002, 2**14), (0.0005, 2**15):
    smooth.eps = eps
    sample = 2 * torch.quasirandom.SobolEngine(2).draw(points // (4 if args.quick else 1), dtype=p.dtype) - 1
    optimizer = HessianFree([smooth.gamma])
    for _ in range(3 if args.quick else 8):
        optimizer.step(lambda sample=sample: smooth(sample).mean() + smooth.gamma.mean())

potential = MaxPlusHJ.from_parameters(p=p, gamma=smooth.gamma).requires_grad_(False)
cell = potential.active(x)
shares = cell.bincount(minlength=targets) * targets / len(x)
cost = (potential.momentum(x) - x).square().sum(1).mean()
print(
    f"each cell holds {shares.min():.3f} to {shares.max():.3f} of its share; mean squared distance {cost:.5f}"
)

figure = Figure(figsize=(10, 5), layout="constrained")
cells, paths = figure.subplots(1, 2, sharex=True, sharey=True)
image = cell.view(pixels, pixels).T
borders = (image != image.roll(1, 0)) | (image != image.roll(1, 1))
cells.imshow(image.where(~borders, torch.nan), cmap="turbo", origin="lower", extent=(-1, 1, -1, 1))
cells.set_title("Cells of equal area")
centres = torch.zeros_like(p).index_add_(0, cell, x) / cell.bincount(minlength=targets)[:, None]
paths.plot(*torch.stack([centres, potential.momentum(centres)]).permute(2, 0, 1), color="0.7", linewidth=0.8)
paths.scatter(*p.T, c=range(targets), cmap="turbo", s=22, zorder=2)
paths.set(title="The momentum carries each cell to its target", aspect="equal")
save(figure, args)
