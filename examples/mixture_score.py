"""The score of a Gaussian mixture, and sampling by following it as the noise falls, as diffusion models do.

For means u_i, weights w_i and variance t, minus the log of the density is `lax_oleinik` with a_i = -log w_i
and eps = 1, plus a constant. Its gradient in x is minus the score.
"""

import math
from itertools import pairwise

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch.functional import lax_oleinik


def score(x, means, weights, variance):
    """The gradient in x of the log of the mixture's density."""
    return -torch.func.grad(lambda x: lax_oleinik(x, means, -weights.log(), t=variance, eps=1.0).sum())(x)


if __name__ == "__main__":
    args = options(__doc__)
    torch.manual_seed(0)
    count, components = (200, 100) if args.quick else (5000, 2000)
    angle = torch.linspace(0, 2 * math.pi, components)
    means = (3 * angle).cos()[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
    weights = torch.ones(components) / components

    widths = torch.logspace(1, -2, 61).tolist()
    path = [widths[0] * torch.randn(count, 2)]
    for width, narrower in pairwise(widths):
        path.append(path[-1] + (width - narrower) * width * score(path[-1], means, weights, width**2))
    squares = lax_oleinik(path[-1], means, torch.zeros(components), t=0.5)
    print(f"the samples lie {squares.mean().sqrt():.4f} from the nearest mean, in root mean square")

    grid = torch.cartesian_prod(*[torch.linspace(-1.4, 1.4, 19)] * 2)
    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, step in zip(figure.subplots(1, 3), (30, 42, 60), strict=True):
        axes.quiver(*grid.T, *score(grid, means, weights, widths[step] ** 2).T, color="0.6")
        axes.scatter(*path[step].T, s=1)
        title = f"Score and samples at width {widths[step]:.2f}"
        axes.set(title=title, xlim=(-1.5, 1.5), ylim=(-1.5, 1.5), aspect="equal")
    save(figure, args)
