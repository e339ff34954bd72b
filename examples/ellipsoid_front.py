"""A front that grows from a union of three ellipsoids in 10 dimensions, at unit speed in two norms."""

import math

import torch
from _common import options, save
from matplotlib.figure import Figure

import hjtorch
from hjtorch import convex, pde

settings = options(__doc__)
torch.manual_seed(0)
dim = 10


def ellipsoid(position, degrees):
    """Long at this angle in the plane of the picture, and tilted a little into the other dimensions."""
    spin = 0.08 * torch.randn(dim, dim)
    spin[1, 0] += math.radians(degrees)
    semi_axes = torch.cat([torch.tensor([1.6, 0.5]), 0.6 + torch.rand(dim - 2)])
    center = torch.cat([torch.tensor(position), 0.05 * torch.randn(dim - 2)])
    return convex.Ellipsoid(center, torch.linalg.matrix_exp(spin.T - spin) / semi_axes[:, None])


start = convex.Union(ellipsoid([-2.2, -1.5], -30), ellipsoid([2.2, -1.2], 55), ellipsoid([-0.3, 2.2], 10))
round_front = pde.solve(start, convex.Norm(2), convexity="convex")
square_front = pde.solve(start, convex.Norm(1), convexity="convex")
print(f"largest gap at 1,000 points: {round_front.gap(torch.randn(1000, dim).double(), 1.0).max():.1e}")

figure = Figure(figsize=(13, 3.4), layout="constrained")
cases = (
    ("Three ellipsoids, n = 10", round_front, 0.0),
    ("H = |p|_2, t = 0.5", round_front, 0.5),
    ("H = |p|_2, t = 1.2", round_front, 1.2),
    ("H = |p|_1, t = 0.8", square_front, 0.8),
)
for ax, (title, front, t) in zip(figure.subplots(1, 4), cases, strict=True):
    resolution = 15 if settings.quick else 201
    hjtorch.plot(front, torch.zeros(dim), limits=(-5, 5), t=t, resolution=resolution, ax=ax, colorbar=False)
    ax.set(title=title, aspect="equal")
save(figure, settings)
