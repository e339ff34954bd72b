"""k-means by Lloyd's method, with one forward and one backward pass of `max_plus` for each step.

With p_i = c_i and gamma_i = |c_i|^2 / 2, the winner is the nearest centre c_i. The gradient in p_i is then
the sum of the points that it wins, and the gradient in gamma_i is minus their number.
"""

import torch
from _common import options, save
from matplotlib.figure import Figure

from hjtorch.functional import lax_oleinik, max_plus


def kmeans(x, centres, iterations):
    """The centres after at most this many steps. One that wins no point stays where it is."""
    origin = x.mean(0)
    if origin.norm() > 2 * (centres - origin).norm(dim=1).median():  # Then float32 products lose accuracy.
        x, centres = x - origin, centres - origin
    else:
        origin = 0
    for _ in range(iterations):
        neurons = [a.detach().requires_grad_() for a in (centres, centres.square().sum(1) / 2)]
        sums, minus_counts = torch.autograd.grad(max_plus(x, *neurons).sum(), neurons)
        means = (sums / -minus_counts[:, None]).where(minus_counts[:, None] < 0, centres)
        if means.equal(centres):
            break
        centres = means
    return centres + origin


if __name__ == "__main__":
    args = options(__doc__)
    torch.manual_seed(0)
    count, clusters = (2000, 20) if args.quick else (200_000, 200)
    turn = 10 * torch.rand(count, 1).sqrt()
    x = turn * torch.cat([turn.cos(), turn.sin()], 1) + 0.8 * torch.randn(count, 2)

    figure = Figure(figsize=(10, 5), layout="constrained")
    for axes, iterations in zip(figure.subplots(1, 2, sharex=True, sharey=True), (0, 100), strict=True):
        centres = kmeans(x, x[:clusters], iterations)
        squares, labels = lax_oleinik(x, centres, torch.zeros(clusters), t=0.5, return_indices=True)
        title = f"{iterations} steps: mean squared distance {squares.mean():.3f}"
        print(title)
        axes.scatter(*x[:40_000].T, s=1, c=labels[:40_000] % 20, cmap="tab20")
        axes.scatter(*centres.T, s=6, color="black")
        axes.set(title=title, aspect="equal")
    save(figure, args)
